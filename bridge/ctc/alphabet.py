"""What a CTC model's tokens mean."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

from bridge.errors import InputError

# In order of preference: a model that has both <blank> and <pad> uses the first.
_BLANKS = ("<blk>", "<blank>", "<pad>", "[pad]")
_WORD_MARKS = ("▁", "|", "<space>", " ")


@dataclass(frozen=True)
class Alphabet:
    """`word_mark` is a token between words, or the start of each word's first piece, or empty."""

    tokens: tuple[str, ...]
    blank: int
    word_mark: str

    @classmethod
    def recognise(cls, tokens: tuple[str, ...], blank: str | None, word_mark: str | None) -> Self:
        """Find the usual blank and word mark, unless they are given."""
        if blank is None:
            blank = next((token for usual in _BLANKS for token in tokens if token.lower() == usual), None)
        if blank not in tokens:
            wanted = repr(blank) if blank else f"any of {', '.join(_BLANKS)}"
            raise InputError(f"it does not list {wanted}: list the blank too, and name it with --blank")
        if word_mark is None:
            is_pieces = any(token.startswith("▁") for token in tokens)
            word_mark = "▁" if is_pieces else next((mark for mark in _WORD_MARKS if mark in tokens), "")
        elif not any(token.startswith(word_mark) for token in tokens):
            raise InputError(f"no token is or starts with the word mark {word_mark!r}")
        return cls(tokens, tokens.index(blank), word_mark)

    @cached_property
    def index(self) -> dict[str, int]:
        """The column of each token but the blank."""
        return {token: column for column, token in enumerate(self.tokens) if column != self.blank}

    @cached_property
    def has_pieces(self) -> bool:
        """Whether the word mark begins tokens, instead of standing between words."""
        mark = self.word_mark
        return bool(mark) and any(token.startswith(mark) and token != mark for token in self.index)

    @property
    def separator(self) -> int | None:
        """The column of the token between words, if there is one."""
        return None if self.has_pieces else self.index.get(self.word_mark)
