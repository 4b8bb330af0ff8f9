"""`kaldi-bridge import`."""

import argparse
import re
from pathlib import Path
from typing import get_args

from bridge.cli.arguments import make_parser, positive
from bridge.engine.verify import TOLERANCE, largest_difference
from bridge.errors import BridgeError
from bridge.importer.foreign.declarations import LAYOUTS, OUTPUT_LAYOUTS
from bridge.importer.import_file import import_file
from bridge.kaldi.cmvn import read_global_cmvn
from bridge.kaldi.tokens import read_tokens
from bridge.model.description import LengthsForm, Toolkit, WaveformScale
from bridge.model.import_options import ImportOptions
from bridge.model.source import ModelSource
from bridge.overwrites import OutputGuard


def run(argv: list[str]) -> None:
    args = _parser().parse_args(argv[1:])

    def verify(source: ModelSource, content: bytes) -> None:
        print(f"largest difference from Kaldi: {(difference := largest_difference(source, content)):.3g}")
        if not difference <= TOLERANCE:
            raise BridgeError(f"{args.out} is not written: expected a difference of at most {TOLERANCE}")

    OutputGuard(args.out).protect(args.tokens, args.global_cmvn)
    import_file(args.model, args.feature_transform, _import_options(args), args.out, verify if args.verify else None)


def _import_options(args: argparse.Namespace) -> ImportOptions:
    shift, scale = read_global_cmvn(args.global_cmvn) if args.global_cmvn else ((), ())
    same_name = {name: value for name, value in vars(args).items() if name in ImportOptions.__dataclass_fields__}
    same_name["tokens"] = read_tokens(args.tokens) if args.tokens else ()
    return ImportOptions(**same_name, subsampling=args.frame_subsampling_factor or 0, shift=shift, scale=scale)


def _parser() -> argparse.ArgumentParser:
    parser = make_parser("import", "kaldi-bridge import exp/chain chain.onnx --verify")
    add = parser.add_argument
    add("model", metavar="MODEL", help="a Kaldi or ONNX model, or an experiment folder")
    add("out", metavar="OUT.onnx", type=Path)
    add("--output", "--output-node", default="", metavar="NAME", help="the nnet3 or ONNX output to use")
    add("--tokens", type=Path, metavar="FILE", help="a CTC model's tokens, as for mkgraph")
    add("--frame-shift", type=positive(float), default=0.0, metavar="S", help="seconds an output frame")
    add = parser.add_argument_group("in front of the network, in this order").add_argument
    add("--feature-transform", metavar="FILE", help="an nnet1 transform")
    add("--global-cmvn", metavar="STATS", help="normalise mean and variance by compute-cmvn-stats' matrix")
    add("--splice", type=_offsets, default=(), metavar="LEFT[,RIGHT]", help="frames of context to splice")
    add = parser.add_argument_group("Kaldi models").add_argument
    add("--verify", action="store_true", help="compare with Kaldi's program, and print the largest difference")
    add("--frame-subsampling-factor", type=positive(int), metavar="N", help="nnet3 (default: the folder's, or 1)")
    add("--looped", action="store_true", help="nnet3: take an i-vector for every frame, for --looped")
    add = parser.add_argument_group("ONNX models, where `info` cannot tell").add_argument
    add("--layout", default="", type=str.upper, choices=("", *LAYOUTS), metavar="|".join(LAYOUTS), help="input axes")
    add("--output-layout", default="", type=str.upper, choices=("", *OUTPUT_LAYOUTS), metavar="|".join(OUTPUT_LAYOUTS))
    add("--input-dim", type=positive(int), default=0, metavar="D", help="the size of a frame")
    add("--lengths-form", choices=get_args(LengthsForm), help="what the second input holds")
    add("--sample-rate", type=positive(int), default=0, metavar="HZ", help="for a model that takes a waveform")
    add("--waveform-scale", choices=get_args(WaveformScale), help="-1 to 1, unit variance, or 16-bit range")
    add("--features", choices=get_args(Toolkit), help="whose features it takes, for decoding from audio")
    return parser


def _offsets(text: str) -> tuple[int, ...]:
    if not (found := re.fullmatch(r"([0-9]{1,4})(?:,([0-9]{1,4}))?", text)):
        raise argparse.ArgumentTypeError(f"expected counts of frames such as 5 or 5,3, got {text}")
    return tuple(range(-int(found[1]), int(found[2] or found[1]) + 1))
