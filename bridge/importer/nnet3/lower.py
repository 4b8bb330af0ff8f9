"""From a file's nodes and components to the compiler's network."""

import functools
import math
from collections.abc import Iterable
from dataclasses import dataclass

from bridge.errors import InputError, UnsupportedModelError, error_context
from bridge.importer.nnet3 import descriptors, ir
from bridge.importer.nnet3.components import kind_of
from bridge.importer.nnet3.descriptors import Term
from bridge.importer.nnet3.ir import Edge, Node
from bridge.importer.nnet3.reader import Nnet3, NodeLine


@dataclass(frozen=True)
class Lowered:
    """The part of a network that one output needs."""

    output: Node
    input_dim: int
    ivector_dim: int
    modulus: int


def lower(nnet: Nnet3, output_name: str, *, ivector_per_frame: bool) -> Lowered:
    """Components that `output_name` does not depend on are left alone, so they may be of any type."""
    outputs = [name for name, line in nnet.nodes.items() if line.kind == "output-node"]
    if output_name not in outputs:
        raise InputError(f"it has no output node {output_name!r}: it has {', '.join(outputs) or 'none'}")
    inputs = {name: line.integer("dim") for name, line in nnet.nodes.items() if line.kind == "input-node"}
    if "input" not in inputs or not inputs.keys() <= {"input", "ivector"}:
        raise InputError(f"expected the inputs 'input' and perhaps 'ivector', found {', '.join(inputs)}")
    terms = {}
    for name, line in nnet.nodes.items():
        if name not in inputs:
            with error_context(f"node {name}"):
                terms[name] = descriptors.parse(line["input-node" if line.kind == "dim-range-node" else "input"])
    needed = _reached(terms, [output_name])
    if unknown := sorted(needed.keys() - nnet.nodes.keys()):
        raise InputError(f"it uses the node {unknown[0]}, which it does not define")
    _check_fixed_times(terms, needed, output_name)

    # Nodes are made first and joined afterwards, because a recurrence uses nodes that come later.
    values = {name: ir.make(ir.Source(name, name == "input" or ivector_per_frame), inputs[name]) for name in inputs}
    sockets: dict[str, Node] = {}
    for name in (name for name in needed if name not in inputs and name != output_name):
        with error_context(f"node {name}"):
            values[name], socket = _make_node(nnet, nnet.nodes[name])
        if socket:
            sockets[name] = socket
    for name, socket in sockets.items():
        with error_context(f"node {name}"):
            _plug(socket, descriptors.lower_descriptor(terms[name], functools.partial(_value, values)))
    with error_context(f"node {output_name}"):
        output = ir.scaled(descriptors.lower_descriptor(terms[output_name], functools.partial(_value, values))).node
    modulus = math.lcm(*(term.modulus for term in terms.values()))
    return Lowered(output, inputs["input"], inputs.get("ivector", 0), modulus)


def _value(values: dict[str, Edge], name: str) -> Edge:
    if name not in values:
        raise InputError(f"it reads {name}, which is an output")
    return values[name]


def _make_node(nnet: Nnet3, line: NodeLine) -> tuple[Edge, Node | None]:
    """A node's value, and the node that its input is to be plugged into."""
    if line.kind == "dim-range-node":
        edge = ir.make(ir.Columns(line.integer("dim-offset", 0)), line.integer("dim"))
        return edge, edge.node
    if (component := nnet.components.get(line["component"])) is None:
        raise InputError(f"it uses the component {line['component']}, which the file does not have")
    kind = kind_of(component)
    with error_context(component.type):
        dim = kind.input_dim(component)
        socket = ir.make(ir.Concat(), dim)
        value = kind.lower(component, socket)
    if value.dim < 1:
        raise InputError("expected it to have an output")
    return value, socket.node if dim else None


def _plug(socket: Node, x: Edge) -> None:
    if isinstance(socket.op, ir.Columns):
        if socket.op.start + socket.dim > x.dim:
            raise InputError(f"it takes columns up to {socket.op.start + socket.dim} of {x.dim}")
    elif socket.dim != x.dim:
        raise InputError(f"its component takes {socket.dim} columns, but its input has {x.dim}")
    socket.inputs = [x]


def _reached(terms: dict[str, Term], names: Iterable[str], *, at_any_time: bool = False) -> dict[str, None]:
    reached = dict.fromkeys(names)
    waiting = list(reached)
    while waiting:
        if term := terms.get(waiting.pop()):
            new = [name for name in term.names(at_any_time=at_any_time) if name not in reached]
            reached |= dict.fromkeys(new)
            waiting += new
    return reached


def _check_fixed_times(terms: dict[str, Term], needed: Iterable[str], output_name: str) -> None:
    """Refuse a network that reads its i-vector anywhere but at t = 0, or anything else at a fixed time."""
    waiting = [terms[name] for name in needed if name in terms]
    fixed: list[str] = []
    while waiting:
        term = waiting.pop()
        waiting += term.parts
        fixed += term.names() if term.word == "t" else []
    if "input" in _reached(terms, fixed):
        raise UnsupportedModelError("ReplaceIndex on the time of frames is not supported")
    if "ivector" in _reached(terms, [output_name], at_any_time=True):
        raise UnsupportedModelError("an i-vector outside ReplaceIndex(..., t, 0) is not supported")
