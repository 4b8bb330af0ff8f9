"""The search that prunes by what the coming frames favour."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bridge.graph.layout import Graph, prepare_graph
from bridge.kaldi.fst import read_fst
from bridge.kaldi.objects import open_object
from bridge.lattice.writer import encode_lattice
from bridge.search import beam_search
from bridge.search.beam_search import BeamSearch
from bridge.search.foresight import PhoneLoop
from bridge.search.options import SearchOptions

from graphs import GRAPH, TRANSITIONS, compile_graph, random_graph, random_scores


def load(path):
    with open_object(path) as reader:
        fst = read_fst(reader)
    return Graph.view(prepare_graph(fst, TRANSITIONS)), PhoneLoop.of(TRANSITIONS, fst)


def searched(graph, foresight, pieces, **options):
    (search := BeamSearch(TRANSITIONS, SearchOptions(**options))).start(graph, foresight)
    for piece in pieces:
        search.advance(piece)
    return search


def cost(search):
    path = search.best_path(use_finals=False)
    return path.graph_cost + path.acoustic_cost


@settings(max_examples=25)
@given(st.integers(0, 1000), st.lists(st.integers(0, 30), max_size=4))
def test_with_nothing_pruned_any_graph_gives_the_same_path_at_its_true_cost(seed, cuts):
    rng = np.random.default_rng(seed)
    (graph, loop), scores = load(compile_graph(random_graph(rng))), random_scores(rng, 30)
    plain, guided = (searched(graph, each, np.split(scores, sorted(cuts)), beam=1e4) for each in (None, loop))
    assert cost(guided) == pytest.approx(cost(plain), abs=1e-3)
    assert np.array_equal(*(search.best_path(use_finals=False).alignment for search in (plain, guided)))


@settings(max_examples=10)
@given(st.integers(0, 1000), st.integers(4, 5000))
def test_running_out_of_room_changes_nothing(seed, room):
    (graph, loop), pieces = load(GRAPH), np.split(random_scores(np.random.default_rng(seed), 200), 4)

    def lattice():
        (search := searched(graph, loop, pieces, beam=12, lattice_beam=3)).finish()
        return bytes(*encode_lattice(search.take_lattice(), compact=False, binary=True).parts)

    expected = lattice()
    with pytest.MonkeyPatch.context() as patch:
        for name in ("_LEAST_ROOM", "_PREFERRED_MOST_ROOM", "_KEPT_LINKS"):
            patch.setattr(beam_search, name, room)
        assert lattice() == expected
