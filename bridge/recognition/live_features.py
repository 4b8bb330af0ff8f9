"""From a live stream's samples to the network's input, in fixed steps, so that packet sizes change nothing."""

import math
from collections import deque
from collections.abc import Generator, Iterator
from typing import NamedTuple

import numpy as np

from bridge.arrays import Array
from bridge.features.ivector import LiveIvectors
from bridge.features.pauses import SILENT_POWER, frame_powers, quiet_ceiling
from bridge.frames.context import ContextWindow
from bridge.system.feature_pipeline import FeaturePipeline

# A model with speaker CMVN waits this long for its first step, so that its first words have a mean to go by.
_FIRST_MEAN_SECONDS = 1.0
# A pause is left out once it has been quiet for this long.
_QUIET_SECONDS = 1.2


class LeftOut(NamedTuple):
    """Silence that the network is spared."""

    seconds: float


class InputStep(NamedTuple):
    """The network's next frames, and the newest i-vector."""

    frames: Array
    ivector: Array | None
    is_last: bool


class LiveFeatures:
    """One stream's features, CMVN, deltas and i-vectors."""

    def __init__(self, pipeline: FeaturePipeline, step_frames: int, lookahead: int) -> None:
        """Each step ends just as the network, which needs `lookahead` frames to the right, can take one of its own."""
        self._spectrum, self._context = pipeline.local_spectrum(), pipeline.context
        self._normalisers, self._pauses = pipeline.normalisers(), pipeline.pause_finder()
        self.ivectors = LiveIvectors(pipeline.extractor) if pipeline.extractor else None
        self._step = step_frames * self._spectrum.shift
        self._lookahead, self._has_sound, self._has_begun = lookahead, False, False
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
        self._powers.clear()
        self.skipped_seconds = 0.0
        """The silence that has been left out since the start or the restart."""

    def push(self, samples: Array, *, is_last: bool) -> Iterator[InputStep | LeftOut]:
        """The steps that `samples` complete. Each is computed only when the one before has been used."""
        self._waiting = np.concatenate([self._waiting, samples])
        if not self._has_begun:
            if not (yield from self._skip_opening(is_last)):
                return
            self._next_step += max(self._least_first - self._next_step, 0) // self._step * self._step
        while len(self._waiting) >= (size := self._next_step):
            if self.is_idle and self._is_quiet(size):
                if len(self._waiting) < 2 * size:  # the step before a sound is kept, since the sound may begin in it
                    break
                if self._is_quiet(2 * size):
                    yield self._skip(size)
                    continue
            step, self._waiting = self._waiting[:size], self._waiting[size:]
            self._has_begun, self._next_step = True, self._step
            self._powers.append(frame_powers(step[-self._step :], self._spectrum.shift))
            yield self._compute(step, is_last=False)
        if is_last:
            self._has_begun |= bool(len(self._waiting))
            yield self._compute(self._waiting, is_last=True)

    def _is_quiet(self, samples: int) -> bool:
        """Whether that many of the waiting samples, and the last second's, are one steady and faint noise."""
        if len(self._powers) != self._powers.maxlen:
            return False
        recent, ahead = np.concatenate(self._powers), frame_powers(self._waiting[:samples], self._spectrum.shift)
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

    def _compute(self, samples: Array, *, is_last: bool) -> InputStep:
        shift, spectrum = self._spectrum.shift, self._spectrum
        window, new = self._samples.push(samples, is_last=is_last)
        first, whole = new.start // shift, len(window) // shift * shift
        is_sound = np.append(window[:whole].reshape(-1, shift).var(axis=1) > SILENT_POWER, True)
        if not (is_sound.all() or spectrum.has_dither):
            # A network never saw digital silence, and hears words in it. So that gets the faintest noise.
            noise = self._noise.standard_normal(len(window)).astype(np.float32) / 32768
            window = window + noise * ~is_sound.repeat(shift)[: len(window)]
        features = spectrum.compute(window, self._frames - first)[first : None if is_last else new.stop // shift]
        self._frames += len(features)
        ivector = self.ivectors.push(features, is_last=is_last) if self.ivectors else None
        if self._pauses:
            speech = self._pauses.push(window[new.start :], len(features), is_last=is_last)
            speech.counts[len(speech.counts) - len(features) :] &= is_sound[first : first + len(features)]
            for normaliser in self._normalisers:
                features = normaliser.extend(features, speech)
        if self._context:
            window, new = self._frame_window.push(features, is_last=is_last)
            features = self._context.apply(window)[new]
        return InputStep(features, ivector, is_last)
