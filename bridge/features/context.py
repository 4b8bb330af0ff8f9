"""Features made of neighbouring frames. The first and last frames stand in for those beyond the edges."""

import numpy as np

from bridge.arrays import Array
from bridge.errors import InputError
from bridge.features.options import DeltaOptions

_MOST_CONTEXT = 100


def neighbours(features: Array, left: int, right: int) -> Array:
    """[T, left + 1 + right, D]: each frame among its neighbours."""
    if not 0 <= min(left, right) <= max(left, right) <= _MOST_CONTEXT:
        raise InputError(f"expected 0 to {_MOST_CONTEXT} frames of context on each side, found {left} and {right}")
    return features.take(np.arange(len(features))[:, None] + np.arange(-left, right + 1), axis=0, mode="clip")


def add_deltas(features: Array, options: DeltaOptions) -> Array:
    """The features, and then each of their derivatives."""
    features, window = features[:, : options.truncate or None], options.delta_window
    if window < 1 or not 0 <= options.delta_order * window <= _MOST_CONTEXT:
        raise InputError(f"expected --delta-order times --delta-window to be at most {_MOST_CONTEXT}")
    offsets, weights, parts = np.arange(-window, window + 1), np.ones(1), [features]
    for order in range(1, options.delta_order + 1):
        weights = np.convolve(weights, offsets / np.square(offsets).sum())
        parts.append(weights.astype(np.float32) @ neighbours(features, order * window, order * window))
    return np.hstack(parts)
