"""An onnxruntime session with safe settings. The only module that imports onnxruntime."""

import contextlib
import functools
import os
import re
import sys
import threading
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from bridge.errors import BridgeError, InputError, OutOfMemoryError
from bridge.model.device import CPU, Device, NoGpuError
from bridge.model.split_model import PLACEHOLDER, SplitModel

# Otherwise the official wheels store a device identifier and report each session to Microsoft.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
import onnxruntime

_CUDA = "CUDAExecutionProvider"
_FATAL_ONLY = 4
_SAME_AS_REQUESTED = 1
_OUT_OF_MEMORY = re.compile(r"(?i)failed to allocate|out of memory|bad_alloc|ALLOC_FAILED|smaller than requested")
_PRODUCT = re.compile("MatMul|Gemm|Conv|LSTM|GRU|RNN|Attention")
_DTYPES = {"tensor(float)": "float32", "tensor(double)": "float64", "tensor(float16)": "float16"}
# The first would make a Kaldi model with attention need cuDNN. A Split of unequal parts makes four copies to the GPU.
_NOT_FOR_GPUS = {"BiasSoftmaxFusion", "GatherSliceToSplitFusion"}
_preparing = threading.Lock()


class OnDevice:
    """A tensor in a device's memory."""

    def __init__(self, value: Any, owner: object = None) -> None:
        self.value, self._owner = value, owner
        self.shape: tuple[int, ...] = tuple(value.shape())
        self.dtype = _DTYPES.get(value.data_type(), "")

    @classmethod
    def copy_of(cls, array: NDArray[Any], device: Device) -> Self:
        """On the CPU it is not a copy, but the array's own memory."""
        with _failures():
            return cls(onnxruntime.OrtValue.ortvalue_from_numpy(array, *_place(device)))

    def overwrite(self, array: NDArray[Any]) -> None:
        """Copy in an array of the same size."""
        with _failures():
            self.value.update_inplace(array)

    def numpy(self) -> NDArray[Any]:
        """A copy on the host."""
        with _failures():
            return np.array(self.value.numpy())


class DeviceView(NamedTuple):
    """A tensor that lies inside a larger one."""

    whole: OnDevice
    offset: int
    """In bytes."""
    shape: tuple[int, ...]
    dtype: np.dtype[Any]


Feed = Mapping[str, NDArray[Any] | OnDevice | DeviceView]
Results = Mapping[str, NDArray[Any] | OnDevice]


def cuda_version() -> int:
    """The major version of CUDA that this onnxruntime was built for."""
    if _CUDA not in onnxruntime.get_available_providers():
        raise NoGpuError("this onnxruntime was built without CUDA")
    return int(onnxruntime.cuda_version.partition(".")[0])


class Session:
    """A loaded graph. Its weights are prepacked once, here."""

    def __init__(
        self, model: SplitModel | bytes, device: Device = CPU, threads: int = 1, *, tf32: bool = False
    ) -> None:
        self.device, split = device, SplitModel(model) if isinstance(model, bytes) else model
        try:
            self._session = _create(split, device, threads, tf32)
        except BridgeError:
            if not split.path or split.path.exists():
                raise
            self._session = _create(split._replace(path=None), device, threads, tf32)  # the cache has just dropped it
        places = zip(self._session.get_inputs(), self._session.get_input_memory_infos(), strict=True)
        self.device_inputs = {value.name for value, memory in places if device == CPU or memory.name.lower() != "cpu"}
        """The inputs that are read on the device. The others serve arithmetic on shapes, which stays on the host."""

    def input_shape(self, name: str) -> list[int]:
        """The sizes that the graph declares, with 0 for any that is free."""
        shape = next(value.shape for value in self._session.get_inputs() if value.name == name)
        return [size if isinstance(size, int) and size > 0 else 0 for size in shape]

    def count_products(self) -> tuple[int, int]:
        """For a GPU's session: how many of the matrix products fell to the CPU, and how many there are."""
        parts = self._session.get_provider_graph_assignment_info()
        on_cpu = [part.ep_name != _CUDA for part in parts for n in part.get_nodes() if _PRODUCT.search(n.op_type)]
        return sum(on_cpu), len(on_cpu)

    def run(self, outputs: Sequence[str], feed: Mapping[str, NDArray[Any]]) -> list[NDArray[Any]]:
        """The named outputs."""
        with _failures():
            return list(self._session.run(outputs, feed))

    def bind(self, results: Results, feed: Feed) -> "Binding":
        """Tie some outputs and inputs to their memory, for any number of runs."""
        return Binding(self._session, self.device).update(results, feed)


class Binding:
    """Where a session's inputs lie, and where its outputs are to be written. One thread at a time may use it."""

    def __init__(self, session: Any, device: Device) -> None:
        self._session, self._device, self._binding = session, device, session.io_binding()

    def update(self, results: Results, feed: Feed) -> Self:
        """Bind more, or bind again. `results` must have their outputs' shapes and types, and outlive the run."""
        binding = self._binding
        with _failures():
            for name, x in feed.items():
                if isinstance(x, DeviceView):
                    address = x.whole.value.data_ptr() + x.offset
                    binding.bind_input(name, *_place(self._device), x.dtype.type, x.shape, address)
                else:
                    # bind_cpu_input refuses an input that has a default.
                    value = x.value if isinstance(x, OnDevice) else onnxruntime.OrtValue.ortvalue_from_numpy(x)
                    binding.bind_ortvalue_input(name, value)
            for name, result in results.items():
                if isinstance(result, OnDevice):
                    binding.bind_ortvalue_output(name, result.value)
                else:
                    binding.bind_output(name, "cpu", 0, result.dtype.type, result.shape, result.ctypes.data)
        return self

    def run(self, *, shrink: bool = False) -> None:
        """Write the outputs. With `shrink`, the GPU's arena then gives back whatever no session is using."""
        with _failures():
            options = onnxruntime.RunOptions() if shrink else None
            if options:
                options.add_run_config_entry("memory.enable_memory_arena_shrinkage", f"gpu:{self._device.gpu}")
            self._session.run_with_iobinding(self._binding, options)

    def run_on_device(self, outputs: Sequence[str]) -> list[OnDevice]:
        """The named outputs, in memory that onnxruntime allocates on the device."""
        with _failures():
            for name in outputs:
                self._binding.bind_output(name, *_place(self._device))
            self.run()
            return [OnDevice(value, self._binding) for value in self._binding.get_outputs()]


def _place(device: Device) -> tuple[str, int]:
    return ("cpu", 0) if device.gpu is None else ("cuda", device.gpu)


@contextlib.contextmanager
def _failures() -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # onnxruntime's errors share no other base
        kind = OutOfMemoryError if _OUT_OF_MEMORY.search(str(error)) else InputError
        raise kind(f"the model failed: {_one_line(error)}") from None


def _create(model: SplitModel, device: Device, threads: int, tf32: bool) -> Any:
    options = onnxruntime.SessionOptions()
    options.log_severity_level = _FATAL_ONLY
    # With an explicit count onnxruntime pins no threads, so the process's CPU affinity holds.
    options.intra_op_num_threads = threads
    options.inter_op_num_threads = 1
    # Threads that spin while they wait take the cores that decoders need.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    # Memory patterns are planned, and kept, for each input shape; utterances rarely repeat one.
    options.enable_mem_pattern = False
    graph = model.graph
    if model.weights and model.path:
        graph = graph.replace(PLACEHOLDER.encode(), model.path.name.encode())
        folder = os.fsencode(model.path.parent.resolve())
        options.add_session_config_entry("session.model_external_initializers_file_folder_path", folder)
    elif model.weights:
        options.add_external_initializers_from_files_in_memory([PLACEHOLDER], [model.weights], [len(model.weights)])
    unwanted = set() if device.gpu is None else _NOT_FOR_GPUS
    providers: list[Any] = ["CPUExecutionProvider"]
    try:
        if device.gpu is not None:
            with _preparing:
                _prepare_gpu(device.gpu)
            # Weights stay out of the arena, so that a model's memory goes back to the driver with the model.
            for key in (
                "use_env_allocators",
                "use_device_allocator_for_initializers",
                "record_ep_graph_assignment_info",
            ):
                options.add_session_config_entry(f"session.{key}", "1")
            cuda = {"device_id": device.gpu, "use_tf32": int(tf32), "cudnn_conv_algo_search": "HEURISTIC"}
            providers.insert(0, (_CUDA, cuda))
        session = onnxruntime.InferenceSession(
            graph, options, providers, enable_fallback=0, disabled_optimizers=unwanted
        )
    except Exception as error:
        if device.gpu is None:
            raise InputError(f"onnxruntime cannot load the model: {_one_line(error)}") from None
        raise NoGpuError(_one_line(error)) from None
    if device.gpu is not None and _CUDA not in session.get_providers():
        raise NoGpuError("Failed to load CUDA's libraries")
    # Kept only for the fallback that is switched off above, and as large as the weights.
    session._model_bytes = None
    return session


@functools.cache
def _prepare_gpu(index: int) -> None:
    """Load CUDA's libraries, and give the GPU one arena for all sessions: one each would keep every peak."""
    onnxruntime.set_default_logger_severity(_FATAL_ONLY)
    with contextlib.redirect_stdout(sys.stderr):
        onnxruntime.preload_dlls()
    kinds = onnxruntime.OrtAllocatorType.ORT_ARENA_ALLOCATOR, index, onnxruntime.OrtMemType.DEFAULT
    arena = onnxruntime.OrtArenaCfg({"arena_extend_strategy": _SAME_AS_REQUESTED})
    onnxruntime.create_and_register_allocator_v2(_CUDA, onnxruntime.OrtMemoryInfo("Cuda", *kinds), {}, arena)


def _one_line(error: Exception) -> str:
    return " ".join(str(error).split())
