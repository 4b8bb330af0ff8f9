"""A client's servers, and the choice among them."""

import itertools
import queue
import random
import re
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress

import grpc

from bridge.errors import BridgeError, ServerError, UnknownModelError
from bridge.rpc.address import Address
from bridge.rpc.credentials import Credentials
from bridge.rpc.generated import kaldi_bridge_pb2 as pb
from bridge.rpc.generated.kaldi_bridge_pb2_grpc import BridgeStub
from bridge.rpc.transport import from_rpc_error

ANSWER_SECONDS = 20.0
# Once one server will do, the others get this long to show that they are less busy.
_STRAGGLER_SECONDS = 0.5
_RETRY_SECONDS = 0.1
# In place of a model's subsampling, if its servers have different ones.
DISPUTED = -1

ModelMatcher = Callable[[Sequence[pb.Model]], pb.Model]


class ServerChannel:
    """The channels to one address. gRPC's own lists take no host names, so each address has its own."""

    def __init__(self, address: Address, credentials: Credentials) -> None:
        self.address, self.metadata, self._credentials = address, credentials.metadata, credentials
        self.workers = 1
        """How many processes the server has, as it last said."""
        self._channels: list[tuple[grpc.Channel, BridgeStub]] = []
        self._lock, self._calls, self._is_closed = threading.Lock(), itertools.count(), False

    @property
    def stub(self) -> BridgeStub:
        """The service's calls, on the first channel."""
        return self._stub(0)

    def next_stub(self) -> BridgeStub:
        """The service's calls, on each channel in turn. A connection is served by one worker, so each needs its own."""
        return self._stub(next(self._calls) % self.workers)

    def _stub(self, number: int) -> BridgeStub:
        with self._lock:
            if self._is_closed:
                raise BridgeError("the Client is closed")
            while len(self._channels) <= number:
                channel = self._credentials.open_channel(self.address)
                self._channels.append((channel, BridgeStub(channel)))
            return self._channels[number][1]

    def close(self) -> None:
        """End any calls in progress, and allow no more."""
        with self._lock:
            self._is_closed = True
        for channel, _ in self._channels:
            channel.close()


Answer = tuple[ServerChannel, pb.StatusResponse | BridgeError]


def query_status(
    servers: Sequence[ServerChannel], is_enough: Callable[[Answer], bool] = lambda _: False
) -> list[Answer]:
    """Every server's status or failure, asked at once; after an answer that `is_enough`, only the prompt ones."""
    arrived: queue.SimpleQueue[tuple[ServerChannel, grpc.Future[pb.StatusResponse]]] = queue.SimpleQueue()
    calls = []
    for server in servers:
        calls.append(server.stub.Status.future(pb.StatusRequest(), ANSWER_SECONDS, server.metadata))
        calls[-1].add_done_callback(lambda call, server=server: arrived.put((server, call)))  # type: ignore[misc]
    answers: list[Answer] = []
    with suppress(queue.Empty):
        while len(answers) < len(servers):
            server, call = arrived.get(timeout=_STRAGGLER_SECONDS if any(map(is_enough, answers)) else None)
            try:
                answers.append((server, status := call.result()))
                server.workers = status.workers or 1
            except grpc.RpcError as error:
                answers.append((server, from_rpc_error(error, server.address)))
    for call in calls:
        call.cancel()
    return answers


def wait_for_status(
    servers: Sequence[ServerChannel], seconds: float
) -> dict[ServerChannel, pb.StatusResponse | BridgeError]:
    """Every server's status or failure, once none is down or `seconds` have passed."""
    deadline = time.monotonic() + seconds
    while True:
        answers = dict(query_status(servers))
        if time.monotonic() >= deadline or not any(isinstance(answer, ServerError) for answer in answers.values()):
            return answers
        time.sleep(_RETRY_SECONDS)


def choose_server(servers: Sequence[ServerChannel], match: ModelMatcher, wait: float) -> tuple[ServerChannel, pb.Model]:
    """The least busy server of those for which `match` finds a model. Those that are down are waited for."""
    deadline = time.monotonic() + wait

    def outcome(answer: Answer) -> pb.Model | BridgeError:
        server, status = answer
        try:
            return status if isinstance(status, BridgeError) else match(status.models)
        except UnknownModelError as error:
            return UnknownModelError(f"the server at {server.address} {error}")

    while True:
        answers = query_status(servers, lambda answer: isinstance(outcome(answer), pb.Model))
        # Jobs that start together see the same loads, so ties are broken at random.
        random.shuffle(answers)
        loads = {server: status.open_streams for server, status in answers if not isinstance(status, BridgeError)}
        outcomes = {server: outcome((server, status)) for server, status in answers}
        if usable := [(server, model) for server, model in outcomes.items() if isinstance(model, pb.Model)]:
            server, model = min(usable, key=lambda pair: loads[pair[0]])
            if any(other.frame_subsampling_factor != model.frame_subsampling_factor for _, other in usable):
                model.frame_subsampling_factor = DISPUTED
            return server, model
        errors = [outcomes[server] for server in servers]
        is_down = any(isinstance(error, ServerError) for error in errors)
        if not is_down or time.monotonic() >= deadline:
            is_unknown = all(isinstance(error, UnknownModelError) for error in errors)
            kind = ServerError if is_down else UnknownModelError if is_unknown else BridgeError
            message = "; ".join(map(str, errors))
            if is_down and wait > 0:
                message += f" (waited {wait:g} s)"
            # This is all that gRPC tells a client without TLS of a server with it.
            if re.search("(?i)socket closed|connection reset", message):
                message += "; if it has TLS, name its certificate with --tls-ca"
            raise kind(message)
        time.sleep(_RETRY_SECONDS)
