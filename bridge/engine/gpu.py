"""The GPUs that an engine uses: which to take, whether each works, and why not."""

import contextlib
import logging
import random
import re
import threading
import time
from collections.abc import Iterator

from bridge.engine.buffers import BufferPool
from bridge.errors import BridgeError, DeviceLostError, InputError, OutOfMemoryError
from bridge.model.cuda_driver import Context, Driver, GpuBusyError
from bridge.model.device import DeviceChoice, NoGpuError
from bridge.model.session import OnDevice, Session, cuda_version

log = logging.getLogger(__name__)

_RETRY_SECONDS = 5
# GPUs whose free memory differs by less count as equal, so that jobs that start together spread out.
_MEMORY_STEP = 256 << 20
_CUDA_EXTRA = "install kaldi-bridge with its cuda extra"
# What onnxruntime says, amid paths of its C++ sources, and what that means.
_CAUSES = {
    "no kernel image": "onnxruntime has no kernel image for this GPU: it needs compute capability 7.5 to 9.0, or 12.0",
    "cudnn.*(unavailable|not (be )?(found|available|loaded)|cannot open)|(load|open|dlopen).*cudnn": (
        f"cuDNN, which convolutions and recurrent layers need, is missing: {_CUDA_EXTRA}"
    ),
    "failed to load|cannot open shared object": f"CUDA's libraries cannot be loaded: {_CUDA_EXTRA}",
    "failed to allocate|out of memory|ALLOC_FAILED": "it has too little free memory",
}


def explain(error: BridgeError) -> str:
    """The cause of a failure on a GPU, in plain words if it is a known one."""
    known = (cause for pattern, cause in _CAUSES.items() if re.search(pattern, str(error), re.IGNORECASE))
    cuda_says = re.search(r"CUDA (?:failure \d+:|error cuda\w+:|error \w+:) ?([^;]*[^; ])", str(error))
    return next(known, cuda_says[1] if cuda_says else str(error))


class Gpu:
    """A GPU on which a kernel has been seen to run."""

    def __init__(self, context: Context) -> None:
        from bridge.importer.graph_builder import GraphBuilder, floats, make_model, tensor

        self.context, self.device, self.buffers = context, context.device, BufferPool(context.allocate_pinned)
        self.is_lost = False
        self._probing = threading.Lock()
        g = GraphBuilder()
        g.rename(g.op("Sigmoid", "x"), "y")
        graph = make_model(g.finish([tensor("x", 1)], [tensor("y", 1)])).SerializeToString()
        try:
            self._probe = Session(graph, self.device)
            self._cells = [OnDevice.copy_of(floats([0]), self.device) for _ in range(2)]
            self._run_probe(shrink=False)
        except (InputError, NoGpuError) as error:
            raise NoGpuError(f"{context.name} cannot be used: {explain(error)}") from None

    def check(self, *, shrink: bool = False) -> None:
        """Raise DeviceLostError if it no longer runs a kernel. With `shrink`, also free its arena's unused memory."""
        try:
            self._run_probe(shrink)
        except OutOfMemoryError:
            pass
        except InputError as error:
            self.is_lost = True
            raise DeviceLostError(f"{self.device} has failed: {explain(error)}") from None

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Tell a failure of the GPU from one of the input. After most faults, CUDA fails every later call."""
        try:
            yield
        except (InputError, NoGpuError) as error:
            self.check(shrink=isinstance(error, OutOfMemoryError))
            raise

    def release(self, *, is_last_user: bool) -> None:
        """Give the GPU up. Every session on it must be gone."""
        with contextlib.suppress(DeviceLostError):
            self.check(shrink=True)
        del self._probe, self._cells, self.buffers
        self.context.release(is_last_user=is_last_user)

    def _run_probe(self, shrink: bool) -> None:
        """Run the tiny model that shows that the GPU works. It allocates nothing, so memory may be short."""
        with self._probing:
            self._probe.bind({"y": self._cells[1]}, {"x": self._cells[0]}).run(shrink=shrink)


def open_gpus(choice: DeviceChoice, *, wait: bool = False, owns_process: bool = False) -> list[Gpu]:
    """The GPUs of a choice other than `cpu`. Where any one will do, it is the one with most free memory."""
    driver = Driver()
    if driver.version[0] < (needed := cuda_version()):
        found = ".".join(map(str, driver.version))
        release = " (release 580 or later)" if needed == 13 else ""
        raise NoGpuError(f"onnxruntime needs an NVIDIA driver for CUDA {needed}{release}, and this one is for {found}")
    visible = range(driver.gpu_count)
    if missing := [index for index in choice.gpus or [0] if index not in visible]:
        raise NoGpuError(f"there is no cuda:{missing[0]} among the {len(visible)} visible GPUs")
    while True:
        try:
            return _open_free(driver, choice, owns_process)
        except GpuBusyError as error:
            if not wait:
                raise
            log.warning("Trying again in %d s, because %s", _RETRY_SECONDS, error)
            time.sleep(_RETRY_SECONDS)


def _open_free(driver: Driver, choice: DeviceChoice, owns_process: bool) -> list[Gpu]:
    indices, takes_one = list(choice.gpus or range(driver.gpu_count)), choice.kind in ("auto", "cuda")
    if takes_one and len(indices) > 1:
        random.shuffle(indices)
        indices.sort(key=lambda index: -(_free_memory(driver, index) // _MEMORY_STEP))
    gpus: list[Gpu] = []
    failures: list[NoGpuError] = []
    for index in indices:
        try:
            with contextlib.ExitStack() as on_failure:
                context = Context(driver, index)
                on_failure.callback(context.release, is_last_user=owns_process)
                gpus.append(Gpu(context))
                on_failure.pop_all()
        except NoGpuError as error:
            failures.append(error)
        if gpus and takes_one:
            return gpus
    if failures and (choice.gpus or not gpus):
        for gpu in gpus:
            gpu.release(is_last_user=False)
        is_busy = any(isinstance(error, GpuBusyError) for error in failures)
        raise (GpuBusyError if is_busy else NoGpuError)("; ".join(map(str, failures)))
    for failure in failures:
        log.warning("Leaving a GPU out, because %s", failure)
    return gpus


def _free_memory(driver: Driver, index: int) -> int:
    with contextlib.suppress(GpuBusyError), contextlib.ExitStack() as stack:
        stack.callback((context := Context(driver, index)).release)
        return context.free_memory()
    return 0
