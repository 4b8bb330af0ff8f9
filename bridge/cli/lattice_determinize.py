"""`kaldi-bridge lattice-determinize-non-compact`."""

from bridge.dropin.fallback import parse_or_hand_over
from bridge.dropin.lattice_programs import NonCompactOptions, lattice_determinize_non_compact
from bridge.kaldi.streams import reserve_stdout

USAGE = """Keep one path for each word sequence, with each frame's acoustic cost still on its own arc.
Usage: lattice-determinize-non-compact [options] <lattice-rspecifier> <lattice-wspecifier>
e.g.: lattice-determinize-non-compact --acoustic-scale=0.1 --prune=true --beam=7 ark:in.lats ark:out.lats
"""


def run(argv: list[str]) -> None:
    reserve_stdout()
    args, files = parse_or_hand_over(NonCompactOptions, USAGE, argv, range(2, 3))
    lattice_determinize_non_compact(args, *files)
