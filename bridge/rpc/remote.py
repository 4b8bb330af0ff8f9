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

from bridge.engine.profile import Profile
from bridge.engine.request import Forwarder, Matrix, Options, Output, Outputs, Utterance, with_the_rest
from bridge.errors import BridgeError, InputError, ServerError, UnknownModelError
from bridge.kaldi.text import to_bytes
from bridge.rpc import codec, shared_memory
from bridge.rpc.backlog import Backlog
from bridge.rpc.generated import kaldi_bridge_pb2 as pb
from bridge.rpc.servers import DISPUTED, Pick, Server, choose
from bridge.rpc.transport import from_rpc_error

log = logging.getLogger(__name__)

# An utterance that kills every server it meets must not be sent for ever.
_LEAST_ATTEMPTS = 5

# An utterance's key, the length of its whole result, and the next rows of it.
Rows = tuple[str, int, Matrix]


def holding(model_id: str, name: str, precision: str | None) -> Pick:
    """Picks the model with exactly these weights, and this precision if one is given."""

    def pick(status: pb.StatusResponse) -> pb.Model:
        for model in status.models:
            if model.id == model_id:
                if precision and model.precision != precision:
                    raise UnknownModelError(f"runs {name} at {model.precision}, not {precision}")
                return model
        is_near = any(model.id.partition("+")[0] == model_id.partition("+")[0] for model in status.models)
        raise UnknownModelError(
            f"does not hold {name}"
            + " (it has that network, but not with the same feature transform)" * is_near
            + f"; it holds {', '.join(model.name for model in status.models)}"
        )

    return pick


class RemoteModel(Forwarder):
    """`info` has its name, id, sizes and precision."""

    def __init__(self, servers: Sequence[Server], server: Server, info: pb.Model, wait: float, shares: bool) -> None:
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

    def stream(self, utterances: Iterable[Utterance], options: Options, profile: Profile) -> Outputs:
        """`utterances` is drawn on another thread."""
        # Always stated, so that the rows do not depend on how the server of the moment was started.
        if (factor := options.frame_subsampling_factor or self.info.frame_subsampling_factor) == DISPUTED:
            raise InputError(
                f"the servers hold {self.info.name} with different subsampling: "
                "give Options(frame_subsampling_factor=), or name the model's folder"
            )
        options = replace(options, frame_subsampling_factor=factor)
        with closing(Backlog(utterances)) as backlog, closing(self._rows(backlog, options, profile)) as incoming:
            for key, total, first in incoming:
                blocks = with_the_rest(first, lambda: next(incoming)[2], total)
                yield Output(key, (total, first.shape[1]), blocks)
                deque(blocks, maxlen=0)

    def _rows(self, backlog: Backlog, options: Options, profile: Profile) -> Generator[Rows, None, None]:
        """Every row once, in order, over as many calls as it takes."""
        given = 0  # rows of the oldest unanswered utterance
        failures, since = 0, 0.0
        while True:
            try:
                with closing(self._call(backlog, options, profile)) as blocks:
                    received = 0
                    for block, rows in blocks:
                        if (oldest := backlog.oldest()) is None or to_bytes(oldest.key) != block.key:
                            raise BridgeError(f"the server at {self.server.address} answered out of turn")
                        received += len(rows)
                        if received > given:
                            rows, given, failures = rows[len(rows) - (received - given) :], received, 0
                            yield oldest.key, block.total_rows, rows
                        if received >= block.total_rows:
                            backlog.answer()
                            given = received = 0
                if backlog.oldest() is None:
                    return
                raise ServerError(f"the server at {self.server.address} ended the stream early")
            except ServerError as error:
                failures, since = failures + 1, since if failures else time.monotonic()
                if failures >= _LEAST_ATTEMPTS and time.monotonic() - since > self._wait:
                    raise
                if failures == 1:
                    log.warning("Will send the unanswered utterances again, because %s", error)
                time.sleep(min(0.05 * (failures - 1), 1))
                self._reconnect()

    def _reconnect(self) -> None:
        try:
            self.server, _ = choose(
                self._servers, holding(self.info.id, self.info.name, self.info.precision), self._wait
            )
        except UnknownModelError as error:
            raise BridgeError(f"the job cannot go on with other weights: {error}") from None
        log.info("Going on with the server at %s", self.server.address)

    def _call(
        self, backlog: Backlog, options: Options, profile: Profile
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
