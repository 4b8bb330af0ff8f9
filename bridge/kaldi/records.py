"""The records of an archive, and the objects that scp entries point to."""

import re
from contextlib import ExitStack
from pathlib import Path

from bridge.arrays import Array
from bridge.errors import InputError, error_context
from bridge.kaldi.objects import ObjectReader, start_object
from bridge.kaldi.specifiers import parse_range, split_offset, split_range
from bridge.kaldi.streams import open_input

_NOT_IN_KEYS = re.compile(r"[\x00-\x20\x7f]")


def is_key(text: str) -> bool:
    """Whether Kaldi takes `text` as a key."""
    return bool(text) and not _NOT_IN_KEYS.search(text)


def read_key(reader: ObjectReader) -> str | None:
    """The key of an archive's next record, or None at the archive's end."""
    reader.skip_space()
    if not (ahead := reader.stream.peek(2)):
        return None
    if ahead.startswith(b"\x1f\x8b"):
        raise InputError("expected an archive, found gzip data: read it as 'ark:gunzip -c FILE |'")
    if not is_key(key := reader.word()):
        raise InputError(f"expected an archive's key, found binary data or UTF-16 text: {key[:20]!r}")
    if reader.stream.peek(1)[:1] != b"\n" and not reader.stream.read(1):
        raise InputError(f"the data is cut short in or after the key {key}")
    return key


def read_value(reader: ObjectReader, ndim: int) -> Array:
    """The vector or matrix at the reader's position."""
    reader.begin()
    return reader.array(ndim)


class Fetcher(ExitStack):
    """Reads scp locations. It keeps the last file open, and the last object for further ranges of it."""

    def __init__(self, ndim: int) -> None:
        super().__init__()
        self._ndim = ndim
        self._file: tuple[str, ObjectReader] | None = None
        self._whole: tuple[str, Array] | None = None

    def fetch(self, location: str) -> Array:
        """The object at `file`, `file:offset` or `command |`, cut to its `[range]` if it has one."""
        rxfilename, range_text = split_range(location)
        with error_context(location):
            if range_text is None:
                return self._read(rxfilename)
            if not self._whole or self._whole[0] != rxfilename:
                self._whole = rxfilename, self._read(rxfilename)
            whole = self._whole[1]
            return whole[parse_range(range_text, whole.shape)].copy()

    def _read(self, rxfilename: str) -> Array:
        name, offset = split_offset(rxfilename)
        if offset is None:
            with open_input(rxfilename) as stream:
                reader = start_object(stream)
                if not reader.binary and re.match(rb"[^\s\[]+\s+(\0B|\[)", stream.peek(1)):
                    raise InputError("this is an archive, so the entry needs an offset: expected FILE:OFFSET")
                return reader.array(self._ndim)
        if not self._file or self._file[0] != name:
            self._file = None
            self.close()
            self._file = name, ObjectReader(self.enter_context(open_input(Path(name))))
        reader = self._file[1]
        reader.stream.seek(offset)
        return read_value(reader, self._ndim)
