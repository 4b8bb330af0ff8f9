"""The commands with Kaldi's names drop no option, hide no failure and do not hang."""

import os
from pathlib import Path

import pytest

from support import (
    bridge,
    dnn,
    layer,
    nnet3,
    random_table,
    refused,
    run,
    server,
    write_table,
)


@pytest.mark.parametrize("option", ["--looped", "--segments=segments", "--pool=max", "--precision=int8"])
def test_an_option_is_not_dropped_on_the_way_to_kaldi(option):
    nnet3("net", "input-node name=input dim=2\noutput-node name=output input=Switch(input, Offset(input, 1))\n")
    error = refused("nnet3-compute", option, "net", write_table("ark:feats", random_table([9], 2)), "ark:out")
    assert f"Kaldi's nnet3-compute has no {option.partition('=')[0]}" in error


@pytest.mark.parametrize("search", ["bridge", "kaldi"])
def test_a_full_disk_behind_the_stock_scripts_pipe(few, search):
    nnet3(
        "raw",
        "input-node name=input dim=13\noutput-node name=output input=a\n"
        + layer("a", "Affine", "input", "input-dim=13 output-dim=288"),
    )
    run("nnet3-am-init", "exp/final.mdl", "raw", "final.mdl")
    command = [
        "nnet3-latgen-faster",
        "--beam=2",
        "--allow-partial",
        "final.mdl",
        "graph/HCLG.fst",
        "scp:head -1 data/feats.scp |",
    ]
    output = "ark:|lattice-scale ark:- ark:- | gzip -c >/dev/full"
    assert "cannot write to |lattice-scale" in refused(*command, output, env={"KALDI_BRIDGE_SEARCH": search})


def test_sigterm_never_unwinds_through_grpc():
    """The signal is made to arrive while the main thread is in gRPC, and a `cancel` to hang as it then might."""
    Path("sitecustomize.py").write_text(
        "import os, time, grpc._channel as c\n"
        "c._MultiThreadedRendezvous.__next__ = lambda self: (os.kill(os.getpid(), 15), time.sleep(99))\n"
        "c._MultiThreadedRendezvous.cancel = lambda self: self.done() or time.sleep(99)\n"
    )
    feats = write_table("ark:feats", random_table([5], 6))
    with server(dnn("net")) as served:
        arguments = ["nnet-forward", f"--server={served.address}", "net", feats, "ark:out"]
        path = os.pathsep.join([os.getcwd(), os.environ.get("PYTHONPATH", "")])
        assert bridge(*arguments, env={"PYTHONPATH": path}, check=False, timeout=15).returncode == 143
