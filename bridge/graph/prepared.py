"""Large files as flat arrays, which are made once and then mapped from the cache, so that jobs share one copy."""

import hashlib
import logging
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from bridge.allocator import release_free_memory
from bridge.arrays import Array
from bridge.cache import cached_graph
from bridge.errors import error_context
from bridge.kaldi.objects import ObjectReader
from bridge.model.input_file import InputFile

log = logging.getLogger(__name__)

# A smaller file is prepared in less time than it takes to find it in the cache.
_LEAST_CACHED_BYTES = 1 << 20
_ALIGNMENT_BYTES = 64


def prepared(
    file: InputFile,
    kind: str,
    inputs: Sequence[Array],
    prepare: Callable[[ObjectReader], memoryview],
    purpose: str = "the search",
) -> memoryview:
    """What `prepare` makes of a file and the other `inputs`. A large one is made once, and mapped from the cache."""

    def read() -> memoryview:
        with file.reading() as stream:
            return prepare(ObjectReader(stream))

    def read_large() -> memoryview:
        log.info("Preparing %s for %s", file.name, purpose)
        content = read()
        release_free_memory()
        return content

    if file.size < _LEAST_CACHED_BYTES:
        return read()
    with error_context(file.name):
        digests = [file.take_digest(), *(hashlib.sha256(array.tobytes()).hexdigest() for array in inputs)]
    return cached_graph(" ".join([kind, *digests]), read_large)


def pack(values: Sequence[Any]) -> memoryview:
    """The sizes of some arrays in bytes, and then each one."""
    arrays = [np.ravel(value).view(np.uint8) for value in values]
    arrays.insert(0, np.array([len(array) for array in arrays], np.int64).view(np.uint8))
    padded = (part for array in arrays for part in (array, np.zeros(-len(array) % _ALIGNMENT_BYTES, np.uint8)))
    return np.concatenate(list(padded)).data


def unpack(content: memoryview, *types: Any) -> list[Array]:
    """The arrays that `pack` was given, as views of those types."""
    arrays, sizes = [], np.frombuffer(content, np.int64, len(types))
    end = sizes.nbytes
    for dtype, size in zip(types, sizes.tolist(), strict=True):
        start = end + -end % _ALIGNMENT_BYTES
        arrays.append(np.frombuffer(content[start : (end := start + size)], dtype))
    return arrays
