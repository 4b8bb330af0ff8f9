"""Replace the graph's language model with larger ones, by Kaldi's programs."""

import contextlib
import io
import logging
import os
import signal
import subprocess
import threading
from subprocess import PIPE
from typing import cast

from bridge.errors import InputError, error_context
from bridge.kaldi import programs
from bridge.kaldi.objects import ObjectReader
from bridge.kaldi.programs import Command, pipeline
from bridge.kaldi.records import read_key
from bridge.kaldi.text import to_text
from bridge.lattice.lattice import Lattice
from bridge.lattice.reader import read_lattice
from bridge.lattice.writer import lattice_bytes
from bridge.model.folder import Rescoring

log = logging.getLogger(__name__)

_KEY = "segment"
# As in Vosk, a recurrent model takes half of the n-gram model's share, on the best few thousand arcs.
_RNNLM_OPTIONS = ("--lm-scale=0.5", "--max-ngram-order=4", "--lattice-compose-beam=3", "--max-arcs=3000")
_NO_PATH = ("Empty lattice", "Composed lattice has no states")


def rescoring_commands(rescoring: Rescoring, acoustic_scale: float) -> list[Command]:
    """A pipeline from lattices to lattices, whose acoustic costs count `acoustic_scale` times in pruning."""
    old, new = rescoring.old, rescoring.new
    subtract, add, project = map(programs.require, ("lattice-lmrescore", "lattice-lmrescore-const-arpa", "fstproject"))
    # OpenFst 1.8 renamed the option.
    newer, older = (pipeline([project, flag, old]) for flag in ("--project_type=output", "--project_output=true"))
    quiet, tables = "--print-args=false", ["ark:-", "ark,f:-"]
    acceptor = f"( {newer} 2>/dev/null || {older} ) |"
    commands: list[Command] = [
        [subtract, quiet, "--lm-scale=-1", tables[0], acceptor, tables[1]],
        [add, quiet, tables[0], new, tables[1]],
    ]
    if rescoring.rnnlm:
        network, word_features, feature_embedding, config = rescoring.rnnlm
        mix, embed = map(programs.require, ("lattice-lmrescore-kaldi-rnnlm-pruned", "rnnlm-get-word-embedding"))
        embedding = f"{pipeline([embed, quiet, word_features, feature_embedding, '-'])} |"
        options = [*_RNNLM_OPTIONS, f"--config={config}", f"--acoustic-scale={acoustic_scale}", "--use-const-arpa"]
        commands.append([mix, quiet, *options, new, embedding, network, *tables])
    return commands


class Rescorer:
    """Keeps the programs running, since loading a language model takes longer than rescoring. Threads take turns."""

    def __init__(self, rescoring: Rescoring) -> None:
        self._name = f"{rescoring.rnnlm[0]} and {rescoring.new}" if rescoring.rnnlm else str(rescoring.new)
        with error_context(self._name):
            commands = rescoring_commands(rescoring, acoustic_scale=1)
        # When one program ends it takes the others with it, or they would wait for each other.
        self._script = " | ".join(f"{{ {pipeline(command)}; kill -KILL 0; }}" for command in commands)
        self._turn = threading.Lock()
        self._start()

    def rescore(self, lattice: Lattice) -> Lattice:
        """The lattice with the larger models' costs. If they allow none of its paths, it keeps the graph's own."""
        request = f"{_KEY} ".encode() + lattice_bytes(lattice)
        with self._turn:
            try:
                rescored = self._ask(request)
            except InputError:  # a program may have been killed, for want of memory perhaps
                self._stop()
                self._start()
                with error_context(f"rescoring with {self._name} failed"):
                    rescored = self._ask(request)
        if rescored is None:
            log.warning("Keeping a segment's first-pass words, since rescoring with %s leaves it no path", self._name)
        return rescored or lattice

    def close(self) -> None:
        """End the programs."""
        self._stop()

    def _ask(self, request: bytes) -> Lattice | None:
        messages = []
        with contextlib.suppress(BrokenPipeError, ValueError):  # the programs have ended, and their log says why
            self._input.write(request)
            self._input.flush()
        while (word := read_key(self._reader)) is not None:
            if word == _KEY:
                return read_lattice(self._reader)
            messages.append(line := word + " " + to_text(self._reader.stream.readline()).strip())
            if any(message in line for message in _NO_PATH):
                return None
        raise InputError(programs.first_error("\n".join(messages)))

    def _start(self) -> None:
        # Their log shares the output, since they may answer with either.
        self._process = subprocess.Popen(
            ["bash", "-c", self._script], stdin=PIPE, stdout=PIPE, stderr=subprocess.STDOUT, process_group=0
        )
        self._input = cast(io.BufferedWriter, self._process.stdin)
        self._reader = ObjectReader(cast(io.BufferedReader, self._process.stdout))

    def _stop(self) -> None:
        """Closing their input would not do, since a forked child may hold it open."""
        if self._process.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
        with contextlib.suppress(BrokenPipeError), self._process:
            pass
        self._process.wait()
