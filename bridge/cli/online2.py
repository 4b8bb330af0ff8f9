"""`kaldi-bridge online2-wav-nnet3-latgen-faster`."""

from bridge.dropin.fallback import parse_or_hand_over
from bridge.dropin.online2.options import Online2Options
from bridge.dropin.online2.program import online2
from bridge.kaldi.streams import reserve_stdout

USAGE = """Generate lattices from recordings, with the i-vectors that a decoder would have as their audio arrives.
Usage: online2-wav-nnet3-latgen-faster [options] <model-in> <fst-in> <spk2utt-rspecifier> <wav-rspecifier> \
<lattice-wspecifier>
e.g.: online2-wav-nnet3-latgen-faster --config=conf/online.conf final.mdl HCLG.fst ark:spk2utt scp:wav.scp ark:lat.ark
"""


def run(argv: list[str]) -> None:
    reserve_stdout()
    args, files = parse_or_hand_over(Online2Options, USAGE, argv, range(5, 6))
    online2(argv, args, *files)
