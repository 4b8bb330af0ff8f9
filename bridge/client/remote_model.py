"""A model on a server. If the server dies, its job goes on with another, and no row comes twice."""

import itertools
import logging
import queue
import time
from collections import deque
from collections.abc import Generator, Iterable, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from typing import cast

import grpc
from numpy.typing import ArrayLike

from bridge.client.balancer import DISPUTED, ModelMatcher, ServerChannel, choose_server
from bridge.errors import BridgeError, InputError, ServerError, UnknownModelError
from bridge.forward.profile import Profile
from bridge.forward.request import Forwarder, Matrix, Options, Output, OutputStream, Utterance, chain_blocks
from bridge.kaldi.text import to_bytes
from bridge.read_ahead import ReadAhead
from bridge.rpc import codec, shared_memory
from bridge.rpc.generated import kaldi_bridge_pb2 as pb
from bridge.rpc.transport import from_rpc_error

log = logging.getLogger(__name__)

# An utterance that kills every server it meets must not be sent for ever.
_LEAST_ATTEMPTS = 5
_BACKLOG_BYTES, _BACKLOG_UTTERANCES = 8 << 20, 256

# An utterance's key, the length of its whole result, and the next rows of it.
Rows = tuple[str, int, Matrix]


def match_model(model_id: str, name: str, precision: str | None) -> ModelMatcher:
    """A matcher for the model with exactly these weights, and this precision if one is given."""

    def match(status: pb.StatusResponse) -> pb.Model:
        for model in status.models:
            if model.id == model_id:
                if precision and model.precision != precision:
                    raise UnknownModelError(f"runs {name} at {model.precision}, not {precision}")
                return model
        is_near = any(model.id.partition("+")[0] == model_id.partition("+")[0] for model in status.models)
        hint = " (it has that network, but not with the same feature transform)" if is_near else ""
        held = ", ".join(model.name for model in status.models)
        raise UnknownModelError(f"does not hold {name}{hint}; it holds {held}")

    return match


class RemoteModel(Forwarder):
    """A model on a server. `info` has its name, id, sizes and precision."""

    def __init__(
        self, servers: Sequence[ServerChannel], server: ServerChannel, info: pb.Model, wait: float, shares: bool
    ) -> None:
        self._servers, self._wait, self._shares = servers, wait, shares and shared_memory.IS_AVAILABLE
        self.server, self.info, self.sample_rate = server, info, info.sample_rate

    def compute(
        self,
        features: ArrayLike,
        options: Options | None = None,
        *,
        ivectors: ArrayLike | None = None,
        sample_rate: int = 0,
    ) -> Matrix:
        """The [T, P] output for [T, D] `features`, or for samples between -1 and 1 at `sample_rate`."""
        utterance = Utterance("input", cast(Matrix, features), cast(Matrix | None, ivectors), sample_rate)
        ((_, output),) = self.forward([utterance], options)
        return output

    def stream(self, utterances: Iterable[Utterance], options: Options, profile: Profile) -> OutputStream:
        """Each utterance's output, in order. `utterances` is read on another thread."""
        # Always stated, so that the rows do not depend on how the server of the moment was started.
        if (factor := options.frame_subsampling_factor or self.info.frame_subsampling_factor) == DISPUTED:
            raise InputError(
                f"the servers hold {self.info.name} with different subsampling: "
                "give Options(frame_subsampling_factor=), or name the model's folder"
            )
        options = replace(options, frame_subsampling_factor=factor)
        # What has been sent is kept until it is answered, so that it can be sent again.
        backlog = ReadAhead(map(_within_limits, utterances), _size, _BACKLOG_BYTES, max_count=_BACKLOG_UTTERANCES)
        with closing(backlog), closing(self._rows(backlog, options, profile)) as incoming:
            for key, total, first in incoming:
                blocks = chain_blocks(first, lambda: next(incoming)[2], total)
                yield Output(key, (total, first.shape[1]), blocks)
                deque(blocks, maxlen=0)

    def _rows(self, backlog: ReadAhead[Utterance], options: Options, profile: Profile) -> Generator[Rows, None, None]:
        """Every row of the outputs once, in order, over as many calls as failover takes."""
        given = 0  # rows of the oldest unanswered utterance
        failover = Failover(self, self._wait)
        while True:
            try:
                with closing(self._call(backlog, options, profile)) as blocks:
                    received = 0
                    for block, rows in blocks:
                        if (oldest := backlog.oldest()) is None or to_bytes(oldest.key) != block.key:
                            raise BridgeError(f"the server at {self.server.address} answered out of turn")
                        received += len(rows)
                        if received > given:
                            rows, given, failover.failures = rows[len(rows) - (received - given) :], received, 0
                            yield oldest.key, block.total_rows, rows
                        if received >= block.total_rows:
                            backlog.drop_oldest()
                            given = received = 0
                if backlog.oldest() is None:
                    return
                raise ServerError(f"the server at {self.server.address} ended the stream early")
            except ServerError as error:
                failover.recover(error, "the unanswered utterances")

    def reconnect(self) -> None:
        """Move to the least busy server that has these weights."""
        try:
            self.server, _ = choose_server(
                self._servers, match_model(self.info.id, self.info.name, self.info.precision), self._wait
            )
        except UnknownModelError as error:
            raise BridgeError(f"the job cannot go on with other weights: {error}") from None
        log.info("Going on with the server at %s", self.server.address)

    def _call(
        self, backlog: ReadAhead[Utterance], options: Options, profile: Profile
    ) -> Generator[tuple[pb.Block, Matrix], None, None]:
        """One call's blocks. Each one's rows are valid until the next is asked for."""
        server, setup = self.server, codec.encode_setup(self.info, options)
        setup.wants_shared_memory, setup.wants_profile = self._shares, True
        accepts: queue.SimpleQueue[bool] = queue.SimpleQueue()
        requests = itertools.chain(
            [pb.StreamRequest(setup=setup)],
            (pb.StreamRequest(uses_shared_memory=accepts.get()) for _ in range(self._shares)),
            (pb.StreamRequest(block=block) for each in backlog.replay() for block in codec.encode_utterance(each)),
        )
        with ExitStack() as stack:
            responses = server.stub.ForwardStream(requests, metadata=server.metadata)
            stack.callback(accepts.put, False)
            stack.callback(responses.cancel)
            receiver, start = None, time.thread_time()
            try:
                for response in responses:
                    block = response.block
                    if response.HasField("shared_memory"):
                        with suppress(OSError):
                            receiver = stack.enter_context(shared_memory.Receiver(response.shared_memory))
                        accepts.put(receiver is not None)
                    elif response.HasField("profile"):
                        profile.add(codec.decode_profile(response.profile))
                    else:
                        shared = receiver if block.is_shared else None
                        rows = (
                            shared.read(block.rows.rows, block.rows.cols) if shared else codec.decode_matrix(block.rows)
                        )
                        profile.transfer_seconds += time.thread_time() - start
                        yield block, rows
                        start = time.thread_time()
                        if shared:
                            shared.give_back()
            except grpc.RpcError as error:
                raise from_rpc_error(error, server.address) from None


class Failover:
    """The attempts of one job. Whoever makes progress sets `failures` to 0."""

    def __init__(self, model: RemoteModel, wait: float) -> None:
        self._model, self._wait = model, wait
        self.failures, self._since = 0, 0.0

    def recover(self, error: ServerError, unanswered: str) -> None:
        """Find a server with which to try again; or raise `error`, if it has gone on for too long."""
        self.failures, self._since = self.failures + 1, self._since if self.failures else time.monotonic()
        if self.failures >= _LEAST_ATTEMPTS and time.monotonic() - self._since > self._wait:
            raise error
        if self.failures == 1:
            log.warning("Will send %s again, because %s", unanswered, error)
        time.sleep(min(0.05 * (self.failures - 1), 1))
        self._model.reconnect()


def _within_limits(utterance: Utterance) -> Utterance:
    codec.check_size(utterance.key, utterance.features.shape, utterance.ivectors)
    return utterance


def _size(utterance: Utterance) -> int:
    return utterance.features.nbytes
