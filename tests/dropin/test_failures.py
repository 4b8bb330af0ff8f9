"""A forward pass that fails must make the decoder fail, in a pipeline without pipefail."""

import subprocess
from pathlib import Path

import numpy as np
import pytest

from support import BRIDGE, dnn, random_table, read_table, run, running, server, shell, wait_for, write_table

MODEL = ["--no-softmax=true", "--feature-transform=exp/final.feature_transform", "exp/final.nnet"]
DECODER = ["latgen-faster-mapped", "--beam=4", "--allow-partial", "exp/final.mdl", "graph/HCLG.fst"]
DECODER += ["ark:-", "ark:/dev/null", "ark,t,f:words"]


@pytest.fixture
def table(demo):
    table = dict(list(read_table("scp:data/feats.scp").items())[:4])
    write_table("ark:good.ark", table)
    write_table("ark:nan.ark", table | {"last": np.full((5, 13), np.nan, np.float32)})
    Path("cut.ark").write_bytes(Path("good.ark").read_bytes() + b"cut-in-the-k")
    return table


@pytest.mark.parametrize("served", [False, True])
def test_the_decoder_fails_with_us(table, served):
    with server("exp") as process:
        forward = f"{BRIDGE} nnet-forward --server={process.address if served else ''} {' '.join(MODEL)}"

        def status(rspecifier, wspecifier="ark:-"):
            return shell(f"{forward} '{rspecifier}' {wspecifier} | {' '.join(DECODER)}", check=False).returncode

        assert status("ark:good.ark") == 0
        for rspecifier in ("ark:nan.ark", "ark:cat good.ark; exit 3 |", "ark:cut.ark"):
            assert status(rspecifier) != 0
            assert len(Path("words").read_text().splitlines()) == len(table) - 1
        assert status("ark:nan.ark", "ark,t:-") != 0


def test_kaldis_own_program_lets_such_a_failure_pass(table):
    script = f"nnet-forward {' '.join(MODEL)} ark:nan.ark ark,f:- | {' '.join(DECODER)}"
    assert shell(script, check=False).returncode == 0


def test_the_decoder_fails_when_we_are_killed_between_utterances(table):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with (
        running(BRIDGE, "nnet-forward", *MODEL, "ark:-", "ark:-", **pipes) as forward,
        running(*DECODER, stdin=forward.stdout) as decoder,
    ):
        forward.stdin.write(Path("good.ark").read_bytes())
        forward.stdin.flush()
        wait_for(lambda: Path("words").exists() and Path("words").read_text().count("\n") == len(table) - 1)
        forward.kill()
        assert decoder.wait() != 0


def test_a_reader_that_has_read_enough_leaves_no_error_in_the_log():
    feats = write_table("ark:feats", random_table([5000] * 20, 6))
    done = run("feat-to-dim", f"ark:{BRIDGE} nnet-forward {dnn('net')} {feats} ark:- |", "-")
    assert (done.stdout, "ERROR" in done.stderr) == ("5\n", False)
