"""Arrays of samples: their checks, their scales, and the mix of their channels."""

from collections.abc import Iterator

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import ArrayLike

from bridge.arrays import Array
from bridge.errors import InputError

MOST_CHANNELS = 32
_BLOCK_SAMPLES = 1 << 16
_LOWEST_RATE, _HIGHEST_RATE = 1000, 768_000
# Float samples may overshoot 1. Far above that they are on another scale, and would give the wrong features.
_LOUDEST = 16.0
# A channel's polarity is judged for each window of this many samples, from it and the windows before it.
_WINDOW, _REMEMBERED_WINDOWS = 512, 64
_INVERTED_CORRELATION = -0.5


def check_rate(rate: float) -> None:
    """Refuse a rate that no recording has."""
    if not _LOWEST_RATE <= rate <= _HIGHEST_RATE:
        raise InputError(f"its rate is {rate} Hz: expected {_LOWEST_RATE} to {_HIGHEST_RATE}")


def check_range(samples: Array) -> None:
    """Refuse float samples that are not numbers, or are on another scale."""
    if not (peak := np.abs(samples).max(initial=0)) < _LOUDEST:
        raise InputError(f"expected samples between -1 and 1, found {peak:g}")


def as_channels(audio: ArrayLike) -> Array:
    """A program's array as [samples, channels], of int16 or floats."""
    samples = np.asarray(audio)
    if samples.dtype != np.int16 and samples.dtype.kind != "f":
        raise InputError(f"expected samples as int16 or floats, found {samples.dtype}")
    samples = samples[:, None] if samples.ndim == 1 else samples
    if samples.ndim != 2 or not 0 < samples.shape[1] <= MOST_CHANNELS:
        raise InputError(f"expected an array of [samples] or [samples, channels], found {list(samples.shape)}")
    return samples


def as_float(samples: Array) -> Array:
    """Samples of int16 or floats as float32 between -1 and 1."""
    return np.asarray(samples / np.float32(32768) if samples.dtype == np.int16 else samples, np.float32)


def as_blocks(audio: ArrayLike) -> Iterator[Array]:
    """A program's array in blocks of [samples, channels] float32, so that no copy of all of it is made."""
    samples = as_channels(audio)
    return (as_float(samples[start : start + _BLOCK_SAMPLES]) for start in range(0, len(samples), _BLOCK_SAMPLES))


def as_int16(samples: Array) -> Array:
    """Floats between -1 and 1 as 16-bit little-endian samples. Any beyond that are clipped."""
    return np.asarray(np.clip(np.rint(samples * 32768), -32768, 32767), "<i2")


class Mixer:
    """Mixes a recording's channels into one. A channel that is wired in reverse is turned round, or it would cancel.

    The result does not depend on how the samples arrive.
    """

    def __init__(self) -> None:
        self._held = np.empty((0, 0), np.float32)
        """[channels, samples]: the start of a window."""
        self._history = np.empty((2, 0, 0), np.float32)
        """For each channel and window: its power, and its product with the first channel."""

    def push(self, samples: Array) -> Array:
        """The mix that the next [samples, channels] float32 complete."""
        if samples.shape[1] != len(self._held):
            rest, self._held = self.finish(), np.empty((samples.shape[1], 0), np.float32)
            self._history = np.zeros((2, samples.shape[1], _REMEMBERED_WINDOWS - 1), np.float32)
            return np.concatenate([rest, self.push(samples)])
        if samples.shape[1] == 1:
            return samples[:, 0]
        channels = np.concatenate([self._held, np.ascontiguousarray(samples.T)], axis=1)
        whole, self._held = np.split(channels, [channels.shape[1] // _WINDOW * _WINDOW], axis=1)
        return self._mix(whole.reshape(len(whole), -1, _WINDOW))

    def finish(self) -> Array:
        """The mix of the last samples."""
        held, self._held = self._held, self._held[:, :0]
        return self._mix(held[:, None])

    def _mix(self, windows: Array) -> Array:
        """[channels, windows, samples] as [windows * samples]."""
        if not windows.size:
            return np.empty(0, np.float32)
        check_range(windows)
        sums, size = windows.sum(axis=2), windows.shape[2]
        powers = np.einsum("cws,cws->cw", windows, windows) - sums * sums / size
        products = np.einsum("cws,ws->cw", windows, windows[0]) - sums * sums[0] / size
        history = np.concatenate([self._history, [powers, products]], axis=2)
        self._history = history[:, :, 1 - _REMEMBERED_WINDOWS :]
        powers, products = sliding_window_view(history, _REMEMBERED_WINDOWS, axis=2).sum(axis=3)
        is_inverted = products < _INVERTED_CORRELATION * np.sqrt(np.abs(powers * powers[0]))
        is_inverted[0] = False
        if is_inverted.any():
            windows = np.where(is_inverted[:, :, None], -windows, windows)
        return np.asarray(windows.mean(axis=0).ravel())
