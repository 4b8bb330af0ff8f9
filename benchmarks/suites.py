"""The measurements. Each suite yields rows."""

import shlex
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from benchmarks import workloads
from benchmarks.measuring import Cost, alternate, difference, measure, peak_multiplies, require_same, server
from benchmarks.report import Row
from benchmarks.workloads import BRIDGE, PERIOD, Workload
from bridge.kaldi import programs
from bridge.kaldi.text import read_lines, write_lines
from bridge.model.cores import usable_cores

ROOT = Path(__file__).parents[1]
_SINK = "ark:- | cat > /dev/null"
_CHAIN = ("--use-gpu=no", "--frame-subsampling-factor=3")
_ONLINE = ("--online-ivectors=ark:feats.ivectors", f"--online-ivector-period={PERIOD}")


def kaldi(work: Workload, output: str = _SINK) -> str:
    """The shell command for Kaldi's program."""
    return f"{shlex.join([work.program, *work.arguments])} {output}"


def ours(work: Workload, *options: str, output: str = _SINK) -> str:
    """The same through kaldi-bridge."""
    return f"{shlex.join(BRIDGE)} {kaldi(work.using(*options), output)}"


@dataclass
class Bench:
    """Works in the current folder. Models are made when a suite first needs them."""

    device: str
    rounds: int
    seconds: float

    @cached_property
    def frames(self) -> int:
        """Of feats.ark."""
        return workloads.features("feats", self.seconds)

    @cached_property
    def peak(self) -> float:
        """Multiplies a second on one core."""
        return peak_multiplies()

    @cached_property
    def dnn(self) -> Workload:
        """440-6x2048-3400, as steps/nnet/decode.sh calls it."""
        multiplies = workloads.dnn("dnn.nnet", [440, *[2048] * 6, 3400])
        options = ("--no-softmax=true", "--feature-transform=splice.nnet", "--class-frame-counts=dnn.nnet.counts")
        return Workload("nnet-forward", (*options, "dnn.nnet", "ark:feats.ark"), self.frames, multiplies)

    @cached_property
    def tdnnf(self) -> Workload:
        """With no i-vector."""
        multiplies = workloads.tdnnf("tdnnf.raw", has_ivector=False)
        return Workload("nnet3-compute", (*_CHAIN, "tdnnf.raw", "ark:feats.ark"), self.frames, multiplies)

    def networks(self) -> Iterator[Row]:
        """One thread on one core, against Kaldi."""
        yield from self._against_kaldi("DNN", self.dnn, {"": 1.0, "--precision=int8": 2.0})
        yield from self._against_kaldi("TDNN-F, default chunks", self.tdnnf, {"": 2.5, "--precision=int8": 4.0})
        yield from self._against_kaldi("TDNN-F, chunks of 150", self.tdnnf.using("--frames-per-chunk=150"), {"": 1.5})
        arguments: tuple[str, ...] = (*_CHAIN, *_ONLINE, "online.raw", "ark:feats.ark")
        online = Workload("nnet3-compute", arguments, self.frames, workloads.tdnnf("online.raw", has_ivector=True))
        yield from self._against_kaldi("TDNN-F, online i-vectors", online, {"": 1.1, "--looped": None})
        chunks = ("--frames-per-chunk=140", "--extra-left-context=50", "--extra-left-context-initial=0")
        # Kaldi takes a recurrence one frame of one chunk at a time, which is so slow that it gets less speech.
        frames = workloads.features("few", self.seconds / 6)
        arguments = (*_CHAIN, "--online-ivectors=ark:few.ivectors", _ONLINE[1], *chunks, "lstm.raw", "ark:few.ark")
        lstm = Workload("nnet3-compute", arguments, frames, workloads.tdnn_lstm("lstm.raw"))
        yield from self._against_kaldi("TDNN-LSTM, chunks of 140", lstm, {"": 1.1})
        chunks = ("--frames-per-chunk=150", "--extra-left-context=79", "--extra-right-context=21")
        arguments = (*_CHAIN, *chunks, "sad.raw", "ark:feats.ark")
        pooling = Workload("nnet3-compute", arguments, self.frames, workloads.speech_activity("sad.raw"))
        yield from self._against_kaldi("TDNN with statistics, chunks of 150", pooling, {"": 1.0})

    def _against_kaldi(self, name: str, work: Workload, targets: dict[str, float | None]) -> Iterator[Row]:
        measure(kaldi(work, "ark:kaldi.ark"))
        errors = []
        for option in targets:  # this also fills the cache
            measure(ours(work, *option.split(), output="ark:ours.ark"))
            errors.append(
                difference("ark:ours.ark", "ark:kaldi.ark")[0]
                if option
                else require_same("ark:ours.ark", "ark:kaldi.ark")
            )
        theirs, *measured = alternate(self.rounds, [kaldi(work)], *([ours(work, *o.split())] for o in targets), cores=1)
        for (option, target), cost, error in zip(targets.items(), measured, errors, strict=True):
            share = work.multiplies * work.frames / cost.seconds / self.peak
            details = (
                f"{work.frames / cost.seconds:,.0f} against {work.frames / theirs.seconds:,.0f} frames/s; "
                f"{share:.0%} of peak; {costs(cost, theirs)}; off by {error:.1g}"
            )
            yield Row(f"{name}{f', `{option}`' * bool(option)}", theirs.seconds / cost.seconds, target, details)

    def serving(self) -> Iterator[Row]:
        """What a server costs, and what its clients do."""
        dnn = self.dnn
        with server("dnn.nnet", "--feature-transform=splice.nnet", "--device=cpu", "--threads=1") as (address, _):
            through = f"--server={address}"
            measure(ours(dnn, through, output="ark:ours.ark"), ours(dnn, output="ark:kaldi.ark"))
            require_same("ark:ours.ark", "ark:kaldi.ark")
            local, served = alternate(self.rounds, [ours(dnn)], [ours(dnn, through)])
            details = f"{dnn.frames / served.seconds:,.0f} against {dnn.frames / local.seconds:,.0f} frames/s"
            yield Row("DNN through a server, against in process", local.seconds / served.seconds, 0.95, details)
            yield Row("Its client's peak memory", served.megabytes, 100, "", is_cost=True, unit=" MB")
            workloads.features("one", 0.01)
            start = Workload(dnn.program, (*dnn.arguments[:-1], "scp:sed 's/$/[0:0]/' one.scp |"), 1, 0)
            imports, client = alternate(
                5 * self.rounds, [shlex.join([sys.executable, "-c", "import numpy, grpc"])], [ours(start, through)]
            )
            details = f"{client.seconds:.3f} s for one frame, against {imports.seconds:.3f} s"
            yield Row(
                "A client's start, against importing numpy and grpc",
                client.seconds / imports.seconds,
                2,
                details,
                is_cost=True,
            )

    def transport(self) -> Iterator[Row]:
        """A network that costs next to nothing and has 6000 outputs, so that moving them sets the pace."""
        write_lines(
            Path("proto"),
            [
                "<Copy> <InputDim> 40 <OutputDim> 1 <BuildVector> 1 </BuildVector>",
                "<LinearTransform> <InputDim> 1 <OutputDim> 6000",
            ],
        )
        programs.run(["nnet-initialize", "proto", "wide.nnet"])
        frames = workloads.features("many", 20 * self.seconds)
        work = Workload("nnet-forward", ("wide.nnet", "ark:many.ark"), frames, 0)
        with server("wide.nnet", f"--device={self.device}", "--threads=1") as (address, _):
            for name, output, target in (("", "ark:/dev/null", 3.0), (", then down a pipe", _SINK, None)):
                sides = (
                    [ours(work, f"--server={address}", f"--shared-memory={on}", output=output)] for on in (False, True)
                )
                plain, shared = alternate(self.rounds, *sides)
                details = " against ".join(f"{frames * 24e-6 / cost.seconds:.1f}" for cost in (shared, plain)) + " GB/s"
                yield Row(f"Shared memory against plain gRPC{name}", plain.seconds / shared.seconds, target, details)

    def scaling(self) -> Iterator[Row]:
        """The same utterances ten times over."""
        work, tenth = self.tdnnf, workloads.features("tenth", self.seconds / 2)
        sides = (
            [ours(Workload(work.program, (*work.arguments[:-1], f"ark:cat {'tenth.ark ' * n}|"), tenth, 0))]
            for n in (1, 10)
        )
        once, tenfold = alternate(1, *sides, cores=1)
        yield Row(
            "Ten times the utterances: time",
            tenfold.seconds / once.seconds,
            10,
            f"{tenfold.seconds:.1f} against {once.seconds:.1f} s",
            is_cost=True,
        )
        details = f"{tenfold.megabytes:.0f} against {once.megabytes:.0f} MB"
        yield Row(
            "Ten times the utterances: memory", round(tenfold.megabytes / once.megabytes, 2), 1, details, is_cost=True
        )

    def jobs(self) -> Iterator[Row]:
        """Many jobs on one server: 16 on a GPU, where the targets apply, and one a core on the CPU."""
        is_gpu = self.device != "cpu"
        count, _ = 16 if is_gpu else usable_cores(), self.tdnnf
        frames = workloads.features("all", self.seconds * (32 if is_gpu else 1))
        lines = [line for _, line in read_lines("all.scp")]
        for job in range(count):
            write_lines(Path(f"all.{job}.scp"), lines[job::count])
        programs.run([*BRIDGE, "import", "tdnnf.raw", "tdnnf.onnx", "--frame-subsampling-factor=3"])
        each = [Workload("nnet3-compute", (*_CHAIN, "tdnnf.raw", f"scp:all.{job}.scp"), 0, 0) for job in range(count)]
        name = f"{self.device}, {count} jobs"
        with server("tdnnf.raw", f"--device={self.device}") as (address, _):
            through = f"--server={address}"
            measure(*(ours(work, through, output=f"ark:scores.{job}.ark") for job, work in enumerate(each)))
            require_same("ark:scores.0.ark", f"ark:{kaldi(each[0], 'ark:-')} 2> /dev/null |")
            loop = [sys.executable, str(ROOT / "benchmarks/plain_loop.py"), "tdnnf.onnx", self.device, "all.scp"]
            plain, served = alternate(
                self.rounds, [f"{shlex.join(loop)} | cat > /dev/null"], [ours(w, through) for w in each]
            )
            details = f"{frames / served.seconds:,.0f} against {frames / plain.seconds:,.0f} frames/s"
            yield Row(
                f"{name}: TDNN-F into pipes, against a plain loop",
                plain.seconds / served.seconds,
                3.0 if is_gpu else None,
                details,
            )


def costs(cost: Cost, theirs: Cost) -> str:
    """The CPU time and memory of both sides."""
    seconds = f"{cost.cpu_seconds:.1f} against {theirs.cpu_seconds:.1f} CPU s"
    return f"{seconds}; {cost.megabytes:.0f} against {theirs.megabytes:.0f} MB"
