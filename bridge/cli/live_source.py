"""The source of `transcribe --live`: a recorder's pipe, which may pause, and which Ctrl-C ends."""

import os
import select
import signal
import time
from collections.abc import Iterator
from typing import Self

from bridge.audio.packets import PAUSE_SECONDS, Pause

_READ_BYTES = 1 << 16
# A recorder that was stopped by the same Ctrl-C still writes what it holds.
_DRAIN_SECONDS = 0.2


class LiveSource:
    """While it is open, a signal ends the audio and not the process, so that the last words are still recognised.

    The signal takes its usual effect on leaving. A second one does so at once.
    """

    def __init__(self, descriptor: int) -> None:
        self._descriptor, self._signal = descriptor, 0
        self._woken, self._wake = os.pipe()
        self._usual = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)}

    def __enter__(self) -> Self:
        for number, handler in self._usual.items():
            if callable(handler):
                signal.signal(number, self._stop)
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        self._restore()
        if self._signal and kind is None:
            signal.raise_signal(self._signal)

    def packets(self) -> Iterator[bytes | Pause]:
        """What the source gives, until it ends or a signal comes. Any thread may read this."""
        while not self._signal:
            if not select.select([self._descriptor, self._woken], [], [], PAUSE_SECONDS)[0]:
                yield Pause.PAUSE
            elif not self._signal:
                if not (data := os.read(self._descriptor, _READ_BYTES)):
                    return
                yield data
        deadline, rest = time.monotonic() + _DRAIN_SECONDS, b""
        while select.select([self._descriptor], [], [], max(deadline - time.monotonic(), 0))[0]:
            rest += (data := os.read(self._descriptor, _READ_BYTES))
            if not data or len(rest) > 2 * _READ_BYTES:
                break
        yield rest

    def _stop(self, number: int, _: object) -> None:
        self._signal = number
        self._restore()
        os.write(self._wake, b"\0")

    def _restore(self) -> None:
        for number, handler in self._usual.items():
            signal.signal(number, handler)
