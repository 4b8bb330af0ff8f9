"""Transcribe many files in several processes, since Python's lock keeps one to eight cores or so."""

import logging
import multiprocessing
import os
import signal
import threading
from collections.abc import Callable
from concurrent.futures import Future, ProcessPoolExecutor, wait
from concurrent.futures.process import BrokenProcessPool
from contextlib import ExitStack
from pathlib import Path
from typing import cast

from bridge.errors import BridgeError
from bridge.transcripts.request import Advance, Request
from bridge.transcripts.transcript import Transcript

Transcribe = Callable[[Path, Request, Advance], list[Transcript]]


class FileWorkers:
    """Processes that each load the system, and take a file at a time. They end when this one does."""

    def __init__(self, count: int, load: Callable[[ExitStack], Transcribe]) -> None:
        """Fork them. This process must have no threads yet."""
        self.count, self._running = count, set[Future[list[Transcript]]]()
        self._pool = ProcessPoolExecutor(count, multiprocessing.get_context("fork"), _Worker.begin, (load,))
        self._pool.submit(int)  # the first task is what starts them

    def transcribe(self, path: Path, request: Request, advance: Advance) -> list[Transcript]:
        """A file's transcripts. `advance` is told of no progress within it, but may end the wait by raising."""
        try:
            self._running.add(result := self._pool.submit(_Worker.transcribe, path, request))
            while wait([result], 0.2).not_done:
                advance(0)
            self._running.remove(result)
            return result.result()
        except BrokenProcessPool:
            raise BridgeError("a worker process has died, perhaps for lack of memory: see --workers") from None

    def close(self) -> None:
        """End the workers. They are waited for, so that their time counts as ours, unless a file was given up."""
        self._pool.shutdown(wait=not self._running, cancel_futures=True)


class _Worker:
    """What a worker process holds."""

    load: Callable[[ExitStack], Transcribe]
    stack, loaded = ExitStack(), cast(Transcribe | None, None)

    @classmethod
    def begin(cls, load: Callable[[ExitStack], Transcribe]) -> None:
        cls.load = load
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            if signal.getsignal(number) != signal.SIG_IGN:
                signal.signal(number, signal.SIG_DFL)
        threading.Thread(target=_leave_with_parent, daemon=True).start()

    @classmethod
    def transcribe(cls, path: Path, request: Request) -> list[Transcript]:
        if not cls.loaded:
            logging.disable(logging.WARNING)  # the parent has loaded the same system, and said all that there is to say
            cls.loaded = cls.load(cls.stack)
            logging.disable(logging.NOTSET)
        return cls.loaded(path, request, lambda _: None)


def _leave_with_parent() -> None:
    cast(multiprocessing.Process, multiprocessing.parent_process()).join()
    os._exit(0)
