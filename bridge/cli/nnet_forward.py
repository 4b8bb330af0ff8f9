"""`kaldi-bridge nnet-forward`."""

import logging
import time
from contextlib import closing
from dataclasses import dataclass

import numpy as np

from bridge.cli.standing_in import BridgeOptions, check_tables, hand_over, open_forwarder
from bridge.engine.request import Forwarder, Options, Utterance
from bridge.errors import InputError, UnsupportedModelError
from bridge.frames.priors import DISABLED, log_priors
from bridge.kaldi.log import verbose_level
from bridge.kaldi.objects import open_object
from bridge.kaldi.options import option, parse_command_line
from bridge.kaldi.readers import read_matrices
from bridge.kaldi.streams import reserve_stdout
from bridge.kaldi.writers import open_writer
from bridge.model.source import open_source

log = logging.getLogger(__name__)

USAGE = """Perform forward pass through a neural network, given as an nnet1 or ONNX file.
Usage: nnet-forward [options] <model-in> <feature-rspecifier> <feature-wspecifier>
e.g.: nnet-forward --feature-transform=final.feature_transform final.nnet ark:input.ark ark:output.ark
"""


@dataclass
class Arguments(BridgeOptions):
    feature_transform: str = option("", "Feature transform in front of the network (in nnet1 format)")
    no_softmax: bool = option(False, "Skip the final softmax, if there is one; this decodes as its log does")
    apply_log: bool = option(False, "Take the log of the output")
    class_frame_counts: str = option("", "Vector of pdf counts, whose log-priors are subtracted")
    prior_scale: float = option(1.0, "Scale on the log-priors")
    prior_floor: float = option(1e-10, "A pdf whose prior is under this is disabled")
    use_gpu: str = option("no", "yes|no|optional|wait; with a server, the server's device decides")


def run(argv: list[str]) -> None:
    reserve_stdout()
    args, (model, rspecifier, wspecifier) = parse_command_line(Arguments, USAGE, argv, range(3, 4))
    check_tables(rspecifier, wspecifier)
    options = Options(no_softmax=args.no_softmax, apply_log=args.apply_log, log_priors=_read_priors(args))
    with open_source(model, args.feature_transform) as source:
        try:
            with open_forwarder(source, args, args.use_gpu) as forwarder:
                _forward(forwarder, options, rspecifier, wspecifier)
        except UnsupportedModelError as error:
            hand_over(argv, source, error)


def _read_priors(args: Arguments) -> np.typing.NDArray[np.float32] | None:
    if not args.class_frame_counts:
        return None
    log.info("Computing pdf-priors from : %s", args.class_frame_counts)
    with open_object(args.class_frame_counts) as reader:
        priors = log_priors(reader.array(1), args.prior_floor)
    log.info(
        "Floored %d pdf-priors (hard-set to %g, which disables them)", (priors == DISABLED).sum(), DISABLED
    )
    return np.float32(args.prior_scale) * priors


def _forward(forwarder: Forwarder, options: Options, rspecifier: str, wspecifier: str) -> None:
    done = frames = 0
    start = time.monotonic()
    utterances = (Utterance(key, features) for key, features in read_matrices(rspecifier))
    with open_writer(wspecifier) as write, closing(forwarder.forward(utterances, options)) as results:
        for key, output in results:
            write(key, output)
            done, frames = done + 1, frames + len(output)
            log.log(verbose_level(2), "Processed utterance %d, %s, %dfrm", done, key, len(output))
            if done % 100 == 0:
                rate = frames / (time.monotonic() - start)
                log.log(verbose_level(1), "After %d utterances: %g frames per second.", done, rate)
    seconds = time.monotonic() - start
    log.info("Done %d files in %gmin, (fps %g)", done, seconds / 60, frames / seconds)
    if not done:
        raise InputError(f"{rspecifier}: expected at least one utterance")
