"""The options of one call to a recogniser, in this process or on a server."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from bridge.errors import InputError
from bridge.transcripts.phrase_lists import Phrases
from bridge.transcripts.vocabulary import Terms

MOST_ALTERNATIVES = 1000
MOST_TEXT_WORDS, _MOST_TEXT_CHARACTERS = 500_000, 4_000_000

Advance = Callable[[float], object]
"""Is told the share of a file that has been read, from 0 to 1."""


@dataclass(frozen=True)
class Request:
    """How one recording or live stream is to be heard, and what is wanted of it."""

    phrases: Phrases = ()
    """If any, only these are heard."""
    nbest: int = 0
    """How many alternatives to give."""
    wants_lattice: bool = False
    wants_words: bool = True
    """If so, they are worked out on the thread that searched, and not on the caller's."""
    endpoint: Mapping[str, object] = field(default_factory=dict)
    """For a live stream: changes to Kaldi's rules, by their option names."""
    split_channels: bool = False
    headerless: str = ""
    """For a file: the kind of its audio if it has no header, unless its ending says."""
    grammar: Phrases = ()
    """If any, only their words are heard, in any order, as with one of Vosk's grammars."""
    vocabulary: Terms = ()
    """Words and phrases to favour. With phrases, a grammar or a text, it says only what their words sound like."""
    text: tuple[str, ...] = ()
    """If any, the words of a file's known transcript, which are to be timed."""

    def __post_init__(self) -> None:
        check_nbest(self.nbest)
        if self.text and (self.phrases or self.nbest or self.split_channels or self.wants_lattice):
            raise InputError("a text to align takes no phrases, alternatives, lattice or separate channels")


def check_text(text: str) -> tuple[str, ...]:
    """The words of a transcript to align."""
    if not isinstance(text, str) or re.search("[\ud800-\udfff]", text):
        raise InputError("expected the text to align as one string of Unicode")
    if len(text) > _MOST_TEXT_CHARACTERS or not 0 < len(words := text.split()) <= MOST_TEXT_WORDS:
        raise InputError(
            f"expected a text of 1 to {MOST_TEXT_WORDS} words, and at most {_MOST_TEXT_CHARACTERS} characters"
        )
    return tuple(words)


def check_nbest(count: int) -> None:
    """Refuse a number of alternatives that cannot be given."""
    if not (isinstance(count, int) and 0 <= count <= MOST_ALTERNATIVES):
        raise InputError(f"nbest is {count}: expected a whole number up to {MOST_ALTERNATIVES}")
