"""Graphs from files, pipes and tables."""

import hashlib
import logging
from collections.abc import Iterator

from bridge.cache import cached_graph
from bridge.errors import error_context
from bridge.kaldi.fst import read_fst
from bridge.kaldi.objects import ObjectReader
from bridge.kaldi.readers import read_objects
from bridge.kaldi.transition_model import TransitionModel
from bridge.model.input_file import InputFile
from bridge.search.graph import Graph, prepare_graph

log = logging.getLogger(__name__)

# A smaller graph is prepared in less time than it takes to find it in the cache.
_LEAST_CACHED_BYTES = 1 << 20


def load_graph(file: InputFile, transitions: TransitionModel) -> Graph:
    """Load a graph. A large one is prepared once, and then mapped from the cache."""

    def prepare() -> memoryview:
        with file.reading() as stream:
            return prepare_graph(read_fst(ObjectReader(stream)), transitions)

    def prepare_large() -> memoryview:
        log.info("Preparing %s for the search", file.name)
        return prepare()

    if file.size < _LEAST_CACHED_BYTES:
        return Graph.view(prepare())
    with error_context(file.name):
        name = f"{file.take_digest()} {hashlib.sha256(transitions.pdfs.tobytes()).hexdigest()}"
    return Graph.view(cached_graph(name, prepare_large))


def read_graphs(rspecifier: str, transitions: TransitionModel) -> Iterator[tuple[str, Graph]]:
    """Stream a table that has a graph for each utterance."""
    return read_objects(rspecifier, lambda reader: Graph.view(prepare_graph(read_fst(reader), transitions)))
