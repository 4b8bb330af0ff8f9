"""Read all of an audio or video file, a block at a time."""

from collections.abc import Iterator
from typing import IO

from bridge.audio.decoding import Block, PartDecoder
from bridge.audio.headerless import HEADERLESS
from bridge.audio.parts import Part, Window, find_parts, has_signature
from bridge.errors import InputError


class AudioFile:
    """A file's audio, however many files it was joined from. One that is cut short or damaged is refused."""

    def __init__(self, file: IO[bytes], headerless: str = "", parts: list[Part] | None = None) -> None:
        """Open the seekable `file`. `headerless` names its kind of audio, in case it has no header.

        `parts` are where its recordings lie, for a caller that has rules of its own.
        """
        if headerless and headerless not in HEADERLESS:
            raise InputError(f"expected headerless audio of one of {', '.join(HEADERLESS)}, not {headerless[:20]!r}")
        self._file, self._size = file, file.seek(0, 2)
        self._headerless = "" if has_signature(Window(file, 0, self._size).read(64)) else headerless
        self._parts = parts or ([Part(0, self._size)] if self._headerless and self._size else find_parts(file))
        if not self._parts:
            raise InputError("expected whole audio, such as WAV, FLAC, MP3, Ogg or m4a: it is empty")
        self.share_read = 0.0
        """How far through the file the blocks so far are, from 0 to 1."""
        self.least_seconds = 0.0
        """How long it is at least, by the blocks so far and by what its header promises."""

    def blocks(self) -> Iterator[Block]:
        """The audio. Its rate and channels may change where two files were joined."""
        seconds = 0.0
        for part in self._parts:
            with PartDecoder(self._file, part, self._headerless) as decoder:
                promised = seconds + decoder.seconds
                for block in decoder.blocks():
                    seconds += len(block.samples) / block.rate
                    self.least_seconds = max(seconds, promised)
                    self.share_read = (part.start + decoder.share_read * (part.end - part.start)) / self._size
                    yield block
