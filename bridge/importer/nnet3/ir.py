"""The compiler's network. Each node is a function of single frames; only edges move in time."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from bridge.errors import InputError
from bridge.importer.graph_builder import MAX_COLUMNS, MAX_PARTS, check_limit

Weights = NDArray[np.floating[Any]]


class Edge(NamedTuple):
    """The value of `node` at time t + `offset`."""

    node: "Node"
    offset: int = 0

    @property
    def dim(self) -> int:
        """The number of its columns."""
        return self.node.dim

    def shifted(self, offset: int) -> "Edge":
        """The same value, `offset` frames later."""
        return Edge(self.node, self.offset + offset)


@dataclass(eq=False)
class Source:
    """An input of the graph."""

    name: str
    has_time: bool


@dataclass(eq=False)
class Constant:
    """The same vector everywhere."""

    values: Weights


@dataclass(eq=False)
class Linear:
    """bias + the sum of weights[i] @ input[i]."""

    weights: list[Weights]
    bias: Weights


@dataclass(eq=False)
class Mix:
    """shift + the sum of scales[i] * input[i], column by column."""

    scales: list[Weights]
    shift: Weights


class Concat:
    """The inputs side by side."""


@dataclass(eq=False)
class Columns:
    """The node's `dim` columns of its input, from `start`."""

    start: int


@dataclass(eq=False)
class Apply:
    """Any other function of frames: `emit(graph, *inputs)` gives its value."""

    emit: Callable[..., str]
    name: str = ""


class Failover:
    """The first input where Kaldi could compute it from the frames given, else the second, or zeros."""


@dataclass(eq=False)
class Round:
    """The input at t rounded down to a multiple of `modulus`."""

    modulus: int
    first: int = 0
    last: int = 0


@dataclass(eq=False)
class Pool(Round):
    """The sum of the input from `first` to `last` frames after that time, at each multiple of `step` where it exists.

    It exists wherever the sum has a term. `step` divides the other three numbers.
    """

    step: int = 1


Op = Source | Constant | Linear | Mix | Concat | Columns | Apply | Failover | Round


@dataclass(eq=False)
class Node:
    """`op` applied to `inputs`, giving `dim` columns."""

    op: Op
    dim: int
    inputs: list[Edge] = field(default_factory=list, repr=False)


def make(op: Op, dim: int, *inputs: Edge) -> Edge:
    """A new node."""
    return Edge(Node(op, check_limit(MAX_COLUMNS, dim, "columns"), list(inputs)))


def constant(values: ArrayLike) -> Edge:
    """A Constant node."""
    vector = np.asarray(values, np.float64)
    return make(Constant(vector), len(vector))


def linear(x: Edge, weights: Weights, bias: Weights | None = None) -> Edge:
    """A Linear node of one input."""
    bias = np.zeros(len(weights)) if bias is None or not bias.size else bias
    if weights.shape != (len(bias), x.dim):
        raise InputError(f"expected weights of size {len(bias)}x{x.dim}, found {weights.shape}")
    return make(Linear([weights], bias), len(bias), x)


def scaled(x: Edge, scale: ArrayLike = 1.0, shift: ArrayLike = 0.0) -> Edge:
    """A Mix node of one input. A short `scale` or `shift` repeats across the columns."""
    return make(Mix([_tiled(scale, x.dim)], _tiled(shift, x.dim)), x.dim, x)


def concat(parts: Sequence[Edge]) -> Edge:
    """A Concat node."""
    return parts[0] if len(parts) == 1 else make(Concat(), sum(part.dim for part in parts), *parts)


def split(x: Edge, *sizes: int) -> list[Edge]:
    """Columns nodes that cover `x`."""
    check_limit(MAX_PARTS, len(sizes), "blocks")
    if sum(sizes) != x.dim or min(sizes) < 1:
        raise InputError(f"expected an input of {sum(sizes)} columns, found {x.dim}")
    return [make(Columns(sum(sizes[:i])), size, x) for i, size in enumerate(sizes)]


def groups(output: Node) -> list[list[Node]]:
    """What `output` depends on, inputs first. The nodes of a recurrence form one group (Tarjan's method)."""
    found: list[list[Node]] = []
    number: dict[Node, int] = {}
    lowest: dict[Node, int] = {}
    open_nodes: list[Node] = []
    path: list[tuple[Node, Iterator[Edge], int]] = []

    def enter(node: Node) -> None:
        number[node] = lowest[node] = len(number)
        path.append((node, iter(node.inputs), len(open_nodes)))
        open_nodes.append(node)

    enter(output)
    while path:
        node, edges, position = path[-1]
        if (edge := next(edges, None)) is None:
            path.pop()
            if path:
                lowest[path[-1][0]] = min(lowest[path[-1][0]], lowest[node])
            if lowest[node] == number[node]:
                found.append(open_nodes[position:][::-1])
                for closed in found[-1]:
                    del lowest[closed]
                del open_nodes[position:]
        elif edge.node not in number:
            enter(edge.node)
        elif edge.node in lowest:
            lowest[node] = min(lowest[node], number[edge.node])
    return found


def nodes(output: Node) -> list[Node]:
    """The nodes of all `groups`, in their order."""
    return [node for group in groups(output) for node in group]


def is_recurrent(group: list[Node]) -> bool:
    """Whether a group from `groups` feeds back into itself."""
    return len(group) > 1 or any(edge.node is group[0] for edge in group[0].inputs)


def _tiled(values: ArrayLike, dim: int) -> Weights:
    vector = np.atleast_1d(np.asarray(values, np.float64))
    if not len(vector) or dim % len(vector):
        raise InputError(f"it has {len(vector)} values for an input of {dim} columns")
    return np.tile(vector, dim // len(vector))
