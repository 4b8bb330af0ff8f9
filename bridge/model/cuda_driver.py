"""The few calls to NVIDIA's driver that onnxruntime does not offer."""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager

from bridge.model.device import Device, NoGpuError

HostBuffer = ctypes.Array[ctypes.c_char]

_PORTABLE = 1


class GpuBusyError(NoGpuError):
    """A GPU grants no context: another process has it in exclusive mode, or has all of its memory."""


class Driver:
    """The driver's library, initialised."""

    def __init__(self) -> None:
        try:
            self.functions = ctypes.CDLL("libcuda.so.1")
        except OSError:
            raise NoGpuError("no NVIDIA driver (libcuda.so.1) is installed") from None
        if status := self.functions.cuInit(0):
            raise NoGpuError(f"the NVIDIA driver finds no usable GPU (CUDA error {status})")

    @property
    def gpu_count(self) -> int:
        """The GPUs that this process can see."""
        self.functions.cuDeviceGetCount(ctypes.byref(count := ctypes.c_int()))
        return count.value

    @property
    def version(self) -> tuple[int, int]:
        """The newest CUDA that it supports, as major and minor."""
        self.functions.cuDriverGetVersion(ctypes.byref(version := ctypes.c_int()))
        return version.value // 1000, version.value % 1000 // 10


class Context:
    """A hold on a GPU's primary context, which onnxruntime uses too."""

    def __init__(self, driver: Driver, index: int) -> None:
        self.device, self._functions = Device(index), driver.functions
        self._handle, self._context = ctypes.c_int(), ctypes.c_void_p()
        self._functions.cuDeviceGet(ctypes.byref(self._handle), index)
        if self._functions.cuDevicePrimaryCtxRetain(ctypes.byref(self._context), self._handle):
            raise GpuBusyError(f"{self.device} is busy")

    @property
    def name(self) -> str:
        """The GPU's number, and the name that the driver gives it."""
        self._functions.cuDeviceGetName(name := ctypes.create_string_buffer(256), len(name), self._handle)
        return f"{self.device} ({name.value.decode(errors='replace')})"

    def free_memory(self) -> int:
        """A GPU's free memory, in bytes."""
        free, total = ctypes.c_size_t(), ctypes.c_size_t()
        with self._current():
            self._functions.cuMemGetInfo_v2(ctypes.byref(free), ctypes.byref(total))
        return free.value

    def allocate_pinned(self, size: int) -> HostBuffer | None:
        """Host memory that the GPU can copy to directly, kept as long as the context; None if there is none to give."""
        with self._current():
            status = self._functions.cuMemHostAlloc(
                ctypes.byref(address := ctypes.c_void_p()), ctypes.c_size_t(size), _PORTABLE
            )
        return None if status or not address.value else (ctypes.c_char * size).from_address(address.value)

    def release(self, *, is_last_user: bool = False) -> None:
        """Let go. CUDA's runtime has a hold of its own once onnxruntime has run, which only a reset ends."""
        self._functions.cuDevicePrimaryCtxRelease_v2(self._handle)
        if is_last_user and (reset := getattr(self._functions, "cuDevicePrimaryCtxReset_v2", None)):
            reset(self._handle)

    @contextmanager
    def _current(self) -> Iterator[None]:
        self._functions.cuCtxPushCurrent_v2(self._context)
        try:
            yield
        finally:
            self._functions.cuCtxPopCurrent_v2(ctypes.byref(ctypes.c_void_p()))
