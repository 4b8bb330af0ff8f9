"""Keep the library working in a forked child, as under multiprocessing or gunicorn. No thread survives a fork."""

import ctypes
import os
import threading
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from typing import Generic, TypeVar

from bridge.errors import InputError

T = TypeVar("T")


class ForkSafeLock:
    """A lock that a child finds free, even if another thread held it at the fork."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        _LOCKS.add(self)

    def __enter__(self) -> None:
        self._lock.acquire()

    def __exit__(self, *_: object) -> None:
        self._lock.release()


_LOCKS: weakref.WeakSet[ForkSafeLock] = weakref.WeakSet()


def _free_locks() -> None:
    for lock in _LOCKS:
        lock._lock = threading.Lock()


os.register_at_fork(after_in_child=_free_locks)


class PerProcess(Generic[T]):
    """Something with threads or child processes, which a forked child opens anew when it first needs it."""

    def __init__(self, open_: Callable[[ExitStack], T], name: str) -> None:
        """Open it now. What `open_` puts on the stack is closed by `close`."""
        self._open, self._name, self._lock, self._is_closed = open_, name, ForkSafeLock(), False
        self._opened = self._opened_here()

    def get(self) -> T:
        """The value that belongs to this process. A forked child opens its own at the first call."""
        with self._lock:
            if self._is_closed:
                raise InputError(f"{self._name} is closed")
            if self._opened[0] != os.getpid():
                self._abandon()
                self._opened = self._opened_here()
            return self._opened[1]

    def close(self) -> None:
        """Close this process's own. A child never closes its parent's."""
        self._is_closed = True
        if self._opened[0] == os.getpid():
            self._opened[2].close()
        else:
            self._abandon()

    def _opened_here(self) -> tuple[int, T, ExitStack]:
        with ExitStack() as stack:
            return os.getpid(), self._open(stack), stack.pop_all()

    def _abandon(self) -> None:
        """Keep the parent's from ever being freed here, even at exit: it would wait for threads that are not there."""
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._opened))
