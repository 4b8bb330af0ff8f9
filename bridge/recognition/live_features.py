"""From a live stream's samples to the network's input, in fixed steps, so that packet sizes change nothing."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from bridge.arrays import Array
from bridge.features.ivector import LiveIvectors
from bridge.features.pauses import SILENT_POWER
from bridge.frames.context import ContextWindow
from bridge.system.feature_pipeline import FeaturePipeline

# The first step is this long, so that the first words have a mean and an i-vector that say something of the speaker.
_FIRST_STEP_SECONDS = 1.0


class InputStep(NamedTuple):
    """The network's next frames, and the newest i-vector."""

    frames: Array
    ivector: Array | None
    is_last: bool


class LiveFeatures:
    """One stream's features, CMVN, deltas and i-vectors."""

    def __init__(self, pipeline: FeaturePipeline, step_frames: int) -> None:
        self._spectrum, self._context = pipeline.local_spectrum(), pipeline.context
        self._normalisers, self._pauses = pipeline.normalisers(), pipeline.pause_finder()
        self.ivectors = LiveIvectors(pipeline.extractor) if pipeline.extractor else None
        self._step = step_frames * self._spectrum.shift
        self._first_step = max(round(_FIRST_STEP_SECONDS * self._spectrum.rate / self._step), 2) * self._step
        self._has_sound = self._has_begun = False
        self._noise = np.random.RandomState(0)
        needs_speech = not all(normaliser.knows_speaker for normaliser in self._normalisers)
        self._opening = pipeline.pause_finder() if needs_speech else None
        self.restart()

    def restart(self) -> None:
        """After a last step, take more audio of the same speaker."""
        shift, reach = self._spectrum.shift, self._context.reach if self._context else 0
        margin = -(-self._spectrum.length // shift) * shift
        self._samples, self._frame_window = ContextWindow(margin, margin, shift), ContextWindow(reach, reach)
        self._waiting, self._frames, self._judged = np.empty(0, np.float32), 0, 0
        self.skipped_seconds = 0.0
        """The time of the first frame, from the start or the restart."""

    def push(self, samples: Array, *, is_last: bool) -> Iterator[InputStep]:
        """The steps that `samples` complete. Each is computed only when the one before has been used."""
        self._waiting = np.concatenate([self._waiting, samples])
        if not self._has_begun and not self._skip_opening(is_last):
            return
        while len(self._waiting) >= (size := self._step if self._has_begun else self._first_step):
            (step, self._waiting), self._has_begun = np.split(self._waiting, [size]), True
            yield self._compute(step, is_last=False)
        if is_last:
            self._has_begun |= bool(len(self._waiting))
            yield self._compute(self._waiting, is_last=True)

    def _skip_opening(self, is_last: bool) -> bool:
        """Drop the silence that a stream begins with, but for a step of it: it gives nothing to adapt to.

        That is digital silence and, for a model that would take it for the speaker, steady noise. Returns whether
        what is left is known to be the start.
        """
        step = self._step
        while not self._has_sound and len(ahead := self._waiting[: 2 * step]) >= (1 if is_last else 2 * step):
            self._has_sound = bool(ahead.var() > SILENT_POWER)
            self._skip(0 if self._has_sound else step)
        while self._has_sound and self._opening and len(self._waiting) >= self._judged + step:
            heard = self._opening.push(self._waiting[self._judged :], step // self._spectrum.shift, is_last=False)
            self._judged += step
            if self._opening.is_in_pause:
                self._skip(self._judged - step)
            elif heard.settled:
                self._opening = None
        if is_last and self._opening and self._opening.is_in_pause:
            self._skip(self._judged)
        return is_last or not self._opening

    def _skip(self, samples: int) -> None:
        self._waiting, self._judged = self._waiting[samples:], max(self._judged - samples, 0)
        self.skipped_seconds += samples / self._spectrum.rate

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
