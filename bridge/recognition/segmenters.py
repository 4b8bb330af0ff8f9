"""Cut a recording into segments that are short enough to decode whole."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from bridge.arrays import Array
from bridge.features.pauses import LOUDEST_QUIET, SILENT_POWER, frame_powers, quiet_ceiling

_SHORTEST_SECONDS, _LONGEST_SECONDS = 4.0, 20.0
_PAUSE_SECONDS = 0.4
# A stretch this long with no more than 16-bit dither in it is left out, apart from a margin.
_SILENCE_SECONDS, _MARGIN_SECONDS = 1.0, 0.15
# So is a longer one of quiet noise, with a further margin, since the edges of words can hide in it.
_QUIET_SECONDS, _QUIET_MARGIN_SECONDS, _BACKGROUND_SHARE = 3.0, 0.15, 0.05


class Segment(NamedTuple):
    """Samples, and the place of the first in the recording."""

    start: int
    samples: Array

    def seconds(self, rate: int) -> tuple[float, float]:
        """Where it begins and ends."""
        return self.start / rate, (self.start + len(self.samples)) / rate


class Segmenter(Protocol):
    """Cuts one channel of float32 samples into segments."""

    def push(self, samples: Array) -> list[Segment]:
        """The segments that are now complete."""

    def finish(self) -> list[Segment]:
        """The remaining segments. More samples may follow."""


class GivenSegmenter:
    """Cuts only where its caller ends an utterance, as a decode does with those of a data folder."""

    def __init__(self, _rate: int, _step: int) -> None:
        self._start = 0
        self._pending: list[Array] = []

    def push(self, samples: Array) -> list[Segment]:
        self._pending.append(samples.copy())
        return []

    def finish(self) -> list[Segment]:
        segment = Segment(self._start, np.concatenate(self._pending))
        self._start += len(segment.samples)
        self._pending = []
        return [segment]


class PauseSegmenter:
    """Cuts at the quietest pause within each 20 s. The cuts depend on the samples, not on how they arrive."""

    def __init__(self, rate: int, step: int) -> None:
        """Every cut is at a multiple of `step` samples, which keeps the network's frames on one grid."""
        self._step, self._steps_a_second = step, rate / step
        self._start, self._pending = 0, np.empty(0, np.float32)

    def push(self, samples: Array) -> list[Segment]:
        self._pending = np.concatenate([self._pending, samples])
        return self._cut_while_longer(self._steps(_LONGEST_SECONDS) * self._step)

    def finish(self) -> list[Segment]:
        return self._cut_while_longer(0)

    def _steps(self, seconds: float) -> int:
        return max(round(seconds * self._steps_a_second), 1)

    def _cut_while_longer(self, least: int) -> list[Segment]:
        segments = []
        while len(self._pending) > least:
            end, resume = self._next_cut()
            if end:
                segments.append(Segment(self._start, self._pending[:end]))
            self._start, self._pending = self._start + resume, self._pending[resume:]
        return segments

    def _next_cut(self) -> tuple[int, int]:
        """Where the next segment ends, which may be 0, and where the one after may begin."""
        step, longest, margin = self._step, self._steps(_LONGEST_SECONDS), self._steps(_MARGIN_SECONDS)
        is_last, count = len(self._pending) <= longest * step, min(len(self._pending) // step, longest)
        power = self._pending[: count * step].reshape(count, step).var(axis=1)
        sounds = np.flatnonzero((power > SILENT_POWER) & ~(self._long_pauses(count) & (power <= LOUDEST_QUIET)))
        if not len(sounds):
            return 0, len(self._pending) if is_last else (count - self._steps(_SILENCE_SECONDS) - 1) * step
        edges = np.concatenate([[-1], sounds, [count]])
        if len(gaps := np.flatnonzero(np.diff(edges) > self._steps(_SILENCE_SECONDS))):
            before, after = edges[gaps[0] : gaps[0] + 2].tolist()
            if before < 0:
                return 0, (after - margin) * step
            return (before + 1 + margin) * step, (before + 1 + margin) * step
        if is_last:
            return len(self._pending), len(self._pending)
        pause, first = self._steps(_PAUSE_SECONDS), self._steps(_SHORTEST_SECONDS)
        loudness = sliding_window_view(power[first : count - self._steps(_SILENCE_SECONDS)], pause).sum(axis=1)
        cut = (first + int(loudness.argmin()) + pause // 2) * step
        return cut, cut

    def _long_pauses(self, count: int) -> Array:
        """For each of that many steps, whether it is well within a long stretch of quiet noise."""
        powers, is_pause = frame_powers(self._pending[: count * self._step], self._step), np.zeros(count, bool)
        if count > (least := self._steps(_QUIET_SECONDS)):
            sounds = np.flatnonzero(powers > quiet_ceiling(float(np.quantile(powers, _BACKGROUND_SHARE))))
            edges, margin = np.concatenate([[-1], sounds, [count]]), self._steps(_QUIET_MARGIN_SECONDS)
            for gap in np.flatnonzero(np.diff(edges) > least):
                before, after = edges[gap : gap + 2].tolist()
                is_pause[before + 1 + margin * (before >= 0) : after - margin * (after < count)] = True
        return is_pause


SEGMENTERS: dict[str, Callable[[int, int], Segmenter]] = {"pauses": PauseSegmenter, "given": GivenSegmenter}
