import itertools
import threading

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bridge.engine.pieces import Piece
from bridge.engine.scheduler import Scheduler
from bridge.errors import InputError, OutOfMemoryError
from bridge.forward.profile import Profile
from bridge.frames.batches import Budget, next_batch, sorted_batches
from bridge.read_ahead import read_ahead

from support import wait_for


@given(st.lists(st.integers(1, 300), min_size=1, max_size=40), st.integers(1, 1000), st.floats(0, 1))
def test_a_batch_has_the_oldest_and_keeps_to_its_budget(lengths, frames, padding):
    batch = next_batch(lengths, Budget(frames, padding))
    padded = max(lengths[i] for i in batch) * len(batch)
    assert batch[0] == 0
    assert len(set(batch)) == len(batch)
    assert len(batch) == 1 or padded <= frames
    assert padded - sum(lengths[i] for i in batch) <= padding * padded


@given(st.lists(st.integers(1, 300), max_size=40), st.integers(1, 1000), st.integers(1, 9))
def test_sorted_batches_hold_everything_once_by_rising_length(lengths, frames, size):
    batches = sorted_batches(lengths, Budget(frames, sequences=size))
    order = [i for batch in batches for i in batch]
    assert sorted(order) == list(range(len(lengths)))
    assert [lengths[i] for i in order] == sorted(lengths)
    assert all(len(b) == 1 or (len(b) <= size and len(b) * lengths[b[-1]] <= frames) for b in batches)


def test_a_batch_takes_the_nearest_lengths():
    assert next_batch([100, 10, 95, 400, 104, 90], Budget(320, 0.3)) == [0, 4, 2]


def pieces(count):
    return [Piece(np.full((2, 1), i, np.float32), slice(None), None, 2) for i in range(count)]


def test_a_bad_piece_fails_alone_and_a_cancelled_one_never_runs():
    gate, batches = threading.Event(), []

    def run(batch):
        gate.wait()
        batches.append([int(piece.features[0, 0]) for piece in batch])
        if 3 in batches[-1]:
            raise InputError("three")
        return [piece.features for piece in batch]

    scheduler, (first, *rest) = Scheduler(Budget(100)), pieces(6)
    futures = scheduler.submit([first], run, "first", Profile()) + scheduler.submit(rest, run, "rest", Profile())
    futures[5].cancel()
    gate.set()
    assert [futures[i].result()[0, 0] for i in (0, 1, 2, 4)] == [0, 1, 2, 4]
    with pytest.raises(InputError, match="three"):
        futures[3].result()
    scheduler.close()
    assert batches[:2] == [[0], [1, 2, 3, 4]]


def test_the_budget_backs_off_when_memory_runs_out():
    failures = []

    def run(batch):
        if len(batch) > 5:
            failures.append(len(batch))
            raise OutOfMemoryError("too many")
        return [piece.features for piece in batch]

    scheduler = Scheduler(Budget(32))
    futures = scheduler.submit(pieces(100), run, "group", Profile())
    assert [future.result()[0, 0] for future in futures] == list(range(100))
    scheduler.close()
    assert (failures, scheduler.budget.frames) == ([16, 8, 8], 8)


def test_reading_ahead_is_bounded_and_what_was_drawn_is_discarded():
    drawn, discarded = [], []
    items = read_ahead((drawn.append(i) or i for i in itertools.count()), lambda _: 1, 5, discarded.append)
    assert [next(items), next(items)] == [0, 1]
    wait_for(lambda: len(drawn) >= 6)
    items.close()
    wait_for(lambda: len(discarded) == len(drawn) - 1)
    assert drawn == [0, 1, 2, 3, 4, 5]
