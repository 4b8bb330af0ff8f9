"""A decoding graph, laid out for the search."""

from typing import Any, NamedTuple, Self

import numpy as np

from bridge.arrays import Array
from bridge.compiled.kernels import inline, kernel
from bridge.errors import InputError
from bridge.kaldi.fst import Fst
from bridge.kaldi.transition_model import TransitionModel

STATE = np.dtype([("emitting", "<u4"), ("final", "<f4"), ("epsilons", "<u4")], align=True)
ARC = np.dtype([("next", "<u4"), ("weight", "<f4"), ("pdf", "<u4")], align=True)
LABELS = np.dtype([("transition_id", "<i4"), ("word", "<i4")], align=True)

RECORD_BYTES = ARC.itemsize + LABELS.itemsize
MAX_RECORDS = 2**31 - 1
# In place of the state that an arc leads to, in a graph that is composed during the search, until a path takes the arc.
UNRESOLVED = 0
# A cost above this counts as infinite, and a weight or score that would lower a cost by a ten-billionth of it is
# refused. So no sum in the search overflows, and none is NaN.
UNREACHABLE = np.float32(1e30)
LOWEST_COST = -1e20


class Graph(NamedTuple):
    """A decoding graph.

    One array of records: each state, then its epsilon arcs, then its emitting arcs, each kind cheapest first.

    So a state and its arcs usually share a cache line. A state's id is twice its record's index, plus one if it has
    epsilon arcs. The first record is an arc to the start state. The last is spare, so that a loop may look one arc too
    far.
    """

    states: Array
    """The records, seen as STATE: how many arcs of each kind follow, and the final weight."""
    arcs: Array
    """The same records, seen as ARC."""
    labels: Array
    """Each arc's LABELS. They are kept apart because only the arcs that reach a lattice need them."""

    @classmethod
    def view(cls, content: memoryview) -> Self:
        """The graph in what `prepare_graph` gave."""
        count = len(content) // RECORD_BYTES
        labels = np.frombuffer(content, LABELS, count, count * ARC.itemsize)
        return cls(np.frombuffer(content, STATE, count), np.frombuffer(content, ARC, count), labels)


def check_fst(fst: Fst) -> None:
    """Refuse a graph, or a half of one, that is empty, too large or has impossible weights."""
    if fst.start < 0:
        raise InputError("it is empty: expected a graph with a start state")
    if not (weight := np.minimum(fst.arcs["weight"].min(initial=0), fst.finals.min())) > LOWEST_COST:
        raise InputError(f"it is damaged: it has the weight {weight:g}")
    if (count := len(fst.finals) + len(fst.arcs)) > MAX_RECORDS - 2:
        raise InputError(f"it has {count} states and arcs: expected under {MAX_RECORDS}")


def check_transition_ids(labels: Array, transitions: TransitionModel) -> None:
    """Refuse input labels that the transition model lacks."""
    if (label := labels.max(initial=0)) >= len(transitions.pdfs):
        raise InputError(
            f"it has the input label {label}, but the transition model has {len(transitions.pdfs) - 1} "
            "transition-ids: expected a graph that was made for this model"
        )


def prepare_graph(fst: Fst, transitions: TransitionModel) -> memoryview:
    """The bytes of a `Graph`."""
    check_fst(fst)
    check_transition_ids(fst.arcs["ilabel"], transitions)
    content = np.zeros((2 + len(fst.finals) + len(fst.arcs)) * RECORD_BYTES, np.uint8).data
    ids, order = np.empty(len(fst.finals), np.uint32), np.empty(np.diff(fst.first_arc).max(), np.int64)
    lay_out(fst, transitions.pdfs, ids, order, Graph.view(content))
    return content


@kernel
def lay_out(fst: Fst, pdfs: Array, ids: Array, order: Array, graph: Graph) -> None:
    """Fill `graph`. `ids` is room for each state's id, and `order` for one state's arcs."""
    for state in range(len(ids)):
        arcs = fst.arcs[fst.first_arc[state] : fst.first_arc[state + 1]]
        ids[state] = place_state(graph, 1 + state + fst.first_arc[state], fst.finals[state], arcs)
    graph.arcs[0].next = ids[fst.start]
    for state in range(len(ids)):
        arcs, first = fst.arcs[fst.first_arc[state] : fst.first_arc[state + 1]], (ids[state] >> 1) + 1
        place_arcs(graph, first, arcs, pdfs, order)
        for position in range(len(arcs)):
            graph.arcs[first + position].next = ids[arcs[order[position]].next]


@inline
def place_state(graph: Graph, index: int, final: np.float32, arcs: Array) -> int:
    """Write the record of a state with these arcs, and return its id."""
    epsilons = 0
    for position in range(len(arcs)):
        epsilons += arcs[position].ilabel == 0
    header = graph.states[index]
    header.emitting, header.epsilons = len(arcs) - epsilons, epsilons
    header.final = final if final < UNREACHABLE else np.inf
    return 2 * index + (epsilons > 0)


@inline
def place_arcs(graph: Graph, first: int, arcs: Array, pdfs: Array, order: Array) -> None:
    """Write a state's arcs from record `first` on, apart from where they lead. `order` says which went where."""
    _sort_arcs(arcs, order)
    for position in range(len(arcs)):
        given, arc, labels = arcs[order[position]], graph.arcs[first + position], graph.labels[first + position]
        arc.next, arc.weight, arc.pdf = UNRESOLVED, given.weight, pdfs[given.ilabel]
        labels.transition_id, labels.word = given.ilabel, given.olabel


@inline
def _sort_arcs(arcs: Array, order: Array) -> None:
    """Put a state's arcs in `order`, by Shell sort, which suits the few arcs of most states and the many of some."""
    gap = 1
    for position in range(len(arcs)):
        order[position] = position
        gap = 3 * gap + 1 if 3 * gap < position else gap
    while gap:
        for end in range(gap, len(arcs)):
            moved, position = order[end], end
            while position >= gap and _goes_first(arcs[moved], arcs[order[position - gap]]):
                order[position] = order[position - gap]
                position -= gap
            order[position] = moved
        gap //= 3


@inline
def _goes_first(arc: Any, other: Any) -> bool:
    return bool(arc.weight < other.weight if (arc.ilabel == 0) == (other.ilabel == 0) else arc.ilabel == 0)
