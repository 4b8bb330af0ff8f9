import itertools
import threading

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bridge.engine.pieces import Piece
from bridge.engine.planning import Policy, plan_batch
from bridge.engine.scheduler import Scheduler
from bridge.engine.window import read_ahead
from bridge.errors import InputError

from support import wait_for


@given(st.lists(st.integers(1, 300), min_size=1, max_size=40), st.integers(1, 1000), st.floats(0, 1))
def test_a_batch_has_the_oldest_and_keeps_to_its_budget(lengths, budget, max_padding):
    batch = plan_batch(lengths, Policy(budget, max_padding, 1000))
    padded = max(lengths[i] for i in batch) * len(batch)
    assert batch[0] == 0
    assert len(set(batch)) == len(batch)
    assert len(batch) == 1 or padded <= budget
    assert padded - sum(lengths[i] for i in batch) <= max_padding * padded


def test_a_batch_takes_the_nearest_lengths():
    assert plan_batch([100, 10, 95, 400, 104, 90], Policy(320, 0.3, 1000)) == [0, 4, 2]


def test_a_bad_piece_fails_alone_and_a_cancelled_one_never_runs():
    gate, batches = threading.Event(), []

    def run(pieces):
        gate.wait()
        batches.append([int(piece.features[0, 0]) for piece in pieces])
        if 3 in batches[-1]:
            raise InputError("three")
        return [piece.features for piece in pieces]

    scheduler = Scheduler(Policy(100, 0, 100))
    pieces = [Piece(np.full((2, 1), i, np.float32), slice(None), None) for i in range(6)]
    futures = scheduler.submit(pieces[:1], run, "first") + scheduler.submit(pieces[1:], run, "rest")
    futures[5].cancel()
    gate.set()
    assert [futures[i].result()[0, 0] for i in (0, 1, 2, 4)] == [0, 1, 2, 4]
    with pytest.raises(InputError, match="three"):
        futures[3].result()
    scheduler.close()
    assert batches[:2] == [[0], [1, 2, 3, 4]]


def test_reading_ahead_is_bounded_and_what_was_drawn_is_discarded():
    drawn, discarded = [], []
    items = read_ahead((drawn.append(i) or i for i in itertools.count()), lambda _: 1, 5, discarded.append)
    assert [next(items), next(items)] == [0, 1]
    wait_for(lambda: len(drawn) >= 6)
    items.close()
    wait_for(lambda: len(discarded) == len(drawn) - 1)
    assert drawn == [0, 1, 2, 3, 4, 5]
