"""Our search, with the outputs and the log of Kaldi's decoders."""

import logging
import sys
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from bridge.arrays import Array
from bridge.dropin.decoder import Decoder
from bridge.dropin.options import DecoderOptions
from bridge.dropin.workers import OrderedWorkers
from bridge.errors import InputError, error_context
from bridge.graph.files import LookaheadFiles, load_graph, load_lookahead, read_graphs
from bridge.graph.layout import Graph
from bridge.graph.lookahead import LookaheadGraph
from bridge.kaldi.encoding import Encoded, encode_integers
from bridge.kaldi.log import verbose_level
from bridge.kaldi.symbols import Symbols
from bridge.kaldi.text import to_bytes
from bridge.kaldi.transition_model import TransitionModel
from bridge.kaldi.writers import open_writer
from bridge.lattice.writer import encode_lattice
from bridge.model.input_file import InputFile
from bridge.search.beam_search import BeamSearch
from bridge.search.best_path import BestPath
from bridge.search.pool import SearchPool

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Result:
    key: str
    warnings: list[str]
    path: BestPath | None = None
    lattice: Encoded | None = None


@contextmanager
def open_bridge_decoder(
    options: DecoderOptions, model: InputFile, graphs: InputFile | LookaheadFiles | str, outputs: Sequence[str]
) -> Iterator["BridgeDecoder"]:
    """Open our decoder.

    `graphs` is one graph, whole or with lookahead, or the rspecifier of a table. No output is opened until the other
    inputs are read.
    """
    with ExitStack() as stack:
        decoder = BridgeDecoder(options, model, graphs, outputs, stack)
        yield decoder
        decoder.finish()


class BridgeDecoder(Decoder):
    """Searches utterances side by side, and writes their results in order."""

    def __init__(
        self,
        options: DecoderOptions,
        model: InputFile,
        graphs: InputFile | LookaheadFiles | str,
        outputs: Sequence[str],
        stack: ExitStack,
    ) -> None:
        self._options = options
        with model.reading_kaldi() as reader:
            self.transitions = TransitionModel.read(reader)
        self._graphs: deque[Graph | LookaheadGraph] = deque()
        self.keys = None
        if isinstance(graphs, str):
            self._graphs_name, self.keys = graphs, self._read_keys(graphs)
        elif isinstance(graphs, LookaheadFiles):
            self._graphs_name = f"{graphs.lexicon.name} and {graphs.grammar.name}"
            self._graphs.append(load_lookahead(graphs, self.transitions)[0])
        else:
            self._graphs_name = graphs.name
            self._graphs.append(load_graph(graphs, self.transitions).graph)
        self._symbols = Symbols.read(Path(options.word_symbol_table)) if options.word_symbol_table else None
        self._write_lattice = stack.enter_context(open_writer(outputs[0]))
        self._path_writers = [stack.enter_context(open_writer(output)) if output else None for output in outputs[1:]]
        self._workers = stack.enter_context(OrderedWorkers(options.num_threads, options.num_threads_total, self._write))
        self._searches = SearchPool(self.transitions, options)
        self._start = time.monotonic()
        self._done = self._failed = self._frames = 0
        self._log_likelihood = 0.0

    def decode(self, key: str, shape: tuple[int, int], blocks: Iterable[Array]) -> None:
        graph = self._next_graph()
        self._workers.submit(lambda scores: self._search(key, graph, scores), blocks)

    def drive(self, key: str, advance: Callable[[BeamSearch], None]) -> None:
        """Decode one utterance on this thread, for a caller that must see the search in order to `advance` it."""
        self._workers.wait()
        self._write(self._search(key, self._next_graph(), (), advance))

    def skip(self, key: str) -> None:
        self._next_graph()
        self._workers.submit(lambda _: _Result(key, []), [])

    def next_pdfs(self) -> Array | None:
        if self.keys is None or not isinstance(graph := self._graphs[0], Graph):
            return None
        return np.flatnonzero(np.bincount(self.transitions.pdfs[graph.labels["transition_id"]]))

    def finish(self) -> None:
        """Wait for the last utterances, and log the totals."""
        self._workers.wait()
        seconds, frames = time.monotonic() - self._start, max(self._frames, 1)
        factor = 100 * seconds / frames / getattr(self._options, "frame_subsampling_factor", 1)
        log.info("Time taken %gs: real-time factor assuming 100 frames/sec is %g", seconds, factor)
        log.info("Done %d utterances, failed for %d", self._done, self._failed)
        log.info("Overall log-likelihood per frame is %g over %d frames.", self._log_likelihood / frames, self._frames)
        if not self._done:
            raise InputError("expected at least one utterance that can be decoded")

    def _read_keys(self, rspecifier: str) -> Iterator[str]:
        for key, graph in read_graphs(rspecifier, self.transitions):
            self._graphs.append(graph)
            yield key

    def _next_graph(self) -> Graph | LookaheadGraph:
        return self._graphs[0] if self.keys is None else self._graphs.popleft()

    def _search(
        self,
        key: str,
        graph: Graph | LookaheadGraph,
        blocks: Iterable[Array],
        advance: Callable[[BeamSearch], None] = lambda _: None,
    ) -> _Result:
        """Search one utterance and encode its lattice. It runs on a worker's thread."""
        options, warnings = self._options, []
        subject = f"utterance {key}, with {self._graphs_name}"
        with error_context(subject):
            advance(search := self._searches.start(graph))
        try:
            for block in blocks:
                with error_context(subject):
                    search.advance(block)
            if not search.has_tokens:
                return _Result(key, [f"Failed to decode utterance with id {key}"])
            if not search.reached_final:
                if not options.allow_partial:
                    reason = "since no final-state reached and --allow-partial=false."
                    return _Result(key, [f"Not producing output for utterance {key} {reason}"])
                warnings.append(f"Outputting partial output for utterance {key} since no final-state reached")
            with error_context(subject):
                path, lattice, beam = self._searches.finish(search)
        finally:
            self._searches.release(search)
        if beam < options.lattice_beam:
            warnings.append(f"Determinization finished earlier than the beam for utterance {key}, at {beam:.3g}")
        lattice.remove_acoustic_scale(options.acoustic_scale)
        encoded = encode_lattice(lattice, compact=options.determinize_lattice, binary=self._write_lattice.binary)
        return _Result(key, warnings, path, encoded)

    def _write(self, result: _Result) -> None:
        """Write and log one result. Results come one at a time, in order."""
        key, path = result.key, result.path
        for warning in result.warnings:
            log.warning("%s", warning)
        if not (path and result.lattice):
            self._failed += 1
            return
        for write, ids in zip(self._path_writers, (path.words, path.alignment), strict=False):
            if write:
                write.encoded(key, encode_integers(ids, binary=write.binary))
        if self._symbols:
            sys.stderr.buffer.write(to_bytes(" ".join([key, *map(self._symbols.word, path.words.tolist()), "\n"])))
        self._write_lattice.encoded(key, result.lattice)
        frames, log_likelihood = len(path.alignment), -(path.graph_cost + path.acoustic_cost)
        log.info("Log-like per frame for utterance %s is %g over %d frames.", key, log_likelihood / frames, frames)
        log.log(verbose_level(2), "Cost for utterance %s is %g + %g", key, path.graph_cost, path.acoustic_cost)
        self._done, self._frames = self._done + 1, self._frames + frames
        self._log_likelihood += log_likelihood
