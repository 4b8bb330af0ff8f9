"""The files that kaldi-bridge writes for itself."""

import os
from pathlib import Path

from bridge.errors import naming


def cache_folder() -> Path:
    """Where converted models, prepared graphs, compiled code and digests are kept. It may not exist yet."""
    if chosen := os.environ.get("KALDI_BRIDGE_CACHE"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "kaldi-bridge"


def replace_file(path: Path, content: bytes | memoryview, mode: int = 0o666) -> None:
    """Readers see the old content or the new, never a part."""
    partial = path.parent / f".{os.urandom(8).hex()}.partial"
    with naming(f"cannot write {path}"):
        try:
            with open(partial, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
