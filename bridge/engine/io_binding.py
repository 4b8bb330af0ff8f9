"""The GPU's way to run a batch: the output stays on the device for its log and priors, then comes back once."""

import threading
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray

from bridge.engine.buffers import BufferPool
from bridge.engine.postprocess import TINY, ScoreSteps
from bridge.importer.graph_builder import GraphBuilder, floats, make_model, tensor
from bridge.model.session import Session


class BoundSession:
    """A session with its inputs and outputs bound to pooled buffers."""

    def __init__(self, session: Session, buffers: BufferPool) -> None:
        self._session, self._buffers = session, buffers
        self._finishers: dict[tuple[str, bool, bool], Session] = {}
        self._lock = threading.Lock()

    def run(
        self, names: Sequence[str], feed: Mapping[str, NDArray[Any]], steps: ScoreSteps
    ) -> tuple[list[NDArray[Any]], bool]:
        """The outputs, the first after `steps` and as float32; and whether that one is in a pooled buffer."""
        first, *others = self._session.run_on_device(names, {name: self._staged(x) for name, x in feed.items()})
        pooled = self._buffers.take(first.shape, np.float32)
        result = np.empty(first.shape, np.float32) if pooled is None else pooled
        if result.size:
            priors = np.frombuffer(steps.log_priors or bytes(4), np.float32)
            inputs: dict[str, Any] = {"x": first, "log_priors": priors, "scale": floats([steps.scale])}
            self._finisher(first.dtype, steps).run_into("y", result, inputs)
        return [result, *(other.numpy() for other in others)], pooled is not None

    def _staged(self, x: NDArray[Any]) -> NDArray[Any]:
        if x.ndim < 2 or (pinned := self._buffers.take(x.shape, x.dtype)) is None:
            return x
        pinned[...] = x
        return pinned

    def _finisher(self, dtype: str, steps: ScoreSteps) -> Session:
        key = dtype, steps.log, steps.exp
        with self._lock:
            if key not in self._finishers:
                self._finishers[key] = Session(_finishing_graph(*key), self._session.device)
            return self._finishers[key]


def _finishing_graph(dtype: str, takes_log: bool, takes_exp: bool) -> bytes:
    g = GraphBuilder()
    x = g.op("Cast", "x", to=onnx.TensorProto.FLOAT)
    x = g.op("Log", g.op("Add", x, floats(TINY))) if takes_log else x
    x = g.op("Mul", g.op("Sub", x, "log_priors"), "scale")
    g.rename(g.op("Exp", x) if takes_exp else x, "y")
    element = onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    graph = g.finish([tensor("x", element=element), tensor("log_priors", None), tensor("scale", 1)], [tensor("y")])
    return bytes(make_model(graph).SerializeToString())
