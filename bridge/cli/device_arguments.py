"""The arguments that say where `serve` and `decode` run a model."""

import argparse
from typing import TYPE_CHECKING, get_args

from bridge.cli.arguments import positive
from bridge.dropin.options import BATCH_FRAMES_HELP
from bridge.model.device import Precision, choose_precision

if TYPE_CHECKING:
    from bridge.engine.engine import EngineResources


def add_resource_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare --device, --threads, --precision and the limits on batches and utterances."""
    add = parser.add_argument_group("where the model runs").add_argument
    add("--device", default="auto", help="auto (a GPU if there is one), cpu, cuda, cuda:all, cuda:0 or cuda:0,cuda:1")
    add("--threads", type=int, default=0, metavar="N", help="default: every usable core")
    add("--precision", choices=get_args(Precision), help="default: $KALDI_BRIDGE_PRECISION, or float32 as in Kaldi")
    add("--batch-frames", type=int, default=0, metavar="N", help=BATCH_FRAMES_HELP)
    add(
        "--max-seconds",
        type=positive(float),
        default=0,
        metavar="S",
        help="longest utterance (4 hours; 180 with attention)",
    )


def resources_from(args: argparse.Namespace) -> "EngineResources":
    """What the arguments of `add_resource_arguments` ask for."""
    from bridge.engine.engine import EngineResources  # a client of a server has no need of onnxruntime

    precision = choose_precision(args.precision) or "float32"
    return EngineResources(
        args.device, args.threads, args.batch_frames, precision, True, args.max_seconds, owns_process=True
    )
