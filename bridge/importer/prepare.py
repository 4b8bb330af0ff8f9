"""Get a model ready to run: as it is if already imported, else converted on first use."""

import io
import logging

from bridge.importer.cache import cached
from bridge.model.description import Description
from bridge.model.outline import DESCRIPTION_KEY, read_outline
from bridge.model.source import ModelSource

log = logging.getLogger(__name__)


def prepare(source: ModelSource) -> tuple[bytes, Description]:
    """The content of the imported file for `source`, and its description."""
    if source.network.description and source.network.is_sealed and not source.transform:
        with source.network.reading() as stream:
            return stream.read(), source.network.description

    def build() -> bytes:
        # Only a cache miss pays for importing onnx.
        from bridge.importer.convert import convert

        log.info("Converting %s to ONNX", source.name)
        return convert(source)

    content = cached(f"{source.network.digest} {source.transform_digest}", build)
    return content, Description.from_json(read_outline(io.BytesIO(content)).metadata[DESCRIPTION_KEY])
