"""Words and their ids: a graph's words.txt, or the table inside an FST."""

import struct
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np

from bridge.arrays import Array
from bridge.errors import InputError
from bridge.kaldi.objects import ObjectReader
from bridge.kaldi.text import read_map, to_bytes, to_text

_MAGIC = struct.pack("<i", 2125658996)


class SymbolTable(NamedTuple):
    """Words as flat arrays, so that jobs can map a large table and share it."""

    ids: Array
    """int64, in rising order."""
    bounds: Array
    """[words + 1] int64: where each word lies in `text`."""
    text: Array
    """uint8."""
    by_checksum: Array
    """uint64, in rising order: each word's CRC-32 in the high half, and its position in the low."""

    @classmethod
    def of(cls, words: Sequence[bytes], ids: Sequence[int]) -> Self:
        """The table of these words, in any order."""
        numbers = np.array(ids, np.int64)
        order = numbers.argsort(kind="stable")
        words = [words[position] for position in order.tolist()]
        checksums = np.fromiter(map(zlib.crc32, words), np.uint64, len(words))
        index = np.sort(checksums << np.uint64(32) | np.arange(len(words), dtype=np.uint64))
        bounds = np.cumsum([0, *map(len, words)], dtype=np.int64)
        return cls(numbers[order], bounds, np.frombuffer(b"".join(words), np.uint8), index)


class Symbols:
    """A table of words, with the name of its file."""

    def __init__(self, name: str | Path, table: SymbolTable) -> None:
        self.name, self._table = name, table
        self.end = int(table.ids.max(initial=0)) + 1
        """The first id after its own."""
        self._seen: dict[int, str] = {}

    @classmethod
    def read(cls, path: Path) -> Self:
        """Read `word id` lines."""
        entries = read_map(path)
        for word, number in entries.items():
            if not (number.isdecimal() and len(number) <= 10):
                raise InputError(f"{path}: expected an id after the word {word}, found {number[:40]!r}")
        return cls(path, SymbolTable.of(list(map(to_bytes, entries)), list(map(int, entries.values()))))

    @property
    def content(self) -> list[Array]:
        """Arrays that change whenever its words do."""
        return list(self._table[:3])

    def word(self, number: int) -> str:
        """The word with this id."""
        if number not in self._seen:
            position = int(self._table.ids.searchsorted(number, "right")) - 1
            if position < 0 or self._table.ids[position] != number:
                raise InputError(f"{self.name} has no word {number}: expected the list that the graph was made with")
            self._seen[number] = to_text(self._spelling(position))
        return self._seen[number]

    def require(self, numbers: Array) -> None:
        """Refuse the table if it lacks any of a graph's ids, as one that is stale or half copied does."""
        ids = self._table.ids
        if lacking := numbers[ids.searchsorted(numbers, "right") == ids.searchsorted(numbers)].tolist():
            self.word(min(lacking))

    def find(self, word: str) -> int | None:
        """The id of this word, if the table has it."""
        spelling, index = to_bytes(word), self._table.by_checksum
        checksum = zlib.crc32(spelling)
        for entry in map(int, index[index.searchsorted(np.uint64(checksum << 32)) :]):
            if entry >> 32 != checksum:
                break
            if self._spelling(position := entry & 0xFFFFFFFF) == spelling:
                return int(self._table.ids[position])
        return None

    def _spelling(self, position: int) -> bytes:
        return self._table.text[self._table.bounds[position] : self._table.bounds[position + 1]].tobytes()


def read_string(reader: ObjectReader) -> bytes:
    """One of OpenFst's strings: a length, and then that many bytes."""
    return bytes(reader.read(int.from_bytes(reader.read(4), "little")))


def read_binary_symbols(reader: ObjectReader, *, keep: bool) -> SymbolTable:
    """The table that follows an FST's header. Without `keep` it is passed over, and the result is empty."""
    if reader.read(4) != _MAGIC:
        raise InputError("it is damaged: expected the symbol table that its header announces")
    read_string(reader)
    _, count = struct.unpack("<qQ", reader.read(16))
    words, ids = [], []
    for _ in range(count):
        word, number = read_string(reader), reader.read(8)
        if keep:
            words.append(word)
            ids.append(int.from_bytes(number, "little", signed=True))
    return SymbolTable.of(words, ids)
