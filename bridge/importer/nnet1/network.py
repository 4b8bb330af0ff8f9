"""Read a chain of nnet1 components."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from bridge.errors import InputError, UnsupportedModelError, error_context
from bridge.importer.graph_builder import MAX_COLUMNS, GraphBuilder, check_limit
from bridge.importer.nnet1 import feedforward, patches, recurrent
from bridge.importer.nnet1.layer import Body, Layer
from bridge.kaldi.objects import ObjectReader, open_object

# Kaldi has these too. Any other marker means a damaged file.
UNSUPPORTED = ("KlHmm", "MultiBasisComponent", "SentenceAveragingComponent", "SimpleSentenceAveragingComponent")


@dataclass(frozen=True)
class Nnet1:
    """Layers in order. With none, the sizes are 0."""

    layers: list[Layer]
    input_dim: int
    output_dim: int


def read_network(reader: ObjectReader) -> Nnet1:
    """Read up to `</Nnet>`. As in Kaldi, a file with no `<Nnet>` may simply end."""
    layers: list[Layer] = []
    input_dim = output_dim = 0
    opened = False
    while opened or reader.peek():
        marker = reader.token()
        opened |= marker == "<Nnet>"
        if marker == "</Nnet>":
            break
        if marker in ("<Nnet>", "<!EndOfComponent>"):
            continue
        with error_context(f"component {len(layers) + 1}, {marker[:40]}"):
            name = _component_name(marker)
            outputs, inputs = reader.integer(), reader.integer()
            check_limit(MAX_COLUMNS, max(inputs, outputs), "columns")
            if min(inputs, outputs) < 1 or (layers and inputs != output_dim):
                raise InputError(f"it maps {inputs} columns to {outputs}, after a layer of {output_dim}")
            layers.append(COMPONENTS[name](Body(reader, inputs, outputs)))
        input_dim, output_dim = input_dim or inputs, outputs
    return Nnet1(layers, input_dim, output_dim)


def first_column_scale(transform: Path) -> float | None:
    """What a feature transform multiplies the first column by, to give it unit variance; None if it does more."""
    with open_object(transform) as reader:
        scales = [layer.first_scale for layer in read_network(reader).layers]
    return None if None in scales else math.prod(scale or 0.0 for scale in scales)


def in_series(layers: Sequence[Layer]) -> Layer:
    """One layer that runs `layers` in turn."""

    def emit(g: GraphBuilder, x: str) -> str:
        for layer in layers:
            x = layer.emit(g, x)
        return x

    contexts = [layer.context for layer in layers if layer.context]
    context = (sum(c[0] for c in contexts), sum(c[1] for c in contexts))
    ignores = keeps = True
    for layer in layers:
        # Once the padding is no longer copies of the last frame, only layers that never look ahead are safe.
        ignores &= layer.ignores_padding and (keeps or not layer.looks_ahead)
        keeps &= layer.keeps_padding
    looks_ahead = any(layer.looks_ahead for layer in layers)
    return Layer(emit, context if len(contexts) == len(layers) else None, ignores, keeps, looks_ahead)


def _parallel(body: Body) -> Layer:
    body.reader.expect("<NestedNnetCount>")
    networks = []
    for _ in range(body.reader.integer()):
        body.reader.expect("<NestedNnet>")
        body.reader.integer()
        networks.append(read_network(body.reader))
    body.reader.expect("</ParallelComponent>")
    inputs, outputs = [n.input_dim for n in networks], [n.output_dim for n in networks]
    body.require(
        (sum(inputs), sum(outputs)) == (body.input_dim, body.output_dim) and min(inputs) > 0,
        "nested networks whose sizes add up to its own",
    )
    sides = [in_series(network.layers) for network in networks]
    contexts = [side.context for side in sides if side.context]
    return Layer(
        lambda g, x: g.concat([side.emit(g, part) for side, part in zip(sides, g.split(x, inputs), strict=True)]),
        (max(c[0] for c in contexts), max(c[1] for c in contexts)) if len(contexts) == len(sides) else None,
        ignores_padding=all(side.ignores_padding for side in sides),
        keeps_padding=all(side.keeps_padding for side in sides),
        looks_ahead=any(side.looks_ahead for side in sides),
    )


COMPONENTS = feedforward.COMPONENTS | patches.COMPONENTS | recurrent.COMPONENTS | {"ParallelComponent": _parallel}


def _component_name(marker: str) -> str:
    names = {f"<{name.lower()}>": name for name in (*COMPONENTS, *UNSUPPORTED)}
    name = names.get(marker.lower())
    if name is None:
        raise InputError("expected an nnet1 component")
    if name in UNSUPPORTED:
        raise UnsupportedModelError("this component is not supported")
    return name
