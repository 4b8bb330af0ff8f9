"""The graph's arithmetic on times, which depend on the input's length and the extra context."""

import math

import numpy as np
import onnx

from bridge.importer.graph_builder import END, GraphBuilder, Operand, ints
from bridge.importer.nnet3.ir import Pool
from bridge.importer.nnet3.timing import Extent, Span, Timing
from bridge.model.description import EXTRA_CONTEXT, MARGINS


class Clock:
    """Times are int64 vectors of one element.

    onnxruntime keeps integer arithmetic on the host only if it follows from a Shape, and else reads each result back
    from the GPU. So every time here does, and a vector of times goes to the GPU as a Range, which copies nothing.
    """

    def __init__(self, g: GraphBuilder, timing: Timing) -> None:
        self._g, self._timing = g, timing
        s = timing.subsampling
        self._rows = g.slice(g.op("Shape", "input"), 0, 1, 2)
        given = g.op("Concat", self._rows, MARGINS, EXTRA_CONTEXT, axis=0)
        self._margin, right_margin, *self._extras = (g.slice(given, 0, i, i + 1) for i in range(1, 5))
        frames = g.op("Sub", g.op("Sub", self._rows, self._margin), right_margin)
        self._end = self._round_down(g.op("Sub", frames, ints(1)), s)
        # Spans extend by a whole number of every stride, so that they stay on their grids.
        unit = math.lcm(s, timing.period)
        self._reach = [self._round_down(g.op("Add", extra, ints(unit - 1)), unit) for extra in self._extras]

    def frames(self, source: str, span: Span) -> str:
        """The rows of an input at the times of `span`. The first and last rows repeat past its ends."""
        g, last = self._g, self._g.op("Sub", self._rows, ints(1))
        # For x = max(row, 0), min(x, last) is x - max(row - last, 0).
        zero = g.op("Neg", self._margin)
        rows, beyond = (g.op("Max", self._times(span, t), ints(0)) for t in (zero, g.op("Add", zero, last)))
        return g.op("Gather", source, g.op("Sub", rows, beyond), axis=1)

    def narrow(self, x: str, have: Span, want: Span) -> str:
        """The rows for `want` of a value that covers `have`."""
        g, step = self._g, want.stride // have.stride
        start = (want.first - have.first) // have.stride
        end = (want.last - have.last) // have.stride or END
        if (have.extends_left, have.extends_right) == (want.extends_left, want.extends_right):
            return g.slice(x, 1, start, end, step)
        stop = g.op("Add", self._row(self._last(want), have), ints(1))
        return g.op("Slice", x, self._row(self._first(want), have), stop, ints(1), ints(step))

    def rounded(self, x: str, have: Span, want: Span, modulus: int, offset: int) -> str:
        """The rows of `x` for each time of `want`, rounded down and then moved by `offset`."""
        rows = self._rounded_rows(want, modulus, offset, self._first(have), have.stride)
        return self._g.op("Gather", x, rows, axis=1)

    def exists(self, extent: Extent, span: Span, sides: tuple[bool, bool]) -> str:
        """[1, T, 1]: 1 at the times of `span` that are within `extent`, else 0. Only `sides` are tested."""
        g, tests = self._g, []
        if sides[0]:
            tests.append(g.op("GreaterOrEqual", self._times(span, self._first_existing(extent)), ints(0)))
        if sides[1]:
            tests.append(g.op("LessOrEqual", self._times(span, self._last_existing(extent)), ints(0)))
        mask = g.op("And", *tests) if len(tests) == 2 else tests[0]
        return g.op("Reshape", g.op("Cast", mask, to=onnx.TensorProto.FLOAT), ints(1, -1, 1))

    def existing(self, x: str, have: Span, want: Span, extent: Extent, step: int) -> tuple[str, str]:
        """The rows of `x` at the multiples of `step` that lie in `want` and `extent`, and the time of the first."""
        g, start, last = self._g, self._first(want), self._last(want)
        if np.isfinite(extent.after).all():
            start = g.op(
                "Max", start, self._round_down(g.op("Add", self._first_existing(extent), ints(step - 1)), step)
            )
        if np.isfinite(extent.before).all():
            last = g.op("Min", last, self._last_existing(extent))
        stop = g.op("Max", self._row(g.op("Add", last, ints(have.stride)), have), ints(0))
        return g.op("Slice", x, self._row(start, have), stop, ints(1), ints(step // have.stride)), start

    def rows_before(self, span: Span, pool: Pool, shift: int, start: str, count: str) -> str:
        """For each time of `span`, rounded down and then moved by `shift`: how many of those rows lie before it."""
        rows = self._rounded_rows(span, pool.modulus, shift, start, pool.step)
        return self._g.op("Min", self._g.op("Max", rows, ints(0)), count)

    def _rounded_rows(self, span: Span, modulus: int, shift: int, first: str, stride: int) -> str:
        """Each time of `span`, rounded down and then moved by `shift`, as a count of strides from the time `first`."""
        g = self._g
        origin, phases = g.op("Sub", first, ints(shift)), g.op("Mod", self._times(span, ints(0)), ints(modulus))
        return g.op("Div", g.op("Sub", self._times(span, origin), phases), ints(stride))

    def _first_existing(self, extent: Extent) -> str:
        given = self._g.op("Sub", ints(-self._timing.context[0]), self._extras[0])
        return self._g.op("Add", given, self._by_phase(extent.after, given))

    def _last_existing(self, extent: Extent) -> str:
        given = self._g.op("Add", self._g.op("Add", self._end, ints(self._timing.context[1])), self._extras[1])
        return self._g.op("Sub", given, self._by_phase(extent.before, given))

    def _times(self, span: Span, origin: Operand) -> str:
        """Every time of `span`, counted from `origin`."""
        g = self._g
        ends = self._first(span), g.op("Add", self._last(span), ints(1))
        start, stop = (g.op("Squeeze", g.op("Sub", end, origin)) for end in ends)
        return g.op("Range", start, stop, np.array(span.stride, np.int64))

    def _first(self, span: Span) -> str:
        return self._g.op("Sub", ints(span.first), self._reach[0] if span.extends_left else ints(0))

    def _last(self, span: Span) -> str:
        last = self._g.op("Add", self._end, ints(span.last))
        return self._g.op("Add", last, self._reach[1]) if span.extends_right else last

    def _row(self, time: str, span: Span) -> str:
        return self._g.op("Div", self._g.op("Sub", time, self._first(span)), ints(span.stride))

    def _round_down(self, time: str, unit: int) -> str:
        return self._g.op("Sub", time, self._g.op("Mod", time, ints(unit)))

    def _by_phase(self, table: np.typing.NDArray[np.float64], time: str) -> str:
        return self._g.op("Gather", table.astype(np.int64), self._g.op("Mod", time, ints(len(table))))
