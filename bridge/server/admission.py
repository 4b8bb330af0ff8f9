"""The bounds on what a server holds for its streams: the features that have arrived, and for how long."""

import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager
from typing import Self, TypeVar

T = TypeVar("T")

# An utterance this small never waits, so that clients with long recordings cannot hold up the others.
FREE_BYTES = 4 << 20
SHARED_BYTES = 4 << 30
STALL_SECONDS = 30


class FeatureMemory:
    """The memory for features that have been received.

    What the features of all longer utterances share. When it is spent, their streams wait.

    Half-received utterances could fill it and wait for each other, so one at a time may go beyond it.
    """

    def __init__(self, total: int = SHARED_BYTES) -> None:
        self._room = total
        self._overdrawn: object = None
        self._changed = threading.Condition()

    @contextmanager
    def utterance(self, is_wanted: Callable[[], bool]) -> Iterator[Callable[[int], None]]:
        """Give a function that waits for room for more bytes of one utterance, held until the block ends."""
        received = held = 0

        def add(size: int) -> None:
            nonlocal received, held
            received += size
            if not (more := max(received - FREE_BYTES, 0) - held):
                return
            with self._changed:
                while not self._changed.wait_for(lambda: self._room >= more or self._overdrawn in (None, add), 0.2):
                    if not is_wanted():
                        raise CancelledError
                if self._room < more:
                    self._overdrawn = add
                self._room, held = self._room - more, held + more

        try:
            yield add
        finally:
            with self._changed:
                self._room += held
                if self._overdrawn is add:
                    self._overdrawn = None
                self._changed.notify_all()


class Watchdog:
    """Calls `on_stall`, on another thread, if a block goes STALL_SECONDS without a `feed`. That must end the wait."""

    def __init__(self, on_stall: Callable[[], object]) -> None:
        self._on_stall, self._has_ended = on_stall, threading.Event()
        self.feed()

    def feed(self) -> None:
        """Start the time again."""
        self._deadline = time.monotonic() + STALL_SECONDS

    def __enter__(self) -> Self:
        threading.Thread(target=self._watch, name="watchdog", daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._has_ended.set()

    def _watch(self) -> None:
        while not self._has_ended.wait(self._deadline - time.monotonic()):
            if time.monotonic() >= self._deadline:
                self._on_stall()
                return


def without_stalls(items: Iterator[T], on_stall: Callable[[], object]) -> Iterator[T]:
    """Iterate over `items`, with a `Watchdog` on the wait for each."""
    while True:
        with Watchdog(on_stall):
            try:
                item = next(items)
            except StopIteration:
                return
        yield item
