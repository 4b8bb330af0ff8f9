"""The search as live streams will use it: scores in pieces, and the best path so far."""

import contextlib

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bridge.graph.files import load_graph
from bridge.kaldi.text import read_map
from bridge.lattice.writer import encode_lattice
from bridge.model.input_file import InputFile
from bridge.search import beam_search
from bridge.search.beam_search import BeamSearch
from bridge.search.options import SearchOptions

from graphs import GRAPH, KALDI, MODEL, TRANSITIONS, compile_graph, decode, random_graph, random_scores
from support import write_table


def load(path):
    with contextlib.ExitStack() as stack:
        return load_graph(InputFile(path, stack), TRANSITIONS).graph


def lattice_bytes(search, graph, pieces):
    search.start(graph)
    for piece in pieces:
        search.advance(piece)
        search.best_path(use_finals=False)
    search.finish()
    return bytes(*encode_lattice(search.take_lattice(), compact=False, binary=True).parts)


@settings(max_examples=25)
@given(st.integers(0, 1000), st.lists(st.integers(0, 300), max_size=8), st.integers(4, 5000), st.integers(2, 400))
def test_pieces_prunings_and_earlier_utterances_change_nothing(seed, cuts, room, max_active):
    rng, graph = np.random.default_rng(seed), load(GRAPH)
    scores = random_scores(rng, 300)
    options = SearchOptions(beam=9, lattice_beam=3, max_active=max_active, min_active=max_active // 2)
    expected = lattice_bytes(BeamSearch(TRANSITIONS, options), graph, [scores])
    with pytest.MonkeyPatch.context() as patch:
        for name in ("_LEAST_ROOM", "_PREFERRED_MOST_ROOM", "_KEPT_LINKS"):
            patch.setattr(beam_search, name, room)
        search = BeamSearch(TRANSITIONS, options)
        search.start(graph)
        search.advance(random_scores(rng, 40))
        assert lattice_bytes(search, graph, np.split(scores, sorted(cuts))) == expected


@pytest.mark.parametrize("use_finals", [True, False])
def test_the_best_path_so_far_is_kaldis_for_that_many_frames(use_finals):
    rng = np.random.default_rng(3)
    text, scores = random_graph(rng, 30), random_scores(rng, 40)
    without_finals = "".join(line for line in text.splitlines(keepends=True) if len(line.split()) > 2)
    write_table("ark:scores", {str(frames): scores[:frames] for frames in range(1, 41)})
    graph = compile_graph(text if use_finals else without_finals, "kaldi.fst")
    decode(KALDI, "kaldi", "--allow-partial", "--lattice-beam=0.1", MODEL, graph, "ark:scores")
    words, alignments = (read_map(f"kaldi.{name}", allow_empty=True) for name in ("words", "ali"))
    search = BeamSearch(TRANSITIONS, SearchOptions())
    search.start(load(compile_graph(text)))
    for row in scores:
        search.advance(row[None])
        path, key = search.best_path(use_finals=use_finals), str(search.frames)
        assert [" ".join(map(str, ids)) for ids in (path.words, path.alignment)] == [words[key], alignments[key]]


def test_long_chains_of_epsilons_and_wide_frames():
    chain = "".join(f"{state} {state + 1} 0 {state + 1} -0.001\n" for state in range(5000))
    search = BeamSearch(TRANSITIONS, SearchOptions(lattice_beam=0.5))
    search.start(load(compile_graph(f"{chain}5000 0 1 0\n5000\n")))
    search.advance(np.zeros((2, TRANSITIONS.pdf_count)))
    search.finish()
    assert search.best_path().words.tolist() == 3 * list(range(1, 5001))
    assert search.best_path().graph_cost == pytest.approx(-15)
