"""Name a graph and its language models by their content. One network is often served with several."""

import hashlib
from contextlib import ExitStack
from pathlib import Path

from bridge.model.folder import Rescoring
from bridge.model.input_file import InputFile
from bridge.model.layout import LOOKAHEAD_FILES


def graph_id(graph: Path, rescoring: Rescoring | None) -> str:
    """A digest of the files that decide which words can be heard, wherever they are kept."""
    paths = [graph / name for name in ("HCLG.fst", *LOOKAHEAD_FILES, "words.txt")] + (
        rescoring.files if rescoring else []
    )
    with ExitStack() as stack:
        digests = [InputFile(path, stack).take_digest() for path in paths if path.exists()]
    return hashlib.sha256(" ".join(digests).encode()).hexdigest()
