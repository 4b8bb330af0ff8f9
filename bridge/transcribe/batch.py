"""Transcribe audio files, several at a time."""

import logging
import queue
import threading
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextlib import closing

from bridge.errors import BridgeError, error_context
from bridge.transcribe.inputs import Input
from bridge.transcribe.progress import Progress
from bridge.transcripts.request import Advance
from bridge.transcripts.transcript import Transcript

log = logging.getLogger(__name__)


def transcribe_files(
    transcribe: Callable[[Input, Advance], list[Transcript]],
    inputs: Sequence[Input],
    threads: int,
    *,
    in_order: bool,
    is_quiet: bool,
) -> Generator[tuple[Input, list[Transcript]], None, None]:
    """Each file's transcripts, with a progress bar on a terminal. A bad file fails once the rest are done."""
    failed, has_stopped = 0, threading.Event()
    ready: queue.SimpleQueue[Future[tuple[Input, list[Transcript]]]] = queue.SimpleQueue()
    with (
        closing(Progress(len(inputs), is_quiet=is_quiet)) as bar,
        ThreadPoolExecutor(threads, "file") as pool,
    ):

        def with_progress(audio: Input) -> tuple[Input, list[Transcript]]:
            shown = 0.0

            def advance(share: float) -> None:
                nonlocal shown
                if has_stopped.is_set():
                    raise CancelledError
                bar.advance(share - shown)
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
                with bar.hidden():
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
