"""Which HMM a phone has between two others: the model's decision tree, as far as its graph shows it.

A triphone that no path has is guessed. Each question of a tree is about one neighbour, so a leaf that has been seen
after some phone, and before another, is most often the leaf between those two.
"""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from bridge.arrays import Array, spans
from bridge.blas import product
from bridge.compiled.kernels import kernel
from bridge.kaldi.transition_model import TransitionModel
from bridge.lexicon.paths import Paths
from bridge.lexicon.phones import PhoneSet

MONOPHONE, LEFT_BIPHONE, TRIPHONE, WIDER = range(4)
_WORD_BITS, _MIXER = 64, np.uint64(0x9E3779B97F4A7C15)
# Having been seen beside the very phone outweighs any likeness, which is at most 2.
_SEEN = 5.0

Hmm = tuple[int, ...]
"""For each state of a phone's HMM, its first transition-id."""


class Neighbours(NamedTuple):
    """What has been seen on each side of each leaf."""

    width: Array
    """[1]: MONOPHONE to WIDER."""
    lefts: Array
    rights: Array
    """[leaves * phones] bool; empty for monophones."""
    triphones: Array
    steps: Array
    """If the next phone matters: the `_key` of each state of each triphone on a path, and its first transition-id."""


def read_neighbours(paths: Paths, transitions: TransitionModel, phones: PhoneSet) -> Neighbours:
    """Gather the phones that come before and after each transition-id on any path."""
    choices, count, nothing = _choices(transitions), len(phones.sounds), np.empty(0, np.int64)
    if all(len(options) == 1 for states in choices.values() for options in states):
        return Neighbours(np.array([MONOPHONE]), np.empty(0, bool), np.empty(0, bool), nothing, nothing)
    firsts = transitions.firsts[paths.step[paths.step > 0]]
    words, digests = np.zeros((2, -(-count // _WORD_BITS), len(transitions.pdfs)), np.uint64), firsts.astype(np.uint64)
    for column, sides in enumerate(_sets_beside_arcs(paths, transitions, count)):
        for seen, sets in zip(words[:, column], sides, strict=True):
            _spread(sets, np.arange(len(sets), dtype=np.int32), firsts, seen)
            digests = ((digests ^ digests >> np.uint64(29)) * _MIXER ^ sets ^ sets >> np.uint64(32)) * _MIXER
    left, right = (_as_flags(side, count) for side in words)
    leaves, pooled = _leaves(transitions), []
    for side in (left, right):
        np.logical_or.at(seen := np.zeros((leaves.max() + 1, count), bool), leaves, side)
        pooled.append(seen.ravel())
    if all(left[options].sum(axis=0).max() < 2 for states in choices.values() for options in states):
        return Neighbours(np.array([LEFT_BIPHONE]), pooled[0], pooled[1], nothing, nothing)
    distinct = np.unique(digests, return_index=True)[1]
    beside = np.array([[sets[distinct] for sets in sides] for sides in _sets_beside_arcs(paths, transitions, count)])
    (left_arcs, lefts), (right_arcs, rights) = (_as_flags(beside[:, side], count).nonzero() for side in (0, 1))
    bounds = right_arcs.searchsorted(np.arange(len(distinct) + 1))
    owners, places = spans(bounds[left_arcs], np.diff(bounds)[left_arcs])
    steps = firsts[distinct[left_arcs[owners]]].astype(np.int64)
    keys = _key(transitions, transitions.phones[steps], lefts[owners], transitions.states[steps]) + rights[places]
    triphones, steps = np.divmod(np.unique(keys * len(transitions.pdfs) + steps), len(transitions.pdfs))
    return Neighbours(
        np.array([TRIPHONE if np.diff(triphones).all() else WIDER]), pooled[0], pooled[1], triphones, steps
    )


def _sets_beside_arcs(paths: Paths, transitions: TransitionModel, count: int) -> Iterator[tuple[Array, Array]]:
    """For each 64 phones in turn, and each arc with a transition-id: those that can be before its phone, and after."""
    emits, enters, phones = paths.step > 0, paths.entered > 0, np.arange(count)
    source, target, step, entered = paths.source, paths.next, paths.step, paths.entered
    epsilons, within = (source[~emits], target[~emits]), (source[~enters], target[~enters])
    for column in range(-(-count // _WORD_BITS)):
        bits = (phones // _WORD_BITS == column).astype(np.uint64) << (phones % _WORD_BITS).astype(np.uint64)
        last, before, following = (np.zeros(len(paths.finals), np.uint64) for _ in range(3))
        last[paths.start], following[np.isfinite(paths.finals)] = bits[0], bits[0]
        _spread(bits, transitions.phones[step[emits]], target[emits], last)
        while _spread(last, *epsilons, last):
            pass
        _spread(last, source[enters], target[enters], before)
        while _spread(before, *within, before):
            pass
        _spread(bits, entered[enters], source[enters], following)
        while _spread(following, *within[::-1], following):
            pass
        yield np.where(enters, last[source], before[source])[emits], following[target[emits]]


def _as_flags(words: Array, count: int) -> Array:
    """[sets, count] bool, from [words of bits, sets]."""
    return np.unpackbits(words.T.copy().view(np.uint8), 1, count, "little").astype(bool)


def _key(transitions: TransitionModel, phone: Any, left: Any, state: Any) -> Any:
    """With the right neighbour added, a number for one state of one triphone."""
    count = np.int64(transitions.phones.max() + 1)
    return ((phone * count + left) * (transitions.states.max() + 1) + state) * count


class Contexts:
    """Chooses HMMs. Where the graph never shows a neighbour, it goes by the phones that are most like that one."""

    def __init__(self, neighbours: Neighbours, transitions: TransitionModel, phones: PhoneSet) -> None:
        self.width, self._neighbours, self._transitions = int(neighbours.width[0]), neighbours, transitions
        self._choices, self._leaves = _choices(transitions), _leaves(transitions)
        self._sides = [side.reshape(-1, len(phones.sounds)) for side in neighbours[1:3]]
        self._likeness = [_likeness(side, phones.sounds) for side in self._sides if self.width]
        self._scores: dict[int, list[list[Array]]] = {}
        self._hmms: dict[tuple[int, int], list[Hmm]] = {}

    @property
    def sees_right(self) -> bool:
        """Whether a phone's HMM may depend on the next phone."""
        return self.width >= TRIPHONE

    def has(self, phone: int) -> bool:
        """Whether the model has HMMs for a phone."""
        return phone in self._choices

    def hmm(self, left: int, phone: int, right: int) -> Hmm:
        """The HMM of `phone` between two others."""
        key, index = ((left, phone), right) if self.sees_right else ((0, phone), left if self.width else 0)
        return (self._hmms.get(key) or self._hmms.setdefault(key, self._choose(*key)))[index]

    def most_alike(self, phone: int, others: list[int]) -> int:
        """The one of `others` that does most nearly the same to the phone after it."""
        if phone in others:
            return phone
        return others[int(self._likeness[0][phone, others].argmax())] if self.width else min(others)

    def _choose(self, left: int, phone: int) -> list[Hmm]:
        """The HMM before each phone, given `left`; or, if the next phone does not matter, after each."""
        if not self.width:
            return [tuple(int(options[0]) for options in self._choices[phone])]
        if phone not in self._scores:
            self._scores[phone] = [self._score(options) for options in self._choices[phone]]
        chosen = [
            options[
                (
                    np.minimum(lefts[:, [left]], rights) + (lefts[:, [left]] + rights) / 2 if self.sees_right else lefts
                ).argmax(axis=0)
            ]
            for options, (lefts, rights) in zip(self._choices[phone], self._scores[phone], strict=True)
        ]
        table, (*_, triphones, steps) = np.array(chosen), self._neighbours
        first = _key(self._transitions, phone, left, 0) if self.sees_right else 0
        seen = slice(*triphones.searchsorted([first, first + table.size]))
        table.flat[triphones[seen] - first] = steps[seen]
        return list(map(tuple, table.T.tolist()))

    def _score(self, options: Array) -> list[Array]:
        """For each side, [options, phones]: how well each option suits each neighbour."""
        scores = []
        for side, likeness in zip(self._sides, self._likeness, strict=True):
            seen = side[self._leaves[options]].astype(np.float32)
            scores.append(
                _SEEN * seen + product(seen, likeness) / np.sqrt(seen.sum(axis=1, keepdims=True) * len(likeness) + 1)
            )
        return scores


def _choices(transitions: TransitionModel) -> dict[int, list[Array]]:
    """For each phone and each state of its HMM, the first transition-id of each of its options."""
    firsts, found = np.unique(transitions.firsts)[1:], defaultdict[int, dict[int, list[int]]](dict)
    for first, phone, state in np.transpose([firsts, transitions.phones[firsts], transitions.states[firsts]]).tolist():
        found[phone].setdefault(state, []).append(first)
    return {phone: [np.array(states[state]) for state in sorted(states)] for phone, states in found.items()}


def _leaves(transitions: TransitionModel) -> Array:
    """A number for each transition-id, which is the same for those whose states have the same pdfs."""
    is_loop = transitions.self_loops == np.arange(len(transitions.pdfs))
    np.maximum.at(onward := np.zeros(len(is_loop), np.int64), transitions.firsts, transitions.pdfs * ~is_loop)
    pairs = onward[transitions.firsts] * (transitions.pdf_count + 1) + transitions.pdfs[transitions.self_loops]
    return np.unique(pairs * (transitions.states.max() + 1) + transitions.states, return_inverse=True)[1]


def _likeness(seen: Array, sounds: Array) -> Array:
    """[phones, phones], from 0 to 2: how often two neighbours share a leaf, and whether they are one sound."""
    shared = product(seen.T.astype(np.float32), seen.astype(np.float32))
    norms = np.sqrt(shared.diagonal() + 1e-3)
    return np.asarray(shared / norms / norms[:, None] + (sounds == sounds[:, None]), np.float32)


@kernel
def _spread(sets: Array, sources: Array, targets: Array, out: Array) -> bool:
    """Add the set at each of `sources` to that of its target in `out`. Returns whether any grew."""
    has_grown = False
    for index in range(len(sources)):
        grown = out[targets[index]] | sets[sources[index]]
        has_grown |= grown != out[targets[index]]
        out[targets[index]] = grown
    return has_grown
