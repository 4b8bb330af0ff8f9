"""Write the timed network as ONNX operators."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import onnx

from bridge.importer.graph_builder import GraphBuilder, floats, ints
from bridge.importer.nnet3 import ir
from bridge.importer.nnet3.clock import Clock
from bridge.importer.nnet3.ir import Edge, Node
from bridge.importer.nnet3.timing import Loop, Timing
from bridge.importer.nnet3.undefined_frames import select
from bridge.importer.recurrence import Step, scan

# A value's shape: [1, 1, D], [B, 1, D] or [B, T, D].
CONSTANT, PER_CHUNK, PER_FRAME = range(3)


class Tensor(NamedTuple):
    """A name in the graph, and how much of its shape it fills."""

    name: str
    level: int


class Emitter:
    """Emits `timing.steps` in order."""

    def __init__(self, g: GraphBuilder, timing: Timing) -> None:
        self._g, self._timing, self._clock = g, timing, Clock(g, timing)
        self.values: dict[Node, Tensor] = {}
        self._emit_steps()

    def _emit_steps(self) -> None:
        for step in self._timing.steps:
            if isinstance(step, Loop):
                self._loop(step)
            else:
                self.values[step] = self._node(step)

    def _node(self, node: Node) -> Tensor:
        g, op, spans = self._g, node.op, self._timing.spans
        if isinstance(op, ir.Source):
            if op.has_time:
                return Tensor(self._frames(node, op.name), PER_FRAME)
            return Tensor(g.op("Unsqueeze", op.name, ints(1)), PER_CHUNK)
        if isinstance(op, ir.Constant):
            return Tensor(g.constant(floats(op.values)[None, None]), CONSTANT)
        if isinstance(op, ir.Pool):
            return Tensor(self._pooled(node, op), PER_FRAME)
        if isinstance(op, ir.Round):
            return Tensor(self._rounded(node, op), PER_FRAME) if node in spans else self.values[node.inputs[0].node]
        if isinstance(op, ir.Linear) and self._is_bottleneck(node):
            return self._bottleneck(node, op)
        value = _compute(g, node, [self._read(node, edge) for edge in node.inputs], self._mask(node))
        if node in spans and value.level != PER_FRAME:  # a Failover that always takes its timeless input
            frames = Tensor(self._frames(node, "input"), PER_FRAME)
            return Tensor(_broadcast(g, [value, frames])[0], PER_FRAME)
        return value

    def _frames(self, node: Node, name: str) -> str:
        """The rows of one of the graph's inputs at the times of `node`."""
        return self._clock.frames(name, self._timing.spans[node])

    def _rounded(self, node: Node, op: ir.Round) -> str:
        (source, offset), spans = node.inputs[0], self._timing.spans
        return self._clock.rounded(self.values[source].name, spans[source], spans[node], op.modulus, offset)

    def _pooled(self, node: Node, op: ir.Pool) -> str:
        """Sum a node over windows of time, as differences of running totals. Doubles keep them as exact as Kaldi's."""
        g, timing, edge = self._g, self._timing, node.inputs[0]
        have = timing.spans[edge.node].shifted(-edge.offset)
        rows, start = self._clock.existing(
            self.values[edge.node].name, have, timing.need(node), timing.extent(edge), op.step
        )
        padded = g.op("Cast", g.op("Pad", rows, ints(0, 1, 0, 0, 0, 0)), to=onnx.TensorProto.DOUBLE)
        totals, count = g.op("CumSum", padded, np.array(1)), g.slice(g.op("Shape", rows), 0, 1, 2)
        before, after = (
            g.op("Gather", totals, self._clock.rows_before(timing.spans[node], op, shift, start, count), axis=1)
            for shift in (op.first, op.last + op.step)
        )
        return g.op("Cast", g.op("Sub", after, before), to=onnx.TensorProto.FLOAT)

    def _scan(self, loop: Loop, step: Step, state_dims: list[int], inputs: list[str]) -> list[str]:
        return scan(self._g, step, state_dims, inputs, backward=loop.backward)

    def _read(self, node: Node, edge: Edge) -> Tensor:
        value, spans = self.values[edge.node], self._timing.spans
        if value.level != PER_FRAME:
            return value
        return Tensor(self._clock.narrow(value.name, spans[edge.node], spans[node].shifted(edge.offset)), PER_FRAME)

    def _mask(self, node: Node) -> str | None:
        if not isinstance(node.op, ir.Failover) or not any(sides := self._timing.may_lack(node)):
            return None
        return self._clock.exists(self._timing.extent(node.inputs[0]), self._timing.spans[node], sides)

    def _is_bottleneck(self, node: Node) -> bool:
        """Whether it narrows several offsets of one node, which holds just the frames that they need."""
        source, spans = node.inputs[0].node, self._timing.spans
        if len(node.inputs) < 2 or node.dim >= source.dim or source not in spans:
            return False
        needs = [spans[node].shifted(edge.offset) for edge in node.inputs]
        is_tight = functools.reduce(lambda a, b: a | b, needs) == spans[source]
        is_one_node = all(edge.node is source for edge in node.inputs)
        return is_one_node and is_tight and spans[source].stride == spans[node].stride

    def _bottleneck(self, node: Node, op: ir.Linear) -> Tensor:
        """Multiply first and shift afterwards, so that the narrow side is what gets copied."""
        g, spans, source = self._g, self._timing.spans, node.inputs[0].node
        products = g.split(g.affine(self.values[source].name, np.vstack(op.weights)), [node.dim] * len(op.weights))
        terms = [
            Tensor(self._clock.narrow(product, spans[source], spans[node].shifted(edge.offset)), PER_FRAME)
            for product, edge in zip(products, node.inputs, strict=True)
        ]
        return _add(g, terms, op.bias)

    def _loop(self, loop: Loop) -> None:
        stride = self._timing.spans[loop.order[0]].stride
        depths: dict[Node, int] = {}
        for node, edge in loop.inner_edges():
            depths[edge.node] = max(depths.get(edge.node, 0), loop.delay(node, edge) // stride)
        # One state for each node and each number of steps that it is remembered for.
        registers = [(node, age) for node, depth in depths.items() for age in range(1, depth + 1)]
        outer = {(n, e): self._read(n, e) for n in loop.order for e in n.inputs if e.node not in loop.shifts}
        masks = {node: mask for node in loop.order if (mask := self._mask(node))}
        scanned = list(dict.fromkeys([*(v.name for v in outer.values() if v.level == PER_FRAME), *masks.values()]))
        others = [n for s in self._timing.steps if s is not loop for n in (s.order if isinstance(s, Loop) else [s])]
        read_outside = {edge.node for node in others for edge in node.inputs}
        results = [node for node in loop.order if node in read_outside]

        def step(body: GraphBuilder, states: list[str], frames: list[str]) -> tuple[list[str], list[str]]:
            known = dict(zip(registers, states, strict=True))
            now = dict(zip(scanned, frames, strict=True))
            for node in loop.order:
                inputs = [
                    Tensor(now.get(value.name, value.name), value.level)
                    if (value := outer.get((node, edge)))
                    else Tensor(known[edge.node, loop.delay(node, edge) // stride], PER_FRAME)
                    for edge in node.inputs
                ]
                known[node, 0] = _compute(body, node, inputs, now.get(masks.get(node, ""))).name
            return [known[node, age - 1] for node, age in registers], [known[node, 0] for node in results]

        names = self._scan(loop, step, [node.dim for node, _ in registers], scanned)
        self.values |= {node: Tensor(name, PER_FRAME) for node, name in zip(results, names, strict=True)}


def _compute(g: GraphBuilder, node: Node, inputs: list[Tensor], mask: str | None) -> Tensor:
    """A node's value from inputs at the right times: all frames at once, or one step of a loop."""
    op, level = node.op, max(value.level for value in inputs)
    if isinstance(op, ir.Linear):
        terms = []
        for term_level in sorted({value.level for value in inputs}):
            alike = [i for i, value in enumerate(inputs) if value.level == term_level]
            x = g.concat([inputs[i].name for i in alike])
            terms.append(Tensor(g.affine(x, np.hstack([op.weights[i] for i in alike])), term_level))
        return _add(g, terms, op.bias)
    if isinstance(op, ir.Mix):
        terms = [
            value if (scale == 1).all() else Tensor(g.op("Mul", value.name, _compact(scale)), value.level)
            for value, scale in zip(inputs, op.scales, strict=True)
        ]
        return _add(g, terms, op.shift)
    if isinstance(op, ir.Failover):
        return Tensor(select(g, mask, *(value.name for value in inputs)), level) if mask else inputs[0]
    if isinstance(op, ir.Columns):
        return Tensor(g.slice(inputs[0].name, -1, op.start, op.start + node.dim), level)
    names = _broadcast(g, inputs)
    return Tensor(op.emit(g, *names) if isinstance(op, ir.Apply) else g.concat(names), level)


def _add(g: GraphBuilder, terms: Sequence[Tensor], bias: ir.Weights) -> Tensor:
    """Smaller shapes are added first."""
    first, *rest = sorted(terms, key=lambda value: value.level)
    x = g.op("Add", first.name, _compact(bias)) if bias.any() else first.name
    for term in rest:
        x = g.op("Add", x, term.name)
    return Tensor(x, max(term.level for term in terms))


def _compact(vector: ir.Weights) -> np.typing.NDArray[np.float32]:
    return floats(vector[0] if (vector == vector[0]).all() else vector)


def _broadcast(g: GraphBuilder, values: Sequence[Tensor]) -> list[str]:
    fullest = max(values, key=lambda value: value.level)
    if all(value.level == fullest.level for value in values):
        return [value.name for value in values]
    shape = g.op("Concat", g.slice(g.op("Shape", fullest.name), 0, 0, 2), ints(1), axis=0)
    return [v.name if v.level == fullest.level else g.op("Expand", v.name, shape) for v in values]
