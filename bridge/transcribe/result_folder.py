"""The folder of `--output-dir`: a file for each recording, and a record of what each file was made from."""

import contextlib
import hashlib
import json
import logging
import os
from pathlib import Path
from typing import NamedTuple

from bridge.errors import InputError, error_context
from bridge.files import replace_file, replacing
from bridge.kaldi.streams import write_all
from bridge.transcribe.inputs import Input

log = logging.getLogger(__name__)

RECORD = ".kaldi-bridge-results"


class _Entry(NamedTuple):
    """A line of the record."""

    name: str
    source: str
    """A digest of the recording's size and time, and of all else that the result depends on."""
    content: str
    """A digest of the result, which shows whether it has been edited since."""


class ResultFolder:
    """Knows which results are up to date, and never writes over what a person has written."""

    def __init__(self, path: Path, ending: str, settings: str) -> None:
        """Open a folder for results that are made with `settings`, a digest of the model and the options."""
        self._path, self._ending, self._settings = path, ending, settings
        self._entries: dict[str, list[_Entry]] = {}
        self._sources: dict[str, str] = {}
        with error_context(str(path)):
            path.mkdir(parents=True, exist_ok=True)
            lines = (path / RECORD).read_bytes().splitlines() if (path / RECORD).exists() else []
        for line in lines:
            with contextlib.suppress(ValueError, TypeError):  # a run that was killed may have left half a line
                entry = _Entry(*json.loads(line))
                self._entries[entry.name] = [*self._entries.get(entry.name, [])[-1:], entry]

    def is_current(self, audio: Input) -> bool:
        """Whether its result is there, and was made from the same recording in the same way."""
        name = audio.key + self._ending
        self._sources[name] = source = self._source(audio)
        if not (source and (entry := self._entry_of(name))):
            return False
        return entry.source == source and (self._path / name).exists()

    def require_free(self, audio: Input) -> None:
        """Refuse to make a result whose name is that of a file from elsewhere."""
        name = audio.key + self._ending
        if name not in self._entries and os.path.lexists(self._path / name):
            raise InputError(f"{self._path / name} was not written by transcribe: move it, or use another --output-dir")

    def write(self, audio: Input, content: bytes) -> None:
        """Put a result in place, whole. `is_current` must have been asked before its recording was read."""
        name = audio.key + self._ending
        path, entry = self._path / name, _Entry(name, self._sources[name], _digest(content))
        with error_context(str(path)):
            path.parent.mkdir(parents=True, exist_ok=True)
            if (known := self._entry_of(name)) and path.exists() and _digest(old := path.read_bytes()) != known.content:
                replace_file(kept := path.with_name(f".{path.name}.edited-{_digest(old)[:8]}"), old, 0o600)
                log.warning("%s has been edited, and is out of date: the edited file is now %s", path, kept)
            # The record comes first, so that a run that is killed in between leaves no result that it does not know.
            with (self._path / RECORD).open("ab", buffering=0) as record:
                record.write(b"\n" + json.dumps(entry).encode())
            with replacing(str(path)) as file:
                write_all(file, content)
                os.fsync(file.fileno())

    def _entry_of(self, name: str) -> _Entry | None:
        """The entry of the file as it is: the newest, unless its run was killed before it had replaced the file."""
        if len(entries := self._entries.get(name, [])) > 1 and entries[0].content != entries[1].content:
            with contextlib.suppress(OSError):
                return entries[_digest((self._path / name).read_bytes()) != entries[0].content]
        return entries[-1] if entries else None

    def _source(self, audio: Input) -> str:
        """Empty for a pipe, whose content cannot be known."""
        if str(audio.path) == "-" or not os.path.isfile(audio.path):
            return ""
        status = audio.path.stat()
        return _digest(os.fsencode(f"{status.st_size} {status.st_mtime_ns} {audio.path.suffix} {self._settings}"))


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:32]
