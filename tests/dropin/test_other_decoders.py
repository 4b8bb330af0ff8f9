"""The GMM decoder, the aligner and the determiniser for denominator lattices, against Kaldi's."""

import itertools
import re
import struct
from pathlib import Path

import numpy as np
import pytest

from bridge.kaldi.readers import read_objects, read_vectors
from bridge.kaldi.text import read_map
from bridge.lattice.nbest import paths_by_cost
from bridge.lattice.paths import path_alignment, path_words
from bridge.lattice.reader import read_lattice

from speech_systems import SYSTEM
from support import BRIDGE, bridge, refused, run, server, shell, write_table

ENV = f'eval "$({BRIDGE} env)"; set -o pipefail; '
NETWORK = "--feature-transform=exp/final.feature_transform --class-frame-counts=exp/ali_train_pdf.counts"
FEATURES = "ark:apply-cmvn $(cat exp/cmvn_opts) --utt2spk=ark:data/utt2spk scp:data/cmvn.scp scp:data/feats.scp ark:- |"


@pytest.fixture
def aligned(few):
    """The demo's features in `feats`, its scores in `scores`, and its best paths in `words` and `ali`."""
    run("copy-feats", FEATURES, "ark:feats")
    bridge("nnet-forward", "--no-softmax", *NETWORK.split(), "exp/final.nnet", "ark:feats", "ark:scores")
    outputs = "ark:states", "ark,t:words", "ark:ali"
    options = "--determinize-lattice=false", "--beam=13", "--lattice-beam=7"
    bridge("latgen-faster-mapped", *options, "exp/final.mdl", "graph/HCLG.fst", "ark:scores", *outputs)


@pytest.fixture
def gmm(aligned):
    """gmm.mdl, which is trained on those utterances and has mixtures of many sizes."""
    shell(
        f"""set -e; copy-transition-model --binary=false exp/final.mdl - | sed -n '/<Topology>/,/<\\/Topology>/p' > topo
        gmm-init-model-flat --dim=13 {SYSTEM}/lang/tree topo 0.mdl ark:feats
        gmm-acc-stats-ali 0.mdl ark:feats ark:ali acc
        gmm-est --update-flags=mw --min-gaussian-occupancy=0 --mix-up=1500 --min-count=0 --power=1 \
          --perturb-factor=0.5 0.mdl acc gmm.mdl"""
    )


@pytest.mark.parametrize("model", ["gmm.mdl", "gmm-copy --binary=false gmm.mdl - |"])
def test_the_gmm_decoder(gmm, model):
    def decode(line, name):
        arguments = f"--beam=13 --lattice-beam=3 '{model}' graph/HCLG.fst ark:feats ark:lat ark,t:words ark,t:ali"
        log = shell(f"{line} {name} {arguments}").stderr
        likelihoods = [float(value) for value in re.findall(r"Log-like per frame for utterance \S+ is (\S+)", log)]
        assert ("kaldi-bridge" in log) == bool(line)
        return Path("words").read_text(), Path("ali").read_text(), likelihoods

    *expected, likelihoods = decode("", "gmm-latgen-faster")
    assert len(likelihoods) == 6
    for name in ("gmm-latgen-faster", "gmm-latgen-faster-parallel --num-threads=2"):
        assert decode(ENV, name) == (*expected, pytest.approx(likelihoods, abs=1e-3))


def test_the_gmm_decoder_with_a_graph_for_each_utterance(gmm):
    shell(
        f"""cd {SYSTEM}/lang; compile-train-graphs --read-disambig-syms=disambig.int --transition-scale=1 \
          --self-loop-scale=0.1 tree $OLDPWD/gmm.mdl L_disambig.fst ark:$OLDPWD/words ark:$OLDPWD/graphs"""
    )
    command = "gmm-latgen-faster --beam=40 --lattice-beam=2 gmm.mdl ark:graphs ark:feats ark:lat"
    theirs, ours = (re.findall(r"for utterance \S+ is (\S+)", shell(line + command).stderr) for line in ("", ENV))
    assert len(theirs) == 6
    assert list(map(float, ours)) == pytest.approx(list(map(float, theirs)), abs=1e-3)


@pytest.mark.parametrize("step", ["add-deltas ark:- ark:-", "splice-feats $(cat tri/splice_opts) ark:- ark:- | $lda"])
def test_every_command_takes_a_gmms_folder(aligned, step):
    shell("mkdir tri; cp exp/{mfcc.conf,cmvn_opts} tri; cp -r graph tri")
    if "splice" in step:
        Path("tri/splice_opts").write_text("--left-context=2 --right-context=1\n")
        rows = np.random.default_rng(0).normal(0, 0.1, (30, 53))
        Path("tri/final.mat").write_text("[\n" + "\n".join(" ".join(map(str, row)) for row in rows) + " ]\n")
    expected = shell(
        f"""set -e; lda='transform-feats tri/final.mat ark:- ark:-'; cat feats | {step} > input
        copy-transition-model --binary=false exp/final.mdl - | sed -n '/<Topology>/,/<\\/Topology>/p' > topo
        gmm-init-model-flat --dim=$(feat-to-dim ark:input -) {SYSTEM}/lang/tree topo 0.mdl ark:input
        gmm-acc-stats-ali 0.mdl ark:input ark:ali acc
        gmm-est --update-flags=mw --min-gaussian-occupancy=0 --mix-up=500 --min-count=0 0.mdl acc tri/final.mdl
        gmm-latgen-faster --acoustic-scale=0.083333 --beam=13 --max-active=7000 --lattice-beam=1 --allow-partial \
          --word-symbol-table=graph/words.txt tri/final.mdl graph/HCLG.fst ark:input ark:lat 2> log
        grep -vE '^(LOG|WARNING|gmm-)' log"""
    ).stdout
    bridge("decode", "--model=tri", "--data=data", "--out=decode")
    assert Path("decode/text").read_text().split() == expected.split()
    bridge("import", "--verify", "tri/final.mdl", "gmm.onnx")
    key, words = next(iter(read_map("decode/text").items()))
    with server("tri") as process:
        for where in ("--model=tri", f"--server={process.address}"):
            for mode in ([], ["--live", "--rate=8000"]):
                heard = bridge("transcribe", where, *mode, SYSTEM / f"test/wav/{key}.wav").stdout.split()
                assert len(set(heard) & set(words.split())) > len(set(words.split())) / 2
    assert "expected float32" in refused("decode", "--model=tri", "--data=data", "--out=other", "--precision=int8")
    shell("cp tri/final.mdl tri/final.alimdl")
    assert "fMLLR" in refused("decode", "--model=tri", "--data=data", "--out=other")


def test_a_bad_gmm_or_other_features_are_named(gmm):
    shell("head -c -99 gmm.mdl > cut.mdl; echo old > out")
    write_table("ark:narrow", {"u": np.ones((9, 12), np.float32)})
    for model, features, message in (
        ("cut.mdl", "feats", "cut.mdl: pdf 287: the data is cut short"),
        ("exp/final.mdl", "feats", "exp/final.mdl: .*expected"),
        ("gmm.mdl", "narrow", "utterance u: its features have 12 dimensions, but gmm.mdl takes 13"),
    ):
        assert re.search(message, refused("gmm-latgen-faster", model, "graph/HCLG.fst", f"ark:{features}", "ark:out"))
        assert Path("out").read_text() == "old\n"


@pytest.mark.parametrize(
    "options",
    ["--transition-scale=1.0 --self-loop-scale=0.1 --beam=10 --retry-beam=40", "", "--beam=0.5 --retry-beam=1"],
)
def test_the_aligner(aligned, options):
    Path("config").write_text("input-node name=input dim=288\noutput-node name=output input=input\n")
    words = read_map("words")
    first, second, *_ = words
    words |= {first: " ".join([words[first]] * 30), second: words[first], "absent": words[first]}
    Path("text").write_text("".join(f"{key} {text}\n" for key, text in words.items()))
    shell(
        f"""set -e; nnet3-init config - | nnet3-am-init exp/final.mdl - final.mdl; cd {SYSTEM}/lang
        compile-train-graphs --read-disambig-syms=disambig.int tree $OLDPWD/final.mdl L_disambig.fst \
          ark:$OLDPWD/text ark:$OLDPWD/graphs"""
    )

    def align(line):
        tables = "final.mdl ark:graphs ark:scores ark,t:ali ark:costs"
        extra = "--use-gpu=no --write-per-frame-acoustic-loglikes=ark:frames"
        log = shell(f"{line} nnet3-align-compiled {extra} {options} {tables}").stderr
        assert ("kaldi-bridge" in log) == bool(line)
        costs = [
            struct.unpack("<f", value)[0] for value in re.findall(rb"(?s) \x00B\x04(.{4})", Path("costs").read_bytes())
        ]
        frames = [value for _, vector in read_vectors("ark:frames") for value in vector.tolist()]
        return read_map("ali"), re.findall(r"Retried .*|Done \d.*", log), costs + frames

    *expected, numbers = align("")
    assert first not in expected[0]
    assert align(ENV) == (*expected, pytest.approx(numbers, rel=1e-4, abs=1e-3))


def best_paths(name, beam):
    """The costs and frames of each word sequence within `beam` of its lattice's best."""
    found = {}
    for key, lattice in read_objects(f"ark:lattice-copy --write-compact=false ark:{name} ark:- |", read_lattice):
        arcs = lattice.arcs
        paths = list(
            itertools.islice(paths_by_cost(lattice, arcs["graph"] + 0.1 * arcs["acoustic"].astype(float)), 500)
        )
        for _, path in (each for each in paths if each[0] < paths[0][0] + beam):
            frames = arcs["acoustic"][path][arcs["length"][path] > 0]
            words = key, *path_words(lattice, path)
            assert words not in found
            found[words] = [arcs["graph"][path].sum(), *frames, *path_alignment(lattice, path)]
    return found


@pytest.mark.parametrize("options", ["--prune=true --beam=5", "", "--minimize=true --max-mem=20000000"])
def test_determinising_keeps_each_frames_cost(aligned, options):
    command = f"lattice-determinize-non-compact --acoustic-scale=0.1 {options} ark:states"
    shell(f"{command} ark:theirs")
    assert "kaldi-bridge" in shell(f"{ENV}{command} ark:ours").stderr
    ours, theirs = best_paths("ours", 4.9), best_paths("theirs", 4.9)
    assert ours.keys() == theirs.keys()
    assert len(ours) > 12
    for words, path in ours.items():
        assert path == pytest.approx(theirs[words], abs=0.01), words
