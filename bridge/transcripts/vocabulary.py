"""A caller's own words and phrases, which are to be favoured, and what they sound like."""

import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

from bridge.errors import InputError, error_context
from bridge.transcripts.phrase_lists import read_text_lines

MOST_TERMS, _MOST_CHARACTERS, _MOST_WORDS = 10_000, 200, 12
# Editors turn tabs into spaces, but phones between slashes can be told without one.
_HINT = re.compile(r"\s*\t\s*|\s+(?=/[^/]+/$)")

Lines = Iterable[str] | Mapping[str, str]
"""The lines of a vocabulary's file; or what each term sounds like, which may be empty."""


class Term(NamedTuple):
    """A word or a phrase."""

    text: str
    sounds_like: str = ""
    """Other words, or `/p h o n e s/`."""

    def __str__(self) -> str:
        return "\t".join(self).strip()


Terms = tuple[Term, ...]


def check_terms(lines: Lines | None) -> Terms:
    """The terms on some lines, once each and in order. After each tab on a line comes a way to say its term."""
    if isinstance(lines, str | bytes) or not isinstance(lines, Iterable | None):
        raise InputError("expected a vocabulary as a list of strings")
    found: dict[Term, None] = {}
    for number, line in enumerate(
        map("{0[0]}\t{0[1]}".format, lines.items()) if isinstance(lines, Mapping) else lines or ()
    ):
        if not isinstance(line, str) or re.search("[\ud800-\udfff]", line):
            raise InputError(f"expected each line of a vocabulary as Unicode text, found {line!a:.60}")
        if len(line) > 5 * _MOST_CHARACTERS:
            raise InputError(f"{line[:40]!r}...: expected a line of at most {5 * _MOST_CHARACTERS} characters")
        text, *hints = (" ".join(part.split()) for part in _HINT.split(line.strip()))
        if max(map(len, [text, *hints])) > _MOST_CHARACTERS or len(text.split()) > _MOST_WORDS:
            raise InputError(f"{text[:40]!r}: expected at most {_MOST_WORDS} words and {_MOST_CHARACTERS} characters")
        found |= dict.fromkeys(Term(text, hint) for hint in hints or [""] if text)
        if len(found) > MOST_TERMS or number > 10 * MOST_TERMS:
            raise InputError(f"expected a vocabulary of at most {MOST_TERMS} words and phrases")
    return tuple(found)


def read_terms(path: Path) -> Terms:
    """Read a vocabulary's file."""
    lines = read_text_lines(path)
    with error_context(str(path)):
        if not (terms := check_terms(lines)):
            raise InputError("expected at least one word")
    return terms
