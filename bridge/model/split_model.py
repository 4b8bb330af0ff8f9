"""An ONNX model whose large weights follow its graph, as the cache holds it.

onnxruntime can map such weights and pack them one at a time. From a plain ONNX file it holds three copies at once.
"""

import struct
from pathlib import Path
from typing import NamedTuple, Self

from bridge.cache import MODEL_NAME_LENGTH, path_of

FOOTER = struct.Struct("<Q")
"""The content is the weights, then the graph, and then this: where the graph begins."""
PLACEHOLDER = "kaldi_bridge.weights".ljust(MODEL_NAME_LENGTH, "_")
"""The name that the graph has for the file of its weights. One of the same length can replace it."""


class SplitModel(NamedTuple):
    """What a session is made from."""

    graph: bytes
    """An ONNX model, whose weights may be elsewhere."""
    weights: memoryview | None = None
    path: Path | None = None
    """The file that begins with `weights`, unless there is no cache."""

    @property
    def size(self) -> int:
        """The size of the graph and the weights together, in bytes."""
        return len(self.graph) + len(self.weights or b"")

    @classmethod
    def view(cls, content: memoryview) -> Self:
        """The model in what `split_weights` gave."""
        (start,) = FOOTER.unpack(content[-FOOTER.size :])
        return cls(bytes(content[start : -FOOTER.size]), content[:start] if start else None, path_of(content))
