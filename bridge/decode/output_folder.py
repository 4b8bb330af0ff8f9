"""The folder that a decode writes: whether it may, and how new results take the place of old ones."""

import fcntl
import logging
import shutil
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from bridge.decode.jobs import Job
from bridge.errors import InputError
from bridge.files import scratch_folder
from bridge.kaldi.text import write_lines
from bridge.overwrites import OutputGuard

log = logging.getLogger(__name__)

_RESULTS = ("text", "ctm", "wer", "best_wer", "greedy.txt", "skipped")


def check_folder(out: Path, inputs: Iterable[Path]) -> None:
    """Refuse a folder in which a decode would replace one of its `inputs`, or anything that it did not make."""
    if any((out / name).exists() for name in ("feats.scp", "wav.scp", "utt2spk")):
        raise InputError(f"{out} is a data folder, whose text would be overwritten: expected a decode folder")
    taken = [path for name in (*_RESULTS, "num_jobs", "lat.*.gz", "log/decode.*.log") for path in out.glob(name)]
    OutputGuard(*taken).protect(*inputs)
    is_ours = (out / ".lock").exists() or any(out.glob("jobs/*/done-*"))
    if not (is_ours and any(out.glob("jobs/*"))) and (foreign := [*taken, *out.glob("jobs/*")]):
        name = foreign[0].relative_to(out)
        raise InputError(f"{out} has a {name} that `decode` did not make: expected a new folder, or one of its own")


@contextmanager
def locked(out: Path) -> Iterator[None]:
    """Make the folder, and keep a second decode out of it."""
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
def replacing_results(out: Path, jobs: Sequence[Job]) -> Iterator[Path]:
    """A folder for new results. If they are completed, they and the jobs' lattices take the place of the old."""
    with scratch_folder(out, ".scoring-") as folder:
        yield folder
        clear_results(out, len(jobs))
        for job in jobs:
            job.publish()
        for name in _RESULTS:
            if (folder / name).exists():
                (folder / name).replace(out / name)


def clear_results(out: Path, jobs: int) -> None:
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
