"""What a recogniser gives."""

from collections.abc import Callable
from dataclasses import dataclass

Advance = Callable[[float], object]
"""Is told the share of a file that has been read, from 0 to 1."""


@dataclass(frozen=True)
class FileRequest:
    """How audio files are to be heard."""

    split_channels: bool = False
    headerless: str = ""
    """The kind of audio that has no header, if its file's ending does not say."""


@dataclass(frozen=True, slots=True)
class Word:
    """A word, with its times in seconds from the start of the recording."""

    word: str
    start: float
    end: float
    confidence: float
    """From 0 to 1: its probability, as the models see it."""


@dataclass(frozen=True)
class Transcript:
    """The words of a recording, or of one utterance of a live stream."""

    words: tuple[Word, ...]
    final: bool = True
    """False for the words so far of a live utterance. They may yet change, and their confidences are 0."""

    @property
    def text(self) -> str:
        """The words, with spaces between them."""
        return " ".join(word.word for word in self.words)
