"""`kaldi-bridge decode`."""

import argparse
import shlex
from pathlib import Path

from bridge.cli.arguments import make_parser, positive
from bridge.cli.device_arguments import add_resource_arguments, resources_from
from bridge.cli.server_arguments import add_access_arguments
from bridge.cli.system_arguments import add_system_arguments, overrides_from
from bridge.client.server_choice import ServerChoice
from bridge.decode.placement import Compute
from bridge.decode.run import decode
from bridge.model.cores import usable_cores
from bridge.model.device import choose_precision
from bridge.rpc.address import ENVIRONMENT_VARIABLE
from bridge.search.options import SEARCH_HELP, SEARCHES


def run(argv: list[str]) -> None:
    args = _parser().parse_args(argv[1:])
    servers = ServerChoice(args.server, choose_precision(args.precision), args.tls_ca, args.token_file, args.insecure)
    compute = Compute(args.nj, args.cmd, servers, resources_from(args))
    overrides = overrides_from(args, is_recipe_decode=not args.like)
    if report := decode(args.model, overrides, args.data, args.out, compute, args.like or "decode"):
        print(report)


def _parser() -> argparse.ArgumentParser:
    parser = make_parser(
        "decode", "kaldi-bridge decode --model exp/dnn --graph exp/dnn/graph --data data/test --out decode"
    )
    add_system_arguments(parser)
    add = parser.add_argument
    add("--data", required=True, type=Path, metavar="DIR", help="has feats.scp or wav.scp, and text for a WER")
    add("--out", required=True, type=Path, metavar="DIR", help="the decode folder to write or resume")
    add("--like", choices=("transcribe", "live"), help="recognise wav.scp as that command does, and score its words")
    add("--ivectors", type=Path, metavar="DIR", help="has ivector_online.scp and ivector_period")
    add("--nj", type=positive(int), default=usable_cores(), metavar="N", help="jobs (default: one a core)")
    add("--cmd", type=shlex.split, default=[], help="a launcher such as 'slurm.pl --mem 4G' (default: run here)")
    add("--server", metavar="ADDR[,ADDR]", help=f"servers to use (default: ${ENVIRONMENT_VARIABLE}, or start one)")
    add("--looped", action="store_true", default=None, help="as for nnet3-compute")
    add("--search", choices=SEARCHES, help=SEARCH_HELP)
    add("--post-decode-acwt", type=positive(float), metavar="X", help="scales the stored lattices' acoustic scores")
    add_resource_arguments(parser)
    add_access_arguments(parser)
    return parser
