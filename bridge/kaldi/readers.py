"""Read tables of matrices or vectors: in order, or by key."""

import functools
import logging
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Self, TypeVar

import numpy as np
from numpy.typing import DTypeLike

from bridge.arrays import Array
from bridge.errors import InputError, error_context
from bridge.kaldi.objects import ALIGNMENT, ObjectReader
from bridge.kaldi.records import Fetcher, read_key, read_value
from bridge.kaldi.specifiers import Rspecifier, parse_rspecifier
from bridge.kaldi.streams import is_file_name, open_input
from bridge.kaldi.text import numbered_lines, read_map, split_key, to_bytes

log = logging.getLogger(__name__)

T = TypeVar("T")
ArrayTable = Generator[tuple[str, Array], None, None]


def read_matrices(rspecifier: str, dtype: DTypeLike = np.float32) -> ArrayTable:
    """Stream a table's (key, matrix) pairs."""
    return _copy_arrays(parse_rspecifier(rspecifier), 2, dtype)


def view_matrices(rspecifier: str) -> ArrayTable:
    """Like `read_matrices`, but what is stored as float32 is not copied, and so may be read-only."""
    for key, value in _read_arrays(parse_rspecifier(rspecifier), 2):
        yield key, value if value.dtype == np.float32 else _own(value, np.float32)


def read_objects(rspecifier: str, read: Callable[[ObjectReader], T]) -> Generator[tuple[str, T], None, None]:
    """Stream a table of objects that have no binary marker of Kaldi's, such as FSTs."""

    def fetch(location: str) -> T:
        with error_context(location), open_input(location) as stream:
            return read(ObjectReader(stream))

    spec = parse_rspecifier(rspecifier)
    return _read_table(spec, read, fetch)


def read_vectors(rspecifier: str, dtype: DTypeLike = np.float32) -> ArrayTable:
    """Stream a table's (key, vector) pairs."""
    return _copy_arrays(parse_rspecifier(rspecifier), 1, dtype)


def read_alignments(rspecifier: str) -> ArrayTable:
    """Stream a table's (key, int32 vector) pairs."""
    return _copy_arrays(parse_rspecifier(rspecifier), ALIGNMENT, np.int32)


class RandomAccessTable:
    """Look up matrices (`ndim` 2) or vectors (1) by key.

    Of an scp or an archive file only the locations are kept. A piped archive's records are
    kept until the options `cs` or `o` show that they will not be asked for.
    """

    def __init__(self, rspecifier: str, ndim: int = 2, dtype: DTypeLike = np.float32) -> None:
        self._spec = spec = parse_rspecifier(rspecifier)
        self._dtype = dtype
        self._seen: dict[str, str | Array] = dict(read_map(spec.rxfilename)) if spec.is_script else {}
        self._last_read = self._last_asked = b""
        self._open = ExitStack()
        self._fetcher = self._open.enter_context(Fetcher(ndim))
        self._unread: Iterator[tuple[str, str | None, Array]] = iter(())
        if not spec.is_script:
            records = _read_archive(spec, functools.partial(read_value, ndim=ndim))
            self._unread = self._open.enter_context(closing(records))

    def get(self, key: str) -> Array | None:
        """The value for `key`, or None if the table has none."""
        if not self._spec.is_script:
            self._read_up_to(key)
        found = self._seen.pop(key, None) if self._spec.once else self._seen.get(key)
        if isinstance(found, str):
            with permissive_reading(self._spec), error_context(f"{self._spec.rxfilename}: key {key}"):
                return _own(self._fetcher.fetch(found), self._dtype)
            return None
        return None if found is None else _own(found, self._dtype)

    def close(self) -> None:
        """Close the table's files and pipes."""
        self._open.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _read_up_to(self, key: str) -> None:
        spec, wanted = self._spec, to_bytes(key)
        if spec.called_sorted:
            if wanted < self._last_asked:
                raise InputError(f"{spec.rxfilename}: option cs was given, but {key} is asked out of order")
            self._last_asked = wanted
            if spec.sorted:
                self._seen = {k: value for k, value in self._seen.items() if to_bytes(k) >= wanted}
        while key not in self._seen and not (spec.sorted and self._last_read > wanted):
            if not (record := next(self._unread, None)):
                return
            found, location, value = record
            if found in self._seen:
                raise InputError(f"{spec.rxfilename}: key {found} appears twice")
            if spec.sorted and to_bytes(found) <= self._last_read:
                raise InputError(f"{spec.rxfilename}: option s was given, but key {found} is out of order")
            self._last_read = to_bytes(found)
            if self._last_read >= self._last_asked:
                self._seen[found] = location or value


def _copy_arrays(spec: Rspecifier, ndim: int, dtype: DTypeLike) -> ArrayTable:
    for key, value in _read_arrays(spec, ndim):
        yield key, _own(value, dtype)


def _read_arrays(spec: Rspecifier, ndim: int) -> ArrayTable:
    with Fetcher(ndim) as fetcher:
        yield from _read_table(spec, functools.partial(read_value, ndim=ndim), fetcher.fetch)


def _read_table(
    spec: Rspecifier, read: Callable[[ObjectReader], T], fetch: Callable[[str], T]
) -> Generator[tuple[str, T], None, None]:
    """Stream a table's keys and objects.

    `read` takes an archive's next object, and `fetch` the one at an scp's location.
    """
    if spec.is_script:
        yield from _read_script(spec, fetch)
    else:
        for key, _, value in _read_archive(spec, read):
            yield key, value


def _read_archive(
    spec: Rspecifier, read: Callable[[ObjectReader], T]
) -> Generator[tuple[str, str | None, T], None, None]:
    """Each record's key, its location if it can be read again, and its value."""
    name = spec.rxfilename
    with error_context(name or "-"), open_input(name) as stream, permissive_reading(spec):
        reader = ObjectReader(stream)
        reader.skip_byte_order_mark()
        is_file = is_file_name(name) and Path(name).is_file()
        while (key := read_key(reader)) is not None:
            location = f"{name}:{stream.tell()}" if is_file else None
            with error_context(f"key {key}"):
                value = read(reader)
            yield key, location, value


def _read_script(spec: Rspecifier, fetch: Callable[[str], T]) -> Iterator[tuple[str, T]]:
    with error_context(spec.rxfilename or "-"), open_input(spec.rxfilename) as stream:
        for number, line in numbered_lines(stream):
            key, location = split_key(line)
            value = None
            with permissive_reading(spec), error_context(f"line {number}: key {key}"):
                if not location:
                    raise InputError("expected a file or a pipe after the key")
                value = fetch(location)
            if value is not None:
                yield key, value


@contextmanager
def permissive_reading(spec: Rspecifier) -> Iterator[None]:
    """In permissive mode, turn a failure to read into a warning."""
    try:
        yield
    except InputError as error:
        if not spec.permissive:
            raise
        log.warning("Ignored, because %s is read in permissive mode: %s", spec.rxfilename, error)


def _own(value: Array, dtype: DTypeLike) -> Array:
    """A writable copy of an array. Doubles beyond float32 become inf, as in Kaldi."""
    with np.errstate(all="ignore"):
        return np.array(value, dtype)
