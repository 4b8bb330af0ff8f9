"""Cepstral mean and variance normalisation, for the utterances of one speaker in turn."""

import math
import re

import numpy as np

from bridge.arrays import Array
from bridge.errors import InputError
from bridge.features.options import CmvnOptions
from bridge.features.pauses import SpeechFrames
from bridge.kaldi.cmvn import VARIANCE_FLOOR


class SpeakerCmvn:
    """Normalises by all of a speaker's frames so far, those of the utterance itself included."""

    def __init__(self, options: CmvnOptions, dim: int) -> None:
        if not re.fullmatch(r"([0-9]+(:[0-9]+)*)?", options.skip_dims):
            raise InputError(f"--skip-dims is {options.skip_dims!r}: expected columns such as 13:14:15")
        self._options = options
        self._is_normalised = ~np.isin(np.arange(dim), [int(d) for d in options.skip_dims.split(":") if d])
        self._speaker = np.zeros(1 + dim * (1 + options.norm_vars))
        self._unsettled = np.empty((0, len(self._speaker)))

    @property
    def knows_speaker(self) -> bool:
        """Whether there is anything to normalise a pause by, other than itself."""
        return bool(self._speaker[0])

    def apply(self, features: Array, counts: Array | None = None) -> Array:
        """The next utterance, normalised. If `counts` is given, only the frames that it marks are counted."""
        moments = self._moments(features)
        self._speaker += (moments if counts is None else moments[counts]).sum(axis=0)
        return self._normalised(features, self._speaker[None] if self._speaker[0] else moments)

    def count(self, features: Array) -> None:
        """Add an utterance to the statistics, for `as_kaldi`."""
        self._speaker += self._moments(features).sum(axis=0)

    def as_kaldi(self, features: Array) -> Array:
        """An utterance, normalised by the statistics as they are, and rounded as apply-cmvn rounds."""
        if not self._options.norm_means:
            return features
        count, (sums, squares) = self._speaker[0], np.split(self._speaker[1:], [features.shape[1]])
        scale, offset = np.ones(len(sums)), float(np.float32(-1 / count)) * sums
        if self._options.norm_vars:
            scale = np.maximum(squares / count - (sums / count) ** 2, VARIANCE_FLOOR) ** -0.5
            offset = -sums / count * scale
        return np.where(self._is_normalised, features * scale.astype(np.float32) + offset.astype(np.float32), features)

    def extend(self, features: Array, speech: SpeechFrames) -> Array:
        """The next frames of a stream, normalised. A frame counts until it turns out to be in a pause."""
        moments, (counts, settled) = self._unsettled_with(features, speech.settled), speech
        self._speaker += moments[:settled][counts[:settled]].sum(axis=0)
        sums = self._speaker + moments[settled:][counts[settled:]].sum(axis=0)
        return self._normalised(features, sums[None] if sums[0] else moments[len(moments) - len(features) :])

    def _unsettled_with(self, features: Array, settled: int) -> Array:
        """The moments of the unsettled frames and of `features`. All but the first `settled` are kept."""
        moments = np.concatenate([self._unsettled, self._moments(features)])
        self._unsettled = moments[settled:]
        return moments

    def _moments(self, features: Array) -> Array:
        """For each frame: a count of 1, its values and, if variances are needed, their squares."""
        squares = [np.square(features, dtype=float)] if self._options.norm_vars else []
        return np.hstack([np.ones((len(features), 1)), features, *squares])

    def _normalised(self, features: Array, sums: Array) -> Array:
        if not self._options.norm_means or not len(features):
            return features
        mean, square = np.split(sums[:, 1:] / sums[:, :1], [features.shape[1]], axis=1)
        result = features - mean
        if self._options.norm_vars:
            result /= np.sqrt(np.maximum(square - mean**2, VARIANCE_FLOOR))
        return np.where(self._is_normalised, result.astype(np.float32), features)


class OnlineCmvn(SpeakerCmvn):
    """Normalises each frame by a window of those up to it, filled up from the speaker's and the global statistics."""

    def __init__(self, options: CmvnOptions, global_stats: Array, remembered_frames: float = math.inf) -> None:
        super().__init__(options, global_stats.shape[1] - 1)
        if not 0 <= options.global_frames <= options.speaker_frames <= options.cmn_window or not options.cmn_window:
            raise InputError("expected --global-frames <= --speaker-frames <= --cmn-window")
        self._global = np.append(1, global_stats[:, :-1] / global_stats[0, -1])[: len(self._speaker)]
        self._remembered_frames = remembered_frames
        self._recent = np.empty((0, len(self._speaker)))

    @property
    def knows_speaker(self) -> bool:
        """Always, as the global statistics stand in."""
        return True

    def apply(self, features: Array, counts: Array | None = None) -> Array:
        """The next utterance, normalised. Only the frames that `counts` marks, if it is given, enter the window."""
        moments, counts = self._moments(features), np.ones(len(features), bool) if counts is None else counts
        result = self._normalised(features, self._sums_at(moments[counts], np.cumsum(counts)))
        self._speaker += moments[counts].sum(axis=0)
        if self._speaker[0] > self._remembered_frames:
            self._speaker *= self._remembered_frames / self._speaker[0]
        return result

    def extend(self, features: Array, speech: SpeechFrames | None = None) -> Array:
        """The next frames of a stream, normalised as if it were one utterance. Without `speech`, all count."""
        counts, settled = speech or (np.ones(len(features), bool), len(features))
        counted = np.concatenate([self._recent, self._unsettled_with(features, settled)[counts]])
        ends = len(self._recent) + np.cumsum(counts)[len(counts) - len(features) :]
        self._recent = counted[: len(self._recent) + counts[:settled].sum()][-self._options.cmn_window :]
        return self._normalised(features, self._sums_at(counted, ends))

    def _sums_at(self, moments: Array, ends: Array) -> Array:
        """The statistics of the window that ends with the first `ends[i]` of `moments`, for each i."""
        if not len(moments) or not len(ends):
            return np.asarray(self._speaker if self._speaker[0] else self._global)[None]
        first = min(max(int(ends[0]) - 1, 0), self._options.cmn_window)
        return np.asarray(self._window_sums(moments, first)[np.maximum(ends - 1 - first, 0)])

    def _window_sums(self, moments: Array, first: int) -> Array:
        """The statistics for each of an utterance's frames from `first`, which lies within the first window."""
        options, earlier, window = self._options, self._speaker, self._options.cmn_window
        changes = moments[first:].copy()
        changes[window - first :] -= moments[:-window]
        sums = np.cumsum(changes, axis=0) + moments[:first].sum(axis=0)
        early = sums[: window - first]
        if earlier[0]:
            early += np.minimum(window - early[:, :1], min(options.speaker_frames, earlier[0])) * (earlier / earlier[0])
        early += np.minimum(window - early[:, :1], options.global_frames) * self._global
        return np.asarray(sums)
