"""What the commands that make lattices ask of a decoder, ours or Kaldi's."""

import logging
import os
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from bridge.errors import InputError
from bridge.kaldi.objects import Array
from bridge.kaldi.options import StandardOptions, option
from bridge.kaldi.readers import RandomAccessTable
from bridge.search.options import SearchOptions

log = logging.getLogger(__name__)

SEARCHES = ("bridge", "kaldi")
SEARCH_VARIABLE = "KALDI_BRIDGE_SEARCH"
SEARCH_HELP = f"bridge, or kaldi for Kaldi's decoder; if not given, ${SEARCH_VARIABLE} or bridge"


@dataclass
class DecoderOptions(SearchOptions, StandardOptions):
    """The options of latgen-faster-mapped-parallel."""

    word_symbol_table: str = option("", "Symbol table, for logging each transcript")
    num_threads: int = option(1, "Decoding threads")
    num_threads_total: int = option(0, "Utterances being decoded or waiting to be written; 0 for --num-threads + 20")
    search: str = option("", SEARCH_HELP, ours=True)


class Decoder(ABC):
    """Takes each utterance's scores, and writes its lattice, words and alignment."""

    keys: Iterable[str] | None
    """With a table of graphs, its keys. Each must then be decoded or skipped, in that order."""

    @abstractmethod
    def decode(self, key: str, shape: tuple[int, int], blocks: Iterable[Array]) -> None:
        """`blocks` are the contiguous float32 rows of a matrix. Each need last only until the next is asked for."""

    @abstractmethod
    def skip(self, key: str) -> None:
        """Count an utterance as failed."""


def choose_search(given: str | None) -> str:
    """One of SEARCHES."""
    if (search := given or os.environ.get(SEARCH_VARIABLE) or SEARCHES[0]) not in SEARCHES:
        setting = "option --search" if given else SEARCH_VARIABLE
        raise InputError(f"Invalid {setting}={search}: expected {' or '.join(SEARCHES)}")
    return search


def look_up(keys: Iterable[str], rspecifier: str, noun: str) -> Iterator[tuple[str, Array]]:
    """The matrix for each of `keys`. If the table has none, a warning names the `noun`, and the matrix is empty."""
    with RandomAccessTable(rspecifier) as table:
        for key in keys:
            if (matrix := table.get(key)) is None:
                log.warning("Not decoding utterance %s because no %s available.", key, noun)
            yield key, np.empty((0, 0), np.float32) if matrix is None else matrix
