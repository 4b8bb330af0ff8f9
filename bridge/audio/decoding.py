"""Decode one recording's container and codec with FFmpeg. The only module that imports PyAV."""

import contextlib
import io
import math
from collections.abc import Iterator
from typing import IO, Any, NamedTuple, cast

import av
import numpy as np
from av.container import InputContainer
from av.stream import Discard

from bridge.arrays import Array
from bridge.audio.headerless import HEADERLESS
from bridge.audio.parts import Part, Window, mp3_seconds
from bridge.audio.samples import check_rate
from bridge.errors import InputError

# In these, each packet has a true time, so a gap between two is a pause.
_TIMED = ("asf", "avi", "flv", "matroska", "mov", "mpeg", "mpegts", "mxf", "nut", "ogg")
_UNTIMED = (
    *("aac", "ac3", "aiff", "amr", "ape", "au", "avr", "caf", "dss", "dts", "eac3", "flac", "gsm", "iff", "ircam"),
    *("mp3", "mpc", "mpc8", "nistsphere", "oma", "pvf", "qcp", "rm", "shn", "sox", "tta", "voc", "w64", "wav", "wv"),
)
# Other formats, such as playlists, name files and addresses to open. Nor is a picture decoded only to learn its size.
_SAFE_OPTIONS = {"protocol_whitelist": "none", "codec_whitelist": "none"}
# A broadcast's clock may jump. As in ffmpeg, a longer gap there is no pause.
_JUMPING, _LONGEST_BROADCAST_GAP_SECONDS = ("mpeg", "mpegts"), 10
_LEAST_GAP_SECONDS, _LONGEST_GAP_SECONDS = 0.1, 4 * 3600
# A lossy codec's packets may be undecodable where two files were joined, and its length leaves out some padding.
_MOST_LOST_SECONDS, _LOSSY_SLACK_SECONDS, _EXACT_SLACK_SECONDS = 1.0, 0.25, 0.01
# What sox claims of an AIFF file that it writes to a pipe, less rounding.
_STAND_IN_BYTES = range(0x7EFF0000, 0x7F000001)
_BLOCK_SAMPLES, _TAG_BYTES = 1 << 16, 1 << 16
_SAMPLE_TYPES = {"u8": "u1", "s16": "i2", "s32": "i4", "s64": "i8", "flt": "f4", "dbl": "f8"}


class Block(NamedTuple):
    """A stretch of a recording's samples, as a decoder gives them."""

    samples: Array
    """[samples, channels] float32, between -1 and 1."""
    rate: int


class PartDecoder(contextlib.ExitStack):
    """Decodes one of the recordings that a file holds, and keeps it open until closed."""

    def __init__(self, file: IO[bytes], part: Part, headerless: str = "") -> None:
        super().__init__()
        self._size, self._position = part.end - part.start, 0
        form, options = HEADERLESS[headerless] if headerless else (None, {})
        if part.wav:
            form, options = "wav", {"ignore_length": "1", "max_size": "16384", "max_probe_packets": "1"}
        with contextlib.ExitStack() as on_failure:
            window = Window(file, part.start, part.end, can_seek=not part.wav)
            self._container = on_failure.enter_context(_open(window, form, options))
            self._format = self._container.format.name.partition(",")[0]
            self._stream = _audio_stream(self._container)
            self.seconds = self._recorded_seconds(file, part) if not headerless else 0.0
            """The length that its header records; 0 if none."""
            self.push(on_failure.pop_all())
        self._is_lossy = self._stream.codec_context.codec.lossy
        self._origin, self._reached = math.inf, 0.0

    @property
    def share_read(self) -> float:
        """How far through its bytes the blocks so far are, from 0 to 1."""
        return min(self._position / self._size, 1.0)

    def blocks(self) -> Iterator[Block]:
        """All of the audio. Where packets are missing or undecodable there is silence, so later times stay true."""
        held = av.AudioFifo()
        for silence, frame in self._frames():
            if silence:
                yield from _emptied(held)
                yield from _silence(silence, frame)
            frame.pts = None
            try:
                held.write(frame)
            except ValueError:  # its rate, channels or type of sample are new
                yield from _emptied(held)
                (held := av.AudioFifo()).write(frame)
            if held.samples >= _BLOCK_SAMPLES:
                yield from _emptied(held)
        yield from _emptied(held)

    def _frames(self) -> Iterator[tuple[float, av.AudioFrame]]:
        """Each frame, after the seconds of silence that go before it."""
        is_timed = self._format in _TIMED
        decode, has_silence_frames = self._stream.codec_context.decode, "amr" in self._stream.codec_context.name
        seconds = lost_seconds = 0.0
        good_bytes = lost_bytes = 0
        for packet in self._packets():
            try:
                frames = decode(packet)
            except av.FFmpegError:
                lost_seconds += float((packet.duration or 0) * (packet.time_base or 0))
                lost_bytes += 0 if has_silence_frames else packet.size
                continue
            if lost_bytes and packet.size:
                if not self._is_lossy or lost_bytes * seconds > _MOST_LOST_SECONDS * max(good_bytes, 1):
                    raise InputError(f"it is damaged: its audio cannot be decoded at {seconds:.2f} s")
                lost_bytes = 0
            good_bytes += packet.size
            for frame in frames:
                gap, lost_seconds = lost_seconds, 0.0
                if is_timed and (time := frame.time) is not None:
                    gap = time - self._origin - seconds
                    if gap < -1 or (gap > _LONGEST_BROADCAST_GAP_SECONDS and self._format in _JUMPING):
                        self._origin, gap = time - seconds, 0.0
                    gap = gap if gap >= _LEAST_GAP_SECONDS else 0.0
                if gap > _LONGEST_GAP_SECONDS:
                    raise InputError(f"it is damaged: its times jump by {gap:.0f} s at {seconds:.2f} s")
                seconds += gap + frame.samples / (frame.sample_rate or 1)
                yield gap, frame
        slack = _LOSSY_SLACK_SECONDS if self._is_lossy or is_timed else _EXACT_SLACK_SECONDS
        if (found := max(seconds + lost_seconds * has_silence_frames, self._reached)) < self.seconds - slack:
            raise InputError(f"the data is cut short: expected {self.seconds:.2f} s of audio, found {found:.2f} s")
        # Tags may follow a lossy codec's last packet, and a recording of a broadcast may stop within one.
        if lost_bytes > good_bytes or (lost_bytes and not (self._is_lossy or self.seconds) and self._is_compressed):
            raise InputError(f"the data is cut short or damaged: its audio cannot be decoded from {seconds:.2f} s on")

    @property
    def _is_compressed(self) -> bool:
        return not self._stream.codec_context.name.startswith("pcm")

    def _packets(self) -> Iterator[Any]:
        """The audio's packets. Other streams' show where the recording begins and, in some containers, ends."""
        others = [stream for stream in self._container.streams if stream is not self._stream]
        needs_others = bool(others) and self._format in ("asf", "flv", "matroska")
        index, last = self._stream.index, None
        try:
            for packet in self._container.demux():
                if not last and packet.pts is not None:
                    self._origin = min(self._origin, max(float(packet.pts * packet.time_base), 0))
                if needs_others:
                    self._reached = max(self._reached, _end(packet))
                if packet.stream.index != index:
                    continue
                for stream in () if last or needs_others else others:
                    stream.discard = Discard.all
                yield packet
                if packet.size:
                    last, self._position = packet, packet.pos or self._position
                elif packet.pos is None:  # it flushes the decoder; PyAV cannot do so for a stream that appeared late
                    break
        except av.FFmpegError as error:
            if self._size - self._position > _TAG_BYTES:
                raise InputError(f"it is cut short or damaged at byte {self._position}: {_reason(error)}") from None
        if last and self._format in _TIMED:
            self._reached = max(self._reached, _end(last))
            if last.is_corrupt and self._format == "mov":
                raise InputError("the data is cut short: it ends within a packet")

    def _recorded_seconds(self, file: IO[bytes], part: Part) -> float:
        if part.wav:  # whether it is whole has been told from its bytes
            is_plain = not self._is_compressed and part.wav.bits and part.wav.bits % 8 == 0
            bytes_a_second = part.wav.rate * part.wav.channels * part.wav.bits // 8
            return (self._size - part.wav.data_start) / bytes_a_second if is_plain and bytes_a_second else 0.0
        if self._format == "mov":
            return _seconds(self._container, self._stream)
        if self._format == "mp3":
            return mp3_seconds(Window(file, part.start, part.end).read(64))
        if self._format == "caf" and not self._is_compressed:
            return float(self._stream.frames * (self._stream.time_base or 0))
        if self._format in ("aac", "ac3", "amr", "eac3", "gsm", "mpeg", "mpegts", "ogg"):
            return 0.0
        # FFmpeg estimates a length from a file's size, unless it cannot learn the size.
        window = Window(file, part.start, part.end, can_seek=False)
        with contextlib.suppress(InputError), _open(window, self._format, {}) as container:
            seconds, codec = _seconds(container, _audio_stream(container)), self._stream.codec_context
            is_stand_in = self._format == "aiff" and round(seconds * (codec.bit_rate or 0) / 8) in _STAND_IN_BYTES
            return 0.0 if is_stand_in else seconds
        return 0.0


def is_compressed_audio(head: bytes) -> bool:
    """Whether some bytes decode as several frames of MP3 or AAC, which have no signature to tell them by."""
    with contextlib.suppress(InputError), PartDecoder(io.BytesIO(head), Part(0, len(head))) as decoder:
        return sum(1 for _ in zip(range(3), decoder._frames(), strict=False)) == 3
    return False


def _open(window: Window, form: str | None, options: dict[str, str]) -> InputContainer:
    allowed = {"format_whitelist": form or ",".join((*_TIMED, *_UNTIMED))}
    try:
        return av.open(window, "r", form, container_options=options | allowed | _SAFE_OPTIONS, metadata_errors="ignore")
    except av.FFmpegError as error:
        raise InputError(f"expected whole audio, such as WAV, FLAC, MP3, Ogg or m4a: {_reason(error)}") from None


def _audio_stream(container: InputContainer) -> av.AudioStream:
    """The track that a player would choose."""
    if not (tracks := container.streams.audio):
        raise InputError("expected audio, but it has no audio track")
    if not (usable := [track for track in tracks if track.codec_context]):
        raise InputError("expected audio in a codec that FFmpeg can decode")
    return next((track for track in usable if track.disposition & av.stream.Disposition.default), usable[0])


def _seconds(container: InputContainer, stream: av.AudioStream) -> float:
    if stream.duration and stream.time_base:
        return float(stream.duration * stream.time_base)
    return (container.duration or 0) / av.time_base


def _end(packet: Any) -> float:
    return -math.inf if packet.pts is None else float((packet.pts + (packet.duration or 0)) * packet.time_base)


def _reason(error: av.FFmpegError) -> str:
    return (error.strerror or "").rstrip(".")


def _silence(seconds: float, like: av.AudioFrame) -> Iterator[Block]:
    check_rate(rate := like.sample_rate)
    for start in range(0, count := round(seconds * rate), _BLOCK_SAMPLES):
        yield Block(np.zeros((min(count - start, _BLOCK_SAMPLES), like.layout.nb_channels), np.float32), rate)


def _emptied(held: av.AudioFifo) -> Iterator[Block]:
    """The samples in `held` as a block, unless there are none."""
    if not (held.samples and (frame := held.read())):
        return
    check_rate(frame.sample_rate)
    kind, channels = np.dtype(_SAMPLE_TYPES[frame.format.packed.name]), frame.layout.nb_channels
    count = frame.samples * (1 if frame.format.is_planar else channels)
    with np.errstate(all="ignore"):
        samples = np.array([np.frombuffer(cast(bytes, plane), kind, count) for plane in frame.planes], np.float32)
    if kind.kind != "f":
        samples -= 128 * (kind.kind == "u")
        samples *= np.float32(2.0 ** (1 - 8 * kind.itemsize))
    yield Block(samples.T if frame.format.is_planar else samples.reshape(-1, channels), frame.sample_rate)
