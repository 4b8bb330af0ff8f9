"""What a system has for turning scores into words: a graph with its searches, or a CTC model's tokens alone."""

from contextlib import ExitStack
from dataclasses import replace

from bridge.ctc.alphabet import Alphabet
from bridge.ctc.graph import CtcGraph
from bridge.ctc.greedy import Greedy
from bridge.errors import InputError, error_context
from bridge.kaldi.tokens import read_tokens
from bridge.lm.rescoring import Rescorer
from bridge.search.options import SearchOptions
from bridge.search.pool import SearchPool
from bridge.system.graphs import Graphs
from bridge.system.setup import DecodeSetup, ModelSetup

# A known text leaves few paths, but the right one may fall far behind while it jumps.
_TEXT_BEAM, _TEXT_LATTICE_BEAM, _TEXT_ACTIVE = 18.0, 3.0, 1000


class GraphDecoder:
    """A system's graphs, its searches and its larger language models. They last as long as `stack`."""

    def __init__(self, setup: DecodeSetup, stack: ExitStack) -> None:
        self.transitions, options = setup.transitions, SearchOptions(**setup.beams.search_options)
        self.searches = SearchPool(self.transitions, options)
        self.live_searches = SearchPool(self.transitions, options, low_memory=True)
        least = min(options.min_active, _TEXT_ACTIVE // 2)
        text = replace(
            options, beam=_TEXT_BEAM, lattice_beam=_TEXT_LATTICE_BEAM, max_active=_TEXT_ACTIVE, min_active=least
        )
        self.text_searches = SearchPool(self.transitions, text, low_memory=True)
        self.rescorer = Rescorer(setup.rescoring) if setup.rescoring else None
        self.graphs = Graphs(setup, stack)
        self.blank = setup.ctc.alphabet.blank if setup.ctc else None
        """A CTC model's column for no token."""


def greedy_decoder(setup: ModelSetup) -> Greedy:
    """The reader of a CTC model that has no graph, by the tokens that it or its folder lists."""
    folder, description = setup.model_folder, setup.description
    path = folder.tokens
    if not (tokens := description.tokens or (read_tokens(path) if path else ())):
        raise InputError(
            f"{folder.path} has neither a graph nor a CTC model's tokens.txt or vocab.json: "
            "name a graph's folder with --graph, or see `import --tokens`"
        )
    with error_context(str(folder.network if description.tokens else path)):
        if len(tokens) != description.output_dim:
            raise InputError(f"it has {len(tokens)} tokens, but the model has {description.output_dim} outputs")
        return Greedy(CtcGraph(Alphabet.recognise(tokens, None, None), has_lexicon=False, words={}))
