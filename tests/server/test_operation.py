"""Names, reloads and probes, on a real server."""

import hashlib
import os
import queue
import re
import shutil
import signal
import threading
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import numpy as np
import pytest

from bridge.api import BridgeError, Client, Utterance
from bridge.client.balancer import wait_for_status
from bridge.rpc import codec
from bridge.rpc.generated import kaldi_bridge_pb2 as pb

from speech_systems import RATE, SYSTEM, WAVS, samples
from support import BRIDGE, bridge, dnn, outputs, random_table, refused, running, server, wait_for, write_table

FEATURES = random_table([30], 6)["u000"]


def expected(path):
    return outputs("nnet-forward", path, write_table("ark:feats", {"u": FEATURES}))["u"]


def put(source, target):
    shutil.copy(source, "next")
    os.replace("next", target)


def usage(client, name):
    return client.model(name=name).info.usage


def reload(served, client, name):
    before = usage(client, name)
    served.send_signal(signal.SIGHUP)
    wait_for(lambda: (now := usage(client, name)).reloads + now.failed_reloads > before.reloads + before.failed_reloads)


def http(path):
    wait_for(lambda: "Metrics are at" in Path("log").read_text())
    address = re.search(r"(http://\S+)/metrics", Path("log").read_text())[1]
    try:
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(address + path) as response:
            return response.status, response.read().decode()
    except urllib.error.HTTPError as error:
        with error:
            return error.code, error.read().decode()


def test_models_are_chosen_by_name_with_no_file():
    for folder in ("a", "b", "models"):
        os.mkdir(folder)
    paths = [dnn(path, seed=seed) for seed, path in enumerate(["models/x", "models/y", "a/net", "b/net", "k=v"], 1)]
    with server(f"first={paths[0]}", *paths[1:]) as served, Client(served.address) as client:
        stub = client.servers[0].stub
        names = [model.name for model in stub.Status(pb.StatusRequest()).models]
        assert names == ["first", "y", "a/net", "b/net", "k=v"]
        assert np.allclose(client.model("first").compute(FEATURES), expected(paths[0]), atol=1e-5)
        request = pb.ForwardRequest(setup=pb.Setup(model_name="y"), features=codec.encode_matrix(FEATURES))
        response = stub.Forward(request)
        assert np.allclose(codec.decode_matrix(response.output), expected(paths[1]), atol=1e-5)
        assert response.model.id == hashlib.sha256(paths[1].read_bytes()).hexdigest()
        with pytest.raises(BridgeError, match=r"no model named 'z'; it holds first, y"):
            client.model("z")
    assert "x names both" in refused("serve", "x=a/net", "x=b/net")


def test_one_network_with_two_graphs_is_never_taken_for_the_other():
    for name in ("plain", "shouted"):
        shutil.copytree(SYSTEM / "exp", f"models/{name}")
        shutil.copytree(SYSTEM / "graph", f"models/{name}/graph")
    words = Path("models/shouted/graph/words.txt")
    words.write_text(re.sub(r"(?m)^(\w+)", r"\1!", words.read_text()))
    with server("models/plain", "models/shouted") as served:
        command = ["transcribe", f"--server={served.address}", WAVS[0]]
        assert "!" not in bridge(*command, "--model=plain").stdout
        assert "!" in bridge(*command, "--model=shouted").stdout
        assert "!" in bridge(*command, "--model=models/shouted").stdout
        assert "plain and shouted have the same network" in refused(*command, f"--model={SYSTEM}/exp")
    with server("models/shouted") as other:
        error = refused("transcribe", f"--server={other.address}", "--model=models/plain", WAVS[0])
        assert "with another graph, as shouted" in error
        with server("models/plain") as first, Client(f"{first.address},{other.address}", wait=0) as client:
            recognizer = client.recognizer("plain")
            assert "!" not in recognizer.transcribe(WAVS[0]).text
            first.kill()
            with pytest.raises(BridgeError, match="with another graph, as shouted"):
                recognizer.transcribe(WAVS[0])
            with server("models/plain", listen=first.address):
                wait_for_status(client.servers, 30)
                assert "!" not in recognizer.transcribe(WAVS[0]).text


def test_an_open_stream_ends_on_the_old_model_and_a_later_job_is_told():
    old, new = (expected(dnn(name, seed=seed)) for seed, name in enumerate(["old", "new"], 1))
    put("old", "net")
    with server("m=net", f"other={dnn('same', seed=9)}") as served, Client(served.address) as client:
        named, by_content, keys = client.model("m"), client.model("net"), queue.SimpleQueue()
        results = named.forward(Utterance(key, FEATURES) for key in iter(keys.get, None))
        keys.put("before")
        assert np.allclose(next(results)[1], old, atol=1e-5)
        put("new", "net")
        reload(served, client, "m")
        assert np.allclose(named.compute(FEATURES), new, atol=1e-5)
        for key in ("after", None):
            keys.put(key)
        assert [np.allclose(scores, old, atol=1e-5) for _, scores in results] == [True]
        with pytest.raises(BridgeError, match="the content of m changed"):
            by_content.compute(FEATURES)
        assert "the content of m changed" in refused(
            "nnet-forward", f"--server={served.address}", "old", "ark:feats", "ark:-"
        )
        assert usage(client, "other").reloads == 0
        wait_for(lambda: not [f for f in Path(f"/proc/{served.pid}/fd").iterdir() if "/net (" in os.path.realpath(f)])


def test_a_broken_file_leaves_the_old_model_serving():
    shutil.copytree(SYSTEM / "exp", "exp")
    shutil.copytree(SYSTEM / "graph", "exp/graph")
    with Path("log").open("w") as log, server("m=exp", "--metrics=0", stderr=log) as served:
        with Client(served.address) as client:
            recognizer = client.recognizer("m")
            words = recognizer.transcribe(WAVS[0])
            for count, part in enumerate(["exp/final.nnet", "exp/graph/HCLG.fst"], 1):
                whole = Path(part).read_bytes()
                Path(part).write_bytes(whole[: len(whole) // 2])
                reload(served, client, "m")
                assert recognizer.transcribe(WAVS[0]) == words
                assert re.search(f"ERROR .* Cannot reload m, .*{part}", Path("log").read_text())
                assert f'model_failed_reloads_total{{model="m"}} {count}' in http("/metrics")[1]
                assert 'model_reload_error{model="m"} 1' in http("/metrics")[1]
                Path(part).write_bytes(whole)
            reload(served, client, "m")
            assert list(recognizer.stream([samples(WAVS[0])], RATE))[-1].final
        assert 'model_reload_error{model="m"} 0' in http("/metrics")[1]
        assert 'model_calls_total{model="m"} 4' in http("/metrics")[1]


def test_a_hundred_reloads_under_load_lose_no_call_and_keep_nothing_open():
    versions = [expected(dnn(f"v{seed}", seed=seed + 1)) for seed in (0, 1)]
    put("v0", "net")
    is_done = threading.Event()

    def call(model):
        seen = set()
        while not is_done.is_set():
            results = dict(model.forward(Utterance(str(i), FEATURES) for i in range(4))).values()
            (version,) = {i for i, y in enumerate(versions) for x in results if np.allclose(x, y, atol=1e-5)}
            seen.add(version)
        return seen

    with server("m=net") as served, Client(served.address) as client, ThreadPoolExecutor(2) as pool:
        calls = [pool.submit(call, client.model("m")) for _ in range(2)]
        try:
            for count in range(100):
                put(f"v{1 - count % 2}", "net")
                reload(served, client, "m")
        finally:
            is_done.set()
        assert [future.result() for future in calls] == [{0, 1}] * 2
        status = client.servers[0].stub.Status(pb.StatusRequest())
        assert (status.models[0].usage.reloads, dict(status.errors)) == (100, {})
        wait_for(lambda: sum("/net" in os.path.realpath(f) for f in Path(f"/proc/{served.pid}/fd").iterdir()) == 1)


def test_probes_follow_loading_serving_and_draining():
    os.mkfifo("gate")
    command = [BRIDGE, "serve", f"m=cat gate {dnn('net')} |", "--listen=127.0.0.1:0", "--metrics=0"]
    with Path("log").open("w") as log, running(*command, stderr=log, stdout=log) as served:
        assert [http("/healthz"), http("/readyz")] == [(200, "loading\n"), (503, "loading\n")]
        served.send_signal(signal.SIGHUP)
        Path("gate").write_text("")
        wait_for(lambda: http("/readyz") == (200, "serving\n"))
        Path("gate").write_text("")  # the hangup during the start was kept, and a pipe is always read again
        wait_for(lambda: "Reloaded m" in Path("log").read_text())
        with Client(re.search(r"SERVER=(\S+)", Path("log").read_text())[1]) as client:
            requests = queue.SimpleQueue()
            call = client.servers[0].stub.ForwardStream(iter(requests.get, None))
            requests.put(pb.StreamRequest(setup=pb.Setup()))
            wait_for(lambda: "kaldi_bridge_open_streams 1" in http("/metrics")[1])
            served.terminate()
            wait_for(lambda: http("/readyz") == (503, "draining\n"))
            assert http("/healthz")[0] == 200
            requests.put(None)
            assert call.code() == grpc.StatusCode.OK
        assert served.wait(30) == 0
