"""Get a model ready to run: as it is if already imported, else converted on first use."""

import io
import json
import logging
from collections.abc import Callable
from dataclasses import replace

from bridge.cache import cached_model
from bridge.errors import InputError, UnsupportedModelError, error_context
from bridge.kaldi.text import to_bytes, to_text
from bridge.model.description import Description, StreamLayout, read_normalization, read_toolkit
from bridge.model.device import Precision
from bridge.model.import_options import ImportOptions
from bridge.model.onnx_header import DESCRIPTION_KEY, read_onnx_header
from bridge.model.source import ModelSource
from bridge.model.split_model import SplitModel

log = logging.getLogger(__name__)

_LOWERED = ("int8", "fp16")
_STREAM_KEY = "stream"
# In the cache, in place of a model that cannot be converted. The reason follows, with a NUL for the file's name.
_UNSUPPORTED = b"kaldi-bridge cannot convert this: "


def prepare(source: ModelSource, precision: Precision = "float32") -> tuple[SplitModel, Description]:
    """The imported model for `source`, and its description. Only a cache miss imports onnx."""
    file, is_lowered = source.network, precision in _LOWERED
    is_ready = file.is_sealed and not source.transform and source.options == ImportOptions()

    def imported() -> bytes:
        if is_ready:
            with file.reading() as stream:
                return stream.read()
        from bridge.importer.convert import convert

        log.info("Converting %s to ONNX", source.name)
        return convert(source)

    def lowered() -> bytes:
        from bridge.importer.precision import lower_precision

        content = imported()
        with error_context(source.name):
            return lower_precision(content, precision)

    name = f"{file.digest} {source.model_id}"
    if source.origin == "gmm" and precision != "float32":
        raise InputError(f"{source.name} is a GMM, whose scores are differences of large sums: expected float32")
    if is_lowered:
        content = _cached(source, f"{name} {precision}", lowered)
    else:
        content = SplitModel(imported()) if is_ready else _cached(source, name, imported)
    metadata = read_onnx_header(io.BytesIO(content.graph)).metadata
    with error_context(source.name):
        description = Description.from_json(metadata[DESCRIPTION_KEY])
        if description.sample_rate:
            return content, description
        return content, replace(description, normalization=read_normalization(metadata), toolkit=read_toolkit(metadata))


def prepare_stream(
    source: ModelSource, subsampling: int, least_frames: int, precision: Precision
) -> tuple[SplitModel, StreamLayout]:
    """The graph that carries the state of an nnet3 network, in steps of at least `least_frames`."""

    def build() -> bytes:
        from bridge.importer.nnet3.reader import read_nnet3
        from bridge.importer.nnet3.streaming import compile_stream
        from bridge.importer.precision import lower_precision

        log.info("Converting %s for live streams", source.name)
        with source.network.reading_kaldi() as reader:
            model, layout = compile_stream(read_nnet3(reader), subsampling, least_frames)
        model.metadata_props.add(key=_STREAM_KEY, value=json.dumps(vars(layout)))
        content: bytes = model.SerializeToString()
        return lower_precision(content, precision) if precision in _LOWERED else content

    content = _cached(source, f"{source.network.digest} stream {subsampling} {least_frames} {precision}", build)
    return content, StreamLayout(**json.loads(read_onnx_header(io.BytesIO(content.graph)).metadata[_STREAM_KEY]))


def _cached(source: ModelSource, name: str, convert: Callable[[], bytes]) -> SplitModel:
    """Convert a model, or find it in the cache. Refusals are cached too, so that each job need not read it again."""

    def build() -> memoryview:
        from bridge.importer.edits import split_weights

        try:
            return split_weights(convert())
        except UnsupportedModelError as error:
            if source.transform:  # the reason may name either file
                raise
            return memoryview(_UNSUPPORTED + to_bytes(str(error).replace(f"{source.name}: ", "\0", 1)))

    if (content := cached_model(name, build))[: len(_UNSUPPORTED)] == _UNSUPPORTED:
        raise UnsupportedModelError(to_text(bytes(content[len(_UNSUPPORTED) :])).replace("\0", f"{source.name}: ", 1))
    return SplitModel.view(content)
