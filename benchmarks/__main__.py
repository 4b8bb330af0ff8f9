"""Run the suites, print their rows as they come, and leave results.md and speed.svg in build/bench."""

import argparse
import compileall
import os
import re
import subprocess
import sys
from pathlib import Path

from benchmarks.accuracy import accuracy_table
from benchmarks.composed import Composed
from benchmarks.decodes import Decodes, find_system
from benchmarks.growth import Growth
from benchmarks.interfaces import Interfaces
from benchmarks.live import Live
from benchmarks.own_words import OwnWords
from benchmarks.recognition import Recognition
from benchmarks.report import HEADER, plot
from benchmarks.rescoring import Rescoring
from benchmarks.sizes import Sizes
from benchmarks.suites import ROOT, Bench
from benchmarks.vosk_fronts import VoskFronts
from bridge.engine.engine import Engine, EngineResources
from bridge.kaldi.programs import use_kaldi
from bridge.kaldi.text import write_lines
from bridge.model.cores import usable_cores

DECODE_SUITES = (
    "decodes",
    "looped",
    "gmm",
    "alignment",
    "denominators",
    "network",
    "search",
    "memory",
    "served",
    "hour",
)
AUDIO_SUITES = ("transcripts", "int8", "online2", "reading", "features")
LIVE_SUITES = ("live", "workers")
SIZE_SUITES = ("tiny", "mkgraph")
VOSK_SUITES, WORD_SUITES = ("vosk", "delays", "sockets"), ("vocabulary", "align")
SYSTEM_SUITES = (
    *AUDIO_SUITES,
    *LIVE_SUITES,
    "growth",
    "composed",
    *DECODE_SUITES,
    "rescoring",
    "interfaces",
    "scripts",
    *VOSK_SUITES,
    *WORD_SUITES,
)
SUITES = (*SYSTEM_SUITES, "networks", "serving", "transport", "scaling", "jobs", *SIZE_SUITES, "accuracy")
HEADLINE_SUITES = ("transcripts", "vosk", "live", "workers", "interfaces", "scripts")
GPU_SUITES = ("served", "jobs", "accuracy")


def main() -> None:
    """By default, run the suites of the README's figures; with a GPU, parity and the suites that use it."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=f"all, or some of: {' '.join(SUITES)}")
    parser.add_argument("--device", default="cpu", help="cpu, cuda or cuda:N")
    parser.add_argument(
        "--system", type=Path, metavar="DIR", help="has exp, exp/graph, data; perhaps ivectors, published"
    )
    parser.add_argument("--composed", type=Path, metavar="DIR", help="a published model with HCLr.fst and Gr.fst")
    parser.add_argument("--rounds", type=int, help="runs of each side; the median counts (3; with no SUITE, 1)")
    parser.add_argument("--seconds", type=float, default=300, help="of speech in a run")
    args = parser.parse_args()
    args.rounds = args.rounds or (3 if args.suites or args.device != "cpu" else 1)
    if unknown := set(args.suites) - {"all", *SUITES}:
        parser.error(f"no such suite: {' '.join(unknown)}")
    with Engine(EngineResources(args.device, owns_process=True)) as engine:  # fail now, if there is no such GPU
        engine.release_idle_gpus()
    use_kaldi()
    compileall.compile_dir(ROOT / "bridge", quiet=1)  # as pip does when it installs a wheel
    (work := ROOT / "build/bench").mkdir(parents=True, exist_ok=True)
    system, composed = (path and path.absolute() for path in (args.system, args.composed))
    os.chdir(work)
    os.environ.update(OPENBLAS_NUM_THREADS="1", OMP_NUM_THREADS="1", MKL_NUM_THREADS="1", ORT_DISABLE_TELEMETRY="1")
    os.environ.update(KALDI_BRIDGE_CACHE=str(work / "cache"), KALDI_BRIDGE_SERVER="")

    bench, rows, lines = Bench(args.device, args.rounds, args.seconds), [], []

    def show(line: str) -> None:
        lines.append(line)
        print(line, flush=True)
        write_lines(Path("results.md"), lines)  # a whole run takes long, and may be cut short

    show(f"{_machine()}; peak {2e-9 * bench.peak:.0f} GFLOP/s a core; {bench.frames:,} frames a run.\n\n{HEADER}")
    usual = GPU_SUITES if args.device != "cpu" else HEADLINE_SUITES if system or find_system() else ("networks",)
    suites = SUITES if "all" in args.suites else args.suites or usual
    measured: dict[str, object] = {suite: bench for suite in suites if suite not in (*SYSTEM_SUITES, "accuracy")}
    measured |= dict.fromkeys(SIZE_SUITES, Sizes())
    if set(suites) & set(SYSTEM_SUITES):
        if system := system or find_system():
            measured |= dict.fromkeys(DECODE_SUITES, Decodes(system, args.device, args.rounds))
            measured["rescoring"] = Rescoring(Decodes(system, args.device, args.rounds))
            if (system / "published").exists():
                measured |= dict.fromkeys(AUDIO_SUITES, Recognition(system, args.rounds))
                measured |= dict.fromkeys(LIVE_SUITES, Live(system)) | {"growth": Growth(system)}
                measured["interfaces"] = measured["scripts"] = Interfaces(Decodes(system, args.device, args.rounds))
                measured |= dict.fromkeys(VOSK_SUITES, VoskFronts(system, args.rounds))
                measured |= dict.fromkeys(WORD_SUITES, OwnWords(system, composed, args.rounds))
            if composed:
                measured["composed"] = Composed(composed, system, args.rounds)
            elif "composed" in suites:
                print("Composed graphs are left out: they need a small Vosk model as COMPOSED=DIR.", file=sys.stderr)
        else:
            print(
                "Whole decodes are left out: they need a real system, as in `make bench SYSTEM=DIR`.", file=sys.stderr
            )
    for row in (row for suite in suites if suite in measured for row in getattr(measured[suite], suite)()):
        rows.append(row)
        show(str(row))
    for line in ["", *accuracy_table(args.device)] if "accuracy" in suites else []:
        show(line)
    if any(not row.is_cost and row.unit == "x" for row in rows):
        write_lines(Path("speed.svg"), plot(rows))
    for scores in work.glob("*.ark"):
        scores.unlink()


def _machine() -> str:
    cpu = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text()) or ["unknown processor"]
    # A forced or older BLAS kernel would flatter every ratio, so the report says which one Kaldi got.
    blas = subprocess.run(["nnet-forward"], capture_output=True, text=True, env=os.environ | {"OPENBLAS_VERBOSE": "2"})
    kernel = re.findall(r"Core: (\w+)", blas.stderr)
    return f"{cpu[0]}, {usable_cores()} cores" + "".join(f"; Kaldi on OpenBLAS's {name} kernels" for name in kernel)


main()
