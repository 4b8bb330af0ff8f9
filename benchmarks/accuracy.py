"""What the opt-in speed-ups do to trained systems."""

import contextlib
import re
import shutil
from collections.abc import Iterator
from pathlib import Path

from benchmarks.measuring import difference
from benchmarks.suites import ROOT
from benchmarks.workloads import BRIDGE
from bridge.kaldi import programs
from bridge.kaldi.text import write_lines

_DEMO = ROOT / "kaldi_recipes/demo"
_DIGITS = ROOT.parent / "shared/digits"


def accuracy_table(device: str) -> Iterator[str]:
    """Markdown. The digits systems are measured if ../shared is there."""
    work = Path.cwd()
    programs.run(["bash", _DEMO / "features.sh", _DEMO / "system", "demo"])
    systems = {"demo DNN": (_DEMO / "system", ["--model=exp", "--graph=graph", f"--data={work}/demo"])}
    if _DIGITS.exists():
        systems["digits DNN"] = _DIGITS, ["--model=exp/dnn", "--graph=exp/dnn/graph", "--data=data/test"]
        chain = ["--model=exp/chain", "--graph=exp/chain/graph", "--data=data/test_hires"]
        systems["digits TDNN-F"] = _DIGITS, [*chain, "--ivectors=exp/nnet3/ivectors_test_hires"]
    yield "| system | option | word errors | largest change in a score | mean change |\n|---|---|---|---|---|"
    for name, (folder, arguments) in systems.items():
        options = ["--precision=float32", "--precision=fp16", f"--precision={'int8' if device == 'cpu' else 'tf32'}"]
        for option in options + ["--looped"] * ("TDNN" in name):
            with contextlib.chdir(folder):
                errors = _decode([*arguments, option, f"--device={device}"], work, work / f"{option[2:]}.ark")
            largest, mean = difference(f"ark:{option[2:]}.ark", f"ark:{options[0][2:]}.ark")
            yield f"| {name} | `{option}` | {errors} | {largest:.2g} | {mean:.2g} |"


def _decode(arguments: list[str], work: Path, scores: Path) -> str:
    """The word errors. A stand-in for Kaldi's decoder keeps a copy of the scores on their way to the real one."""
    spy = work / "spy/bin/latgen-faster-mapped"
    spy.parent.mkdir(parents=True, exist_ok=True)
    copying = programs.pipeline(["tee", scores], [programs.require(spy.name)])
    # The scores are the one argument with the option `o`.
    finding = 'for word; do [[ $word == ark,o:* ]] && exec < "${word#*:}"; done'
    write_lines(spy, ["#!/bin/bash", finding, f'{copying} "${{@/#ark,o:*/ark:-}}"'])
    spy.chmod(0o755)
    shutil.rmtree(work / "decode", ignore_errors=True)
    decode = [*BRIDGE, "decode", *arguments, "--search=kaldi", "--nj=1", f"--out={work}/decode"]
    report = programs.run(["env", f"KALDI_PATH={work}/spy", *decode])
    return " of ".join(re.findall(r"\[ (\d+) / (\d+)", report)[0])
