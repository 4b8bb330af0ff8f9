"""`kaldi-bridge gmm-latgen-faster`, also under its -parallel name."""

from bridge.dropin.fallback import parse_or_hand_over
from bridge.dropin.latgen_faster import latgen_faster
from bridge.dropin.options import DecoderOptions
from bridge.kaldi.streams import reserve_stdout

USAGE = """Generate lattices with a model of Gaussian mixtures.
Usage: gmm-latgen-faster [options] <model-in> <fst-in|fsts-rspecifier> <features-rspecifier> \
<lattice-wspecifier> [ <words-wspecifier> [<alignments-wspecifier>] ]
e.g.: gmm-latgen-faster --acoustic-scale=0.083333 final.mdl HCLG.fst scp:feats.scp ark:lat.ark
"""


def run(argv: list[str]) -> None:
    reserve_stdout()
    args, files = parse_or_hand_over(DecoderOptions, USAGE, argv, range(4, 7))
    latgen_faster(args, *files, is_gmm=True)
