import re
import urllib.request
from pathlib import Path

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection_pb2, reflection_pb2_grpc

from bridge.api import Client
from bridge.rpc.address import TcpAddress
from bridge.rpc.generated import kaldi_bridge_pb2 as pb
from bridge.rpc.generated.kaldi_bridge_pb2_grpc import BridgeStub
from bridge.server.auth import Access, TlsFiles

from support import BRIDGE, assert_same, bridge, dnn, outputs, random_table, refused, run, server, write_table

FEATS = "ark:feats.ark"
TOKEN = "3f9c1e7a5b2d8064"
TLS = ["--tls-cert=server.pem", "--tls-key=server.key", "--token-file=token"]


def certificate(name, host="localhost"):
    run(
        *("openssl", "req", "-x509", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes"),
        *(
            "-subj",
            f"/CN={name}",
            "-addext",
            f"subjectAltName=DNS:{host}",
            "-keyout",
            f"{name}.key",
            "-out",
            f"{name}.pem",
        ),
    )


@pytest.fixture
def expected():
    certificate("server")
    Path("token").write_bytes(f"{TOKEN}\r\n".encode("utf-8-sig"))
    return outputs("nnet-forward", dnn("net"), write_table(FEATS, random_table([5, 9], 6)))


def test_only_health_is_answered_without_the_token(expected):
    with Path("log").open("w") as log, server("net", *TLS, listen="localhost:0", stderr=log) as served:
        credentials = grpc.ssl_channel_credentials(Path("server.pem").read_bytes())
        with grpc.secure_channel(served.address, credentials) as channel:
            stub, listing = BridgeStub(channel), reflection_pb2.ServerReflectionRequest(list_services="")
            reflection = reflection_pb2_grpc.ServerReflectionStub(channel)
            for metadata in ((), [("authorization", f"Bearer {TOKEN}x")], [("authorization", "Bearer ")]):
                for call in (
                    lambda m: stub.Status(pb.StatusRequest(), metadata=m),
                    lambda m: stub.Forward(pb.ForwardRequest(), metadata=m),
                    lambda m: list(stub.ForwardStream(iter([pb.StreamRequest(setup=pb.Setup())]), metadata=m)),
                    lambda m: list(reflection.ServerReflectionInfo(iter([listing]), metadata=m)),
                ):
                    with pytest.raises(grpc.RpcError) as caught:
                        call(metadata)
                    assert caught.value.code() == grpc.StatusCode.UNAUTHENTICATED
            health = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest())
            assert health.status == health.SERVING
        client = ["nnet-forward", f"--server={served.address}", "--tls-ca=server.pem", "net", FEATS]
        assert "--tls-ca" in refused("nnet-forward", f"--server={served.address}", "net", FEATS, "ark:-")
        assert "token is missing or wrong" in refused(*client, "ark:-")
        assert_same(outputs(BRIDGE, *client, env={"KALDI_BRIDGE_TOKEN": TOKEN}), expected)
        report = bridge("status", f"--server={served.address}", "--tls-ca=server.pem", "--token-file=token").stdout
    assert "13 UNAUTHENTICATED" in report
    assert TOKEN not in report + Path("log").read_text()


@pytest.mark.parametrize(("trusted", "host"), [("other", "localhost"), ("server", "elsewhere.example")])
def test_a_client_refuses_a_certificate_that_it_cannot_verify(expected, trusted, host):
    certificate("other")
    certificate("server", host)
    with server("net", *TLS, listen="localhost:0") as served:
        options = [f"--server={served.address}", f"--tls-ca={trusted}.pem", "--token-file=token", "--server-wait=200"]
        assert "cannot verify the certificate" in refused("nnet-forward", *options, "net", FEATS, "ark:-")


def test_beyond_loopback_needs_tls_and_a_token(expected):
    for options in ([], TLS[:2], TLS[2:]):
        assert "other hosts can reach 0.0.0.0:0" in refused("serve", "net", "--listen=0.0.0.0:0", *options)
    assert "metrics need no token" in refused("serve", "net", "--listen=unix:s", "--metrics=0.0.0.0:0")
    everywhere, files = TcpAddress("0.0.0.0", 0), list(map(Path, ["token", "server.pem", "server.key"]))
    assert Access.require(everywhere, files[0], TlsFiles(*files[1:]), insecure=False).tls
    assert not Access.require(everywhere, None, None, insecure=True).tls
    certificate("other")
    assert "does not fit the certificate" in refused(
        "serve", "net", "--listen=localhost:0", *TLS, "--tls-key=other.key"
    )


def test_a_decode_writes_no_secret_down(demo):
    certificate("server")
    secrets = {"KALDI_BRIDGE_TOKEN": TOKEN, "KALDI_BRIDGE_TLS_CA": "server.pem"}
    Path("token").write_text(TOKEN)
    with server("exp", *TLS, listen="localhost:0") as served:
        arguments = ["decode", "--model=exp", "--graph=graph", "--data=data", "--out=out", f"--server={served.address}"]
        assert "%WER" in bridge(*arguments, env=secrets).stdout
        assert "use --token-file" in refused(*arguments, "--cmd=slurm.pl", env=secrets)
    assert run("grep", "-r", TOKEN, "out", check=False).returncode == 1


def test_metrics(expected):
    with Path("log").open("w") as log, server("net", "--metrics=0", stderr=log) as served:
        with Client(served.address) as client:
            client.model().compute([[0.0] * 6] * 7)
        refused("nnet-forward", f"--server={served.address}", "net", "ark:echo k [ 1 ] |", "ark:-")
        url = re.search(r"http://127\.0\.0\.1\S+", Path("log").read_text())[0]
        text = urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url).read().decode()
    for line in (
        "frames_total 7.0",
        "queue_seconds_count 1.0",
        "batch_fill_count 1.0",
        'errors_total{code="INVALID_ARGUMENT"} 1.0',
    ):
        assert f"kaldi_bridge_{line}\n" in text
