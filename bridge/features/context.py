"""Features made of neighbouring frames. The first and last frames stand in for those beyond the edges."""

from pathlib import Path

import numpy as np

from bridge.arrays import Array
from bridge.blas import product
from bridge.errors import InputError
from bridge.features.options import DeltaOptions, SpliceOptions
from bridge.kaldi.objects import checked_parameters, open_object

_MOST_CONTEXT = 100


def neighbours(features: Array, left: int, right: int) -> Array:
    """[T, left + 1 + right, D]: each frame among its neighbours."""
    if not 0 <= min(left, right) <= max(left, right) <= _MOST_CONTEXT:
        raise InputError(f"expected 0 to {_MOST_CONTEXT} frames of context on each side, found {left} and {right}")
    return features.take(np.arange(len(features))[:, None] + np.arange(-left, right + 1), axis=0, mode="clip")


class Deltas:
    """Appends derivatives to features, as add-deltas does."""

    def __init__(self, options: DeltaOptions) -> None:
        self._options, self.reach = options, options.delta_order * options.delta_window
        if options.delta_window < 1 or not 0 <= self.reach <= _MOST_CONTEXT:
            raise InputError(f"expected --delta-order times --delta-window to be at most {_MOST_CONTEXT}")

    def apply(self, features: Array) -> Array:
        """The features, and then each of their derivatives."""
        features, window = features[:, : self._options.truncate or None], self._options.delta_window
        offsets, weights, parts = np.arange(-window, window + 1), np.ones(1), [features]
        for order in range(1, self._options.delta_order + 1):
            weights = np.convolve(weights, offsets / np.square(offsets).sum())
            parts.append(weights.astype(np.float32) @ neighbours(features, order * window, order * window))
        return np.hstack(parts)


class Lda:
    """Splices frames and multiplies them by a matrix, as splice-feats and transform-feats do."""

    def __init__(self, splice: SpliceOptions, path: Path, input_dim: int) -> None:
        self._context = splice.left_context, splice.right_context
        self.reach, spliced = max(self._context), input_dim * (sum(self._context) + 1)
        with open_object(path) as reader:
            matrix = checked_parameters(reader.array(2)).astype(np.float32)
            if (columns := matrix.shape[1]) not in (spliced, spliced + 1):
                raise InputError(f"it has {columns} columns, but spliced frames have {spliced}: expected them to agree")
        self._matrix, self._offset, self.dim = (
            matrix[:, :spliced].T.copy(),
            matrix[:, spliced:].sum(axis=1),
            len(matrix),
        )

    def apply(self, features: Array) -> Array:
        """A projected frame for each of `features`."""
        spliced = neighbours(features, *self._context).reshape(len(features), len(self._matrix))
        return np.asarray(product(spliced, self._matrix) + self._offset)
