"""The search gives Kaldi's lattices."""

import gzip
import os
import re
import sys
from pathlib import Path

import numpy as np
import pytest

from bridge.kaldi.text import read_map

from ctc_systems import lay_out
from graphs import (
    GRAPH,
    KALDI,
    MODEL,
    OURS,
    UNPRUNED,
    arc_count,
    assert_kaldis_results,
    compile_graph,
    decode,
    random_graph,
    random_scores,
)
from support import BRIDGE, ROOT, SHARED, bridge, read_table, run, shell, write_table


@pytest.fixture
def random_tables():
    """The arguments for a table of 150 graphs, in text, with their scores."""
    rng = np.random.default_rng(0)
    keys = [f"u{number:03}" for number in range(150)]
    Path("graphs").write_text("".join(f"{key} \n{random_graph(rng, rng.integers(1, 20))}\n" for key in keys))
    return [MODEL, "ark:graphs", write_table("ark:scores", {k: random_scores(rng, rng.integers(1, 15)) for k in keys})]


@pytest.fixture
def speech(demo):
    """The arguments for the demo's graph, with its network's scores for some recordings."""
    shell(
        "head -8 data/feats.scp | apply-cmvn --utt2spk=ark:data/utt2spk scp:data/cmvn.scp scp:- ark:- | nnet-forward "
        "--no-softmax --feature-transform=exp/final.feature_transform --class-frame-counts=exp/ali_train_pdf.counts "
        "exp/final.nnet ark:- ark:scores"
    )
    return [MODEL, GRAPH, "ark:scores"]


@pytest.mark.parametrize(
    "options",
    [
        "--lattice-beam=2",
        "--lattice-beam=5 --acoustic-scale=0.3",
        "--lattice-beam=4 --determinize-lattice=false",
        "--lattice-beam=3 --phone-determinize=false",
        "--lattice-beam=3 --word-determinize=false",
        "--lattice-beam=2 --word-determinize=false --phone-determinize=false",
        "--lattice-beam=3 --minimize",
        "--lattice-beam=2 --allow-partial=false --acoustic-scale=-0.2",
    ],
)
def test_random_graphs(random_tables, options):
    assert_kaldis_results(*UNPRUNED, *options.split(), *random_tables)
    assert arc_count("ours") == pytest.approx(arc_count("kaldi"), rel=0.01)


def test_speech(speech):
    assert_kaldis_results(*UNPRUNED, "--lattice-beam=4", *speech)
    assert arc_count("ours") == pytest.approx(arc_count("kaldi"), rel=0.01)


@pytest.mark.parametrize(("system", "scale"), [("dnn", 0.1), ("chain", 1)])
def test_the_digits_graphs(digits, system, scale):
    forward = {
        "dnn": "apply-cmvn $(cat exp/dnn/cmvn_opts) --utt2spk=ark:data/test/utt2spk scp:data/test/cmvn.scp "
        "scp:data/test/feats.scp ark:- | add-deltas ark:- ark:- | nnet-forward --no-softmax --class-frame-counts="
        "exp/dnn/ali_train_pdf.counts --feature-transform=exp/dnn/final.feature_transform exp/dnn/final.nnet ark:-",
        "chain": "nnet3-compute --frame-subsampling-factor=3 --online-ivector-period=10 --online-ivectors=scp:"
        "exp/nnet3/ivectors_test_hires/ivector_online.scp exp/chain/final.mdl scp:data/test_hires/feats.scp",
    }
    shell(f"{forward[system]} ark:scores")
    files = [f"exp/{system}/final.mdl", f"exp/{system}/graph/HCLG.fst", "ark:scores"]
    assert_kaldis_results(*UNPRUNED, f"--acoustic-scale={scale}", *files)


def test_a_ctc_graph():
    bridge("mkgraph", *lay_out("characters")[0], "graph")
    rng = np.random.default_rng(0)
    noisy = {key: x / 3 + rng.standard_normal(x.shape) for key, x in read_table("scp:data/feats.scp").items()}
    write_table("ark:scores", noisy)
    assert_kaldis_results(*UNPRUNED, "--acoustic-scale=1", "graph/final.mdl", "graph/HCLG.fst", "ark:scores")


@pytest.mark.parametrize(
    ("option", "word"),
    [
        ("--beam=9", 3),
        ("--beam=4", 2),
        ("--beam=1", 1),
        ("--beam=1 --min-active=1 --beam-delta=9", 2),
        ("--beam=1 --min-active=9", 4),
        ("--beam=9 --max-active=2 --beam-delta=9", 3),
        ("--beam=9 --max-active=2 --beam-delta=0.1", 3),
    ],
)
def test_the_beams_mean_what_they_do_to_kaldi(option, word):
    """Each of four words starts worse than the one before, and would end better."""
    paths = [f"0 {w} 1 {w} {cost}\n{w} {w + 4} 1 0\n{w + 4} {-10 * w}\n" for w, cost in enumerate([0, 3, 6, 12], 1)]
    write_table("ark:scores", {"u": np.zeros((2, 288), np.float32)})
    arguments = ["--min-active=0", *option.split(), MODEL, compile_graph("".join(paths)), "ark:scores"]
    assert_kaldis_results(*arguments)
    assert Path("ours.words").read_text() == f"u {word} \n"


def test_max_mem_narrows_the_lattice_and_keeps_the_best_path(speech):
    expected = decode(OURS, "wide", "--lattice-beam=12", *speech)[0]
    sizes = [arc_count("wide")]
    for limit in (20_000, 1):
        log = decode(OURS, "narrow", "--lattice-beam=12", f"--max-mem={limit}", *speech)[2]
        assert "Determinization finished earlier than the beam" in log
        assert run("lattice-best-path", "--acoustic-scale=0.1", "ark:narrow.lat", "ark,t:-").stdout == expected
        sizes.append(arc_count("narrow"))
    assert sizes[0] > sizes[1] > sizes[2]


@pytest.mark.parametrize("option", ["--determinize-lattice=true", "--determinize-lattice=false"])
def test_text_and_binary_outputs_are_kaldis_formats(speech, option):
    run(*OURS, option, *speech, "ark,scp:lat,lat.scp", "ark:words", "ark,scp:ali,ali.scp")
    run(*OURS, option, *speech, "ark,t:lat.txt", "ark,t:words.txt", "ark,t:ali.txt")
    copy = ["lattice-copy", f"--write-compact={option.partition('=')[2]}"]
    assert run(*copy, "scp:lat.scp", "ark,t:-").stdout == Path("lat.txt").read_text()
    assert run("copy-int-vector", "ark:words", "ark,t:-").stdout == Path("words.txt").read_text()
    assert run("copy-int-vector", "scp:ali.scp", "ark,t:-").stdout == Path("ali.txt").read_text()


def test_the_log_has_kaldis_lines(speech):
    def facts(program):
        log = decode(program, "out", f"--word-symbol-table={GRAPH.parent}/words.txt", *speech)[2]
        lines = re.findall(r"\) ((?:Log-like|Done|Overall).*)|^([a-z-]+ (?!--).*)", log, re.MULTILINE)
        return [re.sub(r"(\d\.\d\d)\d+", r"\1", "".join(line)) for line in lines]

    assert len(expected := facts(KALDI)) == 2 * 8 + 2
    assert facts(OURS) == expected


def test_threads_give_the_same_bytes(random_tables):
    decode(OURS, "one", "--lattice-beam=3", *random_tables)
    for options in (["--num-threads=2"], ["--num-threads=7", "--num-threads-total=3"]):
        decode([BRIDGE, "latgen-faster-mapped-parallel"], "many", "--lattice-beam=3", *options, *random_tables)
        for suffix in ("lat", "words", "ali"):
            assert Path(f"many.{suffix}").read_bytes() == Path(f"one.{suffix}").read_bytes()


def test_kaldis_decoder_on_request(speech):
    speech = ["--beam=9", "--lattice-beam=3", *speech]
    decode(KALDI, "kaldi", *speech)
    stand_in = ["bash", "-c", f'eval "$({BRIDGE} env)"; exec latgen-faster-mapped "$@"', "-"]
    for option, variable in (("", ""), ("kaldi", ""), ("", "kaldi"), ("bridge", "kaldi")):
        is_kaldis = (option or variable) == "kaldi"
        log = decode(stand_in, "out", f"--search={option}", *speech, env={"KALDI_BRIDGE_SEARCH": variable})[2]
        assert (Path("out.lat").read_bytes() == Path("kaldi.lat").read_bytes()) == is_kaldis
        assert ("[kaldi-bridge" in log) != is_kaldis


def test_breton(tmp_path):
    """A published system at real beams, through `make decode`, on every twelfth utterance."""
    if not (SHARED / "breton").exists():
        pytest.skip("../shared/breton is not there")
    Path("clips").mkdir()
    text = list(read_map(SHARED / "breton/clips/text", allow_empty=True).items())[::12]
    Path("clips/text").write_text("".join(f"{key} {words}\n" for key, words in text))
    for key, _ in text:
        Path(f"clips/{key}.mp3").symlink_to(SHARED / f"breton/clips/{key}.mp3")
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    run(SHARED / "breton/prepare", ".", "clips", env={"PATH": path})
    names = ["MODEL=exp", "GRAPH=exp/graph", "DATA=data", "IVECTORS=ivectors", "NJ=1"]
    for search in ("bridge", "kaldi"):
        run("make", "-f", ROOT / "Makefile", "decode", *names, f"OUT={search}", env={"KALDI_BRIDGE_SEARCH": search})
        Path(f"{search}.lat").write_bytes(gzip.decompress(Path(search, "lat.1.gz").read_bytes()))
    assert "latgen-faster-mapped[" not in Path("bridge/log/decode.1.log").read_text()
    assert "latgen-faster-mapped[" in Path("kaldi/log/decode.1.log").read_text()
    for name in ("text", "ctm"):
        assert Path("bridge", name).read_text() == Path("kaldi", name).read_text()
    for tool in (
        "lattice-best-path --lm-scale=6 ark:{}.lat ark,t:-",
        "lattice-best-path --lm-scale=15 ark:{}.lat ark,t:-",
        "lattice-align-words exp/graph/phones/word_boundary.int exp/final.mdl ark:{}.lat ark:- | "
        "lattice-mbr-decode --acoustic-scale=0.1 ark:- ark,t:-",
    ):
        ours, theirs = (shell(f"set -o pipefail; {tool.format(search)}").stdout for search in ("bridge", "kaldi"))
        assert len(theirs.splitlines()) == len(text)
        assert ours == theirs
    assert arc_count("bridge") == pytest.approx(arc_count("kaldi"), rel=0.02)
    transcripts = bridge("transcribe", "--model=published", *sorted(Path("clips").glob("*.mp3"))).stdout
    Path("transcribed").write_text(transcripts)
    reports = (run("compute-wer", "--text", "ark:data/text", f"ark:{name}") for name in ("transcribed", "kaldi/text"))
    from_audio, from_features = (float(report.stdout.split()[1]) for report in reports)
    assert from_audio <= from_features


def test_determinising_at_the_widest_beams_adds_no_more_memory_than_kaldis_does(speech):
    write_table("ark:one", dict([next(iter(read_table(speech[2]).items()))]))
    options = ["--allow-partial", "--beam=20", "--lattice-beam=20", "--word-determinize=false"]
    peak = "import resource as r, subprocess as s, sys; s.run(sys.argv[1:], check=True); print(r.getrusage(-1)[2])"

    def added(program):
        commands = ([*program, *options, f"--determinize-lattice={flag}"] for flag in ("true", "false"))
        peaks = [run(sys.executable, "-c", peak, *c, *speech[:2], "ark:one", "ark:/dev/null").stdout for c in commands]
        return int(peaks[0]) - int(peaks[1])

    added(OURS)  # it may compile
    assert added(OURS) < added(["latgen-faster-mapped"])
