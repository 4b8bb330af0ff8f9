"""Audio files as editors, phones and pipes write them, made by FFmpeg's encoders."""

import io
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import soxr

from speech_systems import RATE


class Pipe(io.RawIOBase):
    """An output in which an encoder cannot go back to mend its header."""

    def __init__(self):
        self.data = bytearray()

    def writable(self):
        return True

    def write(self, data):
        self.data += data
        return len(data)


def encode(
    audio, container, codec, rate=RATE, *, piped=False, title="", video=False, start=0, options=None, **settings
):
    """The bytes of a file of the demo's int16 `audio`, which begins `start` seconds into it."""
    file = Pipe() if piped else io.BytesIO()
    with av.open(file, "w", container, options=options) as output:
        output.metadata.update({"title": title} if title else {})
        stream = output.add_stream(codec, rate, {"strict": "experimental"} | settings, layout="mono")
        if video:
            pictures = output.add_stream("libvpx" if container == "webm" else "mpeg4", 1, width=32, height=32)
            for second in range(len(audio) // RATE + start + 5):
                picture = av.VideoFrame.from_ndarray(np.zeros((48, 32), np.uint8), "yuv420p")
                picture.pts = second
                output.mux(pictures.encode(picture))
            output.mux(pictures.encode())
        frame = av.AudioFrame.from_ndarray(
            (audio if rate == RATE else soxr.resample(audio, RATE, rate))[None], "s16", "mono"
        )
        frame.sample_rate, frame.time_base, frame.pts = rate, Fraction(1, rate), start * rate
        output.mux([*stream.encode(frame), *stream.encode()])
    return bytes(file.data) if piped else file.getvalue()


def id3(size):
    """An ID3v2 tag with a picture of that many random bytes."""
    frame = b"APIC" + size.to_bytes(4, "big") + bytes(2) + np.random.default_rng(0).bytes(size)
    return b"ID3\3\0\0" + bytes(len(frame) >> shift & 127 for shift in (21, 14, 7, 0)) + frame


def save(files):
    """Write files by name, and return the names."""
    for name, content in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_bytes(content)
    return list(files)
