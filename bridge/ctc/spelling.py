"""The ways to spell each word in tokens."""

import functools
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

from bridge.ctc.alphabet import Alphabet
from bridge.errors import InputError
from bridge.kaldi.text import read_lines, split_words
from bridge.transcripts.scripts import is_unspaced

_REMEMBERED_PIECES = 1 << 16


@dataclass(frozen=True)
class Spelling:
    """A word's token sequences, as arcs (from, to, column) between positions 0 and `length`."""

    word: str
    text: str
    """What the tokens read as: the same for words that sound the same."""
    arcs: list[tuple[int, int, int]]
    length: int


def spell(words: Iterable[str], alphabet: Alphabet) -> list[Spelling]:
    """Every way to cut each word into tokens, changing its case if need be.

    The token list does not say which cut the model was trained on, so all are allowed.
    """
    longest = max(map(len, alphabet.index))
    start = alphabet.word_mark if alphabet.has_pieces else ""
    spellings, columns = [], functools.lru_cache(_REMEMBERED_PIECES)(alphabet.columns)
    for word in words:
        for text in dict.fromkeys(start + form for form in (word, word.upper(), word.lower())):
            letters = start + alphabet.byte_tokens.encode(text[len(start) :])
            if arcs := _cuts(letters, alphabet, longest, columns, may_go_unmarked=is_unspaced(word[0])):
                spellings.append(Spelling(word, text, arcs, len(letters)))
                break
    return spellings


def _cuts(
    text: str, alphabet: Alphabet, longest: int, columns: Callable[..., list[int]], *, may_go_unmarked: bool
) -> list[tuple[int, int, int]]:
    """The arcs that cut `text` into tokens and can reach its end; none if it cannot be spelled."""
    arcs, leads_on = [], {len(text)}
    for start in reversed(range(len(text))):
        for end in filter(leads_on.__contains__, range(start + 1, start + longest + 1)):
            for column in columns(text[start:end], is_first=start == 0, is_last=end == len(text)):
                arcs.append((start, end, column))
                leads_on.add(start)
    # A word in a script without spaces may go without its mark.
    first_letter = len(alphabet.word_mark)
    if alphabet.has_pieces and may_go_unmarked:
        arcs += [(0, end, column) for start, end, column in arcs if start == first_letter]
    return arcs[::-1] if any(start == 0 for start, _, _ in arcs) else []


def read_lexicon(path: Path, words: Iterable[str], alphabet: Alphabet) -> list[Spelling]:
    """The entries for `words` in a file of `word token token ...` lines."""
    wanted, spellings = set(words), {}
    for number, line in read_lines(path):
        word, *tokens = split_words(line)
        # CMUdict numbers a word's further pronunciations, as in READ(2).
        if word not in wanted and (word := re.sub(r"(?<=.)\([0-9]+\)$", "", word)) not in wanted:
            continue
        if unknown := [token for token in tokens if token not in alphabet.index]:
            raise InputError(f"{path}: line {number}: {word} uses {unknown[0]!r}: expected tokens, and no blank")
        # The graph puts the separator between words itself.
        while tokens and alphabet.index[tokens[-1]] == alphabet.separator:
            tokens.pop()
        if not tokens or any(alphabet.index[token] == alphabet.separator for token in tokens):
            raise InputError(f"{path}: line {number}: expected tokens after {word}, with no word mark but at the end")
        arcs = [(position, position + 1, alphabet.index[token]) for position, token in enumerate(tokens)]
        spellings[word, *tokens] = Spelling(word, " ".join(tokens), arcs, len(arcs))
    return list(spellings.values())
