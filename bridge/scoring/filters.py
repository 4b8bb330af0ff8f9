"""A recipe's own programs that normalise references and transcripts before they are compared."""

import io
import os
import subprocess
from pathlib import Path

from bridge.errors import InputError, error_context
from bridge.kaldi.programs import first_error
from bridge.kaldi.text import numbered_lines, parse_map, to_bytes, to_text


def apply_filter(side: str, text: str) -> str:
    """Pass `text` through the current folder's filter for the `side` ref or hyp, if it has one."""
    names = (Path("local", name) for name in (f"wer_{side}_filter", "wer_output_filter"))
    if not (program := next((path for path in names if os.access(path, os.X_OK)), None)):
        return text
    # Like Kaldi's script, `env` runs a file with no #! line by the shell.
    done = subprocess.run(["env", program], input=to_bytes(text), capture_output=True)
    if done.returncode:
        raise InputError(f"{program} failed with status {done.returncode}: {first_error(to_text(done.stderr))}")
    return to_text(done.stdout)


def parse_transcripts(text: str, name: str) -> dict[str, str]:
    """The words of each key in `text`, which is to be the file `name`."""
    with error_context(name):
        return parse_map(numbered_lines(io.BytesIO(to_bytes(text))), allow_empty=True)
