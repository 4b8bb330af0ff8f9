"""One small function for each nnet3 component type, in test mode.

Each entry of COMPONENTS turns a component and its input into nodes. It also says how many columns the
component takes, because in a recurrence the input's node is not complete yet.
"""

import functools
import logging
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from bridge.errors import InputError, UnsupportedModelError
from bridge.importer.graph_builder import MAX_PARTS, MAX_TABLE, GraphBuilder, check_limit, floats, ints
from bridge.importer.nnet3 import cells, ir, statistics, windows
from bridge.importer.nnet3.ir import Edge
from bridge.importer.nnet3.reader import Component

log = logging.getLogger(__name__)

_SQUARED_NORM_FLOOR = 2.0**-66
_SMALLEST_SCALE = 1e-4


class Kind(NamedTuple):
    """How to lower a component type. One that ignores its input takes 0 columns."""

    lower: Callable[[Component, Edge], Edge]
    input_dim: Callable[[Component], int]


def kind_of(component: Component) -> Kind:
    """Refuses an unsupported component by name."""
    if component.type not in COMPONENTS:
        raise UnsupportedModelError(f"{component.type} is not supported")
    return COMPONENTS[component.type]


def _affine(c: Component, x: Edge) -> Edge:
    return ir.linear(x, c.matrix("LinearParams"), c.vector("BiasParams"))


def _tdnn(c: Component, x: Edge) -> Edge:
    return _affine(c, ir.concat([x.shifted(offset) for offset in windows.time_offsets(c)]))


def _block_affine(c: Component, x: Edge) -> Edge:
    weights, bias = c.matrix("LinearParams"), c.vector("BiasParams")
    if "NumRepeats" in c.fields:
        blocks = [(weights, bias)] * c.integer("NumRepeats")
    else:
        count = check_limit(MAX_PARTS, c.integer("NumBlocks"), "blocks")
        blocks = list(zip(np.array_split(weights, count), np.array_split(bias, count), strict=True))
    parts = ir.split(x, *[weights.shape[1]] * len(blocks))
    return ir.concat([ir.linear(part, *block) for part, block in zip(parts, blocks, strict=True)])


def _batch_norm(c: Component, x: Edge) -> Edge:
    mean, variance = (c.vector(name).astype(np.float64) for name in ("StatsMean", "StatsVar"))
    if c.real("Count") == 0:
        _warn_untrained()
        mean, variance = np.zeros(1), np.ones(1)
    if mean.shape != variance.shape or c.real("Epsilon") <= 0:
        raise InputError("expected a variance for each mean, and an epsilon above 0")
    scale = c.real("TargetRms") / np.sqrt(np.maximum(variance, 0) + c.real("Epsilon"))
    return ir.scaled(x, scale, -mean * scale)


@functools.cache
def _warn_untrained() -> None:
    log.warning("A BatchNormComponent was never trained: Kaldi invents statistics, and here they are 0 and 1")


def _scale_and_offset(c: Component, x: Edge) -> Edge:
    scales = c.vector("Scales")
    nonzero = np.where(scales >= 0, 1, -1) * np.maximum(np.abs(scales), _SMALLEST_SCALE)
    return ir.scaled(x, nonzero, c.vector("Offsets"))


def _normalize(c: Component, x: Edge) -> Edge:
    block, rms = c.integer("BlockDim", x.dim), c.real("TargetRms", 1.0)
    blocks, adds_log = _ratio(x.dim, block), c.flag("AddLogStddev")
    if rms <= 0:
        raise InputError(f"<TargetRms> is {rms}: expected a number above 0")

    def emit(g: GraphBuilder, x: str) -> str:
        x = g.regroup(x, blocks, block) if blocks > 1 else x
        power = g.op("Mul", g.sum(g.op("Mul", x, x), keep=True), floats(1 / (block * rms**2)))
        norm = g.op("Sqrt", g.op("Max", power, floats(_SQUARED_NORM_FLOOR)))
        y = g.op("Div", x, norm)
        y = g.concat([y, g.op("Log", g.op("Mul", norm, floats(rms)))]) if adds_log else y
        return g.regroup(y, -1) if blocks > 1 else y

    return ir.make(ir.Apply(emit), x.dim + blocks * adds_log, x)


def _pnorm(c: Component, x: Edge) -> Edge:
    dim = c.integer("OutputDim")
    size = _ratio(x.dim, dim)
    return ir.make(ir.Apply(lambda g, x: g.op("Sqrt", g.sum(g.regroup(g.op("Mul", x, x), dim, size)))), dim, x)


def _sum_block(c: Component, x: Edge) -> Edge:
    dim = c.integer("OutputDim")
    count = _ratio(x.dim, dim)
    return ir.scaled(ir.make(ir.Apply(lambda g, x: g.sum(g.regroup(x, count, dim), -2)), dim, x), c.real("Scale"))


def _sum_group(c: Component, x: Edge) -> Edge:
    sizes = c.integers("Sizes")
    if min(sizes, default=0) < 1:
        raise InputError("expected group sizes above 0")
    check_limit(MAX_TABLE, len(sizes) * max(sizes), "columns in groups")
    # Ragged groups are filled out with a column of zeros.
    starts, steps = np.cumsum([0, *sizes[:-1]])[:, None], np.arange(max(sizes))
    columns = np.where(steps < np.array(sizes)[:, None], starts + steps, x.dim).astype(np.int64)
    emit = ir.Apply(lambda g, x: g.sum(g.op("Gather", g.op("Pad", x, ints(0, 0, 0, 0, 0, 1)), columns, axis=-1)))
    return ir.make(emit, len(sizes), x)


def _product(c: Component, x: Edge) -> Edge:
    dim = c.integer("OutputDim")
    emit = ir.Apply(lambda g, *parts: functools.reduce(lambda a, b: g.op("Mul", a, b), parts))
    return ir.make(emit, dim, *ir.split(x, *[dim] * _ratio(x.dim, dim)))


def _permute(c: Component, x: Edge) -> Edge:
    columns = c.integers("ColumnMap")
    if sorted(columns) != list(range(x.dim)):
        raise InputError("expected each input column once in <ColumnMap>")
    return ir.make(ir.Apply(lambda g, x: g.op("Gather", x, ints(*columns), axis=-1)), x.dim, x)


def _dropout_mask(c: Component, _: Edge) -> Edge:
    return ir.constant(np.full(c.integer("OutputDim"), 1 if c.flag("Continuous") else _kept(c)))


def _constant_function(c: Component, x: Edge) -> Edge:
    # Unlike a constant, it exists only at the times when its input does.
    output = c.vector("Output")
    return ir.linear(ir.make(ir.Columns(0), 1, x), np.zeros((len(output), 1)), output)


def _composite(c: Component, x: Edge) -> Edge:
    for child in c.children:
        if (expected := kind_of(child).input_dim(child)) != x.dim:
            raise InputError(f"its {child.type} takes {expected} columns, but is given {x.dim}")
        x = kind_of(child).lower(child, x)
    return x


def _operator(name: str) -> Kind:
    return Kind(lambda c, x: ir.make(ir.Apply(lambda g, x: g.op(name, x), name), x.dim, x), _dim)


def _by_vector(field: str, role: str) -> Kind:
    return Kind(lambda c, x: ir.scaled(x, **{role: c.vector(field)}), lambda c: c.integer("Dim", len(c.vector(field))))


def _kept(c: Component) -> float:
    return 1 - c.real("DropoutProportion")


def _dim(c: Component) -> int:
    return c.integer("Dim" if "Dim" in c.fields else "InputDim")


def _columns(c: Component) -> int:
    return int(c.matrix("LinearParams").shape[1])


def _ratio(whole: int, part: int) -> int:
    if whole % part:
        raise InputError(f"expected {whole} columns to be a multiple of {part}")
    return whole // part


_AFFINE = Kind(_affine, _columns)
_REPEATED = Kind(_block_affine, lambda c: _columns(c) * c.integer("NumRepeats"))
_IDENTITY = Kind(lambda c, x: x, _dim)

COMPONENTS: dict[str, Kind] = {
    "AffineComponent": _AFFINE,
    "BackpropTruncationComponent": Kind(lambda c, x: ir.scaled(x, c.real("Scale", 1.0)), _dim),
    "BatchNormComponent": Kind(_batch_norm, _dim),
    "BlockAffineComponent": Kind(_block_affine, lambda c: _columns(c) * c.integer("NumBlocks")),
    "ClipGradientComponent": _IDENTITY,
    "CompositeComponent": Kind(_composite, lambda c: sum(kind_of(k).input_dim(k) for k in c.children[:1])),
    "ConstantComponent": Kind(lambda c, _: ir.constant(c.vector("Output")), lambda c: 0),
    "ConstantFunctionComponent": Kind(_constant_function, _dim),
    "ConvolutionComponent": Kind(windows.convolution, windows.volume),
    "DropoutComponent": Kind(lambda c, x: ir.scaled(x, _kept(c)), _dim),
    "DropoutMaskComponent": Kind(_dropout_mask, lambda c: 0),
    "ElementwiseProductComponent": Kind(_product, _dim),
    "FixedAffineComponent": _AFFINE,
    "FixedBiasComponent": _by_vector("Bias", "shift"),
    "FixedScaleComponent": _by_vector("Scales", "scale"),
    "GeneralDropoutComponent": _IDENTITY,
    "GruNonlinearityComponent": Kind(cells.gru, lambda c: sum(cells.gru_inputs(c))),
    "LinearComponent": Kind(lambda c, x: ir.linear(x, c.matrix("Params")), lambda c: c.matrix("Params").shape[1]),
    "LogSoftmaxComponent": _operator("LogSoftmax"),
    "LstmNonlinearityComponent": Kind(cells.lstm, lambda c: sum(cells.lstm_inputs(c))),
    "MaxpoolingComponent": Kind(windows.max_pooling, windows.volume),
    "NaturalGradientAffineComponent": _AFFINE,
    "NaturalGradientPerElementScaleComponent": _by_vector("Params", "scale"),
    "NaturalGradientRepeatedAffineComponent": _REPEATED,
    "NoOpComponent": _IDENTITY,
    "NormalizeComponent": Kind(_normalize, _dim),
    "OutputGruNonlinearityComponent": Kind(cells.output_gru, lambda c: 3 * c.integer("CellDim")),
    "PerElementOffsetComponent": _by_vector("Offsets", "shift"),
    "PerElementScaleComponent": _by_vector("Params", "scale"),
    "PermuteComponent": Kind(_permute, lambda c: len(c.integers("ColumnMap"))),
    "PnormComponent": Kind(_pnorm, _dim),
    "RectifiedLinearComponent": _operator("Relu"),
    "RepeatedAffineComponent": _REPEATED,
    "RestrictedAttentionComponent": Kind(windows.attention, windows.attention_input_dim),
    "ScaleAndOffsetComponent": Kind(_scale_and_offset, _dim),
    "SigmoidComponent": _operator("Sigmoid"),
    "SoftmaxComponent": _operator("Softmax"),
    "SpecAugmentTimeMaskComponent": _IDENTITY,
    "StatisticsExtractionComponent": Kind(statistics.extraction, _dim),
    "StatisticsPoolingComponent": Kind(statistics.pooling, _dim),
    "SumBlockComponent": Kind(_sum_block, _dim),
    "SumGroupComponent": Kind(_sum_group, lambda c: sum(c.integers("Sizes"))),
    "TanhComponent": _operator("Tanh"),
    "TdnnComponent": Kind(_tdnn, lambda c: _columns(c) // len(windows.time_offsets(c))),
    "TimeHeightConvolutionComponent": Kind(
        windows.time_height_convolution, lambda c: c.integer("HeightIn") * c.integer("NumFiltersIn")
    ),
}
