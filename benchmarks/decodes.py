"""Whole decodes of a real chain system, and the search alone, beside Kaldi's programs."""

import os
import re
import shlex
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from benchmarks import workloads
from benchmarks.measuring import Cost, alternate, measure, peak_multiplies, require_same, server, shared_megabytes
from benchmarks.report import Row
from benchmarks.suites import ROOT, costs
from benchmarks.workloads import BRIDGE
from bridge.api import Options, RandomAccessTable, open_writer, read_matrices
from bridge.importer.nnet3.compiler import time_network
from bridge.importer.nnet3.ir import Linear
from bridge.importer.nnet3.reader import read_nnet3
from bridge.kaldi import programs
from bridge.kaldi.objects import open_object
from bridge.kaldi.text import read_lines, read_map, write_lines, write_map
from bridge.kaldi.transition_model import TransitionModel
from bridge.model.cores import usable_cores
from bridge.model.folder import ModelFolder
from bridge.model.import_options import ImportOptions

_BRETON = ROOT.parent / "shared/breton"
_RECIPE, VOSK_BEAMS, _SMALL = (15, 7000, 8), (13, 7000, 6), (10, 3000, 2)
_HOUR_FRAMES = 360_000
_JOBS = 8

Beams = tuple[int, int, int]


def find_system() -> Path | None:
    """The Breton system, if ../shared has it."""
    if not _BRETON.exists():
        return None
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    programs.run(["env", f"PATH={path}", _BRETON / "prepare", "breton"])
    return Path("breton").absolute()


@dataclass
class Decodes:
    """Works in the current folder. Kaldi takes minutes, so its side runs once."""

    system: Path
    device: str
    rounds: int

    @property
    def files(self) -> list[str]:
        """The model and the graph."""
        return [str(self.system / "exp/final.mdl"), str(self.system / "exp/graph/HCLG.fst")]

    def network_options(self, ivectors: str = "") -> list[str]:
        """With the system's own i-vectors, unless another table is named."""
        options = [f"--frame-subsampling-factor={(self.system / 'exp/frame_subsampling_factor').read_text().strip()}"]
        if self.ivector_period:
            options += [f"--online-ivectors={ivectors or f'scp:{self.system}/ivectors/ivector_online.scp'}"]
            options += [f"--online-ivector-period={self.ivector_period}"]
        return options

    @cached_property
    def ivector_period(self) -> int:
        """0 if the system has no i-vectors."""
        return int(path.read_text()) if (path := self.system / "ivectors/ivector_period").exists() else 0

    @property
    def features(self) -> str:
        """Their rspecifier."""
        return f"scp:{self.system}/data/feats.scp"

    def decode(self, beams: Beams, features: str, ivectors: str = "") -> list[str]:
        """Kaldi's command, without the outputs."""
        return ["nnet3-latgen-faster", *self.network_options(ivectors), *_options(beams), *self.files, features]

    def decodes(self) -> Iterator[Row]:
        """From features to lattices."""
        for beams, target in ((_RECIPE, 5), (VOSK_BEAMS, 5), (_SMALL, 3)):
            row = self.against_kaldi(
                f"`nnet3-latgen-faster` at {_name(beams)}", self.decode(beams, self.features), target
            )
            oracle = " against ".join(f"{self._oracle_wer(side):.2f}" for side in ("ours", "kaldi"))
            yield Row(row.name, row.value, target, f"{row.details}; oracle WER {oracle}")

    def looped(self) -> Iterator[Row]:
        """The program of steps/nnet3/decode_looped.sh."""
        _, *arguments = self.decode(_RECIPE, self.features)
        command = ["nnet3-latgen-faster-looped", "--frames-per-chunk=50", *arguments]
        yield self.against_kaldi(f"`{command[0]}` at {_name(_RECIPE)}", command, 7)

    def gmm(self) -> Iterator[Row]:
        """With mixtures whose means are trained on the system's own alignments, at the beams of steps/decode.sh."""
        factor = ModelFolder.find(self.system / "exp").subsampling
        programs.run(["subsample-feats", f"--n={factor}", self.features, "ark:few.ark"])
        programs.run([*BRIDGE, *self.decode(_SMALL, self.features), "ark:/dev/null", "ark:/dev/null", "ark:ali.ark"])
        for size in (15_000, 100_000):
            workloads.gmm("gmm.mdl", self.files[0], "ark:few.ark", "ark:ali.ark", size)
            options = [*_options(VOSK_BEAMS), "--acoustic-scale=0.25"]
            command = ["gmm-latgen-faster", *options, "gmm.mdl", self.files[1], "ark:few.ark"]
            yield self.against_kaldi(f"`gmm-latgen-faster` with {size:,} Gaussians", command, 3, acoustic_scale=0.25)
        command = ["gmm-latgen-faster", *options, "gmm.mdl", self._training_graphs(), "ark:few.ark"]
        yield self.against_kaldi("The same with a graph for each utterance, as in training", command, 1, 0.25)

    def alignment(self) -> Iterator[Row]:
        """The program of steps/nnet3/align.sh, with the options that a chain model needs."""
        programs.run([*BRIDGE, *self.decode(_SMALL, self.features), "ark:/dev/null", "ark:/dev/null", "ark:ali.ark"])
        options = ["--use-gpu=no", "--acoustic-scale=1", "--beam=10", "--retry-beam=40", *self.network_options()]
        command = ["nnet3-align-compiled", *options, self.files[0], self._training_graphs(), self.features]
        measure(ours := shlex.join([*BRIDGE, *command, "ark,t:ours.ark"]))
        cost, theirs = alternate(self.rounds, [ours], [shlex.join([*command, "ark,t:kaldi.ark"])], cores=1)
        found, expected = (read_map(f"{side}.ark") for side in ("ours", "kaldi"))
        details = f"{costs(cost, theirs)}; the same: {len(found.items() & expected.items())} of {len(expected)}"
        yield Row("`nnet3-align-compiled`", theirs.cpu_seconds / cost.cpu_seconds, 2, details)

    def _training_graphs(self) -> str:
        """The table of a graph for each path of ali.ark, whose states may last any time. This needs no tree."""
        with open_object(self.files[0]) as reader:
            loops = TransitionModel.read(reader).self_loops.tolist()
        lines = []
        for key, *path in map(str.split, programs.run(["copy-int-vector", "ark:ali.ark", "ark,t:-"]).splitlines()):
            steps = [step for step in map(int, path) if step != loops[step]]
            lines.append(f"{key} ")
            for state, step in enumerate(steps, 1):
                lines += [f"{state - 1} {state} {step} 0", *[f"{state} {state} {loops[step]} 0"] * bool(loops[step])]
            lines += [str(len(steps)), ""]
        write_lines(Path("graphs.txt"), lines)
        programs.run(["fstcopy", "ark:graphs.txt", "ark:graphs.ark"])
        return "ark:graphs.ark"

    def denominators(self) -> Iterator[Row]:
        """The pipeline of steps/nnet3/make_denlats.sh, with the system's own graph."""
        program, *arguments = self.decode((13, 5000, 7), self.features)
        decode = [program, "--determinize-lattice=false", *arguments, "ark:-"]
        determinize = ["lattice-determinize-non-compact", "--max-mem=20000000", "--prune=true", "--beam=7", "ark:-"]
        ours = programs.pipeline([*BRIDGE, *decode], [*BRIDGE, *determinize, "ark:ours.ark"])
        theirs = programs.pipeline(decode, [*determinize, "ark:kaldi.ark"])
        yield self._compared("The two programs of `make_denlats.sh`", ours, theirs, 5, 1)

    def network(self) -> Iterator[Row]:
        """The system's network alone, in Kaldi's chunks."""
        command = ["nnet3-compute", "--use-gpu=no", *self.network_options(), self.files[0], self.features]
        measure(*(shlex.join([*side, f"ark:{n}.ark"]) for n, side in enumerate(([*BRIDGE, *command], command))))
        error, command = require_same("ark:0.ark", "ark:1.ark"), [*command, "ark:/dev/null"]
        cost, theirs = alternate(self.rounds, [shlex.join([*BRIDGE, *command])], [shlex.join(command)], cores=1)
        details = f"{costs(cost, theirs)}; off by {error:.1g}"
        yield Row("Its network alone, `nnet3-compute`", theirs.cpu_seconds / cost.cpu_seconds, None, details)
        share = 100 * self._multiplies() / cost.cpu_seconds / peak_multiplies()
        yield Row("That job's share of the core's peak", share, 85, "start-up included", unit="%")
        yield Row("That job's memory", cost.megabytes, 90, "", is_cost=True, unit=" MB")

    def _multiplies(self) -> int:
        """Those that the chunks need. Without online i-vectors, an utterance is one chunk."""
        factor = ModelFolder.find(self.system / "exp").subsampling
        with open_object(self.files[0]) as reader:
            spans = time_network(read_nnet3(reader), ImportOptions(subsampling=factor))[1].spans
        size = -(-Options().frames_per_chunk // factor) if self.ivector_period else sys.maxsize
        lengths = [-(-len(rows) // factor) for _, rows in read_matrices(self.features)]
        ends = factor * np.array([min(size, rows - at) - 1 for rows in lengths for at in range(0, rows, size)])
        return sum(
            sum(w.size for edge, w in zip(node.inputs, node.op.weights, strict=True) if edge.node in spans)
            * int(((ends + span.last - span.first) // span.stride + 1).sum())
            for node, span in spans.items()
            if isinstance(node.op, Linear)
        )

    def search(self) -> Iterator[Row]:
        """From scores to lattices."""
        model = self.files[0]
        programs.run([*BRIDGE, "nnet3-compute", *self.network_options(), model, self.features, "ark:scores.ark"])
        arguments = [*_options(_RECIPE), *self.files, "ark:scores.ark"]
        name = f"`latgen-faster-mapped` at {_name(_RECIPE)}"
        command = ["latgen-faster-mapped", "--determinize-lattice=false", *arguments]
        yield self.against_kaldi(f"{name}, not determinised", command, 10)
        workloads.ctc_system("ctc", 600)
        ctc = ["latgen-faster-mapped", *_options(_RECIPE), "ctc/final.mdl", "ctc/HCLG.fst", "ark:ctc/scores.ark"]
        yield self.against_kaldi(f"{name}, CTC graph", ctc, 5)
        parallel = [*BRIDGE, "latgen-faster-mapped-parallel"]
        one, two = alternate(
            self.rounds, *([shlex.join([*parallel, f"--num-threads={n}", *arguments, f"ark:{n}.ark"])] for n in (1, 2))
        )
        if Path("1.ark").read_bytes() != Path("2.ark").read_bytes():
            raise RuntimeError("two threads wrote other lattices than one")
        details = f"{two.seconds:.1f} against {one.seconds:.1f} s; the same bytes"
        yield Row("`--num-threads=2` against one", one.seconds / two.seconds, 1.8, details)

    def memory(self) -> Iterator[Row]:
        """Jobs that share the graph."""
        for beams in (_RECIPE, _SMALL):
            jobs = [[*self.decode(beams, share), "ark:/dev/null"] for share in self._shares(_JOBS)]
            measure(shlex.join([*BRIDGE, *jobs[0]]))
            ours, theirs = shared_megabytes(*([*BRIDGE, *job] for job in jobs)), shared_megabytes(*jobs)
            name = f"Memory of {_JOBS} jobs at {_name(beams)}, against Kaldi's"
            yield Row(name, ours / theirs, 1, f"{ours:,.0f} against {theirs:,.0f} MB", is_cost=True)

    def hour(self) -> Iterator[Row]:
        """All the speech, over and over, as one utterance."""
        self._join("hour", _HOUR_FRAMES)
        self._join("tenth", _HOUR_FRAMES // 10)
        for beams in (_RECIPE, _SMALL):
            tenth, hour = (
                [*self.decode(beams, f"ark:{name}.ark", f"ark:{name}.ivectors.ark"), "ark:/dev/null"]
                for name in ("tenth", "hour")
            )
            *_, short, long = (measure(shlex.join([*BRIDGE, *job]), cores=1) for job in (tenth, tenth, hour))
            theirs, name = measure(shlex.join(hour), cores=1), f"One utterance of an hour at {_name(beams)}"
            details = f"{long.cpu_seconds:.1f} against {short.cpu_seconds:.1f} CPU s"
            yield Row(f"{name}: time, against a tenth of it", long.cpu_seconds / short.cpu_seconds, 10, details, True)
            yield Row(
                f"{name}: memory, against Kaldi's", long.megabytes / theirs.megabytes, 1, costs(long, theirs), True
            )

    def served(self) -> Iterator[Row]:
        """Many jobs on one server: 16 on a GPU, where the target applies, and one a core on the CPU."""
        is_gpu = self.device != "cpu"
        shares = self._shares(16 if is_gpu else usable_cores())
        with server(str(self.system / "exp"), f"--device={self.device}") as (address, _):
            job = ["env", f"KALDI_BRIDGE_SERVER={address}", *BRIDGE]
            compute = [*job, "nnet3-compute", *self.network_options(), self.files[0]]
            measure(*(shlex.join([*compute, share, f"ark:{n}.ark"]) for n, share in enumerate(shares)))
            search = [*job, "latgen-faster-mapped", *_options(_RECIPE), *self.files]
            alone, whole = alternate(
                self.rounds,
                [shlex.join([*search, f"ark:{n}.ark", "ark:/dev/null"]) for n in range(len(shares))],
                [shlex.join([*job, *self.decode(_RECIPE, share), "ark:/dev/null"]) for share in shares],
            )
        name = f"{self.device}, {len(shares)} jobs: whole decode's time, against the search alone"
        details = f"{whole.seconds:.1f} against {alone.seconds:.1f} s"
        yield Row(name, whole.seconds / alone.seconds, 1.1 if is_gpu else None, details, is_cost=True)

    def against_kaldi(self, name: str, command: Sequence[str], target: float, acoustic_scale: float = 1) -> Row:
        """Time a decoder and compare its best paths. It leaves the lattices in ours.ark and kaldi.ark."""
        ours, theirs = shlex.join([*BRIDGE, *command, "ark:ours.ark"]), shlex.join([*command, "ark:kaldi.ark"])
        return self._compared(name, ours, theirs, target, acoustic_scale)

    def _compared(self, name: str, ours: str, kaldis: str, target: float, acoustic_scale: float) -> Row:
        measure(ours)  # fills the cache
        theirs: Cost = measure(kaldis, cores=1)
        (cost,) = alternate(self.rounds, [ours], cores=1)
        same = []
        for weight in (1, 0.6, 1.5):
            best = ["lattice-best-path", f"--lm-scale={weight}", f"--acoustic-scale={acoustic_scale}"]
            paths, expected = (
                set(programs.run([*best, f"ark:{s}.ark", "ark,t:-"]).splitlines()) for s in ("ours", "kaldi")
            )
            same.append(str(len(paths & expected)))
        details = f"{costs(cost, theirs)}; best paths the same: {', '.join(same)} of {len(expected)}"
        return Row(name, theirs.cpu_seconds / cost.cpu_seconds, target, details)

    def _oracle_wer(self, side: str) -> float:
        """Words are compared as they are spelled; one that the graph lacks always counts as an error."""
        ids = read_map(self.system / "exp/graph/words.txt")
        unknown = str(max(map(int, ids.values())) + 1)
        text = read_map(self.system / "data/text", allow_empty=True)
        write_map(Path("text.int"), ((k, " ".join(ids.get(w, unknown) for w in t.split())) for k, t in text.items()))
        programs.run(
            ["lattice-oracle", f"ark:{side}.ark", "ark:text.int", "ark:/dev/null"], log_file=Path("oracle.log")
        )
        return float(re.findall(r"Overall %WER ([\d.]+)", Path("oracle.log").read_text())[0])

    def _shares(self, count: int) -> list[str]:
        lines = [line for _, line in read_lines(self.system / "data/feats.scp")]
        for job in range(count):
            write_lines(Path(f"share.{job}.scp"), lines[job::count])
        return [f"scp:share.{job}.scp" for job in range(count)]

    def _join(self, name: str, frames: int) -> None:
        """Write `name`.ark and `name`.ivectors.ark."""
        period = self.ivector_period or 1
        table = {key: rows[: len(rows) // period * period] for key, rows in read_matrices(self.features)}
        parts = {f"{name}.ark": (list(table.values()), frames)}
        if self.ivector_period:
            with RandomAccessTable(f"scp:{self.system}/ivectors/ivector_online.scp") as ivectors:
                found = [np.asarray(ivectors.get(key))[: len(rows) // period] for key, rows in table.items()]
            parts[f"{name}.ivectors.ark"] = found, frames // period
        for file, (matrices, rows) in parts.items():
            with open_writer(f"ark:{file}") as write:
                write("long", np.concatenate(matrices).take(range(rows), axis=0, mode="wrap"))


def _options(beams: Beams) -> list[str]:
    names = ("beam", "max-active", "lattice-beam")
    return ["--acoustic-scale=1", "--allow-partial", *(f"--{n}={v}" for n, v in zip(names, beams, strict=True))]


def _name(beams: Beams) -> str:
    return ", ".join(map(str, beams))
