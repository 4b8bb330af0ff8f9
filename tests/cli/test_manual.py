"""The manual's examples run, its links lead somewhere, and each command explains itself."""

import os
import re
import shutil
import sys
from pathlib import Path

import pytest

from bridge.cli.main import COMMANDS

from ctc_systems import lay_out
from support import BRIDGE, DEMO, ROOT, bridge, dnn, read_table, run, server, shell

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def examples(page):
    """The sh and python blocks as one script. A comment just above a block says why it cannot run here."""
    blocks = re.findall(r"(?<!-->)\n```(sh|python)\n(.*?)```", page.read_text(), re.DOTALL)
    return "".join(code if kind == "sh" else f"python - <<'END'\n{code}END\n" for kind, code in blocks)


@pytest.mark.parametrize("page", [page for page in PAGES if examples(page)], ids=lambda page: page.name)
def test_the_examples(page, demo, monkeypatch):
    shutil.copytree(ROOT / "protos", "protos")
    shutil.copytree(DEMO / "system/test/wav", "wav")
    shutil.copytree(DEMO / "system/lang", "lang")
    Path("pdfs.ark").write_text(
        "".join(f"{key}{' 0' * len(x)}\n" for key, x in read_table("scp:data/feats.scp").items())
    )
    Path("ctc").mkdir()
    with monkeypatch.context() as inside:
        inside.chdir("ctc")
        lay_out("characters")
        shell('mv model.onnx exported.onnx; sed -i "s| | $PWD/|" data/feats.scp')
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    script = f"set -e -o pipefail; trap 'kill $(jobs -p) 2> /dev/null || :; wait' EXIT\n{examples(page)}echo finished"
    assert shell(script, env={"PATH": path}).stdout.endswith("finished\n")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_links(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        text = (page.parent / (target or page.name)).read_text(errors="replace")
        headings = re.findall(r"^#+ (.*)", text, re.MULTILINE)
        assert not anchor or anchor in [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings]


@pytest.mark.parametrize("command", COMMANDS)
def test_every_help_shows_an_example(command):
    done = bridge(command, "--help")
    assert re.search(rf"(example:\n|e\.g\.:).*{command}", done.stdout + done.stderr)
    assert f"  {command} " in bridge("--help").stdout


def test_make_help_lists_every_target():
    targets = re.search(r"^\.PHONY: (.*)", (ROOT / "Makefile").read_text(), re.MULTILINE)[1].split()
    listed = run("make", "-s", "-f", ROOT / "Makefile", "help").stdout
    assert sorted(line.split()[0] for line in listed.splitlines()) == sorted(targets)


def test_doctor():
    with server(dnn("net")) as served:
        report = shell(f'eval "$({BRIDGE} env)"; {BRIDGE} doctor --server {served.address}').stdout
    assert re.findall(r"^ok +(\w+)", report, re.MULTILINE) == ["names", "kaldi", "onnxruntime", "server"]
    assert re.search(r"gpu +CUDA is not usable: .*\n +remedy", report)
    done = bridge("doctor", env={"KALDI_PATH": "nowhere", "KALDI_BRIDGE_SERVER": served.address}, check=False)
    assert done.returncode == 1
    assert re.findall(r"^(?:FAIL|note) +(\w+).*\n +remedy", done.stdout, re.MULTILINE) == [
        "names",
        "kaldi",
        "gpu",
        "server",
    ]
