"""Which sequences share a batch, for inference and for training. Pure: no threads and no clock."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Budget:
    """The limits of a batch. A sequence that breaks them by itself forms a batch of one."""

    frames: float = math.inf
    """Padding included."""
    padding: float = 1.0
    """The largest share of the frames that may be padding."""
    sequences: float = math.inf
    solo: float = math.inf
    """Nothing longer shares a batch."""


def fill(lengths: Sequence[int], candidates: Iterable[int], budget: Budget) -> list[int]:
    """The first of `candidates`, which index `lengths`, and those after it up to one that does not fit."""
    batch: list[int] = []
    longest = total = 0
    for index in candidates:
        longest, total = max(longest, lengths[index]), total + lengths[index]
        padded = longest * (len(batch) + 1)
        fits = longest <= budget.solo and padded <= budget.frames and padded - total <= budget.padding * padded
        if batch and not (fits and len(batch) < budget.sequences):
            break
        batch.append(index)
    return batch


def next_batch(waiting: Sequence[int], budget: Budget) -> list[int]:
    """The first of the `waiting` lengths, so that none starves, and those nearest to it."""
    return fill(waiting, sorted(range(len(waiting)), key=lambda i: abs(waiting[i] - waiting[0])), budget)


def sorted_batches(lengths: Sequence[int], budget: Budget) -> list[list[int]]:
    """Every index once, in batches of rising length."""
    order = sorted(range(len(lengths)), key=lengths.__getitem__)
    batches, start = [], 0
    while start < len(order):
        batches.append(fill(lengths, (order[i] for i in range(start, len(order))), budget))
        start += len(batches[-1])
    return batches
