"""Rescore a lattice with a model that is too slow for all of it, by following its most promising arcs first.

This is the pruned composition of Xu et al. (2018), with Kaldi's order of arcs, so that its results are Kaldi's. That
order is one arc at a time. So whenever the model must run, it also runs for the arcs that are likely to come next.
"""

import heapq
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np

from bridge.arrays import Array
from bridge.kaldi.fst import running_total
from bridge.lattice.lattice import FINAL, Lattice, backward_costs, connect

# As in Vosk: histories that end in the same three words are one, and so few arcs, so near the best path, are scored.
_REMEMBERED_WORDS, _MOST_ARCS, _BEAM = 3, 3000, 3.0
# Estimates are renewed at this many arcs, and whenever those have grown by this factor.
_FIRST_ARCS, _GROWTH = 100, 1.5
_ARCS_AHEAD = 24


@dataclass(slots=True, eq=False)
class History:
    """A sequence of words from the start of the sentence."""

    before: Any
    """The `memory` of the history that this one extends."""
    ending: tuple[int, ...]
    """Its last few words."""
    memory: Any = None
    """What the model has made of it, once it has been asked."""
    longer: dict[int, "History"] = field(default_factory=dict)

    def then(self, word: int) -> "History":
        """This one, which must have been read, with another word."""
        if word not in self.longer:
            self.longer[word] = History(self.memory, (*self.ending, word)[-_REMEMBERED_WORDS:])
        return self.longer[word]


class SlowModel(Protocol):
    """A language model that reads whole histories, and is faster for many at once."""

    def read(self, histories: Sequence[History]) -> None:
        """Give a `memory` to each of some histories."""

    def cost(self, history: History, word: int) -> float:
        """What a word, or FINAL, costs after a history that has been read."""


@dataclass(slots=True, eq=False)
class _State:
    """A state of the input with a history."""

    place: int
    history: History
    next_arc: int
    """The best of its arcs that has not been followed."""
    forward: float
    surplus: float
    """How much more than the input says the way on from here is thought to cost."""
    arcs: list[tuple[int, int, float, float]] = field(default_factory=list)
    """Each that has been followed, with its new target, the model's cost, and its whole cost."""


def rescore_best_first(lattice: Lattice, rest: Lattice, model: SlowModel, start: History) -> Lattice:
    """The best paths of `rest`, with the model's costs added.

    `lattice` is connected and has the same arcs, with costs that are a guess at that sum.
    """
    return _Search(lattice, rest, model, start).run()


class _Search:
    def __init__(self, lattice: Lattice, rest: Lattice, model: SlowModel, start: History) -> None:
        to_end, self._bounds, arcs = backward_costs(lattice), lattice.first_arc.tolist(), lattice.arcs
        onward = to_end[arcs["next"]] + arcs["graph"] + arcs["acoustic"]
        order = np.lexsort([onward, lattice.sources()])
        self._model, self._input = model, rest._replace(arcs=(arcs := rest.arcs[order]))
        self._to_end, self._onward = to_end.tolist(), onward[order].tolist()
        self._labels, self._targets = (arcs["label"] * (arcs["label"] >= FINAL)).tolist(), arcs["next"].tolist()
        self._costs = (arcs["graph"].astype(float) + arcs["acoustic"]).tolist()
        last = lattice.state_count - 1
        self._states = [_State(0, start, 0, 0.0, 0.0), _State(last, start, self._bounds[last], math.inf, 0.0)]
        self._numbers, self._histories = {(0, start): 0}, {start.ending: start}
        self._queue: list[tuple[float, int]] = []
        self._arc_count, self._cutoff = 0, -math.inf

    def run(self) -> Lattice:
        number, limit = 0, _FIRST_ARCS
        while number != 1:  # first the input's best path, which gives the others something to beat
            number = self._follow(number)
        while limit <= self._arc_count:
            limit = int(limit * _GROWTH)
        while True:
            self._estimate()
            while self._queue and self._arc_count < limit:
                self._follow(heapq.heappop(self._queue)[1])
            if not self._queue or self._arc_count >= _MOST_ARCS:
                return self._output()
            limit = min(int(self._arc_count * _GROWTH), _MOST_ARCS)

    def _follow(self, number: int) -> int:
        """Add a state's next arc to the output, and return its target. State 1 is the end."""
        state = self._states[number]
        arc, history, target = state.next_arc, state.history, 1
        if (label := self._labels[arc]) and history.memory is None:
            self._model.read(list(dict.fromkeys([history, *self._likely_next()])))
        added = self._model.cost(history, label) if label else 0.0
        cost, state.next_arc = self._costs[arc] + added, arc + 1
        self._offer(number)
        if label != FINAL:
            if label:
                history = self._histories.setdefault((longer := history.then(label)).ending, longer)
            place, self._arc_count = self._targets[arc], self._arc_count + 1
            if (target := self._numbers.setdefault((place, history), len(self._states))) == len(self._states):
                self._states.append(_State(place, history, self._bounds[place], state.forward + cost, state.surplus))
                self._offer(target)
        state.arcs.append((arc, target, added, cost))
        return target

    def _offer(self, number: int) -> None:
        """Queue a state's next arc, if the best path through it is thought to be within the beam."""
        state = self._states[number]
        if state.next_arc < self._bounds[state.place + 1]:
            expected = state.forward + self._onward[state.next_arc] + state.surplus
            if expected < self._cutoff:
                heapq.heappush(self._queue, (expected, number))

    def _likely_next(self) -> Iterator[History]:
        """For each of the queue's first arcs, the first unread history before the best way on joins the output."""
        for _, number in heapq.nsmallest(_ARCS_AHEAD, self._queue[: 8 * _ARCS_AHEAD]):
            history, arc = self._states[number].history, self._states[number].next_arc
            while history.memory is not None and (label := self._labels[arc]) != FINAL:
                if label:
                    history = self._histories.get((longer := history.then(label)).ending, longer)
                if (self._targets[arc], history) in self._numbers:
                    break
                arc = self._bounds[self._targets[arc]]
            if history.memory is None:
                yield history

    def _in_order(self) -> list[int]:
        return sorted(range(len(self._states)), key=lambda number: self._states[number].place)

    def _estimate(self) -> None:
        """Renew the costs to and from each state, by the arcs so far, and fill the queue by them."""
        states, order = self._states, self._in_order()
        backward, previous = [math.inf] * len(states), [0] * len(states)
        backward[1] = 0.0
        for number in reversed(order[:-1]):
            backward[number] = min((cost + backward[to] for _, to, _, cost in states[number].arcs), default=math.inf)
        for state in states[1:]:
            state.forward = math.inf
        self._queue, self._cutoff = [], backward[0] + _BEAM
        for number in order:
            state = states[number]
            is_known = backward[number] < math.inf
            state.surplus = (
                backward[number] - self._to_end[state.place] if is_known else states[previous[number]].surplus
            )
            self._offer(number)
            for _, target, _, cost in state.arcs:
                if state.forward + cost < states[target].forward:
                    states[target].forward, previous[target] = state.forward + cost, number

    def _output(self) -> Lattice:
        order = self._in_order()
        by_state = [self._states[number].arcs for number in order]
        followed: Array = np.array([arc for arcs in by_state for arc in arcs])
        arcs = self._input.arcs[followed[:, 0].astype(int)]
        arcs["next"], arcs["graph"] = np.argsort(order)[followed[:, 1].astype(int)], arcs["graph"] + followed[:, 2]
        first_arc = running_total(np.array(list(map(len, by_state)))).astype(np.uint32)
        return connect(Lattice(first_arc, arcs, self._input.symbols))
