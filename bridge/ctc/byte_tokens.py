"""Tokens that stand for bytes of UTF-8, so that a model with few tokens can write any character."""

import itertools
import operator
import re
import unicodedata
from collections.abc import Sequence

from bridge.transcripts.scripts import is_unspaced

# SentencePiece falls back on these for a character that no piece has.
_FALLBACK = re.compile(r"(?:<0x[0-9A-F]{2}>)+")
_SPECIAL = re.compile(r"<.+>|\[.+\]|#[0-9]+")
_WORD_START, _UNKNOWN = "▁", "⁇"
# Where a byte stands in a character of UTF-8. icefall's letters for the first of three are in hardly any alphabet.
_LATER_BYTES, _FIRST_BYTES, _FIRST_OF_THREE_BYTES = slice(0x80, 0xC0), slice(0xC2, 0xF5), slice(0xE3, 0xF0)


def _stand_ins(kept: set[int], spare: list[str]) -> list[str]:
    """A character for each byte: itself if it is `kept`, else the next of `spare`."""
    remaining = iter(spare)
    return [chr(byte) if byte in kept else next(remaining) for byte in range(256)]


_LETTERS = list(map(chr, range(256, 512)))
# GPT-2's tokenizers, and so Hugging Face's, keep the printable bytes of Latin-1.
_GPT2 = _stand_ins({*range(33, 127), *range(161, 256)} - {173}, _LETTERS)
# icefall's keep only ASCII, and use no letter that SentencePiece's normalisation would change.
_ICEFALL = _stand_ins(set(range(32, 127)), [c for c in _LETTERS if unicodedata.normalize("NFKC", c) == c])


class ByteTokens:
    """Translates between text and the letters that a model's tokens write it in. For most models they are the same."""

    def __init__(self, tokens: Sequence[str], word_mark: str) -> None:
        self._mark, self._has_fallback = word_mark, any(map(_FALLBACK.fullmatch, tokens))
        self._letters = set("".join(itertools.filterfalse(_SPECIAL.fullmatch, tokens))) - {_WORD_START, _UNKNOWN}
        self._table: list[str] = []
        table, first_bytes = (_GPT2, _FIRST_BYTES) if word_mark == _GPT2[32] else (_ICEFALL, _FIRST_OF_THREE_BYTES)
        if self._letters <= set(table) and all(
            self._letters & set(table[kind]) for kind in (first_bytes, _LATER_BYTES)
        ):
            self._table = table
        self._bytes = {letter: bytes([byte]) for byte, letter in enumerate(self._table)}
        self.marks_every_character = self._table is _ICEFALL
        """Whether each character of a script without spaces is marked as a word of its own."""

    def decode(self, letters: str) -> str:
        """The text that some tokens' letters stand for. A word mark at the start stays."""
        if not self._table:
            return _FALLBACK.sub(_decode_fallback, letters) if self._has_fallback else letters
        mark = self._mark if letters.startswith(self._mark) else ""
        inner = letters[len(mark) :].replace(_WORD_START, "")
        return mark + b"".join(self._bytes.get(letter) or letter.encode() for letter in inner).decode(errors="replace")

    def encode(self, word: str) -> str:
        """The letters that tokens write `word` in."""
        if self._table:
            parts = ["".join(self._table[byte] for byte in c.encode(errors="surrogateescape")) for c in word]
            if self.marks_every_character:
                marks = (self._mark * any(map(is_unspaced, pair)) for pair in itertools.pairwise(word))
                parts[1:] = map(operator.add, marks, parts[1:])
            return "".join(parts)
        return "".join(c if c in self._letters else _encode_fallback(c) for c in word) if self._has_fallback else word


def _decode_fallback(found: re.Match[str]) -> str:
    return bytes.fromhex(found[0].replace("<0x", "").replace(">", "")).decode(errors="replace")


def _encode_fallback(character: str) -> str:
    return "".join(f"<0x{byte:02X}>" for byte in character.encode(errors="surrogateescape"))
