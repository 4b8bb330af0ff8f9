"""A device and its queue, shared by the models loaded on it."""

from dataclasses import dataclass
from typing import Self

from bridge.engine.buffers import BufferPool
from bridge.engine.scheduler import Scheduler
from bridge.errors import InputError
from bridge.frames.batches import Budget
from bridge.model.description import Description
from bridge.model.device import CPU, Device, Precision, choose_device, usable_cores
from bridge.model.session import Session

_PIECE_FRAMES = 2048
_PIECE_OUTPUT_BYTES = 16 << 20
# The limits for a shared engine, where one utterance must not take the memory of all.
MAX_SECONDS = 4 * 3600
MAX_ATTENTION_SECONDS = 180
MAX_PIECE_OUTPUT_BYTES = 2 << 30


@dataclass(frozen=True)
class EngineResources:
    """The device, threads and limits that an engine may use."""

    device: Device | str = CPU
    """A name, such as `auto`, is resolved only when an engine is made."""
    threads: int = 1
    """Capped at the usable cores; 0 means all of them."""
    batch_frames: int = 0
    """If not 0, batch up to this many frames whether it pays or not."""
    precision: Precision = "float32"
    is_shared: bool = False
    max_seconds: float = 0
    """For a shared engine, in place of its usual limits on an utterance's length."""

    def __post_init__(self) -> None:
        if min(self.threads, self.batch_frames) < 0:
            raise InputError("expected --threads and --batch-frames to be 0 or more")


class Engine:
    """Opens sessions, sizes the work, and owns the scheduler that runs it."""

    def __init__(self, resources: EngineResources) -> None:
        self._resources = resources
        self.device = choose_device(resources.device) if isinstance(resources.device, str) else resources.device
        self.precision = resources.precision
        if self.precision == "int8" and self.device.optional:
            self.device = CPU
        self.threads = min(resources.threads or usable_cores(), usable_cores())
        # With a pool, networks bind their inputs and outputs to it and finish on the device.
        self.buffers = None if self.device.gpu is None else BufferPool(self.device)
        # On a GPU, one batch is being copied while another is computed.
        self.scheduler = Scheduler(self._budget(), workers=2 if self.buffers else 1)

    def open_session(self, content: bytes, threads: int = 0) -> Session:
        """Load a graph. If an optional GPU proves unusable, the engine moves to the CPU."""
        session = Session(content, self.device, threads or self.threads, tf32=self.precision == "tf32")
        if session.device != self.device:
            self.device, self.buffers = session.device, None
            self.scheduler.budget = self._budget()
        is_cpu = self.device.gpu is None
        if self.precision == ("tf32" if is_cpu else "int8"):
            raise InputError(
                f"--precision={self.precision} is for {'a GPU' if is_cpu else 'the CPU'}, not {self.device}"
            )
        return session

    def piece_frames(self, description: Description) -> int:
        """The most frames in a piece.

        Longer utterances are cut, where that changes nothing, so that activations and outputs stay small.
        """
        return int(min(max(_PIECE_OUTPUT_BYTES / _bytes_a_frame(description), 256), _PIECE_FRAMES))

    def window_frames(self, description: Description) -> float:
        """The frames that one stream may have in flight.

        How far one stream reads ahead. Alone it must fill the batches; on a server, others help.
        """
        frames = self.scheduler.budget.frames * (2 if self.buffers else 1)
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

    def _budget(self) -> Budget:
        if self._resources.batch_frames or self.device.gpu is not None:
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
