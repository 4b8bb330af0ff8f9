"""Batch an exported model only within what has been seen to work.

Probing at import tries a few lengths and one size of batch. So each batch that goes beyond all earlier ones, in
length, padding or size, has its extreme members run again alone. If one differs, the model is batched no more.
"""

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from bridge.engine.pieces import Piece
from bridge.errors import InputError, OutOfMemoryError
from bridge.forward.request import Matrix
from bridge.frames.tolerance import agree

log = logging.getLogger(__name__)

RunBatch = Callable[[Sequence[Piece]], list[Matrix]]

_PADDED_SIZE = "padded size"


class BatchCheck:
    """The record of which batches have been checked for one model."""

    def __init__(self, name: str) -> None:
        self._name = name
        self.has_failed = False
        self._highest: dict[str, float] = {}

    def run(self, run: RunBatch, batch: Sequence[Piece]) -> list[Matrix]:
        """Run a batch, with the results that `run` gives for each piece alone."""
        if len(batch) > 1 and not self.has_failed:
            outputs = run(batch)
            records = [(name, value, index) for name, value, index in _extremes(batch) if self._is_new(name, value)]
            members = {index for _, _, index in records}
            is_largest = any(name == _PADDED_SIZE for name, _, _ in records)
            if all(_is_as_alone(run, batch, index, outputs[index]) for index in members) and (
                not is_largest or _bears_padding(run, batch, outputs[-1], _longest(batch))
            ):
                self._highest.update((name, value) for name, value, _ in records if self._is_new(name, value))
                return outputs
            self.has_failed = True
            log.warning("Running %s one utterance at a time, because a batch changed a result", self._name)
        return [run([piece])[0] for piece in batch]

    def _is_new(self, name: str, value: float) -> bool:
        return value > self._highest.get(name, -np.inf)


def _extremes(batch: Sequence[Piece]) -> list[tuple[str, float, int]]:
    """The name and value of each measure of a batch, such as its size, and the member that it affects first."""
    lengths = [len(piece.features) for piece in batch]
    shortest, longest = min(lengths), max(lengths)
    found = [
        ("size", len(batch), len(batch) - 1),
        ("longest", longest, lengths.index(longest)),
        ("shortest", -shortest, lengths.index(shortest)),
    ]
    if padded := [length for length in lengths if length < longest]:
        found += [
            (_PADDED_SIZE, len(batch), len(batch) - 1),
            ("longest padded", max(padded), lengths.index(max(padded))),
            ("shortest padded", -shortest, lengths.index(shortest)),
            ("padded to", longest, lengths.index(max(padded))),
            ("padding", longest - shortest, lengths.index(shortest)),
        ]
    return list(found)


def _longest(batch: Sequence[Piece]) -> int:
    return max(len(piece.features) for piece in batch)


def _is_as_alone(run: RunBatch, batch: Sequence[Piece], index: int, output: Matrix) -> bool:
    piece, longest = batch[index], _longest(batch)
    (alone,) = run([piece])
    return agree(output, alone) and (len(piece.features) == longest or _bears_padding(run, [piece], alone, longest))


def _bears_padding(run: RunBatch, batch: Sequence[Piece], expected: Matrix, longest: int) -> bool:
    """Whether the last piece keeps its output, in its place in the batch, when it is padded well beyond `longest`.

    A piece may happen to have no padding, or too little to show, and a check vouches for batches with more.
    """
    last = batch[-1]
    neighbour = replace(last, features=np.resize(last.features, (longest + longest // 4 + 1, last.features.shape[1])))
    try:
        return agree(run([*batch, neighbour])[-2], expected)
    except OutOfMemoryError:
        raise
    except InputError:  # the model takes nothing so long
        return True
