"""The GPU's way to run a batch: its inputs go up in one copy, and its scores come back, finished, in one."""

import functools
import threading
from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bridge.engine.buffers import BufferPool
from bridge.engine.postprocess import TINY, ScoreSteps
from bridge.model.session import Binding, DeviceView, Feed, OnDevice, Results, Session

# What CUDA's own allocator gives, and its kernels may count on.
_ALIGNMENT = 256
_KEPT_FINISHERS = 16

Arrays = Mapping[str, NDArray[Any]]


class Tables:
    """The tables that hold live streams' states, on a session's device. Its graph changes them where they lie."""

    def __init__(self, session: Session, states: Mapping[str, OnDevice]) -> None:
        self._bind = functools.partial(session.bind, {f"next_{name}": table for name, table in states.items()}, states)
        # Binding them all takes a tenth of a step's time, so bindings are kept: one for each run at a time.
        self._idle: deque[Binding] = deque()

    def run(self, results: Results, feed: Feed) -> None:
        """Run the graph, with these other outputs and inputs."""
        try:
            binding = self._idle.pop()
        except IndexError:
            binding = self._bind()
        binding.update(results, feed).run()
        self._idle.append(binding)


class BoundSession:
    """A session with its inputs and outputs bound to pooled buffers."""

    def __init__(self, session: Session, buffers: BufferPool) -> None:
        self._session, self._buffers = session, buffers
        self._finisher = functools.lru_cache(_KEPT_FINISHERS)(
            lambda dtype, steps: Session(_finishing_graph(dtype, steps), session.device)
        )
        self._of_thread = threading.local()

    def run(self, names: Sequence[str], feed: Arrays, steps: ScoreSteps) -> tuple[list[NDArray[Any]], bool]:
        """The outputs, the first after `steps` and as float32; and whether that one is in a pooled buffer."""
        first, *others = self._session.bind({}, self._uploaded(feed)).run_on_device(names)
        pooled = self._buffers.take(first.shape, np.float32)
        result = np.empty(first.shape, np.float32) if pooled is None else pooled
        if result.size:
            self._finisher(first.dtype, steps).bind({"y": result}, {"x": first}).run()
        return [result, *(other.numpy() for other in others)], pooled is not None

    def step(self, feed: Arrays, states: Tables, shape: tuple[int, ...]) -> NDArray[np.float32]:
        """The `output` of a graph for live streams, which has that shape. `states` are changed where they lie."""
        result = self._host_array(shape, np.float32)
        states.run({"output": result}, self._uploaded(feed))
        return result

    def _host_array(self, shape: tuple[int, ...], dtype: type) -> NDArray[Any]:
        pinned = self._buffers.take(shape, dtype)
        return np.empty(shape, dtype) if pinned is None else pinned

    def _uploaded(self, feed: Arrays) -> Feed:
        """Copy the inputs that the GPU reads into this thread's buffer there, which holds them until its next batch."""
        if self._session.device.gpu is None:
            return feed
        offsets, size = {}, 0
        for name in feed.keys() & self._session.device_inputs:
            offsets[name], size = size, size + -(-feed[name].nbytes // _ALIGNMENT) * _ALIGNMENT
        # Only a whole buffer can be copied, so there is one for each power of two.
        size = 1 << max(size - 1, 0).bit_length()
        packed, buffers = self._host_array((size,), np.uint8), vars(self._of_thread)
        for name, offset in offsets.items():
            packed[offset : offset + feed[name].nbytes] = feed[name].reshape(-1).view(np.uint8)
        if whole := buffers.get(str(size)):
            whole.overwrite(packed)
        else:
            whole = buffers[str(size)] = OnDevice.copy_of(packed, self._session.device)
        return {**feed, **{n: DeviceView(whole, at, feed[n].shape, feed[n].dtype) for n, at in offsets.items()}}


def _finishing_graph(dtype: str, steps: ScoreSteps) -> bytes:
    import onnx

    from bridge.importer.graph_builder import GraphBuilder, floats, make_model, tensor

    g = GraphBuilder()
    x = "x" if dtype == "float32" else g.op("Cast", "x", to=onnx.TensorProto.FLOAT)
    x = g.op("Log", g.op("Add", x, floats(TINY))) if steps.log else x
    x = g.op("Sub", x, np.frombuffer(steps.log_priors, np.float32)) if steps.log_priors else x
    x = g.op("Mul", x, floats(steps.scale)) if steps.scale != 1 else x
    g.rename(g.op("Exp", x) if steps.exp else x, "y")
    element = onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    return bytes(make_model(g.finish([tensor("x", element=element)], [tensor("y")])).SerializeToString())
