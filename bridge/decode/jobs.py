"""A decode's jobs on disk. A job's result is reused only by a job with the same fingerprint."""

import hashlib
import json
import os
import re
import shlex
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from bridge import __version__
from bridge.decode.commands import audio_steps, best_path_commands, decode_command, storage_commands, stream_command
from bridge.decode.data_dir import TextTable
from bridge.decode.placement import Placement
from bridge.decode.plan import Plan
from bridge.kaldi.programs import Command, find_program, pipeline
from bridge.kaldi.streams import file_of
from bridge.kaldi.text import write_lines, write_map
from bridge.model.digests import file_stamp
from bridge.system.manifest import system_files


def script_path(out: Path, job: int | str) -> Path:
    """The script that a job runs. A launcher is given the text JOB in place of the number."""
    return out / "jobs" / str(job) / "run.sh"


def log_path(out: Path, job: int | str) -> Path:
    """A job's log."""
    return out / "log" / f"decode.{job}.log"


@dataclass(frozen=True)
class Job:
    """A job that decodes one share of the data.

    It works in a folder that belongs to this run alone, and renames it after its fingerprint as its last act. So a
    straggler from a killed run cannot spoil a later one.
    """

    out: Path
    number: int
    keys: Sequence[str]
    fingerprint: str
    run: str
    may_publish: bool
    """False while the decode folder holds a finished decode, whose lattices must stay until all of these are made."""

    @property
    def working(self) -> Path:
        """The folder of the job's tables and outputs while it runs."""
        return script_path(self.out, self.number).with_name(f"run-{self.run}")

    @property
    def done(self) -> Path:
        """The name that the job's working folder gets once every stage has succeeded."""
        return self.working.with_name(f"done-{self.fingerprint}")

    @property
    def lattices(self) -> Path:
        """The job's lattice file in the decode folder."""
        return self.out / f"lat.{self.number}.gz"

    @property
    def result(self) -> Path:
        """Where a finished job's lattices are now."""
        return unpublished if (unpublished := self.done / "lat.gz").exists() else self.lattices

    def collect(self) -> bool:
        """Whether the job has finished and its lattices are intact. With `may_publish`, they are moved into place."""
        # Listing makes NFS look again; it may remember for a minute that a name was not there.
        if self.done not in self.done.parent.glob("done-*"):
            return False
        stamp = self.done / "lat.stamp"
        if self.result != self.lattices and not stamp.exists():
            write_lines(stamp, [_size_and_time(self.result)])
        if not (stamp.exists() and self.result.exists() and stamp.read_text().strip() == _size_and_time(self.result)):
            return False
        if self.may_publish:
            self.publish()
        return True

    def publish(self) -> None:
        """Move a finished job's lattices into place, and drop what it made with other settings."""
        self.result.replace(self.lattices)
        for other in set(self.done.parent.glob("done-*")) - {self.done}:
            shutil.rmtree(other, ignore_errors=True)

    def prepare(self, plan: Plan, tables: dict[str, TextTable], placement: Placement) -> None:
        """Clear what an earlier run left of this job, and write its tables and script."""
        if self.may_publish:
            self.lattices.unlink(missing_ok=True)
        log_path(self.out, self.number).unlink(missing_ok=True)
        for folder in (*self.working.parent.glob("run-*"), self.done):
            shutil.rmtree(folder, ignore_errors=True)
        self.working.mkdir(parents=True)
        for name, table in tables.items():
            write_map(self.working / name, table.items())
        *preparation, last = _commands(plan, self.working, placement.job_options)
        decode = pipeline(last)
        if placement.launcher:
            # Ending a launcher does not end what it has put on a cluster, so each job watches for its folder to go.
            watch = f"while sleep 1 && kill -0 $me; do [ -d {shlex.quote(str(self.working))} ] || kill $me; done"
            decode = f"{{ me=$BASHPID; ({watch}) > /dev/null 2>&1 & exec {decode}; }}"
        store = pipeline(*storage_commands(plan))
        # A launcher may pass on none of the environment. The token itself is never written down.
        settings = [name for name in os.environ if re.fullmatch(r"PATH|KALDI_BRIDGE_(?!TOKEN$)\w+", name)]
        lines = [
            "set -e -o pipefail",
            f"cd {shlex.quote(os.getcwd())}",
            *(f"export {name}={shlex.quote(os.environ[name])}" for name in settings),
            *map(pipeline, preparation),
            f"{decode} | {store} > {shlex.quote(str(self.working / 'lat.gz'))}",
            *([pipeline(*best_path_commands(plan.setup, self.working))] if plan.rescoring else []),
            f"rm -f {shlex.quote(str(self.working))}/*.ark",
            pipeline(["mv", self.working, self.done]),
        ]
        write_lines(script_path(self.out, self.number), lines)


def fingerprint(plan: Plan, model_id: str, tables: dict[str, TextTable]) -> str:
    """A digest of all that a job's result depends on. It is random if an scp has pipes, whose input is unknown."""
    names = {file_of(value) for name, table in tables.items() if name.endswith(".scp") for value in table.values()}
    if None in names:
        return os.urandom(8).hex()
    commands = [*_commands(plan, Path(), {}), *storage_commands(plan)]
    names |= {*map(str, system_files(plan.setup.model_folder, plan.overrides)), find_program("latgen-faster-mapped")}
    files = {name: os.path.exists(name) and file_stamp(os.stat(name)) for name in sorted(filter(None, names))}
    facts = [__version__, model_id, [pipeline(command) for command in commands], tables, files]
    return hashlib.sha256(json.dumps(facts).encode()).hexdigest()[:16]


def _commands(plan: Plan, tables: Path, options: Mapping[str, object]) -> list[Command]:
    """A job's commands, one after another. The last writes lattices to stdout."""
    if plan.uses_streams:
        return [stream_command(plan, tables, options)]
    needs_features = plan.from_audio and not plan.setup.description.sample_rate
    return [*(audio_steps(plan.setup, tables) if needs_features else ()), decode_command(plan.setup, tables, options)]


def _size_and_time(path: Path) -> str:
    """A file's size and modification time. Unlike `file_stamp`, they survive a move."""
    return f"{path.stat().st_size} {path.stat().st_mtime_ns}"
