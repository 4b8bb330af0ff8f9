"""No output replaces an input, or an old result before it is whole."""

import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest

from ctc_systems import lay_out
from support import (
    BRIDGE,
    assert_same,
    bridge,
    dnn,
    onnx_model,
    random_table,
    read_table,
    refused,
    run,
    running,
    shell,
    snapshot,
    wait_for,
    write_table,
)

LATGEN = [
    *("nnet3-latgen-faster", "--beam=5", "--lattice-beam=1", "--allow-partial", "--transition-model=exp/final.mdl"),
    *("--feature-transform=exp/final.feature_transform", "--word-symbol-table=graph/words.txt"),
]


def test_no_output_replaces_an_input(few):
    shell(
        "copy-feats scp:data/feats.scp ark,scp:f.ark,f.scp; gzip -k f.ark; cp f.ark iv\n"
        "ln -s f.ark link; ln f.ark hard\n"
        "echo --beam=5 > conf; compute-cmvn-stats ark:f.ark stats; echo cat f.ark > make.sh; echo a 0 > tokens"
    )
    forward = ["nnet-forward", "--feature-transform=exp/final.feature_transform", "exp/final.nnet"]
    latgen = [*LATGEN, "--config=conf", "exp/final.nnet", "graph/HCLG.fst", "scp:f.scp"]
    before = snapshot(".")
    for command in (
        [*forward, "ark:cat f.ark |", "ark:f.ark"],
        [*forward, "ark:cat f.a?k|", "ark:link"],
        [*forward, "ark,s,cs:copy-feats scp:f.scp ark:- | add-deltas --delta-order=0 ark:- ark:- |", "ark:hard"],
        [*forward, "scp:head -2 f.scp |", "ark,scp:new,f.ark"],
        [*forward, "ark:gunzip -c <f.ark.gz |", "ark:| gzip -c >f.ark.gz"],
        [*forward, "ark:f.ark", "ark:| copy-feats ark:- ark,t:f.ark"],
        [*forward, "ark:sh make.sh |", "ark:f.ark"],
        [*forward, "ark:f.ark", "ark:exp/final.feature_transform"],
        [*forward, "ark:f.ark", "ark:exp/final.mdl"],
        [*forward[:2], "--greedy-path=f.scp", forward[2], "scp:f.scp", "ark:new"],
        [*forward[:2], "nnet-copy exp/final.nnet - |", "ark:f.ark", "ark:exp/final.nnet"],
        ["nnet3-compute", "--ivectors=ark:iv", "exp/final.nnet", "ark:f.ark", "ark:iv"],
        [*latgen, "ark:graph/HCLG.fst"],
        [*latgen, "ark:new", "ark,t:graph/words.txt"],
        [*latgen, "ark:new", "", "ark:f.ark"],
        [*latgen, "ark:conf"],
        ["latgen-faster-mapped", "exp/final.mdl", "cat graph/HCLG.fst |", "ark:f.ark", "ark:graph/HCLG.fst"],
        ["import", "exp", "exp/final.mdl"],
        ["import", "exp", "exp/cmvn_opts"],
        ["import", "exp/final.nnet", "stats", "--global-cmvn=stats"],
        ["import", "exp/final.nnet", "tokens", "--tokens=tokens"],
    ):
        assert "is both the input and the output" in refused(*command), command
        Path("new").unlink(missing_ok=True)
        assert snapshot(".") == before, command
    for pipeline in ("{} < f.ark", "cat f.ark | {}"):
        assert shell(pipeline.format(" ".join([BRIDGE, *forward, "ark:- ark:f.ark"])), check=False).returncode
    assert "named for two outputs" in refused(*latgen, "ark:new", "ark:./new")
    assert snapshot(".") == before


def test_mkgraph_and_import_keep_their_inputs():
    options, _ = lay_out("characters")
    bridge("mkgraph", *options, "graph")
    Path("tokens.txt").replace("graph/phones.txt")
    before = snapshot(".")
    assert "both the input" in refused("mkgraph", "--tokens=graph/phones.txt", "--lm=lm.arpa", "graph")
    assert "both the input" in refused("import", "model.onnx", "model.onnx", "--frame-shift=0.02")
    assert snapshot(".") == before


@pytest.mark.parametrize("wspecifier", ["ark:old", "ark,scp:old,old.scp", "ark,scp:old,new.scp"])
def test_a_table_is_replaced_only_by_a_whole_one(wspecifier):
    write_table("ark,scp:old,old.scp", random_table([3], 2))
    Path("old").chmod(0o600)
    forward, feats = ["nnet-forward", dnn("net")], write_table("ark:feats", random_table([4, 5], 6))
    before = snapshot(".")
    refused(*forward, "ark:cat feats; false |", wspecifier)
    assert snapshot(".") == before
    with running(BRIDGE, *forward, "ark:-", wspecifier, stdin=subprocess.PIPE) as job:
        wait_for(lambda: list(Path().glob(".old.*")))
        job.terminate()
        assert job.wait() == 128 + signal.SIGTERM
    assert snapshot(".") == before
    bridge(*forward, feats, wspecifier)
    assert len(read_table(f"scp:{wspecifier.split(',')[2]}" if "scp" in wspecifier else wspecifier)) == 2
    assert Path("old").stat().st_mode & 0o777 == 0o600


def test_a_table_in_a_folder_that_takes_no_new_file_is_kept_until_the_new_one_is_whole():
    code = """import os, sys, numpy; from bridge.api import open_writer
if not os.getuid(): os.setuid(65534)  # root may write in any folder
with open_writer("ark:" + sys.argv[1]) as write:
    write("new", numpy.ones((9000, 9), "f"))
    if sys.argv[2:]: sys.exit(1)"""
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        table = write_table(f"ark:{(path := Path(folder, 'table'))}", random_table([3], 2))
        path.chmod(0o666)
        Path(folder).chmod(0o555)
        assert run(sys.executable, "-c", code, path, "fail", check=False).returncode
        assert list(read_table(table)) == ["u000"]
        run(sys.executable, "-c", code, path)
        assert read_table(table)["new"].shape == (9000, 9)


def test_a_model_that_changes_nothing_may_run_twice():
    onnx_model("same.onnx", "(float[B,T,2] x) => (float[B,T,2] y) { y = Identity(x) }")
    onnx_model("relu.onnx", "(float[B,T,2] x) => (float[B,T,2] y) { y = Relu(x) }")
    write_table("ark:in.ark", table := {"a": np.ones((3, 2), "f"), "b": -np.ones((4, 2), "f")})
    for rspecifier in ("ark:in.ark", "ark:in.ark", "ark:cat in.ark |"):
        bridge("nnet-forward", "same.onnx", rspecifier, "ark:out.ark")
        assert_same(read_table("ark:out.ark"), table)
    assert shell(f"cat out.ark | {BRIDGE} nnet-forward relu.onnx ark:- ark:out.ark", check=False).returncode
    assert_same(read_table("ark:out.ark"), table)
    bridge("nnet-forward", "relu.onnx", "ark:in.ark", "ark:out.ark")
    assert not read_table("ark:out.ark")["b"].any()
