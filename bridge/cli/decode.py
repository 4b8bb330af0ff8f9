"""`kaldi-bridge decode`."""

import argparse
import shlex
from dataclasses import fields
from pathlib import Path
from typing import Any

from bridge.cli.arguments import make_parser, positive
from bridge.cli.device_arguments import add_resource_arguments, resources_from
from bridge.cli.server_arguments import add_access_arguments
from bridge.client.server_choice import ServerChoice
from bridge.decode.discovery import DecodeOverrides
from bridge.decode.placement import Compute
from bridge.decode.run import decode
from bridge.decode.setup import RecipeBeams
from bridge.kaldi.options import flag_of
from bridge.model.device import usable_cores
from bridge.rpc.address import ENVIRONMENT_VARIABLE
from bridge.search.options import SEARCH_HELP, SEARCHES

_CHUNK_OPTIONS = (
    *("frames_per_chunk", "extra_left_context", "extra_right_context"),
    *("extra_left_context_initial", "extra_right_context_final"),
)


def run(argv: list[str]) -> None:
    args = _parser().parse_args(argv[1:])
    servers = ServerChoice(args.server, args.precision, args.tls_ca, args.token_file, args.insecure)
    compute = Compute(args.nj, args.cmd, servers, resources_from(args))
    if report := decode(args.model, _overrides(args), args.out, compute, trust_tokens=args.trust_tokens):
        print(report)


def _parser() -> argparse.ArgumentParser:
    parser = make_parser(
        "decode", "kaldi-bridge decode --model exp/dnn --graph exp/dnn/graph --data data/test --out decode"
    )
    add = parser.add_argument
    add("--model", required=True, type=Path, help="an experiment folder, or a model file in one")
    add("--graph", required=True, type=Path, metavar="DIR", help="has HCLG.fst and words.txt")
    add("--data", required=True, type=Path, metavar="DIR", help="has feats.scp or wav.scp, and text for a WER")
    add("--out", required=True, type=Path, metavar="DIR", help="the decode folder to write or resume")
    add("--ivectors", type=Path, metavar="DIR", help="has ivector_online.scp and ivector_period")
    add("--nj", type=positive(int), default=usable_cores(), metavar="N", help="jobs (default: one a core)")
    add("--cmd", type=shlex.split, default=[], help="a launcher such as 'slurm.pl --mem 4G' (default: run here)")
    add("--server", metavar="ADDR[,ADDR]", help=f"servers to use (default: ${ENVIRONMENT_VARIABLE}, or start one)")
    add("--frame-shift", type=positive(float), metavar="S", help="seconds an output frame (default: the model's)")
    add("--trust-tokens", action="store_true", help="do not test a CTC graph's tokens against the model's output")
    add_resource_arguments(parser)
    add_access_arguments(parser)
    add = parser.add_argument_group("instead of what the model's folder has (empty for none)").add_argument
    add("--srcdir", type=Path, metavar="DIR", help="the experiment folder, for a model kept elsewhere")
    add("--transition-model", type=Path, metavar="FILE")
    add("--feature-transform", metavar="FILE")
    add("--class-frame-counts", metavar="FILE")
    add = parser.add_argument_group("nnet3 models (as for nnet3-compute)").add_argument
    add("--frame-subsampling-factor", type=positive(int), metavar="N")
    for name in _CHUNK_OPTIONS:
        add(flag_of(name), type=int, metavar="N")
    add("--looped", action="store_true", default=None)
    add = parser.add_argument_group("search (the defaults are those of Kaldi's recipes for such a model)").add_argument
    add("--search", choices=SEARCHES, help=SEARCH_HELP)
    for name, default in vars(RecipeBeams()).items():
        add(flag_of(name), type=positive(type(default)), metavar="X")
    return parser


def _overrides(args: argparse.Namespace) -> DecodeOverrides:
    def given(*names: str) -> dict[str, Any]:
        return {name: value for name, value in vars(args).items() if name in names and value is not None}

    return DecodeOverrides(
        **given(*(field.name for field in fields(DecodeOverrides))),
        beams=given(*vars(RecipeBeams())),
        chunks=given(*_CHUNK_OPTIONS, "looped"),
    )
