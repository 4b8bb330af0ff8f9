"""What a CTC model's tokens mean."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

from bridge.ctc.byte_tokens import ByteTokens
from bridge.errors import InputError
from bridge.transcripts.scripts import is_unspaced

# In order of preference: a model that has both <blank> and <pad> uses the first.
_BLANKS = ("<blk>", "<blank>", "<pad>", "[pad]", "<eps>")
_SEPARATORS = ("|", "<space>", " ")
_WORD_STARTS = ("▁", "Ġ")
# A piece that goes on from the one before, one that the next goes on from, and one that ends a word.
_CONTINUES, _IS_CONTINUED, _ENDS = "##", "@@", "</w>"
_AFFIXES = (_CONTINUES, _IS_CONTINUED, _ENDS)


@dataclass(frozen=True)
class Alphabet:
    """A CTC model's tokens, by column.

    `word_mark` is a token between words, the start of each word's first piece, one of _AFFIXES, or empty.
    """

    tokens: tuple[str, ...]
    blank: int
    word_mark: str

    @classmethod
    def recognise(cls, tokens: tuple[str, ...], blank: str | None, word_mark: str | None) -> Self:
        """Find the usual blank and word mark, unless they are given."""
        if blank is None:
            blank = next((token for name in _BLANKS for token in tokens if token.lower() == name), None)
        if blank not in tokens:
            wanted = repr(blank) if blank else f"any of {', '.join(_BLANKS)}"
            raise InputError(f"it does not list {wanted}: list the blank too, and name it with --blank")
        if word_mark is None:
            marks = [mark for mark in (*_WORD_STARTS, *_AFFIXES) if any(_bears(token, mark) for token in tokens)]
            word_mark = next(iter(marks + [mark for mark in (*_WORD_STARTS[:1], *_SEPARATORS) if mark in tokens]), "")
        elif word_mark and word_mark not in tokens and not any(_bears(token, word_mark) for token in tokens):
            raise InputError(f"no token is or bears the word mark {word_mark!r}")
        return cls(tokens, tokens.index(blank), word_mark)

    @cached_property
    def index(self) -> dict[str, int]:
        """The column of each token but the blank."""
        return {token: column for column, token in enumerate(self.tokens) if column != self.blank}

    @cached_property
    def has_pieces(self) -> bool:
        """Whether the word mark begins tokens, instead of standing between words."""
        mark = self.word_mark
        return mark not in ("", *_AFFIXES) and any(token.startswith(mark) and token != mark for token in self.index)

    @cached_property
    def byte_tokens(self) -> ByteTokens:
        """How the tokens stand for bytes, if any do."""
        return ByteTokens(list(self.index), self.word_mark)

    @property
    def separator(self) -> int | None:
        """The column of the token between words, if there is one."""
        return None if self.has_pieces or self.word_mark in _AFFIXES else self.index.get(self.word_mark)

    def columns(self, piece: str, *, is_first: bool, is_last: bool) -> list[int]:
        """The tokens that can stand for some letters of a word."""
        mark = self.word_mark
        token = {
            _CONTINUES: piece if is_first else mark + piece,
            _IS_CONTINUED: piece if is_last else piece + mark,
            _ENDS: piece + mark if is_last else piece,
        }.get(mark, piece)
        forms = dict.fromkeys([token, piece] if is_unspaced(piece[0]) else [token])
        return [self.index[form] for form in forms if form in self.index and self.index[form] != self.separator]

    def first_difference(self, others: Sequence[str]) -> int | None:
        """The first column in which `others` has another token, as far as both lists go."""
        pairs = enumerate(zip(self.tokens, others, strict=False))
        return next((column for column, (ours, theirs) in pairs if ours != theirs), None)

    def letters(self, token: str) -> str:
        """A token without its affix."""
        if self.word_mark not in _AFFIXES or not _bears(token, self.word_mark):
            return token
        return token.removeprefix(_CONTINUES) if self.word_mark == _CONTINUES else token.removesuffix(self.word_mark)

    def parts_words(self, before: str, after: str) -> bool:
        """Whether these two tokens, one after the other, must be in different words."""
        if self.word_mark in (_CONTINUES, _IS_CONTINUED):
            is_joined = _bears(after if self.word_mark == _CONTINUES else before, self.word_mark)
            return not is_joined and not (is_unspaced(before[-1]) and is_unspaced(after[0]))
        if self.word_mark == _ENDS:
            return before.endswith(_ENDS)
        return bool(self.word_mark) and after.startswith(self.word_mark)


def _bears(token: str, mark: str) -> bool:
    """Whether `token` is some letters with `mark` where that belongs."""
    is_marked = token.endswith(mark) if mark in (_IS_CONTINUED, _ENDS) else token.startswith(mark)
    return is_marked and bool(token.strip(mark[0]) if mark != _ENDS else token != mark)
