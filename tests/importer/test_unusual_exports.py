"""Exports with fixed or restricted lengths, metadata, or linked weights."""

from pathlib import Path

import numpy as np
import onnx
import pytest
import soundfile

from support import (
    BRIDGE,
    assert_same,
    bridge,
    onnx_model,
    outputs,
    plain_session,
    random_table,
    refused,
    write_table,
)

W = np.arange(30, dtype=np.float32).reshape(6, 5)


@pytest.mark.parametrize("stacked", [2, 3, 8])
def test_an_export_that_runs_at_some_lengths_only(stacked):
    graph = f"(float[B,T,6] x) => (float[B,U,{6 * stacked}] y) {{ y = Reshape(x, shape) }}"
    forward = ["nnet-forward", onnx_model("m.onnx", graph, shape=[0, -1, 6 * stacked])]
    table = random_table([24, 48, 48, 72], 6)
    ours = outputs(BRIDGE, *forward, write_table("ark:feats", table))
    assert_same(ours, {key: x.reshape(-1, 6 * stacked) for key, x in table.items()})
    assert "utterance u001: with 25 frames" in refused(
        *forward, write_table("ark:odd", random_table([24, 25], 6)), "ark:o"
    )


def test_a_model_in_hugging_faces_cache():
    model = onnx.load(onnx_model("m.onnx", "(float[T,6] x) => (float[T,5] y) { y = MatMul(x, W) }", W=W))
    onnx.save(model, "m.onnx", save_as_external_data=True, location="model.onnx_data", size_threshold=0)
    snapshot, table = Path("hub/snapshots/main"), random_table([4], 6)
    snapshot.mkdir(parents=True)
    Path("hub/blobs").mkdir()
    for source, blob, name in (("m.onnx", "1a", "model.onnx"), ("model.onnx_data", "2b", "model.onnx_data")):
        Path(source).rename(f"hub/blobs/{blob}")
        (snapshot / name).symlink_to(f"../../blobs/{blob}")
    forward = ["nnet-forward", snapshot / "model.onnx", write_table("ark:feats", table)]
    assert_same(outputs(BRIDGE, *forward), {key: x @ W for key, x in table.items()})
    Path("hub/blobs/2b").rename("secret")
    Path("hub/blobs/2b").symlink_to("../../secret")
    assert "expected a file inside the model's folder" in refused(*forward, "ark:out")


@pytest.mark.parametrize("transposed", [False, True])
def test_the_time_axis_of_a_fixed_shape_is_found_or_asked_for(transposed):
    rng = np.random.default_rng(0)
    ending, shape = ("Transpose<perm=[0,2,1]>", "50,29") if transposed else ("Identity", "29,50")
    x = rng.standard_normal((200, 80), np.float32)
    forward = [BRIDGE, "nnet-forward", "settled.onnx", write_table("ark:feats", {"k": x})]

    def export(mixing):
        graph = (
            f"(float[1,80,200] x) => (float[1,{shape}] y) {{ c = Conv<strides=[4]>(x, K)  {mixing}  y = {ending}(d) }}"
        )
        weights = {"K": rng.standard_normal((29, 80, 4), np.float32), "M": rng.standard_normal((50, 50), np.float32)}
        y = plain_session(onnx_model("m.onnx", graph, **weights)).run(None, {"x": x.T[None]})[0][0]
        return {"k": y if transposed else y.T}

    expected = export("d = Tanh(c)")
    bridge("import", "m.onnx", "settled.onnx", "--layout=BDT")
    assert_same(outputs(*forward), expected)
    expected = export("d = MatMul(c, M)")
    assert "--output-layout" in refused("import", "m.onnx", "settled.onnx", "--layout=BDT")
    bridge("import", "m.onnx", "settled.onnx", "--layout=BDT", f"--output-layout={'BTD' if transposed else 'BDT'}")
    assert_same(outputs(*forward), expected)


@pytest.mark.parametrize(("kind", "axis"), [("per_feature", 0), ("all_features", None)])
def test_nemos_normalisation_is_applied(kind, axis):
    def export(value):
        model = onnx.load(
            onnx_model("m.onnx", "(float[B,6,T] audio_signal) => (float[B,6,T] y) { y = Neg(audio_signal) }")
        )
        onnx.helper.set_model_props(model, {"normalize_type": value})
        onnx.save(model, "m.onnx")

    table = {key: 3 * x + np.arange(6) for key, x in random_table([30, 31, 90], 6).items()}
    feats = write_table("ark:feats", table)
    export(kind)
    bridge("import", "m.onnx", "imported.onnx")
    for model in ("m.onnx", "imported.onnx"):
        ours = outputs(BRIDGE, "nnet-forward", "--batch-frames=999", model, feats)
        assert_same(ours, {key: (x.mean(axis) - x) / x.std(axis) for key, x in table.items()})
    export("")
    assert_same(outputs(BRIDGE, "nnet-forward", "m.onnx", feats), {key: -x for key, x in table.items()})
    export("fixed_mean")
    assert "normalize_type=fixed_mean" in refused("info", "m.onnx")


@pytest.mark.parametrize("name", ["hub/model.onnx", "hub/onnx/model.onnx"])
def test_hugging_faces_settings_for_a_waveform_are_followed(name):
    Path(name).parent.mkdir(parents=True)
    graph = "(float[B,T] input_values) => (float[B,T,1] logits) { logits = Unsqueeze(input_values, axis) }"
    onnx_model(name, graph, axis=[2])
    soundfile.write("u.wav", samples := np.random.default_rng(0).integers(-999, 999, 800, np.int16), 8000)
    Path("wav.scp").write_text("u u.wav\n")
    settings = Path("hub/preprocessor_config.json")
    settings.write_text('{"feature_size": 1, "sampling_rate": 8000,\r\n "do_normalize": false}', "utf-8-sig")
    bridge("import", name, "hub/imported.onnx")
    for model in (name, "hub/imported.onnx"):
        assert_same(outputs(BRIDGE, "nnet-forward", model, "scp:wav.scp"), {"u": samples[:, None] / 32768})
    settings.write_text('{"feature_size": 1, "sampling_rate": 8000.0}')
    assert outputs(BRIDGE, "nnet-forward", name, "scp:wav.scp")["u"].std() == pytest.approx(1, 0.01)
    for damaged in ("{", "[1]", '{"feature_size": 1, "sampling_rate": "8 kHz"}', '{"feature_size": "1"}'):
        settings.write_text(damaged)
        assert "preprocessor_config.json: expected" in refused("info", name)
