"""Loops over time, as ONNX Scan."""

from collections.abc import Callable, Sequence

from bridge.arrays import Array
from bridge.importer.graph_builder import GraphBuilder, floats, ints, tensor

Step = Callable[[GraphBuilder, list[str], list[str]], tuple[list[str], list[str]]]


def scan(g: GraphBuilder, step: Step, state_dims: Sequence[int], inputs: Sequence[str], *, backward: bool) -> list[str]:
    """Run `step(body, states, frames) -> (states, outputs)` over [B, T, D] `inputs`, from zero states.

    The step sees [B, 1, D] values. The first input must have the full batch; others may have a batch of 1.
    """
    batch = g.slice(g.op("Shape", inputs[0]), 0, 0, 1)
    zeros = [g.op("ConstantOfShape", g.op("Concat", batch, ints(1, dim), axis=0)) for dim in state_dims]
    return scan_from(g, step, zeros, inputs, backward=backward)[1]


def scan_from(
    g: GraphBuilder, step: Step, initial: Sequence[str], inputs: Sequence[str], *, backward: bool = False
) -> tuple[list[str], list[str]]:
    """Like `scan`, from the states `initial`. Returns the last states, and the outputs."""
    body = GraphBuilder(g.name("loop") + "/")
    states = [body.name("state") for _ in initial]
    frames = [body.name("frame") for _ in inputs]
    next_states, outputs = step(body, states, frames)
    results = body.distinct([*next_states, *outputs])
    proto = body.finish([tensor(name) for name in (*states, *frames)], [tensor(name) for name in results])

    by_time = [g.op("Unsqueeze", g.op("Transpose", x, perm=[1, 0, 2]), ints(2)) for x in inputs]
    scanned = g.multi(
        "Scan",
        [*initial, *by_time],
        [g.name("Scan") for _ in results],
        body=proto,
        num_scan_inputs=len(inputs),
        scan_input_directions=[int(backward)] * len(inputs),
        scan_output_directions=[int(backward)] * len(outputs),
    )
    by_batch = [g.op("Transpose", g.op("Squeeze", y, ints(2)), perm=[1, 0, 2]) for y in scanned[len(states) :]]
    return scanned[: len(states)], by_batch


def lstm_step(
    g: GraphBuilder,
    gates: Sequence[str],
    last_cell: str,
    peepholes: Sequence[Array] | Array,
    *,
    clip: float = 0,
    scales: Sequence[str] | None = None,
) -> tuple[str, str]:
    """The cell state and output, from gates in the order input, forget, candidate, output."""

    def gate(index: int, before: str, cell: str) -> str:
        opening = g.op("Sigmoid", g.op("Add", before, g.op("Mul", cell, floats(peepholes[index]))))
        return g.op("Mul", opening, scales[index]) if scales else opening

    kept = g.op("Mul", gate(1, gates[1], last_cell), last_cell)
    cell = g.op("Add", kept, g.op("Mul", gate(0, gates[0], last_cell), g.op("Tanh", gates[2])))
    if 0 < clip < 1e38:
        cell = g.op("Clip", cell, floats(-clip), floats(clip))
    return cell, g.op("Mul", gate(2, gates[3], cell), g.op("Tanh", cell))
