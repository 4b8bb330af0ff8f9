"""Turn any model into one self-contained ONNX file that records how to call it."""

import io
from dataclasses import replace

import onnx
from google.protobuf.message import DecodeError
from onnx import external_data_helper

from bridge.errors import InputError, error_context
from bridge.importer.edits import prepend
from bridge.importer.foreign.describe import describe
from bridge.importer.gmm import convert_mixtures
from bridge.importer.graph_builder import GraphBuilder, make_model, tensor
from bridge.importer.input_steps import InputSteps
from bridge.importer.nnet1.network import in_series, read_network
from bridge.importer.nnet3.compiler import compile_nnet3
from bridge.importer.nnet3.reader import read_nnet3
from bridge.kaldi.gmm import read_mixtures
from bridge.model.description import TOOLKIT_KEY, Description, Signature, read_normalization
from bridge.model.onnx_header import DESCRIPTION_KEY, SEAL_KEY, read_onnx_header, seal
from bridge.model.source import ModelFile, ModelSource

# Protobuf cannot write a message of 2 GiB.
MAX_MODEL_BYTES = 2_100_000_000

# The options that only some kinds of model can take, and the options of `import` that set them.
_ONLY_FOR = {
    "output": ("--output", ("nnet3", "onnx")),
    "subsampling": ("--frame-subsampling-factor", ("nnet3",)),
    "looped": ("--looped", ("nnet3",)),
    "layout": ("--layout", ("onnx",)),
    "output_layout": ("--output-layout", ("onnx",)),
    "input_dim": ("--input-dim", ("onnx",)),
    "lengths_form": ("--lengths-form", ("onnx",)),
    "sample_rate": ("--sample-rate", ("onnx",)),
    "waveform_scale": ("--waveform-scale", ("onnx",)),
    "features": ("--features", ("onnx",)),
}

Imported = tuple[onnx.ModelProto, Description]


def convert(source: ModelSource) -> bytes:
    """The imported file's content."""
    file, options = source.network, source.options
    for name, (flag, formats) in _ONLY_FOR.items():
        if getattr(options, name) and (file.description or file.format not in formats):
            raise InputError(f"{file.name}: {flag} needs an original {' or '.join(formats)} model")
    front = InputSteps(source)
    if file.format == "nnet1":
        model, description = _from_nnet1(file, front)
    else:
        reader = {"nnet3": _from_nnet3, "gmm": _from_gmm, "onnx": _from_onnx}[file.format]
        model, description = _behind(front, file, *reader(source))
    if options.tokens and len(options.tokens) != description.output_dim:
        raise InputError(
            f"there are {len(options.tokens)} tokens, but {file.name} has {description.output_dim} outputs"
        )
    description = replace(
        description,
        tokens=options.tokens or description.tokens,
        frame_shift=options.frame_shift or description.frame_shift,
        network_digest=source.network_digest,
        transform_digest=source.transform_digest,
    )
    return _sealed(model, description)


def _from_nnet1(file: ModelFile, front: InputSteps) -> Imported:
    with file.reading_kaldi() as reader:
        network = read_network(reader)
        if not network.layers:
            raise InputError("expected a network with at least one component")
    before = front.before(network.input_dim)
    *hidden, last = layers = before.layers + network.layers
    g = GraphBuilder()
    before_last = in_series(hidden).emit(g, "input")
    outputs = [g.rename(last.emit(g, before_last), "output")]
    if last.is_softmax:
        outputs.append(g.rename(before_last, "logits"))
    graph = g.finish(
        [tensor("input", "batch", "time", before.input_dim)],
        [tensor(name, "batch", "time", network.output_dim) for name in outputs],
    )
    whole = in_series(layers)
    return make_model(graph), Description(
        origin="nnet1",
        signature=Signature("input", "BTD", "output", "BTD", logits="logits" if last.is_softmax else ""),
        input_dim=before.input_dim,
        output_dim=network.output_dim,
        output_kind="probabilities" if last.is_softmax else "logits",
        batching="padded" if whole.ignores_padding else "equal",
        context=whole.context,
    )


def _from_nnet3(source: ModelSource) -> Imported:
    with source.network.reading_kaldi() as reader:
        return compile_nnet3(read_nnet3(reader), source.options)


def _from_gmm(source: ModelSource) -> Imported:
    with source.network.reading_kaldi() as reader:
        return convert_mixtures(read_mixtures(reader))


def _from_onnx(source: ModelSource) -> Imported:
    file = source.network
    with file.reading() as stream:
        if (size := sum(path.stat().st_size for path in file.data_files)) > MAX_MODEL_BYTES:
            raise InputError(f"its weights take {size} bytes: expected at most {MAX_MODEL_BYTES}")
        try:
            model = onnx.load_model_from_string(stream.read())
            _load_weights(model, file)
        except (DecodeError, ValueError, onnx.checker.ValidationError) as error:
            raise InputError(f"cannot read it as an ONNX model: {error}") from None
        if toolkit := source.options.features:
            metadata = {"normalize_type": "per_feature"} if toolkit == "nemo" else {}
            metadata |= {entry.key: entry.value for entry in model.metadata_props}
            onnx.helper.set_model_props(model, metadata | {TOOLKIT_KEY: toolkit})
        if file.description is None:
            return model, describe(model, source.options)
    # Whatever edited an imported file, a quantiser say, may have made utterances depend on their neighbours.
    return model, file.description if file.is_sealed else replace(file.description, batching="alone")


def _load_weights(model: onnx.ModelProto, file: ModelFile) -> None:
    """Load the weights from the data files that `file` has checked. onnx's own loader refuses any that is a link."""
    for weights in filter(external_data_helper.uses_external_data, external_data_helper._get_all_tensors(model)):
        place = external_data_helper.ExternalDataInfo(weights)
        with (path := file.data_paths[place.location]).open("rb") as data:
            size = path.stat().st_size - data.seek(place.offset or 0)
            if not 0 <= (place.length or 0) <= size:
                raise InputError(f"{path} is cut short: expected {place.length} bytes for {weights.name}")
            weights.raw_data = data.read(place.length or size)
        weights.data_location = onnx.TensorProto.DEFAULT
        del weights.external_data[:]


def _behind(front: InputSteps, file: ModelFile, model: onnx.ModelProto, description: Description) -> Imported:
    before = front.before(description.input_dim)
    if not before.layers:
        return model, description
    with error_context(file.name):
        if description.sample_rate or description.chunking:
            raise InputError("a waveform or nnet3 model cannot take a feature transform, splicing or CMVN")
        if read_normalization({entry.key: entry.value for entry in model.metadata_props}):
            raise InputError("it normalises each utterance, so it cannot take a feature transform, splicing or CMVN")
        layer = in_series(before.layers)
        model = prepend(model, description.signature, layer, before.input_dim)
    # An nnet1 graph relies on padding being copies of its last frame; a probed one ignores any padding.
    may_pad = layer.ignores_padding and (layer.keeps_padding or description.origin == "onnx")
    batching = "equal" if description.batching == "padded" and not may_pad else description.batching
    return model, replace(description, input_dim=before.input_dim, batching=batching, context=None)


def _sealed(model: onnx.ModelProto, description: Description) -> bytes:
    metadata = {entry.key: entry.value for entry in model.metadata_props if entry.key != SEAL_KEY}
    onnx.helper.set_model_props(model, metadata | {DESCRIPTION_KEY: description.to_json()})
    content = model.SerializeToString()
    file = io.BytesIO(content)
    # Protobuf merges messages that follow one another, so the seal is added without writing all again.
    entry = onnx.StringStringEntryProto(key=SEAL_KEY, value=seal(file, read_onnx_header(file)))
    return content + onnx.ModelProto(metadata_props=[entry]).SerializeToString()
