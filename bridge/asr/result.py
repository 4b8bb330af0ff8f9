"""What a recogniser gives."""

from dataclasses import dataclass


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
    """The words of a recording."""

    words: tuple[Word, ...]

    @property
    def text(self) -> str:
        """The words, with spaces between them."""
        return " ".join(word.word for word in self.words)
