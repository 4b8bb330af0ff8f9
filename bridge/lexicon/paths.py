"""A graph's arcs as paths of phones and words, and the junctions at which its language model has no history."""

from typing import NamedTuple

import numpy as np

from bridge.arrays import Array, spans
from bridge.compiled.kernels import kernel
from bridge.kaldi.fst import Fst, running_total
from bridge.kaldi.transition_model import TransitionModel
from bridge.lexicon.phones import PhoneSet

_UNREACHED = 1 << 30
_MOST_SWEEPS = 200
# A junction leads to nearly as many words as any state does by the same first phones, and to this share of all words.
_NEARLY_ALL, _LEAST_SHARE = 0.75, 0.02


class Paths:
    """A graph without its self-loops. The arrays `source` to `begins` have an item for each arc."""

    def __init__(self, fst: Fst, transitions: TransitionModel, phones: PhoneSet) -> None:
        source = fst.sources()
        steps = fst.arcs["ilabel"]
        is_loop = (transitions.self_loops[steps] == steps) & (fst.arcs["next"] == source)
        self.loop_scale = _loop_scale(fst.arcs[np.flatnonzero(is_loop & (steps > 0))[:10_000]], transitions)
        """What mkgraph.sh was given as --self-loop-scale."""
        self.start, self.finals, self.source = fst.start, fst.finals, source[~is_loop]
        self.arcs_before = fst.first_arc
        """For each state, with the self-loops."""
        self.next, self.step, self.word, self.weight = (
            fst.arcs[name][~is_loop] for name in ("next", "ilabel", "olabel", "weight")
        )
        self.entered = transitions.entered_phones[self.step]
        """The phone that it begins, or 0."""
        self.begins = phones.begins[self.entered]
        self.goes_on = ((transitions.targets > transitions.states) | (transitions.targets < 0))[self.step] | (
            self.step == 0
        )
        """False where it goes back within a phone, as in silence."""
        self.first = running_total(np.bincount(self.source, minlength=len(fst.finals)))
        self.lead, self.last_phone = np.full(len(fst.finals), _UNREACHED, np.int32), np.zeros(len(fst.finals), np.int32)
        """For each state, on one of the paths to it: the words given less the words begun; the last phone."""
        changes, queue = (self.word > 0).astype(np.int32) - self.begins, np.empty(len(fst.finals), np.int32)
        _explore(
            self.start, self.first, self.next, changes, transitions.phones[self.step], queue, self.lead, self.last_phone
        )

    def leaving(self, states: Array) -> tuple[Array, Array]:
        """The arcs out of some states: for each, which of `states` it leaves, and its index."""
        return spans(self.first[states], self.first[states + 1] - self.first[states])


class Junctions(NamedTuple):
    """States between two words from which the commonest words can all follow, widest first."""

    states: Array
    records: Array
    """Where each lies in a whole graph that has been laid out for the search."""
    lefts: Array
    """The phone before each."""
    offsets: Array
    """What each one's arcs cost above the usual. With pushed weights, the way there was that much cheaper."""
    owners: Array
    firsts: Array
    """Pairs of a junction's index and a phone that begins words there. A triphone model has few for each."""


def find_junctions(paths: Paths) -> tuple[Junctions, Array]:
    """A graph's junctions, and arcs that begin all of the words that they lead to."""
    reach, within = np.zeros(len(paths.finals)), (paths.lead[paths.source] < 0) & paths.goes_on & ~paths.begins
    _count_words(np.flatnonzero(within), paths.source, paths.next, paths.word, reach)
    arcs = np.flatnonzero(paths.begins & (paths.lead[paths.source] == 0))
    words = np.where(paths.word[arcs] > 0, 1, reach[paths.next[arcs]])
    # A state whose back-off arc has been removed has some words twice, behind arcs with one transition-id.
    distinct = _best_of_each(paths.source[arcs].astype(np.int64) << 32 | paths.step[arcs], words)
    arcs, words = arcs[distinct], words[distinct]
    pairs, pair_of = np.unique(paths.source[arcs].astype(np.int64) << 32 | paths.entered[arcs], return_inverse=True)
    counts, sources, firsts = np.bincount(pair_of, words, len(pairs)), pairs >> 32, pairs & 0xFFFFFFFF
    np.maximum.at(most := np.zeros(firsts.max(initial=0) + 1), firsts, counts)
    found, possible = (np.bincount(sources, each, len(reach)) for each in (counts, most[firsts]))
    states = np.flatnonzero((found >= _NEARLY_ALL * possible) & (found > _LEAST_SHARE * most.sum()))
    states = states[np.argsort(-found[states], kind="stable")]
    (index := np.full(len(reach), -1))[states] = np.arange(len(states))
    is_kept, weights = index[sources] >= 0, paths.weight[arcs[_best_of_each(pair_of, words)]]
    owners, kept_firsts, shares = index[sources[is_kept]], firsts[is_kept], counts[is_kept]

    def means(groups: Array, values: Array) -> Array:
        return np.asarray(np.bincount(groups, shares * values) / np.maximum(np.bincount(groups, shares), 1e-9))

    offsets = means(owners, weights[is_kept] - means(kept_firsts, weights[is_kept])[kept_firsts])
    junctions = Junctions(
        states,
        1 + states + paths.arcs_before[states],
        paths.last_phone[states].astype(np.int64),
        offsets,
        owners,
        kept_firsts,
    )
    is_usual = is_kept & (sources != paths.start)
    return junctions, arcs[np.isin(pair_of, _best_of_each(firsts, counts * (1 + is_usual)))]


def _best_of_each(groups: Array, merits: Array) -> Array:
    """For each distinct value of `groups`, in rising order, the index of its item with the highest merit."""
    order = np.lexsort((-merits, groups))
    return np.asarray(order[np.diff(groups[order], prepend=-1) != 0])


def _loop_scale(loops: Array, transitions: TransitionModel) -> float:
    costs = -transitions.log_probs[loops["ilabel"]]
    return float(np.median(loops["weight"][costs > 0] / costs[costs > 0])) if (costs > 0).any() else 0.0


@kernel
def _explore(
    start: int, first: Array, targets: Array, changes: Array, phones: Array, queue: Array, lead: Array, last: Array
) -> None:
    queue[0], lead[start], done, end = start, 0, 0, 1
    while done < end:
        state, done = queue[done], done + 1
        for arc in range(first[state], first[state + 1]):
            if lead[targets[arc]] == _UNREACHED:
                lead[targets[arc]], last[targets[arc]] = lead[state] + changes[arc], phones[arc] or last[state]
                queue[end], end = targets[arc], end + 1


@kernel
def _count_words(arcs: Array, sources: Array, targets: Array, words: Array, reach: Array) -> None:
    """For each state within a word that has not been given yet, count the ways by `arcs` to give one."""
    for _ in range(_MOST_SWEEPS):
        has_changed, total = False, 0.0
        for index in range(len(arcs) - 1, -1, -1):
            arc = arcs[index]
            total += 1.0 if words[arc] else reach[targets[arc]]
            if index == 0 or sources[arcs[index - 1]] != sources[arc]:
                has_changed |= reach[sources[arc]] != total
                reach[sources[arc]], total = total, 0.0
        if not has_changed:
            break
