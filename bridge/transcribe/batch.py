"""Transcribe audio files, several at a time."""

import logging
import queue
import threading
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor

from tqdm import tqdm

from bridge.errors import BridgeError, error_context
from bridge.transcribe.inputs import Input
from bridge.transcripts.request import Advance
from bridge.transcripts.transcript import Transcript

log = logging.getLogger(__name__)

_BAR = "{percentage:3.0f}%|{bar}| {elapsed}<{remaining}"


def transcribe_files(
    transcribe: Callable[[Input, Advance], list[Transcript]],
    inputs: Sequence[Input],
    threads: int,
    *,
    in_order: bool,
    is_quiet: bool,
) -> Generator[tuple[Input, list[Transcript]], None, None]:
    """Each file's transcripts, with a progress bar on a terminal. A bad file fails once the rest are done."""
    failed, has_stopped, counting = 0, threading.Event(), threading.Lock()
    ready: queue.SimpleQueue[Future[tuple[Input, list[Transcript]]]] = queue.SimpleQueue()
    with (
        tqdm(total=len(inputs), bar_format=_BAR, leave=False, disable=is_quiet or None) as bar,
        ThreadPoolExecutor(threads, "file") as pool,
    ):

        def with_progress(audio: Input) -> tuple[Input, list[Transcript]]:
            shown = 0.0

            def advance(share: float) -> None:
                nonlocal shown
                if has_stopped.is_set():
                    raise CancelledError
                with counting:
                    bar.update(min(share - shown, max(len(inputs) - bar.n, 0)))
                shown = share

            try:
                with error_context(str(audio.path)):
                    return audio, transcribe(audio, advance)
            finally:
                advance(1)

        try:
            for audio in inputs:
                if in_order:
                    ready.put(pool.submit(with_progress, audio))
                else:
                    pool.submit(with_progress, audio).add_done_callback(ready.put)
            for _ in inputs:
                error = (result := ready.get()).exception()
                with bar.external_write_mode():
                    if isinstance(error, BridgeError):
                        log.error("%s", error)
                        failed += 1
                    else:
                        yield result.result()
        finally:
            has_stopped.set()
            pool.shutdown(cancel_futures=True)
    if failed:
        raise BridgeError(f"{failed} of {len(inputs)} files were not transcribed")
