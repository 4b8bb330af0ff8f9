import os
import stat
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import numpy as np
import onnx
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase

from bridge.api import BridgeError, Client, Options, Utterance
from bridge.client.balancer import query_status
from bridge.rpc import codec
from bridge.rpc.generated import kaldi_bridge_pb2 as pb
from bridge.rpc.generated.kaldi_bridge_pb2_grpc import BridgeStub

from support import (
    BRIDGE,
    assert_same,
    bridge,
    dnn,
    nnet1,
    outputs,
    random_table,
    read_table,
    refused,
    run,
    running,
    server,
    splice,
    write_table,
)

FEATS = "ark:feats.ark"
TABLE = random_table([3, 40, 1, 700], 6)


@pytest.fixture
def expected():
    return outputs("nnet-forward", dnn("net"), write_table(FEATS, TABLE))


def utterances(table):
    return [Utterance(key, features) for key, features in table.items()]


def test_three_lines_and_results_beyond_grpcs_message_limit():
    expected = outputs("nnet-forward", dnn("net", pdfs=6000), write_table(FEATS, TABLE))
    with server("net") as served, Client(served.address) as client:
        assert_same({key: client.model().compute(x) for key, x in TABLE.items()}, expected)


def test_clients_share_batches_and_not_results():
    nnet1("front", splice(6, [-2, 0, 3]))
    nnet1(
        "wide", ("AffineTransform", 18, 900), ("Tanh", 900, 900), ("AffineTransform", 900, 900), ("Softmax", 900, 900)
    )
    tables = [random_table(np.random.default_rng(seed).integers(20, 26, 30), 6, seed) for seed in range(8)]
    with server("wide", "--feature-transform=front") as served, Client(served.address) as client:
        model = client.model("wide", "front")

        def work(seed):
            return dict(model.forward(utterances(tables[seed]), Options(no_softmax=seed % 2 == 0)))

        with ThreadPoolExecutor(8) as pool:
            results = list(pool.map(work, range(8)))
        ((_, status),) = query_status(client.servers)
    assert status.profile.batches + 1 < status.profile.pieces == status.utterances == 240
    for seed, result in enumerate(results):
        arguments = [f"--no-softmax={seed % 2 == 0}", "--feature-transform=front", "wide"]
        assert_same(result, outputs("nnet-forward", *arguments, write_table(FEATS, tables[seed])), 1e-5)


def test_models_are_named_by_content(expected):
    second = outputs("nnet-forward", dnn("second", seed=2), FEATS)
    third = outputs("nnet-forward", dnn("third", seed=3), FEATS)
    bridge("import", "net", "net.onnx")
    edited = onnx.load("net.onnx")
    edited.graph.initializer[0].raw_data = bytes(len(edited.graph.initializer[0].raw_data))
    onnx.save(edited, "edited.onnx")
    with server("net", "second") as served:
        named = ["nnet-forward", f"--server={served.address}", "--use-gpu=yes"]
        assert_same(outputs(BRIDGE, *named, "cat second |", FEATS), second)
        assert_same(outputs(BRIDGE, *named, "net.onnx", FEATS), expected)
        for other in ("third", "edited.onnx"):
            assert f"does not hold {other}" in refused(*named, other, FEATS, "ark:-")
        done = bridge("nnet-forward", "third", FEATS, "ark:out", env={"KALDI_BRIDGE_SERVER": served.address})
        assert "WARNING" in done.stderr
        assert_same(read_table("ark:out"), third)
    assert "not answering" in refused(
        "nnet-forward", "net", FEATS, "ark:-", env={"KALDI_BRIDGE_SERVER": served.address}
    )


def test_piped_scp_entries_beside_an_open_channel(expected):
    write_table("ark:one.ark", {"u": TABLE["u000"]})
    keys = [f"caf\udce9{i}" for i in range(200)]
    Path("a.scp").write_bytes(b"".join(os.fsencode(key) + b" tail -c +3 one.ark |\n" for key in keys))
    with server("net") as served:
        result = outputs(BRIDGE, "nnet-forward", f"--server={served.address}", "net", "scp:a.scp")
    assert_same(result, dict.fromkeys(keys, expected["u000"]))


def test_a_client_loads_no_runtime(expected):
    with server("net") as served:
        command = ["-X", "importtime", "-m", "bridge", "nnet-forward", f"--server={served.address}"]
        imports = run(sys.executable, *command, "net", FEATS, "ark:out").stderr.split()
    assert "grpc" in imports
    assert not {"onnx", "onnxruntime"} & set(imports)


def test_a_bad_utterance_comes_after_the_good_ones_and_harms_nobody(expected):
    with server("net") as served, Client(served.address) as client:
        results = client.model().forward(utterances(TABLE | {"bad": np.ones((2, 9), np.float32)}))
        assert [next(results)[0] for _ in TABLE] == list(TABLE)
        with pytest.raises(BridgeError, match="utterance bad: the features have 9 columns"):
            next(results)
        assert_same(dict(client.model().forward(utterances(TABLE))), expected)


def test_standard_services_and_the_unary_call(expected):
    with server("net") as served, grpc.insecure_channel(served.address) as channel:
        for service in ("", "kaldi_bridge.v1.Bridge"):
            health = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(service=service))
            assert health.status == health.SERVING
        assert "kaldi_bridge.v1.Bridge" in ProtoReflectionDescriptorDatabase(channel).get_services()
        reply = BridgeStub(channel).Forward(pb.ForwardRequest(features=codec.encode_matrix(TABLE["u001"])))
        assert_same({"u": codec.decode_matrix(reply.output)}, {"u": expected["u001"]})


def test_malformed_streams_are_refused(expected):
    setup, row = pb.StreamRequest(setup=pb.Setup()), codec.encode_matrix(TABLE["u002"])

    def block(**fields):
        return pb.StreamRequest(block=pb.Block(**fields))

    with server("net") as served, grpc.insecure_channel(served.address) as channel:
        for requests, message in (
            ([block(total_rows=1, rows=row)], "expected a setup"),
            ([setup, setup], "expected a block"),
            ([setup, block(total_rows=2, rows=row)], "ended after 1 of 2 rows"),
            ([setup, block(total_rows=0, rows=row)], "does not fit"),
            ([setup, block(total_rows=2**32 - 1, rows=row)], "expected at most"),
            ([setup, block(total_rows=1, rows=pb.Matrix(rows=1, cols=6, data=b"x"))], "got 1 bytes"),
        ):
            with pytest.raises(grpc.RpcError, match=message) as caught:
                list(BridgeStub(channel).ForwardStream(iter(requests)))
            assert caught.value.code() == grpc.StatusCode.INVALID_ARGUMENT


def test_the_default_socket_is_private_and_goes_with_its_server(expected, tmp_path_factory, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path_factory.mktemp("t")))
    with server("net", listen="") as served:
        socket = Path(served.address.removeprefix("unix:"))
        assert stat.S_IMODE(socket.stat().st_mode) == 0o600
        assert stat.S_IMODE(socket.parent.stat().st_mode) == 0o700
        assert "net: 6 inputs, 5 outputs" in bridge("status").stdout
        served.terminate()
        assert served.wait() == 0
    assert list(socket.parent.iterdir()) == []
    assert "not answering" in refused("status")


@pytest.mark.parametrize("listen", ["unix:it's 100%?#.sock", "127.0.0.1:0"])
def test_a_live_address_is_kept_and_a_dead_one_reclaimed(expected, listen):
    with server("net", listen=listen) as first:
        assert "another server" in refused("serve", "net", "--listen", first.address.replace("127.0.0.1", "localhost"))
        bridge("status", "--server", first.address)
    with (
        running(BRIDGE, "status", "--server", first.address, "--wait", "60") as waiting,
        server("net", listen=first.address),
    ):
        assert waiting.wait() == 0


def test_http_proxy_is_ignored(expected):
    with server("net", listen="127.0.0.1:0") as served:
        # The server would refuse to act as a proxy for itself.
        proxy = dict.fromkeys(["http_proxy", "https_proxy", "grpc_proxy"], f"http://{served.address}")
        command = [BRIDGE, "nnet-forward", f"--server={served.address}", "net", FEATS]
        assert_same(outputs(*command, env=proxy | {"no_proxy": ""}), expected)


def test_what_serve_refuses(expected):
    assert "a GPU was asked for" in refused("serve", "net", "--device", "cuda", "--listen", "unix:s")
    assert "--insecure" in refused("serve", "net", "--listen", "0.0.0.0:0")
    assert "not a socket" in refused("serve", "net", "--listen", "unix:feats.ark")
    assert "expected unix:PATH or HOST:PORT" in refused("serve", "net", "--listen", "5000")
