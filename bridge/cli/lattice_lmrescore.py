"""`kaldi-bridge lattice-lmrescore`, also under its -const-arpa name."""

from bridge.dropin.fallback import parse_or_hand_over
from bridge.dropin.lattice_programs import RescoreOptions, lattice_lmrescore
from bridge.kaldi.streams import reserve_stdout

USAGE = """Add a language model's costs to lattices. The model is an FST, or for -const-arpa a const ARPA file.
Usage: lattice-lmrescore[-const-arpa] [options] <lattice-rspecifier> <model-in> <lattice-wspecifier>
e.g.: lattice-lmrescore --lm-scale=-1 ark:in.lats 'fstproject --project_output=true G.fst |' ark:out.lats
"""


def run(argv: list[str]) -> None:
    reserve_stdout()
    args, files = parse_or_hand_over(RescoreOptions, USAGE, argv, range(3, 4))
    lattice_lmrescore(argv, args, *files)
