"""`kaldi-bridge nnet-forward`."""

import functools
import logging
import time
from dataclasses import dataclass

from bridge.cli.standing_in import BridgeOptions, open_forwarder
from bridge.cli.streaming import read_inputs, write_outputs
from bridge.dropin.fallback import parse_or_hand_over
from bridge.dropin.guard import guard_inputs
from bridge.dropin.priors import PRIOR_FLOOR, read_log_priors
from bridge.engine.request import Output
from bridge.errors import InputError
from bridge.kaldi.log import verbose_level
from bridge.kaldi.options import option
from bridge.kaldi.streams import reserve_stdout
from bridge.kaldi.writers import Write, open_writer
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
    prior_floor: float = option(PRIOR_FLOOR, "A pdf whose prior is under this is disabled")


def run(argv: list[str]) -> None:
    reserve_stdout()
    args, (model, rspecifier, wspecifier) = parse_or_hand_over(Arguments, USAGE, argv, range(3, 4))
    guard = guard_inputs([wspecifier], model, rspecifier, args)
    options = args.request(
        frame_subsampling_factor=1,
        log_priors=read_log_priors(args.class_frame_counts, args.prior_scale, args.prior_floor),
    )
    with (
        open_source(model, args.feature_transform) as source,
        open_forwarder(argv, args, source, options, guard) as forwarder,
    ):
        progress = _Progress()
        with open_writer(wspecifier) as write:
            utterances = read_inputs(rspecifier, args, forwarder, guard)
            write_outputs(forwarder, utterances, options, args, functools.partial(progress.write, write))
    seconds = time.monotonic() - progress.start
    log.info("Done %d files in %gmin, (fps %g)", progress.done, seconds / 60, progress.frames / seconds)
    if not progress.done:
        raise InputError(f"{rspecifier}: expected at least one utterance")


class _Progress:
    def __init__(self) -> None:
        self.done = self.frames = 0
        self.start = time.monotonic()

    def write(self, write: Write, output: Output) -> None:
        write.rows(output.key, output.shape, output.blocks)
        self.done, self.frames = self.done + 1, self.frames + output.shape[0]
        log.log(verbose_level(2), "Processed utterance %d, %s, %dfrm", self.done, output.key, output.shape[0])
        if self.done % 100 == 0:
            rate = self.frames / (time.monotonic() - self.start)
            log.log(verbose_level(1), "After %d utterances: %g frames per second.", self.done, rate)
