"""The parsers as functions of bytes, for the fuzzer and its findings. Each returns the errors that it met."""

import contextlib
import struct
from pathlib import Path

import grpc
from google.protobuf.message import DecodeError

from bridge.api import BridgeError, Options, Utterance, read_alignments, read_matrices, read_vectors
from bridge.engine.engine import Engine, EngineResources
from bridge.engine.local_model import LocalModel
from bridge.importer.convert import convert
from bridge.model.source import open_source
from bridge.rpc import codec
from bridge.rpc.generated import kaldi_bridge_pb2 as pb
from bridge.server.registry import Registry
from bridge.server.served_model import ServedModel
from bridge.server.service import Service

from support import layer, nnet3, random_table


def errors_of(*actions):
    errors = []
    for action in actions:
        try:
            action()
        except BridgeError as error:
            errors.append(str(error))
    return errors


def table(data, kind="ark"):
    Path("input").write_bytes(data)
    return errors_of(
        *(lambda read=read: list(read(f"{kind}:input")) for read in (read_matrices, read_vectors, read_alignments))
    )


def scp(data):
    # An scp may name any command or file; random ones must not be run or opened.
    return [] if set(data) & set(b"|/-") else table(data, "scp")


def model(data):
    def load():
        with open_source("input") as source:
            convert(source)

    Path("input").write_bytes(data)
    return errors_of(load)


class Refusal(Exception):
    pass


class Context:
    """What the service uses of gRPC's context. A socket would hide coverage from the fuzzer, and slow it."""

    def peer(self):
        return "fuzzer"

    def is_active(self):
        return False

    def abort(self, code, message):
        raise Refusal(code, message)


def sample_requests():
    x, ivectors = random_table([7, 2], 2).values()
    options = Options(online_ivector_period=5, extra_left_context=2, pool="max", pool_stride=2, log_priors=x[0])
    setup = pb.StreamRequest(setup=codec.encode_setup(pb.Model(), options))
    blocks = [pb.StreamRequest(block=block) for block in codec.encode_utterance(Utterance("key", x, ivectors))]
    yield b"".join(struct.pack("<H", m.ByteSize()) + m.SerializeToString() for m in [setup, *blocks, *blocks])


def requests():
    """Gives the function for a stream of length-prefixed messages."""
    config = "input-node name=input dim=2\ninput-node name=ivector dim=2\noutput-node name=output input=a\n"
    config += layer(
        "a",
        "Affine",
        "Append(input, ReplaceIndex(ivector, t, 0), IfDefined(Offset(a, -1)))",
        "input-dim=6 output-dim=2",
    )
    stack = contextlib.ExitStack()
    engine = stack.enter_context(Engine(EngineResources(is_shared=True)))
    served = ServedModel.of(LocalModel(engine, stack.enter_context(open_source(nnet3("served", config)))))
    stack.enter_context((registry := Registry(engine, {"served": lambda: served})).loaded())
    service = Service(registry, 0, 0)

    def stream(data, _=stack):
        messages = []
        with contextlib.suppress(DecodeError):
            while len(data) > 2:
                end = 2 + int.from_bytes(data[:2], "little")
                messages.append(pb.StreamRequest.FromString(data[2:end]))
                data = data[end:]
        try:
            list(service.ForwardStream(iter(messages), Context()))
        except Refusal as refusal:
            if refusal.args[0] == grpc.StatusCode.ABORTED:  # the code for a bug
                raise
            return [refusal.args[1]]
        return []

    return stream


TARGETS = {"tables": lambda: table, "scp": lambda: scp, "models": lambda: model, "requests": requests}
