"""Get a model ready to run: as it is if already imported, else converted on first use."""

import io
import logging
from dataclasses import replace

from bridge.cache import cached_model
from bridge.errors import error_context
from bridge.model.description import Description, read_normalization, read_toolkit
from bridge.model.device import Precision
from bridge.model.import_options import ImportOptions
from bridge.model.onnx_header import DESCRIPTION_KEY, read_onnx_header
from bridge.model.source import ModelSource

log = logging.getLogger(__name__)


def prepare(source: ModelSource, precision: Precision = "float32") -> tuple[bytes, Description]:
    """The content of the imported file for `source`, and its description. Only a cache miss imports onnx."""
    file, is_lowered = source.network, precision in ("int8", "fp16")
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
