"""Models loaded in this process."""

import logging
from collections.abc import Iterable, Sequence
from concurrent.futures import Future
from contextlib import closing
from dataclasses import dataclass
from typing import Self

import numpy as np

from bridge.engine.finishing import check_options, choose_output, finish, is_finite
from bridge.engine.pieces import Piece, cut
from bridge.engine.planning import CPU_POLICY, GPU_POLICY
from bridge.engine.request import Matrix, Options, Results, Utterance
from bridge.engine.scheduler import Scheduler
from bridge.engine.window import read_ahead
from bridge.errors import InputError, naming
from bridge.importer.prepare import prepare
from bridge.model.calling import call
from bridge.model.device import Device, usable_cores
from bridge.model.session import Session
from bridge.model.source import ModelSource

log = logging.getLogger(__name__)


class Engine:
    """A device and its queue, shared by the models loaded on it."""

    def __init__(self, device: Device, threads: int) -> None:
        """`threads` is capped at the usable cores; 0 means all of them."""
        if threads < 0:
            raise InputError(f"--threads is {threads}: expected a count, or 0 for every core")
        self.device = device
        self.threads = min(threads or usable_cores(), usable_cores())
        self.scheduler = Scheduler(CPU_POLICY if device.gpu is None else GPU_POLICY)

    def open_session(self, content: bytes) -> Session:
        """Load a graph. If an optional GPU proves unusable, the engine moves to the CPU."""
        session = Session(content, self.device, self.threads)
        if session.device != self.device:
            self.device, self.scheduler.policy = session.device, CPU_POLICY
        return session

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.scheduler.close()


@dataclass
class _Job:
    key: str
    frames: int
    futures: list[Future[Matrix]]

    def cancel(self) -> None:
        for future in self.futures:
            future.cancel()


class LocalModel:
    """A `Forwarder` that any number of threads may use at once."""

    def __init__(self, engine: Engine, source: ModelSource) -> None:
        self.name, self.model_id = source.name, source.model_id
        content, self.description = prepare(source)
        with naming(source.name):
            self._session = engine.open_session(content)
        self._scheduler = engine.scheduler

    def forward(self, utterances: Iterable[Utterance], options: Options) -> Results:
        """Reading, inference and the caller's writing overlap."""
        check_options(options, self.description)
        output = choose_output(options, self.description)
        jobs = (self._submit(utterance, output) for utterance in utterances)
        window = 2 * self._scheduler.policy.batch_frames
        with closing(read_ahead(jobs, lambda job: job.frames, window, _Job.cancel)) as started:
            for job in started:
                with naming(f"utterance {job.key}"):
                    parts = [future.result() for future in job.futures]
                    whole = parts[0] if len(parts) == 1 else np.concatenate(parts)
                    if not whole.size:
                        raise InputError(f"the model gives no output for {job.frames} frames")
                    result = finish(job.key, whole.astype(np.float32, copy=False), options, self.description)
                yield job.key, result

    def _submit(self, utterance: Utterance, output: str) -> _Job:
        with naming(f"utterance {utterance.key}"):
            self._check(utterance.features)
        pieces = cut(utterance, self.description, self._scheduler.policy.piece_frames)

        def run(batch: Sequence[Piece]) -> list[Matrix]:
            outputs = call(self._session, self.description.signature, output, [p.features for p in batch])
            return [rows[piece.keep] for rows, piece in zip(outputs, batch, strict=True)]

        futures = self._scheduler.submit(pieces, run, (self, output))
        return _Job(utterance.key, len(utterance.features), futures)

    def _check(self, features: Matrix) -> None:
        if not len(features):
            raise InputError("it is empty: expected at least one frame")
        if features.shape[1] != self.description.input_dim:
            raise InputError(
                f"the features have {features.shape[1]} columns, "
                f"but {self.name} takes {self.description.input_dim}"
            )
        if not is_finite(features):
            raise InputError("NaN or inf found in features")
