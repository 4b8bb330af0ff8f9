"""Read recordings: wav.scp files and pipes, wave archives, and segments of either."""

import io
import math
import struct
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import soundfile
from numpy.typing import NDArray

from bridge.errors import InputError, error_context
from bridge.kaldi.objects import ObjectReader
from bridge.kaldi.readers import permissive_reading
from bridge.kaldi.records import read_key
from bridge.kaldi.specifiers import parse_rspecifier, split_offset
from bridge.kaldi.streams import is_file_name, open_input
from bridge.kaldi.text import read_map, split_words

# A program that writes to a pipe cannot know the size, and claims 0 or at least this much.
_UNKNOWN_SIZE = 0x7FFF0000
# As in extract-segments, a segment may end this long after its recording.
_OVERSHOOT_SECONDS = 0.5


class Wave(NamedTuple):
    """A recording: [samples, channels] between -1 and 1, and their rate in Hz."""

    samples: NDArray[np.float32]
    rate: int


def read_waves(rspecifier: str, segments: str = "") -> Iterator[tuple[str, Wave]]:
    """Each recording, or each line of the file `segments` in its order. Every wave has one channel."""
    spec = parse_rspecifier(rspecifier)
    if not spec.is_script:
        if segments:
            raise InputError(f"{rspecifier}: segments need an scp of recordings, not an archive")
        with error_context(spec.rxfilename), open_input(spec.rxfilename) as stream, permissive_reading(spec):
            reader = ObjectReader(stream)
            while (key := read_key(reader)) is not None:
                with error_context(f"key {key}"):
                    wave = _mono(_decode(_read_record(reader)), None)
                yield key, wave
        return
    locations = read_map(spec.rxfilename)
    parts = read_map(segments) if segments else {key: f"{key} 0 -1" for key in locations}
    loaded: dict[str, Wave] = {}
    for key, line in parts.items():
        part = None
        with permissive_reading(spec), error_context(f"{segments or spec.rxfilename}: key {key}"):
            recording, start, end, channel = _parse_segment(line)
            if recording not in locations:
                raise InputError(f"{spec.rxfilename} has no recording {recording}")
            if recording not in loaded:
                loaded = {recording: _load(locations[recording])}
            part = _cut(_mono(loaded[recording], channel), start, end)
        if part is not None:
            yield key, part


def _parse_segment(line: str) -> tuple[str, float, float, int | None]:
    try:
        recording, start, end, *channel = split_words(line)
        if len(channel) > 1 or not (0 <= float(start) < float(end) < math.inf or 0 <= float(start) > float(end) == -1):
            raise ValueError(line)
        return recording, float(start), float(end), int(channel[0]) if channel else None
    except ValueError:
        raise InputError(f"expected RECORDING START END [CHANNEL], in rising seconds; found {line!r}") from None


def _load(location: str) -> Wave:
    with error_context(location):
        with open_input(location) as stream:
            in_archive = split_offset(location)[1] is not None
            content = _read_record(ObjectReader(stream)) if in_archive else stream.read()
        if is_file_name(location):
            check_whole(content, len(content))
        return _decode(with_true_size(content, len(content)))


def check_whole(head: bytes, size: int) -> None:
    """Refuse a WAV file of `size` bytes whose header, in `head`, claims more. libsndfile would read what there is."""
    claimed = int.from_bytes(head[4:8], "little") + 8 if head.startswith(b"RIFF") else 0
    if size + 1 < claimed < _UNKNOWN_SIZE:  # a file may lack its last pad byte, which is harmless
        raise InputError(f"the data is cut short: expected {claimed} bytes, found {size}")


def with_true_size(head: bytes, size: int) -> bytes:
    """The start of a WAV file of `size` bytes, with that size in its header.

    libsndfile takes a WAV header's size of 0 at its word. As in Kaldi, it means the rest of the data.
    """
    at = 12
    while head.startswith(b"RIFF") and at + 8 <= len(head):
        name, claimed = struct.unpack_from("<4sI", head, at)
        if name == b"data" and not (claimed and head[4:8].strip(b"\0")):
            riff_size, data_size = (struct.pack("<I", min(size - end, 2**32 - 1)) for end in (8, at + 8))
            return b"".join([b"RIFF", riff_size, head[8 : at + 4], data_size, memoryview(head)[at + 8 :]])
        at = len(head) if name == b"data" else at + 8 + claimed + claimed % 2
    return head


def _read_record(reader: ObjectReader) -> bytes:
    if not (head := bytes(reader.read(8))).startswith(b"RIFF"):
        raise InputError(f"expected a WAV recording; found {head!r}")
    return head + reader.read(struct.unpack("<I", head[4:])[0])


def _decode(content: bytes) -> Wave:
    try:
        return Wave(*soundfile.read(io.BytesIO(content), dtype="float32", always_2d=True))
    except soundfile.LibsndfileError as error:
        raise InputError(f"expected audio: {error.error_string}") from None


def _mono(wave: Wave, channel: int | None) -> Wave:
    count = wave.samples.shape[1]
    if channel is None and count > 1:
        raise InputError(f"it has {count} channels: choose one in segments, or with `sox FILE -t wav - remix 1 |`")
    if not 0 <= (channel := channel or 0) < count:
        raise InputError(f"it has {count} channels: expected a channel from 0 to {count - 1}, found {channel}")
    return Wave(wave.samples[:, channel : channel + 1], wave.rate)


def _cut(wave: Wave, start: float, end: float) -> Wave:
    seconds = len(wave.samples) / wave.rate
    if start > seconds or end > seconds + _OVERSHOOT_SECONDS:
        raise InputError(f"the segment {start:g} to {end:g} s is outside its recording of {seconds:g} s")
    stop = None if end == -1 else int(end * wave.rate + 0.5)
    return Wave(wave.samples[int(start * wave.rate + 0.5) : stop].copy(), wave.rate)
