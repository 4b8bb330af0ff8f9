import shutil
import sys
from pathlib import Path

import numpy as np
import pytest

from bridge.dropin import SHIMS
from bridge.kaldi.text import read_map

from speech_systems import flat_layout
from support import (
    BRIDGE,
    ROOT,
    SHARED,
    assert_same,
    bridge,
    layer,
    nnet3,
    outputs,
    random_table,
    read_table,
    refused,
    run,
    server,
    shell,
    write_table,
)

ZOO = ["blstm", "cnn-tdnnf", "tdnn-attention", "tdnn-lstm", "tdnn-opgru", "tdnn"]
CHAIN = ["--frame-subsampling-factor=3", "--online-ivector-period=10"]
CHAIN += ["--online-ivectors=scp:exp/nnet3/ivectors_test_hires/ivector_online.scp"]
ENV = f'eval "$({BRIDGE} env)"; '


def assert_matches_kaldi(*arguments, places=("",)):
    expected = outputs("nnet3-compute", "--use-gpu=no", *arguments)
    for address in places:
        assert_same(outputs(BRIDGE, "nnet3-compute", f"--server={address}", *arguments), expected)


@pytest.mark.parametrize("name", ZOO)
def test_the_zoo(name):
    if not (model := SHARED / "nnet3-zoo" / f"{name}.raw").exists():
        pytest.skip("../shared/nnet3-zoo is not there")
    lengths = [1, 2, 50, 51, 52, 149, 12_000]
    write_table("ark:feats", random_table(lengths, 40))
    online = [f"--online-ivectors={write_table('ark:i', random_table([n // 10 + 1 for n in lengths], 10))}"]
    online = [*online, "--online-ivector-period=10"] * (name in ("tdnn", "tdnn-lstm", "cnn-tdnnf"))
    with server(model) as served:
        for options in (
            "",
            "--frame-subsampling-factor=3 --frames-per-chunk=140 --extra-left-context=40 --extra-right-context=20 "
            "--extra-left-context-initial=0 --extra-right-context-final=0",
            "--frame-subsampling-factor=2 --frames-per-chunk=33 --extra-left-context=5 --extra-right-context-final=7",
        ):
            assert_matches_kaldi(*options.split(), *online, model, "ark:feats", places=("", served.address))


def test_the_chain_system(digits):
    bridge("import", "exp/chain", "chain.onnx")
    feats = "scp:data/test_hires/feats.scp"
    with server("exp/chain") as served:
        for options in (CHAIN, [*CHAIN, "--frames-per-chunk=140"], CHAIN[1:]):
            assert_matches_kaldi(*options, "exp/chain/final.mdl", feats, places=("", served.address))
    expected = outputs("nnet3-compute", "--use-gpu=no", *CHAIN, "exp/chain/final.mdl", feats)
    for options in (CHAIN, CHAIN[1:]):
        assert_same(outputs(BRIDGE, "nnet3-compute", *options, "chain.onnx", feats), expected)
    assert "itself subsamples by 3" in refused(
        "nnet3-compute", "--frame-subsampling-factor=2", "chain.onnx", feats, "ark:-"
    )


def best_paths(folder):
    return shell(f"gunzip -c {folder}/lat.*.gz | lattice-best-path --acoustic-scale=0.1 ark:- ark,t:- | sort").stdout


def test_kaldis_unmodified_decode_script(digits, stock_scripts):
    def decode(name, *options, address=""):
        arguments = ["--nj", "2", "--skip-scoring", "true", "--skip-diagnostics", "true", "--acwt", "1.0"]
        arguments += ["--post-decode-acwt", "10.0", "--online-ivector-dir", "exp/nnet3/ivectors_test_hires", *options]
        folders = ["exp/chain/graph", "data/test_hires", f"exp/chain/{name}"]
        run("steps/nnet3/decode.sh", *arguments, *folders, env={"KALDI_BRIDGE_SERVER": address})
        return best_paths(folders[-1]), Path(folders[-1], "log/decode.1.log").read_text()

    expected, _ = decode("kaldi")
    assert len(expected.splitlines()) == 66
    with Path("path.sh").open("a") as file:
        file.write(ENV + "\n")
    with server("exp/chain") as served:
        for options, address, where in (
            ([], "", "in this process"),
            ([], served.address, "on the server"),
            (["--num-threads", "2"], "", "nnet3-latgen-faster-parallel[kaldi-bridge"),
            (["--use-gpu", "true", "--num-threads", "2"], served.address, "nnet3-latgen-faster-batch[kaldi-bridge"),
        ):
            paths, log = decode("ours", *options, address=address)
            assert paths == expected
            assert where in log


def test_make_decode_gives_kaldis_wer_and_times(digits):
    names = "MODEL=exp/chain GRAPH=exp/chain/graph DATA=data/test_hires OUT=out"
    done = run("make", "-f", ROOT / "Makefile", "decode", *names.split(), "IVECTORS=exp/nnet3/ivectors_test_hires")
    assert "%WER 0.33 [ 1 / 300" in done.stdout
    expected = shell(
        f"nnet3-latgen-faster {' '.join(CHAIN)} --acoustic-scale=1.0 --beam=15 exp/chain/final.mdl "
        "exp/chain/graph/HCLG.fst scp:data/test_hires/feats.scp ark:- | lattice-1best ark:- ark:- | "
        "lattice-align-words-lexicon exp/chain/graph/phones/align_lexicon.int exp/chain/final.mdl ark:- ark:- | "
        "nbest-to-ctm --frame-shift=0.03 --precision=3 ark:- -"
    ).stdout
    times = [[line.split()[:4] for line in text.splitlines()] for text in (Path("out/ctm").read_text(), expected)]
    assert times[0] == times[1]
    arguments = ["decode", "--model=exp/chain", "--graph=exp/chain/graph", "--data=data/test_hires", "--out=out"]
    assert "name their folder with --ivectors" in refused(*arguments)
    bridge("import", "exp/chain/final.mdl", "elsewhere.onnx")
    assert (
        "%WER 0.33" in bridge(*arguments, "--model=elsewhere.onnx", "--ivectors=exp/nnet3/ivectors_test_hires").stdout
    )
    Path("exp/chain/final.ie.id").write_text("other\n")
    assert "another extractor" in refused(*arguments, "--ivectors=exp/nnet3/ivectors_test_hires")


@pytest.fixture
def acoustic_model(demo):
    """final.mdl: a random network with priors and i-vectors, for the demo's graph; and a few utterances."""
    config = "input-node name=input dim=13\ninput-node name=ivector dim=3\n"
    spliced = "Append(Offset(input, -2), input, ReplaceIndex(ivector, t, 0))"
    config += layer("a", "Affine", spliced, "input-dim=29 output-dim=288 param-stddev=0.3")
    nnet3("raw", config + layer("s", "LogSoftmax", "a", "dim=288") + "output-node name=output input=s\n")
    shell("nnet3-am-init exp/final.mdl raw - | nnet3-am-adjust-priors - exp/ali_train_pdf.counts final.mdl")
    table = random_table([30, 0, 45, 20, 25], 13)
    write_table("ark,scp:feats,feats.scp", table)
    write_table("ark:i", {"a": np.ones(3, np.float32), "b": np.arange(3, dtype=np.float32)})
    Path("utt2spk").write_text("u000 a\nu001 a\nu002 b\nu003 nobody\nu004 a\n")
    return ["--ivectors=ark:i", "--utt2spk=ark:utt2spk"]


def test_options_and_skipping(acoustic_model):
    for options in (
        "--use-priors=true --acoustic-scale=0.3 --apply-exp=true",
        "--optimization.optimize=false --computation.debug=false --frame-subsampling-factor=7",
    ):
        assert_matches_kaldi(
            *options.split(), *acoustic_model, "nnet3-am-copy --binary=false final.mdl - |", "ark:feats"
        )
    log = shell(f"{ENV}nnet3-compute-batch --minibatch-size=8 {' '.join(acoustic_model)} raw ark:feats ark:out").stderr
    for expected in (
        "Zero-length utterance: u001",
        "No iVector available for utterance u003",
        "Done 3 utterances, failed for 2",
    ):
        assert expected in log
    write_table("ark:short", random_table([1], 3))
    write_table("ark:long", random_table([400], 13))
    for arguments, message in (
        (["raw", "ark:feats"], "u000: its i-vector has 0 dimensions, but raw takes 3"),
        (["--use-priors", *acoustic_model, "raw", "ark:feats"], "needs the priors"),
        (["--use-gpu=yes", *acoustic_model, "raw", "ark:feats"], "a GPU was asked for"),
        (["--online-ivectors=ark:short", "raw", "ark:long"], "needs --online-ivector-period"),
        (["--online-ivectors=ark:short", "--online-ivector-period=10", "raw", "ark:long"], "u000: 1 online i-vectors"),
        (["--frames-per-chunk=0", "raw", "ark:feats"], "--frames-per-chunk=0"),
        (["head -c 9000 final.mdl |", "ark:feats"], "cut short"),
    ):
        assert message in refused("nnet3-compute", *arguments, "ark:out")


def lattices(program, *arguments, **environment):
    """Each utterance's words, alignment and scores."""
    options = ["--beam=6", "--lattice-beam=1", "--allow-partial", "--acoustic-scale=0.2"]
    done = run(*program, *options, *arguments, "ark:lat", "ark,t:words", "ark,t:ali", env=environment)
    shell("lattice-1best --acoustic-scale=0.2 ark:lat ark:- | nbest-to-linear ark:- ark:/dev/null '' ark,t:lm ark,t:am")
    costs = [float(cost) for name in ("lm", "am") for cost in read_map(name).values()]
    return Path("words").read_text(), Path("ali").read_text(), pytest.approx(costs, rel=1e-3), costs, done.stderr


def test_lattices_have_the_priors_and_the_scale_once(acoustic_model):
    expected = lattices(["nnet3-latgen-faster"], *acoustic_model, "final.mdl", "graph/HCLG.fst", "ark:feats")
    bridge("import", "final.mdl", "model.onnx")
    for model in (["final.mdl"], ["cat final.mdl |"], ["--transition-model=exp/final.mdl", "model.onnx"]):
        ours = lattices([BRIDGE, "nnet3-latgen-faster"], *acoustic_model, *model, "graph/HCLG.fst", "ark:feats")
        assert (*ours[:2], ours[3]) == expected[:3]
        assert "Done 3 utterances, failed for 2" in ours[4]
    assert "--transition-model" in refused("nnet3-latgen-faster", "model.onnx", "graph/HCLG.fst", "ark:feats", "ark:-")
    assert "typo" in refused("nnet3-latgen-faster", *acoustic_model, "final.mdl", "typo", "ark:feats", "ark:-")


def test_a_table_of_graphs_in_any_order(acoustic_model):
    Path("graphs.scp").write_text(
        "".join(f"{key} graph/HCLG.fst\n" for key in ("u004", "u003", "u000", "none", "u002"))
    )
    arguments = [*acoustic_model, "final.mdl", "ark:fstcopy scp:graphs.scp ark:- |", "scp:feats.scp"]
    ours, expected = (
        lattices([BRIDGE, "nnet3-latgen-faster"], *arguments),
        lattices(["nnet3-latgen-faster"], *arguments),
    )
    assert (*ours[:2], ours[3]) == expected[:3]
    assert "Done 3 utterances, failed for 2" in ours[4]


def test_lattices_on_stdout_do_not_pass_for_whole_after_a_failure(acoustic_model):
    def status(rspecifier):
        decode = (
            f"{BRIDGE} nnet3-latgen-faster --beam=4 --allow-partial {' '.join(acoustic_model)} final.mdl graph/HCLG.fst"
        )
        return shell(f"{decode} '{rspecifier}' ark:- | lattice-copy ark:- ark:/dev/null", check=False).returncode

    assert status("ark:feats") == 0
    assert status("ark:cat feats; false |") != 0


def test_decode_finds_an_nnet3_model_with_priors(acoustic_model):
    Path("am").mkdir()
    shutil.copy("final.mdl", "am")
    shell("head -3 data/feats.scp > few; mv few data/feats.scp; mkdir iv; echo 1000 > iv/ivector_period")
    keys = list(read_map("data/feats.scp"))
    write_table("ark,scp:iv/a.ark,iv/ivector_online.scp", dict.fromkeys(keys[1:], np.ones((1, 3), np.float32)))
    error = refused("decode", "--model=am", "--graph=graph", "--data=data", "--out=out", "--ivectors=iv", "--nj=1")
    assert error.endswith(f"): {keys[0]}")
    options = "--online-ivectors=scp:iv/ivector_online.scp --online-ivector-period=1000 --beam=15 --max-active=7000"
    shell(
        f"nnet3-latgen-faster {options} --allow-partial final.mdl graph/HCLG.fst scp:data/feats.scp 'ark:|gzip "
        f">lat.1.gz'"
    )
    assert best_paths("out") == best_paths(".")


def test_an_unsupported_model_goes_to_kaldi():
    config = "input-node name=input dim=2\noutput-node name=output input=Switch(input, Offset(input, 1))\n"
    expected = outputs("nnet3-compute", nnet3("net", config), write_table("ark:feats", random_table([9], 2)))
    done = shell(f"{ENV}nnet3-compute --threads=2 --use-gpu=no 'cat net |' ark:feats ark:- > out")
    assert "WARNING" in done.stderr
    assert "Switch" in done.stderr
    assert_same(read_table("ark:out"), expected)


def test_looped_i_vectors_are_those_of_kaldis_looped_decoder(acoustic_model):
    write_table("ark:feats", random_table([130, 47], 13))
    online = [f"--online-ivectors={write_table('ark:online', random_table([13, 5], 3))}", "--online-ivector-period=10"]
    arguments = [*online, "--frames-per-chunk=20", "final.mdl", "graph/HCLG.fst", "ark:feats"]
    ours = lattices([BRIDGE, "nnet3-latgen-faster", "--looped"], *arguments)
    assert (*ours[:2], ours[3]) == lattices(["nnet3-latgen-faster-looped"], *arguments)[:3]
    assert ours[1] != lattices(["nnet3-latgen-faster"], *arguments)[1]


@pytest.mark.parametrize("options", ["", "--frames-per-chunk=10 --extra-left-context-initial=7"])
@pytest.mark.parametrize("is_recurrent", [False, True])
def test_the_looped_decoder(is_recurrent, options):
    folder = flat_layout("model", is_recurrent=is_recurrent)
    write_table("ark:feats", {key: 10 * matrix for key, matrix in random_table([130, 47, 2], 13).items()})
    ivectors = {key: 20 * matrix for key, matrix in random_table([13, 5, 1], 7).items()}
    arguments = [f"--online-ivectors={write_table('ark:i', ivectors)}", "--online-ivector-period=10", *options.split()]
    arguments += ["--frame-subsampling-factor=3", folder / "final.mdl", folder / "HCLG.fst", "ark:feats"]
    expected = lattices(["nnet3-latgen-faster-looped"], *arguments)
    with server(folder / "final.mdl") as served:
        for name, address in (("looped", ""), ("looped-parallel", served.address)):
            ours = lattices(
                [SHIMS / f"nnet3-latgen-faster-{name}", f"--server={address}"],
                *arguments,
                KALDI_BRIDGE_PYTHON=sys.executable,
            )
            assert (*ours[:2], ours[3]) == expected[:3]
            assert "Handing over" not in ours[4]


@pytest.mark.parametrize(("option", "label"), [("", 2), ("=true", 2), ("=false", 1)])
def test_the_env_line_lets_scripts_pass_project_output(option, label):
    script = f"{ENV}{ENV}printf '0 1 1 2\\n1\\n' | fstcompile | fstproject --project_output{option} | fstprint"
    assert shell(f"set -o pipefail; {script}").stdout.split() == ["0", "1", str(label), str(label), "1"]
