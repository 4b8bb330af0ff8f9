"""Audio files of any kind, a block at a time, at the rate that a model takes."""

import os
import shutil
import stat
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO

import numpy as np
import soundfile
import soxr

from bridge.errors import InputError
from bridge.files import open_bytes
from bridge.forward.packets import check_range
from bridge.kaldi.objects import Array
from bridge.kaldi.waves import check_whole, with_true_size

_BLOCK_SAMPLES = 1 << 16
_HEAD_BYTES = 1 << 16
_LOWEST_RATE, _HIGHEST_RATE = 1000, 768_000
_UNKNOWN_LENGTH = 1 << 62


class _Forward(soundfile.SoundFile):  # type: ignore[misc]
    """soundfile seeks after every read if it can, and a seek makes an MP3 decoder lose what earlier frames left."""

    def seekable(self) -> bool:
        return False


class AudioFile:
    """An open recording."""

    def __init__(self, sound: soundfile.SoundFile, head: bytes) -> None:
        self._sound = sound
        self.rate: int = sound.samplerate
        self.channels: int = sound.channels
        self.length: int = sound.frames
        # Without one of these tags, an MP3 file's length is only an estimate.
        is_estimate = sound.format == "MP3" and b"Xing" not in head and b"Info" not in head
        self._claimed_samples: int = 0 if is_estimate or sound.frames >= _UNKNOWN_LENGTH else sound.frames

    def blocks(self) -> Iterator[Array]:
        """[samples, channels] float32, between -1 and 1."""
        count = 0
        while len(block := self._sound.read(_BLOCK_SAMPLES, "float32", always_2d=True)):
            count += len(block)
            yield block
        if count < self._claimed_samples:
            claimed, found = self._claimed_samples / self.rate, count / self.rate
            raise InputError(f"the data is cut short: expected {claimed:.2f} s of audio, found {found:.2f} s")


@contextmanager
def open_audio(source: Path | IO[bytes]) -> Iterator[AudioFile]:
    """Open a file of any format that libsndfile reads. `-` is stdin."""
    try:
        with ExitStack() as stack:
            file = stack.enter_context(open_bytes(source)) if isinstance(source, Path) else source
            if not (is_file := stat.S_ISREG(os.fstat(file.fileno()).st_mode)):
                file = _copy(file, stack)
            size, head = os.fstat(file.fileno()).st_size, os.pread(file.fileno(), _HEAD_BYTES, 0)
            if is_file:
                check_whole(head, size)
            if (mended := with_true_size(head, size)) != head:
                file = _copy(file, stack) if is_file else file
                os.pwrite(file.fileno(), mended, 0)
            if head.startswith(b"OggS") and not _ends_ogg(os.pread(file.fileno(), size, max(size - _HEAD_BYTES, 0))):
                raise InputError("the data is cut short: expected the last page of an Ogg stream")
            # libsndfile closes a descriptor that it cannot read, whatever it is told, so it gets its own.
            yield AudioFile(stack.enter_context(_Forward(os.dup(file.fileno()))), head)
    except soundfile.LibsndfileError as error:
        reason = error.error_string.rstrip(".")
        raise InputError(f"expected whole audio, such as WAV, FLAC, MP3 or Ogg: {reason}") from None
    except OSError as error:
        raise InputError(f"cannot read it: {error.strerror}") from None


def _copy(source: IO[bytes], stack: ExitStack) -> IO[bytes]:
    """A nameless file with what is left of `source`."""
    copy = stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
    shutil.copyfileobj(source, copy)
    copy.seek(0)
    return copy


def _ends_ogg(tail: bytes) -> bool:
    """Whether `tail` ends with a whole page. libsndfile takes a cut Ogg file for a shorter one."""
    at = len(tail)
    while (at := tail.rfind(b"OggS", 0, at)) >= 0:
        sizes = tail[at + 27 : at + 27 + sum(tail[at + 26 : at + 27])]
        if at + 27 + len(sizes) + sum(sizes) == len(tail):
            return True
    return False


class Resampler:
    """Checks one channel's float32 samples, and brings them to another rate."""

    def __init__(self, rate: int, target_rate: int) -> None:
        if not _LOWEST_RATE <= rate <= _HIGHEST_RATE:
            raise InputError(f"its rate is {rate} Hz: expected {_LOWEST_RATE} to {_HIGHEST_RATE}")
        self._stream = soxr.ResampleStream(rate, target_rate, 1) if rate != target_rate else None

    def push(self, samples: Array) -> Array:
        """What the next `samples` complete."""
        check_range(samples)
        return np.asarray(self._stream.resample_chunk(np.ascontiguousarray(samples))) if self._stream else samples

    def whole(self, samples: Array) -> Array:
        """All of a recording at once."""
        return np.concatenate([self.push(samples), self.finish()])

    def finish(self) -> Array:
        """What the filter still holds."""
        nothing = np.empty(0, np.float32)
        return np.asarray(self._stream.resample_chunk(nothing, last=True)) if self._stream else nothing
