"""Keep a command from writing over what it reads. Every command that writes a file goes through here."""

import contextlib
import functools
import glob
import itertools
import os
import re
import shlex
import stat
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from bridge.arrays import Array
from bridge.errors import InputError, error_context
from bridge.forward.request import Output
from bridge.kaldi.readers import view_matrices
from bridge.kaldi.specifiers import is_rspecifier, parse_rspecifier, parse_wspecifier, split_offset, split_range
from bridge.kaldi.streams import is_file_name
from bridge.kaldi.text import numbered_lines, split_key

Name = str | Path | None
"""A `str` is a Kaldi specifier or extended file name, so it may be a pipe; a `Path` is only ever a file."""

_MOST_NESTED = 6


class OutputGuard:
    """The files that a command is about to write, to be checked against those that it reads."""

    def __init__(self, *names: Name) -> None:
        self._existing: dict[tuple[int, int], str] = {}
        seen = set()
        for file in (file for name in names if name for file in _written_files(name)):
            if os.path.exists(file) and not os.path.isfile(file):
                continue
            if os.path.realpath(file) in seen:
                raise InputError(f"{file} is named for two outputs: expected a name for each")
            seen.add(os.path.realpath(file))
            if identity := _identity(file):
                self._existing[identity] = file
        self._identity = functools.cache(_identity)  # most entries of an scp share a few archives
        self._suspects: list[str] = []
        self._watches_result = False

    def protect(self, *inputs: Name) -> None:
        """Refuse an output that is one of `inputs`, or that a pipe among them names or an scp points into."""
        for name in inputs if self._existing else ():
            if isinstance(name, Path):
                self._check_file(str(name))
            elif name:
                self._check(name, 0)

    def protect_source(self, rspecifier: str, table: Iterable[tuple[str, Array]]) -> Iterator[tuple[str, Array]]:
        """Pass on `table`, which is read from `rspecifier`. A pipe need not say what it reads.

        So an output that begins with the same record may be the input, and nothing may change it.
        """
        records = iter(table)
        for key, matrix in records:
            if not _is_plain_archive(rspecifier):
                self._suspects = [file for file in self._existing.values() if _begins_with(file, key, matrix)]
            if self._suspects and not self._watches_result:
                raise _overwrite(self._suspects[0])
            yield key, matrix
            break
        yield from records

    def protect_result(self, results: Iterable[Output]) -> Iterator[Output]:
        """Pass on a command's `results`, unless they differ from an output file that may be the input.

        A model that changes nothing, run twice, finds such a file too. Writing the same again loses nothing.
        """
        self._watches_result = True
        with contextlib.ExitStack() as stack:
            old = None
            for result in results:
                if self._suspects:
                    old = old or stack.enter_context(contextlib.closing(view_matrices(f"ark:{self._suspects[0]}")))
                    (key, before), matrix = next(old, ("", np.empty(0))), result.whole()
                    if key != result.key or before.shape != matrix.shape or not np.allclose(before, matrix, 1e-5, 0):
                        raise _overwrite(self._suspects[0])
                    result = replace(result, blocks=iter([matrix]))
                yield result
            if old and next(old, None):
                raise _overwrite(self._suspects[0])

    def _check(self, name: str, depth: int) -> None:
        """Refuse an output that `name` reads.

        Words of a command are tried as every kind of name, so one that is no name must do no harm.
        """
        if depth > _MOST_NESTED:
            return
        if is_rspecifier(name):
            kinds, _, rxfilename = name.partition(":")
            self._check(rxfilename.strip(), depth + 1)
            if "scp" in kinds:
                self._check_entries(rxfilename.strip(), depth)
        elif name.rstrip().endswith("|"):
            for word in _words(name.rstrip()[:-1]):
                self._check(word.partition("=")[2] if word.startswith("--") else word, depth + 1)
        elif name != "-" or depth <= 1:
            self._check_file("/dev/stdin" if name == "-" else split_offset(split_range(name)[0])[0])

    def _check_entries(self, rxfilename: str, depth: int) -> None:
        """Refuse an output that an scp points into.

        An scp that comes through a pipe is taken to be made from the scp files that the pipe names.
        """
        is_pipe = rxfilename.endswith("|")
        scripts = [word for word in _words(rxfilename[:-1]) if ".scp" in word] if is_pipe else [rxfilename]
        for script in filter(os.path.isfile, scripts):  # a FIFO can be read only once
            with error_context(script), open(script, "rb") as stream:
                for _, line in numbered_lines(stream):
                    key, location = split_key(line)
                    with error_context(f"key {key}"):
                        self._check(location, depth + 2)

    def _check_file(self, file: str) -> None:
        if output := self._existing.get(self._identity(file) or (0, 0)):
            raise _overwrite(output)


def require_table(rspecifier: str) -> None:
    """Refuse a table whose file is missing, before time is spent on a model."""
    name = parse_rspecifier(rspecifier).rxfilename
    if is_file_name(name) and not os.path.exists(split_offset(name)[0]):
        raise InputError(f"{name}: No such file or directory")


def _is_plain_archive(rspecifier: str) -> bool:
    spec = parse_rspecifier(rspecifier)
    return not spec.is_script and os.path.isfile(split_offset(spec.rxfilename)[0]) and is_file_name(spec.rxfilename)


def _overwrite(file: str) -> InputError:
    return InputError(f"{file} is both the input and the output: expected another name")


def _identity(file: str) -> tuple[int, int] | None:
    """A regular file's device and inode; None for anything else."""
    with contextlib.suppress(OSError, ValueError):
        if stat.S_ISREG((status := os.stat(file)).st_mode):
            return status.st_dev, status.st_ino
    return None


def _words(command: str) -> list[str]:
    """A shell command's words and operators, with variables and patterns expanded. Nothing is run."""
    lexer = shlex.shlex(command, posix=True, punctuation_chars=True)
    lexer.whitespace_split, lexer.commenters = True, ""
    try:
        words = [os.path.expanduser(os.path.expandvars(word)) for word in lexer]
    except ValueError:  # a quote is left open
        words = command.split()
    return [match for word in words for match in glob.glob(word) or [word]]


def _written_files(name: str | Path) -> list[str]:
    if isinstance(name, Path):
        return [str(name)]
    if name.startswith("|"):
        words = _words(name[1:])
        redirected = [word for before, word in itertools.pairwise(words) if re.fullmatch(r"&?>\|?", before)]
        # Kaldi's programs take their output last.
        tables = [word for word, after in itertools.pairwise([*words, "|"]) if after in ("|", ";", "&&")]
        return redirected + [file for word in tables if re.match("ark[,:]", word) for file in _written_files(word)]
    if is_rspecifier(name):
        spec = parse_wspecifier(name)
        parts = [spec.archive, spec.script] if spec.archive is not None else []
        return [file for part in parts if part for file in _written_files(part)]
    return [name] if is_file_name(name) else []


def _begins_with(file: str, key: str, matrix: Array) -> bool:
    with contextlib.suppress(InputError), contextlib.closing(view_matrices(f"ark:{file}")) as table:
        for first_key, first in table:
            return first_key == key and bool(first.size) and np.array_equal(first, matrix)
    return False
