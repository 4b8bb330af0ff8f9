"""The fused LSTM and GRU components. Each is one step; the recurrence is in the network's descriptors."""

from bridge.errors import InputError
from bridge.importer.graph_builder import GraphBuilder, floats
from bridge.importer.nnet3 import ir
from bridge.importer.nnet3.ir import Edge
from bridge.importer.nnet3.reader import Component
from bridge.importer.recurrence import lstm_step


def lstm_inputs(c: Component) -> list[int]:
    """The sizes of: the four gates, the last cell state, and any dropout scales."""
    cell = c.matrix("Params").shape[1]
    return [4 * cell, cell, *([3] if c.flag("UseDropout") else [])]


def lstm(c: Component, x: Edge) -> Edge:
    """Gives the cell state and the output."""
    peepholes, sizes = c.matrix("Params"), lstm_inputs(c)
    if len(peepholes) != 3:
        raise InputError(f"expected 3 rows of peephole weights, found {len(peepholes)}")

    def emit(g: GraphBuilder, gates: str, last_cell: str, dropout: str = "") -> str:
        scales = g.split(dropout, [1, 1, 1]) if dropout else None
        return g.concat(lstm_step(g, g.split(gates, [sizes[1]] * 4), last_cell, peepholes, scales=scales))

    return ir.make(ir.Apply(emit), 2 * sizes[1], *ir.split(x, *sizes))


def gru_inputs(c: Component) -> list[int]:
    """The sizes of: z, r, h's input part, the last cell state, and its projection if there is one."""
    cell, recurrent = c.integer("CellDim"), c.integer("RecurrentDim")
    return [cell, recurrent, cell, cell, *([recurrent] if recurrent != cell else [])]


def gru(c: Component, x: Edge) -> Edge:
    """Gives the candidate h and the cell state."""
    z, r, h_part, last_cell, *projected = ir.split(x, *gru_inputs(c))
    reset = ir.make(ir.Apply(lambda g, a, b: g.op("Mul", a, b)), r.dim, r, [last_cell, *projected][-1])
    return _gru_update(z, h_part, ir.linear(reset, c.matrix("w_h")), last_cell)


def output_gru(c: Component, x: Edge) -> Edge:
    """Kaldi's output-gate GRU: like `gru`, but with no reset gate and a diagonal recurrence."""
    z, h_part, last_cell = ir.split(x, *[c.integer("CellDim")] * 3)
    return _gru_update(z, h_part, ir.scaled(last_cell, floats(c.vector("w_h"))), last_cell)


def _gru_update(z: Edge, h_part: Edge, h_recurrent: Edge, last_cell: Edge) -> Edge:
    if h_recurrent.dim != z.dim:
        raise InputError(f"expected {z.dim} rows in <w_h>, found {h_recurrent.dim}")

    def emit(g: GraphBuilder, z: str, h_part: str, h_recurrent: str, last_cell: str) -> str:
        h = g.op("Tanh", g.op("Add", h_part, h_recurrent))
        return g.concat([h, g.op("Add", h, g.op("Mul", z, g.op("Sub", last_cell, h)))])

    return ir.make(ir.Apply(emit), 2 * z.dim, z, h_part, h_recurrent, last_cell)
