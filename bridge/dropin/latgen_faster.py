"""What latgen-faster-mapped and gmm-latgen-faster do: search the scores of each matrix in a table."""

import logging
from collections.abc import Iterable
from contextlib import ExitStack

import numpy as np

from bridge.arrays import Array
from bridge.dropin.decoder import look_up
from bridge.dropin.decoder_choice import open_decoder
from bridge.dropin.guard import guard_inputs
from bridge.dropin.options import DecoderOptions
from bridge.engine.gmm import GmmModel
from bridge.errors import error_context
from bridge.kaldi.readers import view_matrices
from bridge.model.input_file import InputFile

log = logging.getLogger(__name__)

_BLOCK_VALUES = 1 << 17


def latgen_faster(args: DecoderOptions, model: str, graph: str, rspecifier: str, *outputs: str, is_gmm: bool) -> None:
    """The table has features if the model `is_gmm`, and else scores.

    `outputs` are for lattices and, optionally, words and alignments.
    """
    guard = guard_inputs(outputs, model, rspecifier, args, graph)
    with ExitStack() as stack:
        file = InputFile(model, stack)
        gmm, noun = (GmmModel(file), "features") if is_gmm else (None, "loglikes")
        decoder = stack.enter_context(open_decoder(args, file, graph, outputs))
        table = view_matrices(rspecifier) if decoder.keys is None else look_up(decoder.keys, rspecifier, noun)
        for key, matrix in guard.protect_source(rspecifier, table):
            if not len(matrix):
                log.warning("Zero-length utterance: %s", key)
                decoder.skip(key)
            elif gmm:
                with error_context(f"utterance {key}"):
                    gmm.check(matrix)
                decoder.decode(key, (len(matrix), gmm.pdf_count), gmm.scores(matrix, decoder.next_pdfs()))
            else:
                decoder.decode(key, matrix.shape, _blocks(matrix))


def _blocks(scores: Array) -> Iterable[Array]:
    rows = max(_BLOCK_VALUES // scores.shape[1], 1)
    return (np.ascontiguousarray(scores[at : at + rows], np.float32) for at in range(0, len(scores), rows))
