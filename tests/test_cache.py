"""The cache follows the code, and exposes nothing."""

import os
import shutil
from pathlib import Path

import pytest

from support import (
    ROOT,
    bridge,
    dnn,
)


@pytest.mark.parametrize("module", ["objects", "compressed"])
def test_a_changed_parser_converts_again(module):
    shutil.copytree(ROOT / "bridge", "copy/bridge", ignore=shutil.ignore_patterns("__pycache__"))
    dnn("net")

    def is_converted():
        return (
            "Converting"
            in bridge("info", "net", env={"PYTHONPATH": os.path.abspath("copy"), "KALDI_BRIDGE_CACHE": "cache"}).stderr
        )

    assert [is_converted(), is_converted()] == [True, False]
    with Path(f"copy/bridge/kaldi/{module}.py").open("a") as file:
        file.write("CHANGED = True\n")
    assert is_converted()


def test_no_copy_of_a_private_model_is_more_readable():
    dnn("net").chmod(0o600)
    Path("cache").mkdir(0o755)
    bridge("info", "net", env={"KALDI_BRIDGE_CACHE": "cache"}, umask=0o022)
    bridge("import", "net", "net.onnx", umask=0o022)
    assert [path.stat().st_mode & 0o777 for path in (*Path("cache").glob("*.model"), Path("net.onnx"))] == [
        0o600,
        0o600,
    ]


def test_a_large_entry_that_is_changed_after_its_check_is_made_again():
    dnn("net", inputs=20_000)
    for _ in range(2):
        bridge("info", "net", env={"KALDI_BRIDGE_CACHE": "cache"})
    (entry,) = Path("cache").glob("*.model")
    whole = entry.read_bytes()
    entry.write_bytes(whole[:-9] + bytes(9 * [7]))
    assert "damaged cache entry" in bridge("info", "net", env={"KALDI_BRIDGE_CACHE": "cache"}).stderr
    assert entry.read_bytes() == whole
