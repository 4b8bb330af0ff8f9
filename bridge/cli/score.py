"""`kaldi-bridge score`."""

import argparse
import math
from pathlib import Path
from typing import Any

from bridge.cli.arguments import make_parser, positive
from bridge.scoring.folder import ScoreOptions, score_folder
from bridge.scoring.sweep import PENALTIES, WEIGHTS, settings_of

_MOST_SETTINGS = 10_000


def run(argv: list[str]) -> None:
    parser = make_parser("score", "kaldi-bridge score data/test exp/tdnn/graph exp/tdnn/decode_test")
    parser.add_argument("data", type=Path, metavar="DATA", help="has text, and perhaps utt2spk")
    parser.add_argument("graph", type=Path, metavar="GRAPH", help="a graph or lang folder, with words.txt")
    parser.add_argument("decode", metavar="DECODE", help="has lat.JOB.gz, and gets the results")

    def add(name: str, default: object, text: str, **settings: Any) -> None:
        flags = dict.fromkeys([f"--{name}", f"--{name.replace('-', '_')}"])  # Kaldi's scripts take either
        parser.add_argument(*flags, default=default, help=f"{text} (default: %(default)s)", **settings)

    add("min-lmwt", WEIGHTS[0], "the least language weight", type=positive(int), metavar="N")
    add("max-lmwt", WEIGHTS[-1], "the greatest", type=positive(int), metavar="N")
    add("word-ins-penalty", ",".join(PENALTIES), "costs of a word", type=_penalties, metavar="X,Y")
    add("decode-mbr", "false", "score the words with the fewest expected errors", choices=("true", "false"))
    add("beam", 6.0, "of the paths that count for those words and for confidences", type=positive(float), metavar="X")
    add("stats", "true", "write wer_details and a CTM", choices=("true", "false"))
    add("stage", 0, "1 to start from an earlier run's transcripts; 2 to do nothing", type=int, metavar="N")
    add("iter", "final", "the model beside DECODE, for the CTM", metavar="NAME")
    add("cmd", "run.pl", "accepted; the work is done here")
    # argparse would take a list that starts with a negative penalty for an option.
    words = iter(argv[1:])
    args = parser.parse_args(
        [f"{word}={next(words, '')}" if word.endswith("penalty") and word[0] == "-" else word for word in words]
    )
    if not 0 < (args.max_lmwt - args.min_lmwt + 1) * len(args.word_ins_penalty) <= _MOST_SETTINGS:
        parser.error(f"expected --min-lmwt not to exceed --max-lmwt, and at most {_MOST_SETTINGS} settings")
    settings = settings_of(range(args.min_lmwt, args.max_lmwt + 1), args.word_ins_penalty)
    is_mbr, has_details = args.decode_mbr == "true", args.stats == "true"
    if args.stage <= 1:
        options = ScoreOptions(settings, is_mbr, args.beam, has_details, args.stage == 1, f"{args.iter}.mdl")
        print(score_folder(args.data, args.graph, args.decode, options))


def _penalties(text: str) -> list[str]:
    penalties = list(dict.fromkeys(text.replace(",", " ").split()))
    try:
        if penalties and all(math.isfinite(float(penalty)) for penalty in penalties):
            return penalties
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"expected numbers such as 0.0,0.5, got {text!r}")
