"""Transcribe audio files, several at a time."""

import logging
import threading
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor
from pathlib import Path

from tqdm import tqdm

from bridge.asr.result import Transcript
from bridge.asr.transcriber import Recording, Transcriber
from bridge.errors import BridgeError, error_context
from bridge.features.audio import open_audio

log = logging.getLogger(__name__)

_BAR = "{percentage:3.0f}%|{bar}| {elapsed}<{remaining}"


def transcribe_file(
    transcriber: Transcriber, path: Path, *, split_channels: bool, advance: Callable[[float], object] = lambda _: None
) -> list[Transcript]:
    """A transcript of the mixed channels, or one of each. `advance` is told each share of the file that is read."""
    with error_context(str(path)), open_audio(path) as audio:
        recordings = [Recording(transcriber, audio.rate) for _ in range(audio.channels if split_channels else 1)]
        for block in audio.blocks():
            for recording, samples in zip(recordings, block.T if split_channels else [block.mean(axis=1)], strict=True):
                recording.push(samples)
            advance(len(block) / max(audio.length, len(block)))
        return [recording.finish() for recording in recordings]


def transcribe_files(
    transcriber: Transcriber, paths: Sequence[Path], *, split_channels: bool
) -> Generator[tuple[Path, list[Transcript]], None, None]:
    """Each file's transcripts, in order, with a progress bar on a terminal. A bad file fails once the rest are done."""
    failed, has_stopped, counting = 0, threading.Event(), threading.Lock()
    with (
        tqdm(total=len(paths), bar_format=_BAR, leave=False, disable=None) as bar,
        ThreadPoolExecutor(transcriber.threads, "file") as pool,
    ):

        def advance(share: float) -> None:
            if has_stopped.is_set():
                raise CancelledError
            with counting:
                bar.update(min(share, max(len(paths) - bar.n, 0)))

        results = [
            pool.submit(transcribe_file, transcriber, path, split_channels=split_channels, advance=advance)
            for path in paths
        ]
        try:
            for index, path in enumerate(paths):
                error = results[index].exception()
                with bar.external_write_mode():
                    if isinstance(error, BridgeError):
                        log.error("%s", error)
                        failed += 1
                    else:
                        yield path, results[index].result()
        finally:
            has_stopped.set()
            pool.shutdown(cancel_futures=True)
    if failed:
        raise BridgeError(f"{failed} of {len(paths)} files were not transcribed")
