"""Give a step that needs context its rows, as they arrive."""

from typing import Any

import numpy as np
from numpy.typing import NDArray


class ContextWindow:
    """Holds rows back until `right` more have come, and keeps `left` of those that are done."""

    def __init__(self, left: int, right: int, unit: int = 1) -> None:
        """Set the windows' sizes. Each window, and the new part of it, starts at a multiple of `unit`."""
        self._left, self._right, self._unit = -(-left // unit) * unit, right, unit
        self._held: NDArray[Any] | None = None
        self._done = 0

    def push(self, rows: NDArray[Any], *, is_last: bool) -> tuple[NDArray[Any], slice]:
        """A window, and the part of it that has its context for the first time. That may be empty."""
        window = rows if self._held is None else np.concatenate([self._held, rows])
        ready = len(window) if is_last else (len(window) - self._right) // self._unit * self._unit
        new = slice(self._done, max(ready, self._done))
        self._done = min(new.stop, self._left)
        self._held = window[new.stop - self._done :]
        return window, new
