"""Replace the graph's language model with larger ones, by Kaldi's programs."""

import contextlib
import io
import subprocess
import threading
from typing import cast

from bridge.errors import BridgeError, error_context
from bridge.kaldi import programs
from bridge.kaldi.programs import Command, pipeline
from bridge.model.folder import Rescoring
from bridge.search.lattice import Lattice
from bridge.search.lattice_format import encode_lattice
from bridge.search.lattice_reader import LatticeReader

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
            command = ["bash", "-c", pipeline(*rescoring_commands(rescoring, acoustic_scale=1))]
        # The programs end when their input does. Their log shares the output, since they may answer with either.
        self._process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, process_group=0
        )
        self._input = cast(io.BufferedWriter, self._process.stdin)
        self._reader = LatticeReader(cast(io.BufferedReader, self._process.stdout))
        self._turn = threading.Lock()

    def rescore(self, lattice: Lattice) -> Lattice:
        """The lattice with the larger models' costs."""
        encoded, log = encode_lattice(lattice, compact=True, binary=True), []
        with self._turn:
            with contextlib.suppress(BrokenPipeError, ValueError):  # the programs have ended, and their log says why
                self._input.write(b"".join([_KEY.encode(), b" ", encoded.head, *encoded.parts]))
                self._input.flush()
            while (word := self._reader.text_until(b" ")) is not None:
                if word == _KEY:
                    return self._reader.lattice()
                log.append(line := word + " " + (self._reader.text_until(b"\n") or ""))
                if any(message in line for message in _NO_PATH):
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
