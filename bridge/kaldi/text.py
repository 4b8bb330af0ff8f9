"""Text files that users write: scp, utt2spk, text, config."""

import contextlib
import io
import math
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, TypeVar

from bridge.errors import InputError, error_context
from bridge.files import replace_file
from bridge.kaldi.streams import open_input

Number = TypeVar("Number", int, float)

# Kaldi splits on ASCII white space only; a no-break space belongs to its key.
_BLANKS = " \t\r\n\f\v"
_GAP = re.compile(f"[{_BLANKS}]+")


def to_bytes(text: str) -> bytes:
    """The bytes that `text` was read from, whatever their encoding."""
    return text.encode("utf-8", "surrogateescape")


def to_text(data: bytes) -> str:
    """The inverse of `to_bytes`."""
    return data.decode("utf-8", "surrogateescape")


def printable(text: str) -> str:
    """`text` as valid Unicode, which JSON and protobuf require; keys and file names may hold any bytes."""
    return to_bytes(text).decode("utf-8", "backslashreplace")


def numbered_lines(stream: IO[bytes]) -> Iterator[tuple[int, str]]:
    """Each line that is not blank, trimmed, with its number."""
    with io.TextIOWrapper(stream, "utf-8-sig", "surrogateescape") as lines:
        for number, line in enumerate(lines, 1):
            if "\0" in line:
                raise InputError(f"line {number}: expected UTF-8 text, found binary data or UTF-16")
            if line := line.strip(_BLANKS):
                yield number, line


def read_lines(rxfilename: str | Path) -> list[tuple[int, str]]:
    """All the `numbered_lines` of a file or pipe."""
    with error_context(str(rxfilename)), open_input(rxfilename) as stream:
        return list(numbered_lines(stream))


def split_key(line: str) -> tuple[str, str]:
    """A line's first word, and the rest."""
    key, *rest = _GAP.split(line, maxsplit=1)
    return key, "".join(rest)


def split_words(line: str) -> list[str]:
    """The words of a trimmed line."""
    return _GAP.split(line) if line else []


def read_map(rxfilename: str | Path, *, allow_empty: bool = False) -> dict[str, str]:
    """Read a file of `key value...` lines, in which no key may repeat."""
    with error_context(str(rxfilename)), open_input(rxfilename) as stream:
        return parse_map(numbered_lines(stream), allow_empty=allow_empty)


def parse_map(lines: Iterable[tuple[int, str]], *, allow_empty: bool) -> dict[str, str]:
    """Like `read_map`, for `numbered_lines`."""
    entries: dict[str, str] = {}
    for number, line in lines:
        key, value = split_key(line)
        if key in entries:
            raise InputError(f"line {number}: key {key} appears twice")
        if not value and not allow_empty:
            raise InputError(f"line {number}: expected a value after the key {key}")
        entries[key] = value
    return entries


def read_number(path: Path, kind: type[Number]) -> Number:
    """Read a file that holds one number above 0."""
    text = " ".join(line for _, line in read_lines(path))
    with contextlib.suppress(ValueError):
        if 0 < (number := kind(text)) < math.inf:
            return number
    raise InputError(f"{path}: expected one number above 0, found {text[:40]!r}")


def write_lines(path: Path, lines: Iterable[str]) -> None:
    """Replace `path` with `lines`."""
    replace_file(path, to_bytes("".join(f"{line}\n" for line in lines)))


def write_map(path: Path, entries: Iterable[tuple[str, str]]) -> None:
    """Replace `path` with `key value` lines."""
    write_lines(path, (f"{key} {value}".rstrip(" ") for key, value in entries))
