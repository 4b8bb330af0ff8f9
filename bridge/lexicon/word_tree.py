"""Spell words out as HMMs in context: a tree of their phones, which leaves from and returns to states between words."""

import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from bridge.arrays import Array, spans
from bridge.kaldi.fst import ARC, Fst, running_total
from bridge.kaldi.transition_model import TransitionModel
from bridge.lexicon.contexts import Contexts, Hmm
from bridge.lexicon.phones import BEGIN, INTERNAL, PhoneSet

NO_NODE = 0
# A junction may have the self-loop of a pause. A path that enters the pause itself has the truer times, so it wins.
_TIE_BONUS = 0.01
_ANY, _ALONE = 0, -1


class Acoustics(NamedTuple):
    """What spelling needs of a model."""

    transitions: TransitionModel
    phones: PhoneSet
    contexts: Contexts
    step_costs: Array
    """Of each transition-id."""
    silences: Sequence[int]


class Entry(NamedTuple):
    """A way to say a word, or several words in a row."""

    phones: Sequence[int]
    words: tuple[int, ...]
    cost: float = 0.0


class Boundary(NamedTuple):
    """A state between two words."""

    left: int
    firsts: Collection[int] | None = None
    """The phones that may follow, if not all."""
    offset: float = 0.0
    """Added on the way out of it, and taken off on the way in."""


Exits = Callable[[int], Mapping[int, int]]
"""For a word's last phone, the boundary for each phone that may follow; 0 stands for all, if they do not matter."""


class WordTree:
    """A graph whose first states are the `boundaries`, and whose paths from one to the next are entries.

    A word is given just before its last phone, whose HMMs many words share.
    """

    def __init__(
        self,
        acoustics: Acoustics,
        entries: Iterable[Entry],
        boundaries: Sequence[Boundary],
        exits: Exits,
        end_cost: float,
    ) -> None:
        self._acoustics, self._boundaries, self._exits = acoustics, boundaries, exits
        self.nodes = [NO_NODE] * (len(boundaries) + 1)
        """The node of the tree that each state leads to."""
        self.parents, self._masses = [NO_NODE], [1.0]
        self.leaves: list[tuple[int, int]] = []
        """Each entry's last node and first word."""
        self._end, self._end_cost = len(boundaries), end_cost
        self._shapes: dict[Hmm, int] = {}
        self._templates: list[list[tuple[int, int, int]]] = []
        self._sizes: list[int] = []
        self._copies: list[tuple[int, int]] = []
        self._entrances: list[tuple[int, int]] = []
        self._epsilons: list[tuple[int, int, int, float]] = []
        self._tails: dict[object, int] = {}
        self._children: dict[tuple[int, Hmm], tuple[int, int]] = {}
        self._roots: dict[tuple[int, int], tuple[int, int]] = {}
        for entry in entries:
            self._add(entry)
        self._join_boundaries()

    def pause_from(self, state: int) -> None:
        """Let a pause, or the end, follow a state at the start of an utterance."""
        self._epsilons += [(state, self._tail(0, silence), 0, 0) for silence in self._acoustics.silences]

    def as_fst(self, *, pushes: bool) -> Fst:
        """The graph, which starts at state 0. If it `pushes`, a path pays as early as it must, as in HCLG.fst."""
        templates = np.array([arc for arcs in self._templates for arc in arcs], np.int64).reshape(-1, 3)
        bounds = running_total(np.array(list(map(len, self._templates)), np.int64))
        shapes, bases = np.array(self._copies, np.int64).reshape(-1, 2).T
        sources, copies = np.array(self._entrances, np.int64).reshape(-1, 2).T
        opening = np.add.reduceat(templates[:, 0] < 0, bounds[:-1], dtype=np.int64) if len(templates) else bounds[:0]
        inner, inner_arcs = spans((bounds[:-1] + opening)[shapes], (np.diff(bounds) - opening)[shapes])
        outer, outer_arcs = spans(bounds[shapes[copies]], opening[shapes[copies]])
        epsilons, steps = np.array(self._epsilons).reshape(-1, 4), templates[np.append(inner_arcs, outer_arcs), 2]
        source = np.concatenate([bases[inner] + templates[inner_arcs, 0], sources[outer], epsilons[:, 0]]).astype(int)
        arcs = np.zeros(len(source), ARC)
        targets = bases[inner] + templates[inner_arcs, 1], bases[copies[outer]] + templates[outer_arcs, 1]
        arcs["next"] = np.concatenate([*targets, epsilons[:, 1]])
        arcs["ilabel"][: len(steps)], arcs["olabel"][len(steps) :] = steps, epsilons[:, 2]
        arcs["weight"] = np.append(self._acoustics.step_costs[steps], epsilons[:, 3])
        paid = np.maximum(-np.log(self._masses), 0)[self.nodes] * pushes
        paid[: len(self._boundaries)] = [-boundary.offset for boundary in self._boundaries]
        arcs["weight"] += paid[arcs["next"]] - paid[source]
        (finals := np.full(len(self.nodes), np.inf, np.float32))[self._end] = self._end_cost
        return Fst(
            0, finals, running_total(np.bincount(source, minlength=len(finals))), arcs[source.argsort(kind="stable")]
        )

    def _add(self, entry: Entry) -> None:
        phones, contexts, mass = entry.phones, self._acoustics.contexts, math.exp(-entry.cost)
        key = phones[0], _ALONE if len(phones) == 1 else phones[1] if contexts.sees_right else _ANY
        if key not in self._roots:
            self._roots[key] = (node := self._node(NO_NODE)), self._state(node)
        node, state = self._roots[key]
        self._masses[node] += mass
        for hmm in map(contexts.hmm, phones, phones[1:], phones[2:]):
            if not (child := self._children.get((node, hmm))):
                below = self._node(node)
                child = self._children[node, hmm] = below, self._copy(hmm, below)
                self._entrances.append((state, len(self._copies) - 1))
            node, state = child
            self._masses[node] += mass
        self.leaves.append((node, entry.words[0]))
        last = self._tail(*phones[-2:]) if len(phones) > 1 else self._fan([way for _, way in self._ways_on(phones[0])])
        for word in entry.words[:0:-1]:
            self._epsilons.append((before := self._state(NO_NODE), last, word, 0))
            last = before
        self._epsilons.append((state, last, entry.words[0], entry.cost))

    def _join_boundaries(self) -> None:
        """Add each word's first phone, in the context of each boundary's."""
        contexts, pause, copies = self._acoustics.contexts, (*self._acoustics.silences, 0)[0], dict[object, int]()
        by_first: dict[int, list[tuple[int, int, int, int]]] = {}
        for (first, second), (node, state) in self._roots.items():
            by_first.setdefault(first, []).append((first, pause if second == _ALONE else second, node, state))
        for source, boundary in enumerate(self._boundaries):
            for firsts in by_first if boundary.firsts is None else boundary.firsts:
                for first, second, node, state in by_first.get(firsts, ()):
                    if (key := (node, hmm := contexts.hmm(boundary.left, first, second))) not in copies:
                        self._epsilons.append((self._copy(hmm, node), state, 0, 0))
                        copies[key] = len(self._copies) - 1
                    self._entrances.append((source, copies[key]))

    def _ways_on(self, phone: int) -> list[tuple[int, int]]:
        """After a word's last phone or a pause: each phone that can be next, with the state for that.

        As in Kaldi's lexicons, a pause is as likely as none.
        """
        pauses = [(pause, self._tail(phone, pause)) for pause in self._acoustics.silences if pause != phone]
        return [*self._exits(phone).items(), *pauses, (0, self._end)]

    def _tail(self, left: int, phone: int) -> int:
        """The state before a word's last phone, or a pause."""
        contexts = self._acoustics.contexts
        key = phone, left if contexts.sees_right else contexts.hmm(left, phone, 0)
        if key not in self._tails:
            self._tails[key] = state = self._state(NO_NODE)
            by_hmm: dict[Hmm, list[int]] = {}
            for right, way in self._ways_on(phone):
                by_hmm.setdefault(contexts.hmm(left, phone, right), []).append(way)
            for hmm, ways in by_hmm.items():
                if (shared := (hmm, self._fan(ways))) not in self._tails:
                    self._epsilons.append((self._copy(hmm, NO_NODE), shared[1], 0, 0))
                    self._tails[shared] = len(self._copies) - 1
                self._entrances.append((state, self._tails[shared]))
        return self._tails[key]

    def _fan(self, ways: Iterable[int]) -> int:
        """A state that leads to some others."""
        if (key := frozenset(ways)) not in self._tails:
            self._tails[key] = self._state(NO_NODE)
            self._epsilons += [(self._tails[key], to, 0, -_TIE_BONUS * (to > self._end)) for to in sorted(key)]
        return self._tails[key]

    def _node(self, parent: int) -> int:
        self.parents.append(parent)
        self._masses.append(0.0)
        return len(self.parents) - 1

    def _state(self, node: int) -> int:
        self.nodes.append(node)
        return len(self.nodes) - 1

    def _copy(self, hmm: Hmm, node: int) -> int:
        """Add an HMM's states, with no way in yet. Returns the last."""
        if (shape := self._shapes.get(hmm)) is None:
            shape = self._shapes[hmm] = len(self._templates)
            self._templates.append(arcs := _template(hmm, self._acoustics))
            self._sizes.append(1 + max(target for _, target, _ in arcs))
        self._copies.append((shape, len(self.nodes)))
        self.nodes += [node] * self._sizes[shape]
        return len(self.nodes) - 1


def _template(hmm: Hmm, acoustics: Acoustics) -> list[tuple[int, int, int]]:
    """An HMM's arcs as source, target and transition-id. Those from state -1 enter it, and come first.

    As in the graphs that mkgraph.sh makes, a state's self-loops follow each transition out of it.
    """
    model, phones, moves = acoustics.transitions, acoustics.phones, []
    for state, first in enumerate(hmm):
        step = first
        while step < len(model.firsts) and model.firsts[step] == first:
            moves += [(state, int(model.targets[step]), step)] * int(step != model.self_loops[step])
            step += 1
    moves.sort(key=lambda move: move[1] < 0)
    arcs = [(-1, index, step) for index, (state, _, step) in enumerate(moves) if state == 0]
    for index, (_, target, step) in enumerate(moves):
        arcs += [(index, index, int(model.self_loops[step]))] * bool(model.self_loops[step])
        arcs += [(index, after, onward) for after, (state, _, onward) in enumerate(moves) if state == target]
    lasts, count = [index for index, (_, target, _) in enumerate(moves) if target < 0], len(moves)
    if phones.gap and phones.places[model.phones[hmm[0]]] in (BEGIN, INTERNAL):
        (first,) = acoustics.contexts.hmm(0, phones.gap, 0)
        loop = int(model.self_loops[first])
        arcs += [(lasts[0], count, first + (first == loop)), (count, count, loop)]
        lasts, count = [*lasts, count], count + 1
    return arcs + [(last, count, 0) for last in lasts if len(lasts) > 1]
