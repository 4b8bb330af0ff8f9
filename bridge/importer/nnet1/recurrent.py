"""The recurrent nnet1 components. Each utterance starts from zeros."""

from collections.abc import Callable

from bridge.importer.graph_builder import GraphBuilder
from bridge.importer.nnet1.layer import Body, Emit, Layer
from bridge.importer.recurrence import lstm_step, scan

_TRAINING = ("LearnRateCoef", "BiasLearnRateCoef", "DiffClip", "GradClip")
_DEFAULT_CELL_CLIP = 50.0


def _lstm_direction(body: Body, settings: dict[str, float], projection: int, *, backward: bool) -> Emit:
    cell = int(settings.get("CellDim", 0))
    from_input, from_last = body.array(4 * cell, body.input_dim), body.array(4 * cell, projection)
    bias, peepholes = body.array(4 * cell), [body.array(cell) for _ in "ifo"]
    to_output, clip = body.array(projection, cell), settings.get("CellClip", _DEFAULT_CELL_CLIP)

    def step(g: GraphBuilder, states: list[str], frames: list[str]) -> tuple[list[str], list[str]]:
        candidate, i, f, o = g.split(g.op("Add", frames[0], g.affine(states[1], from_last)), [cell] * 4)
        state, m = lstm_step(g, [i, f, candidate, o], states[0], peepholes, clip=clip)
        output = g.affine(m, to_output)
        return [state, output], [output]

    return lambda g, x: scan(g, step, [cell, projection], [g.affine(x, from_input, bias)], backward=backward)[0]


def _lstm_settings(body: Body) -> dict[str, float]:
    return body.settings("CellClip", "CellDiffClip", "ClipGradient", *_TRAINING, integers=["CellDim"])


def _lstm(body: Body) -> Layer:
    emit = _lstm_direction(body, _lstm_settings(body), body.output_dim, backward=False)
    return Layer(emit, context=None, keeps_padding=False)


def _blstm(body: Body) -> Layer:
    settings = _lstm_settings(body)
    body.require(body.output_dim % 2 == 0, "an even number of outputs")
    halves = [_lstm_direction(body, settings, body.output_dim // 2, backward=b) for b in (False, True)]
    return Layer(
        lambda g, x: g.concat([half(g, x) for half in halves]),
        context=None,
        ignores_padding=False,
        keeps_padding=False,
        looks_ahead=True,
    )


def _recurrent(body: Body) -> Layer:
    body.settings(*_TRAINING)
    dim = body.output_dim
    from_input, from_last, bias = body.array(dim, body.input_dim), body.array(dim, dim), body.array(dim)

    def step(g: GraphBuilder, states: list[str], frames: list[str]) -> tuple[list[str], list[str]]:
        output = g.op("Tanh", g.op("Add", frames[0], g.affine(states[0], from_last)))
        return [output], [output]

    return Layer(
        lambda g, x: scan(g, step, [dim], [g.affine(x, from_input, bias)], backward=False)[0],
        context=None,
        keeps_padding=False,
    )


COMPONENTS: dict[str, Callable[[Body], Layer]] = {
    "BlstmProjected": _blstm,
    "BlstmProjectedStreams": _blstm,
    "LstmProjected": _lstm,
    "LstmProjectedStreams": _lstm,
    "RecurrentComponent": _recurrent,
}
