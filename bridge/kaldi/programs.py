"""Find and run Kaldi's programs."""

import os
import shlex
import shutil
import signal
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from bridge.errors import BridgeError, InputError
from bridge.kaldi.text import to_text

Command = Sequence[str | Path]

Process = subprocess.Popen[bytes]

_DECODER = "latgen-faster-mapped"
_GRACE_SECONDS = 5
# Nothing is ever written to its stdin, so `read` returns only when the process that holds the other end has died.
# The trap makes bash wait for its command, even after a signal.
_TETHER = """
trap : TERM
(read -r; kill 0) <&0 > /dev/null 2>&1 &
"$@" < /dev/null
status=$?
kill -KILL $! 2> /dev/null; wait $! 2> /dev/null
exit $status
"""


class NoKaldiError(BridgeError):
    """Kaldi's programs cannot be found."""

    def __init__(self, problem: str, remedy: str = "") -> None:
        super().__init__(problem + remedy)
        self.problem = problem


def program_folders(root: Path) -> list[Path]:
    """Where a Kaldi source tree or install prefix has its programs."""
    folders = [root / "bin", *sorted(root.glob("src/*bin")), root / "tools/openfst/bin"]
    return [folder.absolute() for folder in folders if folder.is_dir()]


def use_kaldi() -> None:
    """Put the Kaldi that $KALDI_PATH names first on PATH; else $KALDI_ROOT's, if built; else trust PATH."""
    for variable in ("KALDI_PATH", "KALDI_ROOT"):
        if not (root := os.environ.get(variable)):
            continue
        folders = os.pathsep.join(map(str, program_folders(Path(os.path.expanduser(root)))))
        if shutil.which(_DECODER, path=folders):
            os.environ["PATH"] = os.pathsep.join([folders, *os.get_exec_path()])
            return
        if variable == "KALDI_PATH":
            raise NoKaldiError(f"KALDI_PATH is {root}: expected a built Kaldi, with {_DECODER} in bin or src/bin")
    if not find_program(_DECODER):
        remedy = ": set KALDI_PATH to your Kaldi, or get one with `kaldi-bridge install-kaldi DIR`"
        raise NoKaldiError(f"Kaldi's {_DECODER} is not on PATH", remedy)


def find_program(name: str) -> str | None:
    """Kaldi's own program, passing over the stand-ins that `env` puts first on PATH."""
    folders = [folder for folder in os.get_exec_path() if not Path(folder).match("bridge/dropin/shims")]
    return shutil.which(name, path=os.pathsep.join(folders))


def require(name: str) -> str:
    """The path of one of Kaldi's own programs, or an error. PATH comes first, since path.sh has chosen its Kaldi."""
    if not find_program(name):
        use_kaldi()
    if not (program := find_program(name)):
        raise InputError(f"Kaldi's {name} is not on PATH")
    return program


def pipeline(*commands: Command) -> str:
    """Shell text for `commands` joined by pipes, in which every argument stays text."""
    return " | ".join(shlex.join(map(str, command)) for command in commands)


def run(*commands: Command, log_file: Path | None = None) -> str:
    """The output of a pipeline, all of whose stages must succeed."""
    text = pipeline(*commands)
    with tethered(["bash", "-o", "pipefail", "-c", text], subprocess.PIPE, subprocess.PIPE) as process:
        output, errors = process.communicate()
    if log_file:
        log_file.write_bytes(os.fsencode(f"# {text}\n") + errors)
    if process.returncode:
        raise BridgeError(f"`{text}` failed: {first_error(to_text(errors))}")
    return to_text(output)


@contextmanager
def tethered(command: Command, stdout: int | IO[bytes] | None, stderr: int | IO[bytes] | None) -> Iterator[Process]:
    """Start `command` so that it ends, with all that it has started, when the block or this process does."""
    reading, writing = os.pipe()
    with open(writing, "wb"):
        with open(reading, "rb") as tether:
            arguments = ["bash", "-c", _TETHER, "kaldi-bridge", *map(str, command)]
            process = Process(arguments, stdin=tether, stdout=stdout, stderr=stderr, close_fds=False, process_group=0)
        with process:
            try:
                yield process
            finally:
                _end_group(process)


def _end_group(process: Process) -> None:
    if process.poll() is not None:
        return
    os.killpg(process.pid, signal.SIGTERM)
    with suppress(subprocess.TimeoutExpired):
        process.wait(_GRACE_SECONDS)
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)


def first_error(log_text: str) -> str:
    """The line of a log that best says why its program failed."""
    lines = [line for line in log_text.splitlines() if line.strip()]
    errors = (line for line in lines if line.startswith(("ERROR", "ASSERTION_FAILED")))
    return next(errors, lines[-1] if lines else "it printed nothing")
