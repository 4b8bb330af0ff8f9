"""What each released format version stored still opens whole. tests/stored is only ever added to."""

import json
import shutil
from pathlib import Path

import pytest

from bridge.ctc import graph
from bridge.kaldi.text import read_map
from bridge.model import description

from support import BRIDGE, ROOT, assert_same, bridge, outputs, read_table

STORED = ROOT / "tests/stored"


@pytest.mark.parametrize("version", range(1, description.FORMAT_VERSION + 1))
def test_imported_files(version):
    """The expected outputs are Kaldi's, from the models that were imported."""
    shutil.copytree(STORED / f"onnx-{version}", ".", dirs_exist_ok=True)
    for name, command in json.loads(Path("commands.json").read_text()).items():
        assert_same(outputs(BRIDGE, *command, f"{name}.onnx", "ark:feats.ark"), read_table(f"ark:{name}.ark"))


@pytest.mark.parametrize("version", range(1, graph.FORMAT_VERSION + 1))
def test_ctc_graphs_with_an_imported_export(version):
    shutil.copytree(STORED / f"ctc-{version}", ".", dirs_exist_ok=True)
    bridge("decode", "--model=model.onnx", "--graph=graph", "--data=data", "--out=out")
    assert read_map("out/text") == read_map("out/greedy.txt") == read_map("data/text")
    assert Path("out/ctm").read_text() == Path("ctm").read_text()
