"""What a recogniser gives: words with their times."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Self


@dataclass(frozen=True, slots=True)
class Word:
    """A word, with its times in seconds from the start of the recording."""

    word: str
    start: float
    end: float
    confidence: float
    """From 0 to 1: its probability, as the models see it. It is 0 in a partial result and in an alternative."""


@dataclass(frozen=True, slots=True)
class Phone:
    """One of a word's sounds, with its times."""

    phone: str
    start: float
    end: float


@dataclass(frozen=True, slots=True)
class AlignedWord:
    """A word of a known transcript, as it was written. Its times are None if it was not heard."""

    word: str
    start: float | None = None
    end: float | None = None
    confidence: float = 0.0
    phones: tuple[Phone, ...] = ()


@dataclass(frozen=True)
class _Words:
    words: tuple[Word, ...]

    @property
    def text(self) -> str:
        """The words, with spaces between them."""
        return " ".join(word.word for word in self.words)


@dataclass(frozen=True)
class Alternative(_Words):
    """One of the likeliest readings of an utterance or a recording."""

    score: float
    """Its log-likelihood: the graph's and the scaled acoustic one together. Higher is likelier."""


@dataclass(frozen=True)
class Transcript(_Words):
    """The words of a recording, or of one utterance of a live stream."""

    final: bool = True
    """False for the words so far of a live utterance, which may yet change."""
    alternatives: tuple[Alternative, ...] = ()
    """If `nbest` were asked for, up to that many with distinct texts, best first."""
    lattice: bytes = field(default=b"", repr=False)
    """If it was asked for, a binary CompactLattice. After a key and a space, it is a record of a Kaldi archive."""
    alignment: tuple[AlignedWord, ...] = ()
    """If a text was aligned, an entry for each of its words. `words` then has those that were heard."""
    seconds: float = 0.0
    """With an alignment, the length of the recording."""

    @classmethod
    def aligned(cls, entries: Iterable[AlignedWord], seconds: float) -> Self:
        """The transcript of an aligned text."""
        entries = tuple(entries)
        heard = (
            Word(w.word, w.start, w.end, w.confidence) for w in entries if w.start is not None and w.end is not None
        )
        return cls(tuple(heard), alignment=entries, seconds=seconds)
