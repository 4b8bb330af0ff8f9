"""Batching is checked as it goes beyond what probing tried."""

import numpy as np
import pytest

from bridge.engine.batch_check import BatchCheck
from bridge.engine.pieces import Piece

from support import (
    BRIDGE,
    assert_same,
    bridge,
    onnx_model,
    outputs,
    random_table,
    write_table,
)

MEAN_OF_MASKED = """(float[B,T,4] x, int64[B] lens) => (float[B,T,4] y)
    {{ s = Shape(x)  n = Gather(s, one)  r = Range(zero, n, one)  l = Unsqueeze(lens, axis)  real = Less(r, l)
       {fault}  both = Or(real, wrong)  f = Cast<to=1>(both)  m = Unsqueeze(f, last)  v = Mul(x, m)
       total = ReduceSum(v, axis)  count = ReduceSum(m, axis)  mean = Div(total, count)  y = Sub(x, mean) }}"""


FAULTS = {
    "the mask fails beyond 256 frames": "wrong = Greater(l, limit)",
    "the mask fails beyond the 9th of a batch": "b = Gather(s, zero)  q = Range(zero, b, one)  "
    "u = Unsqueeze(q, axis)  wrong = Greater(u, eight)",
}


@pytest.mark.parametrize("fault", FAULTS)
def test_batching_is_not_trusted_beyond_what_was_checked(fault):
    constants = {"zero": np.int64(0), "one": np.int64(1), "eight": np.int64(8), "limit": np.int64(256)}
    onnx_model("m.onnx", MEAN_OF_MASKED.format(fault=FAULTS[fault]), **constants, axis=[1], last=[2])
    assert "any lengths together" in bridge("info", "m.onnx").stdout
    rng = np.random.default_rng(0)
    table = random_table([*rng.integers(95, 100, 60), *rng.integers(290, 301, 140)], 4)
    expected, feats = {key: x - x.mean(axis=0) for key, x in table.items()}, write_table("ark:feats", table)
    for options in ([], ["--batch-frames=9000"]):
        assert_same(outputs(BRIDGE, "nnet-forward", *options, "m.onnx", feats), expected)


def test_a_batch_whose_late_members_have_no_padding_does_not_vouch_for_one_whose_have():
    def run(batch):
        longest = max(len(piece.features) for piece in batch)
        return [piece.features + (i > 8) * (longest - len(piece.features)) for i, piece in enumerate(batch)]

    check = BatchCheck("model")
    for lengths in ([95] * 9 + [99] * 6, [99] * 9 + [95] * 6):
        batch = [Piece(np.zeros((length, 1), np.float32), slice(None), None, length) for length in lengths]
        assert not np.concatenate(check.run(run, batch)).any()
