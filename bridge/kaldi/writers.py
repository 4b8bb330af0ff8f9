"""Write tables so that a writer that dies cannot be taken for one that finished."""

import io
import itertools
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

from bridge.arrays import Array
from bridge.errors import InputError, error_context
from bridge.kaldi.encoding import Encoded, encode, encode_rows
from bridge.kaldi.objects import MAX_WORD_BYTES
from bridge.kaldi.records import is_key
from bridge.kaldi.specifiers import Wspecifier, parse_wspecifier
from bridge.kaldi.streams import can_stage, holds_data, is_file_name, open_output, widen_pipe, write_all
from bridge.kaldi.text import read_map, to_bytes


@dataclass(frozen=True)
class Write:
    """Writes one record a call."""

    binary: bool
    encoded: Callable[[str, Encoded], None]
    """Writes any object, which must be encoded as `binary` says."""

    def __call__(self, key: str, array: Array) -> None:
        """Write a matrix or a vector."""
        self.encoded(key, encode(array, binary=self.binary))

    def rows(self, key: str, shape: tuple[int, int], blocks: Iterable[Array]) -> None:
        """Write a float32 matrix, a block of rows at a time."""
        self.encoded(key, encode_rows(shape, blocks, binary=self.binary))


def open_writer(wspecifier: str, stream: io.FileIO | None = None) -> AbstractContextManager[Write]:
    """A context that gives `write(key, matrix_or_vector)`. Only a clean exit completes an archive.

    The archive goes to `stream`, if one is given, instead of where `wspecifier` says.
    """
    spec = parse_wspecifier(wspecifier)
    if spec.archive is None:
        return _write_by_script(spec)
    if spec.script is not None and not is_file_name(spec.archive):
        raise InputError(f"invalid wspecifier {wspecifier!r}: an scp can only point into a file")
    return _write_archive(spec, spec.archive, stream)


class Destination(ExitStack):
    """An open output whose own failures, and no others, carry its name."""

    def __init__(self, wxfilename: str, stream: io.FileIO | None = None, *, is_staged: bool | None = None) -> None:
        super().__init__()
        self._subject = f"cannot write to {'stdout' if wxfilename in ('', '-') else wxfilename}"
        with error_context(self._subject):
            self.stream = stream or self.enter_context(open_output(wxfilename, is_staged=is_staged))
        widen_pipe(self.stream)

    def write(self, *parts: bytes | memoryview) -> None:
        with error_context(self._subject):
            write_all(self.stream, *parts)

    def __exit__(self, *failure: Any) -> bool | None:
        with error_context(self._subject) if failure[0] is None else nullcontext():
            return super().__exit__(*failure)


@contextmanager
def _write_archive(spec: Wspecifier, name: str, stream: io.FileIO | None) -> Iterator[Write]:
    """Write an archive that is incomplete until the block ends.

    Kaldi's readers take an end between records, or inside a key, for success.

    So each record's last byte is held back, and goes out with the next record's key and head in one write, which is
    short enough to be atomic on a pipe. However this process ends, its stream then ends inside a record.
    """
    held, position = b"", 0
    waiting_entry = b""

    def write(key: str, encoded: Encoded) -> None:
        nonlocal held, position, waiting_entry
        label = _label(key)
        head, parts, held_size = encoded.head, encoded.parts, 0 if spec.flush else encoded.essential_bytes
        position += len(label)
        entry = label + to_bytes(f"{name}:{position}\n")
        position += len(head)
        # An scp file lists a record before it is whole, so a dead writer's scp cannot be read to its end.
        # A program that reads the scp from a pipe is told only of whole records.
        if index and index.stream.seekable() and not spec.flush:
            index.write(entry)
            entry = b""
        archive.write(held + label + head)
        held = b""
        for part in parts:
            cut = len(part) - held_size
            archive.write(held, memoryview(part)[:cut])
            held, position = bytes(part[cut:]), position + len(part)
        if index:
            index.write(entry if spec.flush else waiting_entry)
            waiting_entry = b"" if spec.flush else entry

    with ExitStack() as stack:
        # An scp must never point into the wrong archive, so the two are staged together or not at all.
        names = [name] if spec.script is None else [name, spec.script]
        is_staged = not spec.flush and any(map(holds_data, names)) and all(map(can_stage, names))
        archive = stack.enter_context(Destination(name, stream, is_staged=is_staged))
        index = None if spec.script is None else stack.enter_context(Destination(spec.script, is_staged=is_staged))
        yield Write(spec.binary, write)
        archive.write(held)
        archive.close()
        if index:
            index.write(waiting_entry)
            index.close()


@contextmanager
def _write_by_script(spec: Wspecifier) -> Iterator[Write]:
    destinations = read_map(spec.script or "-")

    def write(key: str, encoded: Encoded) -> None:
        if key in destinations:
            with Destination(destinations[key]) as output:
                for part in itertools.chain([encoded.head], encoded.parts):
                    output.write(part)
        elif not spec.permissive:
            raise InputError(f"{spec.script}: expected a line that says where to write key {key}")

    yield Write(spec.binary, write)


def _label(key: str) -> bytes:
    if not is_key(key) or len(to_bytes(key)) > MAX_WORD_BYTES:
        raise InputError(f"invalid key {key[:80]!r}: expected 1 to {MAX_WORD_BYTES} bytes, no white space")
    return to_bytes(key) + b" "
