"""What nnet3-align-compiled does: find the best path through each utterance's own graph."""

import logging
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

import numpy as np

from bridge.arrays import Array
from bridge.dropin.decoder import Decoder
from bridge.dropin.guard import guard_inputs
from bridge.dropin.nnet3_latgen_faster import search_network
from bridge.dropin.options import USE_GPU_HELP, Nnet3SearchOptions
from bridge.errors import InputError, error_context
from bridge.graph.layout import Graph, check_transition_ids, prepare_graph
from bridge.kaldi.encoding import encode_integers, encode_real
from bridge.kaldi.fst import read_fst
from bridge.kaldi.objects import ObjectReader
from bridge.kaldi.options import option
from bridge.kaldi.readers import read_objects
from bridge.kaldi.transition_model import TransitionModel
from bridge.kaldi.writers import open_writer
from bridge.model.input_file import InputFile
from bridge.search.best_path import BestPath
from bridge.search.options import SearchOptions
from bridge.search.pool import SearchPool

log = logging.getLogger(__name__)

# The first is Kaldi's. No lattice is wanted, so next to none is kept.
_LEAST_ACTIVE, _LATTICE_BEAM = 20, 0.1


@dataclass
class AlignOptions(Nnet3SearchOptions):
    """The options of nnet3-align-compiled."""

    use_gpu: str = option("optional", USE_GPU_HELP)
    acoustic_scale: float = option(0.1, "Scale on the log-likelihoods")
    beam: float = option(200.0, "Decoding beam")
    retry_beam: float = option(0.0, "A wider beam for an utterance whose graph's end is not reached; 0 for none")
    careful: bool = option(
        False, "Let paths run on past the graph's end, to notice failures; Kaldi's program does this"
    )
    transition_scale: float = option(1.0, "Scale on the transitions' log-probabilities")
    self_loop_scale: float = option(1.0, "Scale on those of staying in a state or leaving it")
    write_per_frame_acoustic_loglikes: str = option("", "Wspecifier for the log-likelihood of each aligned frame")


def nnet3_align_compiled(
    argv: Sequence[str], args: AlignOptions, model: str, graphs: str, rspecifier: str, alignments: str, costs: str = ""
) -> None:
    """Run the network, and align its output with the table of `graphs`."""
    if not args.beam > 0 or (args.retry_beam and not args.retry_beam > args.beam):
        raise InputError(f"--beam={args.beam} and --retry-beam={args.retry_beam}: expected the second to be 0 or wider")
    outputs = alignments, costs, args.write_per_frame_acoustic_loglikes

    @contextmanager
    def open_aligner(transitions: InputFile) -> Iterator[Decoder]:
        with ExitStack() as stack:
            yield (aligner := _Aligner(args, transitions, graphs, outputs, stack))
            aligner.finish()

    search_network(argv, args, model, rspecifier, guard_inputs(outputs, model, rspecifier, args, graphs), open_aligner)


class _Aligner(Decoder):
    def __init__(
        self, args: AlignOptions, model: InputFile, graphs: str, outputs: Sequence[str], stack: ExitStack
    ) -> None:
        with model.reading_kaldi() as reader:
            self._transitions = TransitionModel.read(reader)
        self._costs, self._scale = (
            self._transitions.costs(args.transition_scale, args.self_loop_scale),
            args.acoustic_scale,
        )
        settings = (
            SearchOptions(_LATTICE_BEAM, acoustic_scale=args.acoustic_scale, beam=beam, min_active=_LEAST_ACTIVE)
            for beam in filter(None, (args.beam, args.retry_beam))
        )
        self._pools = [SearchPool(self._transitions, options) for options in settings]
        self._graphs: deque[Graph | None] = deque()
        self.keys = self._read_keys(graphs)
        self._writers = [stack.enter_context(open_writer(output)) if output else None for output in outputs]
        self._done = self._failed = self._retried = self._frames = 0
        self._cost = 0.0

    def decode(self, key: str, shape: tuple[int, int], blocks: Iterable[Array]) -> None:
        scores = np.concatenate([block.copy() for block in blocks])
        if not (graph := self._graphs.popleft()):
            log.warning("Empty decoding graph for %s", key)
        with error_context(f"utterance {key}"):
            path = self._align(key, graph, scores) if graph else None
        if not path:
            self._failed += 1
            return
        cost, (alignments, costs, per_frame) = path.graph_cost + path.acoustic_cost, self._writers
        if alignments:
            alignments.encoded(key, encode_integers(path.alignment, binary=alignments.binary))
        if costs:
            costs.encoded(key, encode_real(-cost, binary=costs.binary))
        if per_frame:
            per_frame(key, scores[np.arange(len(scores)), self._transitions.pdfs[path.alignment]])
        self._done, self._frames, self._cost = self._done + 1, self._frames + len(scores), self._cost + cost

    def skip(self, key: str) -> None:
        self._graphs.popleft()
        self._failed += 1

    def finish(self) -> None:
        """Log the totals, in the words that Kaldi's scripts look for."""
        per_frame = -self._cost / (self._scale * self._frames or 1)
        log.info("Overall log-likelihood per frame is %g over %d frames.", per_frame, self._frames)
        log.info("Retried %d out of %d utterances.", self._retried, self._done + self._failed)
        log.info("Done %d, errors on %d", self._done, self._failed)
        if not self._done:
            raise InputError("expected at least one utterance that can be aligned")

    def _read_keys(self, rspecifier: str) -> Iterator[str]:
        for key, graph in read_objects(rspecifier, self._read_graph):
            self._graphs.append(graph)
            yield key

    def _read_graph(self, reader: ObjectReader) -> Graph | None:
        """A training graph, with the transitions' costs that it lacks."""
        if (fst := read_fst(reader)).start < 0:
            return None
        check_transition_ids(fst.arcs["ilabel"], self._transitions)
        fst.arcs["weight"] += self._costs[fst.arcs["ilabel"]]
        return Graph.view(prepare_graph(fst, self._transitions))

    def _align(self, key: str, graph: Graph, scores: Array) -> BestPath | None:
        for attempt, pool in enumerate(self._pools):
            if attempt:
                log.warning("Retrying utterance %s with beam %g", key, pool.options.beam)
                self._retried += 1
            (search := pool.start(graph)).advance(scores)
            path = search.best_path() if search.has_tokens and search.reached_final else None
            pool.release(search)
            if path:
                return path
        log.warning("Did not successfully decode file %s, len = %d", key, len(scores))
        return None
