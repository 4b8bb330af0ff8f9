"""The profile of a forward pass: where its time goes."""

import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import TypeVar

T = TypeVar("T")


@dataclass
class Profile:
    """The times and counts of one stream or a whole server. The stages overlap, so their seconds add up to more than
    all.
    """

    reading_seconds: float = 0
    queued_seconds: float = 0
    """Summed over pieces."""
    inference_seconds: float = 0
    """A batch's time is shared among its pieces by length."""
    transfer_seconds: float = 0
    """Processor time spent on moving results from the server, at both ends."""
    writing_seconds: float = 0
    pieces: float = 0
    batches: float = 0
    frames: float = 0
    """Input frames run, context included."""
    padded_frames: float = 0
    fill: float = 0
    """Each batch's share of the frame budget, summed."""

    def add(self, other: "Profile") -> None:
        """Add another profile's times and counts to this one's."""
        for name, value in vars(other).items():
            if value:
                setattr(self, name, getattr(self, name) + value)

    def reading(self, items: Iterable[T]) -> Iterator[T]:
        """Iterate over `items`, and count the wait for them as reading time."""
        start = time.perf_counter()
        for item in items:
            self.reading_seconds += time.perf_counter() - start
            yield item
            start = time.perf_counter()

    def batching(self) -> str:
        """A line of text on the size, fill and padding of batches."""
        return (
            f"{self.pieces / (self.batches or 1):.1f} pieces a batch, "
            f"batch fill {self.fill / (self.batches or 1):.0%}, "
            f"padding waste {1 - self.frames / self.padded_frames if self.padded_frames else 0:.1%}"
        )

    def __str__(self) -> str:
        return (
            f"reading {self.reading_seconds:.3f} s, queued {self.queued_seconds / (self.pieces or 1):.3f} s a piece, "
            f"inference {self.inference_seconds:.3f} s, transfer {self.transfer_seconds:.3f} s, "
            f"writing {self.writing_seconds:.3f} s; {self.batching()}"
        )
