"""The i-vectors of a live stream, which learn the speaker as the audio arrives."""

import numpy as np
from numpy import float32

from bridge.arrays import Array
from bridge.features.ivector import ONLINE_STEPS, IvectorExtractor, SpeakerIvectors, weighted
from bridge.features.ivector_loops import Posteriors
from bridge.frames.context import ContextWindow

# A few more frames hardly move an i-vector that knows many. So they wait until they are this share, or this many.
_NEW_SHARE, _MOST_WAITING = 0.25, 192


class LiveIvectors(SpeakerIvectors):
    """One stream's i-vector. A frame counts in full until the search has settled whether it is a pause."""

    def __init__(self, extractor: IvectorExtractor) -> None:
        super().__init__(extractor)
        self._context = extractor.splice.left_context, extractor.splice.right_context
        self._window = ContextWindow(*self._context)
        self._waiting: list[Array] = []
        self._unsettled = self.posteriors(np.empty((0, extractor.input_dim), float32))
        """The frames that are in the statistics, and whose weights may yet fall."""
        self._weights: list[float] = []
        self._weightless = 0
        """How many of the frames so far have not been given a weight."""
        self._patience = 0.0
        self.ivector = np.zeros((1, extractor.dim), float32)
        """[1, I], as of the last update."""

    def is_due(self, frames: int) -> bool:
        """Whether `update` should follow, once that many more frames have been pushed."""
        return sum(map(len, self._waiting)) + frames >= self._patience

    def push(self, features: Array) -> None:
        """Take the next frames."""
        self._waiting.append(features[:, : self._extractor.input_dim])
        self._weightless += len(features)

    def settle(self, frames: int, weight: float) -> None:
        """Fix the weight of that many of the oldest frames that have none."""
        self._weights += [weight] * (count := min(frames, self._weightless))
        self._weightless -= count

    def update(self, *, is_last: bool) -> None:
        """Have `ivector` know all the frames and weights so far. After the last, the speaker may go on anew."""
        frames = self._unsettled_and_waiting(is_last)
        changes = np.ones(count := len(frames.frames), float32)
        settled = min(len(self._weights), count)
        changes[:settled], self._weights = self._weights[:settled], self._weights[settled:]
        changes[: len(self._unsettled.frames)] -= 1
        self.ivector, _ = self._gather(
            weighted(frames, changes), np.array([count]), ONLINE_STEPS, self._stats, self.ivector
        )
        self._unsettled = Posteriors(*(array[settled:] for array in frames))
        self._unsettled.weights[:] *= self._forget(float(self._unsettled.weights.sum()))
        known = float(self._stats.frames[0] - self._unsettled.weights.sum()) / self._extractor.options.posterior_scale
        self._patience = min(_NEW_SHARE * known, _MOST_WAITING)

    def _unsettled_and_waiting(self, is_last: bool) -> Posteriors:
        features, self._waiting = np.concatenate(self._waiting), []
        window, new = self._window.push(np.stack([features, self._cmvn.extend(features)], axis=1), is_last=is_last)
        if is_last:
            self._window = ContextWindow(*self._context)
        pairs = zip(self._unsettled, self._extractor.posteriors(window[:, 0], window[:, 1]), strict=True)
        return Posteriors(*(np.concatenate([held, found[new]]) for held, found in pairs))
