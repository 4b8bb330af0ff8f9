"""Choose between our search and Kaldi's."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

from bridge.dropin.decoder import Decoder
from bridge.dropin.fallback import hand_over
from bridge.dropin.kaldi_decoder import open_kaldi_decoder
from bridge.dropin.options import DecoderOptions
from bridge.errors import InputError, UnsupportedGraphError
from bridge.kaldi.specifiers import is_rspecifier
from bridge.model.input_file import InputFile
from bridge.search.options import choose_search

log = logging.getLogger(__name__)


@contextmanager
def open_decoder(options: DecoderOptions, model: InputFile, graph: str, outputs: Sequence[str]) -> Iterator[Decoder]:
    """Open the decoder that the options and the graph's type call for.

    `model` begins with a transition model, and `graph` is one graph or a table of them.

    `outputs` are the wspecifiers of the lattices and, optionally, the words and the alignments.
    """
    options.validate()
    with ExitStack() as stack:
        decoder = None
        if choose_search(options.search) == "bridge":
            from bridge.dropin.bridge_decoder import open_bridge_decoder  # numba is slow to import

            graphs = graph if is_rspecifier(graph) else InputFile(graph, stack)
            try:
                decoder = stack.enter_context(open_bridge_decoder(options, model, graphs, outputs))
            except UnsupportedGraphError as error:
                log.warning("Using Kaldi's decoder, because of %s", error)
                graph = graphs.share() if isinstance(graphs, InputFile) else graph
        yield decoder or stack.enter_context(open_kaldi_decoder(options, model.share(), graph, outputs))


@contextmanager
def open_composing_decoder(
    argv: Sequence[str], options: DecoderOptions, model: InputFile, graph: Sequence[str], outputs: Sequence[str]
) -> Iterator[Decoder]:
    """Like `open_decoder`, for a lookahead graph's files. Kaldi's search of one comes only with Kaldi's network."""
    from bridge.dropin.bridge_decoder import open_bridge_decoder
    from bridge.graph.files import LookaheadFiles

    options.validate()
    if choose_search(options.search) == "kaldi":
        hand_over(argv, options, [model], InputError("only Kaldi's whole program has its search for such a graph"))
    with ExitStack() as stack:
        files = LookaheadFiles.open(graph, stack)
        try:
            decoder = stack.enter_context(open_bridge_decoder(options, model, files, outputs))
        except UnsupportedGraphError as error:
            hand_over(argv, options, [model, *files], error)
        yield decoder
