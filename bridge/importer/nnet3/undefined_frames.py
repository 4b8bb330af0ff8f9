"""Track, frame by frame, whether a node exists, in the rare networks where its first and last time do not say.

Failover(Offset(x, 6), x) exists wherever either part does, and in a chunk of under 6 frames that leaves a
gap. Anything that asks whether such a node exists gets the answer from nodes made here.
"""

from bridge.errors import UnsupportedModelError
from bridge.importer.graph_builder import GraphBuilder, floats
from bridge.importer.nnet3 import ir
from bridge.importer.nnet3.ir import Edge, Node


def mask_undefined_frames(output: Node) -> None:
    """Give each Failover whose first input may have gaps a first input that falls back there too."""
    nodes = ir.nodes(output)
    gappy = {node for node in nodes if _is_choice(node)}
    while added := {n for n in nodes if n not in gappy and not _is_optional(n) and _reads(n, gappy)}:
        gappy |= added
    if any(isinstance(node.op, ir.Pool) for node in gappy):
        raise UnsupportedModelError("statistics after a Failover are not supported")
    askers = [node for node in nodes if isinstance(node.op, ir.Failover) and node.inputs[0].node in gappy]
    if not askers:
        return
    flags = {node: Node(ir.Failover(), 1) for node in nodes}

    def exists(edge: Edge) -> Edge:
        return Edge(flags[edge.node], edge.offset)

    for node, flag in flags.items():
        parts = [exists(e) for e in node.inputs if node in gappy and (_is_choice(node) or e.node in gappy)]
        if isinstance(node.op, ir.Round):
            parts = [ir.make(node.op, 1, part) for part in parts]
        flag.inputs = [ir.make(ir.Apply(_any if _is_choice(node) else _all), 1, Edge(node), *parts)]
    for node in askers:
        first, *others = node.inputs
        fallbacks = [ir.make(ir.Failover(), node.dim, other) for other in others]
        node.inputs[0] = ir.make(ir.Apply(select), node.dim, exists(first), first, *fallbacks)


def select(g: GraphBuilder, mask: str, first: str, otherwise: str = "") -> str:
    """`first` where `mask` is 1; where it is 0, `otherwise` or zeros."""
    x = g.op("Mul", first, mask)
    return g.op("Add", x, g.op("Mul", otherwise, g.op("Sub", floats(1), mask))) if otherwise else x


def _is_choice(node: Node) -> bool:
    return isinstance(node.op, ir.Failover) and len(node.inputs) == 2


def _is_optional(node: Node) -> bool:
    return isinstance(node.op, ir.Failover) and len(node.inputs) == 1


def _reads(node: Node, others: set[Node]) -> bool:
    return any(edge.node in others for edge in node.inputs)


def _any(g: GraphBuilder, _: str, *flags: str) -> str:
    return g.op("Max", *flags)


def _all(g: GraphBuilder, value: str, *flags: str) -> str:
    return g.op("Min", *flags) if flags else g.op("Clip", g.slice(value, -1, 0, 1), floats(1), floats(1))
