"""Matrix products on the calling thread alone.

numpy's BLAS shares even a small product among a thread a core, and those then spin while they wait for the next.
The limit is the whole process's, so it holds only during our products, and the caller's numpy is left as it was.
"""

import functools
from typing import Any

import numpy as np
import threadpoolctl

from bridge.arrays import Array
from bridge.forks import ForkSafeLock

_lock = ForkSafeLock()
_running = 0
_usual_threads: list[int] = []


def product(a: Array, b: Array) -> Array:
    """The matrix product `a @ b`, computed on the calling thread alone."""
    _count(1)
    try:
        return np.asarray(a @ b)
    finally:
        _count(-1)


@functools.cache
def _libraries() -> list[Any]:
    return list(threadpoolctl.ThreadpoolController().select(user_api="blas").lib_controllers)


def _count(change: int) -> None:
    global _running, _usual_threads
    with _lock:
        if not _running:
            _usual_threads = [library.num_threads for library in _libraries()]
        _running += change
        for library, usual in zip(_libraries(), _usual_threads, strict=True):
            if usual > 1:
                library.set_num_threads(1 if _running else usual)
