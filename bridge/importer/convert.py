"""Turn any model into one self-contained ONNX file that records how to call it."""

import dataclasses
import io

import onnx
from google.protobuf.message import DecodeError

from bridge.errors import InputError, naming
from bridge.importer import foreign
from bridge.importer.edits import prepend
from bridge.importer.graph import Graph, make_model, tensor
from bridge.importer.nnet1.network import Network, in_series, read_network
from bridge.model.description import Description, Signature
from bridge.model.outline import DESCRIPTION_KEY, SEAL_KEY, read_outline, seal
from bridge.model.source import ModelFile, ModelSource

# Protobuf cannot write a message of 2 GiB.
MAX_MODEL_BYTES = 2_100_000_000

Imported = tuple[onnx.ModelProto, Description]


def convert(source: ModelSource) -> bytes:
    """The imported file's content."""
    transform = _read_nnet1(source.transform) if source.transform else Network([], 0, 0)
    if source.network.format == "nnet3":
        raise InputError(f"{source.network.name}: expected an nnet1 or ONNX model, found nnet3")
    if source.network.format == "nnet1":
        model, description = _from_nnet1(source, transform)
    else:
        model, description = _from_onnx(source, transform)
    description = dataclasses.replace(
        description, network_digest=source.network_digest, transform_digest=source.transform_digest
    )
    return _sealed(model, description)


def _read_nnet1(file: ModelFile) -> Network:
    with file.reading_kaldi() as reader:
        return read_network(reader)


def _from_nnet1(source: ModelSource, transform: Network) -> Imported:
    network = _read_nnet1(source.network)
    if not network.layers:
        raise InputError(f"{source.network.name}: expected a network with at least one component")
    _check_fit(source, transform, network.input_dim)
    *hidden, last = layers = transform.layers + network.layers
    g = Graph()
    before_last = in_series(hidden).emit(g, "input")
    outputs = [g.rename(last.emit(g, before_last), "output")]
    if last.is_softmax:
        outputs.append(g.rename(before_last, "logits"))
    input_dim = transform.input_dim or network.input_dim
    graph = g.finish(
        [tensor("input", "batch", "time", input_dim)],
        [tensor(name, "batch", "time", network.output_dim) for name in outputs],
    )
    whole = in_series(layers)
    return make_model(graph), Description(
        origin="nnet1",
        signature=Signature("input", "BTD", "output", "BTD", logits="logits" if last.is_softmax else ""),
        input_dim=input_dim,
        output_dim=network.output_dim,
        output_kind="probabilities" if last.is_softmax else "logits",
        batching="padded" if whole.ignores_padding else "equal",
        context=whole.context,
    )


def _from_onnx(source: ModelSource, transform: Network) -> Imported:
    model = _load_onnx(source.network)
    with naming(source.network.name):
        description = source.network.description or foreign.describe(model)
    if not transform.layers:
        return model, description
    _check_fit(source, transform, description.input_dim)
    with naming(source.network.name):
        model = prepend(model, description.signature, in_series(transform.layers), transform.input_dim)
    batching = "equal" if description.batching == "padded" else description.batching
    return model, dataclasses.replace(
        description, input_dim=transform.input_dim, batching=batching, context=None
    )


def _load_onnx(file: ModelFile) -> onnx.ModelProto:
    with file.reading() as stream:
        if (size := sum(path.stat().st_size for path in file.data_files)) > MAX_MODEL_BYTES:
            raise InputError(f"its weights take {size} bytes: expected at most {MAX_MODEL_BYTES}")
        try:
            model = onnx.load_model_from_string(stream.read())
            if file.path:
                onnx.load_external_data_for_model(model, str(file.path.parent))
        except (DecodeError, ValueError, onnx.checker.ValidationError) as error:
            raise InputError(f"cannot read it as an ONNX model: {error}") from None
        return model


def _check_fit(source: ModelSource, transform: Network, input_dim: int) -> None:
    if source.transform and transform.layers and transform.output_dim != input_dim:
        raise InputError(
            f"{source.transform.name} gives {transform.output_dim} columns, "
            f"but {source.network.name} takes {input_dim}"
        )


def _sealed(model: onnx.ModelProto, description: Description) -> bytes:
    metadata = {entry.key: entry.value for entry in model.metadata_props if entry.key != SEAL_KEY}
    onnx.helper.set_model_props(model, metadata | {DESCRIPTION_KEY: description.to_json()})
    content = model.SerializeToString()
    file = io.BytesIO(content)
    # Protobuf merges messages that follow one another, so the seal is added without writing all again.
    entry = onnx.StringStringEntryProto(key=SEAL_KEY, value=seal(file, read_outline(file)))
    return content + onnx.ModelProto(metadata_props=[entry]).SerializeToString()
