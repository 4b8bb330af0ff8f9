"""Whether a server can keep up with one more live stream."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from bridge.errors import OverloadError

# The share of the cores that live streams may fill. Speech is bursty, so beyond this results begin to come late.
_FULL = 0.75
_BUSY = 0.7
# The cost of audio is averaged over about this many seconds of it.
_MEMORY_SECONDS = 300.0
# A cost that was measured under a light load is too high, since batches were small. So up to this many times the
# streams that it allows are let in, for as long as the cores prove to have room.
_BENEFIT_OF_DOUBT = 2


class LiveLoad:
    """Counts the live streams, and measures the processor time that a second of their audio takes."""

    def __init__(self, cores: int, most_streams: int) -> None:
        """`most_streams`, unless it is 0, is a limit in place of the measured one."""
        self._cores, self._most_streams = cores, most_streams
        self._lock = threading.Lock()
        self.streams = 0
        self._recent_cost = self._recent_audio = self._busy_cores = 0.0
        self._clocks = time.monotonic(), time.process_time()

    def count_cost(self, seconds: float, processor_seconds: float) -> None:
        """Note what some seconds of a stream took."""
        with self._lock:
            kept = max(1 - seconds / _MEMORY_SECONDS, 0)
            self._recent_cost = kept * self._recent_cost + processor_seconds
            self._recent_audio = kept * self._recent_audio + seconds
            self._measure_cores()

    @contextmanager
    def admit(self) -> Iterator[None]:
        """Hold a place for a stream, or refuse it. The first is never refused."""
        with self._lock:
            self._measure_cores()
            if self.streams and self._is_full():
                raise OverloadError(f"it cannot keep up with more than its {self.streams} live streams")
            self.streams += 1
        try:
            yield
        finally:
            with self._lock:
                self.streams -= 1

    def _is_full(self) -> bool:
        if self._most_streams:
            return self.streams >= self._most_streams
        needed = (self.streams + 1) * self._recent_cost / (self._recent_audio or 1) / (_FULL * self._cores)
        return needed > _BENEFIT_OF_DOUBT or (needed > 1 and self._busy_cores > _BUSY * self._cores)

    def _measure_cores(self) -> None:
        if (elapsed := time.monotonic() - self._clocks[0]) > 1:
            self._busy_cores = (time.process_time() - self._clocks[1]) / elapsed
            self._clocks = time.monotonic(), time.process_time()
