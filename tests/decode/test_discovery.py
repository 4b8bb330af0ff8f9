"""What `decode` takes from folders, and what it asks for instead of guessing."""

import os
import queue
import shutil
from pathlib import Path

import numpy as np
import pytest

from bridge.api import BridgeError, Client, Options, Utterance
from bridge.kaldi.text import read_map

from support import (
    BRIDGE,
    bridge,
    layer,
    nnet3,
    onnx_model,
    outputs,
    refused,
    run,
    server,
    shell,
    write_table,
)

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


def test_a_job_keeps_its_folders_subsampling_when_it_calls_again(chain):
    Path("chain/frame_subsampling_factor").write_text("3")
    shutil.copy("chain/final.mdl", "copy.mdl")
    keys = queue.SimpleQueue()
    with server("copy.mdl") as first, Client(first.address, wait=30) as client:
        results = client.model("chain").forward(Utterance(key, np.zeros((90, 13))) for key in iter(keys.get, None))
        keys.put("before")
        assert len(next(results)[1]) == 30
        first.kill()
        first.wait()
        with server("copy.mdl", listen=first.address):
            keys.put("after")
            keys.put(None)
            assert [len(rows) for _, rows in results] == [30]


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


def test_word_boundaries_beside_the_graph(few):
    decode = ["decode", "--model=exp", "--graph=graph", "--data=data", "--lattice-beam=2"]
    bridge(*decode, "--out=usual")
    os.rename("graph/phones/word_boundary.int", "graph/word_boundary.int")
    bridge(*decode, "--out=flat")
    assert Path("flat/ctm").read_text() == Path("usual/ctm").read_text()
