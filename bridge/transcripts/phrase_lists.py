"""A list of phrases, which takes the place of a model's language model."""

import json
import re
from collections.abc import Iterable
from pathlib import Path

from bridge.errors import InputError, error_context
from bridge.kaldi.text import read_lines

Phrases = tuple[str, ...]

MOST_PHRASES, MOST_WORDS, _MOST_CHARACTERS = 10_000, 100_000, 2_000_000


def check_phrases(phrases: Iterable[str]) -> Phrases:
    """The phrases that are not blank, with one space between words, once each and in sorted order."""
    if isinstance(phrases, str | bytes):
        raise InputError("expected a list of phrases, not one string")
    found: set[str] = set()
    words = characters = 0
    for phrase in phrases:
        if not isinstance(phrase, str):
            raise InputError(f"expected each phrase as a string, found {type(phrase).__name__}")
        if not phrase.isascii() and re.search("[\ud800-\udfff]", phrase):
            raise InputError(f"expected each phrase as Unicode text, found {phrase[:60]!a}")
        if (characters := characters + len(phrase) + 1) > _MOST_CHARACTERS:
            raise InputError(f"expected phrases of at most {_MOST_CHARACTERS} characters in all")
        if (parts := phrase.split()) and (plain := " ".join(parts)) not in found:
            found.add(plain)
            words += len(parts)
        if len(found) > MOST_PHRASES or words > MOST_WORDS:
            raise InputError(f"expected at most {MOST_PHRASES} phrases, of {MOST_WORDS} words in all")
    if not found:
        raise InputError("expected at least one phrase")
    return tuple(sorted(found))


def check_grammar(sentences: object) -> Phrases:
    """One of Vosk's grammars, as JSON has given it. A sentence counts as often as it is listed."""
    if not isinstance(sentences, list):
        raise InputError(f"expected a grammar as a list of strings, found {type(sentences).__name__}")
    if len(sentences) > MOST_WORDS:
        raise InputError(f"expected a grammar of at most {MOST_WORDS} sentences")
    check_phrases([*sentences, "-"])
    return tuple(sentences)


def listed_phrases(phrases: Iterable[str] | None) -> Phrases:
    """Like `check_phrases`, for an argument that is None when there is no list."""
    return () if phrases is None else check_phrases(phrases)


def read_text_lines(path: Path) -> list[str]:
    """The lines of a file that a person wrote, which must be UTF-8."""
    for number, line in (lines := read_lines(path)):
        if re.search("[\ud800-\udfff]", line):
            raise InputError(f"{path}: line {number}: expected UTF-8 text")
    return [line for _, line in lines]


def read_phrases(path: Path) -> Phrases:
    """Read a file with a phrase on each line, or with a JSON list of them as Vosk takes it."""
    text = "\n".join(lines := read_text_lines(path))
    with error_context(str(path)):
        if not re.match(r'\[\s*["\]]', text):
            return check_phrases(lines)
        try:
            return check_phrases(json.loads(text))
        except (ValueError, RecursionError) as error:
            raise InputError(f"expected a JSON list of phrases, or a phrase on each line: {error}") from None
