"""`kaldi-bridge nnet3-latgen-faster`, also under its -parallel, -batch, -looped and -lookahead names."""

from bridge.dropin.fallback import parse_or_hand_over
from bridge.dropin.nnet3_latgen_faster import nnet3_latgen_faster
from bridge.dropin.options import BatchLatgenOptions, LatgenOptions, LoopedLatgenOptions
from bridge.kaldi.streams import reserve_stdout

USAGE = """Generate lattices with an nnet3, nnet1 or ONNX model.
Usage: nnet3-latgen-faster [options] <model-in> <fst-in|fsts-rspecifier> <features-rspecifier> \
<lattice-wspecifier> [ <words-wspecifier> [<alignments-wspecifier>] ]
e.g.: nnet3-latgen-faster --frame-subsampling-factor=3 --acoustic-scale=1.0 final.mdl HCLG.fst \
scp:feats.scp ark:lat.ark
"""
LOOKAHEAD_USAGE = """Generate lattices with a graph that is composed during the search.
Usage: nnet3-latgen-faster-lookahead [options] <model-in> <hcl-fst-in> <g-fst-in> <disambig-syms> \
<features-rspecifier> <lattice-wspecifier> [ <words-wspecifier> [<alignments-wspecifier>] ]
e.g.: nnet3-latgen-faster-lookahead --frame-subsampling-factor=3 --acoustic-scale=1.0 final.mdl HCLr.fst Gr.fst \
disambig_tid.int scp:feats.scp ark:lat.ark
"""


def run(argv: list[str]) -> None:
    reserve_stdout()
    cls = BatchLatgenOptions if "-batch" in argv[0] else LoopedLatgenOptions if "-looped" in argv[0] else LatgenOptions
    usage, parts = (LOOKAHEAD_USAGE, 3) if argv[0].endswith("-lookahead") else (USAGE, 1)
    args, (model, *files) = parse_or_hand_over(cls, usage, argv, range(parts + 3, parts + 6))
    nnet3_latgen_faster(argv, args, model, files[:parts], *files[parts:])
