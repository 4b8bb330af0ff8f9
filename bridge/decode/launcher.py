"""Run jobs, here or through one of Kaldi's launchers."""

import contextlib
import itertools
import shutil
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from tqdm import tqdm

from bridge.decode.jobs import Job, log_path, script_path
from bridge.kaldi import programs

_POLL_SECONDS = 0.05


def run_jobs(jobs: Sequence[Job], launcher: Sequence[str]) -> None:
    """Run every job to its end, with a progress bar. Leaving early ends them all."""
    out = jobs[0].out
    with contextlib.ExitStack() as stack:
        stack.push(lambda failure, *_: _withdraw(jobs) if failure else None)
        if launcher:
            processes = [_start(stack, command, None) for command in _launches(jobs, launcher)]
        else:
            processes = [
                _start(stack, ["bash", str(script_path(out, j.number))], log_path(out, j.number)) for j in jobs
            ]
        total = sum(len(job.keys) for job in jobs)
        seconds = 0.1 if sys.stderr.isatty() else 60  # a log file keeps every update
        # tqdm's own lock is a semaphore between processes, which Python 3.14 reports as leaked.
        tqdm.set_lock(threading.RLock())
        bar = stack.enter_context(tqdm(total=total, desc="decoding", unit="utt", mininterval=seconds))
        unfinished = {job.number: 0 for job in jobs}  # how much of each one's best paths has been counted
        running = True
        while running:
            # Polling a shared file system is slow, and so are the jobs that run there.
            time.sleep(10 * _POLL_SECONDS if launcher else _POLL_SECONDS)
            running = any(process.poll() is None for process in processes)
            for job in (job for job in jobs if job.number in unfinished):
                is_done = job.collect()
                added = _read_from((job.done if is_done else job.working) / "words.int", unfinished[job.number])
                bar.update(added.count(b"\n"))
                unfinished[job.number] += len(added)
                if is_done:
                    del unfinished[job.number]


def _withdraw(jobs: Sequence[Job]) -> None:
    for job in jobs:
        if not job.collect():
            # Renamed first, because a job that is still writing could keep its folder from being removed.
            with contextlib.suppress(OSError):
                shutil.rmtree(job.working.rename(job.working.with_suffix(".withdrawn")))


def _ranges(jobs: Sequence[Job]) -> list[tuple[int, int]]:
    runs = [[job for _, job in run] for _, run in itertools.groupby(enumerate(jobs), lambda p: p[1].number - p[0])]
    return [(run[0].number, run[-1].number) for run in runs]


def _read_from(path: Path, offset: int) -> bytes:
    with contextlib.suppress(FileNotFoundError), path.open("rb") as file:
        file.seek(offset)
        return file.read()
    return b""


def _start(stack: contextlib.ExitStack, command: list[str], log: Path | None) -> programs.Process:
    with log.open("wb") if log else contextlib.nullcontext() as file:
        return stack.enter_context(programs.tethered(command, file, file))


def _launches(jobs: Sequence[Job], launcher: Sequence[str]) -> Iterator[list[str]]:
    """The launcher's commands.

    A command for each run of consecutive jobs.

    Kaldi's launchers keep their script in a folder beside the log, so each but the first logs to a folder of its own.
    """
    out = jobs[0].out
    for index, (first, last) in enumerate(_ranges(jobs)):
        log = log_path(out, "JOB")
        if index:
            log = log.parent / f"from-{first}" / log.name
            shutil.rmtree(log.parent, ignore_errors=True)
            log.parent.mkdir()
            for link in (log_path(out, number) for number in range(first, last + 1)):
                link.symlink_to(Path(log.parent.name, link.name))
        yield [*launcher, f"JOB={first}:{last}", str(log), "bash", str(script_path(out, "JOB"))]
