"""Batch an exported model only within what has been seen to work.

Probing at import tries a few lengths and one size of batch. So each batch that goes beyond all earlier ones, in
length, padding or size, has its extreme members run again alone. If one differs, the model is batched no more.
"""

import contextlib
import logging
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from bridge.engine.pieces import Piece
from bridge.engine.scheduler import RunBatch
from bridge.errors import InputError
from bridge.forward.request import Matrix
from bridge.frames.tolerance import agree

log = logging.getLogger(__name__)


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
            if all(_is_as_alone(run, batch, index, outputs[index]) for index in {record[2] for record in records}):
                self._highest.update((name, value) for name, value, _ in records if self._is_new(name, value))
                return outputs
            self.has_failed = True
            log.warning("Running %s one utterance at a time, because a batch changed a result", self._name)
        return [run([piece])[0] for piece in batch]

    def _is_new(self, name: str, value: float) -> bool:
        return value > self._highest.get(name, -np.inf)


def _extremes(batch: Sequence[Piece]) -> list[tuple[str, float, int]]:
    """Each measure of a batch, and the member that it would affect first."""
    lengths = [len(piece.features) for piece in batch]
    shortest, longest = min(lengths), max(lengths)
    found = [
        ("size", len(batch), len(batch) - 1),
        ("longest", longest, lengths.index(longest)),
        ("shortest", -shortest, lengths.index(shortest)),
    ]
    if padded := [length for length in lengths if length < longest]:
        found += [
            ("longest padded", max(padded), lengths.index(max(padded))),
            ("shortest padded", -shortest, lengths.index(shortest)),
            ("padded to", longest, lengths.index(max(padded))),
            ("padding", longest - shortest, lengths.index(shortest)),
        ]
    return list(found)


def _is_as_alone(run: RunBatch, batch: Sequence[Piece], index: int, output: Matrix) -> bool:
    piece, longest = batch[index], max(len(piece.features) for piece in batch)
    (alone,) = run([piece])
    if not agree(output, alone):
        return False
    if len(piece.features) == longest:
        return True
    # A frame or two of padding may leak too little to show, and this check vouches for batches with more.
    neighbour = replace(piece, features=np.resize(piece.features, (longest + longest // 4, piece.features.shape[1])))
    with contextlib.suppress(InputError):  # the model may take nothing so long
        return agree(run([piece, neighbour])[0], alone)
    return True
