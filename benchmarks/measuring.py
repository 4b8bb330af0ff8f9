"""Time whole processes."""

import os
import re
import shlex
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np

from benchmarks.workloads import BRIDGE
from bridge.api import read_matrices

T = TypeVar("T")

# A child starts with its parent's peak memory on record, so a small process does the starting.
_WATCHER = """
import os, sys, time
if cores := int(sys.argv[1]):
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[-cores:])
start = time.perf_counter()
jobs = [os.posix_spawnp("bash", ["bash", "-o", "pipefail", "-c", job], os.environ) for job in sys.argv[2:]]
ends = [os.wait4(job, 0) for job in jobs]
seconds = time.perf_counter() - start
print(seconds, sum(end[2].ru_utime + end[2].ru_stime for end in ends), max(end[2].ru_maxrss for end in ends) / 1024)
sys.exit(any(end[1] for end in ends))
"""


class Cost(NamedTuple):
    """`megabytes` is the peak of the largest process."""

    seconds: float
    cpu_seconds: float
    megabytes: float


def measure(*jobs: str, cores: int = 0) -> Cost:
    """Run shell commands at once; if `cores` is not 0, on that many cores."""
    done = subprocess.run([sys.executable, "-S", "-c", _WATCHER, str(cores), *jobs], capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"{jobs[0]} failed:\n{done.stderr[-2000:]}")
    return Cost(*map(float, done.stdout.split()[-3:]))


def shared_megabytes(*jobs: Sequence[str]) -> float:
    """The peak of the jobs' summed proportional set sizes, in which shared pages count once."""
    processes, peak = [subprocess.Popen(job, stderr=subprocess.DEVNULL) for job in jobs], 0
    while running := [process for process in processes if process.poll() is None]:
        total = 0
        for process in running:
            with suppress(OSError):
                sizes = Path(f"/proc/{process.pid}/smaps_rollup").read_text()
                total += sum(map(int, re.findall(r"^Pss: +(\d+)", sizes, re.MULTILINE)))
        peak = max(peak, total)
        time.sleep(0.1)
    if any(process.returncode for process in processes):
        raise RuntimeError(f"{shlex.join(jobs[0])} failed")
    return peak / 1024


def alternate(rounds: int, *sides: Sequence[str], cores: int = 0) -> list[Cost]:
    """Each side's median, from runs taken in turn so that a slow spell of the machine hits all sides."""
    runs = [[measure(*jobs, cores=cores) for jobs in sides] for _ in range(rounds)]
    return [Cost(*map(statistics.median, zip(*costs, strict=True))) for costs in zip(*runs, strict=True)]


def difference(ours: str, theirs: str) -> tuple[float, float]:
    """The largest and the mean difference between two tables, relative above 1."""
    largest, means = 0.0, []
    for (key, a), (other, b) in zip(read_matrices(ours), read_matrices(theirs), strict=True):
        if (key, a.shape) != (other, b.shape):
            raise RuntimeError(f"{key} {a.shape} in {ours}, but {other} {b.shape} in {theirs}")
        error = np.abs(a - b) / np.maximum(np.abs(b), 1)
        largest = max(largest, float(error.max()))
        means.append(error.mean())
    if not means:
        raise RuntimeError(f"{ours} is empty")
    return largest, float(np.mean(means))


def require_same(ours: str, theirs: str) -> float:
    """No figure is reported for outputs that are not Kaldi's."""
    if (largest := difference(ours, theirs)[0]) > 1e-3:
        raise RuntimeError(f"{ours} differs from {theirs} by {largest}")
    return largest


def peak_multiplies() -> float:
    """A second, on one core: the best of numpy's BLAS on large square matrices."""
    code = (
        "import numpy, timeit; a = numpy.ones((2048, 2048), 'f'); b = a.copy();"
        "print(2048**3 / min(timeit.repeat(lambda: a @ b, number=1, repeat=12)))"
    )
    return float(subprocess.check_output([sys.executable, "-c", code]))


@contextmanager
def server(*arguments: str) -> Iterator[tuple[str, int]]:
    """A running server's address and process id."""
    with tempfile.TemporaryDirectory(dir="/tmp") as folder, open("server.log", "a") as log:
        address = f"unix:{folder}/socket"
        command = [*BRIDGE, "serve", *arguments, f"--listen={address}"]
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=log) as process:
            try:
                if not process.stdout or not process.stdout.readline():
                    raise RuntimeError(f"the server did not start: see {os.path.abspath(log.name)}")
                yield address, process.pid
            finally:
                process.terminate()


def watched(pid: int, work: Callable[[], T]) -> tuple[T, list[tuple[float, float]]]:
    """What `work` gives, and a server's `usage` at each fifth of a second meanwhile."""
    with ThreadPoolExecutor(1) as pool:
        samples, running = [usage(pid)], pool.submit(work)
        while wait([running], 0.2).not_done:
            samples.append(usage(pid))
        return running.result(), [*samples, usage(pid)]


def usage(pid: int) -> tuple[float, float]:
    """The `own_usage` of a server and its workers together."""
    workers = map(int, Path(f"/proc/{pid}/task/{pid}/children").read_text().split())
    seconds, megabytes = map(sum, zip(*map(own_usage, [pid, *workers]), strict=True))
    return seconds, megabytes


def own_usage(pid: int) -> tuple[float, float]:
    """A process's CPU seconds, and its megabytes apart from mapped files."""
    ticks = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[11:13]
    kilobytes = re.findall(r"RssAnon:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[0]
    return sum(map(int, ticks)) / os.sysconf("SC_CLK_TCK"), int(kilobytes) / 1024
