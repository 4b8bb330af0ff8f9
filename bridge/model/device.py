"""Choose the CPU or a GPU."""

import ctypes
import logging
import os
import re
import time
from dataclasses import dataclass
from typing import Literal

from bridge.errors import BridgeError, InputError

log = logging.getLogger(__name__)

Precision = Literal["float32", "tf32", "fp16", "int8"]

_RETRY_SECONDS = 5
_PORTABLE = 1


@dataclass(frozen=True)
class Device:
    """The CPU or a GPU."""

    gpu: int | None = None
    optional: bool = False
    """Whether the CPU will do if onnxruntime turns out unable to use this GPU."""

    def __str__(self) -> str:
        return "cpu" if self.gpu is None else f"cuda:{self.gpu}"


CPU = Device()


class NoGpuError(BridgeError):
    """A GPU was asked for and cannot be used."""


def usable_cores() -> int:
    """The cores that this process may run on."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def choose_device(name: str, *, wait: bool = False) -> Device:
    """Resolve `auto`, `cpu`, `cuda` or `cuda:N`. With `wait`, a busy GPU is waited for."""
    found = re.fullmatch(r"auto|cpu|cuda(?::([0-9]{1,4}))?", name)
    if not found:
        raise InputError(f"invalid device {name!r}: expected auto, cpu, cuda or cuda:N")
    if name == "cpu":
        return CPU
    try:
        return Device(_claim_gpu(int(found[1]) if found[1] else None, wait), optional=name == "auto")
    except NoGpuError as error:
        if name != "auto":
            raise NoGpuError(f"a GPU was asked for, but {error}") from error
        log.info("Using the CPU, because %s", error)
        return CPU


def cuda_driver() -> ctypes.CDLL:
    """NVIDIA's driver library, initialised."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        raise NoGpuError("no NVIDIA driver (libcuda.so.1) is installed") from None
    if status := driver.cuInit(0):
        raise NoGpuError(f"the NVIDIA driver finds no usable GPU (CUDA error {status})")
    return driver


def gpu_name(device: Device) -> str:
    """A GPU's number, and the name that the driver gives it."""
    driver, handle, name = cuda_driver(), ctypes.c_int(), ctypes.create_string_buffer(256)
    driver.cuDeviceGet(ctypes.byref(handle), device.gpu)
    driver.cuDeviceGetName(name, len(name), handle)
    return f"{device} ({name.value.decode(errors='replace')})"


def allocate_pinned(device: Device, size: int) -> "ctypes.Array[ctypes.c_char] | None":
    """Host memory that `device` can copy to directly, kept for good; None if the driver has none to give."""
    if device.gpu is None:
        return (ctypes.c_char * size)()
    driver, pointer = cuda_driver(), ctypes.c_void_p()
    if not (context := _context(driver, device.gpu)) or driver.cuCtxSetCurrent(context):
        return None
    if driver.cuMemHostAlloc(ctypes.byref(pointer), ctypes.c_size_t(size), _PORTABLE) or not pointer.value:
        return None
    return (ctypes.c_char * size).from_address(pointer.value)


def _context(driver: ctypes.CDLL, index: int) -> ctypes.c_void_p | None:
    """The context that onnxruntime will use too."""
    handle, context = ctypes.c_int(), ctypes.c_void_p()
    driver.cuDeviceGet(ctypes.byref(handle), index)
    return None if driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), handle) else context


def _claim_gpu(wanted: int | None, wait: bool) -> int:
    """The first GPU that grants a context. In exclusive mode, that is the first free one."""
    driver = cuda_driver()
    count = ctypes.c_int()
    driver.cuDeviceGetCount(ctypes.byref(count))
    candidates = [index for index in range(count.value) if wanted in (None, index)]
    if not candidates:
        raise NoGpuError(f"there is no cuda:{wanted or 0} among the {count.value} visible GPUs")
    while True:
        for index in candidates:
            if _context(driver, index):
                return index
        if not wait:
            raise NoGpuError("every GPU is busy")
        log.warning("Every GPU is busy; trying again in %d s", _RETRY_SECONDS)
        time.sleep(_RETRY_SECONDS)
