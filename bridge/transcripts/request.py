"""The options of one call to a recogniser, in this process or on a server."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from bridge.errors import InputError
from bridge.transcripts.phrase_lists import Phrases

MOST_ALTERNATIVES = 1000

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

    def __post_init__(self) -> None:
        check_nbest(self.nbest)


def check_nbest(count: int) -> None:
    """Refuse a number of alternatives that cannot be given."""
    if not (isinstance(count, int) and 0 <= count <= MOST_ALTERNATIVES):
        raise InputError(f"nbest is {count}: expected a whole number up to {MOST_ALTERNATIVES}")
