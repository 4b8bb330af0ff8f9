"""`kaldi-bridge latgen-faster-mapped`, also under its -parallel name."""

import logging
from contextlib import ExitStack

import numpy as np

from bridge.dropin.decoder import DecoderOptions, look_up
from bridge.dropin.fallback import parse_or_hand_over
from bridge.dropin.guard import guard_inputs
from bridge.dropin.searches import open_decoder
from bridge.kaldi.readers import view_matrices
from bridge.kaldi.streams import reserve_stdout
from bridge.model.input_file import InputFile

log = logging.getLogger(__name__)

USAGE = """Generate lattices from matrices of log-likelihoods. Of the model, only the transition model is read.
Usage: latgen-faster-mapped [options] <model-in> <fst-in|fsts-rspecifier> <loglikes-rspecifier> \
<lattice-wspecifier> [ <words-wspecifier> [<alignments-wspecifier>] ]
e.g.: latgen-faster-mapped --acoustic-scale=0.1 final.mdl HCLG.fst ark:scores.ark ark:lat.ark
"""
_BLOCK_VALUES = 1 << 17


def run(argv: list[str]) -> None:
    reserve_stdout()
    args, (model, graph, rspecifier, *outputs) = parse_or_hand_over(DecoderOptions, USAGE, argv, range(4, 7))
    guard = guard_inputs(outputs, model, rspecifier, args, graph)
    with ExitStack() as stack:
        decoder = stack.enter_context(open_decoder(args, InputFile(model, stack), graph, outputs))
        table = view_matrices(rspecifier) if decoder.keys is None else look_up(decoder.keys, rspecifier, "loglikes")
        for key, scores in guard.protect_source(table):
            if not len(scores):
                log.warning("Zero-length utterance: %s", key)
                decoder.skip(key)
                continue
            rows = max(_BLOCK_VALUES // scores.shape[1], 1)
            blocks = (np.ascontiguousarray(scores[at : at + rows], np.float32) for at in range(0, len(scores), rows))
            decoder.decode(key, scores.shape, blocks)
