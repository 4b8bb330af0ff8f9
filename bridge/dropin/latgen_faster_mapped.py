"""What latgen-faster-mapped does."""

import logging
from contextlib import ExitStack

import numpy as np

from bridge.dropin.decoder import look_up
from bridge.dropin.decoder_choice import open_decoder
from bridge.dropin.guard import guard_inputs
from bridge.dropin.options import DecoderOptions
from bridge.kaldi.readers import view_matrices
from bridge.model.input_file import InputFile

log = logging.getLogger(__name__)

_BLOCK_VALUES = 1 << 17


def latgen_faster_mapped(args: DecoderOptions, model: str, graph: str, rspecifier: str, *outputs: str) -> None:
    """Search each matrix of scores. `outputs` are for lattices and, optionally, words and alignments."""
    guard = guard_inputs(outputs, model, rspecifier, args, graph)
    with ExitStack() as stack:
        decoder = stack.enter_context(open_decoder(args, InputFile(model, stack), graph, outputs))
        table = view_matrices(rspecifier) if decoder.keys is None else look_up(decoder.keys, rspecifier, "loglikes")
        for key, scores in guard.protect_source(rspecifier, table):
            if not len(scores):
                log.warning("Zero-length utterance: %s", key)
                decoder.skip(key)
                continue
            rows = max(_BLOCK_VALUES // scores.shape[1], 1)
            blocks = (np.ascontiguousarray(scores[at : at + rows], np.float32) for at in range(0, len(scores), rows))
            decoder.decode(key, scores.shape, blocks)
