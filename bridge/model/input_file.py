"""A file or a pipe that is opened once and read any number of times."""

import hashlib
import io
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, cast

from bridge.errors import InputError, error_context
from bridge.files import refuse_stand_in
from bridge.kaldi.objects import ObjectReader, start_object
from bridge.kaldi.streams import is_file_name, open_input
from bridge.model.digests import cached_digest, digest_key


class InputFile:
    """One file, or a pipe's output kept in a temporary file. It stays open as long as `stack`."""

    def __init__(self, rxfilename: str | Path, stack: ExitStack) -> None:
        self.name = str(rxfilename)
        is_path = isinstance(rxfilename, Path) or is_file_name(rxfilename)
        self.path = Path(rxfilename) if is_path and Path(rxfilename).is_file() else None
        self.data_files: list[Path] = []
        """Other files that count as part of its content."""
        self._key: str | None = None
        self._known_digest = ""
        with error_context(self.name):
            self._file = stack.enter_context(self.path.open("rb") if self.path else _spool(rxfilename))
            refuse_stand_in(self._file)

    @property
    def size(self) -> int:
        """The content's size in bytes."""
        return os.fstat(self._file.fileno()).st_size

    def take_digest(self) -> str:
        """The SHA-256 of the content. From now on, reading other content is an error."""
        self._key = self._take_key()
        self._known_digest = cached_digest("content", self._key, self._digest)
        return self._known_digest

    @contextmanager
    def reading(self) -> Iterator[io.BufferedReader]:
        """A stream of the content from its start."""
        with error_context(self.name):
            self._file.seek(0)
            yield cast(io.BufferedReader, self._file)
            may_differ = self._known_digest and (self._key is None or self._key != self._take_key())
            if may_differ and self._digest() != self._known_digest:
                raise InputError("the file changed while it was in use")

    @contextmanager
    def reading_kaldi(self) -> Iterator[ObjectReader]:
        """A reader for the Kaldi object that the content holds."""
        with self.reading() as stream:
            try:
                yield start_object(stream)
            except RecursionError:
                raise InputError("its parts are nested hundreds deep: expected a network") from None

    def keep_copy(self, stack: ExitStack) -> None:
        """Read from a private copy from now on, whatever becomes of the file."""
        copy = stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        with self.reading() as stream:
            shutil.copyfileobj(stream, copy)
        self._file, self.path, self._known_digest = copy, None, ""

    def share(self) -> str:
        """A file name from which a child process can read the content, even if it came from a pipe."""
        if self.path:
            return self.name
        self._file.seek(0)
        os.set_inheritable(self._file.fileno(), True)
        return f"/dev/fd/{self._file.fileno()}"

    def _take_key(self) -> str | None:
        return digest_key([os.fstat(self._file.fileno()), *map(os.stat, self.data_files)]) if self.path else None

    def _digest(self) -> str:
        self._file.seek(0)
        digest = hashlib.file_digest(cast(io.BufferedReader, self._file), "sha256")
        for path in self.data_files:
            with path.open("rb") as file:
                digest.update(hashlib.file_digest(file, "sha256").digest())
        return digest.hexdigest()


@contextmanager
def _spool(rxfilename: str | Path) -> Iterator[IO[bytes]]:
    with tempfile.TemporaryFile() as file:
        with open_input(rxfilename) as stream:
            shutil.copyfileobj(stream, file)
        file.flush()
        yield file
