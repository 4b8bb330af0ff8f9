"""What nnet3-compute does."""

import logging
import time
from collections import Counter
from collections.abc import Sequence

from bridge.dropin.guard import guard_inputs
from bridge.dropin.ivectors import with_ivectors
from bridge.dropin.network import open_forwarder
from bridge.dropin.options import Nnet3ComputeOptions
from bridge.dropin.tables import read_inputs, write_outputs
from bridge.errors import InputError
from bridge.forward.request import Output
from bridge.kaldi.writers import open_writer
from bridge.model.source import open_source

log = logging.getLogger(__name__)


def nnet3_compute(argv: Sequence[str], args: Nnet3ComputeOptions, model: str, rspecifier: str, wspecifier: str) -> None:
    """Write the network's output for each utterance that has frames and i-vectors."""
    start = time.monotonic()
    guard = guard_inputs([wspecifier], model, rspecifier, args)
    options = args.forward_options()
    skipped: Counter[bool] = Counter()
    frames = 0
    with open_source(model) as source:
        is_imported = source.network.format == "onnx" and source.origin == "nnet3"
        if args.use_priors and not (source.network.has_transition_model or is_imported):
            raise InputError(f"{model}: --use-priors=true needs the priors of an nnet3 .mdl file")
        with open_forwarder(argv, args, source, options, guard) as forwarder, open_writer(wspecifier) as write:

            def write_one(output: Output) -> None:
                nonlocal frames
                write.rows(output.key, output.shape, output.blocks)
                frames += output.shape[0] * args.frame_subsampling_factor

            inputs = read_inputs(rspecifier, args, forwarder, guard)
            utterances = with_ivectors(inputs, args, lambda _, is_skipped: skipped.update([is_skipped]))
            write_outputs(forwarder, utterances, options, args, write_one, guard)
    seconds = time.monotonic() - start
    log.info("Time taken %gs: real-time factor assuming 100 frames/sec is %g", seconds, 100 * seconds / max(frames, 1))
    log.info("Done %d utterances, failed for %d", skipped[False], skipped[True])
    if not skipped[False]:
        raise InputError(f"{rspecifier}: expected at least one utterance that can be computed")
