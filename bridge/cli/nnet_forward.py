"""`kaldi-bridge nnet-forward`."""

from bridge.dropin.fallback import parse_or_hand_over
from bridge.dropin.nnet_forward import nnet_forward
from bridge.dropin.options import NnetForwardOptions
from bridge.kaldi.streams import reserve_stdout

USAGE = """Perform forward pass through a neural network, given as an nnet1 or ONNX file.
Usage: nnet-forward [options] <model-in> <feature-rspecifier> <feature-wspecifier>
e.g.: nnet-forward --feature-transform=final.feature_transform final.nnet ark:input.ark ark:output.ark
"""


def run(argv: list[str]) -> None:
    reserve_stdout()
    args, files = parse_or_hand_over(NnetForwardOptions, USAGE, argv, range(3, 4))
    nnet_forward(argv, args, *files)
