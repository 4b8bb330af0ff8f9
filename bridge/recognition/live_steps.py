"""Search a stream in short steps as its audio arrives, and end each utterance where Kaldi's endpoint rules say."""

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING

from bridge.arrays import Array
from bridge.features.ivector import SILENCE_WEIGHT
from bridge.forward.profile import Profile
from bridge.recognition.listening import Pending, lattice_result
from bridge.recognition.live_features import LeftOut, LiveFeatures
from bridge.recognition.result import PartialWords, Result, Stretch, Timeline
from bridge.recognition.silences import Silences
from bridge.search.best_path import BestPath
from bridge.system.graphs import WordGraph
from bridge.system.system import System
from bridge.transcripts.transcript import Word

if TYPE_CHECKING:
    from bridge.engine.live_network import NetworkStream

# The best path seldom changes further back than this, so those frames can be weighted for the i-vector.
_UNSETTLED_SECONDS = 0.3


class StepListener:
    """The `Listener` for live audio. Its running CMVN and i-vector know the stream so far."""

    def __init__(self, system: System, graph: WordGraph, endpoint_options: Mapping[str, object]) -> None:
        self._live, self._graph, self._frame_seconds = system.live, graph, system.frame_seconds
        self.set_endpoints(endpoint_options)
        self._features = LiveFeatures(system.features, self._live.network.step_frames, self._live.network.lookahead)
        self._profile = Profile()
        self.speech_seconds = 0.0
        """The audio so far in which the search was following speech, not a pause."""
        self._seconds = self._left_out = self._last_end = 0.0
        self._path: BestPath | None = None
        self._partial: tuple[Word, ...] | None = None
        self._partial_words = PartialWords()
        self._greedy_path: list[int] = []
        self._restart()
        self._foresight = self._live.decoder.graphs.foresight(graph)
        self._search = self._live.decoder.live_searches.start(graph.graph, self._foresight)

    @property
    def settled_seconds(self) -> float:
        """Where the utterance in progress begins. All before it is in results."""
        start = self._origin + self._features.skipped_seconds
        return min(start + self._first_frame * self._frame_seconds, self._seconds)

    @property
    def next_step_seconds(self) -> float:
        """How long the stream must have lasted before it can have anything new to tell."""
        return self._origin + self._features.next_step_seconds

    @property
    def seconds_elsewhere(self) -> float:
        """Its share of the time of the network's batches that other threads than its caller's have run."""
        return self._profile.inference_seconds

    def set_endpoints(self, options: Mapping[str, object]) -> None:
        """From now on, end utterances by the model's rules with these changes."""
        rules, longest = self._live.endpoints, self._graph.longest_phrase
        self._endpoints = (rules.for_phrases(longest) if longest else rules).with_options(options)
        self._silences = Silences(self._live.decoder, self._graph.words.aligner, self._endpoints.silence_phones)

    def set_graph(self, graph: WordGraph) -> Result:
        """End the utterance with the frames that have been searched, and search `graph` from there on."""
        with self._live.searching:
            result = self._end_utterance()()
        self._graph, self._foresight = graph, self._live.decoder.graphs.foresight(graph)
        self._search.start(graph.graph, self._foresight)
        return result

    def push(self, samples: Array, seconds: float) -> Iterator[Pending | None]:
        self._seconds = seconds
        yield from self._hear(samples, is_last=False)

    def end(self, samples: Array, seconds: float) -> Iterator[Pending | None]:
        self._seconds = seconds
        if seconds > self._origin:
            yield from self._hear(samples, is_last=True)
        with self._live.searching:
            last = self._end_utterance(is_last=True)
        if seconds > self._origin:
            self._features.restart()
            self._restart()
        yield last

    def flush(self) -> Iterator[Pending]:
        return iter(())

    def partial(self) -> tuple[Word, ...]:
        if not (path := self._path):
            return ()
        if self._partial is None:
            timeline = self._timeline(self._seconds)
            self._partial = self._partial_words.of(path.words.tolist(), path.alignment, self._graph.words, timeline)
        return self._partial

    def close(self) -> None:
        """The search's memory goes back now, since the exception that ends a stream can keep this object for long."""
        self._live.decoder.live_searches.release(self._search)
        del self._search

    def _restart(self) -> None:
        """Make ready for audio that does not go on from any before it."""
        self._network: NetworkStream | None = None
        self._origin, self._first_frame, self._weighted_frames = self._seconds, 0, 0

    def _hear(self, samples: Array, *, is_last: bool) -> Iterator[Pending | None]:
        for steps in self._features.push(samples, is_last=is_last):
            if isinstance(steps, LeftOut):
                yield self._pass_over(steps.seconds)
                continue
            self._network = self._network or self._live.network.start(self._profile)
            outputs = self._network.push(steps)
            yield None  # a server turns to its other streams here, whose steps then join ours in one batch
            for step, scores in zip(steps, outputs, strict=True):
                with self._live.searching:
                    pending = self._advance(scores, is_last=step.is_last)
                yield pending

    def _pass_over(self, seconds: float) -> Pending | None:
        self._left_out += seconds
        silence = self._left_out + self._search.frames * self._frame_seconds
        return (
            self._end_utterance() if self._endpoints.is_reached(silence, silence, self._search.relative_cost) else None
        )

    def _advance(self, scores: list[Array], *, is_last: bool) -> Pending | None:
        search, frame_seconds = self._search, self._frame_seconds
        for block in scores:
            search.advance(block)
            self._greedy_path += [] if self._live.decoder.blank is None else block.argmax(axis=1).tolist()
        if is_last or not (scores and search.frames):
            return None
        if not search.has_tokens:
            return self._end_utterance()
        self._path, self._partial = search.best_path(use_finals=False), None
        trailing, searched = self._silences.at_end(self._path.alignment), sum(map(len, scores))
        self.speech_seconds += searched * frame_seconds * (trailing < searched)
        self._features.is_idle = is_idle = trailing == search.frames
        seconds = search.frames * frame_seconds + self._left_out * is_idle
        silence = seconds if is_idle else trailing * frame_seconds
        has_ended = self._endpoints.is_reached(seconds, silence, search.relative_cost)
        # The model was trained with the pauses within an utterance, so only those between two are left out.
        unsettled = 0 if has_ended else round(_UNSETTLED_SECONDS / frame_seconds)
        self._weigh(search.frames - unsettled, SILENCE_WEIGHT if is_idle else 1)
        return self._end_utterance() if has_ended else None

    def _weigh(self, end: int, weight: float) -> None:
        """Tell the i-vectors what the utterance's frames up to `end` count for, of those that have no weight yet."""
        if self._features.ivectors and (count := min(end, self._first_frame + end - self._weighted_frames)) > 0:
            self._features.ivectors.settle(count * self._live.network.subsampling, weight)
            self._weighted_frames += count

    def _timeline(self, end: float) -> Timeline:
        """The utterance begins with any silence that has been left out, which has no frames."""
        first = self.settled_seconds
        stretches = [Stretch(0, self._last_end, first), Stretch(0, first, min(end, self._seconds))]
        return Timeline(stretches, self._frame_seconds)

    def _end_utterance(self, *, is_last: bool = False) -> Pending:
        search, decoder, frames = self._search, self._live.decoder, self._search.frames
        self._weigh(frames, 1)
        timeline = self._timeline(self._seconds if is_last else self.settled_seconds + frames * self._frame_seconds)
        self._last_end = timeline.stretches[-1].end
        # Where a grammar's every path has ended, there are no words to give.
        if frames and search.has_tokens:
            result: Result = lattice_result(decoder, decoder.live_searches, search, self._graph, timeline)
        else:
            result = Result(timeline)
        result.greedy_path, self._greedy_path = self._greedy_path, []
        self._first_frame, self._path, self._left_out = self._first_frame + frames, None, 0.0
        self._partial_words = PartialWords()
        search.start(self._graph.graph, self._foresight)
        return lambda: result
