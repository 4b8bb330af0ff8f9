"""The devices and their queues, shared by the models loaded on them."""

import contextlib
import logging
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Self

from bridge.engine.gpu import Gpu, explain, open_gpus
from bridge.engine.runner import Runner
from bridge.engine.scheduler import Scheduler
from bridge.errors import DeviceLostError, InputError, error_context
from bridge.frames.batches import Budget
from bridge.model.cores import usable_cores
from bridge.model.description import Description
from bridge.model.device import CPU, Device, DeviceChoice, NoGpuError, Precision
from bridge.model.session import Session
from bridge.model.split_model import SplitModel

log = logging.getLogger(__name__)

WarmUp = Callable[[Runner], object]

_PIECE_FRAMES = 2048
# Without a recurrence, a few chunks keep a core at its peak, and more only take memory. Larger weights, which must be
# read from further away for each batch, are worth more.
_LEAST_WINDOW_FRAMES, _MODEL_BYTES_A_FRAME = 512, 32_000
_PIECE_OUTPUT_BYTES = 16 << 20
# The limits for a shared engine, where one utterance must not take the memory of all.
MAX_SECONDS = 4 * 3600
MAX_ATTENTION_SECONDS = 180
MAX_PIECE_OUTPUT_BYTES = 2 << 30


@dataclass(frozen=True)
class EngineResources:
    """The device, threads and limits that an engine may use."""

    device: str = "cpu"
    """As `--device` gives it."""
    threads: int = 1
    """Capped at the usable cores; 0 means all of them."""
    batch_frames: int = 0
    """If not 0, batch up to this many frames whether it pays or not."""
    precision: Precision = "float32"
    is_shared: bool = False
    max_seconds: float = 0
    """For a shared engine, in place of its usual limits on an utterance's length."""
    waits: bool = False
    """Whether to wait for a GPU that is busy."""
    owns_process: bool = False
    """Whether nothing else in the process uses a GPU, so that one that is given up may be reset."""
    side_by_side: bool = False
    """Whether each thread of the CPU runs a batch of its own. That is faster, if many small ones are ready at once."""

    def __post_init__(self) -> None:
        DeviceChoice.parse(self.device)
        if min(self.threads, self.batch_frames) < 0:
            raise InputError("expected --threads and --batch-frames to be 0 or more")


class Engine:
    """Places graphs on devices, sizes the work, and owns the scheduler that runs it."""

    def __init__(self, resources: EngineResources) -> None:
        self._resources, self._choice = resources, DeviceChoice.parse(resources.device)
        self.precision = resources.precision
        self.threads = min(resources.threads or usable_cores(), usable_cores())
        self.scheduler = Scheduler()
        self._changing = threading.Lock()
        self.gpus = self._open_gpus()
        if self.precision == ("int8" if self.gpus else "tf32"):
            right, wrong = ("the CPU", self.gpus[0].device) if self.gpus else ("a GPU", CPU)
            raise InputError(f"--precision={self.precision} is for {right}, not {wrong}")

    def place(self, name: str, content: SplitModel, warm_up: WarmUp, threads: int = 0) -> dict[Device, Runner]:
        """Load a graph on each GPU where `warm_up` shows that it runs; with `auto`, failing that, on the CPU."""
        runners: dict[Device, Runner] = {}
        failures: list[str] = []
        cpu_workers = self.threads if self._resources.side_by_side else 1

        def on_cpu() -> Runner:
            with error_context(name):
                return Runner(Session(content, CPU, threads or self.threads // cpu_workers))

        for gpu in self.gpus:
            try:
                runners[gpu.device] = self._on_gpu(gpu, name, content, warm_up, threads, on_cpu)
            except (NoGpuError, DeviceLostError) as error:
                failures.append(f"{name} cannot run on {gpu.device}: {explain(error)}")
                if self._choice.gpus and not gpu.is_lost:
                    raise NoGpuError(failures[-1]) from None
        if failures and not runners and (self._choice.kind != "auto" or self.precision == "tf32"):
            raise NoGpuError("; ".join(failures))
        for failure in failures:
            log.warning("%s, because %s", "Leaving a GPU out" if runners else "Using the CPU", failure)
        runners = runners or {CPU: on_cpu()}
        for device in runners:
            # On a GPU, one batch is being copied while another is computed.
            self.scheduler.add_device(device, self._budget(device), workers=cpu_workers if device == CPU else 2)
        return runners

    def release_idle_gpus(self) -> None:
        """Give up for good the GPUs that no graph has been placed on, so that other jobs can have them."""
        with self._changing:
            for gpu in [gpu for gpu in self.gpus if gpu.device not in self.scheduler.lanes]:
                self.gpus.remove(gpu)
                gpu.release(is_last_user=self._resources.owns_process)

    def check_gpus(self, *, shrink: bool = False) -> None:
        """Drop any GPU that has died. With `shrink`, the others give back the memory that they are not using."""
        with self._changing:
            for gpu in (gpu for gpu in self.gpus if gpu.device in self.scheduler.lanes):
                try:
                    gpu.check(shrink=shrink)
                except DeviceLostError as error:
                    self.scheduler.drop_device(gpu.device, error)

    def _open_gpus(self) -> list[Gpu]:
        resources, is_auto = self._resources, self._choice.kind == "auto"
        if self._choice.kind == "cpu" or (is_auto and self.precision == "int8"):
            return []
        try:
            return open_gpus(self._choice, wait=resources.waits, owns_process=resources.owns_process)
        except NoGpuError as error:
            if not is_auto:
                raise NoGpuError(f"a GPU was asked for, but {error}") from None
            log.info("Using the CPU, because %s", error)
            return []

    def _on_gpu(
        self, gpu: Gpu, name: str, content: SplitModel, warm_up: WarmUp, threads: int, on_cpu: Callable[[], Runner]
    ) -> Runner:
        with gpu.watching():
            session = Session(content, gpu.device, threads or self.threads, tf32=self.precision == "tf32")
        stranded, products = session.count_products()
        if stranded:
            problem = (
                f"{stranded} of its {products} matrix products have no CUDA kernel, as is usual in quantised models"
            )
            if self._choice.kind == "auto" and 2 * stranded >= products:
                raise NoGpuError(problem)
            log.warning("%s runs partly on the CPU, so --device cpu may be faster: %s", name, problem)
        runner = Runner(session, gpu)
        try:
            warm_up(runner)
        except InputError as error:
            with contextlib.suppress(InputError):  # if the CPU fails too, it is the trial that the model refuses
                warm_up(on_cpu())
                raise NoGpuError(str(error)) from None
        return runner

    def piece_frames(self, description: Description) -> int:
        """The most frames in a piece.

        Longer utterances are cut, where that changes nothing, so that activations and outputs stay small.
        """
        return int(min(max(_PIECE_OUTPUT_BYTES / _bytes_a_frame(description), 256), _PIECE_FRAMES))

    def window_frames(self, description: Description, devices: Sequence[Device], model_bytes: int) -> float:
        """The frames that one stream may have in flight. Alone it must fill the batches; on a server, others help."""
        frames = sum(lane.full_budget.frames * lane.workers for lane in map(self.scheduler.lanes.__getitem__, devices))
        chunking, is_chosen = description.chunking, self._resources.batch_frames or CPU not in devices
        if chunking and not (chunking.sees_start or chunking.sees_end or is_chosen):
            frames = min(frames, max(model_bytes / _MODEL_BYTES_A_FRAME, _LEAST_WINDOW_FRAMES) * self.threads)
        if self._resources.is_shared:
            return min(frames, _PIECE_OUTPUT_BYTES / _bytes_a_frame(description))
        return frames

    @property
    def longest_recording(self) -> float:
        """The seconds of audio that one request may bring."""
        return self._resources.max_seconds or MAX_SECONDS

    def check_length(self, description: Description, frames: int, piece_frames: int) -> None:
        """Refuse what would endanger the other users of a shared engine."""
        if not self._resources.is_shared:
            return
        default = MAX_ATTENTION_SECONDS if description.has_attention else MAX_SECONDS
        if frames / 100 > (limit := self._resources.max_seconds or default):
            raise InputError(f"it lasts {frames / 100:g} s: expected at most {limit:g} s (see --max-seconds)")
        if (size := piece_frames * _bytes_a_frame(description)) > MAX_PIECE_OUTPUT_BYTES:
            raise InputError(f"it needs {size:.0f} bytes of output at once: expected at most {MAX_PIECE_OUTPUT_BYTES}")

    def _budget(self, device: Device) -> Budget:
        if self._resources.batch_frames or device != CPU:
            return Budget(self._resources.batch_frames or 16384, padding=0.5)
        # Long utterances keep a core at its peak alone, and there padding is pure loss. Chunks do not.
        return Budget(2048, padding=0.05, solo=400)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.scheduler.close()


def _bytes_a_frame(description: Description) -> float:
    """Of output, for 10 ms of input."""
    return (
        4
        * max(description.output_dim, 1)
        * (0.01 / description.seconds_a_frame() if description.sample_rate else 1 / description.subsampling)
    )
