"""`kaldi-bridge rescore-job SCALE OLD NEW [RNNLM...]`, with which `decode` rescores the lattices of a pipeline."""

from pathlib import Path

from bridge.errors import error_context
from bridge.kaldi.readers import read_objects
from bridge.kaldi.streams import reserve_stdout
from bridge.kaldi.writers import open_writer
from bridge.lattice.reader import read_lattice
from bridge.lattice.writer import encode_lattice
from bridge.lm.rescoring import Rescorer
from bridge.model.folder import Rescoring


def run(argv: list[str]) -> None:
    reserve_stdout()
    acoustic_scale, (old, new, *rnnlm) = float(argv[1]), map(Path, argv[2:])
    rescorer = Rescorer(Rescoring(old, new, tuple(rnnlm)))
    with open_writer("ark:-") as write:
        for key, lattice in read_objects("ark:-", read_lattice):
            lattice.arcs["acoustic"] *= acoustic_scale
            with error_context(f"utterance {key}"):
                rescored = rescorer.rescore(lattice)
            rescored.remove_acoustic_scale(acoustic_scale)
            write.encoded(key, encode_lattice(rescored, compact=True, binary=True))
