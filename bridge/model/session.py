"""An onnxruntime session with safe settings. The only module that imports onnxruntime."""

import contextlib
import logging
import os
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bridge.errors import InputError, OutOfMemoryError
from bridge.model.device import CPU, Device, NoGpuError

# Otherwise the official wheels store a device identifier and report each session to Microsoft.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
import onnxruntime

log = logging.getLogger(__name__)

_CUDA = "CUDAExecutionProvider"
_FATAL_ONLY = 4
_OUT_OF_MEMORY = re.compile(r"(?i)failed to allocate|out of memory|bad_alloc|ALLOC_FAILED|smaller than requested")
_DTYPES = {"tensor(float)": "float32", "tensor(double)": "float64", "tensor(float16)": "float16"}


class OnDevice:
    """A tensor in the device's memory."""

    def __init__(self, value: Any, owner: object) -> None:
        self.value, self._owner = value, owner
        self.shape: tuple[int, ...] = tuple(value.shape())
        self.dtype = _DTYPES.get(value.data_type(), "")

    def numpy(self) -> NDArray[Any]:
        """A copy on the host."""
        return np.array(self.value.numpy())


class Session:
    """A loaded graph. Its weights are prepacked once, here."""

    def __init__(self, model: bytes, device: Device = CPU, threads: int = 1, *, tf32: bool = False) -> None:
        self.device = device
        try:
            self._session = _create(model, device, threads, tf32)
        except NoGpuError as error:
            if not device.optional:
                raise
            log.warning("Using the CPU, because %s", error)
            self.device = CPU
            self._session = _create(model, CPU, threads, tf32)

    def run(self, outputs: Sequence[str], feed: Mapping[str, NDArray[Any]]) -> list[NDArray[Any]]:
        """The named outputs."""
        with _failures():
            return list(self._session.run(outputs, feed))

    def run_on_device(self, outputs: Sequence[str], feed: Mapping[str, NDArray[Any]]) -> list[OnDevice]:
        """The named outputs, left where they were computed."""
        with _failures():
            binding = self._bind(feed)
            for name in outputs:
                binding.bind_output(name, "cpu" if self.device.gpu is None else "cuda", self.device.gpu or 0)
            self._session.run_with_iobinding(binding)
            return [OnDevice(value, binding) for value in binding.get_outputs()]

    def run_into(self, output: str, result: NDArray[Any], feed: Mapping[str, NDArray[Any] | OnDevice]) -> None:
        """Have `output` copied straight into `result`, which must have its shape and type."""
        with _failures():
            binding = self._bind(feed)
            binding.bind_output(output, "cpu", 0, result.dtype.type, result.shape, result.ctypes.data)
            self._session.run_with_iobinding(binding)

    def _bind(self, feed: Mapping[str, NDArray[Any] | OnDevice]) -> Any:
        binding = self._session.io_binding()
        for name, value in feed.items():
            if isinstance(value, OnDevice):
                binding.bind_ortvalue_input(name, value.value)
            else:
                binding.bind_cpu_input(name, value)
        return binding


@contextlib.contextmanager
def _failures() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # onnxruntime's errors share no other base
        kind = OutOfMemoryError if _OUT_OF_MEMORY.search(str(error)) else InputError
        raise kind(f"the model failed: {_one_line(error)}") from None


def _create(model: bytes, device: Device, threads: int, tf32: bool) -> Any:
    options = onnxruntime.SessionOptions()
    options.log_severity_level = _FATAL_ONLY
    # With an explicit count onnxruntime pins no threads, so the process's CPU affinity holds.
    options.intra_op_num_threads = threads
    options.inter_op_num_threads = 1
    # Threads that spin while they wait take the cores that decoders need.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    # Memory patterns are planned, and kept, for each input shape; utterances rarely repeat one.
    options.enable_mem_pattern = False
    providers: list[Any] = ["CPUExecutionProvider"]
    if device.gpu is not None:
        if _CUDA not in onnxruntime.get_available_providers():
            raise NoGpuError("this onnxruntime was built without CUDA")
        with contextlib.redirect_stdout(sys.stderr):
            onnxruntime.preload_dlls()
        cuda = {"device_id": device.gpu, "use_tf32": int(tf32), "cudnn_conv_algo_search": "HEURISTIC"}
        providers.insert(0, (_CUDA, cuda))
    try:
        session = onnxruntime.InferenceSession(model, options, providers, enable_fallback=0)
    except Exception as error:
        if device.gpu is None:
            raise InputError(f"onnxruntime cannot load the model: {_one_line(error)}") from None
        raise NoGpuError(f"onnxruntime cannot load the model on {device}: {_one_line(error)}") from None
    if device.gpu is not None and _CUDA not in session.get_providers():
        raise NoGpuError("onnxruntime cannot load CUDA and cuDNN: install kaldi-bridge with its cuda extra")
    # Kept only for the fallback that is switched off above, and as large as the weights.
    session._model_bytes = None
    return session


def _one_line(error: Exception) -> str:
    return " ".join(str(error).split())
