"""The packets of a live stream, as programs and recorders give them, made into 16-bit mono samples."""

import enum
import re
from collections.abc import Iterable, Iterator

import numpy as np
from numpy.typing import ArrayLike

from bridge.arrays import Array
from bridge.audio import wav
from bridge.audio.parts import has_signature
from bridge.audio.samples import MOST_CHANNELS, Mixer, as_channels, as_float, as_int16, check_range
from bridge.errors import InputError


class Pause(enum.Enum):
    """Stands among the packets where a source has sent nothing for PAUSE_SECONDS, as when a call is on hold."""

    PAUSE = enum.auto()


PAUSE_SECONDS = 3.0

Packet = bytes | bytearray | memoryview | ArrayLike

_MOST_PACKET_BYTES = 1 << 16
_SIGNATURE_BYTES, _PROBE_BYTES, _MOST_HEADER_BYTES = 64, 1 << 13, 1 << 20
# How a frame of MP3 or of AAC begins. Quiet samples can look the same, so only decoding tells.
_FRAME_START = re.compile(rb"\xff(?:[\xe2\xe3\xf2-\xf5\xfa-\xfd][\x10-\xeb]|[\xf0\xf1\xf8\xf9])")
_REMEDY = "expected raw 16-bit samples, or a WAV file of them, as from `ffmpeg -i INPUT -ar {} -f wav -`"


class PcmReader:
    """Turns a stream's packets into 16-bit little-endian mono samples.

    Recorders such as arecord send a WAV header first. That is followed, and audio in any other form is refused,
    since as samples it would be noise.
    """

    def __init__(self, rate: int) -> None:
        self._rate, self._mixer = rate, Mixer()
        self._held, self._channels = b"", 1
        self._left: float = 0
        """The bytes of samples that are still to come before a header may."""
        self._skipped = self._headers = 0

    def push(self, packet: Packet) -> bytes:
        """The samples that a packet completes. It may be an array, or any number of bytes."""
        if isinstance(packet, bytes | bytearray | memoryview):
            self._held += packet
            return self._take(is_last=False)
        return self.flush(mixer_too=False) + self._mixed(as_channels(packet))

    def flush(self, *, mixer_too: bool = True) -> bytes:
        """The samples that have been held back, for when the source ends or pauses."""
        return self._take(is_last=True) + (as_int16(self._mixer.finish()).tobytes() if mixer_too else b"")

    def _take(self, *, is_last: bool) -> bytes:
        parts = []
        while self._held:
            if self._skipped:
                self._held, self._skipped = self._held[self._skipped :], max(self._skipped - len(self._held), 0)
            elif not self._left:
                if not self._read_header(is_last):
                    break
            elif self._left < (frame := 2 * self._channels):
                self._left, self._skipped = 0, int(self._left + self._left % 2)
            elif size := int(min(len(self._held), self._left)) // frame * frame:
                data, self._held, self._left = self._held[:size], self._held[size:], self._left - size
                parts.append(data if frame == 2 else self._mixed(np.frombuffer(data, "<i2").reshape(-1, frame // 2)))
            else:
                break
        return b"".join(parts)

    def _mixed(self, channels: Array) -> bytes:
        check_range(samples := as_float(channels))
        return as_int16(self._mixer.push(samples)).tobytes()

    def _read_header(self, is_last: bool) -> bool:
        """Learn what the held bytes begin with. Returns False if more are needed."""
        held, may_be_frames = self._held, _FRAME_START.match(self._held) and not self._headers
        if len(held) < (_PROBE_BYTES if may_be_frames else _SIGNATURE_BYTES) and not is_last:
            return False
        if wav.SIGNATURE.match(held):
            header = wav.read_header(lambda offset, size: held[offset : offset + size])
            if not header and len(held) > _MOST_HEADER_BYTES:
                raise InputError(f"expected a WAV header of at most {_MOST_HEADER_BYTES} bytes")
            if header:
                self._follow(header)
            return bool(header)
        if has_signature(held) or (may_be_frames and _is_compressed(held[:_PROBE_BYTES])):
            raise InputError(f"it is compressed, or in another container: {_REMEDY.format(self._rate)}")
        size = int.from_bytes(held[4:8], "little")
        if self._headers and wav.CHUNK_NAME.match(held) and size < _MOST_HEADER_BYTES:  # tags after the samples
            self._skipped = 8 + size + size % 2
        else:
            self._left = np.inf
        return True

    def _follow(self, header: wav.WavHeader) -> None:
        is_plain = (header.encoding, header.bits) == (wav.PCM, 16) and not self._held.startswith(b"RIFX")
        if not (is_plain and 0 < header.channels <= MOST_CHANNELS):
            raise InputError(f"its WAV header says that its samples are of another kind: {_REMEDY.format(self._rate)}")
        if header.rate != self._rate:
            raise InputError(f"its WAV header says {header.rate} Hz, but the rate was given as {self._rate}")
        self._channels, self._skipped, self._left = header.channels, header.data_start, header.data_size or np.inf
        self._headers += 1


def _is_compressed(head: bytes) -> bool:
    from bridge.audio.decoding import is_compressed_audio  # few streams need FFmpeg

    return is_compressed_audio(head)


def as_pcm(packets: Iterable[Packet | Pause], rate: int) -> Iterator[bytes | Pause]:
    """What a `PcmReader` makes of `packets`, in pieces of a modest size, and their pauses."""
    reader = PcmReader(rate)
    for packet in [packets] if isinstance(packets, bytes | bytearray | memoryview | np.ndarray) else packets:
        yield from _pieces(reader.flush() if packet is Pause.PAUSE else reader.push(packet))
        if packet is Pause.PAUSE:
            yield packet
    yield from _pieces(reader.flush())


def _pieces(data: bytes) -> Iterator[bytes]:
    return (data[start : start + _MOST_PACKET_BYTES] for start in range(0, len(data), _MOST_PACKET_BYTES))
