"""Run the jobs of a decode, here or through one of Kaldi's launchers."""

import contextlib
import os
import shlex
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from tqdm import tqdm

from bridge.errors import InputError


@dataclass(frozen=True)
class Job:
    """One share of the data. `number` counts from 1; a launcher is given the text JOB in its place."""

    out: Path
    number: int | str
    keys: Sequence[str] = ()

    @property
    def folder(self) -> Path:
        """Its tables, script and best paths."""
        return self.out / "jobs" / str(self.number)

    @property
    def script(self) -> Path:
        """What it runs."""
        return self.folder / "run.sh"

    @property
    def words(self) -> Path:
        """Its best paths, one line an utterance."""
        return self.folder / "words.int"

    @property
    def done(self) -> Path:
        """Written by the script, last, if every stage succeeded."""
        return self.folder / "done"

    @property
    def lattices(self) -> Path:
        """Its lattices."""
        return self.out / f"lat.{self.number}.gz"

    @property
    def log(self) -> Path:
        """Its log."""
        return self.out / "log" / f"decode.{self.number}.log"


def run_jobs(jobs: Sequence[Job], launcher: str | None) -> None:
    """Run every job to its end, with a progress bar. Leaving early ends them all."""
    with contextlib.ExitStack() as stack:
        if launcher:
            every = Job(jobs[0].out, "JOB")
            command = [*_split(launcher), f"JOB=1:{len(jobs)}", str(every.log), "bash", str(every.script)]
            processes = [_start(stack, command, None)]
        else:
            processes = [_start(stack, ["bash", str(job.script)], job.log) for job in jobs]
        total = sum(len(job.keys) for job in jobs)
        seconds = 0.1 if sys.stderr.isatty() else 60  # a log file keeps every update
        bar = stack.enter_context(tqdm(total=total, desc="decoding", unit="utt", mininterval=seconds))
        read = dict.fromkeys((job.words for job in jobs), 0)
        running = True
        while running:
            time.sleep(0.1)
            running = any(process.poll() is None for process in processes)
            for path, offset in read.items():
                with contextlib.suppress(FileNotFoundError), path.open("rb") as file:
                    file.seek(offset)
                    bar.update((added := file.read()).count(b"\n"))
                    read[path] += len(added)


def _split(launcher: str) -> list[str]:
    try:
        return shlex.split(launcher)
    except ValueError as error:
        raise InputError(f"invalid --cmd {launcher!r}: {error}") from None


def _start(stack: contextlib.ExitStack, command: list[str], log: Path | None) -> subprocess.Popen[bytes]:
    with log.open("wb") if log else contextlib.nullcontext() as file:
        process = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=file, stderr=file, process_group=0
        )
    stack.callback(_end, process)
    return process


def _end(process: subprocess.Popen[bytes]) -> None:
    if process.poll() is None:
        os.killpg(process.pid, signal.SIGTERM)
        process.wait()
