"""Work on all the live streams that are ready, on one thread and in turn.

A stream yields just before it needs the network, so by the time that the first goes on, all their steps can run as one
batch. A thread for each stream would also spend a third of its time handing Python's lock to the others.
"""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, TypeVar

T = TypeVar("T")

# A step is so short that reading the weights takes longer than the arithmetic. So where there are more streams than
# this, work waits a moment for this many.
_COMPANY, _WAIT_SECONDS = 8, 0.05
_MOST_TOGETHER = 2 * _COMPANY
# Work that takes more turns than this, such as a whole file in one packet, goes to the back of the queue.
_MOST_TURNS = 16


@dataclass(eq=False)
class _Job:
    steps: Iterator[Any]
    deadline: float
    found: list[Any] = field(default_factory=list)
    future: Future[list[Any]] = field(default_factory=Future)

    def advance(self) -> bool:
        """Take one step. Returns whether there may be more."""
        try:
            if (item := next(self.steps)) is not None:
                self.found.append(item)
            return True
        except StopIteration:
            self.future.set_result(self.found)
        except Exception as error:
            self.future.set_exception(error)
        return False


class Stepper:
    """The threads that work on a server's live streams."""

    def __init__(self, threads: int, count_streams: Callable[[], int]) -> None:
        self._pool, self._count_streams = ThreadPoolExecutor(threads, "live"), count_streams
        self._waiting: deque[_Job] = deque()
        self._is_ready, self._is_gathering = threading.Condition(), False

    def submit(self, steps: Iterator[T | None], *, is_urgent: bool = False) -> Future[list[T]]:
        """Go through `steps`, and give those that are not None. Work that `is_urgent` does not wait for company."""
        job = _Job(steps, 0 if is_urgent or not self.is_crowded else time.monotonic() + _WAIT_SECONDS)
        job.future.set_running_or_notify_cancel()
        self._queue([job])
        return job.future

    @property
    def is_crowded(self) -> bool:
        """Whether there are enough streams for their steps to be worth gathering."""
        return self._count_streams() > _COMPANY

    def _queue(self, jobs: list[_Job]) -> None:
        with self._is_ready:
            self._waiting += jobs
            if self._waiting and not self._is_gathering:
                self._is_gathering = True
                self._pool.submit(self._work)
            elif self._waiting and self._delay() <= 0:
                self._is_ready.notify()

    def _delay(self) -> float:
        return 0 if len(self._waiting) >= _COMPANY else min(job.deadline for job in self._waiting) - time.monotonic()

    def _work(self) -> None:
        with self._is_ready:
            while (delay := self._delay()) > 0:
                self._is_ready.wait(delay)
            count = min(len(self._waiting), _MOST_TOGETHER if self.is_crowded else 1)
            jobs, self._is_gathering = [self._waiting.popleft() for _ in range(count)], False
            self._queue([])  # any that are left are for another thread
        for _ in range(_MOST_TURNS):
            jobs = [job for job in jobs if job.advance()]
        self._queue(jobs)
