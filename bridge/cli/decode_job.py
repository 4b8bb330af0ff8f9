"""`kaldi-bridge decode-job`, which `decode` runs for each share of a data folder's audio."""

import argparse
from contextlib import ExitStack
from pathlib import Path

from bridge.allocator import reuse_message_memory
from bridge.cli.system_arguments import add_system_arguments, overrides_from
from bridge.decode.audio_job import run_job
from bridge.dropin.network import find_forwarder
from bridge.dropin.options import NetworkOptions
from bridge.kaldi.options import parse_arguments
from bridge.kaldi.streams import reserve_stdout
from bridge.recognition.stream import POLICIES
from bridge.system.system import System


def run(argv: list[str]) -> None:
    reserve_stdout()
    parser = argparse.ArgumentParser("kaldi-bridge decode-job", description=__doc__, allow_abbrev=False)
    add_system_arguments(parser)
    parser.add_argument("--looped", action="store_true", default=None)
    parser.add_argument("--like", choices=POLICIES, required=True)
    parser.add_argument("--tables", type=Path, required=True)
    parser.add_argument("--stored-scale", type=float, required=True)
    args, others = parser.parse_known_args(argv[1:])
    # The others say where the network runs, as they do for nnet3-latgen-faster.
    placement = parse_arguments(NetworkOptions, others)[0]
    overrides = overrides_from(args, is_recipe_decode=args.like == "decode")
    reuse_message_memory()
    with ExitStack() as stack:
        system = System.open(args.model, overrides, lambda *model: find_forwarder(stack, placement, *model), stack)
        run_job(system, args.like, args.tables, args.stored_scale)
