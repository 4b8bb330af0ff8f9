"""Read each word's sounds off a graph, by following its paths from where words begin."""

from typing import NamedTuple

import numpy as np

from bridge.arrays import Array
from bridge.kaldi.fst import running_total
from bridge.lexicon.paths import Paths
from bridge.lexicon.phones import PhoneSet, Sounds

NO_WORD = 2**31 - 1
"""The label of a word that cannot be recognised, and whose sounds are not wanted."""

_WALKER = np.dtype([("state", "i8"), ("word", "i8"), ("digest", "u8"), ("link", "i8"), ("cost", "f8"), ("done", "?")])
# Every start of a word is followed in a graph this small, whose language model may be a grammar with no junction.
_SMALL_ARCS = 200_000
# An unknown word may be a loop of all phones, so the paths of each word are bounded.
_MOST_STEPS, _MOST_WALKERS_A_WORD = 400, 48
_MIXER = np.uint64(0x9E3779B97F4A7C15)


class Pronunciations(NamedTuple):
    """A lexicon, by rising word and then by rising cost."""

    words: Array
    costs: Array
    """Of the word in the graph's language model with no history, and of this way to say it."""
    bounds: Array
    sounds: Array

    @classmethod
    def of(cls, entries: list[tuple[int, float, Sounds]]) -> "Pronunciations":
        """The lexicon of some words, costs and sounds. One that is listed twice has its lower cost."""
        costs = {(word, sounds): cost for word, cost, sounds in sorted(entries, reverse=True)}
        ordered = sorted((word, cost, sounds) for (word, sounds), cost in costs.items())
        return cls(
            np.array([word for word, _, _ in ordered], np.int64),
            np.array([cost for _, cost, _ in ordered], float),
            running_total(np.array([len(sounds) for _, _, sounds in ordered], np.int64)),
            np.array([sound for _, _, sounds in ordered for sound in sounds], np.int64),
        )

    def find(self, word: int) -> list[Sounds]:
        """The ways to say a word, likeliest first."""
        first, end = self.words.searchsorted([word, word + 1]).tolist()
        return [tuple(self.sounds[self.bounds[at] : self.bounds[at + 1]].tolist()) for at in range(first, end)]


def read_pronunciations(paths: Paths, widest: Array, phones: PhoneSet, step_costs: Array) -> Pronunciations:
    """Follow the arcs `widest` to the ends of their words. `step_costs` are those of the transition-ids themselves."""
    is_between = paths.lead[paths.source] == 0
    # With triphones, a word that its first phone identifies is given before it begins.
    early = np.flatnonzero(is_between & (paths.word > 0) & ~paths.begins)
    if len(paths.source) <= _SMALL_ARCS:
        arcs = np.append(np.flatnonzero(is_between & paths.begins), early)
    else:
        arcs = np.append(widest, early[np.unique(paths.word[early], return_index=True)[1]])
    walkers, ended, links, count = np.zeros(len(arcs), _WALKER), [], [np.zeros((1, 2), np.int64)], 1
    for _ in range(_MOST_STEPS):
        entered = paths.entered[arcs]
        adds = ~walkers["done"] & (entered > 0) & (entered != phones.gap) & ((walkers["link"] > 0) | paths.begins[arcs])
        is_lost = walkers["done"] & paths.begins[arcs]
        links.append(np.column_stack([walkers["link"][adds], phones.sounds[entered[adds]]]))
        walkers["link"][adds], count = count + np.arange(len(links[-1])), count + len(links[-1])
        walkers["digest"][adds] = (walkers["digest"][adds] + entered[adds].astype(np.uint64)) * _MIXER
        walkers["done"] |= adds & phones.ends[entered]
        walkers["word"] = np.where(walkers["word"], walkers["word"], paths.word[arcs])
        walkers["cost"] += paths.weight[arcs] - step_costs[paths.step[arcs]]
        walkers["state"] = paths.next[arcs]
        has_ended = walkers["done"] & (walkers["word"] > 0) & ~is_lost
        ended.append(_cheapest(walkers[has_ended], "word"))
        walkers = _bounded(_cheapest(walkers[~has_ended & ~is_lost & paths.goes_on[arcs]], "state", "word"))
        owners, arcs = paths.leaving(walkers["state"])
        if not len(walkers := walkers[owners]):
            break
    found = _cheapest(np.concatenate(ended), "word")
    found = found[found["word"] != NO_WORD]
    befores, sounds = np.concatenate(links).T.tolist()

    def spelled(link: int) -> Sounds:
        backwards = []
        while link:
            backwards.append(sounds[link])
            link = befores[link]
        return tuple(backwards[::-1])

    return Pronunciations.of(
        [(word, cost, spelled(link)) for word, cost, link in found[["word", "cost", "link"]].tolist()]
    )


def _cheapest(walkers: Array, *fields: str) -> Array:
    """Of the walkers that have the same sounds so far and agree in `fields`, the cheapest."""
    keys = walkers["digest"]
    for field in fields:
        keys = (keys ^ keys >> np.uint64(29) ^ walkers[field].astype(np.uint64)) * _MIXER
    order = walkers["cost"].argsort(kind="stable")
    return np.asarray(walkers[order[np.unique(keys[order], return_index=True)[1]]])


def _bounded(walkers: Array) -> Array:
    walkers = walkers[np.lexsort((walkers["cost"], walkers["word"]))]
    ranks = np.arange(len(walkers)) - walkers["word"].searchsorted(words := walkers["word"].copy())
    return np.asarray(walkers[(ranks < _MOST_WALKERS_A_WORD) | (words == 0)])
