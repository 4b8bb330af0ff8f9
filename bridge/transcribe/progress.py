"""Show on a terminal how far a job of several files has come."""

import contextlib
import sys
import threading
from collections.abc import Iterator

_BAR = "{percentage:3.0f}%|{bar}| {elapsed}<{remaining}"


class Progress:
    """A bar on stderr, if that is a terminal. Any number of threads may advance it."""

    def __init__(self, files: int, *, is_quiet: bool) -> None:
        self._bar, self._files, self._lock = None, files, threading.Lock()
        if sys.stderr.isatty() and not is_quiet:
            from tqdm import tqdm  # it would add a twentieth to a short job's time

            self._bar = tqdm(total=files, bar_format=_BAR, leave=False)

    def advance(self, files: float) -> None:
        """Count that many more files as done."""
        with self._lock:
            if self._bar is not None:
                self._bar.update(min(files, max(self._files - self._bar.n, 0)))

    @contextlib.contextmanager
    def hidden(self) -> Iterator[None]:
        """Make way for other output."""
        with contextlib.nullcontext() if self._bar is None else self._bar.external_write_mode():
            yield

    def close(self) -> None:
        """Take the bar away."""
        if self._bar is not None:
            self._bar.close()
