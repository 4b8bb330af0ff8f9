"""The nnet1 components that convolve or pool across the columns of a frame."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from bridge.importer.graph_builder import MAX_TABLE, check_limit, floats
from bridge.importer.nnet1.layer import Body, Layer


def _sizes(body: Body, *names: str) -> list[int]:
    sizes = []
    for name in names:
        body.reader.expect(f"<{name}>")
        sizes.append(body.reader.integer())
    body.require(min(sizes) > 0 and max(sizes) <= body.input_dim, f"{', '.join(names)} within its input")
    return sizes


def _convolution(body: Body) -> Layer:
    width, step, stride = _sizes(body, "PatchDim", "PatchStep", "PatchStride")
    body.require(width <= stride and body.input_dim % stride == 0, "patches that fit its input")
    within = (np.arange(0, body.input_dim, stride)[:, None] + np.arange(width)).ravel()
    check_limit(MAX_TABLE, len(within) * ((stride - width) // step + 1), "taps")
    patches = np.arange(0, stride - width + 1, step)[:, None] + within
    body.require(body.output_dim % len(patches) == 0, "the same number of outputs for each patch")
    body.settings("LearnRateCoef", "BiasLearnRateCoef", "MaxNorm", until="<Filters>")
    filters = body.array(body.output_dim // len(patches), len(within))
    body.reader.expect("<Bias>")
    bias = body.array(len(filters))
    return Layer(lambda g, x: g.regroup(g.affine(g.op("Gather", x, patches, axis=-1), filters, bias), -1))


def _pools(body: Body) -> NDArray[np.int64]:
    """[outputs, the columns that each one pools]"""
    size, step, stride = _sizes(body, "PoolSize", "PoolStep", "PoolStride")
    starts = np.arange(0, body.input_dim // stride - size + 1, step)
    body.require(len(starts) * stride == body.output_dim, "pools that give its outputs")
    check_limit(MAX_TABLE, body.output_dim * size, "taps")
    return (starts[:, None] * stride + np.arange(stride)).reshape(-1, 1) + np.arange(size) * stride


def _max_pooling(body: Body) -> Layer:
    pools = _pools(body)
    return Layer(lambda g, x: g.max_of_columns(x, pools))


def _average_pooling(body: Body) -> Layer:
    pools = _pools(body)
    return Layer(lambda g, x: g.op("Mul", g.sum(g.op("Gather", x, pools, axis=-1)), floats(1 / pools.shape[1])))


def _frame_pooling(body: Body) -> Layer:
    (dim,) = _sizes(body, "FeatureDim")
    body.settings("LearnRateCoef", until="<Normalize>")
    body.reader.peek()
    body.reader.read(1)  # T or F; it matters only in training
    body.reader.expect("<FrameOffset>")
    offsets = body.reader.integers()
    body.require(len(offsets) * dim == body.output_dim and body.input_dim % dim == 0, "whole frames")
    body.reader.expect("<FrameWeight>")
    check_limit(MAX_TABLE, len(offsets) * body.input_dim // dim, "taps")
    mixing = np.zeros((len(offsets), body.input_dim // dim), np.float32)
    for row, offset in zip(mixing, offsets, strict=True):
        weights = body.reader.array(1)
        body.require(0 <= offset <= len(row) - len(weights), "pools within its input")
        row[offset : offset + len(weights)] = weights
    return Layer(lambda g, x: g.regroup(g.op("MatMul", mixing, g.regroup(x, -1, dim)), -1))


COMPONENTS: dict[str, Callable[[Body], Layer]] = {
    "AveragePoolingComponent": _average_pooling,
    "ConvolutionalComponent": _convolution,
    "FramePoolingComponent": _frame_pooling,
    "MaxPoolingComponent": _max_pooling,
}
