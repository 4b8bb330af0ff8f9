"""Kaldi's extended file names: `-`, `file`, `file:offset`, `command |` and `| command`.

A `str` is an extended name; a `Path` is only ever a file.
"""

import fcntl
import io
import os
import select
import signal
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import cast

from bridge.errors import InputError
from bridge.files import refuse_stand_in, replacing
from bridge.kaldi.specifiers import split_offset, split_range

_BUFFER_BYTES = 1 << 16
_STDOUT_NAMES = ("", "-", "/dev/stdout", "/dev/fd/1", "/proc/self/fd/1")
_stdout = 1


def reserve_stdout() -> None:
    """Keep stdout for `open_output` alone: whatever a library prints from now on goes to stderr."""
    global _stdout
    _stdout = os.dup(1)
    os.dup2(2, 1)


def real_stdout() -> int:
    """The descriptor of the stdout that this process was given."""
    return _stdout


def is_stdout_abandoned() -> bool:
    """Whether stdout is a pipe whose reader has gone."""
    (poll := select.poll()).register(_stdout, select.POLLERR)
    return bool(poll.poll(0))


def is_file_name(name: str) -> bool:
    """Whether `name` is neither a pipe nor a standard stream."""
    return name not in _STDOUT_NAMES and not name.startswith("|") and not name.endswith("|")


def file_of(location: str) -> str | None:
    """The file that an scp entry points into; None for a pipe."""
    name = split_range(location)[0]
    return split_offset(name)[0] if is_file_name(name) else None


@contextmanager
def open_input(rxfilename: str | Path) -> Iterator[io.BufferedReader]:
    """Open for reading. A pipe's exit status is checked on leaving, unless an exception is leaving too."""
    if isinstance(rxfilename, Path):
        with open(rxfilename, "rb", _BUFFER_BYTES) as file:
            refuse_stand_in(file)
            yield cast(io.BufferedReader, file)
    elif rxfilename.rstrip().endswith("|"):
        with _shell(rxfilename.rstrip()[:-1], reading=True) as pipe:
            yield io.BufferedReader(pipe, _BUFFER_BYTES)
    elif rxfilename in ("", "-"):
        yield io.BufferedReader(io.FileIO(0, closefd=False), _BUFFER_BYTES)
    else:
        name, offset = split_offset(rxfilename)
        with open_input(Path(name)) as file:
            if offset:
                file.seek(offset)
            yield file


@contextmanager
def open_output(wxfilename: str, *, is_staged: bool | None = None) -> Iterator[io.FileIO]:
    """Open for writing, unbuffered, so that the caller decides where the stream may rest.

    A staged file gets its name only if the block ends without an error. By default, one that `holds_data` is staged.
    """
    if wxfilename.startswith("|"):
        with _shell(wxfilename[1:], reading=False) as pipe:
            yield pipe
    elif wxfilename in _STDOUT_NAMES:
        yield io.FileIO(_stdout, "w", closefd=False)
    elif wxfilename.endswith("|"):
        raise InputError("expected a file or '| command' to write to, found an input pipe")
    else:
        is_staged = holds_data(wxfilename) if is_staged is None else is_staged
        with replacing(wxfilename) if is_staged and can_stage(wxfilename) else io.FileIO(wxfilename, "w") as file:
            yield file


def holds_data(wxfilename: str) -> bool:
    """Whether opening an output would empty a file."""
    return is_file_name(wxfilename) and os.path.isfile(wxfilename) and os.path.getsize(wxfilename) > 0


def can_stage(wxfilename: str) -> bool:
    """Whether an output is a plain file that the user may write."""
    if not is_file_name(wxfilename) or wxfilename.startswith(("/dev/fd/", "/dev/std", "/proc/")):
        return False
    path = Path(wxfilename).resolve()
    return path.is_file() and os.access(path, os.W_OK) if path.exists() else os.access(path.parent, os.W_OK)


def widen_pipe(stream: io.FileIO) -> None:
    """Enlarge a pipe's buffer, for fewer switches between its ends; but a user's pipes share a quota of 64 MiB."""
    with suppress(OSError, AttributeError):  # not a pipe, or not Linux
        fcntl.fcntl(stream, fcntl.F_SETPIPE_SZ, 1 << 18)


def write_all(stream: io.FileIO, *parts: bytes | memoryview) -> None:
    """Write all of `parts`, though one system call may take only some."""
    rest = [memoryview(part) for part in parts if len(part)]
    while rest:
        written = os.writev(stream.fileno(), rest)
        while rest and written >= len(rest[0]):
            written -= len(rest.pop(0))
        if written:
            rest[0] = rest[0][written:]


@contextmanager
def _shell(command: str, *, reading: bool) -> Iterator[io.FileIO]:
    # pipefail: when the first stage of `copy-feats | apply-cmvn |` dies, the last still exits 0.
    # Descriptors stay open for `<(...)` arguments. No preexec_fn: it would fork beside gRPC's threads.
    process = subprocess.Popen(
        ["bash", "-o", "pipefail", "-c", command],
        stdin=None if reading else subprocess.PIPE,
        stdout=subprocess.PIPE if reading else _stdout,
        bufsize=0,
        close_fds=False,
    )
    pipe = cast(io.FileIO, process.stdout if reading else process.stdin)
    try:
        yield pipe
    except BaseException as error:
        pipe.close()
        try:
            status = process.wait(timeout=1 if reading else None)
        except subprocess.TimeoutExpired:
            process.terminate()
            process.wait()
        else:
            if isinstance(error, InputError) and status not in (0, -signal.SIGPIPE, 128 + signal.SIGPIPE):
                raise InputError(f"{error} (the command exited with status {status})") from None
        raise
    pipe.close()
    # In `cat a | head |`, an early stage dies of SIGPIPE because a later one had read all it wanted.
    if process.wait() not in ((0, 128 + signal.SIGPIPE) if reading else (0,)):
        raise InputError(f"the command exited with status {process.returncode}")
