"""`kaldi-bridge nnet3-compute`, also under the name nnet3-compute-batch."""

import logging
import time
from collections import Counter
from dataclasses import dataclass

from bridge.cli.nnet3_shared import Nnet3Options, with_ivectors
from bridge.cli.standing_in import USE_GPU_HELP, open_forwarder
from bridge.cli.streaming import read_inputs, write_outputs
from bridge.dropin.fallback import parse_or_hand_over
from bridge.dropin.guard import guard_inputs
from bridge.engine.request import Output
from bridge.errors import InputError
from bridge.kaldi.options import option
from bridge.kaldi.streams import reserve_stdout
from bridge.kaldi.writers import open_writer
from bridge.model.source import open_source

log = logging.getLogger(__name__)

USAGE = """Propagate features through a network, given as an nnet3 or ONNX file, and write its output.
Usage: nnet3-compute [options] <model-in> <features-rspecifier> <matrix-wspecifier>
e.g.: nnet3-compute --frame-subsampling-factor=3 final.mdl scp:feats.scp ark:output.ark
"""


@dataclass
class Arguments(Nnet3Options):
    use_gpu: str = option("optional", USE_GPU_HELP)
    use_priors: bool = option(False, "Subtract the logs of the priors stored in a .mdl file")
    acoustic_scale: float = option(1.0, "Scale on the output, after the priors")
    apply_exp: bool = option(False, "Apply exp to the output, last")


def run(argv: list[str]) -> None:
    reserve_stdout()
    start = time.monotonic()
    args, (model, rspecifier, wspecifier) = parse_or_hand_over(Arguments, USAGE, argv, range(3, 4))
    guard = guard_inputs([wspecifier], model, rspecifier, args)
    options = args.nnet3_request()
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
            write_outputs(forwarder, utterances, options, args, write_one)
    seconds = time.monotonic() - start
    log.info("Time taken %gs: real-time factor assuming 100 frames/sec is %g", seconds, 100 * seconds / max(frames, 1))
    log.info("Done %d utterances, failed for %d", skipped[False], skipped[True])
    if not skipped[False]:
        raise InputError(f"{rspecifier}: expected at least one utterance that can be computed")
