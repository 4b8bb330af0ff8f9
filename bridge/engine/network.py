"""One loaded graph."""

import functools
import logging
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from bridge.allocator import release_free_memory
from bridge.engine.batch_check import BatchCheck
from bridge.engine.buffers import BufferPool
from bridge.engine.engine import Engine
from bridge.engine.pieces import Piece, cut
from bridge.engine.postprocess import ScoreSteps
from bridge.errors import InputError, error_context
from bridge.forward.request import Matrix, Options, Utterance
from bridge.importer.prepare import prepare
from bridge.model.description import EXTRA_CONTEXT, IVECTOR, MARGINS
from bridge.model.source import ModelSource
from bridge.model.tensor_layout import make_feed, stack, unstack

if TYPE_CHECKING:
    from bridge.engine.io_binding import BoundSession

log = logging.getLogger(__name__)


class OnnxNetwork:
    """A loaded ONNX graph, which runs batches of pieces."""

    def __init__(self, engine: Engine, source: ModelSource) -> None:
        content, self.description = prepare(source, engine.precision)
        with error_context(source.name):
            self._session = engine.open_session(content)
        del content
        release_free_memory()
        self._check = BatchCheck(source.name)
        self._bound: BoundSession | None = None
        if engine.buffers:
            self._bind(engine.buffers, source.name)

    @property
    def is_bound(self) -> bool:
        """Whether `run` can apply steps."""
        return self._bound is not None

    def run(self, output: str, steps: ScoreSteps, batch: Sequence[Piece]) -> list[Matrix]:
        """The kept rows of `output` for each piece."""
        run = functools.partial(self._run, output, steps)
        return self._check.run(run, batch) if self.description.origin == "onnx" else run(batch)

    def _run(self, output: str, steps: ScoreSteps, batch: Sequence[Piece]) -> list[Matrix]:
        description, signature = self.description, self.description.signature
        lengths = [len(piece.features) for piece in batch]
        names = [name for name in (output, signature.output_lengths) if name]
        with error_context(f"with {max(lengths)} {'samples' if description.sample_rate else 'frames'}"):
            if self._bound:
                values, is_pooled = self._bound.run(names, self._feed(batch, lengths), steps)
            else:
                values, is_pooled = self._session.run(names, self._feed(batch, lengths)), False
            outputs = unstack(signature, len(batch), *values)
        if description.origin == "onnx" and min(lengths) < max(lengths):
            outputs = self._unpadded(outputs, lengths)
        kept = [rows[piece.keep] for rows, piece in zip(outputs, batch, strict=True)]
        # A view would let one slow client keep a whole large batch alive.
        return [rows.copy() for rows in kept] if self._bound and not is_pooled else kept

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

    def _bind(self, buffers: BufferPool, name: str) -> None:
        """Warm the device up, and use the bound path only if it gives what the plain one does."""
        from bridge.engine.io_binding import BoundSession

        d = self.description
        rng = np.random.default_rng(0)
        features = rng.standard_normal((d.sample_rate or 61, d.input_dim or 40), np.float32)
        ivectors = rng.standard_normal((1, d.ivector_dim), np.float32) if d.ivector_dim else None
        batch = [next(cut(Utterance("", features, ivectors, d.sample_rate), d, Options(), 1, len(features)))]
        try:
            (plain,) = self.run(d.signature.output, ScoreSteps(), batch)
            self._bound = BoundSession(self._session, buffers)
            (bound,) = self.run(d.signature.output, ScoreSteps(scale=2), batch)
            if not np.allclose(bound, 2 * plain, rtol=1e-3, atol=1e-3):
                raise InputError("its results differ")
        except InputError as error:
            log.warning("Running %s without I/O binding, which failed its check: %s", name, error)
            self._bound = None
