"""Cepstral mean and variance normalisation, for the utterances of one speaker in turn."""

import math
import re

import numpy as np

from bridge.errors import InputError
from bridge.features.options import CmvnOptions
from bridge.kaldi.cmvn import VARIANCE_FLOOR
from bridge.kaldi.objects import Array


class SpeakerCmvn:
    """Normalises by all of a speaker's frames so far, those of the utterance itself included."""

    def __init__(self, options: CmvnOptions, dim: int) -> None:
        if not re.fullmatch(r"([0-9]+(:[0-9]+)*)?", options.skip_dims):
            raise InputError(f"--skip-dims is {options.skip_dims!r}: expected columns such as 13:14:15")
        self._options = options
        self._is_normalised = ~np.isin(np.arange(dim), [int(d) for d in options.skip_dims.split(":") if d])
        self._speaker = np.zeros(1 + dim * (1 + options.norm_vars))

    def apply(self, features: Array) -> Array:
        """The next utterance, normalised."""
        self._speaker += self._moments(features).sum(axis=0)
        return self._normalised(features, self._speaker[None])

    def extend(self, features: Array, is_sound: Array) -> Array:
        """The next frames of a stream, normalised. Those that are digital silence would only spoil the statistics."""
        moments = self._moments(features)
        self._speaker += moments[is_sound].sum(axis=0)
        return self._normalised(features, self._speaker[None] if self._speaker[0] else moments)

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

    def apply(self, features: Array) -> Array:
        """The next utterance, normalised."""
        moments = self._moments(features)
        result = self._normalised(features, self._window_sums(moments, 0))
        self._speaker += moments.sum(axis=0)
        if self._speaker[0] > self._remembered_frames:
            self._speaker *= self._remembered_frames / self._speaker[0]
        return result

    def extend(self, features: Array, is_sound: Array | None = None) -> Array:
        """The next frames of a stream, normalised as if it were one utterance. As in Kaldi, silence counts."""
        moments, done = np.concatenate([self._recent, self._moments(features)]), len(self._recent)
        self._recent = moments[-self._options.cmn_window :]
        return self._normalised(features, self._window_sums(moments, done))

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
