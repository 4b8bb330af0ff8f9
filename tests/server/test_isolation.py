"""What other users, stalled clients and changed files cannot do to a server."""

import os
import queue
from pathlib import Path

import grpc
import numpy as np
import pytest

from bridge.api import Client, Options
from bridge.rpc.generated import kaldi_bridge_pb2 as pb
from bridge.rpc.generated.kaldi_bridge_pb2_grpc import BridgeStub

from support import (
    BRIDGE,
    dnn,
    layer,
    nnet3,
    run,
    server,
    wait_for,
)

NOBODY = 65534


@pytest.mark.skipif(os.getuid() != 0, reason="only root can act as another user")
@pytest.mark.parametrize("options", [[], ["--workers=2"], ["--insecure"]])
def test_a_loopback_port_is_its_owners(options):
    with server(dnn("net"), *options, listen="127.0.0.1:0") as served:
        with Client(served.address) as client:
            assert client.model().compute(np.zeros((2, 6))).shape == (2, 5)
        code = (
            "import os, encodings.idna, numpy; from bridge.api import Client\n"
            f"os.setuid({NOBODY})\n"
            f"try: print(Client('{served.address}').model().compute(numpy.zeros((2, 6))).shape)\n"
            "except Exception as error: print(error)"
        )
        said = run(Path(BRIDGE).with_name("python"), "-c", code).stdout
    assert ("(2, 5)" if "--insecure" in options else "for its owner alone") in said


def announce(stub, frames):
    """A stream that sends one frame of an utterance, and then nothing."""
    requests = queue.SimpleQueue()
    requests.put(pb.StreamRequest(setup=pb.Setup()))
    block = pb.Block(key=b"k", total_rows=frames, rows=pb.Matrix(rows=1, cols=200, data=bytes(800)))
    requests.put(pb.StreamRequest(block=block))
    call = stub.ForwardStream(iter(requests.get, None))
    call.add_done_callback(lambda _: requests.put(None))
    return call


def test_stalled_streams_hold_only_what_they_sent_and_time_out():
    with (
        server(dnn("net", inputs=200), "--max-seconds=13000") as served,
        grpc.insecure_channel(served.address) as channel,
    ):
        stub = BridgeStub(channel)
        too_long = announce(stub, 1_340_000)
        wait_for(too_long.done, 10)
        assert "expected at most 13000 s" in too_long.details()
        stalled = [announce(stub, 1_290_000) for _ in range(8)]
        wait_for(lambda: stub.Status(pb.StatusRequest()).open_streams == 8)
        with Client(served.address) as client:
            assert len(client.model().compute(np.zeros((300_000, 200), np.float32))) == 300_000
        assert not any(call.done() for call in stalled)
        wait_for(lambda: all(call.done() for call in stalled) and not stub.Status(pb.StatusRequest()).open_streams)


def test_a_server_keeps_the_model_that_it_loaded():
    config = "input-node name=input dim=2\noutput-node name=output input=a\n"
    config += layer("a", "Affine", "input", "input-dim=2 output-dim=3")
    x = np.random.default_rng(0).standard_normal((12, 2))
    with server(nnet3("net", config)) as served, Client(served.address) as client:
        expected = client.model().compute(x)
        Path("net").write_bytes(nnet3("other", config, seed=2).read_bytes())
        assert np.allclose(client.model().compute(x, Options(frame_subsampling_factor=3)), expected[::3])
