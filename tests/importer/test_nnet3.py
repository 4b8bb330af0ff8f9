"""The compiler, against nnet3-compute on networks from Kaldi's own tools."""

import random
import re
from pathlib import Path

import numpy as np
import onnx
import pytest

from bridge.engine.engine import Engine, EngineResources
from bridge.engine.local_model import LocalModel
from bridge.errors import BridgeError
from bridge.forward.request import Options, Utterance
from bridge.importer.convert import convert
from bridge.importer.nnet1 import network
from bridge.importer.nnet3.components import COMPONENTS
from bridge.model.source import open_source

from support import (
    ROOT,
    assert_same,
    bridge,
    layer,
    nnet3,
    outputs,
    plain_session,
    random_table,
    read_table,
    refused,
    run,
    write_table,
)

DIM = 12
TABLE = random_table([1, 2, 7, 20, 21, 64], DIM)
IVECTORS = {
    key: np.random.default_rng(len(x)).standard_normal((len(x) // 5 + 1, 3), np.float32) for key, x in TABLE.items()
}
INPUT = f"input-node name=input dim={DIM}\n"


def assert_matches_kaldi(model, *settings, ivectors=False):
    """In this process, since there are many such comparisons."""
    utterances = [Utterance(key, x, IVECTORS[key] if ivectors else None) for key, x in TABLE.items()]
    with open_source(model) as source, Engine(EngineResources(batch_frames=500)) as engine:
        ours, compared = LocalModel(engine, source), 0
        for options in settings or [{}]:
            options = options | {"online_ivector_period": 5} if ivectors else options
            flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
            flags += [f"--online-ivectors={write_table('ark:ivectors', IVECTORS)}"] * ivectors
            kaldi = run("nnet3-compute", *flags, model, write_table("ark:feats", TABLE), "ark:out", check=False)
            # Around a Failover, Kaldi can misjudge its own context for very short chunks.
            if "Not all outputs were computable" not in kaldi.stderr:
                assert_same(dict(ours.forward(utterances, Options(**options))), read_table("ark:out"))
                compared += 1
    assert compared


def affine(name, descriptor, inputs, outputs):
    return layer(name, "NaturalGradientAffine", descriptor, f"input-dim={inputs} output-dim={outputs} bias-stddev=0.3")


def output(descriptor):
    return f"output-node name=output input={descriptor}\n"


EACH = [
    ("Affine", "input-dim=12 output-dim=5"),
    ("BackpropTruncation", "dim=12 scale=0.8"),
    ("BatchNorm", "dim=12 block-dim=4 target-rms=0.5 epsilon=0.1"),
    ("BlockAffine", "input-dim=12 output-dim=6 num-blocks=3"),
    ("ClipGradient", "dim=12"),
    (
        "Composite",
        "num-components=2 component1='type=AffineComponent input-dim=12 output-dim=4' "
        "component2='type=TanhComponent dim=4'",
    ),
    ("Constant", "output-dim=12 output-stddev=1"),
    ("ConstantFunction", "input-dim=12 output-dim=3 output-stddev=1"),
    *(
        (
            "Convolution",
            f"input-x-dim=2 input-y-dim=3 input-z-dim=2 filt-x-dim=1 filt-y-dim=2 filt-x-step=1 filt-y-step=1 "
            f"num-filters=3 input-vectorization-order={order}",
        )
        for order in ("zyx", "yzx")
    ),
    ("Dropout", "dim=12 dropout-proportion=0.3"),
    ("DropoutMask", "output-dim=12 dropout-proportion=0.3"),
    ("DropoutMask", "output-dim=12 dropout-proportion=0.2 continuous=true"),
    ("ElementwiseProduct", "input-dim=12 output-dim=4"),
    ("FixedAffine", "input-dim=12 output-dim=5"),
    ("FixedBias", "dim=12"),
    ("FixedScale", "dim=12"),
    ("GeneralDropout", "dim=12 dropout-proportion=0.3 specaugment-max-proportion=0.5"),
    ("GruNonlinearity", "cell-dim=3 recurrent-dim=3"),
    ("Linear", "input-dim=12 output-dim=5"),
    ("LogSoftmax", "dim=12"),
    (
        "Maxpooling",
        "input-x-dim=2 input-y-dim=3 input-z-dim=2 pool-x-size=2 pool-y-size=2 pool-z-size=1 pool-x-step=1 "
        "pool-y-step=1 pool-z-step=1",
    ),
    ("NaturalGradientAffine", "input-dim=12 output-dim=1"),
    ("NaturalGradientPerElementScale", "dim=12 param-stddev=1"),
    ("NaturalGradientRepeatedAffine", "input-dim=12 output-dim=6 num-repeats=3"),
    ("NoOp", "dim=12"),
    ("Normalize", "dim=12 target-rms=0.5"),
    ("Normalize", "dim=12 block-dim=4 target-rms=2 add-log-stddev=true"),
    ("OutputGruNonlinearity", "cell-dim=4"),
    ("PerElementOffset", "dim=12 block-dim=3 param-stddev=1"),
    ("PerElementScale", "dim=12 param-stddev=1"),
    ("Permute", "column-map=3,1,2,0,11,10,9,8,4,5,6,7"),
    ("Pnorm", "input-dim=12 output-dim=4"),
    ("RectifiedLinear", "dim=12"),
    ("RepeatedAffine", "input-dim=12 output-dim=6 num-repeats=2"),
    ("RestrictedAttention", "num-heads=2 key-dim=1 value-dim=1 num-left-inputs=1 num-right-inputs=1 time-stride=2"),
    (
        "RestrictedAttention",
        "num-heads=1 key-dim=2 value-dim=3 num-left-inputs=3 num-right-inputs=1 num-left-inputs-required=1 "
        "num-right-inputs-required=0 time-stride=3 output-context=false key-scale=0.7",
    ),
    ("ScaleAndOffset", "dim=12 block-dim=6"),
    ("Sigmoid", "dim=12"),
    ("Softmax", "dim=12"),
    ("SpecAugmentTimeMask", "dim=12"),
    ("SumBlock", "input-dim=12 output-dim=4 scale=0.5"),
    ("SumGroup", "sizes=1,7,4"),
    ("Tanh", "dim=12"),
    ("Tdnn", "input-dim=12 output-dim=5 time-offsets=-3,0,2"),
    ("Tdnn", "input-dim=12 output-dim=20 time-offsets=-3,0 use-bias=false"),
    (
        "TimeHeightConvolution",
        "num-filters-in=2 num-filters-out=3 height-in=6 height-out=3 height-subsample-out=2 "
        "height-offsets=-1,0,1 time-offsets=-1,0,1",
    ),
    (
        "TimeHeightConvolution",
        "num-filters-in=3 num-filters-out=2 height-in=4 height-out=4 height-offsets=0,1 time-offsets=-3,0,3 "
        "required-time-offsets=0",
    ),
]
CHUNKED = {"frames_per_chunk": 8, "frame_subsampling_factor": 3, "extra_left_context": 4, "extra_right_context": 2}


@pytest.mark.parametrize(("kind", "settings"), EACH, ids=[kind for kind, _ in EACH])
def test_each_component(kind, settings):
    config = INPUT + affine("a", "Append(Offset(input, -1), input)", 24, 12) + layer("c", kind, "a", settings)
    assert_matches_kaldi(nnet3("binary", config + output("Append(c, a)")), {}, CHUNKED)
    assert_matches_kaldi(nnet3("text", config + output("Append(c, a)"), binary=False))


def test_the_docs_list_every_component():
    page = (ROOT / "docs/kaldi-models.md").read_text()
    supported, unsupported = re.findall(r"^\| nnet3 \|(.*)\|(.*)\|$", page, re.MULTILINE)[0]
    assert {f"{name}Component" for name in re.findall(r"\w+", supported)} == set(COMPONENTS)
    assert not {f"{name}Component" for name in re.findall(r"\w+", unsupported)} & set(COMPONENTS)
    tested = [*(kind for kind, _ in EACH), "LstmNonlinearity", "StatisticsExtraction", "StatisticsPooling"]
    assert {f"{kind}Component" for kind in tested} == set(COMPONENTS)
    supported, unsupported = re.findall(r"^\| nnet1 \|(.*)\|(.*)\|$", page, re.MULTILINE)[0]
    assert set(re.findall(r"\w+", supported)) == set(network.COMPONENTS)
    assert set(re.findall(r"\w+", unsupported)) == set(network.UNSUPPORTED)


def columns(name, source, start, size):
    return f"dim-range-node name={name} input-node={source} dim-offset={start} dim={size}\n"


def lstm(n, x, rng):
    delay, has_dropout = rng.choice([-1, -2, -3, 1, 3]), rng.random() < 0.5
    cell = f"Append({n}w, IfDefined(Offset({n}c2, {delay})){f', {n}d' * has_dropout})"
    return (
        affine(f"{n}w", f"Append({x}, IfDefined(Offset({n}r, {delay})))", DIM + 4, 20)
        + layer(f"{n}d", "DropoutMask", f"{n}d", "output-dim=3 dropout-proportion=0.1") * has_dropout
        + layer(f"{n}l", "LstmNonlinearity", cell, f"cell-dim=5 use-dropout={has_dropout}")
        + columns(f"{n}c", f"{n}l", 0, 5) + columns(f"{n}m", f"{n}l", 5, 5)
        + affine(n, f"{n}m", 5, DIM) + columns(f"{n}p", n, 0, 4)
        + layer(f"{n}t", "BackpropTruncation", f"Append({n}c, {n}p)", "dim=9 scale=0.85")
        + columns(f"{n}c2", f"{n}t", 0, 5) + columns(f"{n}r", f"{n}t", 5, 4)
    )  # fmt: skip


def gru(n, x, rng):
    last = f"IfDefined(Offset({n}c, {rng.choice([-1, -3, 2])}))"
    projected = last.replace(f"{n}c", f"{n}s")
    return (
        affine(f"{n}g", f"Append({x}, {projected})", DIM + 2, 7) + layer(f"{n}z", "Sigmoid", f"{n}g", "dim=7")
        + affine(f"{n}h", x, DIM, 5)
        + layer(f"{n}u", "GruNonlinearity", f"Append({n}z, {n}h, {last}, {projected})", "cell-dim=5 recurrent-dim=2")
        + columns(f"{n}c", f"{n}u", 5, 5) + affine(n, f"{n}c", 5, DIM) + columns(f"{n}s", n, 1, 2)
    )  # fmt: skip


def odd_recurrence(n, x, rng):
    """Several delays, a node that exists at all times, and an offset against the direction of the loop."""
    sign = rng.choice([-1, 1])
    near, far, back = (sign * frames for frames in (rng.randint(2, 3), rng.randint(3, 6), -rng.randint(0, 1)))
    return (
        affine(f"{n}a", f"IfDefined(Offset({n}, {near}))", DIM, DIM)
        + affine(f"{n}b", f"Append(Offset({x}, {rng.randint(-2, 2)}), Failover(Offset({n}, {far}), {x}))", 2 * DIM, DIM)
        + layer(
            n, "Tanh", f"Sum(Scale(0.5, Offset({n}a, {rng.choice([back, sign])})), Offset({n}b, {back}))", f"dim={DIM}"
        )
    )


def tdnnf(n, x, rng):
    stride = rng.choice([1, 3])
    return (
        layer(f"{n}l", "Tdnn", x, f"input-dim={DIM} output-dim=3 time-offsets={-stride},0 use-bias=false")
        + layer(f"{n}a", "Tdnn", f"{n}l", f"input-dim=3 output-dim={DIM} time-offsets=0,{stride}")
        + layer(f"{n}r", "RectifiedLinear", f"{n}a", f"dim={DIM}") + layer(f"{n}b", "BatchNorm", f"{n}r", f"dim={DIM}")
        + layer(n, "NoOp", f"Sum(Scale(0.66, {x}), {n}b)", f"dim={DIM}")
    )  # fmt: skip


def spliced(n, x, rng):
    def part():
        a, b, m = rng.randint(-4, 4), rng.randint(-6, 6), rng.choice([2, 3, 4])
        return rng.choice(
            [
                f"Offset({x}, {a})", f"IfDefined(Offset({x}, {b}))", f"Offset(Round(Offset({x}, {a}), {m}), {b // 2})",
                f"Failover(Offset({x}, {b}), {x})", f"Sum(Offset({x}, {a}), Const(0.5, {DIM}))",
                f"IfDefined(Sum(Offset({x}, {b}), Round(Offset({x}, {a}), {m})))", f"ReplaceIndex({x}, x, 0)",
            ]
        )  # fmt: skip

    return (
        affine(f"{n}a", f"Append({x}, {part()}, {part()})", 3 * DIM, DIM)
        + layer(f"{n}b", "BatchNorm", f"{n}a", f"dim={DIM}")
        + layer(n, rng.choice(["Tanh", "Normalize", "NoOp"]), f"{n}b", f"dim={DIM}")
    )


@pytest.mark.parametrize("seed", range(40))
def test_random_networks(seed):
    rng = random.Random(seed)
    has_ivector = rng.random() < 0.5
    config = INPUT + "input-node name=ivector dim=3\n" * has_ivector
    front = "Append(Offset(input, -1), input" + ", ReplaceIndex(ivector, t, 0)" * has_ivector + ")"
    config += layer("n0", "FixedAffine", front, f"input-dim={2 * DIM + 3 * has_ivector} output-dim={DIM}")
    config += (
        layer("n1", "Normalize", "n0", f"dim={DIM}") if rng.random() < 0.7 else layer("n1", "Tanh", "n0", f"dim={DIM}")
    )
    depth = rng.randint(2, 4)
    for i in range(1, depth):
        config += rng.choice([lstm, gru, odd_recurrence, tdnnf, spliced, spliced])(f"n{i + 1}", f"n{i}", rng)
    config += output(f"Append(Offset(n{depth}, {rng.randint(0, 5)}), n{rng.randint(1, depth)})")
    settings = [
        {
            "frames_per_chunk": rng.choice([1, 10, 25, 50]),
            "frame_subsampling_factor": factor,
            "extra_left_context": rng.choice([0, 1, 7, 20]),
            "extra_right_context": rng.choice([0, 2, 9]),
            "extra_left_context_initial": rng.choice([-1, 0, 5]),
            "extra_right_context_final": rng.choice([-1, 0, 4]),
        }
        for factor in (1, 3, rng.choice([2, 4, 5, 6]))
    ]
    assert_matches_kaldi(nnet3("net", config, seed + 1), *settings, ivectors=has_ivector)


def test_an_imported_file_runs_in_plain_onnxruntime():
    rng = random.Random(0)
    config = (
        INPUT + "input-node name=ivector dim=3\n" + affine("a", "Append(input, ReplaceIndex(ivector, t, 0))", 15, DIM)
    )
    nnet3("net", config + tdnnf("b", "a", rng) + lstm("c", "b", rng) + output("a") + "output-node name=other input=c\n")
    done = bridge("import", "net", "net.onnx", "--verify", "--output-node", "other", "--frame-subsampling-factor", "3")
    assert float(done.stdout.split()[-1]) < 1e-4
    model = onnx.load("net.onnx")
    onnx.checker.check_model(model, full_check=True)
    assert [entry.domain for entry in model.opset_import] == [""]
    table, vectors = random_table([31, 31], DIM), {key: x[0] for key, x in random_table([1, 1], 3).items()}
    expected = outputs(
        "nnet3-compute", "--use-gpu=no", "--frame-subsampling-factor=3", f"--ivectors={write_table('ark:i', vectors)}",
        "nnet3-copy --edits='remove-output-nodes name=output; rename-node old-name=other new-name=output' net - |",
        write_table("ark:feats", table),
    )  # fmt: skip
    feed = {"input": np.stack(list(table.values())), "ivector": np.stack(list(vectors.values()))}
    assert_same(dict(zip(table, plain_session("net.onnx").run(None, feed)[0], strict=True)), expected)


def test_only_needed_frames_are_computed_and_scales_are_folded():
    config = INPUT + layer("lda", "FixedAffine", "Append(Offset(input, -1), input)", "input-dim=24 output-dim=24")
    config += (
        affine("a", "lda", 24, 9) + layer("r", "RectifiedLinear", "a", "dim=9") + layer("b", "BatchNorm", "r", "dim=9")
    )
    bridge(
        "import",
        nnet3("net", config + affine("c", "Append(Offset(b, -3), b)", 18, 20) + output("c")),
        "net.onnx",
        "--frame-subsampling-factor=3",
    )
    model = onnx.load("net.onnx")
    products = [node.output[0] for node in model.graph.node if node.op_type == "MatMul"]
    assert "Mul" not in {node.op_type for node in model.graph.node}
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in products)
    onnx.save(model, "open.onnx")
    results = plain_session("open.onnx").run(products, {"input": np.zeros((1, 300, DIM), np.float32)})
    assert [y.shape[1:] for y in results] == [(101, 9), (100, 20)]


@pytest.mark.parametrize("binary", [True, False])
def test_a_damaged_file_is_an_error_or_a_model(binary):
    rng = random.Random(1)
    content = nnet3(
        "net", INPUT + tdnnf("a", "input", rng) + lstm("b", "a", rng) + output("b"), binary=binary
    ).read_bytes()
    for size in range(1, len(content) - 2, len(content) // 60):
        Path("cut").write_bytes(content[:size])
        with pytest.raises(BridgeError, match=r"^cut: "), open_source("cut") as source:
            convert(source)
    errors = []
    for _ in range(150):
        at = rng.randrange(len(content))
        Path("bad").write_bytes(content[:at] + rng.randbytes(1) + content[at + 1 :])
        try:
            with open_source("bad") as source:
                convert(source)
        except BridgeError as error:
            errors.append(str(error))
    assert errors
    assert all(error.startswith("bad: ") for error in errors)


def statistics(name, source, dim, window, settings="output-stddevs=true"):
    """As xconfig's stats-layer writes it. Gives the config and the descriptor."""
    left, step, period, right = window
    has_squares = "stddevs=true" in settings
    sizes = f"input-period={step} output-period={period} include-variance={str(has_squares).lower()}"
    config = layer(f"{name}-sums", "StatisticsExtraction", source, f"input-dim={dim} {sizes}")
    sizes = f"input-dim={1 + dim * (1 + has_squares)} input-period={period} left-context={left} right-context={right}"
    return config + layer(name, "StatisticsPooling", f"{name}-sums", f"{sizes} {settings}"), f"Round({name}, {period})"


@pytest.mark.parametrize("window", [(99, 3, 9, 99), (0, 1, 1, 120), (6, 1, 2, 0), (4, 2, 4, 8), (3, 1, 1, 2)])
def test_statistics_pool_the_frames_that_a_chunk_has(window):
    config = INPUT + affine("a", "Append(Offset(input, -2), input, Offset(input, 3))", 3 * DIM, 5)
    lines, first = statistics("s", "a", 5, window, "output-stddevs=true num-log-count-features=2 variance-floor=0.01")
    config += lines + affine("b", f"Append(Offset(a, -12), a, Offset(a, 9), {first})", 27, 4)
    lines, second = statistics("t", "Offset(b, 1)", 4, window, "output-stddevs=false")
    model = nnet3("net", config + lines + output(f"Append(Offset(b, -6), Offset(b, 12), {second})"))
    assert_matches_kaldi(
        model,
        {},
        {"frames_per_chunk": 20, "extra_left_context": 31, "extra_right_context": 7, "extra_left_context_initial": 0},
        {"frame_subsampling_factor": 3, "extra_left_context": 4, "extra_right_context": 20},
        {"frame_subsampling_factor": 2, "frames_per_chunk": 7, "extra_right_context_final": 5},
    )


def test_statistics_alone_may_make_the_output():
    config = INPUT + affine("a", "Append(Offset(input, -2), input, Offset(input, 3))", 3 * DIM, 5)
    lines, pooled = statistics("s", "a", 5, (0, 1, 1, 120), "output-stddevs=true variance-floor=0.01")
    assert_matches_kaldi(
        nnet3("net", config + lines + output(pooled)), {"extra_left_context": 2}, {"extra_right_context": 9}
    )


def test_a_network_that_goes_to_kaldi_is_examined_once():
    nnet3("first", INPUT + layer("s", "Distribute", "input", "input-dim=12 output-dim=12") + output("s"))
    Path("second").write_bytes(Path("first").read_bytes())
    for name in ("first", "second"):
        log = bridge("nnet3-compute", name, write_table("ark:feats", TABLE), "ark:out", env={"KALDI_BRIDGE_CACHE": "c"})
        assert ("Converting" in log.stderr) == (name == "first")
        assert f"{name}: node s: DistributeComponent is not supported" in log.stderr
        assert_same(read_table("ark:out"), TABLE)


def test_what_import_refuses():
    stats = layer("s", "Distribute", "input", "input-dim=12 output-dim=4")
    assert "DistributeComponent is not supported" in refused("import", nnet3("a", INPUT + stats + output("s")), "x")
    assert "it has output" in refused("import", "a", "x", "--output-node", "typo")
    assert not Path("x").exists()
    # What the output does not need may be of any type.
    assert_matches_kaldi(nnet3("b", INPUT + stats + output("input") + "output-node name=other input=s\n"))
    run("copy-transition-model", ROOT / "kaldi_recipes/demo/system/exp/final.mdl", "only.mdl")
    assert "only.mdl: expected an nnet3 network" in refused("import", "only.mdl", "x")
