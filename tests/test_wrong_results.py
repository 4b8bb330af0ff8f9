"""Inputs on which a careless tool gives a wrong result and exits with 0."""

import os
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest

from bridge.api import BridgeError, Client, Options
from bridge.kaldi.text import read_map

from support import (
    BRIDGE,
    ROOT,
    assert_same,
    bridge,
    dnn,
    layer,
    nnet3,
    onnx_model,
    outputs,
    plain_session,
    random_table,
    refused,
    run,
    server,
    shell,
    write_table,
)
from test_ctc import DECODE as DECODE_CTC
from test_ctc import lay_out

DECODE = ["decode", "--graph=graph", "--data=data", "--out=out", "--nj=1", "--beam=5", "--lattice-beam=1"]
INPUT, OUTPUT = "input-node name=input dim=13\n", "output-node name=output input=a\n"


@pytest.fixture
def chain(few):
    """A folder with an nnet3 model that has no priors, for the demo's graph."""
    Path("chain").mkdir()
    nnet3("raw", INPUT + layer("a", "Affine", "input", "input-dim=13 output-dim=288 param-stddev=0.01") + OUTPUT)
    run("nnet3-am-init", "exp/final.mdl", "raw", "chain/final.mdl")


def decoded_factor():
    frames = int(next(iter(read_map("feat-to-len scp:data/feats.scp ark,t:- |").values())))
    path = shell("gunzip -c out/lat.1.gz | lattice-best-path ark:- ark:/dev/null ark,t:- | head -1").stdout
    return round(frames / (len(path.split()) - 1))


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("frame_subsampling_factor", "\ufeff3\r\n"),
        ("init/info.txt", "num_leaves 288\nframe_subsampling_factor 3\n"),
        ("conf/model.conf", "--beam=10\n--frame-subsampling-factor=3 # chain\n"),
        ("conf/online.conf", "--frame_subsampling_factor=3\n"),
    ],
)
def test_subsampling_comes_from_wherever_the_folder_records_it(chain, name, content):
    assert "give --frame-subsampling-factor" in refused(*DECODE, "--model=chain")
    Path("chain", name).parent.mkdir(exist_ok=True)
    Path("chain", name).write_text(content)
    bridge(*DECODE, "--model=chain")
    assert decoded_factor() == 3
    assert "subsampling  3" in bridge("info", "chain").stdout


def test_subsampling_that_an_imported_file_cannot_give_is_refused(chain):
    bridge("import", "chain", "chain/three.onnx", "--frame-subsampling-factor=3")
    decode = [*DECODE, "--model=chain/three.onnx"]
    for factor in (1, 2, 4):
        assert "subsamples by 3" in refused(*decode, f"--frame-subsampling-factor={factor}")
    for options, factor in (([], 3), (["--frame-subsampling-factor=6"], 6)):
        bridge(*decode, *options)
        assert decoded_factor() == factor


def test_an_exported_model_gets_its_folders_subsampling(chain):
    weights = np.zeros((13, 288), np.float32)
    onnx_model("chain/model.onnx", "(float[B,T,13] x) => (float[B,T,288] y) { y = MatMul(x, W) }", W=weights)
    Path("chain/frame_subsampling_factor").write_text("3")
    bridge(*DECODE, "--model=chain/model.onnx")
    assert decoded_factor() == 3


def test_rows_do_not_depend_on_which_server_answers(chain):
    Path("chain/frame_subsampling_factor").write_text("3")
    shutil.copy("chain/final.mdl", "copy.mdl")
    x = np.zeros((90, 13))
    with server("chain") as a, server("chain/final.mdl") as b, server("copy.mdl") as c:
        with Client(f"{a.address},{b.address}") as client:
            assert {len(client.model(name).compute(x)) for name in [None, "chain", "chain/final.mdl"] * 6} == {30}
        with Client(f"{a.address},{c.address}") as client:
            assert {len(client.model("chain").compute(x)) for _ in range(12)} == {30}
            assert len(client.model().compute(x, Options(frame_subsampling_factor=1))) == 90
            with pytest.raises(BridgeError, match="different subsampling"):
                client.model().compute(x)
        forward = [BRIDGE, "nnet-forward", f"--server={a.address}", "chain/final.mdl", write_table("ark:x", {"k": x})]
        assert len(outputs(*forward)["k"]) == 90


@pytest.mark.parametrize(("offset", "needed"), [(-1, "--extra-left-context"), (1, "--extra-right-context")])
def test_a_recurrent_model_needs_its_chunks(chain, offset, needed):
    recurrence = f"Append(input, IfDefined(Offset(a, {offset})))"
    nnet3("raw", INPUT + layer("a", "Affine", recurrence, "input-dim=301 output-dim=288 param-stddev=0.01") + OUTPUT)
    run("nnet3-am-init", "exp/final.mdl", "raw", "chain/final.mdl")
    decode = [*DECODE, "--model=chain", "--frame-subsampling-factor=1"]
    assert f"--frames-per-chunk, {needed}" in refused(*decode)
    assert refused(*decode, "--frames-per-chunk=40").endswith(needed)
    assert refused(*decode, f"{needed}=9").endswith("--frames-per-chunk")
    assert "%WER" in bridge(*decode, "--frames-per-chunk=40", f"{needed}=0").stdout


def test_a_graph_for_other_phones_is_refused(few):
    Path("exp/phones.txt").write_text("<eps> 0\na 1\nb 2\n#0 3\n")
    Path("graph/phones.txt").write_text("<eps> 0\nb 1\na 2\n#0 3\n")
    assert "made for another model" in refused(*DECODE, "--model=exp")
    Path("graph/phones.txt").write_text("<eps>\t0\r\na 1\r\nb 2\r\n#0 3\r\n#1 4\r\n")
    assert "%WER" in bridge(*DECODE, "--model=exp").stdout


def test_a_model_outside_its_folder_does_not_lose_its_cmvn_or_priors(few):
    expected = bridge(*DECODE, "--model=exp").stdout
    bridge("import", "exp", "model.onnx")
    Path("exp/cmvn_opts").write_text("--norm-means=true")
    elsewhere = [*DECODE, "--model=model.onnx", "--transition-model=exp/final.mdl"]
    assert "--srcdir" in refused(*elsewhere, "--class-frame-counts=exp/ali_train_pdf.counts")
    assert bridge(*elsewhere, "--srcdir=exp").stdout == expected
    onnx_model("plain.onnx", "(float[B,T,13] x) => (float[B,T,288] y) { y = MatMul(x, W) }", W=np.ones((13, 288), "f"))
    Path("exp/cmvn_opts").unlink()
    assert "--class-frame-counts" in refused(*elsewhere, "--model=plain.onnx")


def test_a_wer_that_leaves_utterances_out_says_so(few):
    shell("sed -i 1d data/feats.scp")
    assert "[PARTIAL]" in bridge(*DECODE, "--model=exp").stdout
    assert "1 not present" in Path("out/wer").read_text()


MEAN_OF_MASKED = """(float[B,T,4] x, int64[B] lens) => (float[B,T,4] y)
    {{ s = Shape(x)  n = Gather(s, one)  r = Range(zero, n, one)  l = Unsqueeze(lens, axis)  real = Less(r, l)
       {fault}  both = Or(real, wrong)  f = Cast<to=1>(both)  m = Unsqueeze(f, last)  v = Mul(x, m)
       total = ReduceSum(v, axis)  count = ReduceSum(m, axis)  mean = Div(total, count)  y = Sub(x, mean) }}"""
FAULTS = {
    "the mask fails beyond 256 frames": "wrong = Greater(l, limit)",
    "the mask fails beyond the 9th of a batch": "b = Gather(s, zero)  q = Range(zero, b, one)  "
    "u = Unsqueeze(q, axis)  wrong = Greater(u, eight)",
}


@pytest.mark.parametrize("fault", FAULTS)
def test_batching_is_not_trusted_beyond_what_was_checked(fault):
    constants = {"zero": np.int64(0), "one": np.int64(1), "eight": np.int64(8), "limit": np.int64(256)}
    onnx_model("m.onnx", MEAN_OF_MASKED.format(fault=FAULTS[fault]), **constants, axis=[1], last=[2])
    assert "any lengths together" in bridge("info", "m.onnx").stdout
    rng = np.random.default_rng(0)
    table = random_table([*rng.integers(95, 100, 60), *rng.integers(290, 301, 140)], 4)
    expected, feats = {key: x - x.mean(axis=0) for key, x in table.items()}, write_table("ark:feats", table)
    for options in ([], ["--batch-frames=9000"]):
        assert_same(outputs(BRIDGE, "nnet-forward", *options, "m.onnx", feats), expected)


@pytest.mark.parametrize("transposed", [False, True])
def test_the_time_axis_of_a_fixed_shape_is_found_or_asked_for(transposed):
    rng = np.random.default_rng(0)
    ending, shape = ("Transpose<perm=[0,2,1]>", "50,29") if transposed else ("Identity", "29,50")
    x = rng.standard_normal((200, 80), np.float32)
    forward = [BRIDGE, "nnet-forward", "settled.onnx", write_table("ark:feats", {"k": x})]

    def export(mixing):
        graph = (
            f"(float[1,80,200] x) => (float[1,{shape}] y) {{ c = Conv<strides=[4]>(x, K)  {mixing}  y = {ending}(d) }}"
        )
        weights = {"K": rng.standard_normal((29, 80, 4), np.float32), "M": rng.standard_normal((50, 50), np.float32)}
        y = plain_session(onnx_model("m.onnx", graph, **weights)).run(None, {"x": x.T[None]})[0][0]
        return {"k": y if transposed else y.T}

    expected = export("d = Tanh(c)")
    bridge("import", "m.onnx", "settled.onnx", "--layout=BDT")
    assert_same(outputs(*forward), expected)
    expected = export("d = MatMul(c, M)")
    assert "--output-layout" in refused("import", "m.onnx", "settled.onnx", "--layout=BDT")
    bridge("import", "m.onnx", "settled.onnx", "--layout=BDT", f"--output-layout={'BTD' if transposed else 'BDT'}")
    assert_same(outputs(*forward), expected)


@pytest.mark.parametrize(("kind", "axis"), [("per_feature", 0), ("all_features", None)])
def test_nemos_normalisation_is_applied(kind, axis):
    def export(value):
        model = onnx.load(
            onnx_model("m.onnx", "(float[B,6,T] audio_signal) => (float[B,6,T] y) { y = Neg(audio_signal) }")
        )
        onnx.helper.set_model_props(model, {"normalize_type": value})
        onnx.save(model, "m.onnx")

    table = {key: 3 * x + np.arange(6) for key, x in random_table([30, 31, 90], 6).items()}
    feats = write_table("ark:feats", table)
    export(kind)
    bridge("import", "m.onnx", "imported.onnx")
    for model in ("m.onnx", "imported.onnx"):
        ours = outputs(BRIDGE, "nnet-forward", "--batch-frames=999", model, feats)
        assert_same(ours, {key: (x.mean(axis) - x) / x.std(axis) for key, x in table.items()})
    export("")
    assert_same(outputs(BRIDGE, "nnet-forward", "m.onnx", feats), {key: -x for key, x in table.items()})
    export("fixed_mean")
    assert "normalize_type=fixed_mean" in refused("info", "m.onnx")


@pytest.mark.parametrize(
    ("tokens", "said", "words"),
    [
        ("▁ ▁HELLO ▁OK 我 们 喜 欢", "我 们 喜 欢 ▁OK", "我们 喜欢 OK"),
        ("▁HELLO ▁OK 我 们 喜 欢", "▁HELLO 我 们 喜 欢", "HELLO 我们 喜欢"),
        ("▁ ▁OK ▁我 我 们 喜 欢", "▁我 们 ▁ 喜 欢 我 们", "我们 喜欢 我们"),
        ("| O K 我 们 喜 欢", "我 们 喜 欢 O K | O K", "我们 喜欢 OK OK"),
        ("play ##ing the game ##s s |", "play ##ing the game ##s", "playing the games"),
        ("play ##ing 我 们 喜 欢", "我 们 喜 欢 play ##ing", "我们 喜欢 playing"),
        ("play play@@ ing the game game@@ s", "play@@ ing the game@@ s play", "playing the games play"),
        ("play play</w> ing</w> the</w> game s</w>", "play ing</w> the</w> game s</w>", "playing the games"),
        ("Ġplay ing Ġthe Ġgame s", "Ġplay ing Ġthe Ġgame s", "playing the games"),
    ],
)
def test_each_way_of_marking_words(tokens, said, words):
    tokens, vocabulary = ["<blk>", *tokens.split()], sorted({*words.split(), *words.replace("ing", "").split()})
    Path("tokens.txt").write_text("".join(f"{token} {column}\n" for column, token in enumerate(tokens)))
    unigrams = "".join(f"-1 {word}\n" for word in ["<s>", "</s>", *vocabulary])
    Path("lm.arpa").write_text(f"\\data\\\nngram 1={len(vocabulary) + 2}\n\n\\1-grams:\n{unigrams}\n\\end\\\n")
    frames = [column for token in said.split() for column in (tokens.index(token), 0)]
    Path("data").mkdir()
    write_table("ark,scp:data/feats.ark,data/feats.scp", {"k": 12 * np.eye(len(tokens), dtype="f")[frames]})
    onnx_model("model.onnx", f"(float[B,T,{len(tokens)}] x) => (float[B,T,{len(tokens)}] y) {{ y = LogSoftmax(x) }}")
    bridge("mkgraph", "--tokens=tokens.txt", "--lm=lm.arpa", "graph")
    bridge(*DECODE_CTC)
    assert read_map("out/text") == read_map("out/greedy.txt") == {"k": words}
    assert [line.split()[4] for line in Path("out/ctm").read_text().splitlines()] == words.split()


def test_numbered_pronunciations_are_the_same_word():
    options, _ = lay_out("phones")
    Path("lexicon.txt").write_text(Path("lexicon.txt").read_text().replace("ball B", "ball N N\nball(2) B"))
    bridge("mkgraph", *options, "graph")
    bridge(*DECODE_CTC)
    assert read_map("out/text")["one"] == "a ball"


@pytest.mark.parametrize("option", ["--looped", "--segments=segments", "--pool=max", "--precision=int8"])
def test_an_option_is_not_dropped_on_the_way_to_kaldi(option):
    nnet3("net", "input-node name=input dim=2\noutput-node name=output input=Switch(input, Offset(input, 1))\n")
    error = refused("nnet3-compute", option, "net", write_table("ark:feats", random_table([9], 2)), "ark:out")
    assert f"Kaldi's nnet3-compute has no {option.partition('=')[0]}" in error


@pytest.mark.parametrize("module", ["objects", "compressed"])
def test_a_changed_parser_converts_again(module):
    shutil.copytree(ROOT / "bridge", "copy/bridge", ignore=shutil.ignore_patterns("__pycache__"))
    dnn("net")

    def is_converted():
        return (
            "Converting"
            in bridge("info", "net", env={"PYTHONPATH": os.path.abspath("copy"), "KALDI_BRIDGE_CACHE": "cache"}).stderr
        )

    assert [is_converted(), is_converted()] == [True, False]
    with Path(f"copy/bridge/kaldi/{module}.py").open("a") as file:
        file.write("CHANGED = True\n")
    assert is_converted()
