"""Read recordings: wav.scp files and pipes, wave archives, and segments of either."""

import io
import math
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from bridge.audio import wav
from bridge.audio.files import AudioFile
from bridge.audio.headerless import headerless_kind
from bridge.audio.parts import Part
from bridge.errors import InputError, error_context
from bridge.kaldi.objects import ObjectReader
from bridge.kaldi.readers import permissive_reading
from bridge.kaldi.records import read_key
from bridge.kaldi.specifiers import parse_rspecifier, split_offset
from bridge.kaldi.streams import is_file_name, open_input
from bridge.kaldi.text import read_map, split_words

# As in extract-segments, a segment may end this long after its recording.
_OVERSHOOT_SECONDS = 0.5


class Wave(NamedTuple):
    """A recording: [samples, channels] between -1 and 1, and their rate in Hz."""

    samples: NDArray[np.float32]
    rate: int


def read_waves(rspecifier: str, segments: str = "", channel: int | None = None) -> Iterator[tuple[str, Wave]]:
    """Each recording, or each line of the file `segments` in its order.

    Every wave has one channel: the one that its segment names, else `channel`, else its only one.
    """
    spec = parse_rspecifier(rspecifier)
    if not spec.is_script:
        if segments:
            raise InputError(f"{rspecifier}: segments need an scp of recordings, not an archive")
        with error_context(spec.rxfilename), open_input(spec.rxfilename) as stream, permissive_reading(spec):
            reader = ObjectReader(stream)
            while (key := read_key(reader)) is not None:
                with error_context(f"key {key}"):
                    wave = _mono(_decode(_read_record(reader)), channel)
                yield key, wave
        return
    locations = read_map(spec.rxfilename)
    parts = read_map(segments) if segments else {key: f"{key} 0 -1" for key in locations}
    loaded: dict[str, Wave] = {}
    for key, line in parts.items():
        part = None
        with permissive_reading(spec), error_context(f"{segments or spec.rxfilename}: key {key}"):
            recording, start, end, chosen = _parse_segment(line)
            if recording not in locations:
                raise InputError(f"{spec.rxfilename} has no recording {recording}")
            if recording not in loaded:
                loaded = {recording: _load(locations[recording])}
            part = _cut(_mono(loaded[recording], channel if chosen is None else chosen), start, end)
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
        return _decode(content, headerless_kind(Path(location)), is_piped=not is_file_name(location))


def _read_record(reader: ObjectReader) -> bytes:
    if not (head := bytes(reader.read(8))).startswith(b"RIFF"):
        raise InputError(f"expected a WAV recording; found {head!r}")
    return head + reader.read(struct.unpack("<I", head[4:])[0])


def _decode(content: bytes, headerless: str = "", *, is_piped: bool = False) -> Wave:
    """Read one recording of a wav.scp.

    As in Kaldi, a WAV header's size is taken at its word, unless a pipe that has succeeded gave less.
    """
    parts = None
    header = wav.SIGNATURE.match(content) and wav.read_header(lambda offset, size: content[offset : offset + size])
    if header and header.data_size and ((end := header.data_start + header.data_size) <= len(content) or is_piped):
        parts = [Part(0, min(end, len(content)), header)]
    blocks = list(AudioFile(io.BytesIO(content), headerless, parts).blocks())
    if len({(samples.shape[1], rate) for samples, rate in blocks}) > 1:
        raise InputError("it is joined from recordings with different rates or channels: expected one of each")
    if not blocks:
        return Wave(np.empty((0, 1), np.float32), header.rate if header else 16000)
    return Wave(np.concatenate([block.samples for block in blocks]), blocks[0].rate)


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
