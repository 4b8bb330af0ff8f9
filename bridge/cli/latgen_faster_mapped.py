"""`kaldi-bridge latgen-faster-mapped`, also under its -parallel name."""

from bridge.dropin.fallback import parse_or_hand_over
from bridge.dropin.latgen_faster import latgen_faster
from bridge.dropin.options import DecoderOptions
from bridge.kaldi.streams import reserve_stdout

USAGE = """Generate lattices from matrices of log-likelihoods. Of the model, only the transition model is read.
Usage: latgen-faster-mapped [options] <model-in> <fst-in|fsts-rspecifier> <loglikes-rspecifier> \
<lattice-wspecifier> [ <words-wspecifier> [<alignments-wspecifier>] ]
e.g.: latgen-faster-mapped --acoustic-scale=0.1 final.mdl HCLG.fst ark:scores.ark ark:lat.ark
"""


def run(argv: list[str]) -> None:
    reserve_stdout()
    args, files = parse_or_hand_over(DecoderOptions, USAGE, argv, range(4, 7))
    latgen_faster(args, *files, is_gmm=False)
