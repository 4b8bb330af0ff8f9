"""Cut an utterance into the pieces that are batched."""

import math
from collections.abc import Hashable, Iterator
from dataclasses import dataclass

import numpy as np

from bridge.errors import InputError
from bridge.forward.request import Matrix, Options, Utterance
from bridge.model.description import Chunking, Description

# Kaldi lets online i-vectors end this many frames early.
_IVECTOR_SHORTFALL = 50
_FRAMES_A_SECOND = 100


@dataclass(frozen=True, eq=False)
class Piece:
    """Frames of one utterance that are run together, context included."""

    features: Matrix
    keep: slice
    """The rows of the output that belong to the result."""
    shape: Hashable
    """Only pieces of equal `shape` may share a batch."""
    frames: int
    """Its size against a budget."""
    ivectors: Matrix | None = None
    extra_context: tuple[int, int] = (0, 0)


def duration_frames(rows: int, sample_rate: int) -> int:
    """The duration in 10 ms frames of that many frames or, with a `sample_rate`, samples."""
    return -(-rows * _FRAMES_A_SECOND // sample_rate) if sample_rate else rows


def frame_count(utterance: Utterance) -> int:
    """An utterance's duration in 10 ms frames, even if it is a waveform."""
    return duration_frames(len(utterance.features), utterance.sample_rate)


def cut(utterance: Utterance, description: Description, options: Options, step: int, longest: int) -> Iterator[Piece]:
    """Pieces whose kept rows, joined, are every `step`-th row of the whole utterance's output.

    Where the cuts cannot change the result, a piece has about `longest` frames at most.
    """
    if description.chunking:
        return _chunks(utterance, description, description.chunking, options, step, longest)
    if description.context:
        return _windows(utterance.features, description, step, longest)
    features = _scaled(utterance.features, description) if description.sample_rate else utterance.features
    if description.normalization:
        features = _normalized(features, axis=0 if description.normalization == "per_feature" else None)
    keep = slice(0, len(features) if description.origin == "nnet1" else None, step)
    return iter([Piece(features, keep, _shape(features, description), frame_count(utterance))])


def _shape(features: Matrix, description: Description) -> Hashable:
    if description.batching == "alone":
        return object()
    may_pad = description.batching == "padded" and len(features) >= description.shortest_padded
    return features.shape[1] if may_pad else features.shape


def _scaled(samples: Matrix, description: Description) -> Matrix:
    if description.waveform_scale == "standard":
        # The constant is that of wav2vec2's feature extractor.
        return np.asarray((samples - samples.mean()) / np.sqrt(samples.var() + 1e-7), np.float32)
    return samples * np.float32(32768) if description.waveform_scale == "int16" else samples


def _normalized(features: Matrix, axis: int | None) -> Matrix:
    """Features with zero mean and unit variance along `axis`, as sherpa-onnx makes them for a NeMo model."""
    return np.asarray((features - features.mean(axis, float)) / (features.std(axis, float) + 1e-5), np.float32)


def _even_size(frames: int, longest: int, unit: int) -> int:
    """A multiple of `unit` that cuts `frames` into pieces of about equal length."""
    return _round_up(-(-frames // -(-frames // longest)), unit)


def _round_up(value: int, unit: int) -> int:
    return -(-value // unit) * unit


def _windows(features: Matrix, description: Description, step: int, longest: int) -> Iterator[Piece]:
    """Overlapping pieces for a graph that gives a row for each frame and treats the edges itself."""
    left, right = description.context or (0, 0)
    size = _even_size(len(features), longest, step)
    for start in range(0, len(features), size):
        first, end = max(start - left, 0), min(start + size, len(features))
        rows = features[first : end + right]
        yield Piece(rows, slice(start - first, end - first, step), _shape(rows, description), len(rows))


def _chunks(
    utterance: Utterance, description: Description, chunking: Chunking, options: Options, step: int, longest: int
) -> Iterator[Piece]:
    """Kaldi's chunks for an nnet3 network, or longer ones where that gives the same result."""
    features, factor = utterance.features, description.subsampling * step
    unit = math.lcm(factor, chunking.modulus)
    size = chunk_size = _round_up(options.frames_per_chunk, unit)
    follows_ivectors = options.online_ivector_period and chunking.ivector_dim and not chunking.looped
    if not (chunking.sees_start or chunking.sees_end or follows_ivectors):
        size = _even_size(len(features), longest, unit)
    elif options.keep_state and not follows_ivectors:
        size = _round_up(len(features), unit)
    left, right = description.context or (0, 0)
    for first in range(0, len(features), size):
        last = (min(first + size, len(features)) - 1) // factor * factor
        before, after = options.extra_left_context, options.extra_right_context
        if first == 0 and options.extra_left_context_initial >= 0:
            before = options.extra_left_context_initial
        if first + size >= len(features) and options.extra_right_context_final >= 0:
            after = options.extra_right_context_final
        extra = (before * chunking.sees_start, after * chunking.sees_end)
        times = np.arange(first - left - extra[0], last + right + extra[1] + 1)
        rows = features.take(times, axis=0, mode="clip")
        if chunking.looped:
            ivectors = _looped_ivectors(utterance, times, chunk_size, right, options.online_ivector_period)
        else:
            ivectors = _ivector(utterance, (first + last) // 2, options.online_ivector_period)
        keep = slice(0, (last - first) // description.subsampling + 1, step)
        yield Piece(rows, keep, (_shape(rows, description), extra), len(rows), ivectors, extra)


def _ivector(utterance: Utterance, frame: int, period: int) -> Matrix | None:
    """[1, I]: the i-vector at `frame`."""
    if (ivectors := utterance.ivectors) is None or not period:
        return ivectors
    if (frame // period - (len(ivectors) - 1)) * period > _IVECTOR_SHORTFALL:
        raise InputError(
            f"{len(ivectors)} online i-vectors with period {period} do not reach frame {frame} "
            "(mismatched --online-ivector-period?)"
        )
    return ivectors.take([frame // period], axis=0, mode="clip")


def _looped_ivectors(
    utterance: Utterance, times: np.typing.NDArray[np.int64], chunk_size: int, right: int, period: int
) -> Matrix | None:
    """[T, I]: for each frame, the newest i-vector when it is first used, as in Kaldi's looped decoder."""
    if (ivectors := utterance.ivectors) is None:
        return None
    _ivector(utterance, len(utterance.features) - 1, period)
    first_use = np.maximum((times // chunk_size * chunk_size - right) // chunk_size, 0)
    newest = (first_use + 1) * chunk_size + right
    return np.asarray(ivectors.take(newest // period if period else 0 * newest, axis=0, mode="clip"))
