"""Input that users really have, and that a strict tool would refuse."""

import json
import os
import struct
from pathlib import Path

import numpy as np
import onnx
import pytest
import soundfile

from bridge.api import BridgeError, Client, Options, Utterance

from support import (
    BRIDGE,
    ROOT,
    assert_same,
    bridge,
    layer,
    nnet3,
    onnx_model,
    outputs,
    random_table,
    refused,
    run,
    server,
    write_table,
)
from test_ctc import KINDS, lay_out

W = np.arange(30, dtype=np.float32).reshape(6, 5)


@pytest.mark.parametrize("stacked", [2, 3, 8])
def test_an_export_that_runs_at_some_lengths_only(stacked):
    graph = f"(float[B,T,6] x) => (float[B,U,{6 * stacked}] y) {{ y = Reshape(x, shape) }}"
    forward = ["nnet-forward", onnx_model("m.onnx", graph, shape=[0, -1, 6 * stacked])]
    table = random_table([24, 48, 48, 72], 6)
    ours = outputs(BRIDGE, *forward, write_table("ark:feats", table))
    assert_same(ours, {key: x.reshape(-1, 6 * stacked) for key, x in table.items()})
    assert "utterance u001: with 25 frames" in refused(
        *forward, write_table("ark:odd", random_table([24, 25], 6)), "ark:o"
    )


def test_a_model_in_hugging_faces_cache():
    model = onnx.load(onnx_model("m.onnx", "(float[T,6] x) => (float[T,5] y) { y = MatMul(x, W) }", W=W))
    onnx.save(model, "m.onnx", save_as_external_data=True, location="model.onnx_data", size_threshold=0)
    snapshot, table = Path("hub/snapshots/main"), random_table([4], 6)
    snapshot.mkdir(parents=True)
    Path("hub/blobs").mkdir()
    for source, blob, name in (("m.onnx", "1a", "model.onnx"), ("model.onnx_data", "2b", "model.onnx_data")):
        Path(source).rename(f"hub/blobs/{blob}")
        (snapshot / name).symlink_to(f"../../blobs/{blob}")
    forward = ["nnet-forward", snapshot / "model.onnx", write_table("ark:feats", table)]
    assert_same(outputs(BRIDGE, *forward), {key: x @ W for key, x in table.items()})
    Path("hub/blobs/2b").rename("secret")
    Path("hub/blobs/2b").symlink_to("../../secret")
    assert "expected a file inside the model's folder" in refused(*forward, "ark:out")


@pytest.mark.parametrize(("riff_size", "data_size"), [(0, 0), (36, 0), (0, 640), (2**32 - 1, 2**32 - 1)])
def test_a_piped_wav_that_does_not_know_its_size(riff_size, data_size):
    graph = "(float[B,T] input_values) => (float[B,T,1] logits) { logits = Unsqueeze(input_values, axis) }"
    onnx_model("m.onnx", graph, axis=[2])
    soundfile.write("whole.wav", np.random.default_rng(0).integers(-999, 999, 800, np.int16), 16000)
    content = Path("whole.wav").read_bytes()
    sizes = struct.pack("<I", riff_size), struct.pack("<I", data_size)
    Path("piped.wav").write_bytes(content[:4] + sizes[0] + content[8:40] + sizes[1] + content[44:])
    Path("wav.scp").write_text("piped cat piped.wav |\nwhole whole.wav\n")
    table = outputs(BRIDGE, "nnet-forward", "m.onnx", "scp:wav.scp")
    assert table["piped"].shape == (800, 1)
    assert np.array_equal(table["piped"], table["whole"])


def test_tokens_as_vocab_json_or_one_a_line():
    options, _ = lay_out("characters")
    bridge("mkgraph", *options, "graph")
    tokens = KINDS["characters"][0]
    Path("vocab.json").write_text(json.dumps({token: tokens.index(token) for token in sorted(tokens)}), "utf-8-sig")
    Path("plain.txt").write_text("\r\n".join(tokens) + "\r\n\r\n")
    Path("space.txt").write_text("\n".join(tokens).replace("|", " "))
    for name in ("vocab.json", "plain.txt", "space.txt"):
        bridge("mkgraph", f"--tokens={name}", "--lm=lm.arpa", "other")
        assert Path("other/HCLG.fst").read_bytes() == Path("graph/HCLG.fst").read_bytes()
    Path("vocab.json").write_text('{"eng": {"a": 0}}')
    assert "vocab.json: expected one object" in refused("mkgraph", "--tokens=vocab.json", "--lm=lm.arpa", "other")


def test_a_language_model_without_an_end_of_sentence():
    options, _ = lay_out("characters")
    Path("lm.arpa").write_text(Path("lm.arpa").read_text().replace("</s>", "other"))
    assert "lm.arpa: expected a unigram for </s>" in refused("mkgraph", *options, "graph")


@pytest.mark.parametrize(
    "typed",
    ["/home/me/my  kaldi  ", "~/my  kaldi # mine", '"/home/me/my  kaldi"', "'~/my  kaldi' ", "$(HOME)/my  kaldi"],
)
def test_kaldi_path_as_people_type_it(typed):
    settings = (ROOT / "kaldi_recipes/kaldi_vars.mk").read_text()
    Path("kaldi_vars.mk").write_text(settings.replace("KALDI_PATH ?=", f"KALDI_PATH ?= {typed}"))
    Path("find_kaldi.sh").symlink_to(ROOT / "kaldi_recipes/find_kaldi.sh")
    show = ["make", "-s", "-f", "kaldi_vars.mk", "--eval", 'show: ; @echo "$$KALDI_PATH"']
    assert run("env", "-u", "KALDI_PATH", *show, env={"HOME": "/home/me"}).stdout == "/home/me/my  kaldi\n"


def test_word_boundaries_beside_the_graph(few):
    decode = ["decode", "--model=exp", "--graph=graph", "--data=data", "--lattice-beam=2"]
    bridge(*decode, "--out=usual")
    os.rename("graph/phones/word_boundary.int", "graph/word_boundary.int")
    bridge(*decode, "--out=flat")
    assert Path("flat/ctm").read_text() == Path("usual/ctm").read_text()


def test_the_api_takes_plain_python_values():
    config = "input-node name=input dim=2\ninput-node name=ivector dim=3\noutput-node name=output input=a\n"
    nnet3(
        "net", config + layer("a", "Affine", "Append(input, ReplaceIndex(ivector, t, 0))", "input-dim=5 output-dim=2")
    )
    x, ivector = np.ones((4, 2), np.float32), np.arange(3, dtype=np.float32)
    with server("net") as served:
        with Client(served.address) as client:
            model = client.model()
            expected = model.compute(x, ivectors=ivector)
            ((_, ours),) = model.forward([Utterance("k", x.tolist(), ivector)], Options(log_priors=[1, 2]))
            assert np.allclose(ours, expected - [1, 2])
            for bad, message in (
                (lambda: Options(log_priors=["a"]), "log_priors are not"),
                (lambda: Options(log_priors=[[1, 2]]), "log_priors"),
                (lambda: model.compute([[1, 2], [3]]), "features are not"),
                (lambda: model.compute(x, ivectors=np.ones((1, 1, 3))), "i-vectors, got shape"),
            ):
                with pytest.raises(BridgeError, match=message):
                    bad()
        for call in (client.model, lambda: model.compute(x, ivectors=ivector)):
            with pytest.raises(BridgeError, match="the Client is closed"):
                call()
