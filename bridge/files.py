"""The files and folders that kaldi-bridge writes: whole or not at all, and with nothing left behind."""

import contextlib
import fcntl
import io
import os
import shutil
import stat
import tempfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from bridge.errors import InputError, error_context

_LFS_POINTER = b"version https://git-lfs."

_unfinished: set[Path] = set()


def cache_folder() -> Path:
    """Where converted models, prepared graphs, compiled code and digests are kept. It may not exist yet."""
    if chosen := os.environ.get("KALDI_BRIDGE_CACHE"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "kaldi-bridge"


def replace_file(path: Path, content: bytes | memoryview, mode: int = 0o666) -> None:
    """Readers see the old content or the new, never a part."""
    with error_context(f"cannot write {path}"), _staged(path, f".{os.urandom(8).hex()}.partial", mode) as file:
        buffered = io.BufferedWriter(file)
        buffered.write(content)
        os.fsync(buffered.detach().fileno())


@contextlib.contextmanager
def replacing(name: str) -> Iterator[io.FileIO]:
    """A file that takes the place, and the permissions, of `name` only if the block ends without an error."""
    path = Path(name).resolve()
    if not os.access(path.parent, os.W_OK):  # no file can be made beside it, so it is filled in at the end
        with tempfile.TemporaryFile() as spool:
            with io.FileIO(spool.fileno(), "w", closefd=False) as file:
                yield file
            spool.seek(0)
            with path.open("wb") as target:
                shutil.copyfileobj(spool, target)
        return
    mode = stat.S_IMODE(path.stat().st_mode) if path.exists() else 0o666
    # The name is the same each time, so that what a killed run left is reclaimed.
    with _staged(path, f".{path.name[:60]}.{zlib.crc32(os.fsencode(path.name)):08x}.partial", mode) as file:
        yield file


def discard_unfinished() -> None:
    """Remove the files that were to replace others, for a process that is about to exit at once."""
    for path in list(_unfinished):
        path.unlink(missing_ok=True)


@contextlib.contextmanager
def scratch_folder(parent: str | Path | None = None, prefix: str = "kaldi-bridge-tmp-") -> Iterator[Path]:
    """A private temporary folder. Those that killed runs left beside it, which nobody holds locked, are removed."""
    parent = Path(parent or tempfile.gettempdir()).absolute()
    for old in parent.glob(f"{prefix}{'[a-z0-9_]' * 8}"):
        with contextlib.suppress(OSError):
            if old.lstat().st_uid == os.getuid() and not old.is_symlink():
                with (old / ".lock").open("a") as lock:
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    shutil.rmtree(old)
    # It gets a name that others sweep only once it is locked.
    unlocked = Path(tempfile.mkdtemp(".new", prefix, parent))
    with (unlocked / ".lock").open("a") as lock:
        with contextlib.suppress(OSError):  # some cluster file systems are mounted without locks
            fcntl.flock(lock, fcntl.LOCK_EX)
        folder = unlocked.rename(unlocked.with_suffix(""))
        try:
            yield folder
        finally:
            lock.close()
            shutil.rmtree(folder, ignore_errors=True)


@contextlib.contextmanager
def _staged(path: Path, name: str, mode: int) -> Iterator[io.FileIO]:
    _unfinished.add(partial := path.with_name(name))
    try:
        partial.unlink(missing_ok=True)
        with io.FileIO(partial, "x", opener=lambda file, flags: os.open(file, flags, mode)) as file:
            yield file
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
        _unfinished.discard(partial)


def refuse_stand_in(file: IO[bytes]) -> None:
    """Refuse the few lines that git leaves in place of a large file that it has not downloaded."""
    if file.seekable() and os.pread(file.fileno(), len(_LFS_POINTER), 0) == _LFS_POINTER:
        raise InputError("it is a Git LFS pointer, not the file itself: run `git lfs pull`, or download the file")


def open_bytes(path: Path) -> IO[bytes]:
    """Open a file to read. `-` is stdin, which closing it leaves open."""
    return open(0, "rb", closefd=False) if str(path) == "-" else path.open("rb")


@contextlib.contextmanager
def open_seekable(path: Path) -> Iterator[IO[bytes]]:
    """Like `open_bytes`. A pipe, or what is left of a file that has been partly read, goes to a file with no name."""
    with open_bytes(path) as file, contextlib.ExitStack() as stack:
        if not file.seekable() or file.tell():
            shutil.copyfileobj(file, copy := stack.enter_context(tempfile.TemporaryFile()))
            yield copy
        else:
            yield file
