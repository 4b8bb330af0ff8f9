"""Remember large files' digests, so that each job does not read the whole model only to name it."""

import contextlib
import hashlib
import os
import time
from collections.abc import Callable, Sequence

from bridge.errors import BridgeError
from bridge.files import cache_folder, replace_file

_LEAST_BYTES = 4 << 20
# Within one tick of a file system's clock, a file can change and keep its times.
_SETTLED_SECONDS = 2
_KEPT = 256


def file_stamp(file: os.stat_result) -> str:
    """Text that changes whenever a file does. No program can set its change time back, as it can the other times."""
    return f"{file.st_ino}:{file.st_size}:{file.st_mtime_ns}:{file.st_ctime_ns}"


def digest_key(files: Sequence[os.stat_result]) -> str | None:
    """What to cache some files' digest under; None if they are too new to tell a change, or too small to matter."""
    is_settled = all(time.time() - file.st_ctime > _SETTLED_SECONDS for file in files)
    if not is_settled or sum(file.st_size for file in files) < _LEAST_BYTES:
        return None
    return " ".join(map(file_stamp, files))


def cached_digest(what: str, key: str | None, compute: Callable[[], str]) -> str:
    """The SHA-256, in hex, that `compute` gives for the files whose `digest_key` is `key`."""
    if key is None:
        return compute()
    folder = cache_folder() / "digests"
    path = folder / f"{hashlib.sha256(f'{what} {key}'.encode()).hexdigest()}.sha256"
    with contextlib.suppress(OSError, ValueError):
        if len(bytes.fromhex(known := path.read_text())) == 32:
            return known
    digest = compute()
    with contextlib.suppress(OSError, BridgeError):
        cache_folder().mkdir(mode=0o700, parents=True, exist_ok=True)
        folder.mkdir(exist_ok=True)
        for old in sorted(folder.glob(f"{'?' * 64}.sha256"), key=os.path.getmtime)[:-_KEPT]:
            old.unlink()
        replace_file(path, digest.encode())
    return digest
