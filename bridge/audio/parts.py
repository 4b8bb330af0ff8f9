"""Find the recordings in a file's bytes. `cat a b` joins several, and FFmpeg alone would often read only the first."""

import io
import re
from collections.abc import Callable, Iterator
from typing import IO, NamedTuple

from bridge.audio import wav
from bridge.audio.wav import WavHeader
from bridge.errors import InputError

MOST_PARTS = 20_000

_ID3 = rb"ID3[\x02-\x04]\0[\0\x10\x20\x40\x80][\0-\x7f]{4}"
_OGG_PAGE = b"OggS\0"
# How each kind of file begins, in enough bytes that no audio holds them by chance.
_SIGNATURES = [
    re.compile(pattern, re.DOTALL)
    for pattern in (
        _OGG_PAGE + rb"\x02\0{8}",
        rb"fLaC[\0\x80]\0\0\x22",
        rb"\0\0\0[\x10-\x40]ftyp[ -~]{4}",
        rb"\x1a\x45\xdf\xa3.{0,40}\x42\x82.(?:webm|matroska)",
        rb"\x30\x26\xb2\x75\x8e\x66\xcf\x11",  # WMA
        rb"FORM....AIF[FC]",
        rb"NIST_1A\n",
        rb"#!AMR(?:-WB)?\n",
        rb"caff\0\x01\0\0",
        rb"\.snd\0\0.{6}\0\0\0",
        rb"riff\x2e\x91\xcf\x11\xa5\xd6",  # Wave64
    )
]
_TAGGED = re.compile(_ID3 + rb"(?:[A-Z]{2}|\0\0)")
# An MP3 encoder that can seek writes a silent first frame, which counts the others.
_XING = re.compile(
    rb"\xff[\xe2\xe3\xf2\xf3\xfa\xfb].{2,4}\0{7,32}(?:Xing|Info)\0\0\0[\x01\x03\x05\x07\x0b\x0f](....)", re.DOTALL
)
_VBRI = re.compile(rb"\xff.{35}VBRI\0\x01.{8}(....)", re.DOTALL)
_NEXT_MP3 = re.compile(_TAGGED.pattern + b"|" + _XING.pattern, re.DOTALL)
_NEXT_WAV = re.compile(rb"RIFF....WAVE(?:fmt |JUNK|LIST|bext)", re.DOTALL)
_HEAD_BYTES, _SCAN_BYTES = 64, 1 << 16
_ID3V1_BYTES, _LONGEST_OGG_PAGE = 128, 65_307
# Fewer bytes than this after a WAV file's samples are padding or a tag, whatever they hold.
_SLACK_BYTES = 1024


class Part(NamedTuple):
    """Where one recording lies in a file."""

    start: int
    end: int
    wav: WavHeader | None = None
    """For a WAV file, which then ends with its last sample."""


class Window(io.RawIOBase):
    """Some bytes of a file, as a file of their own that has no name."""

    def __init__(self, file: IO[bytes], start: int, end: int, *, can_seek: bool = True) -> None:
        self._file, self._start, self.size, self._can_seek, self._at = file, start, end - start, can_seek, 0

    def read_at(self, offset: int, size: int) -> bytes:
        """Up to `size` bytes from `offset` on."""
        if not 0 <= offset < self.size:
            return b""
        self._file.seek(self._start + offset)
        return self._file.read(min(size, self.size - offset))

    def read(self, size: int = -1) -> bytes:
        data = self.read_at(self._at, size if size >= 0 else self.size)
        self._at += len(data)
        return data

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._at = offset + (0, self._at, self.size)[whence]
        return self._at

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return self._can_seek


def has_signature(head: bytes) -> bool:
    """Whether `head` is the start of an audio file with a header or a tag."""
    return any(pattern.match(head) for pattern in (wav.SIGNATURE, _TAGGED, *_SIGNATURES))


def mp3_seconds(head: bytes) -> float:
    """The length that an MP3 file's first frame records, less the few frames that may be padding; 0 if none."""
    if not (found := _XING.match(head) or _VBRI.match(head)):
        return 0.0
    version, rate = head[1] >> 3 & 3, (44100, 48000, 32000, 48000)[head[2] >> 2 & 3]
    # MPEG-2 halves both a frame's 1152 samples and the rate, and MPEG-2.5 halves the rate again.
    return max(int.from_bytes(found[1], "big") - 4, 0) * 1152 * (2 if version == 0 else 1) / rate


def find_parts(file: IO[bytes]) -> list[Part]:
    """The recordings in a file, without their ID3 tags. One whose bytes show that it is cut short is refused."""
    parts = []
    for count, part in enumerate(_parts(file, file.seek(0, io.SEEK_END))):
        if count == MOST_PARTS:
            raise InputError(f"expected a file that is joined from at most {MOST_PARTS} others")
        if part.end > part.start:
            parts.append(part)
    return parts


def _parts(file: IO[bytes], size: int) -> Iterator[Part]:
    start = 0
    while start < size:
        rest = Window(file, start, size)
        head = rest.read_at(0, _HEAD_BYTES)
        if re.match(_ID3, head):
            used, part = 10 + sum(byte << 7 * (3 - place) for place, byte in enumerate(head[6:10])), Part(0, 0)
            used += 10 if head[5] == 0x10 else 0  # a footer
            if used > rest.size:
                raise InputError("the data is cut short: it ends within an ID3 tag")
        elif wav.SIGNATURE.match(head):
            used, part = _wav_part(rest)
        else:
            used, part = _other_part(rest, head)
        yield Part(start + part.start, start + part.end, part.wav)
        start += used


def _other_part(rest: Window, head: bytes) -> tuple[int, Part]:
    """The bytes that a recording takes, and its audio among them. It ends where another of its kind begins."""
    is_ogg, is_bare = head.startswith(_OGG_PAGE), head[:1] in (b"\xff", b"\0")  # MP3 and AAC frames have no header
    signature = next((known for known in _SIGNATURES if known.match(head)), _NEXT_MP3 if is_bare else None)
    first = 1
    # An Ogg file has a first page for each of its streams, one after another.
    while is_ogg and signature and signature.match(page := rest.read_at(first - 1, 27 + 255)):
        first += _ogg_page_size(page)
    end = used = _find(signature, rest.read_at, first, rest.size) if signature else rest.size
    if signature and rest.read_at(end - _ID3V1_BYTES, 3) == b"TAG":
        end -= _ID3V1_BYTES
    if head.startswith(b"riff") and end < (claimed := int.from_bytes(head[16:24], "little")) < 1 << 62:
        raise InputError(f"the data is cut short: expected {claimed} bytes, found {end}")
    if is_ogg:
        tail = rest.read_at(max(end - _LONGEST_OGG_PAGE, 0), min(end, _LONGEST_OGG_PAGE))
        if (last := tail.rfind(_OGG_PAGE)) >= 0 and last + _ogg_page_size(tail[last:]) > len(tail):
            raise InputError("the data is cut short: expected the last page of an Ogg stream")
    return used, Part(0, end)


def _ogg_page_size(page: bytes) -> int:
    segments = sum(page[26:27])
    return 27 + segments + sum(page[27 : 27 + segments])


def _wav_part(rest: Window) -> tuple[int, Part]:
    if not (header := wav.read_header(rest.read_at)):
        raise InputError("the data is cut short: expected a WAV file's samples after its header")
    end = header.data_start + (header.data_size or 0)
    if end > rest.size + 1:  # it may lack its last pad byte, which is harmless
        raise InputError(f"the data is cut short: expected {end} bytes, found {rest.size}")
    used = _find(_NEXT_WAV, rest.read_at, end, rest.size)
    following = rest.read_at(after := end + end % 2, _HEAD_BYTES)
    if header.data_size is not None and has_signature(following):
        return after, Part(0, end, header)
    # What is not a chunk of tags is more samples: the writer stopped before it had counted them.
    sizes = (int.from_bytes(following[4:8], "little"), int.from_bytes(following[4:8], "big"))
    is_chunk = any(wav.CHUNK_NAME.match(name) for name in (following, rest.read_at(end, 4))) and min(sizes) <= used
    is_padding = used - end < _SLACK_BYTES and header.data_size is not None
    return used, Part(0, min(end, rest.size) if is_chunk or is_padding else used, header)


def _find(signature: re.Pattern[bytes], read: Callable[[int, int], bytes], start: int, end: int) -> int:
    """Where `signature` next occurs from `start` on, or else `end`."""
    for at in range(start, end, _SCAN_BYTES):
        if found := signature.search(read(at, _SCAN_BYTES + _HEAD_BYTES)):
            return at + found.start()
    return end
