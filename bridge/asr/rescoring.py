"""Replace the graph's language model with a larger one, by Kaldi's programs."""

import contextlib
import io
import subprocess
import threading
from pathlib import Path
from typing import cast

from bridge.errors import BridgeError, error_context
from bridge.kaldi import programs
from bridge.kaldi.programs import Command, pipeline
from bridge.search.lattice import Lattice
from bridge.search.lattice_format import encode_lattice
from bridge.search.lattice_reader import LatticeReader

_KEY = "segment"


def rescoring_commands(old: Path, new: Path) -> list[Command]:
    """A pipeline from lattices to lattices, which subtracts the model `old` and adds `new`."""
    subtract, add, project = map(programs.require, ("lattice-lmrescore", "lattice-lmrescore-const-arpa", "fstproject"))
    # OpenFst 1.8 renamed the option.
    newer, older = (pipeline([project, flag, old]) for flag in ("--project_type=output", "--project_output=true"))
    quiet, tables = "--print-args=false", ["ark:-", "ark,f:-"]
    acceptor = f"( {newer} 2>/dev/null || {older} ) |"
    return [[subtract, quiet, "--lm-scale=-1", "ark:-", acceptor, "ark,f:-"], [add, quiet, tables[0], new, tables[1]]]


class Rescorer:
    """Keeps the programs running, since loading a language model takes longer than rescoring. Threads take turns."""

    def __init__(self, old: Path, new: Path) -> None:
        with error_context(str(new)):
            self._name, command = new, ["bash", "-c", pipeline(*rescoring_commands(old, new))]
        # The programs end when their input does. Their log shares the output, since they may answer with either.
        self._process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, process_group=0
        )
        self._input = cast(io.BufferedWriter, self._process.stdin)
        self._reader = LatticeReader(cast(io.BufferedReader, self._process.stdout))
        self._turn = threading.Lock()

    def rescore(self, lattice: Lattice) -> Lattice:
        """The lattice with the larger model's costs."""
        encoded, log = encode_lattice(lattice, compact=True, binary=True), []
        with self._turn:
            with contextlib.suppress(BrokenPipeError, ValueError):  # the programs have ended, and their log says why
                self._input.write(b"".join([_KEY.encode(), b" ", encoded.head, *encoded.parts]))
                self._input.flush()
            while (word := self._reader.text_until(b" ")) is not None:
                if word == _KEY:
                    return self._reader.lattice()
                log.append(line := word + " " + (self._reader.text_until(b"\n") or ""))
                if "Empty lattice" in line:
                    raise BridgeError(f"rescoring with {self._name} leaves no path: expected the graph's own words")
                if not line.startswith(("LOG", "WARNING")):
                    self._end_input()
        raise BridgeError(f"rescoring with {self._name} failed: {programs.first_error(chr(10).join(log))}")

    def close(self) -> None:
        """End the programs."""
        self._end_input()
        with self._process:
            pass

    def _end_input(self) -> None:
        with contextlib.suppress(BrokenPipeError):
            self._input.close()
