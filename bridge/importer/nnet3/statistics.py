"""The components that pool means and deviations over time, as x-vector and speech-activity networks do."""

from bridge.errors import InputError
from bridge.importer.graph_builder import MAX_COLUMNS, GraphBuilder, floats, ints
from bridge.importer.nnet3 import ir
from bridge.importer.nnet3.ir import Edge
from bridge.importer.nnet3.reader import Component


def extraction(c: Component, x: Edge) -> Edge:
    """For each period of frames: their count, their sum, and perhaps the sum of their squares."""
    step, period = c.integer("InputPeriod"), c.integer("OutputPeriod")
    if period % step:
        raise InputError(f"expected an output period that is a multiple of {step}, found {period}")
    parts = [ir.constant([1]), x]
    if c.flag("IncludeVarinance"):  # Kaldi's spelling
        parts.append(ir.make(ir.Apply(lambda g, x: g.op("Mul", x, x)), x.dim, x))
    frames = ir.concat(parts)
    return frames if period == 1 else ir.make(ir.Pool(period, 0, period - step, step), frames.dim, frames)


def pooling(c: Component, x: Edge) -> Edge:
    """From those sums over a window: copies of the log of the count, the mean, and perhaps the standard deviation."""
    period, log_counts = c.integer("InputPeriod"), c.integer("NumLogCountFeatures", least=0)
    left, right = (c.integer(f"{side}Context", least=0) for side in ("Left", "Right"))
    has_deviations, floor = c.flag("OutputStddevs"), c.real("VarianceFloor")
    if left % period or right % period or not 1 < x.dim <= MAX_COLUMNS or (has_deviations and x.dim % 2 == 0):
        raise InputError(f"expected contexts that are multiples of {period}, and a count with its sums")

    def emit(g: GraphBuilder, sums: str) -> str:
        count = g.slice(sums, -1, 0, 1)
        parts = [g.op("Div", g.slice(sums, -1, 1), count)]
        if has_deviations:
            mean, power = g.split(parts[0], [x.dim // 2] * 2)
            parts = [mean, g.op("Sqrt", g.op("Max", g.op("Sub", power, g.op("Mul", mean, mean)), floats(floor)))]
        logs = [g.op("Expand", g.op("Log", count), ints(log_counts))] if log_counts else []
        return g.concat([*logs, *parts])

    return ir.make(ir.Apply(emit), log_counts + x.dim - 1, ir.make(ir.Pool(period, -left, right, period), x.dim, x))
