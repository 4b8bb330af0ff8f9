"""What nnet-forward does."""

import functools
import logging
import time
from collections.abc import Sequence

from bridge.dropin.guard import guard_inputs
from bridge.dropin.network import open_forwarder
from bridge.dropin.options import NnetForwardOptions
from bridge.dropin.tables import read_inputs, write_outputs
from bridge.errors import InputError
from bridge.forward.request import Output
from bridge.kaldi.log import verbose_level
from bridge.kaldi.writers import Write, open_writer
from bridge.model.priors import read_log_priors
from bridge.model.source import open_source

log = logging.getLogger(__name__)


def nnet_forward(argv: Sequence[str], args: NnetForwardOptions, model: str, rspecifier: str, wspecifier: str) -> None:
    """Write the network's output for each utterance."""
    guard = guard_inputs([wspecifier], model, rspecifier, args)
    options = args.forward_options(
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
            write_outputs(forwarder, utterances, options, args, functools.partial(progress.write, write), guard)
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
