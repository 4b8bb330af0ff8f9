"""Models exported elsewhere, as graphs equivalent to each family's, against plain onnxruntime."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import pytest
import soundfile
from hypothesis import given
from hypothesis import strategies as st

from bridge.api import BridgeError, Client, Options, Utterance
from bridge.client.balancer import query_status
from bridge.frames.pooling import pool

from support import (
    BRIDGE,
    assert_same,
    bridge,
    nnet1,
    onnx_model,
    outputs,
    plain_session,
    random_table,
    refused,
    run,
    server,
    splice,
    write_table,
)

FEATS = "ark:feats.ark"
TABLE = random_table([1, 9, 40], 6)


def weights(*shape):
    return np.random.default_rng(shape).standard_normal(shape).astype(np.float32) / 2


W = weights(6, 5)
LOGITS = {key: x @ W for key, x in TABLE.items()}
CONSTANTS = {
    "W": W, "K3": weights(6, 6, 3), "K7": weights(5, 6, 7), "KW": weights(6, 1, 400) / 9,
    "LW": weights(2, 12, 6), "LR": weights(2, 12, 3), "FW": weights(1, 24, 6), "FR": weights(1, 24, 6),
    "i0": np.int64(0), "i1": np.int64(1), "a0": [0], "a1": [1], "a2": [2], "two": [2], "flat": [-1, 5],
    "keep": [0, 0, -1], "i2": np.int64(2),
}  # fmt: skip
MASK = (
    "s = Shape(c)  n = Gather(s, i2)  r = Range(i0, n, i1)  l = Unsqueeze(lens, a1)  b = Less(r, l)  u = "
    "Unsqueeze(b, a1)  m = Cast<to=1>(u)"
)
SAME = "Conv<pads=[1,1]>"
# name: the graph, how to call it for one utterance x, and the batching that is safe
FAMILIES = {
    "frames": ("(float[T,6] x) => (float[T,5] y) { y = MatMul(x, W) }", lambda run, x: run(x=x)[0], "one utterance"),
    "double": (
        "(double[B,T,6] x) => (double[B,T,5] y) { w = Cast<to=11>(W)  y = MatMul(x, w) }",
        lambda run, x: run(x=x[None].astype(np.float64))[0][0],
        "any lengths",
    ),
    "time-major LSTM, unnamed axes, merged output": (
        """(float[p,q,6] x) => (float[r,5] y)
           { h = LSTM<hidden_size=6>(x, FW, FR)  s = Squeeze(h, a1)  z = MatMul(s, W)  y = Reshape(z, flat) }""",
        lambda run, x: run(x=x[:, None])[0],
        "any lengths",
    ),
    "batch of one, time-major, frozen output length": (
        "(float[T,1,6] x) => (float[17,1,5] y) { y = MatMul(x, W) }",
        lambda run, x: run(x=x[:, None])[0][:, 0],
        "one utterance",
    ),
    "BiLSTM that ignores its lengths": (
        """(float[p,q,6] x, int64[p] lens) => (float[p,q,5] y)
           { t = Transpose<perm=[1,0,2]>(x)  h = LSTM<hidden_size=3, direction="bidirectional">(t, LW, LR)
             b = Transpose<perm=[2,0,1,3]>(h)  f = Reshape(b, keep)  y = MatMul(f, W) }""",
        lambda run, x: run(x=x[None], lens=[len(x)])[0][0],
        "equal lengths",
    ),
    "same-padded convolutions": (
        f"""(float[p,q,6] x) => (float[p,q,5] y) {{ c = Transpose<perm=[0,2,1]>(x)  d = {SAME}(c, K3)  e = Tanh(d)
            f = {SAME}(e, K3)  t = Transpose<perm=[0,2,1]>(f)  y = MatMul(t, W) }}""",
        lambda run, x: run(x=x[None])[0][0],
        "equal lengths",
    ),
    "mean over time, any size": (
        "(float[B,T,D] x) => (float[B,T,D] y) { m = ReduceMean<axes=[1]>(x)  y = Sub(x, m) }",
        lambda run, x: x - x.mean(axis=0),
        "equal lengths",
    ),
    "mean over the batch too": (
        "(float[B,T,6] x) => (float[B,T,6] y) { m = ReduceMean<axes=[0,1]>(x)  y = Sub(x, m) }",
        lambda run, x: x - x.mean(axis=0),
        "one utterance",
    ),
    "icefall": (
        """(float[N,T,6] x, int64[N] x_lens) => (float[N,U,5] log_probs, int64[N] log_probs_len)
           { c = Transpose<perm=[0,2,1]>(x)  d = Conv<strides=[2]>(c, K3)  t = Transpose<perm=[0,2,1]>(d)
             z = MatMul(t, W)  log_probs = LogSoftmax(z)  k = Sub(x_lens, a1)  log_probs_len = Div(k, two) }""",
        lambda run, x: run(x=x[None], x_lens=[len(x)])[0][0],
        "any lengths",
    ),
    "WeNet on a GPU": (
        """(float16[B,T,6] speech, int32[B] speech_lengths)
           => (float16[B,T,6] encoder_out, int32[B] encoder_out_lens, float16[B,T,5] ctc_log_probs,
              float16[B,T,2] beam_log_probs, int64[B,T,2] beam_log_probs_idx)
           { encoder_out = Tanh(speech)  encoder_out_lens = Identity(speech_lengths)  w = Cast<to=10>(W)  z =
              MatMul(encoder_out, w)
             ctc_log_probs = LogSoftmax(z)  beam_log_probs, beam_log_probs_idx = TopK(ctc_log_probs, two) }""",
        lambda run, x: run(speech=x[None].astype(np.float16), speech_lengths=np.array([len(x)], np.int32))[2][0],
        "any lengths",
    ),
    "NeMo": (
        f"""(float[p,6,q] audio_signal, int64[p] lens) => (float[p,r,5] logprobs)
            {{ c = Identity(audio_signal)  {MASK}  v = Mul(c, m)  d = Conv<pads=[1,1], strides=[4]>(v, K3)
               t = Transpose<perm=[0,2,1]>(d)  z = MatMul(t, W)  logprobs = LogSoftmax(z) }}""",
        lambda run, x: run(audio_signal=x.T[None], lens=[len(x)])[0][0],
        "any lengths",
    ),
}
WAV2VEC2 = """(float[batch,samples] input_values) => (float[batch,frames,5] logits)
    { u = Unsqueeze(input_values, a1)  c = Conv<strides=[320]>(u, KW)  m = ReduceMean<axes=[2]>(c)  d = Sub(c, m)
      t = Transpose<perm=[0,2,1]>(d)  logits = MatMul(t, W) }"""
WIDTH_7 = """(float[B,T,6] x) => (float[B,U,5] y)
    { c = Transpose<perm=[0,2,1]>(x)  d = Conv(c, K7)  y = Transpose<perm=[0,2,1]>(d) }"""


def export(graph, path="m.onnx", opset=17):
    words = set(graph.replace("(", " ").replace(")", " ").replace(",", " ").split())
    return onnx_model(path, graph, opset, **{name: value for name, value in CONSTANTS.items() if name in words})


def plainly(path):
    session = plain_session(path)
    return lambda **feed: session.run(None, {name: np.asarray(value) for name, value in feed.items()})


@pytest.fixture(autouse=True)
def features(in_scratch_folder):
    write_table(FEATS, TABLE)


def log_softmax(table):
    return {key: x - np.log(np.exp(x).sum(-1, keepdims=True)) for key, x in table.items()}


def forward(*arguments, feats=FEATS):
    return outputs(BRIDGE, "nnet-forward", *arguments, feats)


def with_eight_clients(model, make_utterances, expected):
    """Returns the number of pieces in the average batch."""
    with server(model, "--batch-frames=4000") as served:

        def work(seed):
            with Client(served.address) as client:
                utterances = make_utterances(seed)
                return dict(client.model().forward(utterances)), utterances

        with ThreadPoolExecutor(8) as threads, Client(served.address) as client:
            for results, utterances in threads.map(work, range(8)):
                assert_same(results, {each.key: expected(each.features) for each in utterances}, 1e-4)
            ((_, status),) = query_status(client.servers)
    return status.profile.pieces / status.profile.batches


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_with_batching_forced_on(family):
    graph, call, batching = FAMILIES[family]
    plain = plainly(export(graph))
    assert f"batching     {batching}" in bridge("info", "m.onnx").stdout

    def utterances(seed):
        lengths = np.random.default_rng(seed).choice([3, 4, 20, 21, 22, 23, 37, 90], 40)
        return [Utterance(key, x) for key, x in random_table(lengths, 6, seed).items()]

    size = with_eight_clients("m.onnx", utterances, lambda x: call(plain, x))
    assert (size > 1.001) == (batching != "one utterance")


def test_a_waveform_model_with_batching_forced_on():
    plain = plainly(export(WAV2VEC2))

    def utterances(seed):
        lengths = np.random.default_rng(seed).choice([400, 5000, 5001, 16000], 10)
        return [Utterance(key, x / 9 + 0.1, sample_rate=16000) for key, x in random_table(lengths, 1, seed).items()]

    with_eight_clients("m.onnx", utterances, lambda x: plain(input_values=((x - x.mean()) / x.std()).T)[0][0])
    assert "0.02 s" in bridge("info", "m.onnx").stdout


def test_recordings_from_files_pipes_archives_and_segments():
    plain = plainly(export(WAV2VEC2))
    samples = np.random.default_rng(0).integers(-9000, 9000, (16000, 2), np.int16)
    soundfile.write("a b.wav", samples[:, 0], 16000)
    soundfile.write("stereo.wav", samples, 16000)
    soundfile.write("slow.wav", samples[:, 0], 8000)

    def expected(x):
        return plain(input_values=((x - x.mean()) / x.std()).astype(np.float32)[None])[0][0]

    Path("wav.scp").write_text("a a b.wav\nb cat 'a b.wav' |\n")
    run("wav-copy", "scp:wav.scp", "ark,scp:wav.ark,inside.scp")
    for table in ("scp:wav.scp", "ark:wav.ark", "scp:inside.scp"):
        assert_same(forward("m.onnx", feats=table), dict.fromkeys("ab", expected(samples[:, 0])))
    Path("wav.scp").write_text("a a b.wav\nb stereo.wav\n")
    Path("segments").write_bytes(b"x b 0.25 0.5 1\r\n\r\ny\ta 0.5 -1\r\nz a 0.75 1.2\r\n")
    cuts = {"x": samples[4000:8000, 1], "y": samples[8000:, 0], "z": samples[12000:, 0]}
    assert_same(
        forward("--segments=segments", "m.onnx", feats="scp:wav.scp"), {k: expected(x) for k, x in cuts.items()}
    )
    Path("cut.wav").write_bytes(Path("a b.wav").read_bytes()[:9000])
    for arguments, message in (
        (
            ["m.onnx", "scp:echo k slow.wav |"],
            "utterance k: it is audio at 8000 Hz, but m.onnx takes audio at 16000 Hz",
        ),
        (["m.onnx", "scp:echo k stereo.wav |"], "key k: it has 2 channels"),
        (["m.onnx", "scp:echo k cut.wav |"], "key k: cut.wav: the data is cut short"),
        (["m.onnx", FEATS], "expected a WAV recording"),
        (["--segments=echo k a 0 9 |", "m.onnx", "scp:wav.scp"], "key k: the segment 0 to 9 s is outside"),
        (["--segments=echo k a 0,5 1 |", "m.onnx", "scp:wav.scp"], "key k: expected RECORDING START END"),
    ):
        assert message in refused("nnet-forward", *arguments, "ark:out")


def test_inputs_that_are_too_short_or_too_long_harm_only_themselves():
    plain = plainly(export(WIDTH_7))
    table = (
        "(float[B,T,6] x) => (float[B,T,6] y) { s = Shape(x)  n = Gather(s, a1)  p = Slice(P, a0, n)  y = Add(x, p) }"
    )
    onnx_model("table.onnx", table, P=weights(50, 6), a0=[0], a1=[1])
    with server("m.onnx", "table.onnx", "--batch-frames=999") as served, Client(served.address) as client:
        good = [Utterance(key, x) for key, x in random_table([20, 20], 6).items()]
        for model, frames, cause in (
            ("m.onnx", 3, "with 3 frames"),
            ("m.onnx", 0, "it is empty"),
            ("table.onnx", 51, "with 51 frames"),
        ):
            results = client.model(model).forward(
                [good[0], Utterance("bad", np.ones((frames, 6), np.float32)), good[1]]
            )
            assert next(results)[0] == "u000"
            with pytest.raises(BridgeError, match=f"utterance bad: {cause}"):
                next(results)
        assert_same(dict(client.model("m.onnx").forward(good)), {u.key: plain(x=u.features[None])[0][0] for u in good})


@pytest.mark.parametrize(
    ("graph", "option", "value", "expected"),
    [
        ("(float[B,T,6] x) => (float[B,T,5] a, float[B,T,6] b) { a = MatMul(x, W)  b = Tanh(x) }",
         "--output", "a", LOGITS),
        (
            "(float[p,q,6] x) => (float[p,q,6] y) { m = ReduceMean<axes=[0,1]>(x)  c = CumSum(x, i0)  y = Sub(c, m) }",
            "--layout", "TBD", {key: x.cumsum(0) - x.mean(0) for key, x in TABLE.items()},
        ),
        (
            "(float[B,T,6] x, bool[B,T] mask) => (float[B,T,6] y) "
            "{ u = Unsqueeze(mask, a2)  n = Neg(x)  y = Where(u, n, x) }",
            "--lengths-form", "padding-mask", TABLE,
        ),
    ],
)  # fmt: skip
def test_what_is_ambiguous_names_the_option_that_settles_it(graph, option, value, expected):
    assert f"kaldi-bridge import {option}" in refused("nnet-forward", export(graph), FEATS, "ark:-")
    bridge("import", "m.onnx", "settled.onnx", option, value)
    assert_same(forward("settled.onnx"), expected)


def test_a_waveform_model_needs_its_rate():
    assert "--sample-rate" in refused("info", export(WAV2VEC2.replace("input_values", "audio")))
    bridge("import", "m.onnx", "out.onnx", "--sample-rate=8000")
    assert "8000 Hz, from -1 to 1" in bridge("info", "out.onnx").stdout


@pytest.mark.parametrize(
    "graph",
    [
        "(float[T,6] x) => (float[T,5] y) { h = MatMul(x, W)  y = Softmax(h) }",
        """(float[1,T,6] x) => (float[1,T,5] y) <int64[3] b = {1, -1, 5}>
           { h = MatMul(x, W)  f = Reshape(h, flat)  p = Softmax(f)  y = Reshape(p, b) }""",
        "(float[T,6] x) => (float[T,5] y) { h = MatMul(x, W)  e = Exp(h)  s = ReduceSum(e, a1)  y = Div(e, s) }",
    ],
)
def test_no_softmax_never_gives_probabilities(graph):
    export(graph)
    assert_same(forward("--apply-log=true", "m.onnx"), log_softmax(LOGITS))
    assert_same(forward("--no-softmax=true", "m.onnx"), LOGITS if "Softmax" in graph else log_softmax(LOGITS))


@pytest.mark.parametrize(("axes", "opset"), [("T", 9), ("B,T", 11), ("T,B", 13), ("B,T", 21)])
def test_a_feature_transform_in_front(axes, opset):
    nnet1("front", splice(6, [-2, 1]), ("LinearTransform", 12, 6))
    export(f"(float[{axes},6] x) => (float[{axes},5] y) {{ y = MatMul(x, W) }}", opset=opset)
    expected = {key: x @ W for key, x in outputs("nnet-forward", "front", FEATS).items()}
    assert_same(forward("--batch-frames=999", "--feature-transform=front", "m.onnx"), expected)


def test_import_stores_normalisation_splicing_tokens_and_frame_shift():
    export("(float[B,T,6] x) => (float[B,T,5] y) { y = MatMul(x, W) }")
    write_table("ark:narrow", {key: 3 * x + 1 for key, x in random_table([1, 30, 40], 2).items()})
    run("compute-cmvn-stats", "ark:narrow", "stats")
    Path("tokens").write_text("<blk> 0\nb 2\na 1\né 3\n| 4\n#0 5\n#1 6\n")
    bridge(
        "import", "m.onnx", "out.onnx", "--global-cmvn=stats", "--splice=2,0", "--tokens=tokens", "--frame-shift=0.04"
    )
    spliced = outputs(
        "splice-feats", "--left-context=2", "--right-context=0", "ark:apply-cmvn --norm-vars stats ark:narrow ark:- |"
    )
    assert_same(forward("--batch-frames=999", "out.onnx", feats="ark:narrow"), {k: x @ W for k, x in spliced.items()})
    info = bridge("info", "out.onnx").stdout
    assert "5: <blk> a b é |" in info
    assert "0.04 s" in info
    Path("tokens").write_text("<blk> 0\na 1\n")
    assert "2 tokens, but m.onnx has 5 outputs" in refused("import", "m.onnx", "x", "--tokens=tokens")
    assert "no multiple of the 5 frames" in refused("import", "m.onnx", "x", "--splice=2")


def test_subsampling_is_done_once():
    export("(float[T,6] x) => (float[T,6] y) { y = Identity(x) }")
    compute = [BRIDGE, "nnet3-compute", "--frame-subsampling-factor=3", "m.onnx", FEATS]
    assert_same(outputs(*compute), {key: x[::3] for key, x in TABLE.items()})
    export("(float[T,6] x) => (float[U,6] y) <int64[1] e = {999999}, int64[1] s = {3}> { y = Slice(x, a0, e, a0, s) }")
    assert_same(outputs(*compute), {key: x[::3] for key, x in TABLE.items()})


POOLS = {
    "max": lambda x: x.max(0), "average": lambda x: x.mean(0), "sum": lambda x: x.sum(0),
    "sqrt-n": lambda x: x.sum(0) / np.sqrt(len(x)), "first": lambda x: x[0], "last": lambda x: x[-1],
}  # fmt: skip


@given(st.sampled_from(list(POOLS)), st.integers(1, 40), st.integers(1, 50), st.sets(st.integers(1, 39)))
def test_pooling_does_not_depend_on_the_blocks(method, frames, stride, cuts):
    x = weights(frames, 3)
    blocks = np.split(x, sorted(cut for cut in cuts if cut < frames))
    expected = [POOLS[method](x[start : start + stride]) for start in range(0, frames, stride)]
    np.testing.assert_allclose(np.concatenate(list(pool(blocks, frames, method, stride))), expected, atol=1e-5)


def test_pooling_comes_before_the_log_and_the_priors():
    export("(float[T,6] x) => (float[T,5] y) { h = MatMul(x, W)  y = Softmax(h) }")
    posteriors = {key: np.exp(x) for key, x in log_softmax(LOGITS).items()}
    options = ["--pool=average", "--apply-log", "--class-frame-counts=echo [ 1 1 1 1 4 ] |"]
    priors = np.log(np.array([1, 1, 1, 1, 4]) / 8)
    assert_same(forward(*options, "m.onnx"), {key: np.log(p.mean(0))[None] - priors for key, p in posteriors.items()})
    with server("m.onnx") as served, Client(served.address) as client:
        last = client.model().compute(TABLE["u002"][:13], Options(pool="last", pool_stride=5))
    assert_same({"u": last}, {"u": posteriors["u002"][[4, 9, 12]]})
    assert "expected max, average" in refused("nnet-forward", "--pool=mean", "m.onnx", FEATS, "ark:-")


def test_weights_in_a_data_file_are_part_of_the_models_name():
    def save(values):
        Path("m.onnx.data").unlink(missing_ok=True)
        model = onnx.load(onnx_model("m.onnx", FAMILIES["frames"][0], W=values))
        onnx.save(model, "m.onnx", save_as_external_data=True, location="m.onnx.data", size_threshold=0)

    save(W)
    bridge("import", "m.onnx", "whole.onnx")
    with server("m.onnx") as served:
        assert_same(forward(f"--server={served.address}", "m.onnx"), LOGITS)
        save(-W)
        assert "does not hold" in refused("nnet-forward", f"--server={served.address}", "m.onnx", FEATS, "ark:-")
    assert_same(forward("m.onnx"), {key: -x for key, x in LOGITS.items()})
    Path("m.onnx.data").unlink()
    assert "m.onnx.data, which is missing" in refused("nnet-forward", "m.onnx", FEATS, "ark:-")
    assert_same(forward("whole.onnx"), LOGITS)


def test_an_unknown_operator_is_named():
    export("(float[T,6] x) => (float[T,6] y) { y = Teleport(x) }")
    assert "Teleport" in refused("nnet-forward", "m.onnx", FEATS, "ark:-")
