from pathlib import Path

import numpy as np
import onnx
import pytest

from support import (
    BRIDGE,
    assert_same,
    nnet1,
    onnx_model,
    outputs,
    random_table,
    refused,
    server,
    splice,
    write_table,
)

FEATS = "ark:feats.ark"
TABLE = random_table([1, 9, 40], 6)
W = np.random.default_rng(1).standard_normal((6, 5)).astype(np.float32)
LOGITS = {key: x @ W for key, x in TABLE.items()}


@pytest.fixture(autouse=True)
def features(in_scratch_folder):
    write_table(FEATS, TABLE)


def log_softmax(table):
    return {key: x - np.log(np.exp(x).sum(-1, keepdims=True)) for key, x in table.items()}


def forward(*arguments):
    return outputs(BRIDGE, "nnet-forward", *arguments, FEATS)


@pytest.mark.parametrize(
    "graph",
    [
        "(float[T,6] x) => (float[T,5] y) { h = MatMul(x, W)  y = Softmax(h) }",
        "(float[B,T,6] x) => (float[B,T,5] y) { h = MatMul(x, W)  y = Softmax(h) }",
        """(float[1,T,6] x) => (float[1,T,5] y) <int64[2] a = {-1, 5}, int64[3] b = {1, -1, 5}>
           { h = MatMul(x, W)  f = Reshape(h, a)  p = Softmax(f)  y = Reshape(p, b) }""",
        """(float[T,6] x) => (float[T,5] y) <int64[1] a = {1}>
           { h = MatMul(x, W)  e = Exp(h)  s = ReduceSum(e, a)  y = Div(e, s) }""",
    ],
)
def test_no_softmax_never_gives_probabilities(graph):
    onnx_model("m.onnx", graph, W=W)
    assert_same(forward("--apply-log=true", "m.onnx"), log_softmax(LOGITS))
    assert_same(log_softmax(forward("--no-softmax=true", "m.onnx")), log_softmax(LOGITS))


@pytest.mark.parametrize("opset", [9, 13, 21])
@pytest.mark.parametrize("axes", ["T", "B,T"])
def test_a_feature_transform_in_front(opset, axes):
    nnet1("front", splice(6, [-2, 1]), ("LinearTransform", 12, 6))
    onnx_model("m.onnx", f"(float[{axes},6] x) => (float[{axes},5] y) {{ y = MatMul(x, W) }}", opset, W=W)
    expected = {key: x @ W for key, x in outputs("nnet-forward", "front", FEATS).items()}
    assert_same(forward("--feature-transform=front", "m.onnx"), expected)


def test_weights_in_a_data_file_are_part_of_the_models_name():
    def export(weights):
        Path("m.onnx.data").unlink(missing_ok=True)
        onnx_model("m.onnx", "(float[T,6] x) => (float[T,5] y) { y = MatMul(x, W) }", W=weights)
        onnx.save(
            onnx.load("m.onnx"),
            "m.onnx",
            save_as_external_data=True,
            location="m.onnx.data",
            size_threshold=0,
        )

    export(W)
    with server("m.onnx") as served:
        assert_same(forward(f"--server={served.address}", "m.onnx"), LOGITS)
        export(-W)
        assert "does not hold" in refused("nnet-forward", f"--server={served.address}", "m.onnx", FEATS, "ark:-")
    assert_same(forward("m.onnx"), {key: -x for key, x in LOGITS.items()})
    Path("m.onnx.data").unlink()
    assert "m.onnx.data, which is missing" in refused("nnet-forward", "m.onnx", FEATS, "ark:-")


def test_an_unknown_operator_is_named():
    onnx_model("m.onnx", "(float[T,6] x) => (float[T,6] y) { y = Teleport(x) }")
    assert "Teleport" in refused("nnet-forward", "m.onnx", FEATS, "ark:-")
