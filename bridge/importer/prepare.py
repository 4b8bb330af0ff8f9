"""Get a model ready to run: as it is if already imported, else converted on first use."""

import io
import json
import logging
from dataclasses import replace

from bridge.cache import cached_model
from bridge.errors import error_context
from bridge.model.description import Description, StreamLayout, read_normalization, read_toolkit
from bridge.model.device import Precision
from bridge.model.import_options import ImportOptions
from bridge.model.onnx_header import DESCRIPTION_KEY, read_onnx_header
from bridge.model.source import ModelSource

log = logging.getLogger(__name__)

_LOWERED = ("int8", "fp16")
_STREAM_KEY = "stream"


def prepare(source: ModelSource, precision: Precision = "float32") -> tuple[bytes, Description]:
    """The content of the imported file for `source`, and its description. Only a cache miss imports onnx."""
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
    if is_lowered:
        content = cached_model(f"{name} {precision}", lowered)
    else:
        content = imported() if is_ready else cached_model(name, imported)
    metadata = read_onnx_header(io.BytesIO(content)).metadata
    with error_context(source.name):
        description = Description.from_json(metadata[DESCRIPTION_KEY])
        if description.sample_rate:
            return content, description
        return content, replace(description, normalization=read_normalization(metadata), toolkit=read_toolkit(metadata))


def prepare_stream(
    source: ModelSource, subsampling: int, least_frames: int, precision: Precision
) -> tuple[bytes, StreamLayout]:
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

    content = cached_model(f"{source.network.digest} stream {subsampling} {least_frames} {precision}", build)
    return content, StreamLayout(**json.loads(read_onnx_header(io.BytesIO(content)).metadata[_STREAM_KEY]))
