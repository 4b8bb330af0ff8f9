"""Replace a file so that readers see the old content or the new, never a part."""

import os
from pathlib import Path

from bridge.errors import naming


def replace_file(path: Path, content: bytes) -> None:
    """Write `content` beside `path`, then rename it into place."""
    partial = path.parent / f".{os.urandom(8).hex()}.partial"
    with naming(f"cannot write {path}"):
        try:
            with partial.open("xb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
