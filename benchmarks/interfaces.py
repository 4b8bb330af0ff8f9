"""One short recording, and all of them, through each way of calling the product."""

import os
import shlex
import shutil
import statistics
import sys
import timeit
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from benchmarks import vosk_peer
from benchmarks.decodes import Decodes
from benchmarks.measuring import Cost, alternate, measure, server
from benchmarks.report import Row
from benchmarks.suites import costs
from benchmarks.workloads import BRIDGE
from bridge.api import Client, Recognizer
from bridge.kaldi.text import read_map, write_lines


@dataclass
class Interfaces:
    """Works in the current folder."""

    decodes: Decodes

    def interfaces(self) -> Iterator[Row]:
        """Short jobs, of which the start is most."""
        yield from self._one_recording()
        yield from self._one_utterance()

    def scripts(self) -> Iterator[Row]:
        """Kaldi's scripts are timed if KALDI_SOURCE names its source tree."""
        if source := os.environ.get("KALDI_SOURCE"):
            yield from self._scripts(Path(source, "egs/wsj/s5"))

    def _one_recording(self) -> Iterator[Row]:
        """The one of median size."""
        model, rounds = str(self.decodes.system / "published"), self.decodes.rounds
        waves = sorted(read_map(self.decodes.system / "data/wav.scp").values(), key=os.path.getsize)
        wave = waves[len(waves) // 2]
        measure(ours := shlex.join([*BRIDGE, "transcribe", "--device=cpu", f"--model={model}", wave]))
        cost, theirs = alternate(rounds, [ours], [shlex.join([sys.executable, vosk_peer.__file__, model, wave])])
        yield _row("One recording: `transcribe`, against Vosk", cost.seconds, theirs.seconds, 2)

        def median(call: Callable[[], object]) -> float:
            return statistics.median(timeit.repeat(call, number=1, repeat=2 * rounds + 1))

        loaded = vosk_peer.load(model)
        vosk = median(lambda: vosk_peer.recognise(loaded, *vosk_peer.read_packets(wave)))
        with Recognizer(model, device="cpu") as local:
            yield _row("One recording: a loaded `Recognizer`", median(lambda: local.transcribe(wave)), vosk)
        with server(model, "--device=cpu") as (address, _), Client(address) as client:
            remote = client.recognizer()
            yield _row("One recording: gRPC", median(lambda: remote.transcribe(wave)), vosk)
            (cost,) = alternate(rounds, [shlex.join([*BRIDGE, "transcribe", f"--server={address}", wave])])
            yield _row("One recording: `transcribe --server`", cost.seconds, theirs.seconds)

    def _one_utterance(self) -> Iterator[Row]:
        features = f"scp:head -1 {shlex.quote(str(self.decodes.system / 'data/feats.scp'))} |"
        command = [*self.decodes.decode((15, 7000, 8), features), "ark:/dev/null"]
        measure(ours := shlex.join([*BRIDGE, *command]))
        cost, theirs = alternate(self.decodes.rounds, [ours], [shlex.join(command)])
        yield _row("One utterance: `nnet3-latgen-faster`", cost.seconds, theirs.seconds)

    def _scripts(self, recipe: Path) -> Iterator[Row]:
        """As a recipe runs the script, with its diagnostics and scoring. Each side runs once."""
        shutil.rmtree(folder := Path("recipe"), ignore_errors=True)
        for name in ("data", "exp"):
            shutil.copytree(self.decodes.system / name, folder / name)
        _add_phone_lists(folder / "exp/graph")
        (folder / "local").mkdir()
        for name in ("steps", "utils"):
            (folder / name).symlink_to(recipe / name)
        ivectors = [str(self.decodes.system / "ivectors")] * bool(self.decodes.ivector_period)
        script = ["steps/nnet3/decode.sh", "--nj", "2", "--acwt", "1", "--post-decode-acwt", "10"]
        script += ["--online-ivector-dir", "".join(ivectors)]
        line, score = f'eval "$({shlex.join([*BRIDGE, "env"])})"', folder / "local/score.sh"

        def run(beams: str, *, has_line: bool, has_score: bool = False) -> Cost:
            write_lines(folder / "path.sh", ['export PATH="$PWD/utils:$PATH" LC_ALL=C', line * has_line])
            scorer = shlex.join([*BRIDGE, "score"]) if has_score else "steps/score_kaldi.sh"
            write_lines(score, ["#!/bin/sh", f'exec {scorer} "$@"'])
            score.chmod(0o755)
            return measure(f"cd recipe && {shlex.join(script)} {beams} exp/graph data exp/decode")

        narrow = "--beam 10 --max-active 3000 --lattice-beam 2"
        run(narrow, has_line=True, has_score=True)  # fills the cache
        for suffix, beams, target in (("", "", 10), (" at 10, 3000, 2", narrow, None)):
            theirs, cost = run(beams, has_line=False), run(beams, has_line=True)
            whole, name = (
                run(beams, has_line=True, has_score=True),
                f"`steps/nnet3/decode.sh`{suffix} with the `env` line",
            )
            yield Row(name, theirs.cpu_seconds / cost.cpu_seconds, None, costs(cost, theirs))
            yield Row(f"{name} and `score`", theirs.cpu_seconds / whole.cpu_seconds, target, costs(whole, theirs))
            if not beams:
                decode = [*BRIDGE, "decode", "--device=cpu", "--model=exp", "--data=data", "--nj=2", "--out=decode"]
                cost = measure(f"cd recipe && {shlex.join([*decode, *(f'--ivectors={path}' for path in ivectors)])}")
                name = "`decode` with its scoring, against that script"
                yield Row(name, theirs.cpu_seconds / cost.cpu_seconds, None, costs(cost, theirs))
        shutil.rmtree(folder)


def _add_phone_lists(graph: Path) -> None:
    """Write those that the script's diagnostics read, if a published model has left them out."""
    if (graph / "phones/silence.csl").exists():
        return
    positions = read_map(graph / "phones/word_boundary.int")
    silences = [phone for phone, position in positions.items() if position == "nonword"]
    write_lines(graph / "phones.txt", ["<eps> 0", *(f"p{phone} {phone}" for phone in positions)])
    write_lines(graph / "phones/silence.csl", [":".join(silences)])
    write_lines(graph / "phones/optional_silence.int", silences[:1])


def _row(name: str, seconds: float, their_seconds: float, target: float | None = None) -> Row:
    return Row(name, their_seconds / seconds, target, f"{seconds:.2f} against {their_seconds:.2f} s")
