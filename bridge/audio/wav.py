"""The header of a WAV file. Programs that write to a pipe, or crash, leave sizes in it that are not true."""

import re
import struct
from collections.abc import Callable
from typing import NamedTuple

from bridge.arrays import Array

SIGNATURE = re.compile(rb"(?:RIFF|RIFX|RF64|BW64)....WAVE", re.DOTALL)
CHUNK_NAME = re.compile(rb"[A-Za-z_][\w ]{3}")

PCM, FLOAT, _EXTENSIBLE = 1, 3, 0xFFFE
# A program that cannot know the size claims 0, or about 2 or 4 GiB.
_STAND_IN_SIZES = (range(1), range(0x7FFF0000, 0x80000001), range(0xFFFF0000, 0x100000000))
_MOST_CHUNKS = 1000


class WavHeader(NamedTuple):
    """How a WAV file's samples are stored, and where."""

    encoding: int
    channels: int
    rate: int
    bytes_a_second: int
    bits: int
    data_start: int
    data_size: int | None
    """In bytes; None if the writer did not know it."""


def read_header(read: Callable[[int, int], bytes]) -> WavHeader | None:
    """Parse a file that starts with SIGNATURE, by `read(offset, size)`. None if it ends before its samples begin."""
    start = read(0, 12)
    order, at, form, long_size = ">" if start.startswith(b"RIFX") else "<", 12, bytes(26), None
    for _ in range(_MOST_CHUNKS):
        if len(chunk := read(at, 8)) < 8:
            break
        name, size = struct.unpack(f"{order}4sI", chunk)
        if name == b"fmt ":
            form = read(at + 8, 26).ljust(26, b"\0")
        elif name == b"ds64":
            long_size = int.from_bytes(read(at + 16, 8), "little", signed=True)
        elif name == b"data":
            encoding, channels, rate, bytes_a_second, _, bits, inner = struct.unpack(f"{order}HHIIHH8xH", form)
            if long_size is None:  # as in Kaldi, the size of the whole file may show that neither is known
                is_unknown = start[4:8] in (bytes(4), b"\xff" * 4) or any(size in sizes for sizes in _STAND_IN_SIZES)
            else:
                size, is_unknown = long_size, long_size <= 0
            encoding = inner if encoding == _EXTENSIBLE else encoding
            return WavHeader(encoding, channels, rate, bytes_a_second, bits, at + 8, None if is_unknown else size)
        at += 8 + size + size % 2
    return None


def wav_bytes(samples: Array, rate: int) -> bytes:
    """A WAV file of [samples] or [samples, channels] of int16 or float32."""
    encoding, channels = FLOAT if samples.dtype.kind == "f" else PCM, samples.shape[1] if samples.ndim > 1 else 1
    size, width = min(samples.nbytes, 0xFFFF0000), channels * samples.itemsize
    form = struct.pack("<4sIHHIIHH", b"fmt ", 16, encoding, channels, rate, rate * width, width, 8 * samples.itemsize)
    return struct.pack("<4sI4s24s4sI", b"RIFF", 36 + size, b"WAVE", form, b"data", size) + samples.tobytes()
