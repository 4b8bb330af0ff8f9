"""Whether a server can keep up with one more live stream."""

import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from bridge.errors import OverloadError

# The share of the cores that live streams may fill. Speech is bursty, so beyond this results begin to come late.
_FULL = 0.8
# A third or more of the streams' time is under Python's lock, so one process gets no more than this out of any host.
_MOST_CORES = 3
# The cost of speech is averaged over about this many seconds of it. A trial counts for far less.
_MEMORY_SECONDS, _TRIAL_SECONDS = 300.0, 10.0
# What a trial leaves out: the lattices, and caches that many streams share. And what gRPC's threads take for a stream.
_TRIAL_SHARE, _TRANSPORT_CORES = 0.7, 0.004


class SpeechCost:
    """The processor time that a second of speech takes on one model. Pauses are left out, since any may end."""

    def __init__(self, trial: float) -> None:
        """Start from the cost of a `trial`, which holds until real speech has shown another."""
        self._spent, self._heard = trial / _TRIAL_SHARE * _TRIAL_SECONDS, _TRIAL_SECONDS
        self._lock = threading.Lock()

    @property
    def cores(self) -> float:
        """What one stream takes while its speaker talks."""
        with self._lock:
            return self._spent / self._heard + _TRANSPORT_CORES

    def count(self, seconds: float, processor_seconds: float) -> None:
        """Note what some seconds of speech took."""
        with self._lock:
            kept = max(1 - seconds / _MEMORY_SECONDS, 0)
            self._spent, self._heard = kept * self._spent + processor_seconds, kept * self._heard + seconds


class LiveLoad:
    """Admits live streams while the cores could follow all of their speakers at once."""

    def __init__(self, cores: float, most_streams: int) -> None:
        """Share out `cores`. `most_streams`, unless it is 0, is a limit in place of the measured one."""
        self._cores, self.most_streams = min(cores, _MOST_CORES), most_streams
        self._lock = threading.Lock()
        self._admitted: Counter[SpeechCost] = Counter()
        self.streams = 0

    @contextmanager
    def admit(self, cost: SpeechCost, *, is_back: bool = False) -> Iterator[None]:
        """Hold a place for a stream of the model with that cost, or refuse it.

        The first is never refused, nor is one that `is_back` after a rest.
        """
        with self._lock:
            if self.streams and not is_back and self._is_full(cost):
                raise OverloadError(f"it cannot keep up with more than its {self.streams} live streams")
            self._admitted[cost] += 1
            self.streams += 1
        try:
            yield
        finally:
            with self._lock:
                self._admitted -= Counter([cost])
                self.streams -= 1

    def _is_full(self, cost: SpeechCost) -> bool:
        if self.most_streams:
            return self.streams >= self.most_streams
        return cost.cores + sum(each.cores * count for each, count in self._admitted.items()) > _FULL * self._cores
