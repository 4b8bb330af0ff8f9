"""`kaldi-bridge import`."""

import argparse
import functools
import logging
import operator
import os
import re
import stat
from dataclasses import replace
from pathlib import Path
from typing import get_args

import numpy as np

from bridge.cli.arguments import make_parser, positive
from bridge.decode.verifying import TOLERANCE, largest_difference
from bridge.errors import BridgeError, InputError
from bridge.files import replace_file
from bridge.importer.convert import convert
from bridge.importer.foreign.declared import LAYOUTS, OUTPUT_LAYOUTS
from bridge.kaldi.objects import open_object
from bridge.kaldi.tokens import read_tokens
from bridge.model.description import LengthsForm, WaveformScale
from bridge.model.folder import ModelFiles
from bridge.model.settings import Settings
from bridge.model.source import open_source
from bridge.overwrites import Outputs

log = logging.getLogger(__name__)

_VARIANCE_FLOOR = 1e-20


def run(argv: list[str]) -> None:
    args = _parser().parse_args(argv[1:])
    files = ModelFiles.find(args.model, args.feature_transform)
    guard = Outputs(args.out)
    guard.protect(files.network, files.transform, args.tokens, args.global_cmvn)
    guard.protect(*files.folder.parts if files.folder else [])
    is_folder = os.path.isdir(args.model)
    guard.protect(*(path for path in Path(args.model).rglob("*") if path.suffix != ".onnx") if is_folder else [])
    with open_source(files.network, files.transform) as source:
        guard.protect(*source.network.data_files)
        recorded = files.subsampling if is_folder and source.network.format == "nnet3" else 0
        source = replace(source, settings=_settings(args, args.frame_subsampling_factor or recorded))
        content = convert(source)
        if args.verify:
            difference = largest_difference(source, content)
            print(f"largest difference from Kaldi: {difference:.3g}")
            if not difference <= TOLERANCE:
                raise BridgeError(f"{args.out} is not written: expected a difference of at most {TOLERANCE}")
    # It holds all that its sources do, so it is no more readable than they are.
    sources = [*(file.path for file in (source.network, source.transform) if file), *source.network.data_files]
    modes = (path.stat().st_mode | stat.S_IWUSR for path in sources if path)
    replace_file(args.out, content, functools.reduce(operator.and_, modes, 0o666))
    log.info("Imported %s as %s", source.name, args.out)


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
    return parser


def _offsets(text: str) -> tuple[int, ...]:
    if not (found := re.fullmatch(r"([0-9]{1,4})(?:,([0-9]{1,4}))?", text)):
        raise argparse.ArgumentTypeError(f"expected counts of frames such as 5 or 5,3, got {text}")
    return tuple(range(-int(found[1]), int(found[2] or found[1]) + 1))


def _settings(args: argparse.Namespace, factor: int) -> Settings:
    shift, scale = _read_cmvn(args.global_cmvn) if args.global_cmvn else ((), ())
    same_name = {name: value for name, value in vars(args).items() if name in Settings.__dataclass_fields__}
    same_name["tokens"] = read_tokens(args.tokens) if args.tokens else ()
    return Settings(**same_name, subsampling=factor * (factor > 1), shift=shift, scale=scale)


def _read_cmvn(rxfilename: str) -> tuple[tuple[float, ...], tuple[float, ...]]:
    with open_object(rxfilename) as reader:
        stats = reader.array(2).astype(np.float64)
        if len(stats) != 2 or stats.shape[1] < 2 or not np.isfinite(stats).all() or stats[0, -1] <= 0:
            raise InputError(f"expected CMVN statistics (2 rows, the first ending in a count), found {stats.shape}")
    mean, square = stats[:, :-1] / stats[0, -1]
    return tuple((-mean).tolist()), tuple((np.maximum(square - mean**2, _VARIANCE_FLOOR) ** -0.5).tolist())
