"""Which writing systems put no spaces between words."""

import unicodedata
from functools import lru_cache

_UNSPACED = ("CJK", "IDEOGRAPHIC", "HIRAGANA", "KATAKANA", "BOPOMOFO", "THAI", "LAO", "KHMER", "MYANMAR", "TIBETAN")


@lru_cache(1 << 16)
def is_unspaced(character: str) -> bool:
    """Whether a word may begin or end at this character with no space, and so a model may give it no mark."""
    return len(character) == 1 and unicodedata.name(character, "").startswith(_UNSPACED)
