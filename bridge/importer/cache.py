"""Converted models, kept by content in a folder of bounded size that many jobs share."""

import contextlib
import fcntl
import hashlib
import logging
import os
import re
import zlib
from collections.abc import Callable
from pathlib import Path

from bridge.errors import InputError
from bridge.files import cache_folder, replace_file

log = logging.getLogger(__name__)

_DEFAULT_MEGABYTES = 4096
# The folder may be one that the user keeps other things in; only such names are ever deleted.
_OURS = re.compile(r"[0-9a-f]{64}-[0-9a-f]{8}\.onnx")


def cached(name: str, build: Callable[[], bytes]) -> bytes:
    """What `build` gives. Of the jobs that ask for `name` at once, one builds and the others wait."""
    folder, limit, key = cache_folder(), _limit(), _key(name)
    if content := _read(folder, key):
        return content
    with contextlib.ExitStack() as stack:
        try:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            fcntl.flock(stack.enter_context((folder / ".lock").open("w")), fcntl.LOCK_EX)
        except OSError as error:
            log.warning("Converting without a cache, because %s is unusable: %s", folder, error.strerror)
            return build()
        if not any(folder.glob(f"{key}-*")):
            return _store(folder, key, build(), limit)
    # Read with the lock released, so that the jobs that waited do not take turns.
    return _read(folder, key) or build()


def _limit() -> int:
    text = os.environ.get("KALDI_BRIDGE_CACHE_MB") or str(_DEFAULT_MEGABYTES)
    if not re.fullmatch(r"[0-9]+(\.[0-9]+)?", text):
        raise InputError(f"KALDI_BRIDGE_CACHE_MB is {text!r}: expected a number of megabytes")
    return int(float(text) * 1e6)


def _key(name: str) -> str:
    """The converter's code is part of the key, so an upgrade never reuses an older conversion."""
    digest = hashlib.sha256(name.encode())
    package = Path(__file__).parents[1]
    for path in sorted([*package.glob("importer/**/*.py"), *package.glob("model/*.py")]):
        digest.update(path.read_bytes())
    return digest.hexdigest()


def _file_name(key: str, content: bytes) -> str:
    return f"{key}-{zlib.crc32(content):08x}.onnx"


def _read(folder: Path, key: str) -> bytes | None:
    with contextlib.suppress(OSError):
        for path in folder.glob(f"{key}-*"):
            content = path.read_bytes()
            if path.name == _file_name(key, content):
                with contextlib.suppress(OSError):
                    os.utime(path)
                return content
            log.warning("Discarding the damaged cache entry %s", path)
            path.unlink()
    return None


def _store(folder: Path, key: str, content: bytes, limit: int) -> bytes:
    """Add an entry, dropping the least recently used to make room. The caller holds the lock."""
    if len(content) > limit:
        log.warning("Not caching a model of %d MB: KALDI_BRIDGE_CACHE_MB is less", len(content) // 10**6)
        return content
    try:
        for abandoned in folder.glob(f".{'[0-9a-f]' * 16}.partial"):
            abandoned.unlink()
        entries = {path: path.stat() for path in folder.iterdir() if _OURS.fullmatch(path.name)}
        room = limit - len(content)
        for path in sorted(entries, key=lambda path: -entries[path].st_mtime_ns):
            if (room := room - entries[path].st_size) < 0:
                path.unlink(missing_ok=True)
        replace_file(folder / _file_name(key, content), content)
    except (OSError, InputError) as error:
        log.warning("Cannot cache the converted model: %s", error)
    return content
