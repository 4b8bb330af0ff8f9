"""The fast paths give the same results as the plain ones. Their speed is the benchmark's business."""

import ctypes
import gc
import os
import re
import time
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from bridge.api import Client, Options, Utterance
from bridge.engine.buffers import BufferPool
from bridge.engine.engine import Engine, EngineResources
from bridge.engine.local_model import LocalModel
from bridge.engine.runner import Runner
from bridge.model.device import CPU
from bridge.model.source import open_source
from bridge.rpc.generated import kaldi_bridge_pb2 as pb
from bridge.rpc.shared_memory import Receiver

from support import (
    BRIDGE,
    assert_same,
    bridge,
    dnn,
    layer,
    nnet1,
    nnet3,
    outputs,
    random_table,
    read_table,
    refused,
    running,
    server,
    shared_memory_of,
    wait_for,
    write_table,
)

FEATS = "ark:feats.ark"


def wide_network():
    return nnet1(
        "net",
        ("AffineTransform", 6, 128, "<ParamStddev> 0.5 <BiasMean> 0"),
        ("ParametricRelu", 128, 128),
        ("AffineTransform", 128, 128, "<ParamStddev> 0.1"),
    )


@pytest.mark.parametrize(("precision", "tolerance"), [("int8", 0.3), ("fp16", 0.02)])
def test_lower_precision_is_close_and_ignores_neighbours(precision, tolerance):
    quiet = random_table([20] * 3, 6)
    exact = outputs("nnet-forward", wide_network(), write_table(FEATS, quiet))
    command = [BRIDGE, "nnet-forward", f"--precision={precision}", "--batch-frames=999", "net", FEATS]
    alone = outputs(*command)
    assert_same(alone, exact, tolerance)
    assert np.abs(alone["u000"] - exact["u000"]).max() > 1e-5
    write_table(FEATS, {"loud": 100 * np.ones((20, 6), np.float32)} | quiet)
    assert_same({key: y for key, y in outputs(*command).items() if key != "loud"}, alone, 1e-6)


def test_int8_reaches_into_a_recurrence():
    config = "input-node name=input dim=6\noutput-node name=output input=t\n" + layer("t", "Tanh", "a", "dim=64")
    config += layer("a", "Affine", "Append(input, IfDefined(Offset(t, -1)))", "input-dim=70 output-dim=64")
    exact = outputs("nnet3-compute", nnet3("net", config), write_table(FEATS, random_table([70, 9], 6)))
    assert_same(outputs(BRIDGE, "nnet3-compute", "--precision=int8", "net", FEATS), exact, 0.1)


def test_the_environment_gives_the_precision_that_no_option_does():
    write_table(FEATS, random_table([20], 6))
    env, command = {"KALDI_BRIDGE_PRECISION": "int8"}, [BRIDGE, "nnet-forward", wide_network(), FEATS]
    lowered, exact = (
        outputs(*command[:2], f"--precision={name}", *command[2:], env=env) for name in ("int8", "float32")
    )
    assert not np.array_equal(lowered["u000"], exact["u000"])
    assert_same(outputs(*command, env=env), lowered, 0)
    assert_same(exact, outputs(*command[1:]))
    with server("net", env=os.environ | env) as served:
        assert "int8" in bridge("status", f"--server={served.address}").stdout
    command[2] = nnet1("none", ("Tanh", 6, 6))
    assert_same(outputs(*command, env=env), outputs(*command[1:]))
    assert "KALDI_BRIDGE_PRECISION=int4" in refused(*command[1:], "ark:-", env={"KALDI_BRIDGE_PRECISION": "int4"})


def test_the_precision_that_is_asked_for_is_the_one_that_runs():
    write_table(FEATS, random_table([20], 6))
    assert "tf32 is for a GPU" in refused("nnet-forward", "--precision=tf32", wide_network(), FEATS, "ark:-")
    assert "nothing to act on" in refused(
        "nnet-forward", "--precision=int8", nnet1("none", ("Tanh", 6, 6)), FEATS, "ark:-"
    )
    with server("net", "--precision=int8") as served:
        client = ["nnet-forward", f"--server={served.address}"]
        assert ", in int8" in bridge(*client, "net", FEATS, "ark:out").stderr
        assert "at int8, not float32" in refused(*client, "--precision=float32", "net", FEATS, "ark:-")


def test_shared_memory_and_grpc_give_the_same_bytes_and_a_profile():
    write_table(FEATS, random_table([1, 900, 3, 2500], 6))
    with Path("log").open("w") as log, server(dnn("net", pdfs=3000), stderr=log) as served:
        for name, is_shared in (("shared", True), ("plain", False)):
            options = [f"--server={served.address}", f"--shared-memory={is_shared}", "--profile"]
            done = bridge("nnet-forward", *options, "net", FEATS, f"ark:{name}")
            stages = r"reading \S+ s, queued \S+ s a piece, inference (\S+) s, transfer .*, writing .*fill.*padding"
            assert float(re.search(stages, done.stderr)[1]) > 0
    assert re.findall("over (shared memory|gRPC)", Path("log").read_text()) == ["shared memory", "gRPC"]
    assert_same(read_table("ark:shared"), outputs("nnet-forward", "net", FEATS))
    assert Path("shared").read_bytes() == Path("plain").read_bytes()


def test_shared_memory_is_private_and_goes_with_a_killed_client():
    write_table(FEATS, random_table([2000] * 9, 6))
    os.mkfifo("stalled")
    keep_open = os.open("stalled", os.O_RDWR)
    with server(dnn("net", pdfs=3000)) as served:
        with running(BRIDGE, "nnet-forward", f"--server={served.address}", "net", FEATS, "ark:stalled"):
            wait_for(lambda: shared_memory_of(served.pid))
            (ring, *_) = shared_memory_of(served.pid)
            assert ring.stat().st_mode & 0o077 == 0
            with pytest.raises(PermissionError):
                os.truncate(ring, 0)
        wait_for(lambda: not shared_memory_of(served.pid))
    os.close(keep_open)


def test_a_client_opens_only_the_ring_that_was_offered():
    with Path("mine").open("wb") as file, pytest.raises(FileNotFoundError):
        Receiver(
            pb.SharedMemory(pid=os.getpid(), memory_fd=file.fileno(), pipe_fd=file.fileno(), name="kaldi-bridge-0")
        )


def test_a_remembered_digest_follows_the_content():
    nnet1("net", ("AffineTransform", 1100, 1000))
    time.sleep(2.1)  # a newer file's digest is not remembered
    with open_source("net") as first, open_source("net") as second:
        assert first.model_id == second.model_id
    assert list(Path(os.environ["KALDI_BRIDGE_CACHE"]).glob("digests/*"))
    times = os.stat("net")
    with Path("net").open("r+b") as file:
        file.seek(9999)
        file.write(b"\1\2")
    os.utime("net", ns=(times.st_atime_ns, times.st_mtime_ns))
    time.sleep(2.1)
    with open_source("net") as changed:
        assert changed.model_id != first.model_id


def pool_of(size):
    return BufferPool(lambda size: (ctypes.c_char * size)(), size)


@pytest.mark.parametrize("pool_bytes", [0, 1 << 30])
@pytest.mark.parametrize("kind", ["nnet1", "nnet3"])
def test_the_gpus_path_on_the_cpu(pool_bytes, kind):
    """Packed and bound inputs, pooled buffers, and the log and priors as a graph. The mock GPU gives no numbers."""
    config = "input-node name=input dim=6\ninput-node name=ivector dim=3\noutput-node name=output input=s\n"
    config += layer("a", "Affine", "Append(Offset(input, -2), ReplaceIndex(ivector, t, 0))", "input-dim=9 output-dim=5")
    path = dnn("net") if kind == "nnet1" else nnet3("net", config + layer("s", "Softmax", "a", "dim=5"))
    table = random_table([1, 30, 31, 5000, 29], 6)
    utterances = [Utterance(key, x, x[0, :3] if kind == "nnet3" else None) for key, x in table.items()]
    priors = np.log(np.arange(1, 6, dtype=np.float32))
    with open_source(path) as source, Engine(EngineResources(batch_frames=9999)) as engine:
        bound, _ = models = [LocalModel(engine, source) for _ in range(2)]
        runners = bound.network._runners
        runners[CPU] = Runner(runners[CPU].session, SimpleNamespace(buffers=pool_of(pool_bytes), watching=nullcontext))
        assert [model.network.is_bound for model in models] == [True, False]
        for options in (
            Options(),
            Options(apply_log=True, log_priors=priors, acoustic_scale=0.5),
            Options(no_softmax=True, log_priors=priors, apply_exp=True),
            Options(apply_log=True, pool="max", pool_stride=7),
        ):
            assert_same(*(dict(model.forward(utterances, options)) for model in models), 1e-5)


def test_a_buffer_returns_with_its_last_view():
    pool = pool_of(1 << 20)
    view = pool.take((4, 5), np.float32)[1:].T
    assert pool.take((1,), np.float32) is None
    address = view.base.ctypes.data
    del view
    gc.collect()
    assert pool.take((9,), np.int64).ctypes.data == address


def test_an_hour_passes_through_a_server():
    features = np.tile(random_table([1000], 6)["u000"], (360, 1))
    with server(dnn("net")) as served, Client(served.address) as client:
        result = client.model().compute(features)
    assert_same({"u": result}, outputs("nnet-forward", "net", write_table(FEATS, {"u": features})))
