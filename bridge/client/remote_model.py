"""A model on a server. If the server dies, its job goes on with another, and no row comes twice."""

import itertools
import queue
import time
from collections import deque
from collections.abc import Generator, Iterable
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from typing import cast

import grpc
from numpy.typing import ArrayLike

from bridge.client.balancer import DISPUTED, ServerChannel
from bridge.client.job import Job, ServerPool
from bridge.errors import BridgeError, InputError, ServerError
from bridge.forward.profile import Profile
from bridge.forward.request import Forwarder, Matrix, Options, Output, OutputStream, Utterance, chain_blocks
from bridge.kaldi.text import to_bytes
from bridge.read_ahead import ReadAhead
from bridge.rpc import codec, shared_memory
from bridge.rpc.generated import kaldi_bridge_pb2 as pb
from bridge.rpc.model_key import ModelKey
from bridge.rpc.transport import from_rpc_error

_BACKLOG_BYTES, _BACKLOG_UTTERANCES = 8 << 20, 256

# An utterance's key, the length of its whole result, and the next rows of it.
Rows = tuple[str, int, Matrix]


class RemoteModel(Forwarder):
    """A model on a server. `info` has its name, id, sizes and precision, as of the last answer."""

    def __init__(self, pool: ServerPool, key: ModelKey, info: pb.Model, shares: bool) -> None:
        self._pool, self._key, self._shares = pool, key, shares and shared_memory.IS_AVAILABLE
        self.info, self.sample_rate = info, info.sample_rate

    @property
    def server(self) -> ServerChannel:
        """The server that the next call goes to."""
        return self._pool.current

    @property
    def precision(self) -> str:
        return self.info.precision

    def start_job(self, *, for_words: bool = False) -> Job:
        """The attempts at one stream or recording, which all get the same weights and, `for_words`, the same graph."""
        key = replace(self._key if self._key.id else ModelKey(self.info.name), precision=self.info.precision)
        return Job(self._pool, key, self.info, (lambda _: None) if key.id else self._follow, for_words=for_words)

    def _follow(self, info: pb.Model) -> None:
        self.info, self.sample_rate = info, info.sample_rate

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
        if not options.frame_subsampling_factor and self.info.frame_subsampling_factor == DISPUTED:
            raise InputError(
                f"the servers hold {self.info.name} with different subsampling: "
                "give Options(frame_subsampling_factor=), or name the model's folder"
            )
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
        job = self.start_job()
        while True:
            try:
                with closing(self._call(job, backlog, options, profile)) as blocks:
                    received = 0
                    for block, rows in blocks:
                        if (oldest := backlog.oldest()) is None or to_bytes(oldest.key) != block.key:
                            raise BridgeError(f"the server at {job.server.address} answered out of turn")
                        received += len(rows)
                        if received > given:
                            rows, given, job.failures = rows[len(rows) - (received - given) :], received, 0
                            yield oldest.key, block.total_rows, rows
                        if received >= block.total_rows:
                            backlog.drop_oldest()
                            given = received = 0
                if backlog.oldest() is None:
                    return
                raise ServerError(f"the server at {job.server.address} ended the stream early")
            except ServerError as error:
                job.recover(error, "the unanswered utterances")

    def _call(
        self, job: Job, backlog: ReadAhead[Utterance], options: Options, profile: Profile
    ) -> Generator[tuple[pb.Block, Matrix], None, None]:
        """One call's blocks. Each one's rows are valid until the next is asked for."""
        if job.key.id and not options.frame_subsampling_factor:
            # Stated, so that the rows do not depend on how the server of the moment was started.
            options = replace(options, frame_subsampling_factor=job.info.frame_subsampling_factor)
        server, setup = job.server, codec.encode_setup(job.key, options)
        setup.wants_shared_memory, setup.wants_profile = self._shares, True
        accepts: queue.SimpleQueue[bool] = queue.SimpleQueue()
        requests = itertools.chain(
            [pb.StreamRequest(setup=setup)],
            (pb.StreamRequest(uses_shared_memory=accepts.get()) for _ in range(self._shares)),
            (pb.StreamRequest(block=block) for each in backlog.replay() for block in codec.encode_utterance(each)),
        )
        with ExitStack() as stack:
            responses = server.next_stub().ForwardStream(requests, metadata=server.metadata)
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
                        job.note_answer(response.model)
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


def _within_limits(utterance: Utterance) -> Utterance:
    codec.check_size(utterance.key, utterance.features.shape, utterance.ivectors)
    return utterance


def _size(utterance: Utterance) -> int:
    return utterance.features.nbytes
