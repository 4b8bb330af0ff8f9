"""`kaldi-bridge nnet3-compute`, also under the name nnet3-compute-batch."""

from bridge.dropin.fallback import parse_or_hand_over
from bridge.dropin.nnet3_compute import nnet3_compute
from bridge.dropin.options import Nnet3ComputeOptions
from bridge.kaldi.streams import reserve_stdout

USAGE = """Propagate features through a network, given as an nnet3 or ONNX file, and write its output.
Usage: nnet3-compute [options] <model-in> <features-rspecifier> <matrix-wspecifier>
e.g.: nnet3-compute --frame-subsampling-factor=3 final.mdl scp:feats.scp ark:output.ark
"""


def run(argv: list[str]) -> None:
    reserve_stdout()
    args, files = parse_or_hand_over(Nnet3ComputeOptions, USAGE, argv, range(3, 4))
    nnet3_compute(argv, args, *files)
