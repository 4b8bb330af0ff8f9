"""One loaded graph."""

import functools
import logging
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bridge.allocator import release_free_memory
from bridge.engine.batch_check import BatchCheck
from bridge.engine.engine import Engine
from bridge.engine.pieces import Piece, cut
from bridge.engine.postprocess import ScoreSteps
from bridge.engine.runner import Runner
from bridge.errors import InputError, OutOfMemoryError, error_context
from bridge.forward.request import Matrix, Options, Utterance
from bridge.importer.prepare import prepare
from bridge.model.description import EXTRA_CONTEXT, IVECTOR, MARGINS
from bridge.model.device import Device
from bridge.model.source import ModelSource
from bridge.model.tensor_layout import make_feed, stack, unstack

log = logging.getLogger(__name__)

_TRIAL_FRAMES = 96


class OnnxNetwork:
    """A graph, loaded on one or more devices, which runs batches of pieces."""

    def __init__(self, engine: Engine, source: ModelSource) -> None:
        content, self.description = prepare(source, engine.precision)
        self._name, self._check = source.name, BatchCheck(source.name)
        self._runners = engine.place(source.name, content, self._warm_up)
        self.devices = tuple(self._runners)
        self.window_frames = engine.window_frames(self.description, self.devices, content.size)
        del content
        release_free_memory()

    @property
    def is_bound(self) -> bool:
        """Whether `run` can apply steps."""
        return all(runner.is_bound for runner in self._runners.values())

    def run(self, output: str, steps: ScoreSteps, device: Device, batch: Sequence[Piece]) -> list[Matrix]:
        """The kept rows of `output` for each piece."""
        run = functools.partial(self._run, self._runners[device], output, steps)
        return self._check.run(run, batch) if self.description.origin == "onnx" else run(batch)

    def trial(self) -> Piece:
        """Random input, of the length that the graph declares if it does."""
        return self._trial(next(iter(self._runners.values())))

    def _run(self, runner: Runner, output: str, steps: ScoreSteps, batch: Sequence[Piece]) -> list[Matrix]:
        description, signature = self.description, self.description.signature
        lengths = [len(piece.features) for piece in batch]
        names = [name for name in (output, signature.output_lengths) if name]
        with error_context(f"with {max(lengths)} {'samples' if description.sample_rate else 'frames'}"):
            values, is_pooled = runner.run(names, self._feed(batch, lengths), steps)
            outputs = unstack(signature, len(batch), *values)
        if description.origin == "onnx" and min(lengths) < max(lengths):
            outputs = self._unpadded(outputs, lengths)
        kept = [rows[piece.keep] for rows, piece in zip(outputs, batch, strict=True)]
        # A view would let one slow client keep a whole large batch alive.
        return [rows.copy() for rows in kept] if runner.is_bound and not is_pooled else kept

    def _feed(self, batch: Sequence[Piece], lengths: list[int]) -> dict[str, NDArray[Any]]:
        description = self.description
        feed = make_feed(description.signature, stack([piece.features for piece in batch]), lengths)
        if description.chunking:
            feed[EXTRA_CONTEXT] = np.array(batch[0].extra_context, np.int64)
            feed[MARGINS] = feed[EXTRA_CONTEXT] + (description.context or 0)
            if ivectors := [piece.ivectors for piece in batch if piece.ivectors is not None]:
                feed[IVECTOR] = stack(ivectors) if description.chunking.looped else np.concatenate(ivectors)
        return feed

    def _unpadded(self, outputs: list[Matrix], lengths: list[int]) -> list[Matrix]:
        """Cut the padding off a batch's outputs.

        The rule for output lengths came from a few trials. If it fails here, the pieces run alone.
        """
        expected = [self.description.output_frames(length) for length in lengths]
        if max(map(len, outputs)) != max(expected):
            raise InputError("the length of the output is not what probing found")
        return [rows[:count] for rows, count in zip(outputs, expected, strict=True)]

    def _trial(self, runner: Runner) -> Piece:
        d, rng = self.description, np.random.default_rng(0)
        declared = dict(zip(d.signature.input_layout, runner.session.input_shape(d.signature.input), strict=False))
        rows = declared.get("T") or d.sample_rate or _TRIAL_FRAMES
        features = rng.standard_normal((rows, d.input_dim or 40), np.float32)
        ivectors = rng.standard_normal((1, d.ivector_dim), np.float32) if d.ivector_dim else None
        return next(cut(Utterance("trial", features, ivectors, d.sample_rate), d, Options(), 1, rows))

    def _warm_up(self, runner: Runner) -> None:
        """Run a trial input, and keep the bound path only if it gives what the plain one does."""
        batch, output = [self._trial(runner)], self.description.signature.output
        (plain,) = self._run(Runner(runner.session, runner.gpu, is_bound=False), output, ScoreSteps(), batch)
        if not runner.is_bound:
            return
        try:
            (bound,) = self._run(runner, output, ScoreSteps(scale=2), batch)
            if not np.allclose(bound, 2 * plain, rtol=1e-3, atol=1e-3, equal_nan=True):
                raise InputError("its results differ")
        except OutOfMemoryError:
            raise
        except InputError as error:
            log.warning("Running %s without I/O binding, which failed its check: %s", self._name, error)
            runner.is_bound = False
