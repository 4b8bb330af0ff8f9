"""Match words as people type them, with capitals and punctuation, to the spellings that a model has."""

import re
import unicodedata
from collections.abc import Callable

UNKNOWN_WORDS = ("[unk]", "<unk>", "<UNK>")
_CURLY = "\N{RIGHT SINGLE QUOTATION MARK}"

IsKnown = Callable[[str], object]


def respelled(typed: str, is_known: IsKnown) -> list[str]:
    """The model's words for a typed one, which may be several or none. One that it lacks only loses its punctuation."""
    if is_known(typed):
        return [typed]
    if unknown := next((word for word in UNKNOWN_WORDS if _without_marks(typed, "[]").lower() == word), None):
        return [unknown]
    if known := next(
        filter(None, (known_form(_without_marks(typed, kept), is_known) for kept in (typed, f"'{_CURLY}", ""))), None
    ):
        return [known]
    bare = _without_marks(typed, "")
    pieces = [piece for piece in re.split(r"[-\u2010-\u2015/,;、。\uff0c]", bare) if piece]
    return pieces if pieces == [bare] else [word for piece in pieces for word in respelled(piece, is_known)]


def known_form(word: str, is_known: IsKnown) -> str:
    """The model's spelling of a word, which may differ in case, apostrophes and accents' form; empty if none."""
    forms = dict.fromkeys([word, word.replace(_CURLY, "'"), word.replace("'", _CURLY)])
    cased = dict.fromkeys(case(form) for form in forms for case in (str, str.lower, str.upper, str.capitalize))
    spellings = (each for form in cased for each in ([form] if form.isascii() else _compositions(form)))
    return next(filter(is_known, spellings), "")


def _compositions(word: str) -> tuple[str, ...]:
    return word, unicodedata.normalize("NFC", word), unicodedata.normalize("NFD", word)


def _without_marks(word: str, kept: str) -> str:
    """`word` without the punctuation at its ends, apart from those in `kept` and those that are spoken."""
    marks = (mark for mark in word if unicodedata.category(mark)[0] == "P" and mark not in kept + "#%&*@")
    return word.strip("".join(marks))
