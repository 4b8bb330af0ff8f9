"""Work out at which times each node exists, and at which it is needed.

A chunk's outputs are at t = 0, s, ..., E, where s is the subsampling. Kaldi gives the network the frames
from -(left context + extra) to E + right context + extra, and a node exists wherever those frames suffice.
IfDefined asks exactly that, which is how extra context decides where a recurrence starts.
"""

import graphlib
import math
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from bridge.errors import InputError, UnsupportedModelError
from bridge.importer.nnet3 import ir
from bridge.importer.nnet3.ir import Edge, Node

_MAX_PERIOD = 10_000


@dataclass(frozen=True)
class Span:
    """The times first, first + stride, ..., E + last; with a side extended, the extra context too."""

    first: int
    last: int
    stride: int
    extends_left: bool = False
    extends_right: bool = False

    def shifted(self, offset: int) -> "Span":
        """The same times, `offset` later."""
        return replace(self, first=self.first + offset, last=self.last + offset)

    def __or__(self, other: "Span") -> "Span":
        return Span(
            min(self.first, other.first),
            max(self.last, other.last),
            math.gcd(self.stride, other.stride, self.first - other.first),
            self.extends_left or other.extends_left,
            self.extends_right or other.extends_right,
        )


@dataclass(frozen=True)
class Extent:
    """A node exists from a + after[a % period] to b - before[b % period], given the frames a to b."""

    after: NDArray[np.float64]
    before: NDArray[np.float64]


@dataclass(frozen=True)
class Loop:
    """A recurrence. Its step for time t computes `order`, each node for time t + shifts[node]."""

    order: list[Node]
    shifts: dict[Node, int]
    backward: bool

    def delay(self, node: Node, edge: Edge) -> int:
        """How many frames ago the value of an edge inside the loop was computed."""
        return abs(self.shifts[node] + edge.offset - self.shifts[edge.node])

    def inner_edges(self) -> list[tuple[Node, Edge]]:
        """The edges inside the loop, with their readers."""
        return [(node, edge) for node in self.order for edge in node.inputs if edge.node in self.shifts]


class Timing:
    """Works out at which times each node of a network is computed.

    `steps` is the order of computation. Nodes that never change over time are not in `spans`.
    """

    def __init__(self, output: Node, subsampling: int) -> None:
        groups = ir.groups(output)
        nodes = [node for group in groups for node in group]
        self.period = math.lcm(*(node.op.modulus for node in nodes if isinstance(node.op, ir.Round)))
        if self.period > _MAX_PERIOD:
            raise UnsupportedModelError(f"Round with a period of {self.period} frames is not supported")
        self.subsampling = subsampling
        self.steps = [_plan_loop(group) if ir.is_recurrent(group) else group[0] for group in groups]
        self._extents: dict[Node, Extent] = {}
        self._timed: set[Node] = set()
        for group in groups:
            self._find_extents(group)
        if any(isinstance(node.op, ir.Pool) and node not in self._timed for node in nodes):
            raise UnsupportedModelError("statistics of what never changes are not supported")
        extent = self._extents[output]
        if not np.isfinite([extent.after, extent.before]).all():
            raise UnsupportedModelError("an output that needs no input frame is not supported")
        self.context = max(int(extent.after.max()), 0), max(int(extent.before.max()), 0)
        self.spans = {output: Span(0, 0, subsampling)}
        for step in reversed(self.steps):
            self._pass_needs(step)

    def extent(self, edge: Edge) -> Extent:
        """Where the value of `edge` exists, in its reader's time."""
        extent = self._extents[edge.node]
        return Extent(extent.after - edge.offset, extent.before + edge.offset)

    def may_lack(self, node: Node) -> tuple[bool, bool]:
        """Whether a Failover's or a Pool's first input may not exist at some needed time, on the left and the right."""
        if node not in self.spans or not isinstance(node.op, ir.Failover | ir.Pool):
            return False, False
        span, extent = self._wanted(node), self.extent(node.inputs[0])
        after, before = extent.after.max(), extent.before.max()
        return (
            bool(after > -np.inf and (span.extends_left or span.first < after - self.context[0])),
            bool(before > -np.inf and (span.extends_right or span.last > self.context[1] - before)),
        )

    def need(self, node: Node) -> Span:
        """The times at which a node reads its inputs, before their offsets.

        A Pool's window may be far wider than a chunk, so it reads only as far as its input can exist.
        """
        span = self._wanted(node)
        if not isinstance(node.op, ir.Pool):
            return span
        extent, step = self.extent(node.inputs[0]), node.op.step
        if span.last > (last := self.context[1] - extent.before.min()):
            span = replace(span, last=int(last) // span.stride * span.stride, extends_right=True)
        if span.first < (first := extent.after.min() - self.context[0]):
            span = replace(span, first=int(first) // step * step, extends_left=True)
        return replace(span, first=min(span.first, span.last // step * step))

    def _find_extents(self, group: list[Node]) -> None:
        """Start from existing nowhere, and repeat until nothing changes."""
        if any(
            (isinstance(node.op, ir.Source) and node.op.has_time) or any(e.node in self._timed for e in node.inputs)
            for node in group
        ):
            self._timed.update(group)
        nowhere = np.full(self.period, np.inf)
        self._extents |= dict.fromkeys(group, Extent(nowhere, nowhere))
        for _ in range(len(group) + 2):
            settled = True
            for node in group:
                old, new = self._extents[node], self._extent_of(node)
                settled &= np.array_equal([old.after, old.before], [new.after, new.before])
                self._extents[node] = new
            if settled:
                return
        raise UnsupportedModelError("a recurrence that can run on without input is not supported")

    def _extent_of(self, node: Node) -> Extent:
        always = np.full(self.period, -np.inf)
        if isinstance(node.op, ir.Source) and node.op.name == "input":
            return Extent(np.zeros(self.period), np.zeros(self.period))
        if not node.inputs or (isinstance(node.op, ir.Failover) and len(node.inputs) == 1):
            return Extent(always, always)
        extents = [self.extent(edge) for edge in node.inputs]
        if isinstance(node.op, ir.Round):
            # The edge's offset applies after rounding.
            phase, m = np.arange(self.period), node.op.modulus
            first = np.ceil((phase + extents[0].after - node.op.last) / m) * m
            last = np.floor((phase - extents[0].before - node.op.first) / m) * m + m - 1
            return Extent(first - phase, phase - last)
        combine = np.min if isinstance(node.op, ir.Failover) else np.max
        return Extent(combine([e.after for e in extents], 0), combine([e.before for e in extents], 0))

    def _pass_needs(self, step: Node | Loop) -> None:
        if isinstance(step, Loop):
            span = self._loop_span(step)
            self.spans |= {node: span.shifted(shift) for node, shift in step.shifts.items()}
        inside = step.order if isinstance(step, Loop) else [step]
        for node in inside:
            for edge in node.inputs:
                if edge.node in self._timed and edge.node not in inside:
                    need = self.need(node).shifted(edge.offset)
                    self.spans[edge.node] = self.spans.get(edge.node, need) | need

    def _wanted(self, node: Node) -> Span:
        span, op = self.spans[node], node.op
        if not isinstance(op, ir.Round):
            return span
        first, rounded = span.first // op.modulus * op.modulus, math.gcd(op.modulus, self.subsampling)
        stride = math.gcd(op.step, rounded) if isinstance(op, ir.Pool) else rounded
        return replace(span, first=first + op.first, last=span.last // rounded * rounded + op.last, stride=stride)

    def _loop_span(self, loop: Loop) -> Span:
        """What its readers need, reaching back to where the recurrence starts."""
        sides = {n: self._extents[n].before if loop.backward else self._extents[n].after for n in loop.order}
        sign = -1 if loop.backward else 1
        starts = [side.min() - sign * loop.shifts[node] for node, side in sides.items() if side.min() > -np.inf]
        if not starts:
            raise UnsupportedModelError("a recurrence that needs no input frame is not supported")
        needs = [self.spans[node].shifted(-shift) for node, shift in loop.shifts.items() if node in self.spans]
        span = needs[0]
        for need in needs:
            span |= need
        edges = loop.inner_edges()
        stride = math.gcd(span.stride, *(loop.delay(node, edge) for node, edge in edges))
        # A node that exists at all times has a value before the start, too, which a delayed reader sees.
        margin = sum(loop.delay(node, edge) for node, edge in edges if sides[edge.node].min() == -np.inf)
        reach = self.context[loop.backward] - int(min(starts)) + margin
        if loop.backward:
            steps = max(reach - span.last, 0) // stride
            return replace(span, last=span.last + steps * stride, stride=stride, extends_right=True)
        steps = max(reach + span.first, 0) // stride
        return replace(span, first=span.first - steps * stride, stride=stride, extends_left=True)


def _plan_loop(group: list[Node]) -> Loop:
    """Find a direction, and a shift for each node, with which every edge looks back (Bellman-Ford)."""
    if any(isinstance(node.op, ir.Round) for node in group):
        raise UnsupportedModelError("Round or statistics inside a recurrence are not supported")
    edges = [(node, edge) for node in group for edge in node.inputs if edge.node in group]
    for sign in (1, -1):
        ahead = dict.fromkeys(group, 0)
        for _ in range(len(group) + 1):
            late = [(node, edge) for node, edge in edges if ahead[node] + sign * edge.offset > ahead[edge.node]]
            for node, edge in late:
                ahead[edge.node] = max(ahead[edge.node], ahead[node] + sign * edge.offset)
        if not late:
            break
    else:
        raise UnsupportedModelError("a recurrence that runs both ways at once is not supported")
    shifts = {node: sign * frames for node, frames in ahead.items()}
    sorter = graphlib.TopologicalSorter[Node](dict.fromkeys(group, ()))
    for node, edge in edges:
        if shifts[node] + edge.offset == shifts[edge.node]:
            sorter.add(node, edge.node)
    try:
        return Loop(list(sorter.static_order()), shifts, backward=sign < 0)
    except graphlib.CycleError:
        raise InputError("a node depends on itself at the same time") from None
