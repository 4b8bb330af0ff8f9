"""Work on several utterances at once, each fed in blocks, and take the results in order."""

import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from queue import Queue
from typing import Generic, Self, TypeVar

from bridge.arrays import Array

Result = TypeVar("Result")

# How far the feeding of one utterance may run ahead of its worker: some minutes of speech, at most 256 MB.
_BLOCKS_AHEAD = 512
_WAITING_RESULTS = 20


class OrderedWorkers(Generic[Result]):
    """A pool of threads whose results are taken in order.

    With one thread, all happens in `submit`, and no block is copied.
    """

    def __init__(self, threads: int, in_flight: int, take: Callable[[Result], None]) -> None:
        """At most `in_flight` utterances are between `submit` and `take`; 0 allows some more than the threads."""
        self._threads, self._take = max(threads, 1), take
        self._in_flight = max(in_flight if in_flight > 0 else threads + _WAITING_RESULTS, 1)
        self._workers, self._taker = ThreadPoolExecutor(self._threads, "search"), ThreadPoolExecutor(1, "write")
        # One more than the workers, so that none has to wait for its input.
        self._unfinished = threading.Semaphore(self._threads + 1)
        self._takings: deque[Future[None]] = deque()
        self._is_stopped = False

    def submit(self, work: Callable[[Iterable[Array]], Result], blocks: Iterable[Array]) -> None:
        """Have `work` done on an utterance's blocks.

        Returns once `blocks` have been read. It may raise the failure of an earlier utterance.
        """
        if self._threads == 1:
            self._take(work(blocks))
            return
        while self._takings and (self._takings[0].done() or len(self._takings) >= self._in_flight):
            self._takings.popleft().result()
        self._unfinished.acquire()
        queue: Queue[Array | bool] = Queue(_BLOCKS_AHEAD)
        self._takings.append(self._taker.submit(self._take_next, self._workers.submit(self._run, work, queue)))
        is_whole = False
        try:
            for block in blocks:
                queue.put(block.copy())
            is_whole = True
        finally:
            queue.put(is_whole)

    def wait(self) -> None:
        """Wait until every result has been taken."""
        while self._takings:
            self._takings.popleft().result()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        """Stop the threads. The utterances before a failure are still completed."""
        for executor in (self._workers, self._taker):
            executor.shutdown()

    def _run(self, work: Callable[[Iterable[Array]], Result], queue: "Queue[Array | bool]") -> Result:
        """Do one utterance's work on a worker's thread.

        The queue ends with whether the utterance is whole. It is emptied in any case, to free its feeder.
        """
        end: list[bool] = []

        def blocks() -> Iterator[Array]:
            while not end:
                if isinstance(item := queue.get(), bool):
                    end.append(item)
                else:
                    yield item

        def checked() -> Iterator[Array]:
            for block in blocks():
                if self._is_stopped:
                    break
                yield block
            if end != [True]:
                raise CancelledError

        try:
            return work(checked())
        finally:
            deque(blocks(), maxlen=0)
            self._unfinished.release()

    def _take_next(self, result: Future[Result]) -> None:
        try:
            value = result.result()
            if not self._is_stopped:
                self._take(value)
        except BaseException:
            self._is_stopped = True
            raise
