"""Transcribe audio files, several at a time."""

import logging
import threading
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor
from pathlib import Path

from tqdm import tqdm

from bridge.errors import BridgeError, error_context
from bridge.forward.transcript import Advance, Transcript

log = logging.getLogger(__name__)

_BAR = "{percentage:3.0f}%|{bar}| {elapsed}<{remaining}"


def transcribe_files(
    transcribe: Callable[[Path, Advance], list[Transcript]], paths: Sequence[Path], threads: int
) -> Generator[tuple[Path, list[Transcript]], None, None]:
    """Each file's transcripts, in order, with a progress bar on a terminal. A bad file fails once the rest are done."""
    failed, has_stopped, counting = 0, threading.Event(), threading.Lock()
    with (
        tqdm(total=len(paths), bar_format=_BAR, leave=False, disable=None) as bar,
        ThreadPoolExecutor(threads, "file") as pool,
    ):

        def advance(share: float, _: float) -> None:
            if has_stopped.is_set():
                raise CancelledError
            with counting:
                bar.update(min(share, max(len(paths) - bar.n, 0)))

        def named(path: Path) -> list[Transcript]:
            with error_context(str(path)):
                return transcribe(path, advance)

        results = [pool.submit(named, path) for path in paths]
        try:
            for path, result in zip(paths, results, strict=True):
                error = result.exception()
                with bar.external_write_mode():
                    if isinstance(error, BridgeError):
                        log.error("%s", error)
                        failed += 1
                    else:
                        yield path, result.result()
        finally:
            has_stopped.set()
            pool.shutdown(cancel_futures=True)
    if failed:
        raise BridgeError(f"{failed} of {len(paths)} files were not transcribed")
