"""Change a graph for one caller, without copying it: add a branch of more words, or make some of its own cheaper."""

from typing import NamedTuple

import numpy as np

from bridge.arrays import Array, spans
from bridge.cache import editable_copy
from bridge.errors import InputError
from bridge.graph.layout import MAX_RECORDS, STATE, Graph, prepare_graph
from bridge.graph.lookahead import LookaheadGraph, SideBranch
from bridge.kaldi.fst import Fst, running_total
from bridge.kaldi.transition_model import TransitionModel


class Branch(NamedTuple):
    """Paths that leave a graph at some of its states, and come back at those."""

    fst: Fst
    """Its first states stand for the `junctions`, and have no epsilon arcs."""
    junctions: Array
    """States, numbered as in the graph's file."""
    records: Array
    """Where each of those lies in a whole `Graph`."""


def with_branch(graph: Graph | LookaheadGraph, branch: Branch, transitions: TransitionModel) -> Graph | LookaheadGraph:
    """The graph with a branch."""
    if isinstance(graph, LookaheadGraph):
        return graph._replace(branch=_beside(graph, branch))
    side, records = Graph.view(prepare_graph(branch.fst, transitions)), branch.records
    count, base = len(records), len(graph.arcs)
    headers, side_records = graph.states[records], 1 + np.arange(len(branch.fst.finals)) + branch.fst.first_arc[:-1]
    is_arc = np.ones(len(side.arcs), bool)
    is_arc[side_records] = False
    (ids := np.arange(2 * len(side.arcs)) + 2 * base)[2 * side_records[:count]] = 2 * records + (
        headers["epsilons"] > 0
    )
    side.arcs["next"][is_arc] = ids[side.arcs["next"][is_arc]]
    # A state's emitting arcs lie after as many records as it has epsilon arcs. Where its id says that it has none,
    # nothing else reads that number, so it can point to a longer list at the end.
    opened = np.flatnonzero(headers["epsilons"] == 0)
    own = spans(records[opened] + 1, headers["emitting"][opened].astype(int))
    added = spans(side_records[opened] + 1, side.states["emitting"][side_records[opened]].astype(int))
    owners, places = np.append(own[0], added[0]), np.append(own[1], added[1] + base)
    if base + (extra := len(side.arcs) + len(places) + 1) > MAX_RECORDS:
        raise InputError(f"the graph with those words has over {MAX_RECORDS} states and arcs")
    arcs, labels, end = editable_copy(graph.arcs, extra), editable_copy(graph.labels, extra), base + len(side.arcs)
    arcs[base:end], labels[base:end] = side.arcs, side.labels
    places = places[np.lexsort((arcs["weight"][places], owners))]
    arcs[end:-1], labels[end:-1] = arcs[places], labels[places]
    states, sizes = arcs.view(STATE), np.bincount(owners, minlength=len(opened))
    states["emitting"][records[opened]] = sizes
    states["epsilons"][records[opened]] = end + running_total(sizes)[:-1] - records[opened] - 1
    return Graph(states, arcs, labels)


def _beside(graph: LookaheadGraph, branch: Branch) -> SideBranch:
    """The branch's states get the numbers after the lexicon's. It leaves where the grammar has no history."""
    fst, count, order = branch.fst, len(branch.junctions), branch.junctions.argsort()
    (numbers := np.arange(len(fst.finals)) + len(graph.lexicon.states))[:count] = branch.junctions
    (arcs := fst.arcs.copy())["next"] = numbers[fst.arcs["next"]]
    history = int(np.diff(graph.grammar.states["first"]).argmax())
    return SideBranch(fst._replace(arcs=arcs), branch.junctions[order], order, history)


def with_cheaper_words(graph: Graph | LookaheadGraph, words: Array, bonus: float) -> Graph | LookaheadGraph:
    """The graph with `bonus` taken off each arc that gives one of `words`."""
    if isinstance(graph, LookaheadGraph):
        (arcs := editable_copy(graph.grammar.arcs, 0))["weight"][np.isin(graph.grammar.arcs["word"], words)] -= bonus
        return graph._replace(grammar=graph.grammar._replace(arcs=arcs))
    (arcs := editable_copy(graph.arcs, 0))["weight"][np.isin(graph.labels["word"], words)] -= bonus
    return Graph(arcs.view(STATE), arcs, graph.labels)
