"""The options that say where a server runs its models."""

import argparse
from typing import get_args

from bridge.cli.arguments import BATCH_FRAMES_HELP, positive
from bridge.engine.engine import Resources
from bridge.model.device import Precision, choose_device


def add_resource_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare them."""
    add = parser.add_argument_group("where the model runs").add_argument
    add("--device", default="auto", help="auto (a GPU if there is one), cpu, cuda or cuda:N")
    add("--threads", type=int, default=0, metavar="N", help="default: every usable core")
    add("--precision", choices=get_args(Precision), help="default: float32, which gives Kaldi's numbers")
    add("--batch-frames", type=int, default=0, metavar="N", help=BATCH_FRAMES_HELP)
    add(
        "--max-seconds",
        type=positive(float),
        default=0,
        metavar="S",
        help="longest utterance (4 hours; 180 with attention)",
    )


def resources_from(args: argparse.Namespace) -> Resources:
    """Act on them."""
    return Resources(
        choose_device(args.device), args.threads, args.batch_frames, args.precision or "float32", True, args.max_seconds
    )
