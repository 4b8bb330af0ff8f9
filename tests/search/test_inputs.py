"""Graphs in every form, bad input, failing outputs, and the cache."""

import contextlib
import io
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from bridge.errors import InputError
from bridge.graph.layout import Graph, prepare_graph
from bridge.kaldi.fst import read_fst
from bridge.kaldi.objects import ObjectReader, open_object
from bridge.kaldi.transition_model import TransitionModel
from bridge.lattice.determinize import determinize
from bridge.search.beam_search import BeamSearch
from bridge.search.options import SearchOptions

from graphs import GRAPH, KALDI, MODEL, OURS, TRANSITIONS, compile_graph, decode, random_graph, random_scores
from support import BRIDGE, refused, run, shell, write_table

SCORES = "ark:scores"


@pytest.fixture(autouse=True)
def inputs(in_scratch_folder):
    rng = np.random.default_rng(1)
    write_table(SCORES, {key: random_scores(rng, 9) for key in "abc"})
    compile_graph(random_graph(rng))


def failure(*arguments):
    return refused("latgen-faster-mapped", "--allow-partial", *arguments)


def test_every_form_of_a_graph_gives_the_same_lattices():
    Path("symbols").write_text("".join(f"s{number} {number}\n" for number in range(2000)))
    shell(
        "set -e; fstsymbols --isymbols=symbols --osymbols=symbols graph.fst named.fst\n"
        "fstconvert --fst_type=const graph.fst const.fst; fstconvert --fst_type=const named.fst named-const.fst\n"
        "fstconvert --fst_type=const --fst_align named.fst aligned.fst\n"
        "printf '%s graph.fst\\n' a b c > graphs.scp; fstcopy scp:graphs.scp ark,scp:graphs.ark,offsets.scp\n"
        f"copy-transition-model --binary=false {MODEL} text.mdl"
    )
    expected = decode(KALDI, "kaldi", "--allow-partial", MODEL, "graph.fst", SCORES)[:2]
    lattices = set()
    files = ["graph.fst", "named.fst", "const.fst", "named-const.fst", "aligned.fst", "cat aligned.fst |"]
    tables = ["scp:graphs.scp", "scp:offsets.scp", "ark:graphs.ark", "ark:fstcopy ark:graphs.ark ark:- |"]
    for model, graph in [*((MODEL, g) for g in files + tables), ("text.mdl", "graph.fst"), (f"cat {MODEL} |", "-")]:
        with Path("graph.fst").open("rb") as stdin:
            assert decode(OURS, "ours", "--allow-partial", model, graph, SCORES, stdin=stdin)[:2] == expected
        lattices.add(Path("ours.lat").read_bytes())
    assert len(lattices) == 1


@pytest.mark.parametrize("binary", [True, False])
def test_transition_models_with_their_own_pdfs_for_self_loops(digits, binary):
    run("copy-transition-model", f"--binary={binary}", "exp/chain/final.mdl", "model")
    with open_object("model") as reader:
        pdfs = TransitionModel.read(reader).pdfs
    every = f"u {' '.join(map(str, range(1, len(pdfs))))}\n"
    assert run("ali-to-pdf", "model", "ark:-", "ark,t:-", input=every).stdout.split()[1:] == list(map(str, pdfs[1:]))


def test_another_fst_type_goes_to_kaldi():
    content = Path("graph.fst").read_bytes()
    Path("other.fst").write_bytes(content.replace(b"vector", b"mytype", 1))
    Path("kaldi").mkdir()
    Path("kaldi/latgen-faster-mapped").write_text('#!/bin/sh\ncp "$3" graph.seen; cat "${4#*:}" > scores.seen\n')
    Path("kaldi/latgen-faster-mapped").chmod(0o755)
    path = f"{Path('kaldi').absolute()}:{os.environ['PATH']}"
    log = run(*OURS, MODEL, "cat other.fst |", SCORES, "ark:lat", env={"PATH": path}).stderr
    assert "WARNING" in log
    assert "mytype" in log
    assert Path("graph.seen").read_bytes() == Path("other.fst").read_bytes()
    assert Path("scores.seen").read_bytes() == Path("scores").read_bytes()


@pytest.mark.parametrize(
    ("graph", "message"),
    [
        ("0 1 99999 0\n1\n", "input label 99999, but the transition model has"),
        ("", "it is empty"),
        ("0 1 0 0 -1\n1 0 0 0 0.5\n0 0 1 0\n0\n", "cycle of epsilon arcs with a negative weight"),
        ("0 1 0 0\n1 0 0 0\n0 0 1 0\n0\n", "cycle of epsilon arcs"),
        ("0 0 0 0 1\n0 0 1 0\n0\n", "cycle of epsilon arcs"),
        ("0 0 1 0 -1e30\n0\n", "damaged"),
    ],
)
def test_a_bad_graph_is_named(graph, message):
    error = failure(MODEL, compile_graph(graph, "bad.fst"), SCORES, "ark:lat")
    assert "bad.fst" in error
    assert message in error


def test_bad_files_and_options_are_named():
    write_table("ark:narrow", {"k": np.zeros((3, 7), np.float32)})
    write_table("ark:nan", {"k": np.full((3, 288), np.nan, np.float32)})
    Path("lat").write_text("kept")
    for arguments, message in (
        ([MODEL, "head -c 200 graph.fst |", SCORES], "graph.fst |: the data is cut short"),
        ([MODEL, "scores", SCORES], "scores: expected a binary FST"),
        (["graph.fst", "graph.fst", SCORES], "graph.fst: expected <TransitionModel>"),
        (["--beam=0", MODEL, "graph.fst", SCORES], "--beam=0.0: expected a number above 0"),
        (["--max-active=9", MODEL, "graph.fst", SCORES], "--min-active=200: expected 0 to --max-active"),
        (["--search=fast", MODEL, "graph.fst", SCORES], "--search=fast: expected bridge or kaldi"),
    ):
        assert message in failure(*arguments, "ark:lat")
        assert Path("lat").read_text() == "kept"
    for threads in ("--num-threads=1", "--num-threads=2"):
        assert "k, with graph.fst: it has 7 columns" in failure(threads, MODEL, "graph.fst", "ark:narrow", "ark:lat")
        assert "k, with graph.fst: NaN" in failure(threads, MODEL, "graph.fst", "ark:nan", "ark:lat")


def test_utterances_that_fail_are_counted_as_in_kaldi():
    zeros = np.zeros((9, 288), np.float32)
    scores = {"empty": zeros[:0], "short": zeros[:1], "good": zeros[:2], "long": zeros, "never": zeros[:2] - np.inf}
    arguments = [MODEL, compile_graph("0 1 1 7\n1 2 1 0\n2\n"), write_table("ark:some", scores)]
    words, _, log = decode(OURS, "ours", *arguments)
    assert words == "good 7 \n"
    assert "Done 1 utterances, failed for 4" in log
    assert decode(OURS, "ours", "--allow-partial", *arguments)[0] == "short 7 \ngood 7 \n"
    assert "at least one utterance" in failure(*arguments[:2], "ark:/dev/null", "ark:lat")


@pytest.mark.parametrize("kind", ["vector", "const"])
def test_a_cut_or_corrupt_graph_never_reaches_compiled_code_unchecked(kind):
    run("fstconvert", f"--fst_type={kind}", "graph.fst", "typed.fst")
    content, rng = Path("typed.fst").read_bytes(), np.random.default_rng(0)
    options, scores = SearchOptions(lattice_beam=2), random_scores(rng, 6)
    search, decoded = BeamSearch(TRANSITIONS, options), 0

    def load(data):
        Path("changed.fst").write_bytes(data)
        with io.BufferedReader(io.FileIO("changed.fst")) as stream:
            return Graph.view(prepare_graph(read_fst(ObjectReader(stream)), TRANSITIONS))

    for size in range(len(content)):
        with pytest.raises(InputError):
            load(content[:size])
    for _ in range(1500):
        changed = np.frombuffer(content, np.uint8).copy()
        changed[rng.integers(len(content), size=2)] = rng.choice([0, 1, 0x7F, 0x80, 0xFF, rng.integers(256)], 2)
        with contextlib.suppress(InputError):
            search.start(load(changed.tobytes()))
            search.advance(scores)
            if search.has_tokens:
                search.finish()
                assert len(search.best_path().alignment) == len(scores)
                decoded += bool(len(determinize(search.take_lattice(), TRANSITIONS, options)[0].arcs))
    assert 100 < decoded < 1400


@pytest.mark.parametrize("search", ["bridge", "kaldi"])
@pytest.mark.parametrize(
    "outputs",
    [
        ["ark:|lattice-scale ark:- ark:- | gzip -c >/dev/full"],
        ["ark:|cat > /dev/null; exit 3"],
        ["ark:/dev/full"],
        ["ark:/dev/null", "ark,t:|gzip -c >/dev/full"],
        ["ark:|cat > lat", "", "ark:|false | cat"],
    ],
)
def test_an_output_that_fails_is_an_error(search, outputs):
    assert failure(f"--search={search}", MODEL, "graph.fst", SCORES, *outputs)


@pytest.mark.parametrize("options", ["", "--num-threads=2", "--determinize-lattice=false"])
@pytest.mark.parametrize("wspecifier", ["ark:-", "ark,t:-"])
def test_lattices_do_not_pass_for_whole_after_a_failure(options, wspecifier):
    def status(rspecifier):
        search = f"{BRIDGE} latgen-faster-mapped --allow-partial {options} {MODEL} graph.fst '{rspecifier}'"
        return shell(f"{search} {wspecifier} ark,t:words | lattice-copy ark:- ark:/dev/null", check=False).returncode

    assert status(SCORES) == 0
    assert status("ark:cat scores; false |") != 0
    assert list(Path("words").read_text().split("\n"))[2].startswith("c ")


def test_a_large_graph_is_prepared_once_and_follows_its_content():
    def prepared(weight):
        compile_graph("".join(f"0 0 {1 + arc % 500} {arc} {weight + arc / 1000}\n" for arc in range(70_000)) + "0\n")
        os.utime("graph.fst", (0, 0))
        arguments = ["--lattice-beam=0.1", "--beam=2", MODEL, "graph.fst", SCORES]
        log = decode(OURS, "ours", *arguments)[2]
        decode(KALDI, "kaldi", *arguments)
        run("lattice-equivalent", "ark:kaldi.lat", "ark:ours.lat")
        return "Preparing graph.fst" in log

    assert [prepared(1), prepared(1), prepared(2)] == [True, False, True]
    for entry in Path(os.environ["KALDI_BRIDGE_CACHE"]).glob("*.graph"):
        assert entry.stat().st_mode & 0o077 == 0
        with entry.open("r+b") as file:
            file.write(b"\xff" * 64)
    assert prepared(2)


def test_jobs_compile_once_and_a_warm_one_needs_no_numba():
    script = (
        "import sys, numpy as np; from bridge.lattice.lattice import Lattice, backward_costs\n"
        "print(backward_costs(Lattice.allocate(2, 0, np.zeros(0, np.int32))), 'numba' in sys.modules)"
    )
    environment = os.environ | {"KALDI_BRIDGE_CACHE": "cache"}

    def jobs(count):
        started = [subprocess.Popen([sys.executable, "-c", script], stdout=-1, env=environment) for _ in range(count)]
        return sorted(job.communicate()[0].decode() for job in started)

    warm, cold = "[inf  0.] False\n", "[inf  0.] True\n"
    assert jobs(4) == [warm, warm, warm, cold]
    (entry,) = Path("cache").glob("*.o")
    entry.write_bytes(entry.read_bytes()[:-99])
    assert jobs(1) == [cold]
    environment["KALDI_BRIDGE_CACHE"] = str(GRAPH / "not-a-folder")
    assert jobs(1) == [cold]
