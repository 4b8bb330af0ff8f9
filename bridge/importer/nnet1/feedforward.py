"""The nnet1 components that see a bounded number of frames."""

from collections.abc import Callable

from bridge.importer.graph_builder import END, MAX_OFFSET, GraphBuilder, floats, ints
from bridge.importer.nnet1.layer import Body, Layer


def _affine(body: Body) -> Layer:
    body.settings("LearnRateCoef", "BiasLearnRateCoef", "MaxNorm")
    weights, bias = body.array(body.output_dim, body.input_dim), body.array(body.output_dim)
    return Layer(lambda g, x: g.affine(x, weights, bias))


def _linear(body: Body) -> Layer:
    body.settings("LearnRateCoef")
    weights = body.array(body.output_dim, body.input_dim)
    return Layer(lambda g, x: g.affine(x, weights))


def _by_vector(operator: str) -> Callable[[Body], Layer]:
    def read(body: Body) -> Layer:
        body.settings("LearnRateCoef")
        vector = floats(body.array(body.same_dim()))
        return Layer(lambda g, x: g.op(operator, x, vector), first_scale=float(vector[0]) if operator == "Mul" else 1.0)

    return read


def _activation(operator: str, *, is_softmax: bool = False) -> Callable[[Body], Layer]:
    def read(body: Body) -> Layer:
        body.same_dim()
        return Layer(lambda g, x: g.op(operator, x), is_softmax=is_softmax)

    return read


def _parametric_relu(body: Body) -> Layer:
    body.settings("AlphaLearnRateCoef", "BetaLearnRateCoef")
    above, below = floats(body.array(body.same_dim())), floats(body.array(body.output_dim))

    def emit(g: GraphBuilder, x: str) -> str:
        positive = g.op("Mul", g.op("Relu", x), above)
        return g.op("Add", positive, g.op("Mul", g.op("Min", x, floats(0)), below))

    return Layer(emit)


def _block_softmax(body: Body) -> Layer:
    blocks = body.reader.integers()
    body.require(sum(blocks) == body.same_dim() and min(blocks) > 0, "block sizes that add up to its size")
    return Layer(lambda g, x: g.concat([g.op("Softmax", b) for b in g.split(x, blocks)]), is_softmax=True)


def _dropout(body: Body) -> Layer:
    body.same_dim()
    body.settings("DropoutRate", "DropoutRetention")
    return Layer(lambda g, x: x)


def _length_norm(body: Body) -> Layer:
    body.same_dim()
    return Layer(lambda g, x: g.op("Div", x, g.op("Sqrt", g.sum(g.op("Mul", x, x), keep=True))))


def _rbm(body: Body) -> Layer:
    _, hidden = body.reader.token(), body.reader.token()
    body.require(hidden in ("bern", "gauss"), "bern or gauss hidden units")
    weights = body.array(body.output_dim, body.input_dim)
    _, bias = body.array(body.input_dim), body.array(body.output_dim)

    def emit(g: GraphBuilder, x: str) -> str:
        y = g.affine(x, weights, bias)
        return g.op("Sigmoid", y) if hidden == "bern" else y

    return Layer(emit)


def _copy(body: Body) -> Layer:
    columns = body.reader.integers()
    body.require(
        len(columns) == body.output_dim and min(columns) >= 1 and max(columns) <= body.input_dim,
        "an input column, counted from 1, for each output",
    )
    return Layer(lambda g, x: g.op("Gather", x, ints(*columns) - 1, axis=-1))


def _splice(body: Body) -> Layer:
    offsets = body.reader.integers()
    body.require(len(offsets) * body.input_dim == body.output_dim, "an offset for each copy of the input")
    body.require(max(map(abs, offsets)) <= MAX_OFFSET, f"offsets of at most {MAX_OFFSET} frames")
    return splice_layer(offsets)


def splice_layer(offsets: list[int]) -> Layer:
    """Frames at `offsets` side by side, with the first and last frames repeated past the ends."""
    left, right = max(0, -min(offsets)), max(0, max(offsets))

    def emit(g: GraphBuilder, x: str) -> str:
        padded = g.op("Pad", x, ints(0, left, 0, 0, right, 0), mode="edge")
        return g.concat([g.slice(padded, 1, left + offset, offset - right or END) for offset in offsets])

    return Layer(emit, (left, right), keeps_padding=not left, looks_ahead=right > 0, first_scale=1.0)


COMPONENTS: dict[str, Callable[[Body], Layer]] = {
    "AddShift": _by_vector("Add"),
    "AffineTransform": _affine,
    "BlockSoftmax": _block_softmax,
    "Copy": _copy,
    "Dropout": _dropout,
    "HiddenSoftmax": _activation("Softmax"),
    "LengthNormComponent": _length_norm,
    "LinearTransform": _linear,
    "ParametricRelu": _parametric_relu,
    "Rbm": _rbm,
    "Rescale": _by_vector("Mul"),
    "Sigmoid": _activation("Sigmoid"),
    "Softmax": _activation("Softmax", is_softmax=True),
    "Splice": _splice,
    "Tanh": _activation("Tanh"),
}
