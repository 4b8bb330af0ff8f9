"""A model in this process."""

import functools
import itertools
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from contextlib import ExitStack, closing
from dataclasses import dataclass
from typing import Self

import numpy as np

from bridge.engine.engine import Engine, EngineResources
from bridge.engine.network import OnnxNetwork
from bridge.engine.pieces import Piece, cut, frame_count
from bridge.engine.postprocess import Postprocessor, ScoreSteps
from bridge.engine.scheduler import Work
from bridge.engine.validate import check_utterance, is_finite
from bridge.errors import InputError, UnsupportedModelError, error_context
from bridge.forward.profile import Profile
from bridge.forward.request import Forwarder, Matrix, Options, Output, OutputStream, Utterance, chain_blocks
from bridge.model.source import ModelSource
from bridge.read_ahead import read_ahead


@dataclass
class _Part:
    """Consecutive pieces of an utterance, queued together."""

    key: str
    frames: int
    futures: list[Future[Matrix]]
    rows: int | None
    """The length of the utterance's output, if it has been cut; else only running it will tell."""

    def result(self) -> Matrix:
        with error_context(f"utterance {self.key}"):
            outputs = [future.result() for future in self.futures]
            if not outputs[0].size:
                raise InputError(f"it is too short: the model gives no output for {self.frames} frames")
        return outputs[0] if len(outputs) == 1 else np.concatenate(outputs)

    def cancel(self) -> None:
        for future in self.futures:
            future.cancel()


class LocalModel(Forwarder):
    """A model that runs in this process. Any number of threads may use it at once. `source` must stay open."""

    def __init__(self, engine: Engine, source: ModelSource, defaults: Options | None = None) -> None:
        """Load the graph for `defaults`, whose subsampling becomes that of requests that name none."""
        self.name, self.model_id = source.name, source.model_id
        self.engine, self.source, self.threads = engine, source, engine.threads
        self.subsampling = (defaults and defaults.frame_subsampling_factor) or 1
        self._networks: dict[ModelSource, OnnxNetwork] = {}
        self._loading = threading.Lock()
        self.network = self._network(defaults or Options())[0]
        """The graph for the default options."""
        self.description = self.network.description
        self.sample_rate = self.description.sample_rate

    @classmethod
    def alone(cls, resources: EngineResources, source: ModelSource, defaults: Options, stack: ExitStack) -> Self:
        """Load `source` on a private engine, which `stack` closes."""
        model = cls(stack.enter_context(Engine(resources)), source, defaults)
        model.engine.release_idle_gpus()
        return model

    @property
    def precision(self) -> str:
        return self.engine.precision

    @property
    def device(self) -> str:
        """Where it runs: `cpu`, or the GPUs that have not failed, with commas."""
        return ",".join(map(str, self.engine.scheduler.working(self.network.devices)))

    def try_out(self) -> None:
        """Run a trial input, outside the queues and their counts. Refuse an output that is not finite."""
        network, piece = self.network, self.network.trial()
        for device in self.engine.scheduler.working(network.devices):
            (output,) = network.run(self.description.signature.output, ScoreSteps(), device, [piece])
            if not (output.size and is_finite(output)):
                raise InputError(f"{self.name} gives NaN, inf or nothing for a trial input")

    def stream(self, utterances: Iterable[Utterance], options: Options, profile: Profile) -> OutputStream:
        """Each utterance's output, in order.

        Reading, inference and the caller's writing overlap. What is in flight is bounded by the engine.
        """
        network, step = self._network(options)
        postprocessor = Postprocessor.plan(options, network.description, use_device=network.is_bound)
        queued = (
            part for utterance in utterances for part in self._queue(utterance, network, step, postprocessor, profile)
        )
        with closing(read_ahead(queued, lambda part: part.frames, network.window_frames, _Part.cancel)) as parts:
            for part in parts:
                first = part.result()
                key, frames, columns = part.key, part.rows or len(first), first.shape[1]
                blocks = postprocessor.apply(key, chain_blocks(first, lambda: next(parts).result(), frames), frames)
                del part, first
                yield Output(key, (postprocessor.rows(frames), columns), blocks)
                deque(blocks, maxlen=0)

    def start_live(self, utterance: Utterance, options: Options, profile: Profile) -> Callable[[], Matrix]:
        """Queue a few frames of a live stream, ahead of other work. The result waits for their whole output."""
        network, step = self._network(options)
        postprocessor = Postprocessor.plan(options, network.description, use_device=network.is_bound)
        queued = list(self._queue(utterance, network, step, postprocessor, profile, is_live=True))

        def output() -> Matrix:
            parts = [part.result() for part in queued]
            return np.concatenate(list(postprocessor.apply(utterance.key, parts, sum(map(len, parts)))))

        return output

    def _queue(
        self,
        utterance: Utterance,
        network: OnnxNetwork,
        step: int,
        postprocessor: Postprocessor,
        profile: Profile,
        *,
        is_live: bool = False,
    ) -> Iterator[_Part]:
        """Cut an utterance into pieces and queue them.

        An utterance is queued only as far as the window allows, so its length costs no memory in outputs.
        """
        engine, description = self.engine, network.description
        run = functools.partial(network.run, postprocessor.output, postprocessor.on_device)
        work = Work(run, (network, postprocessor.output, postprocessor.on_device), network.devices, is_live)
        rows = -(-len(utterance.features) // (description.subsampling * step)) if description.context else None
        with error_context(f"utterance {utterance.key}"):
            check_utterance(utterance, postprocessor.options, description, self.name)
            longest = engine.piece_frames(description)
            together = min(longest, int(network.window_frames))
            for pieces in _runs(cut(utterance, description, postprocessor.options, step, longest), together):
                engine.check_length(description, frame_count(utterance), pieces[0].frames)
                futures = engine.scheduler.submit(pieces, work, profile)
                yield _Part(utterance.key, sum(piece.frames for piece in pieces), futures, rows)

    def _network(self, options: Options) -> tuple[OnnxNetwork, int]:
        """The graph for `options`, and which of its rows to keep: every one, every second, ..."""
        factor = options.frame_subsampling_factor or self.subsampling
        source = self.source.for_request(factor, looped=options.looped)
        if source not in self._networks:
            with self._loading:
                self._networks[source] = self._networks.get(source) or OnnxNetwork(self.engine, source)
        network = self._networks[source]
        description = network.description
        if options.looped and not (description.chunking and description.chunking.looped):
            raise InputError(f"--looped needs an nnet3 model, or one imported with --looped; {self.name} is not")
        if options.keep_state and description.chunking and description.chunking.sees_end:
            raise UnsupportedModelError(f"{self.name} looks at frames yet to come, so it cannot be run in a loop")
        return network, description.row_step(factor, self.name)


def _runs(pieces: Iterator[Piece], frames: int) -> Iterator[list[Piece]]:
    """Consecutive pieces of about `frames` in all."""
    for first in pieces:
        yield [first, *itertools.islice(pieces, max(frames // first.frames - 1, 0))]
