"""A decoding graph, laid out for the search."""

from typing import Any, NamedTuple, Self

import numpy as np

from bridge.compiled.kernels import inline, kernel
from bridge.errors import InputError
from bridge.kaldi.fst import Fst
from bridge.kaldi.objects import Array
from bridge.kaldi.transition_model import TransitionModel

STATE = np.dtype([("emitting", "<u4"), ("final", "<f4"), ("epsilons", "<u4")], align=True)
ARC = np.dtype([("next", "<u4"), ("weight", "<f4"), ("pdf", "<u4")], align=True)
LABELS = np.dtype([("transition_id", "<i4"), ("word", "<i4")], align=True)

MAX_RECORDS = 2**31 - 1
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
        count = len(content) // (ARC.itemsize + LABELS.itemsize)
        labels = np.frombuffer(content, LABELS, count, count * ARC.itemsize)
        return cls(np.frombuffer(content, STATE, count), np.frombuffer(content, ARC, count), labels)


def prepare_graph(fst: Fst, transitions: TransitionModel) -> memoryview:
    """The bytes of a `Graph`."""
    if fst.start < 0:
        raise InputError("it is empty: expected a graph with a start state")
    if (label := fst.arcs["ilabel"].max(initial=0)) >= len(transitions.pdfs):
        raise InputError(
            f"it has the input label {label}, but the transition model has {len(transitions.pdfs) - 1} "
            "transition-ids: expected a graph that was made for this model"
        )
    if not (weight := np.minimum(fst.arcs["weight"].min(initial=0), fst.finals.min())) > LOWEST_COST:
        raise InputError(f"it is damaged: it has the weight {weight:g}")
    if (count := 2 + len(fst.finals) + len(fst.arcs)) > MAX_RECORDS:
        raise InputError(f"it has {count - 2} states and arcs: expected under {MAX_RECORDS}")
    content = np.zeros(count * (ARC.itemsize + LABELS.itemsize), np.uint8)
    records, labels = np.split(content, [count * ARC.itemsize])
    graph = Graph(records.view(STATE), records.view(ARC), labels.view(LABELS))
    ids, order = np.empty(len(fst.finals), np.uint32), np.empty(np.diff(fst.first_arc).max(), np.int64)
    lay_out(fst, transitions.pdfs, ids, order, graph)
    return content.data


@kernel
def lay_out(fst: Fst, pdfs: Array, ids: Array, order: Array, graph: Graph) -> None:
    """Fill `graph`, which starts as zeros. `ids` is room for each state's id, and `order` for one state's arcs."""
    for state in range(len(ids)):
        index = 1 + state + fst.first_arc[state]
        header = graph.states[index]
        header.final = fst.finals[state] if fst.finals[state] < UNREACHABLE else np.inf
        for arc in range(fst.first_arc[state], fst.first_arc[state + 1]):
            header.emitting += fst.arcs[arc].ilabel != 0
            header.epsilons += fst.arcs[arc].ilabel == 0
        ids[state] = 2 * index + (header.epsilons > 0)
    graph.arcs[0].next = ids[fst.start]
    for state in range(len(ids)):
        arcs = fst.arcs[fst.first_arc[state] : fst.first_arc[state + 1]]
        _sort_arcs(arcs, order)
        for position in range(len(arcs)):
            given, index = arcs[order[position]], (ids[state] >> 1) + 1 + position
            graph.arcs[index].next = ids[given.next]
            graph.arcs[index].weight = given.weight
            graph.arcs[index].pdf = pdfs[given.ilabel]
            graph.labels[index].transition_id = given.ilabel
            graph.labels[index].word = given.olabel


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
