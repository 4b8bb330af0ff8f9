"""Tell long pauses from speech by loudness alone, so that a speaker's statistics do not describe the room."""

from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from bridge.arrays import Array

SILENT_POWER = (1.5 / 32768) ** 2
"""No more than 16-bit dither: digital silence."""

# A shorter pause is part of speech, and was in the statistics that the model was trained with. So are the edges.
_PAUSE_SECONDS, _EDGE_SECONDS = 1.0, 0.35
_SMOOTHING_SECONDS = 0.05
# Speech rises and falls by more than this each second. Clicks and dropouts are left out of the measure.
_STEADY_DECIBELS, _LEFT_OUT_SHARE = 6.0, 0.08
# What is this far below the speaker is background, steady or not. A loud speaker is slowly forgotten.
_FAINT_DECIBELS, _FORGOTTEN_A_SECOND = 22.0, 0.1
# Noise is quiet if it stays within 6 dB of its usual power, and below -50 dBFS. Nothing can be heard in that.
_QUIET_RATIO, LOUDEST_QUIET = 4.0, 1e-5


def frame_powers(samples: Array, shift: int) -> Array:
    """The power of each `shift` samples. Differences leave out hum and rumble, which are no part of the features."""
    hops = samples.reshape(-1, shift)
    changes = hops[:, 1:] - hops[:, :-1]
    return np.asarray(np.einsum("ij,ij->i", changes, changes) / (2 * shift))


def quiet_ceiling(usual_power: float) -> float:
    """The most power that a frame may have, and still be only the quiet background that has that usual power."""
    return max(min(_QUIET_RATIO * usual_power, LOUDEST_QUIET), SILENT_POWER)


class SpeechFrames(NamedTuple):
    """Which frames are to count: those that were unsettled so far, and then the new ones."""

    counts: Array
    settled: int
    """How many of them will not be judged again."""


class PauseFinder:
    """Finds the pauses of one speaker's audio as it arrives."""

    def __init__(self, rate: int, shift: int) -> None:
        self._shift, self._forgotten = shift, _FORGOTTEN_A_SECOND * shift / rate
        self._window, self._edge, self._smoothing = (
            max(round(seconds * rate / shift), 1) for seconds in (_PAUSE_SECONDS, _EDGE_SECONDS, _SMOOTHING_SECONDS)
        )
        self._speaker = -np.inf
        self._powers, self._counts = np.empty(0), np.empty(0, bool)
        self.is_in_pause = False
        """Whether the last second was one."""

    def push(self, samples: Array, frames: int, *, is_last: bool) -> SpeechFrames:
        """Judge that many more frames, which begin with `samples`. After the last, another stretch may begin."""
        hops = np.pad(samples, (0, max(frames * self._shift - len(samples), 0)))[: frames * self._shift]
        powers, unsettled = 2 * frame_powers(hops, self._shift), len(self._counts)
        powers, counts = np.append(self._powers, powers), np.append(self._counts, np.ones(frames, bool))
        is_pause = self._pauses(powers, frames)
        if len(is_pause):
            inner = np.ones(max(self._window - 2 * self._edge, 1))
            covered = np.flatnonzero(np.convolve(is_pause, inner)) + self._edge
            counts[covered[covered < len(counts)]] = False
            # A pause has no edge where there is no speech beside it.
            counts[: self._edge] &= not (is_pause[0] and not unsettled)
            counts[-self._edge :] &= not (is_pause[-1] and is_last)
            self.is_in_pause = bool(is_pause[-1])
        settled = len(counts) if is_last else max(len(counts) - self._window + 1, 0)
        self._powers, self._counts = powers[settled:], counts[settled:]
        return SpeechFrames(counts, settled)

    def _pauses(self, powers: Array, new: int) -> Array:
        """For each whole window of frames, whether it is a pause."""
        if len(powers) < self._window:
            return np.empty(0, bool)
        padded = np.pad(powers, (self._smoothing - 1, 0), mode="edge")
        levels = 10 * np.log10(np.maximum(sliding_window_view(padded, self._smoothing).mean(axis=1), SILENT_POWER))
        left_out = int(self._window * _LEFT_OUT_SHARE)
        ranked = np.sort(sliding_window_view(levels.astype(np.float32), self._window), axis=1)
        low, high = ranked[:, left_out], ranked[:, -1 - left_out]
        is_steady = high - low < _STEADY_DECIBELS
        # A bang is too short to lift a quarter of a window, and a beep is steady.
        voiced = np.where(is_steady, -np.inf, ranked[:, self._window * 3 // 4])
        self._speaker = max(self._speaker - new * self._forgotten, float(voiced.max()))
        return np.asarray(is_steady | (high < self._speaker - _FAINT_DECIBELS))
