"""The components that look through a window: convolutions, pooling and attention."""

import math

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from bridge.errors import InputError
from bridge.importer.graph_builder import MAX_OFFSET, MAX_PARTS, MAX_TABLE, GraphBuilder, check_limit, floats, ints
from bridge.importer.nnet3 import ir
from bridge.importer.nnet3.ir import Edge
from bridge.importer.nnet3.reader import Component

_YZX = 0


def time_offsets(c: Component) -> list[int]:
    """A TdnnComponent's offsets."""
    return _checked(c.integers("TimeOffsets"))


def time_height_convolution(c: Component, x: Edge) -> Edge:
    """Convolve over time and height, for frames of [height, filters]. Absent heights and optional frames are zeros."""
    height, filters_in = c.integer("HeightIn"), c.integer("NumFiltersIn")
    times, heights = _checked(c.integers("Offsets")[::2]), c.integers("Offsets")[1::2]
    weights, bias = c.matrix("LinearParams"), c.vector("BiasParams")
    if weights.shape != (len(bias), len(times) * filters_in):
        raise InputError(f"expected weights of size {len(bias)}x{len(times) * filters_in}, found {weights.shape}")
    distinct, required = sorted(set(times)), c.integers("RequiredTimeOffsets")
    check_limit(MAX_TABLE, c.integer("HeightOut") * len(heights), "taps")
    wanted = np.arange(c.integer("HeightOut"))[:, None] * c.integer("HeightSubsampleOut") + heights
    rows = np.where(
        (wanted >= 0) & (wanted < height), np.searchsorted(distinct, times) * height + wanted, len(distinct) * height
    )

    def emit(g: GraphBuilder, *frames: str) -> str:
        stacked = g.regroup(g.op("Pad", g.concat(frames), ints(0, 0, 0, 0, 0, filters_in)), -1, filters_in)
        patches = g.regroup(g.op("Gather", stacked, rows.astype(np.int64), axis=2), len(rows), -1)
        return g.regroup(g.affine(patches, weights, bias), -1)

    taps = [_tap(x, time, time in required) for time in distinct]
    return ir.make(ir.Apply(emit), len(rows) * len(bias), *taps)


def attention_input_dim(c: Component) -> int:
    """The input size of an attention layer: for each head a key, a value, and a query with a column a frame more."""
    context = c.integer("NumLeftInputs", least=0) + 1 + c.integer("NumRightInputs", least=0)
    return c.integer("NumHeads") * (2 * c.integer("KeyDim") + c.integer("ValueDim") + context)


def attention(c: Component, x: Edge) -> Edge:
    """Time-restricted self-attention."""
    heads, key_dim, value_dim = c.integer("NumHeads"), c.integer("KeyDim"), c.integer("ValueDim")
    left, right = (c.integer(f"Num{side}Inputs", least=0) for side in ("Left", "Right"))
    least, most = (c.integer(f"Num{side}InputsRequired", least=0) for side in ("Left", "Right"))
    stride, key_scale, shows_weights = c.integer("TimeStride"), c.real("KeyScale"), c.flag("OutputContext")
    _checked([-left * stride, right * stride])
    context, memory_dim = check_limit(MAX_PARTS, left + 1 + right, "frames of context"), key_dim + value_dim

    def emit(g: GraphBuilder, frame: str, *memories: str) -> str:
        _, query, position = g.split(g.regroup(frame, heads, -1), [memory_dim, key_dim, context])
        window = g.op("Concat", *(g.regroup(memory, heads, 1, memory_dim) for memory in memories), axis=-2)
        keys, values = g.split(window, [key_dim, value_dim])
        scores = g.regroup(g.op("MatMul", keys, g.regroup(query, heads, key_dim, 1)), heads, context)
        weights = g.op("Softmax", g.op("Add", g.op("Mul", scores, floats(key_scale)), position))
        mixed = g.regroup(g.op("MatMul", g.regroup(weights, heads, 1, context), values), heads, value_dim)
        return g.regroup(g.concat([mixed, weights] if shows_weights else [mixed]), -1)

    keys_and_values = ir.Apply(lambda g, x: g.regroup(g.slice(g.regroup(x, heads, -1), -1, 0, memory_dim), -1))
    memory = ir.make(keys_and_values, heads * memory_dim, x)
    taps = [_tap(memory, step * stride, -least <= step <= most) for step in range(-left, right + 1)]
    return ir.make(ir.Apply(emit), heads * (value_dim + context * shows_weights), x, *taps)


def volume(c: Component) -> int:
    """The input size of the older components that see a frame as [x, y, z]."""
    return math.prod(_axes(c, "Input{}Dim"))


def convolution(c: Component, x: Edge) -> Edge:
    """The older convolution, inside one frame."""
    nx, ny, nz = _axes(c, "Input{}Dim")
    columns = np.arange(x.dim).reshape(nx, ny, nz)
    if c.integer("InputVectorization", least=0) == _YZX:
        columns = columns.reshape(nx, nz, ny).transpose(0, 2, 1)
    patches = _patches(columns, [*_axes(c, "Filt{}Dim", "XY"), nz], [*_axes(c, "Filt{}Step", "XY"), 1])
    weights, bias = c.matrix("FilterParams"), c.vector("BiasParams")
    if weights.shape != (len(bias), patches.shape[1]):
        raise InputError(f"expected filters of size {len(bias)}x{patches.shape[1]}, found {weights.shape}")
    emit = ir.Apply(lambda g, x: g.regroup(g.affine(g.op("Gather", x, patches, axis=-1), weights, bias), -1))
    return ir.make(emit, len(patches) * len(bias), x)


def max_pooling(c: Component, x: Edge) -> Edge:
    """Pooling inside one frame."""
    columns = np.arange(x.dim).reshape(_axes(c, "Input{}Dim"))
    pools = _patches(columns, _axes(c, "Pool{}Size"), _axes(c, "Pool{}Step"))
    return ir.make(ir.Apply(lambda g, x: g.max_of_columns(x, pools)), len(pools), x)


def _tap(x: Edge, offset: int, is_required: bool) -> Edge:
    return x.shifted(offset) if is_required else ir.make(ir.Failover(), x.dim, x.shifted(offset))


def _checked(offsets: list[int]) -> list[int]:
    if not offsets or max(map(abs, offsets)) > MAX_OFFSET:
        raise InputError(f"expected time offsets of at most {MAX_OFFSET} frames")
    return offsets


def _axes(c: Component, pattern: str, axes: str = "XYZ") -> list[int]:
    return [c.integer(pattern.format(axis)) for axis in axes]


def _patches(columns: NDArray[np.int64], sizes: list[int], steps: list[int]) -> NDArray[np.int64]:
    """[windows, columns in a window]"""
    if any(size > length for size, length in zip(sizes, columns.shape, strict=True)):
        raise InputError(f"a window of {sizes} does not fit an input of {list(columns.shape)}")
    view = sliding_window_view(columns, tuple(sizes))[:: steps[0], :: steps[1], :: steps[2]]
    check_limit(MAX_TABLE, view.size, "taps")
    return view.reshape(-1, math.prod(sizes))
