"""onnxruntime's real CUDA provider on a mock driver, which shows placement, copies and failures, but no numbers."""

import os
import re
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from bridge.api import Client
from bridge.rpc.generated import kaldi_bridge_pb2 as pb

from speech_systems import RATE, WAVS, flat_layout, samples
from support import (
    SHARED,
    bridge,
    dnn,
    nnet1,
    onnx_model,
    random_table,
    read_table,
    refused,
    run,
    server,
    wait_for,
    write_table,
)

FEATS = "ark:feats.ark"
# A copy of the mock learns to tell its GPUs apart. $MOCK_STICKY.N kills GPU N, $MOCK_ROOMY has the most free memory,
# and a context is refused while the file $MOCK_BUSY exists.
EXTENSIONS = {
    "runtime.cc": {
        "static bool sticky(){": 'static thread_local int gpu; static bool sticky(){if(auto f=getenv("MOCK_STICKY"))'
        'if(!access((f+("."+std::to_string(gpu))).c_str(),F_OK))return true;',
        "int cudaGetDevice(int*d){*d=0;": "int cudaSetDevice(int d){gpu=d;return 0;} int cudaGetDevice(int*d){*d=gpu;",
    },
    "build": {
        "#include <sys/mman.h>": "#include <sys/mman.h>\n#include <stdio.h>\n#include <unistd.h>\n"
        "static long gpu; int cuCtxPushCurrent_v2(long context) { gpu = context - 8; return 0; }\n"
        'int cuDevicePrimaryCtxRelease_v2(int d) { fprintf(stderr, "MOCK release %d\\n", d); return 0; }\n'
        'int cuDevicePrimaryCtxReset_v2(int d) { fprintf(stderr, "MOCK reset %d\\n", d); return 0; }',
        "*context = (void *)8;": 'if (getenv("MOCK_BUSY") && !access(getenv("MOCK_BUSY"), F_OK)) return 46;'
        'fprintf(stderr, "MOCK retain %d\\n", device); *context = (void *)(8L + device);',
        "16000) << 20;": '16000) << 20; if (gpu != env("MOCK_ROOMY", 0)) *free /= 2;',
    },
}


@pytest.fixture(scope="module")
def mock_folder(tmp_path_factory):
    if not (original := SHARED / "tools/mock-cuda").exists():
        pytest.skip("../shared/tools/mock-cuda is not there")
    folder = tmp_path_factory.mktemp("mock")
    for name, changes in EXTENSIONS.items():
        text = (original / name).read_text()
        for old, new in changes.items():
            assert old in text
            text = text.replace(old, new)
        (folder / name).write_text(text)
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    run(sys.executable, folder / "build", folder / "lib", env={"PATH": path})
    return folder / "lib"


@pytest.fixture(autouse=True)
def mock(mock_folder, monkeypatch):
    monkeypatch.setenv("LD_LIBRARY_PATH", str(mock_folder))
    monkeypatch.setenv("MOCK_STICKY", os.path.abspath("dead"))
    write_table(FEATS, random_table([20, 31], 6))


def weights(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def convolution():
    return onnx_model("conv.onnx", "(float[B,6,T] x) => (float[B,5,U] y) { y = Conv(x, w) }", w=weights(5, 6, 3))


def forward(model, use_gpu="optional", **env):
    return bridge("nnet-forward", f"--use-gpu={use_gpu}", model, FEATS, "ark:out", env=env).stderr


def status(served):
    with Client(served.address) as client:
        return client.servers[0].stub.Status(pb.StatusRequest())


def model_of(kind):
    if kind == "exported":
        graph = "(float[B,T,6] x) => (float[B,T,5] y) { z = MatMul(x, w)  y = LogSoftmax(z) }"
        return onnx_model("net.onnx", graph, w=weights(6, 5))
    if kind == "imported":
        bridge("import", SHARED / "nnet3-zoo/tdnn-lstm.raw", "net.onnx", "--frame-subsampling-factor=3")
        return "net.onnx"
    return SHARED / {"nnet1": "digits/exp/dnn/final.nnet", "chain": "digits/exp/chain/final.mdl"}.get(
        kind, f"nnet3-zoo/{kind}.raw"
    )


STREAMING = ["nnet1", "chain", "exported", "tdnn", "cnn-tdnnf", "tdnn-attention", "tdnn-lstm", "tdnn-opgru"]


@pytest.mark.parametrize(
    ("kind", "way"),
    [*((kind, way) for kind in STREAMING for way in ("whole", "live")), ("blstm", "whole"), ("imported", "whole")],
)
def test_a_batch_is_bound_and_makes_one_copy_each_way(kind, way):
    done = run(sys.executable, Path(__file__).with_name("count_copies.py"), model_of(kind), 3, way)
    assert done.stdout.split() == ["True", "cuda:0"]
    counts = re.findall(r"(\S+)=(\d+)", re.search("MOCK counted.*", done.stderr)[0])

    def each_batch(pattern):
        return sum(int(count) for name, count in counts if re.search(pattern, name)) / 10

    assert (each_batch("H2D"), each_batch("D2H"), each_batch("cudaMalloc")) == (1, 1, 0)
    assert each_batch("Synchronize") <= 5


@pytest.mark.parametrize("megabytes", [150, 300, 600])
def test_a_job_finishes_in_little_memory(megabytes):
    hidden = [("AffineTransform", 1024, 1024), ("Sigmoid", 1024, 1024)] * 2
    nnet1("net", ("AffineTransform", 6, 1024), *hidden, ("AffineTransform", 1024, 3400), ("Softmax", 3400, 3400))
    write_table(FEATS, random_table(np.random.default_rng(0).integers(200, 900, 250), 6))
    command = ["nnet-forward", "--use-gpu=yes", "--apply-log", "net", FEATS, "ark:/dev/null"]
    log = bridge(*command, env={"MOCK_MB": megabytes}).stderr
    assert "Done 250 files" in log
    assert "Memory ran out on cuda:0" in log
    assert megabytes > 150 or "frames again" in log


@pytest.mark.parametrize(
    ("make", "env", "cause"),
    [
        (lambda: dnn("net"), {"MOCK_NOIMAGE": 1}, "no kernel image for this GPU"),
        (convolution, {}, "cuDNN, which convolutions and recurrent layers need, is missing"),
        (lambda: dnn("net"), {"MOCK_DRIVER": 12040}, r"driver for CUDA 13 .* this one is for 12\.4"),
    ],
)
def test_an_unusable_gpu_is_found_before_the_work_and_given_up(make, env, cause):
    log = forward(model := make(), **env)
    assert re.search(f"Using the CPU, because .*{cause}", log)
    assert "in this process, on cpu" in log
    assert np.abs(read_table("ark:out")["u000"]).min() > 0
    assert log.count("MOCK retain") == log.count("MOCK release") == log.count("MOCK reset")
    for said in (
        refused("nnet-forward", "--use-gpu=yes", model, FEATS, "ark:out", env=env),
        re.search("FAIL +gpu.*", bridge("doctor", check=False, env=env).stdout)[0],
    ):
        assert re.search(cause, said)
        assert "onnxruntime_src" not in said


def test_a_quantised_export_runs_where_its_products_do():
    graph = """(float[B,T,6] x) => (float[B,T,5] y) {
        q, scale, zero = DynamicQuantizeLinear(x)  p = MatMulInteger(q, w, zero)  f = Cast<to=1>(p)  y = Mul(f, scale)
    }"""
    model = onnx_model("net.onnx", graph, w=(20 * weights(6, 5)).astype(np.int8))
    assert re.search("(?s)Using the CPU, .* 1 of its 1 matrix products.* on cpu", forward(model))
    assert "runs partly on the CPU" in forward(model, "yes")


def test_a_job_takes_the_gpu_with_most_free_memory_and_holds_no_other():
    log = forward(dnn("net"), MOCK_GPUS=3, MOCK_ROOMY=2)
    assert "in this process, on cuda:2" in log
    assert [log.count(f"retain {gpu}") - log.count(f"release {gpu}") for gpu in range(3)] == [0, 0, 1]
    Path("dead.2").touch()
    assert re.search("in this process, on cuda:[01]", forward("net", MOCK_GPUS=3, MOCK_ROOMY=2))
    assert "no cuda:1 among the 1 visible" in refused("serve", "net", "--device=cuda:0,cuda:1")


def test_a_busy_gpu_is_refused_or_waited_for(monkeypatch):
    Path("busy").touch()
    monkeypatch.setenv("MOCK_BUSY", "busy")
    assert "cuda:0 is busy" in refused("nnet-forward", "--use-gpu=yes", dnn("net"), FEATS, "ark:out")
    command = [sys.executable, "-m", "bridge", "nnet-forward", "--use-gpu=wait", "net", FEATS, "ark:out"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as job:
        assert any("Trying again" in line for line in job.stderr)
        Path("busy").unlink()
        assert "in this process, on cuda:0" in job.stderr.read()


def test_each_model_has_its_own_device():
    with server(dnn("net"), convolution(), shutil.copy("net", "last")) as served, Client(served.address) as client:
        assert [model.device for model in status(served).models] == ["cuda:0", "cpu", "cuda:0"]
        assert client.model("conv.onnx").compute(weights(9, 6)).any()
        assert client.model("last").compute(weights(9, 6)).shape == (9, 5)
        assert {device.name: device.batches for device in status(served).devices} == {"cuda:0": 1, "cpu": 1}


def test_a_server_whose_gpu_dies_stops_and_its_jobs_go_to_another():
    features = weights(50, 6)
    with server(dnn("net")) as dying, server("net", "--device=cpu") as other, ThreadPoolExecutor(6) as pool:
        with Client(f"{dying.address},{other.address}") as client:
            models = [client.model() for _ in range(30)]
            jobs = [model for model in models if str(model.server.address) == dying.address]
            Path("dead").touch()
            results = list(pool.map(lambda model: model.compute(features), jobs))
        assert results
        assert all(np.allclose(result.sum(axis=1), 1) for result in results)
        assert dying.wait(30) == 1


def test_a_server_on_two_gpus_uses_both_and_outlives_one(monkeypatch):
    monkeypatch.setenv("MOCK_GPUS", "2")
    speech, features = samples(WAVS[0]), weights(50, 6)

    def packets():
        yield speech
        yield np.tile(speech, 3)
        wait_for(Path("dead.0").exists)
        yield speech

    with (
        server(dnn("net"), flat_layout("words"), "--device=cuda:all") as served,
        Client(served.address) as client,
        ThreadPoolExecutor(2) as pool,
    ):
        model = client.model(name="net")
        assert model.info.device == "cuda:0,cuda:1"
        for _ in range(10):
            model.compute(features)
        assert min(device.batches for device in status(served).devices) >= 3
        streams = [pool.submit(list, client.recognizer(name="words").stream(packets(), RATE)) for _ in range(2)]
        wait_for(lambda: status(served).live_streams == 2 and status(served).audio_seconds > 2)
        Path("dead.0").touch()
        assert all(model.compute(features).shape == (50, 5) for _ in range(10))
        assert [stream.exception() for stream in streams] == [None, None]
        assert status(served).device == "cuda:1"
        assert "illegal memory access" in status(served).devices[0].failure
        Path("dead.1").touch()
        assert served.wait(60) == 1
