"""Cut an utterance into the pieces that are batched."""

from collections.abc import Hashable
from dataclasses import dataclass

from bridge.engine.request import Matrix, Utterance
from bridge.model.description import Description


@dataclass(frozen=True, eq=False)
class Piece:
    """Frames to run, context included."""

    features: Matrix
    keep: slice
    """The rows of the output that belong to the result."""
    shape: Hashable
    """Only pieces of equal `shape` may share a batch."""


def cut(utterance: Utterance, description: Description, piece_frames: int) -> list[Piece]:
    """Pieces whose kept rows, joined, are the output for the whole utterance."""
    features = utterance.features
    if description.context is None:
        return [_piece(features, slice(None), description)]
    left, right = description.context
    count = -(-len(features) // piece_frames)
    size = -(-len(features) // count)
    pieces = []
    for start in range(0, len(features), size):
        first = max(start - left, 0)
        keep = slice(start - first, start - first + size)
        pieces.append(_piece(features[first : start + size + right], keep, description))
    return pieces


def _piece(features: Matrix, keep: slice, description: Description) -> Piece:
    shapes = {"padded": None, "equal": len(features), "alone": object()}
    return Piece(features, keep, shapes[description.batching])
