"""Read Kaldi's tokens, numbers, vectors and matrices, in binary or text, from a stream."""

import codecs
import io
import math
import os
import re
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bridge.arrays import Array
from bridge.errors import InputError, error_context
from bridge.kaldi.compressed import read_compressed
from bridge.kaldi.streams import open_input
from bridge.kaldi.text import to_text

# In place of a number of axes: a vector of integers.
ALIGNMENT = 0
SIZED_INTEGER = np.dtype([("size", "i1"), ("value", "<i4")])

MAX_WORD_BYTES = 2048
_CHUNK_BYTES = 1 << 24
_LARGEST_PARAMETER = 1e11
_SPACE = re.compile(rb"\s")
_CLOSE = re.compile(rb"\]")
_KINDS = {"FM": 2, "DM": 2, "CM": 2, "CM2": 2, "CM3": 2, "FV": 1, "DV": 1}
_NOUNS = {1: "vector", 2: "matrix"}


class ObjectReader:
    """A cursor over a stream. `begin` starts each object and finds whether it is binary."""

    def __init__(self, stream: io.BufferedReader) -> None:
        self.stream = stream
        self.binary = False

    def skip_byte_order_mark(self) -> None:
        """Pass the mark that Windows editors put at the start of a text file."""
        if self.stream.peek(3).startswith(codecs.BOM_UTF8):
            self.stream.read(3)

    def begin(self) -> None:
        """Read the binary marker, if there is one."""
        self.binary = self.stream.peek(1)[:1] == b"\0"
        if self.binary and self.read(2) != b"\0B":
            raise InputError("expected the start of a Kaldi object, found other binary data")

    def peek(self) -> bytes:
        """The next byte, after any white space in text; empty at the end."""
        if not self.binary:
            self.skip_space()
        return self.stream.peek(1)[:1]

    def skip_space(self) -> None:
        """Pass white space."""
        while self.stream.peek(1)[:1].isspace():
            self.stream.read(1)

    def read(self, size: int) -> bytes | bytearray:
        """Exactly `size` bytes. Memory follows the data that arrives, not the size that a header claims."""
        cut = f"the data is cut short: expected {size} more bytes"
        if size <= _CHUNK_BYTES:
            if len(small := self.stream.read(size)) < size:
                raise InputError(cut)
            return small
        if self.stream.seekable() and size > os.fstat(self.stream.fileno()).st_size - self.stream.tell():
            raise InputError(cut)
        data = bytearray()
        while len(data) < size:
            if not (chunk := self.stream.read(min(size - len(data), _CHUNK_BYTES))):
                raise InputError(cut)
            data += chunk
        return data

    def word(self) -> str:
        """The text up to the next white space, which is left unread."""
        self.skip_space()
        word = self._read_until(_SPACE, MAX_WORD_BYTES)
        if not word:
            raise InputError("the data is cut short: expected a token")
        return to_text(word)

    def token(self) -> str:
        """A word and the one space that ends it."""
        word = self.word()
        self.stream.read(1)
        return word

    def expect(self, expected: str) -> None:
        """Read a token that must be `expected`."""
        if (found := self.token()) != expected:
            raise InputError(f"expected {expected}, found {found[:40]!r}")

    def integer(self) -> int:
        """A 32-bit integer."""
        if not self.binary:
            return int(_parse([self.word()], np.int32)[0])
        size, value = struct.unpack("<bi", self.read(5))
        if size != 4:
            raise InputError("expected a binary 32-bit integer")
        return int(value)

    def many_integers(self, count: int) -> Array:
        """What `count` calls of `integer` would give."""
        if not self.binary or count <= 0:
            return np.array([self.integer() for _ in range(count)], np.int32)
        records = np.frombuffer(self.read(count * SIZED_INTEGER.itemsize), SIZED_INTEGER)
        if (records["size"] != 4).any():
            raise InputError(f"expected {count} binary 32-bit integers")
        return records["value"]

    def real(self) -> float:
        """A float or a double."""
        if not self.binary:
            return float(_parse([self.word()], np.float64)[0])
        if (size := self.read(1)[0]) not in (4, 8):
            raise InputError("expected a binary floating-point number")
        return float(np.frombuffer(self.read(size), f"<f{size}")[0])

    def integers(self, per_item: int = 1) -> list[int]:
        """A list of 32-bit integers; a list of pairs, flattened, with `per_item` 2."""
        if not self.binary:
            words = self._bracketed("list").replace(b",", b" ").split()
            if len(words) % per_item:
                raise InputError(f"expected groups of {per_item} integers, found {len(words)} in all")
            return [int(value) for value in _parse(words, np.int32)]
        if (count := self.integer()) < 0:
            raise InputError(f"expected a length, found {count}")
        return [int(value) for value in np.frombuffer(self.read(4 * count * per_item), "<i4")]

    def look_ahead(self, size: int) -> bytes:
        """Up to `size` bytes, left unread. The stream must be a file."""
        data = self.stream.read(size)
        self.stream.seek(-len(data), os.SEEK_CUR)
        return data

    def skip_past(self, marker: bytes) -> None:
        """Go on to just after the next `marker`. The stream must be a file."""
        while (found := (ahead := self.look_ahead(1 << 16)).find(marker)) < 0:
            if len(ahead) <= len(marker):
                raise InputError(f"the data is cut short: expected {marker.decode().strip()}")
            self.stream.seek(len(ahead) - len(marker), os.SEEK_CUR)
        self.stream.seek(found + len(marker), os.SEEK_CUR)

    def array(self, ndim: int) -> Array:
        """A vector (`ndim` 1) or matrix (2): float64 if stored as double or text, else float32."""
        if ndim == ALIGNMENT:
            return self._alignment()
        return self._binary_array(ndim) if self.binary else self._text_array(ndim)

    def symmetric(self) -> Array:
        """A symmetric matrix, of which only the lower triangle is stored."""
        if not self.binary:
            values = _parse(self._bracketed("symmetric matrix").split(), np.float64)
        elif (form := self.token()) not in ("FP", "DP") or (rows := self.integer()) < 0:
            raise InputError(f"expected a symmetric matrix, found {form[:20]!r}")
        else:
            dtype = np.dtype("<f4" if form == "FP" else "<f8")
            values = np.frombuffer(self.read(rows * (rows + 1) // 2 * dtype.itemsize), dtype)
        if (size := math.isqrt(2 * len(values))) * (size + 1) != 2 * len(values):
            raise InputError(f"expected the triangle of a symmetric matrix, found {len(values)} numbers")
        matrix, lower = np.empty((size, size)), np.tri(size, dtype=bool)
        matrix[lower] = matrix.T[lower] = values
        return matrix

    def _alignment(self) -> NDArray[np.int32]:
        """A table's vector of integers. Unlike other lists, it gives each one's size, and has no brackets."""
        if not self.binary:
            return _parse(self.stream.readline().strip().strip(b"[]").split(), np.int32)
        if self.peek() != b"\4" or (count := self.integer()) < 0:
            raise InputError("expected an alignment (a vector of integers)")
        return self.many_integers(count)

    def _binary_array(self, ndim: int) -> Array:
        if self.peek() == b"\4":
            raise InputError(f"expected a {_NOUNS[ndim]}, found integers (alignments or sparse posteriors?)")
        form = self.token()
        if _KINDS.get(form) != ndim:
            found = f"a {_NOUNS[_KINDS[form]]}" if form in _KINDS else repr(form[:20])
            raise InputError(f"expected a {_NOUNS[ndim]}, found {found}")
        if form.startswith("C"):
            return read_compressed(form, self.read)
        shape = [self.integer() for _ in range(ndim)]
        if min(shape) < 0 or (shape[0] and not shape[-1]):
            raise InputError(f"expected a {_NOUNS[ndim]} size, found {'x'.join(map(str, shape))}")
        dtype = np.dtype("<f4" if form.startswith("F") else "<f8")
        return np.frombuffer(self.read(math.prod(shape) * dtype.itemsize), dtype).reshape(shape)

    def _text_array(self, ndim: int) -> Array:
        lines = self._bracketed(_NOUNS[ndim]).replace(b";", b"\n").splitlines()
        rows = [_parse(words, np.float64) for line in lines if (words := line.split())]
        if not rows:
            return np.empty((0,) * ndim)
        if ndim == 1 and len(rows) > 1:
            raise InputError(f"expected a vector on one line, found a matrix of {len(rows)} rows")
        for number, row in enumerate(rows, 1):
            if len(row) != len(rows[0]):
                raise InputError(f"row {number} has {len(row)} columns: expected {len(rows[0])}, as in row 1")
        return rows[0] if ndim == 1 else np.stack(rows)

    def _bracketed(self, noun: str) -> bytes:
        if (first := self.peek()) != b"[":
            found = repr(to_text(self.stream.peek(1)[:20])) if first else "the end of the data"
            raise InputError(f"expected a {noun} ('[' or binary), found {found}")
        text = self._read_until(_CLOSE, math.inf)
        if not self.stream.read(1):
            raise InputError(f"the data is cut short: expected ']' to end the {noun}")
        return text[1:]

    def _read_until(self, stop: re.Pattern[bytes], limit: float) -> bytes:
        data = bytearray()
        while ahead := self.stream.peek(1):
            found = stop.search(ahead)
            data += self.stream.read(found.start() if found else len(ahead))
            if len(data) > limit:
                raise InputError(f"expected a key or token, found over {limit} bytes with no white space")
            if found:
                break
        return bytes(data)


@contextmanager
def open_object(rxfilename: str | Path) -> Iterator[ObjectReader]:
    """Open a file that holds one object; failures name the file."""
    with error_context(str(rxfilename)), open_input(rxfilename) as stream:
        yield start_object(stream)


def start_object(stream: io.BufferedReader) -> ObjectReader:
    """A reader for the one object that `stream` holds."""
    reader = ObjectReader(stream)
    reader.skip_byte_order_mark()
    reader.begin()
    return reader


def _parse(words: list[bytes] | list[str], dtype: type[np.number[Any]]) -> NDArray[Any]:
    try:
        return np.array(words, dtype)
    except (ValueError, OverflowError) as error:
        raise InputError(f"expected a number: {str(error)[:100]}") from None


def checked_parameters(values: Array) -> Array:
    """A model's numbers as float64. They must be small enough for a product of three to fit in float32."""
    with np.errstate(invalid="ignore"):
        if not (largest := np.abs(values := values.astype(float)).max(initial=0)) < _LARGEST_PARAMETER:
            raise InputError(f"it is damaged: expected numbers below {_LARGEST_PARAMETER:g}, found {largest:g}")
    return values
