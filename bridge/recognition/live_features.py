"""From a live stream's samples to the network's input, in fixed steps, so that packet sizes change nothing."""

import math
from collections import deque
from collections.abc import Generator, Iterator
from typing import NamedTuple

import numpy as np

from bridge.arrays import Array
from bridge.features.live_ivectors import LiveIvectors
from bridge.features.pauses import LOUDEST_QUIET, SILENT_POWER, frame_powers, quiet_ceiling
from bridge.forward.request import NetworkInput
from bridge.frames.context import ContextWindow
from bridge.system.feature_pipeline import FeaturePipeline

# A model with speaker CMVN waits this long for its first step, so that its first words have a mean to go by.
_FIRST_MEAN_SECONDS = 1.0
# A pause is left out once it has been quiet for this long.
_QUIET_SECONDS = 1.2
# The network is no faster for more steps at a time than this.
_MOST_STEPS_AT_ONCE = 8


class LeftOut(NamedTuple):
    """Silence that the network is spared."""

    seconds: float


class LiveFeatures:
    """One stream's features, CMVN, deltas and i-vectors."""

    def __init__(self, pipeline: FeaturePipeline, step_frames: int, lookahead: int) -> None:
        """Each step ends just as the network, which needs `lookahead` frames to the right, can take one of its own."""
        self._spectrum, self._context = pipeline.local_spectrum(), pipeline.context
        self._normalisers, self._pauses = pipeline.normalisers(), pipeline.pause_finder()
        self.ivectors = LiveIvectors(pipeline.extractor) if pipeline.extractor else None
        self._step = step_frames * self._spectrum.shift
        self._step_frames, self._lookahead, self._has_sound, self._has_begun = step_frames, lookahead, False, False
        self._powers: deque[Array] = deque(maxlen=math.ceil(_QUIET_SECONDS * self._spectrum.rate / self._step))
        self.is_idle = False
        """Whether the search hears only silence, so that more of the same may be left out."""
        self._noise = np.random.RandomState(0)
        needs_speech = not all(normaliser.knows_speaker for normaliser in self._normalisers)
        self._opening = pipeline.pause_finder() if needs_speech else None
        self._least_first = int(_FIRST_MEAN_SECONDS * self._spectrum.rate) * needs_speech
        self.restart()

    def restart(self) -> None:
        """After a last step, take more audio of the same speaker."""
        shift, reach = self._spectrum.shift, self._context.reach if self._context else 0
        margin = -(-self._spectrum.length // shift) * shift
        self._samples, self._frame_window = ContextWindow(margin, margin, shift), ContextWindow(reach, reach)
        self._waiting, self._frames, self._judged = np.empty(0, np.float32), 0, 0
        self._next_step = (self._lookahead + reach) * shift + margin + self._step
        self._pushed = 0
        self._powers.clear()
        self.skipped_seconds = 0.0
        """The silence that has been left out since the start or the restart."""

    @property
    def next_step_seconds(self) -> float:
        """The audio since the start or the restart that the next step needs, at least."""
        return (self._pushed - len(self._waiting) + self._next_step * self._has_begun) / self._spectrum.rate

    def push(self, samples: Array, *, is_last: bool) -> Iterator[list[NetworkInput] | LeftOut]:
        """The steps that `samples` complete, some at a time. Each list must be searched before the next is asked for.

        A list ends wherever the next step depends on what the search has heard, so the grouping changes nothing.
        """
        self._waiting, self._pushed = np.concatenate([self._waiting, samples]), self._pushed + len(samples)
        if not self._has_begun:
            if not (yield from self._skip_opening(is_last)):
                return
            self._next_step += max(self._least_first - self._next_step, 0) // self._step * self._step
        steps: list[NetworkInput] = []
        while len(self._waiting) >= (size := self._next_step):
            is_quiet, adapts = self._is_quiet(size), bool(self.ivectors and self.ivectors.is_due(self._step_frames))
            if steps and (is_quiet or adapts or len(steps) == _MOST_STEPS_AT_ONCE):
                yield steps
                steps = []
            if is_quiet and self.is_idle:
                if len(self._waiting) < 2 * size:  # the step before a sound is kept, since the sound may begin in it
                    break
                if self._is_quiet(2 * size):
                    yield self._skip(size)
                    continue
            step, self._waiting = self._waiting[:size], self._waiting[size:]
            self._has_begun, self._next_step = True, self._step
            self._powers.append(frame_powers(step[-self._step :], self._spectrum.shift))
            steps.append(self._compute(step, adapts=adapts, is_last=False))
        if steps:
            yield steps
        if is_last:
            self._has_begun |= bool(len(self._waiting))
            yield [self._compute(self._waiting, adapts=True, is_last=True)]

    def _is_quiet(self, samples: int) -> bool:
        """Whether that many of the waiting samples, and the last second's, are one steady and faint noise."""
        if len(self._powers) != self._powers.maxlen or (recent := np.concatenate(self._powers)).max() > LOUDEST_QUIET:
            return False
        ahead = frame_powers(self._waiting[:samples], self._spectrum.shift)
        return bool(max(recent.max(), ahead.max()) <= quiet_ceiling(float(np.median(recent))))

    def _skip_opening(self, is_last: bool) -> Generator[LeftOut, None, bool]:
        """Drop the silence that a stream begins with, but for a step of it: it gives nothing to adapt to.

        That is digital silence and, for a model that would take it for the speaker, steady noise. Returns whether
        what is left is known to be the start.
        """
        step = self._step
        while not self._has_sound and len(ahead := self._waiting[: 2 * step]) >= (1 if is_last else 2 * step):
            self._has_sound = bool(ahead.var() > SILENT_POWER)
            yield from () if self._has_sound else [self._skip(min(step, len(ahead)))]
        while self._has_sound and self._opening and len(self._waiting) >= self._judged + step:
            heard = self._opening.push(self._waiting[self._judged :], step // self._spectrum.shift, is_last=False)
            self._judged += step
            if self._opening.is_in_pause:
                yield self._skip(self._judged - step)
            elif heard.settled:
                self._opening = None
        if is_last and self._opening and self._opening.is_in_pause:
            yield self._skip(self._judged)
        return is_last or not self._opening

    def _skip(self, samples: int) -> LeftOut:
        self._waiting, self._judged = self._waiting[samples:], max(self._judged - samples, 0)
        self.skipped_seconds += samples / self._spectrum.rate
        return LeftOut(samples / self._spectrum.rate)

    def _compute(self, samples: Array, *, adapts: bool, is_last: bool) -> NetworkInput:
        shift, spectrum = self._spectrum.shift, self._spectrum
        window, new = self._samples.push(samples, is_last=is_last)
        first = new.start // shift
        is_sound = _are_sound(window, shift) if self._pauses or not spectrum.has_dither else np.empty(0, bool)
        if not (spectrum.has_dither or is_sound.all()):
            # A network never saw digital silence, and hears words in it. So that gets the faintest noise.
            noise = self._noise.standard_normal(len(window)).astype(np.float32) / 32768
            window = window + noise * ~is_sound.repeat(shift)[: len(window)]
        features = spectrum.compute(window, self._frames - first)[first : None if is_last else new.stop // shift]
        self._frames += len(features)
        if self.ivectors:
            self.ivectors.push(features)
            if adapts:
                self.ivectors.update(is_last=is_last)
        if self._pauses:
            speech = self._pauses.push(window[new.start :], len(features), is_last=is_last)
            speech.counts[len(speech.counts) - len(features) :] &= is_sound[first : first + len(features)]
            for normaliser in self._normalisers:
                features = normaliser.extend(features, speech)
        if self._context:
            window, new = self._frame_window.push(features, is_last=is_last)
            features = self._context.apply(window)[new]
        return NetworkInput(features, self.ivectors.ivector if self.ivectors else None, is_last)


def _are_sound(samples: Array, shift: int) -> Array:
    """For each `shift` samples, whether they are more than digital silence. A last, shorter stretch counts as sound."""
    return np.append(samples[: len(samples) // shift * shift].reshape(-1, shift).var(axis=1) > SILENT_POWER, True)
