import itertools
import threading

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bridge.engine.pieces import Piece
from bridge.engine.scheduler import Scheduler, Work
from bridge.errors import DeviceLostError, InputError, OutOfMemoryError
from bridge.forward.profile import Profile
from bridge.frames.batches import Budget, next_batch, sorted_batches
from bridge.model.device import CPU, Device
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


def scheduler_with(budget, devices=(CPU,)):
    scheduler = Scheduler()
    for device in devices:
        scheduler.add_device(device, budget)
    return scheduler


def submit(scheduler, pieces, run, group="group"):
    return scheduler.submit(pieces, Work(run, group, tuple(scheduler.lanes)), Profile())


def test_a_bad_piece_fails_alone_and_a_cancelled_one_never_runs():
    gate, batches = threading.Event(), []

    def run(_, batch):
        gate.wait()
        batches.append([int(piece.features[0, 0]) for piece in batch])
        if 3 in batches[-1]:
            raise InputError("three")
        return [piece.features for piece in batch]

    scheduler, (first, *rest) = scheduler_with(Budget(100)), pieces(6)
    futures = submit(scheduler, [first], run, "first") + submit(scheduler, rest, run, "rest")
    futures[5].cancel()
    gate.set()
    assert [futures[i].result()[0, 0] for i in (0, 1, 2, 4)] == [0, 1, 2, 4]
    with pytest.raises(InputError, match="three"):
        futures[3].result()
    scheduler.close()
    assert batches[:2] == [[0], [1, 2, 3, 4]]


def test_the_budget_backs_off_when_memory_runs_out_and_grows_back():
    failures, room = [], [5]

    def run(_, batch):
        if len(batch) > room[0]:
            failures.append(len(batch))
            raise OutOfMemoryError("too many")
        return [piece.features for piece in batch]

    scheduler = scheduler_with(Budget(32))
    assert [future.result()[0, 0] for future in submit(scheduler, pieces(60), run)] == list(range(60))
    assert (failures, scheduler.lanes[CPU].budget.frames) == ([16, 8], 8)
    submit(scheduler, pieces(1000), run)[-1].result()
    assert len(failures) <= 2 + 4  # it tries again ever more rarely
    room[0] = 16
    submit(scheduler, pieces(4000), run)[-1].result()
    scheduler.close()
    assert scheduler.lanes[CPU].budget.frames == 32


def test_work_goes_to_the_free_device_and_leaves_a_dead_one():
    gate, dead, used = threading.Event(), set(), []

    def run(device, batch):
        used.append(device.gpu)
        if device.gpu in dead:
            raise DeviceLostError(f"{device} has failed")
        if len(used) == 1:
            gate.wait()
        return [piece.features for piece in batch]

    scheduler = scheduler_with(Budget(2), [Device(0), Device(1)])
    held, *others = submit(scheduler, pieces(1), run) + (wait_for(lambda: used) or submit(scheduler, pieces(4), run))
    others[-1].result()
    gate.set()
    held.result()
    assert used == [0, 1, 1, 1, 1]
    dead.add(0)
    assert [submit(scheduler, [piece], run)[0].result()[0, 0] for piece in pieces(5)] == list(range(5))
    assert used[5:].count(0) == 1
    dead.add(1)
    with pytest.raises(DeviceLostError):
        submit(scheduler, pieces(3), run)[-1].result()
    scheduler.close()
    assert scheduler.waiting_frames == 0


def test_reading_ahead_is_bounded_and_what_was_drawn_is_discarded():
    drawn, discarded = [], []
    items = read_ahead((drawn.append(i) or i for i in itertools.count()), lambda _: 1, 5, discarded.append)
    assert [next(items), next(items)] == [0, 1]
    wait_for(lambda: len(drawn) >= 6)
    items.close()
    wait_for(lambda: len(discarded) == len(drawn) - 1)
    assert drawn == [0, 1, 2, 3, 4, 5]
