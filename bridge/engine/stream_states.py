"""The states of a network's live streams, as rows of tables that stay on the device."""

import threading
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from bridge.engine.io_binding import Tables
from bridge.engine.runner import Runner
from bridge.model.device import Device

# Only the streams of one page can share a batch.
_STREAMS_A_PAGE = 64


@dataclass(eq=False)
class Page:
    """Tables whose row 0 stays zeros. Each stream has two of the other rows, from one of the `free` ones on."""

    device: Device
    tables: Tables
    free: list[int]


class StreamState:
    """The two rows of a page that hold a live stream's recurrent state. They are free again once it is gone.

    A step reads one row and writes the other, so that a batch that has failed can be run again.
    """

    def __init__(self, page: Page) -> None:
        self.page, self._first, self._current = page, page.free.pop(), 0
        # No lock here: the garbage collector may call it at any moment, and append is atomic.
        weakref.finalize(self, page.free.append, self._first)

    def advance(self) -> tuple[int, int]:
        """The row that the next step reads, and the one that it writes."""
        read, self._current = self._current, self._first + (self._current == self._first)
        return read, self._current


class StateStore:
    """The pages of one network, on all of its devices."""

    def __init__(self, runners: Mapping[Device, Runner], shapes: Mapping[str, Sequence[int]]) -> None:
        self._runners, self._shapes = runners, shapes
        self._pages: dict[Device, list[Page]] = {device: [] for device in runners}
        self._lock = threading.Lock()

    def take(self, devices: Sequence[Device]) -> StreamState:
        """The state of a new stream, on the one of `devices` that has the fewest."""
        with self._lock:
            device = min(devices, key=lambda d: sum(_STREAMS_A_PAGE - len(page.free) for page in self._pages[d]))
            if not (page := next((page for page in self._pages[device] if page.free), None)):
                tables = self._runners[device].zeros(1 + 2 * _STREAMS_A_PAGE, self._shapes)
                self._pages[device].append(page := Page(device, tables, list(range(2 * _STREAMS_A_PAGE - 1, 0, -2))))
            return StreamState(page)
