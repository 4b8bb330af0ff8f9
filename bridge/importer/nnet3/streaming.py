"""A network as a graph that takes frames in fixed steps, and carries its state from step to step.

Each node computes only the times that are new in a step. The earlier rows that its readers need, and the registers of
each recurrence, are the state, so no context is computed twice.
"""

import math

import numpy as np
import onnx

from bridge.arrays import Array
from bridge.errors import InputError
from bridge.importer.graph_builder import END, GraphBuilder, floats, ints, make_model, tensor
from bridge.importer.nnet3 import ir
from bridge.importer.nnet3.compiler import time_network
from bridge.importer.nnet3.emitter import PER_FRAME, Emitter, Tensor
from bridge.importer.nnet3.ir import Edge, Node
from bridge.importer.nnet3.reader import Nnet3
from bridge.importer.nnet3.timing import Loop, Timing
from bridge.importer.recurrence import Step, scan_from
from bridge.model.description import MOST_STEPS, StreamLayout
from bridge.model.import_options import ImportOptions

Times = np.typing.NDArray[np.int64]

# The clock in the state stops here, long after every node has come to exist, and while a float32 still counts.
_LAST_TIME = 1 << 20


def compile_stream(nnet: Nnet3, subsampling: int, least_frames: int) -> tuple[onnx.ModelProto, StreamLayout]:
    """The graph for a network that needs no frame from the end of an utterance.

    It takes `frames` [B, T, D + I], each with its i-vector, and gives `output` [B, rows, P]. T is up to MOST_STEPS
    steps. A stream's state is a row of each of the tables `state0`, `state1`..., and starts as zeros. It is read from
    `rows` [B] and written to `next_rows` [B, 1] of `next_state0`..., which may be the same memory, so that it never
    leaves the device.
    """
    network, timing = time_network(nnet, ImportOptions(subsampling=subsampling, looped=True))
    unit = math.lcm(subsampling, network.modulus, timing.period)
    g, step = GraphBuilder(), -(-least_frames // unit) * unit
    emitter = _StreamEmitter(g, timing, step, network.input_dim)
    g.op("Identity", emitter.values[network.output].name, to_name="output")
    inputs = [
        tensor("frames", "batch", "frames", network.input_dim + network.ivector_dim),
        tensor("rows", "batch", element=onnx.TensorProto.INT64),
        tensor("next_rows", "batch", 1, element=onnx.TensorProto.INT64),
    ]
    outputs = [tensor("output", "batch", "rows", network.output.dim)]
    for (name, shape), value in zip(emitter.states.items(), emitter.next_states, strict=True):
        inputs.append(tensor(name, "streams", *shape))
        outputs.append(tensor(g.op("ScatterND", name, "next_rows", value, to_name=f"next_{name}"), "streams", *shape))
    layout = StreamLayout(step, emitter.lookahead, emitter.warm_up_steps, emitter.states)
    return make_model(g.finish(inputs, outputs)), layout


class _StreamEmitter(Emitter):
    """Times are those of a run of one step, and count from its first output. A longer run repeats their pattern."""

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
        self.states: dict[str, tuple[int, int]] = {}
        self.next_states: list[str] = []
        self._time = self._take_state(1, 1)
        self._steps = g.op("Div", g.slice(g.op("Shape", "frames"), 0, 1, 2), ints(step))
        elapsed = g.slice(self._repeated(floats([step]), step), 0, -1)
        self.next_states.append(g.op("Min", g.op("Add", self._time, elapsed), floats(_LAST_TIME)))
        self.values = {}
        self._emit_steps()

    def _wanted(self, node: Node, edge: Edge) -> Times:
        """The times of `edge.node` that the new rows of `node` read."""
        modulus = node.op.modulus if isinstance(node.op, ir.Round) else 1
        return self._new[node] // modulus * modulus + edge.offset

    def _repeated(self, values: Array, increase: int) -> str:
        """One step's `values` for each step of the run, higher each time by `increase`.

        They are cut from a constant, since a tensor made from a shape would have to be copied to a GPU for each run.
        """
        table = np.concatenate([values + increase * number for number in range(MOST_STEPS)])
        return self._g.op("Slice", table, ints(0), self._g.op("Mul", self._steps, ints(len(values))), ints(0))

    def _take_state(self, rows: int, columns: int) -> str:
        """The next part of the state. Their new values must be added to `next_states` in the same order."""
        self.states[name := f"state{len(self.states)}"] = rows, columns
        return self._g.op("Gather", name, "rows")

    def _frames(self, node: Node, name: str) -> str:
        g = self._g
        if isinstance(node.op, ir.Source):
            return (
                g.slice("frames", 2, 0, self._input_dim) if name == "input" else g.slice("frames", 2, self._input_dim)
            )
        return g.slice("frames", 1, 0, END, self._step // len(self._new[node]))

    def _pooled(self, node: Node, op: ir.Pool) -> str:
        raise InputError("it pools statistics over its chunks")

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
                self.next_states.append(g.slice(self._with_history[source], 1, -rows))
            name = self._with_history[source]
        elif np.array_equal(wanted, new):
            return value
        indices = (wanted - first) // stride
        if isinstance(node.op, ir.Round):
            return Tensor(g.op("Gather", name, self._repeated(indices, len(new)), axis=1), PER_FRAME)
        every = self._step // len(wanted) // stride
        unread = int(new[-1] - wanted[-1]) // stride
        return Tensor(g.slice(name, 1, int(indices[0]), -unread or END, every), PER_FRAME)

    def _mask(self, node: Node) -> str | None:
        if not isinstance(node.op, ir.Failover) or not self._timing.may_lack(node)[0]:
            return None
        g, given, after = self._g, -self._timing.context[0], self._timing.extent(node.inputs[0]).after
        starts = given + after[given % len(after)] - self._new[node] + self.warm_up_steps * self._step
        has_begun = g.op("GreaterOrEqual", self._time, self._repeated(floats(starts)[:, None], -self._step))
        return g.op("Cast", has_begun, to=onnx.TensorProto.FLOAT)

    def _is_bottleneck(self, node: Node) -> bool:
        return False

    def _scan(self, loop: Loop, step: Step, state_dims: list[int], inputs: list[str]) -> list[str]:
        states, outputs = scan_from(self._g, step, [self._take_state(1, dim) for dim in state_dims], inputs)
        self.next_states += states
        return outputs
