"""Whether a server can keep up with one more live stream."""

import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

from bridge.errors import OverloadError
from bridge.server.workers.team import Team

# The share of the cores that live streams may fill. Speech is bursty, so beyond this results begin to come late.
_FULL = 0.8
# Over a third of the streams' time is under Python's lock, so one process gets no more than this out of any host.
_MOST_CORES = 2.5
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

    def __init__(self, cores: float, most_streams: int, team: Team | None = None) -> None:
        """Share out `cores`, with the rest of any `team`. `most_streams`, if not 0, replaces the measured limit."""
        self._cores, self.most_streams, self._team = cores, most_streams, team
        self._lock = threading.Lock()
        self._admitted: Counter[SpeechCost] = Counter()
        self.streams = 0
        """Those of this process."""

    @contextmanager
    def admit(self, cost: SpeechCost, *, is_back: bool = False) -> Iterator[None]:
        """Hold a place for a stream of the model with that cost, or refuse it.

        The first is never refused, nor is one that `is_back` after a rest.
        """
        with self._lock, self._team.others_load() if self._team else nullcontext((0, 0.0)) as (streams, cores):
            if (streams := streams + self.streams) and not is_back and self._is_full(cost, streams, cores):
                raise OverloadError(f"it cannot keep up with more than its {streams} live streams")
            self._count(cost, 1)
        try:
            yield
        finally:
            with self._lock:
                self._count(cost, -1)

    def _count(self, cost: SpeechCost, change: int) -> None:
        self._admitted += Counter({cost: change})  # which drops a model that has no streams left
        self.streams += change
        if self._team:
            self._team.post_load(self.streams, self._own_cores())

    def _own_cores(self) -> float:
        return sum(cost.cores * count for cost, count in self._admitted.items())

    def _is_full(self, cost: SpeechCost, streams: int, others_cores: float) -> bool:
        if self.most_streams:
            return streams >= self.most_streams
        return cost.cores + self._own_cores() > min(_FULL * self._cores - others_cores, _FULL * _MOST_CORES)
