"""Minibatches from Kaldi tables, for training the model that will be exported. It needs only numpy."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from bridge.errors import InputError
from bridge.frames.batches import Budget, sorted_batches
from bridge.kaldi.readers import read_alignments, read_matrices

# What PyTorch's cross-entropy ignores by default.
PADDING_LABEL = -100


@dataclass(frozen=True)
class FrameBatch:
    """A minibatch of N frames."""

    features: NDArray[np.float32]
    """[N, D]; with context, [N, W, D], or [N, W * D] if flattened."""
    labels: NDArray[np.int64]
    """[N]"""


@dataclass(frozen=True)
class SequenceBatch:
    """A minibatch of B utterances. Padding is zeros, labelled PADDING_LABEL."""

    keys: list[str]
    features: NDArray[np.float32]
    """[B, T, D]; if flattened, [sum of lengths, D] with no padding. With context, each row is spliced."""
    labels: NDArray[np.int64]
    """[B, T], or [sum of lengths]."""
    lengths: NDArray[np.int64]
    """[B]"""


class Corpus:
    """Features joined with their alignments by key, in memory.

    Order is SortaGrad's: epoch 0 goes by rising duration, and later epochs are shuffled from `seed`.
    `context` is the frames to the left and right; an utterance's first and last frames repeat, as in Kaldi.
    """

    def __init__(self, features: str, alignments: str, *, seed: int = 0) -> None:
        """Read the features and the alignments.

        Both are rspecifiers. They must have the same keys, in any order, and a label for each frame.
        """
        utterances = sorted(_join(features, alignments), key=lambda utterance: len(utterance[1]))
        self.keys = [key for key, _, _ in utterances]
        self.lengths = np.array([len(labels) for _, _, labels in utterances], np.int64)
        self.features: NDArray[np.float32] = np.concatenate([x for _, x, _ in utterances])
        self.labels: NDArray[np.int64] = np.concatenate([labels for _, _, labels in utterances], dtype=np.int64)
        self._ends = np.cumsum(self.lengths)
        self._seed = seed

    def frames(
        self, size: int, epoch: int = 0, *, context: tuple[int, int] = (0, 0), flatten: bool = False
    ) -> Iterator[FrameBatch]:
        """Every frame once, `size` at a time. Neighbouring frames are alike, so later epochs shuffle frames."""
        _check_sizes(size, context)
        order = self._order(len(self.labels), epoch)
        for start in range(0, len(order), size):
            rows = order[start : start + size]
            windows = self._windows(rows, context)
            is_flat = flatten or context == (0, 0)
            yield FrameBatch(windows.reshape(len(rows), -1) if is_flat else windows, self.labels[rows])

    def sequences(
        self,
        size: int,
        epoch: int = 0,
        *,
        max_frames: float = np.inf,
        context: tuple[int, int] = (0, 0),
        pad_to: int = 0,
        flatten: bool = False,
    ) -> Iterator[SequenceBatch]:
        """Every utterance once, in batches of like length: at most `size`, and `max_frames` with padding."""
        _check_sizes(size, context)
        if pad_to and (flatten or self.lengths[-1] > pad_to):
            longest = f"utterance {self.keys[-1]} has {self.lengths[-1]} frames"
            raise InputError(f"cannot pad to {pad_to}: {'flattening drops the padding' if flatten else longest}")
        batches = sorted_batches(np.maximum(self.lengths, pad_to).tolist(), Budget(max_frames, sequences=size))
        for batch in (batches[index] for index in self._order(len(batches), epoch)):
            lengths = self.lengths[batch]
            rows = np.arange(lengths.sum()) + np.repeat(self._ends[batch] - np.cumsum(lengths), lengths)
            features: NDArray[np.float32] = self._windows(rows, context).reshape(len(rows), -1)
            labels = self.labels[rows]
            if not flatten:
                is_real = np.arange(pad_to or lengths.max()) < lengths[:, None]
                padded = np.zeros((*is_real.shape, features.shape[1]), np.float32)
                padded_labels = np.full(is_real.shape, PADDING_LABEL, np.int64)
                padded[is_real], padded_labels[is_real] = features, labels
                features, labels = padded, padded_labels
            yield SequenceBatch([self.keys[i] for i in batch], features, labels, lengths)

    def _order(self, count: int, epoch: int) -> NDArray[np.int64]:
        return np.random.default_rng([self._seed, epoch]).permutation(count) if epoch else np.arange(count)

    def _windows(self, rows: NDArray[np.int64], context: tuple[int, int]) -> NDArray[np.float32]:
        owners = np.searchsorted(self._ends, rows, side="right")[:, None]
        around = rows[:, None] + np.arange(-context[0], context[1] + 1)
        first, last = self._ends[owners] - self.lengths[owners], self._ends[owners] - 1
        return np.asarray(self.features[np.clip(around, first, last)])


def _check_sizes(size: int, context: tuple[int, int]) -> None:
    if size < 1 or min(context) < 0:
        raise InputError(f"expected a size above 0 and no negative context, got {size} and {context}")


def _join(features: str, alignments: str) -> list[tuple[str, NDArray[np.float32], NDArray[np.int32]]]:
    labels: dict[str, NDArray[np.int32]] = {}
    for key, alignment in read_alignments(alignments):
        if labels.setdefault(key, alignment) is not alignment:
            raise InputError(f"{alignments}: key {key} appears twice")
    joined: dict[str, tuple[str, NDArray[np.float32], NDArray[np.int32]]] = {}
    dim = 0
    for key, x in read_matrices(features):
        dim = dim or x.shape[1]
        if key in joined or key not in labels:
            raise InputError(f"{features}: key {key} {'appears twice' if key in joined else f'is not in {alignments}'}")
        if not len(x) or x.shape != (len(labels[key]), dim):
            found = f"{features}: key {key} has {len(x)} frames of {x.shape[1]} columns"
            raise InputError(f"{found}: expected {dim} columns, and {len(labels[key])} frames as in {alignments}")
        joined[key] = key, x.astype(np.float32, copy=False), labels[key]
    if unused := [key for key in labels if key not in joined]:
        raise InputError(f"{alignments}: key {unused[0]} is not in {features} ({len(unused)} such keys)")
    if not joined:
        raise InputError(f"{features}: expected at least one utterance")
    return list(joined.values())
