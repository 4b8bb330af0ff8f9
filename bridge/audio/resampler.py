"""Bring audio to the rate that a model takes."""

import numpy as np
import soxr

from bridge.arrays import Array
from bridge.audio.samples import check_range, check_rate


class Resampler:
    """Checks one channel's float32 samples, and brings them to another rate."""

    def __init__(self, rate: int, target_rate: int) -> None:
        check_rate(rate)
        self.rate = rate
        self._stream = soxr.ResampleStream(rate, target_rate, 1) if rate != target_rate else None

    def push(self, samples: Array) -> Array:
        """What the next `samples` complete."""
        check_range(samples)
        return np.asarray(self._stream.resample_chunk(np.ascontiguousarray(samples))) if self._stream else samples

    def whole(self, samples: Array) -> Array:
        """The last samples, or all of a recording at once."""
        return np.concatenate([self.push(samples), self.finish()])

    def finish(self) -> Array:
        """What the filter still holds."""
        nothing = np.empty(0, np.float32)
        return np.asarray(self._stream.resample_chunk(nothing, last=True)) if self._stream else nothing
