"""Which of the waiting work goes into the next batch. Pure: no threads and no clock."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Policy:
    """How much batching pays on a device."""

    batch_frames: int
    """The most frames in a batch, padding included. Anything longer runs alone."""
    max_padding: float
    """The largest share of a batch that may be padding."""
    piece_frames: int
    """Longer utterances are cut into pieces of this length, where that changes nothing."""


# A few hundred frames already keep a core at its arithmetic peak, so there padding is pure loss.
CPU_POLICY = Policy(batch_frames=512, max_padding=0.1, piece_frames=2048)
GPU_POLICY = Policy(batch_frames=16384, max_padding=0.3, piece_frames=4096)


def plan_batch(lengths: Sequence[int], policy: Policy) -> list[int]:
    """Indices of `lengths`: the first, which has waited longest, and those nearest to it in length."""
    batch, longest, total = [0], lengths[0], lengths[0]
    for index in sorted(range(1, len(lengths)), key=lambda index: abs(lengths[index] - lengths[0])):
        padded = max(longest, lengths[index]) * (len(batch) + 1)
        if padded <= policy.batch_frames and padded - total - lengths[index] <= policy.max_padding * padded:
            batch.append(index)
            longest, total = max(longest, lengths[index]), total + lengths[index]
    return batch
