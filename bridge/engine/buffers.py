"""Host memory that a GPU can copy to directly. Pinning is slow, so buffers are reused."""

import math
import threading
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from bridge.model.cuda_driver import HostBuffer

_SMALLEST_BYTES = 1 << 20


class BufferPool:
    """A pool of pinned host buffers. A buffer comes back by itself, when the last view of it is dropped."""

    def __init__(self, allocate: Callable[[int], HostBuffer | None], limit_bytes: int = 2 << 30) -> None:
        self._allocate, self._room = allocate, limit_bytes
        self._free: list[HostBuffer] = []
        self._lock = threading.Lock()

    def take(self, shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any] | None:
        """An uninitialised array; None if the pool is spent, since waiting would let a slow client stall all."""
        count = math.prod(shape)
        size = max(1 << (count * np.dtype(dtype).itemsize - 1).bit_length(), _SMALLEST_BYTES)
        with self._lock:
            fitting = [buffer for buffer in self._free if size <= len(buffer)]
            buffer = min(fitting, key=len, default=None)
            if buffer is not None and (len(buffer) <= 4 * size or size > self._room):
                self._free.remove(buffer)
            elif size <= self._room and (buffer := self._allocate(size)) is not None:
                self._room -= size
            else:
                return None
        array: NDArray[Any] = np.frombuffer(memoryview(buffer), dtype, count)
        # No lock here: the garbage collector may call it at any moment, and append is atomic.
        weakref.finalize(array, self._free.append, buffer)
        return array.reshape(shape)
