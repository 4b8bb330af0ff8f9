"""`kaldi-bridge nnet3-latgen-faster`, also under its -parallel and -batch names."""

from bridge.dropin.fallback import parse_or_hand_over
from bridge.dropin.nnet3_latgen_faster import nnet3_latgen_faster
from bridge.dropin.options import BatchLatgenOptions, LatgenOptions
from bridge.kaldi.streams import reserve_stdout

USAGE = """Generate lattices with an nnet3, nnet1 or ONNX model.
Usage: nnet3-latgen-faster [options] <model-in> <fst-in|fsts-rspecifier> <features-rspecifier> \
<lattice-wspecifier> [ <words-wspecifier> [<alignments-wspecifier>] ]
e.g.: nnet3-latgen-faster --frame-subsampling-factor=3 --acoustic-scale=1.0 final.mdl HCLG.fst \
scp:feats.scp ark:lat.ark
"""


def run(argv: list[str]) -> None:
    reserve_stdout()
    cls = BatchLatgenOptions if argv[0].endswith("-batch") else LatgenOptions
    args, files = parse_or_hand_over(cls, USAGE, argv, range(4, 7))
    nnet3_latgen_faster(argv, args, *files)
