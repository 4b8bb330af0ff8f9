"""The bound on features that a server holds."""

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager

# An utterance this small never waits, so that clients with long recordings cannot hold up the others.
FREE_BYTES = 4 << 20
SHARED_BYTES = 4 << 30


class FeatureMemory:
    """What the features of all longer utterances share. When it is spent, their streams wait."""

    def __init__(self, total: int = SHARED_BYTES) -> None:
        self._room = total
        self._changed = threading.Condition()

    @contextmanager
    def reserve(self, size: int, is_wanted: Callable[[], bool]) -> Iterator[None]:
        """Wait for room, and hold it for the block."""
        size = size if size > FREE_BYTES else 0
        with self._changed:
            while not self._changed.wait_for(lambda: self._room >= size, timeout=0.2):
                if not is_wanted():
                    raise CancelledError
            self._room -= size
        try:
            yield
        finally:
            with self._changed:
                self._room += size
                self._changed.notify_all()
