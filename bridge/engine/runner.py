"""One graph on one device."""

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bridge.engine.buffers import BufferPool
from bridge.engine.gpu import Gpu
from bridge.engine.io_binding import Arrays, BoundSession, Tables
from bridge.engine.postprocess import ScoreSteps
from bridge.model.session import OnDevice, Session


class Runner:
    """A session, and the way in which its device is best called. A dead GPU raises DeviceLostError."""

    def __init__(self, session: Session, gpu: Gpu | None = None, *, is_bound: bool = True) -> None:
        self.session, self.gpu, self.is_bound = session, gpu, is_bound and gpu is not None
        self._bound = BoundSession(session, gpu.buffers if gpu else BufferPool(lambda _: None, 0))
        self._watching = gpu.watching if gpu else contextlib.nullcontext

    def run(self, names: Sequence[str], feed: Arrays, steps: ScoreSteps) -> tuple[list[NDArray[Any]], bool]:
        """Run a batch, as `BoundSession.run` does. Only a runner that `is_bound` takes `steps`."""
        with self._watching():
            return self._bound.run(names, feed, steps) if self.is_bound else (self.session.run(names, feed), False)

    def step(self, feed: Arrays, states: Tables, shape: tuple[int, ...]) -> NDArray[np.float32]:
        """Run one step of a batch of live streams, as `BoundSession.step` does, but on any device."""
        with self._watching():
            return self._bound.step(feed, states, shape)

    def zeros(self, rows: int, shapes: Mapping[str, Sequence[int]]) -> Tables:
        """Float32 tables on the device, whose rows have those shapes."""
        with self._watching():
            arrays = {name: np.zeros((rows, *shape), np.float32) for name, shape in shapes.items()}
            return Tables(self.session, {n: OnDevice.copy_of(x, self.session.device) for n, x in arrays.items()})
