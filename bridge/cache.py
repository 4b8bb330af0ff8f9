"""Converted models, prepared graphs and compiled code, kept by content in a bounded folder that jobs share."""

import contextlib
import ctypes
import fcntl
import functools
import hashlib
import logging
import mmap
import os
import re
import time
import weakref
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from bridge.arrays import Array
from bridge.errors import InputError
from bridge.files import cache_folder, replace_file

log = logging.getLogger(__name__)

Content = TypeVar("Content", bytes, memoryview)

_DEFAULT_MEGABYTES = 4096
_MAP_FIXED = 0x10
# The folder may be one that the user keeps other things in; only such names are ever deleted.
_OURS = re.compile(r"[0-9a-f]{64}-[0-9a-f]{8}\.(onnx|model|graph|o)|\.[0-9a-f]{16}\.partial")

_CHECKED_NS, _ALWAYS_CHECKED_BYTES = 10**18, 1 << 20
COMPILED_PACKAGES = ("compiled", "features", "graph", "lattice", "lexicon", "lm", "search")
"""Those whose functions may end up in machine code."""
MODEL_NAME_LENGTH = 64 + 1 + 8 + len(".model")


class _Mapping(mmap.mmap):
    path: Path
    descriptor: int


def cached_model(name: str, build: Callable[[], memoryview]) -> memoryview:
    """What `build` gives, mapped into memory. Of the jobs that ask for `name` at once, one builds and the rest wait."""
    return _mapped(name, ".model", build)


def cached_graph(name: str, build: Callable[[], memoryview]) -> memoryview:
    """Like `cached_model`. The jobs on a host share one copy."""
    return _mapped(name, ".graph", build)


def path_of(content: memoryview) -> Path | None:
    """The entry that `content` is mapped from, which another job may remove at any time."""
    return content.obj.path if isinstance(content.obj, _Mapping) else None


def editable_copy(array: Array, extra: int) -> Array:
    """A copy of a flat `array`, followed by `extra` zeros. It shares a mapped entry's pages until it writes."""
    owner: Any = array
    while (inner := owner.obj if isinstance(owner, memoryview) else getattr(owner, "base", None)) is not None:
        owner = inner
    if not isinstance(owner, _Mapping):
        return np.concatenate([array, np.zeros(extra, array.dtype)], dtype=array.dtype)
    offset = array.ctypes.data - np.frombuffer(owner, np.uint8).ctypes.data
    lead, size = offset % mmap.PAGESIZE, (len(array) + extra) * array.itemsize
    room = np.frombuffer(mmap.mmap(-1, lead + size, mmap.MAP_PRIVATE), np.uint8)
    # Python's mmap cannot put a file at a given address.
    map_at = ctypes.CDLL(None).mmap
    map_at.restype, map_at.argtypes = ctypes.c_size_t, [*[ctypes.c_size_t] * 2, *[ctypes.c_int] * 3, ctypes.c_long]
    access, flags = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_PRIVATE | _MAP_FIXED
    if (
        map_at(room.ctypes.data, lead + array.nbytes, access, flags, owner.descriptor, offset - lead)
        != room.ctypes.data
    ):
        raise MemoryError
    room[lead + array.nbytes :][: mmap.PAGESIZE] = 0
    return room[lead:].view(array.dtype)


def _mapped(name: str, suffix: str, build: Callable[[], memoryview]) -> memoryview:
    content = _cached(f"{name} {_code_digest('**/*.py')}", suffix, build, _map)
    if isinstance(content.obj, _Mapping):
        content.obj.madvise(mmap.MADV_DONTNEED)  # the checksum has mapped every page, and a job may need few
    return content


def cached_code(name: str, build: Callable[[], bytes]) -> bytes:
    """Like `cached_model`, for the machine code of a function in one of COMPILED_PACKAGES."""
    sources = [_code_digest(f"{package}/*.py") for package in COMPILED_PACKAGES]
    return _cached(f"{name} {sources}", ".o", build, Path.read_bytes)


@functools.cache
def _code_digest(pattern: str) -> str:
    """A digest of the package's source files, so that an upgrade never reuses what older code made."""
    digest = hashlib.sha256()
    for path in sorted(Path(__file__).parent.glob(pattern)):
        digest.update(path.read_bytes())
    return digest.hexdigest()


@contextlib.contextmanager
def _locked(path: Path) -> Iterator[None]:
    with path.open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        try:
            yield
        finally:
            fcntl.flock(lock, fcntl.LOCK_UN)  # closing would not do if the process has forked meanwhile


def _cached(name: str, suffix: str, build: Callable[[], Content], load: Callable[[Path], Content]) -> Content:
    folder, limit = cache_folder(), _limit()
    key = hashlib.sha256(f"{os.getuid()} {name}".encode()).hexdigest()
    if content := _read(folder, key, load):
        return content
    with contextlib.ExitStack() as stack:
        try:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            # A lock for each kind, since preparing a graph takes compiled code.
            stack.enter_context(_locked(folder / f"{suffix}-{os.getuid()}.lock"))
        except OSError as error:
            log.warning("Working without a cache, because %s is unusable: %s", folder, error.strerror)
            return build()
        if not _entries(folder, key):
            content = build()
            if not _store(folder / f"{_stem(key, content)}{suffix}", content, limit):
                return content
            del content
    # Read with the lock released, so that the jobs that waited do not take turns.
    return _read(folder, key, load) or build()


def _limit() -> int:
    text = os.environ.get("KALDI_BRIDGE_CACHE_MB") or str(_DEFAULT_MEGABYTES)
    if not re.fullmatch(r"[0-9]+(\.[0-9]+)?", text):
        raise InputError(f"KALDI_BRIDGE_CACHE_MB is {text!r}: expected a number of megabytes")
    return int(float(text) * 1e6)


def _stem(key: str, content: bytes | memoryview) -> str:
    return f"{key}-{zlib.crc32(content):08x}"


def _map(path: Path) -> memoryview:
    with path.open("rb") as file:
        if not os.fstat(file.fileno()).st_size:
            return memoryview(b"")
        mapping = _Mapping(file.fileno(), 0, prot=mmap.PROT_READ)
        mapping.path, mapping.descriptor = path, os.dup(file.fileno())
    weakref.finalize(mapping, os.close, mapping.descriptor)
    return memoryview(mapping)


def _entries(folder: Path, key: str) -> list[Path]:
    return list(folder.glob(f"{key}-*"))


def _read(folder: Path, key: str, load: Callable[[Path], Content]) -> Content | None:
    with contextlib.suppress(OSError):
        for path in _entries(folder, key):
            # An entry is run, or read with no further check, so it must be this user's own.
            if path.lstat().st_uid != os.getuid():
                continue
            content, status = load(path), path.stat()
            # Any write changes that time, so an entry that still has it need not be read through again.
            is_checked = status.st_mtime_ns == _CHECKED_NS and len(content) > _ALWAYS_CHECKED_BYTES
            if is_checked or path.stem == _stem(key, content):
                with contextlib.suppress(OSError):
                    os.utime(path, ns=(time.time_ns(), _CHECKED_NS))
                return content
            log.warning("Discarding the damaged cache entry %s", path)
            path.unlink()
    return None


def _store(entry: Path, content: bytes | memoryview, limit: int) -> bool:
    """Add an entry, dropping this user's least recently used to make room."""
    if len(content) > limit:
        log.warning("Not caching %d MB: KALDI_BRIDGE_CACHE_MB is less", len(content) // 10**6)
        return False
    try:
        with _locked(entry.with_name(f".store-{os.getuid()}.lock")):
            found = {path: path.lstat() for path in entry.parent.iterdir() if _OURS.fullmatch(path.name)}
            room = limit - len(content)
            for path, status in sorted(found.items(), key=lambda item: -item[1].st_ctime_ns):
                if status.st_uid != os.getuid():
                    continue
                if path.suffix == ".partial" or (room := room - status.st_size) < 0:
                    path.unlink(missing_ok=True)
            # The folder may be open to others, and an entry holds all that its source does.
            replace_file(entry, content, mode=0o600)
    except (OSError, InputError) as error:
        log.warning("Cannot add to the cache: %s", error)
        return False
    return True
