"""A whole decode: run the jobs that are not done yet, account for every utterance, and score."""

import fcntl
import logging
import os
import shutil
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path

from bridge.decode.data import Data
from bridge.decode.jobs import Job, fingerprint, log_path
from bridge.decode.launching import run_jobs
from bridge.decode.scoring import read_transcripts, write_ctm, write_wer
from bridge.decode.system import System
from bridge.errors import BridgeError, InputError
from bridge.files import scratch_folder
from bridge.kaldi.programs import first_error
from bridge.kaldi.symbols import Symbols
from bridge.kaldi.text import to_text, write_lines, write_map
from bridge.overwrites import Outputs

log = logging.getLogger(__name__)

_RESULTS = ("text", "ctm", "wer", "greedy.txt", "skipped")


def decode(
    system: System, model_id: str, data: Data, out: Path, nj: int, launcher: Sequence[str], where: Sequence[str]
) -> str:
    """Fill the decode folder `out`, and return the WER report. `where` are options for the forward pass."""
    symbols = Symbols(system.graph / "words.txt")
    with _claimed(out):
        has_results = (out / "text").exists()
        jobs, waiting, run = [], [], os.urandom(4).hex()
        for number, keys in enumerate(data.split(nj, by_speaker=bool(system.online_cmvn)), 1):
            tables = data.subset(keys)
            jobs.append(job := Job(out, number, keys, fingerprint(system, model_id, tables), run, not has_results))
            if not job.collect():
                job.prepare(system, tables, where, is_launched=bool(launcher))
                waiting.append(job)
        if not has_results:
            _clear(out, len(jobs))
        if len(waiting) < len(jobs):
            log.info("%d of %d jobs are already done, with the same inputs", len(jobs) - len(waiting), len(jobs))
        if waiting:
            run_jobs(waiting, launcher)
        _check_jobs(jobs, out)

        with _replacing_results(out, jobs) if has_results else nullcontext(out) as folder:
            transcripts = read_transcripts(jobs, symbols)
            write_map(folder / "text", transcripts.items())
            skipped = [key for key in data.keys if key not in transcripts]
            report = "" if skipped else write_wer(system, data, jobs, transcripts, symbols, folder)
            write_ctm(system, jobs, symbols, folder)
        if skipped:
            raise _incomplete(skipped, out, f"the warnings in {out / 'log'} say why")
        return report


def check_folder(out: Path, inputs: Iterable[Path]) -> None:
    """Refuse a folder in which a decode would replace one of its `inputs`, or anything that it did not make."""
    if any((out / name).exists() for name in ("feats.scp", "wav.scp", "utt2spk")):
        raise InputError(f"{out} is a data folder, whose text would be overwritten: expected a decode folder")
    taken = [path for name in (*_RESULTS, "num_jobs", "lat.*.gz", "log/decode.*.log") for path in out.glob(name)]
    Outputs(*taken).protect(*inputs)
    is_ours = (out / ".lock").exists() or any(out.glob("jobs/*/done-*"))
    if not (is_ours and any(out.glob("jobs/*"))) and (foreign := [*taken, *out.glob("jobs/*")]):
        name = foreign[0].relative_to(out)
        raise InputError(f"{out} has a {name} that `decode` did not make: expected a new folder, or one of its own")


@contextmanager
def _claimed(out: Path) -> Iterator[None]:
    (out / "log").mkdir(parents=True, exist_ok=True)
    with (out / ".lock").open("w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InputError(f"another decode is writing to {out}") from None
        except OSError as error:  # some cluster file systems are mounted without locks
            log.warning("Cannot lock %s against a second decode: %s", out, error.strerror)
        yield


@contextmanager
def _replacing_results(out: Path, jobs: Sequence[Job]) -> Iterator[Path]:
    """A folder for new results. If they are completed, they and the jobs' lattices take the place of the old."""
    with scratch_folder(out, ".scoring-") as folder:
        yield folder
        _clear(out, len(jobs))
        for job in jobs:
            job.publish()
        for name in _RESULTS:
            if (folder / name).exists():
                (folder / name).replace(out / name)


def _clear(out: Path, jobs: int) -> None:
    """Remove what an earlier decode left that could pass for this one's."""
    for name in _RESULTS:
        (out / name).unlink(missing_ok=True)
    for path in (*out.glob("lat.*.gz"), *out.glob("log/decode.*.log")):
        if (number := path.name.split(".")[1]).isdigit() and int(number) > jobs:
            path.unlink()
    for script in out.glob("jobs/*/run.sh"):
        if (number := script.parent.name).isdigit() and int(number) > jobs:
            shutil.rmtree(script.parent)
    write_lines(out / "num_jobs", [str(jobs)])


def _check_jobs(jobs: Sequence[Job], out: Path) -> None:
    if not (failed := [job for job in jobs if not job.collect()]):
        return
    for job in failed:
        path = log_path(out, job.number)
        reason = first_error(to_text(path.read_bytes())) if path.exists() else "it never started"
        log.error("Job %d failed, see %s: %s", job.number, path, reason)
    keys = [key for job in failed for key in job.keys]
    raise _incomplete(keys, out, f"{len(failed)} of {len(jobs)} jobs failed")


def _incomplete(keys: Sequence[str], out: Path, reason: str) -> BridgeError:
    write_lines(out / "skipped", keys)
    return BridgeError(f"{len(keys)} utterances were not decoded ({reason}): {' '.join(keys)}")
