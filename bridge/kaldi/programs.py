"""Find and run Kaldi's programs."""

import os
import shlex
import shutil
import subprocess
from collections.abc import Sequence
from pathlib import Path

from bridge.errors import BridgeError, InputError
from bridge.kaldi.text import to_text

Command = Sequence[str | Path]

_DECODER = "latgen-faster-mapped"


def program_folders(root: Path) -> list[Path]:
    """Where a Kaldi source tree or install prefix has its programs."""
    folders = [root / "bin", *sorted(root.glob("src/*bin")), root / "tools/openfst/bin"]
    return [folder.absolute() for folder in folders if folder.is_dir()]


def use_kaldi() -> None:
    """Put the Kaldi that $KALDI_PATH names first on PATH; else $KALDI_ROOT's, if built; else trust PATH."""
    for variable in ("KALDI_PATH", "KALDI_ROOT"):
        if not (root := os.environ.get(variable)):
            continue
        folders = os.pathsep.join(map(str, program_folders(Path(root))))
        if shutil.which(_DECODER, path=folders):
            os.environ["PATH"] = os.pathsep.join([folders, *os.get_exec_path()])
            return
        if variable == "KALDI_PATH":
            raise InputError(f"KALDI_PATH is {root}: expected a built Kaldi, with {_DECODER} in bin or src/bin")
    if not find_program(_DECODER):
        raise InputError(
            f"Kaldi's {_DECODER} is not on PATH: set KALDI_PATH to your Kaldi, "
            "or get one with `kaldi-bridge install-kaldi DIR`"
        )


def find_program(name: str) -> str | None:
    """Kaldi's own program, passing over the stand-ins that `env` puts first on PATH."""
    folders = [folder for folder in os.get_exec_path() if not Path(folder).match("bridge/cli/shims")]
    return shutil.which(name, path=os.pathsep.join(folders))


def require(name: str) -> str:
    """`find_program`, or an error. PATH comes first, since a recipe's path.sh has chosen its Kaldi."""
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
    done = subprocess.run(
        ["bash", "-o", "pipefail", "-c", text], stdin=subprocess.DEVNULL, capture_output=True, close_fds=False
    )
    if log_file:
        log_file.write_bytes(os.fsencode(f"# {text}\n") + done.stderr)
    if done.returncode:
        raise BridgeError(f"`{text}` failed: {first_error(to_text(done.stderr))}")
    return to_text(done.stdout)


def first_error(log_text: str) -> str:
    """The line of a log that best says why its program failed."""
    lines = [line for line in log_text.splitlines() if line.strip()]
    errors = (line for line in lines if line.startswith(("ERROR", "ASSERTION_FAILED")))
    return next(errors, lines[-1] if lines else "it printed nothing")
