"""The fewest edits that turn a reference into a hypothesis."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from bridge.arrays import Array
from bridge.compiled.kernels import kernel, signed

_PAIR, _DELETE, _INSERT = range(3)


class Edits(NamedTuple):
    """How many of each kind of error there are."""

    insertions: int
    deletions: int
    substitutions: int


def count_edits(reference: Sequence[str], hypothesis: Sequence[str]) -> Edits:
    """Count the errors. Where alignments tie, insertions and deletions go first, as in compute-wer."""
    total, insertions = _search(reference, hypothesis, 0, None)
    deletions = insertions + len(reference) - len(hypothesis)
    return Edits(insertions, deletions, total - insertions - deletions)


def align_words(reference: Sequence[str], hypothesis: Sequence[str]) -> list[tuple[str, str]]:
    """Pair the words, with "" beside a lone one. Where alignments tie, substitutions go first, as in align-text."""
    _search(reference, hypothesis, 1, moves := np.empty((len(hypothesis), len(reference)), np.int8))

    def backwards(heard: int, said: int) -> Iterator[tuple[str, str]]:
        while heard or said:
            move = moves[heard - 1, said - 1] if heard and said else _INSERT if heard else _DELETE
            yield "" if move == _INSERT else reference[said - 1], "" if move == _DELETE else hypothesis[heard - 1]
            heard, said = heard - int(move != _DELETE), said - int(move != _INSERT)

    return list(backwards(len(hypothesis), len(reference)))[::-1]


def _search(reference: Sequence[str], hypothesis: Sequence[str], bias: int, moves: Array | None) -> tuple[int, int]:
    ids = {word: number for number, word in enumerate(reference)}
    said, heard = (np.array([ids.get(word, -1) for word in words], np.int32) for words in (reference, hypothesis))
    return _find_edits(said, heard, bias, np.arange(len(said) + 1), np.zeros(len(said) + 1, np.int64), moves)


@kernel
def _find_edits(
    said: Array, heard: Array, bias: int, totals: Array, insertions: Array, moves: Array | None
) -> tuple[int, int]:
    """Returns the edits, and the insertions among them. `totals` and `insertions` hold those for each prefix."""
    for row in range(len(heard)):
        diagonal, diagonal_insertions = totals[0], insertions[0]
        totals[0] = insertions[0] = row + 1
        for column in range(len(said)):
            paired, deleted = diagonal + (said[column] != heard[row]), totals[column] + 1
            move, total, count = _INSERT, totals[column + 1] + 1, insertions[column + 1] + 1
            if paired < min(deleted, total) + bias:
                move, total, count = _PAIR, paired, diagonal_insertions
            elif deleted < total + bias:
                move, total, count = _DELETE, deleted, insertions[column]
            diagonal, diagonal_insertions = totals[column + 1], insertions[column + 1]
            totals[column + 1], insertions[column + 1] = total, count
            if moves is not None:
                moves[row, column] = move
    return signed(totals[-1]), signed(insertions[-1])
