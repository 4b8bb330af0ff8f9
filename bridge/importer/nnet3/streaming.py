"""A network as a graph that takes a fixed step of frames at a time, and carries its state from step to step.

Each node computes only the times that are new in a step. The earlier rows that its readers need, and the registers of
each recurrence, are the state, so no context is computed twice.
"""

import math

import numpy as np
import onnx

from bridge.importer.graph_builder import GraphBuilder, floats, ints, make_model, tensor
from bridge.importer.nnet3 import ir
from bridge.importer.nnet3.compiler import time_network
from bridge.importer.nnet3.emitter import PER_FRAME, Emitter, Tensor
from bridge.importer.nnet3.ir import Edge, Node
from bridge.importer.nnet3.reader import Nnet3
from bridge.importer.nnet3.timing import Loop, Timing
from bridge.importer.recurrence import Step, scan_from
from bridge.model.description import StreamLayout
from bridge.model.import_options import ImportOptions

Times = np.typing.NDArray[np.int64]

# The clock in the state stops here, long after every node has come to exist, and while a float32 still counts.
_LAST_TIME = 1 << 20


def compile_stream(nnet: Nnet3, subsampling: int, least_frames: int) -> tuple[onnx.ModelProto, StreamLayout]:
    """The graph for a network that needs no frame from the end of an utterance.

    Its inputs are `frames` [B, step, D + I], each with its i-vector, and `state` [B, S], which starts as zeros. Its
    `output` is [B, rows * P + S]: the scores, and the next state.
    """
    network, timing = time_network(nnet, ImportOptions(subsampling=subsampling, looped=True))
    unit = math.lcm(subsampling, network.modulus, timing.period)
    g, step = GraphBuilder(), -(-least_frames // unit) * unit
    emitter = _StreamEmitter(g, timing, step, network.input_dim)
    scores = g.op("Flatten", emitter.values[network.output].name)
    g.rename(g.concat([scores, *emitter.next_state]), "output")
    inputs = [tensor("frames", "batch", step, network.input_dim + network.ivector_dim)]
    inputs.append(tensor("state", "batch", emitter.state_size))
    graph = g.finish(inputs, [tensor("output", "batch", step // subsampling * network.output.dim + emitter.state_size)])
    return make_model(graph), StreamLayout(step, emitter.lookahead, emitter.warm_up_steps, emitter.state_size)


class _StreamEmitter(Emitter):
    """Times count from the first output of the current step."""

    def __init__(self, g: GraphBuilder, timing: Timing, step: int, input_dim: int) -> None:
        self._g, self._timing, self._step, self._input_dim = g, timing, step, input_dim
        spans, gap = timing.spans, timing.subsampling - 1
        sources = [node for node in spans if isinstance(node.op, ir.Source)]
        self.lookahead = max(timing.context[1], *(spans[node].last - gap for node in sources))
        self._new = {
            node: np.arange(s.last - gap - 1, s.last - gap - 1 + step, s.stride) + s.stride for node, s in spans.items()
        }
        self._new |= dict.fromkeys(sources, np.arange(step) + self.lookahead)
        self.warm_up_steps = max(0, *(-((spans[node].first - int(new[0])) // step) for node, new in self._new.items()))
        self._earliest = {node: int(new[0]) for node, new in self._new.items()}
        for group in timing.steps:
            inside = group.order if isinstance(group, Loop) else [group]
            for node, edge in ((reader, edge) for reader in inside for edge in reader.inputs):
                if edge.node in spans and edge.node not in inside:
                    self._earliest[edge.node] = min(self._earliest[edge.node], int(self._wanted(node, edge)[0]))
        self._with_history: dict[Node, str] = {}
        self.next_state: list[str] = []
        self.state_size = 0
        self._time = self._take_state(1, 1)
        self._give_state(g.op("Min", g.op("Add", self._time, floats(step)), floats(_LAST_TIME)))
        self.values = {}
        self._emit_steps()

    def _wanted(self, node: Node, edge: Edge) -> Times:
        """The times of `edge.node` that the new rows of `node` read."""
        modulus = node.op.modulus if isinstance(node.op, ir.Round) else 1
        return self._new[node] // modulus * modulus + edge.offset

    def _take_state(self, rows: int, columns: int) -> str:
        """The next part of the state. `_give_state` must be called for the parts in the same order."""
        start, self.state_size = self.state_size, self.state_size + rows * columns
        return self._g.op("Reshape", self._g.slice("state", 1, start, self.state_size), ints(0, rows, columns))

    def _give_state(self, value: str) -> None:
        self.next_state.append(self._g.op("Flatten", value))

    def _frames(self, node: Node, name: str) -> str:
        g = self._g
        if isinstance(node.op, ir.Source):
            return (
                g.slice("frames", 2, 0, self._input_dim) if name == "input" else g.slice("frames", 2, self._input_dim)
            )
        return g.slice("frames", 1, 0, len(self._new[node]))

    def _rounded(self, node: Node, op: ir.Round) -> str:
        return self._read(node, node.inputs[0]).name

    def _read(self, node: Node, edge: Edge) -> Tensor:
        g, source, value = self._g, edge.node, self.values[edge.node]
        if value.level != PER_FRAME:
            return value
        new, wanted = self._new[source], self._wanted(node, edge)
        stride, name, first = self._step // len(new), value.name, int(new[0])
        if wanted[0] < first:
            first, rows = self._earliest[source], (first - self._earliest[source]) // stride
            if source not in self._with_history:
                self._with_history[source] = g.op("Concat", self._take_state(rows, source.dim), name, axis=1)
                self._give_state(g.slice(self._with_history[source], 1, -rows))
            name = self._with_history[source]
        elif np.array_equal(wanted, new):
            return value
        indices = (wanted - first) // stride
        if isinstance(node.op, ir.Round):
            return Tensor(g.op("Gather", name, indices, axis=1), PER_FRAME)
        every = self._step // len(wanted) // stride
        return Tensor(g.slice(name, 1, int(indices[0]), int(indices[-1]) + 1, every), PER_FRAME)

    def _mask(self, node: Node) -> str | None:
        if not isinstance(node.op, ir.Failover) or not self._timing.may_lack(node)[0]:
            return None
        g, given, after = self._g, -self._timing.context[0], self._timing.extent(node.inputs[0]).after
        starts = given + after[given % len(after)] - self._new[node] + self.warm_up_steps * self._step
        return g.op("Cast", g.op("GreaterOrEqual", self._time, floats(starts)[:, None]), to=onnx.TensorProto.FLOAT)

    def _is_bottleneck(self, node: Node) -> bool:
        return False

    def _scan(self, loop: Loop, step: Step, state_dims: list[int], inputs: list[str]) -> list[str]:
        states, outputs = scan_from(self._g, step, [self._take_state(1, dim) for dim in state_dims], inputs)
        for state in states:
            self._give_state(state)
        return outputs
