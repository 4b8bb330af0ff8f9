import compileall
import os
import re
import shutil
from pathlib import Path

import pytest
from hypothesis import settings

from bridge.kaldi.programs import use_kaldi

from support import DEMO, ROOT, SHARED, run

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def environment(tmp_path_factory):
    """Kaldi on PATH, or every test fails; and nothing of the user's in the way."""
    if not os.environ.get("KALDI_PATH") and (ROOT / ".kaldi").exists():
        os.environ["KALDI_PATH"] = str(ROOT / ".kaldi")
    use_kaldi()
    # Under PYTHONDONTWRITEBYTECODE, each of thousands of commands would compile the package again.
    compileall.compile_dir(ROOT / "bridge", quiet=1)
    for name in [name for name in os.environ if re.fullmatch("KALDI_BRIDGE_(?!CHECKED).*|MAKEFLAGS", name)]:
        del os.environ[name]
    os.environ["KALDI_BRIDGE_CACHE"] = str(tmp_path_factory.mktemp("cache"))
    os.environ["KALDI_BRIDGE_SERVER_WAIT"] = "1"
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    os.environ["OPENBLAS_NUM_THREADS"] = "1"
    # The tests are the same on a machine with a GPU; `make bench DEVICE=cuda` is what checks that.
    os.environ["CUDA_VISIBLE_DEVICES"] = ""


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def digits(tmp_path):
    """A writable copy of ../shared/digits in the current folder."""
    if not (SHARED / "digits").exists():
        pytest.skip("../shared/digits is not there")
    shutil.copytree(SHARED / "digits", tmp_path, dirs_exist_ok=True)
    run("chmod", "-R", "u+w", tmp_path)


@pytest.fixture
def demo(tmp_path):
    """The demo's system as exp, graph and data in the current folder."""
    for name in ("exp", "graph"):
        shutil.copytree(DEMO / "system" / name, tmp_path / name)
    run("bash", DEMO / "features.sh", DEMO / "system", tmp_path / "data")


@pytest.fixture
def few(demo):
    """The demo, cut to six utterances."""
    for name in ("data/feats.scp", "data/text"):
        Path(name).write_text("".join(Path(name).read_text().splitlines(keepends=True)[:6]))


@pytest.fixture
def stock_scripts(tmp_path):
    """Kaldi's steps and utils in the current folder, with a path.sh that does not have our line yet."""
    roots = [os.environ.get(name) for name in ("KALDI_SOURCE", "KALDI_PATH", "KALDI_ROOT")]
    recipe = next((path for root in roots if root and (path := Path(root, "egs/wsj/s5")).exists()), None)
    if recipe is None:
        pytest.skip("no Kaldi source tree is named by KALDI_SOURCE, KALDI_PATH or KALDI_ROOT")
    for name in ("steps", "utils"):
        (tmp_path / name).symlink_to(recipe / name)
    (tmp_path / "path.sh").write_text(f'export PATH="$PWD/utils:{os.environ["PATH"]}" LC_ALL=C\n')
