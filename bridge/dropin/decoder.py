"""What the commands that make lattices ask of a decoder, ours or Kaldi's."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator

import numpy as np

from bridge.arrays import Array
from bridge.kaldi.readers import RandomAccessTable

log = logging.getLogger(__name__)


class Decoder(ABC):
    """Takes each utterance's scores, and writes its lattice, words and alignment."""

    keys: Iterable[str] | None
    """With a table of graphs, its keys. Each must then be decoded or skipped, in that order."""

    @abstractmethod
    def decode(self, key: str, shape: tuple[int, int], blocks: Iterable[Array]) -> None:
        """Decode one utterance.

        `blocks` are the contiguous float32 rows of a matrix. Each need last only until the next is asked for.
        """

    @abstractmethod
    def skip(self, key: str) -> None:
        """Count an utterance as failed."""

    def next_pdfs(self) -> Array | None:
        """The only pdfs whose scores the next utterance needs, if its own graph tells."""
        return None


def look_up(keys: Iterable[str], rspecifier: str, noun: str) -> Iterator[tuple[str, Array]]:
    """The matrix for each of `keys`. If the table has none, a warning names the `noun`, and the matrix is empty."""
    with RandomAccessTable(rspecifier) as table:
        for key in keys:
            if (matrix := table.get(key)) is None:
                log.warning("Not decoding utterance %s because no %s available.", key, noun)
            yield key, np.empty((0, 0), np.float32) if matrix is None else matrix
