"""`kaldi-bridge nnet3-align-compiled`."""

from bridge.dropin.fallback import hand_over, parse_or_hand_over
from bridge.dropin.nnet3_align_compiled import AlignOptions, nnet3_align_compiled
from bridge.errors import InputError
from bridge.kaldi.streams import reserve_stdout

USAGE = """Align features with their training graphs, by an nnet3, nnet1 or ONNX model.
Usage: nnet3-align-compiled [options] <model-in> <graphs-rspecifier> <features-rspecifier> <alignments-wspecifier> \
[<scores-wspecifier>]
e.g.: nnet3-align-compiled --beam=10 --retry-beam=40 final.mdl ark:graphs.fsts scp:feats.scp ark:ali.ark
"""


def run(argv: list[str]) -> None:
    reserve_stdout()
    args, files = parse_or_hand_over(AlignOptions, USAGE, argv, range(4, 6))
    if args.careful:
        hand_over(argv, args, [], InputError("only Kaldi's program has --careful"))
    nnet3_align_compiled(argv, args, *files)
