"""Graphs that are composed during the search, beside the same graphs expanded by OpenFst."""

import itertools
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pytest

from bridge.errors import InputError
from bridge.graph.files import LookaheadFiles, load_graph, load_lookahead
from bridge.kaldi.fst import read_fst_file
from bridge.kaldi.objects import ObjectReader
from bridge.kaldi.writers import open_writer
from bridge.lattice.determinize import determinize
from bridge.lattice.writer import encode_lattice
from bridge.model.input_file import InputFile
from bridge.search import composed_graph
from bridge.search.beam_search import BeamSearch
from bridge.search.options import SearchOptions

from graphs import TRANSITIONS, compile_graph, random_graph, random_scores
from lookahead_graphs import FILES, demo_lookahead, expand, fst_shell
from support import run


def load(folder):
    with ExitStack() as stack:
        return load_lookahead(LookaheadFiles.open([Path(folder, name) for name in FILES], stack), TRANSITIONS)[0]


def read(path):
    with open(path, "rb") as file:
        return read_fst_file(ObjectReader(file), keep_words=True).fst


def searched(search, graph, scores):
    search.start(graph)
    for block in np.array_split(scores, 3):
        search.advance(block)
    return search


def lattice_bytes(search):
    search.finish()
    encoded = encode_lattice(search.take_lattice(), compact=False, binary=True)
    return b"".join([encoded.head, *encoded.parts])


def random_grammar(rng, states=5):
    """It may have several arcs for a label or none, other words than labels, and words on its epsilon arcs."""
    lines = []
    for source in range(states):
        for label in rng.integers(1, 5, size=rng.integers(1, 6)):
            lines.append(f"{source} {rng.integers(states)} {label} {rng.integers(0, 9)} {rng.uniform(-1, 4):.4f}")
        for target in rng.integers(states, size=2):
            if target > source:
                lines.append(f"{source} {target} 0 {rng.choice([0, 0, 9])} {rng.uniform(-1, 2):.4f}")
        if rng.random() < 0.6:
            lines.append(f"{source} {rng.uniform(-1, 2):.4f}")
    return "\n".join(lines) + "\n"


def random_halves(rng, *, has_lookahead):
    compile_graph(random_graph(rng, states=16), "HCLr.fst")
    compile_graph(random_grammar(rng), "Gr.fst")
    Path("disambig_tid.int").write_text("")
    if has_lookahead:
        fst_shell(
            """fstarcsort --sort_type=olabel HCLr.fst |
              fstconvert --fst_type=olabel_lookahead --save_relabel_opairs=relabel > new; mv new HCLr.fst
            fstrelabel --relabel_ipairs=relabel Gr.fst Gr.fst"""
        )


@pytest.mark.parametrize("has_lookahead", [True, False])
def test_unpruned_lattices_are_those_of_the_expanded_graph(has_lookahead):
    rng, options, compared = np.random.default_rng(1), SearchOptions(beam=1e9, lattice_beam=1e9), 0
    search = BeamSearch(TRANSITIONS, options)
    with open_writer("ark:composed") as composed, open_writer("ark:expanded") as expanded, ExitStack() as stack:
        for number in range(40):
            random_halves(rng, has_lookahead=has_lookahead)
            if read(expand(".", "HCLG.fst")).start < 0:
                continue
            whole, scores = load_graph(InputFile("HCLG.fst", stack), TRANSITIONS).graph, random_scores(rng, 4)
            is_final = searched(search, whole, scores).has_tokens and search.reached_final
            assert is_final == (searched(search, load("."), scores).has_tokens and search.reached_final)
            if not is_final:
                continue
            paths, compared = [], compared + 1
            for write, graph in ((composed, load(".")), (expanded, whole)):
                searched(search, graph, scores).finish()
                paths.append(search.best_path())
                lattice, _ = determinize(search.take_lattice(), TRANSITIONS, options)
                lattice.arcs["acoustic"] /= options.acoustic_scale
                write.encoded(f"u{number}", encode_lattice(lattice, compact=True, binary=True))
            assert paths[0].words.tolist() == paths[1].words.tolist()
            assert paths[0].graph_cost == pytest.approx(paths[1].graph_cost, abs=1e-3)
    assert compared > 20
    run("lattice-equivalent", "--delta=0.02", "--num-paths=20", "ark:composed", "ark:expanded")


@pytest.mark.parametrize("records", [16, 1 << 12, 1 << 15])
def test_no_result_depends_on_what_the_cache_holds(monkeypatch, records):
    halves, other = (load(demo_lookahead(kind, kind)) for kind in ("ngram", "const"))
    rng, options = np.random.default_rng(0), SearchOptions(beam=9.0, lattice_beam=3.0, max_active=400)
    utterances = [random_scores(rng, frames) for frames in (40, 600, 5, 90)]
    expected = [lattice_bytes(searched(BeamSearch(TRANSITIONS, options), halves, scores)) for scores in utterances]
    monkeypatch.setattr(composed_graph, "_RECORDS", records)
    search = BeamSearch(TRANSITIONS, options)
    for _ in range(2):
        assert [lattice_bytes(searched(search, halves, scores)) for scores in utterances] == expected
        searched(search, other, utterances[0])


@pytest.mark.parametrize("order", [2, 3, 5])
def test_an_ngram_fst_has_the_arcs_that_openfst_gives_it(order):
    rng, words = np.random.default_rng(order), range(1, 6)
    sentences = [("start", *rng.integers(1, 6, rng.integers(1, 9)).tolist()) for _ in range(30)]
    ngrams = {s[at : at + n] for s in sentences for n in range(1, order + 1) for at in range(len(s) - n + 1)}
    ngrams |= {(word,) for word in words}
    histories = [("start",), (), *sorted((n for n in ngrams - {("start",)} if len(n) < order), key=str)]
    lines = []
    for state, history in enumerate(histories):
        steps = [(0, history[1:])] * bool(history) + [(w, (*history, w)) for w in words if (*history, w) in ngrams]
        for word, after in steps:
            target = next(histories.index(after[at:]) for at in itertools.count() if after[at:] in histories)
            lines.append(f"{state} {target} {word} {word} {rng.uniform(0, 5):.3f}\n")
        lines += [f"{state} {rng.uniform(0, 5):.3f}\n"] * (rng.random() < 0.5)
    compile_graph("".join(lines), "G.fst")
    fst_shell("fstconvert --fst_type=ngram G.fst ngram.fst; fstconvert --fst_type=vector ngram.fst vector.fst")
    assert len(read("ngram.fst").arcs) == len(read("G.fst").arcs)
    for ours, theirs in zip(read("ngram.fst"), read("vector.fst"), strict=True):
        np.testing.assert_array_equal(ours, theirs)


@pytest.mark.parametrize("name", FILES[:2])
def test_a_damaged_half_is_refused_or_searched_within_its_bounds(name):
    path, rng, refusals = demo_lookahead("graph", "ngram") / name, np.random.default_rng(0), []
    whole, search = path.read_bytes(), BeamSearch(TRANSITIONS, SearchOptions(beam=9.0, max_active=400))
    for trial in range(150):
        data = np.frombuffer(whole, np.uint8).copy()
        places = rng.integers(len(data), size=rng.integers(1, 6))
        data[places] = rng.choice([0, 1, 127, 255], len(places))
        path.write_bytes(data[: places[0]] if trial % 10 == 0 else data)
        try:
            halves = load("graph")
        except InputError as error:
            refusals.append(str(error))
            continue
        assert trial % 10
        assert searched(search, halves, random_scores(rng, 20)).frames == 20
    assert 15 < len(refusals) < 150
    assert all(message.startswith(f"graph/{name}: ") for message in refusals)
