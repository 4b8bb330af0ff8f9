"""An onnxruntime session with safe settings. The only module that imports onnxruntime."""

import contextlib
import logging
import os
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from numpy.typing import NDArray

from bridge.errors import InputError
from bridge.model.device import CPU, Device, NoGpuError

# Otherwise the official wheels store a device identifier and report each session to Microsoft.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
import onnxruntime

log = logging.getLogger(__name__)

_CUDA = "CUDAExecutionProvider"
_FATAL_ONLY = 4


class Session:
    """A loaded graph. Its weights are prepacked once, here."""

    def __init__(self, model: bytes, device: Device = CPU, threads: int = 1) -> None:
        self.device = device
        try:
            self._session = _create(model, device, threads)
        except NoGpuError as error:
            if not device.optional:
                raise
            log.warning("Using the CPU, because %s", error)
            self.device = CPU
            self._session = _create(model, CPU, threads)

    def run(self, outputs: Sequence[str], feed: Mapping[str, NDArray[Any]]) -> list[NDArray[Any]]:
        """The named outputs."""
        try:
            return list(self._session.run(outputs, feed))
        except Exception as error:  # onnxruntime's errors share no other base
            raise InputError(f"the model failed: {_one_line(error)}") from None


def _create(model: bytes, device: Device, threads: int) -> Any:
    options = onnxruntime.SessionOptions()
    options.log_severity_level = _FATAL_ONLY
    # With an explicit count onnxruntime pins no threads, so the process's CPU affinity holds.
    options.intra_op_num_threads = threads
    options.inter_op_num_threads = 1
    options.add_session_config_entry("session.force_spinning_stop", "1")
    # Memory patterns are planned, and kept, for each input shape; utterances rarely repeat one.
    options.enable_mem_pattern = False
    providers: list[Any] = ["CPUExecutionProvider"]
    if device.gpu is not None:
        if _CUDA not in onnxruntime.get_available_providers():
            raise NoGpuError("this onnxruntime was built without CUDA")
        with contextlib.redirect_stdout(sys.stderr):
            onnxruntime.preload_dlls()
        cuda = {"device_id": device.gpu, "use_tf32": 0, "cudnn_conv_algo_search": "HEURISTIC"}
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
