"""A stream's scores, against those of the whole utterance."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pytest

from bridge.engine.engine import Engine, EngineResources
from bridge.engine.live_network import live_network
from bridge.engine.local_model import LocalModel
from bridge.errors import InputError
from bridge.forward.profile import Profile
from bridge.forward.request import NetworkInput, Options, Utterance
from bridge.model.source import open_source

from graphs import TRANSITIONS, compile_graph
from support import (
    DEMO,
    SHARED,
    assert_same,
    bridge,
    layer,
    nnet1,
    nnet3,
    onnx_model,
    outputs,
    random_table,
    run,
    splice,
    write_table,
)

ZOO = ["nnet3-zoo/" + name + ".raw" for name in ("tdnn", "cnn-tdnnf", "tdnn-attention", "tdnn-lstm", "tdnn-opgru")]
LENGTHS = [1, 20, 43, 500]


@pytest.fixture
def load():
    with ExitStack() as stack:
        engine = stack.enter_context(Engine(EngineResources()))
        yield lambda path, factor=1: LocalModel(engine, stack.enter_context(open_source(Path(path))), Options(factor))


def streamed(network, features, packet, ivector_after=lambda frames: None, at_once=1):
    ends, whole = range(packet, len(features) + 1, packet), len(features) // packet * packet
    inputs = [NetworkInput(features[end - packet : end], ivector_after(end), False) for end in ends]
    inputs.append(NetworkInput(features[whole:], ivector_after(len(features)), True))
    stream, groups = network.start(Profile()), (inputs[at : at + at_once] for at in range(0, len(inputs), at_once))
    return np.concatenate([block for group in groups for scores in stream.push(group) for block in scores])


def assert_streams_as_kaldi_computes(model, path, factor):
    description, network = model.description, live_network(model, Options(factor), factor)
    table = random_table(LENGTHS, description.input_dim)
    options, ivector = [f"--frame-subsampling-factor={factor}", "--frames-per-chunk=600"], None
    if description.ivector_dim:
        ivector = random_table([1], description.ivector_dim)["u000"]
        options.append(f"--ivectors={write_table('ark:i', dict.fromkeys(table, ivector[0]))}")
    theirs = outputs("nnet3-compute", *options, path, write_table("ark:f", table))
    for packet in (1, 50, 500):
        assert_same({key: streamed(network, x, packet, lambda _: ivector) for key, x in table.items()}, theirs)


@pytest.mark.parametrize("name", [*ZOO, "digits/exp/chain/final.mdl"])
@pytest.mark.parametrize("factor", [1, 3])
def test_real_networks_carry_their_state(load, name, factor):
    if not (path := SHARED / name).exists():
        pytest.skip("../shared is not there")
    raw = path if path.suffix == ".raw" else "raw"
    if raw == "raw":
        run("nnet3-am-copy", "--raw", path, raw)
    assert_streams_as_kaldi_computes(load(path, factor), raw, factor)


def random_network(seed):
    rng, config, last = (
        np.random.default_rng(seed),
        "input-node name=input dim=4\ninput-node name=ivector dim=3\n",
        "input",
    )
    for n in range(3):
        parts = [f"Offset({last}, {offset})" for offset in rng.choice(np.arange(-9, 7), 2, replace=False)]
        parts.append(
            [f"IfDefined(Offset(y{n}, {-rng.integers(1, 7)}))", f"Round({last}, 3)", f"IfDefined(Offset({last}, -25))"][
                rng.integers(3)
            ]
        )
        config += layer(
            f"x{n}", "Affine", f"Append({', '.join(parts)}, ReplaceIndex(ivector, t, 0))", "input-dim=15 output-dim=4"
        )
        config += layer(last := f"y{n}", "Tanh", f"x{n}", "dim=4")
    config += layer("z", "Affine", last, "input-dim=4 output-dim=5")
    return nnet3("net", config + "output-node name=output input=z\n", seed)


@pytest.mark.parametrize("seed", range(8))
def test_random_networks_carry_their_state(load, seed):
    factor = [1, 3, 2, 3][seed % 4]
    assert_streams_as_kaldi_computes(load(path := random_network(seed), factor), path, factor)


def test_streams_keep_their_own_states_and_leave_none_behind(load):
    network, table = live_network(load(random_network(0)), Options(), 1), random_table([60] * 70, 4)
    ivector = np.ones((1, 3), np.float32)
    alone = {key: streamed(network, x, 60, lambda _: ivector) for key, x in table.items()}
    streams = {key: network.start(Profile()) for key in table}

    def push(key, rows, is_last):
        return next(streams[key].push([NetworkInput(table[key][rows], ivector, is_last)]))

    with ThreadPoolExecutor(8) as pool:
        halves = [list(pool.map(push, table, [rows] * 70, [bool(rows.start)] * 70)) for rows in np.s_[:50, 50:]]
    assert_same({key: np.concatenate(a + b) for key, a, b in zip(table, *halves, strict=True)}, alone, 1e-5)


def test_changing_ivectors_give_the_scores_of_kaldis_looped_decoder(load):
    """A graph with one path, through one pdf, makes each frame's score the acoustic cost of an arc."""
    config = "input-node name=input dim=4\ninput-node name=ivector dim=3\n"
    config += layer(
        "x",
        "Affine",
        "Append(Offset(input, -2), Offset(input, 2), ReplaceIndex(ivector, t, 0))",
        "input-dim=11 output-dim=8",
    )
    config += layer(
        "z", "Affine", "Append(Offset(x, -9), Offset(x, 6))", f"input-dim=16 output-dim={TRANSITIONS.pdf_count}"
    )
    run(
        "nnet3-am-init",
        DEMO / "system/exp/final.mdl",
        nnet3("net", config + "output-node name=output input=z\n"),
        "mdl",
    )
    features, ivectors = random_table([130], 4), random_table([130], 3, seed=1)
    options = ["--acoustic-scale=1", "--frame-subsampling-factor=3", "--determinize-lattice=false"]
    options += [f"--online-ivectors={write_table('ark:i', ivectors)}", "--online-ivector-period=1"]
    graph = compile_graph("0 0 1 0\n0\n")
    lattice = run(
        "nnet3-latgen-faster-looped", *options, "mdl", graph, write_table("ark:f", features), "ark,t:-"
    ).stdout
    theirs = [-float(line.split(",")[1]) for line in lattice.splitlines() if "," in line]
    network = live_network(load("mdl", 3), Options(3), 3)
    for at_once in (1, 80):
        ours = streamed(network, features["u000"], 1, lambda frames: ivectors["u000"][min(frames, 129)][None], at_once)
        assert_same({"u": ours[:, TRANSITIONS.pdfs[1]]}, {"u": np.array(theirs)})


def feed_forward(kind):
    if kind == "nnet1":
        return nnet1("net", splice(4, [-7, 0, 3]), ("AffineTransform", 12, 5, "<ParamStddev> 1")), 1
    if kind == "imported":
        config = "input-node name=input dim=4\n" + layer(
            "z", "Affine", "Append(Offset(input, -4), Offset(input, 5))", "input-dim=8 output-dim=5"
        )
        bridge(
            "import",
            nnet3("net", config + "output-node name=output input=z\n"),
            "net.onnx",
            "--frame-subsampling-factor=3",
        )
        return "net.onnx", 3
    graph = "(float[B,4,T] x) => (float[B,5,U] y) { y = Conv<strides=[2], pads=[3,3]>(x, w) }"
    return onnx_model("net.onnx", graph, w=np.random.default_rng(0).standard_normal((5, 4, 7), np.float32)), 2


@pytest.mark.parametrize("kind", ["nnet1", "imported", "exported"])
def test_feed_forward_models_stream_with_their_context(load, kind):
    path, factor = feed_forward(kind)
    model, table = load(path), random_table(LENGTHS, 4)
    network = live_network(model, Options(), factor)
    whole = dict(model.forward(Utterance(key, x) for key, x in table.items()))
    assert_same({key: streamed(network, x, 11) for key, x in table.items()}, whole)


def test_a_model_that_cannot_stream_is_refused_with_the_reason(load):
    config = "input-node name=input dim=4\n" + layer(
        "z", "Affine", "Append(input, IfDefined(Offset(z, 1)))", "input-dim=8 output-dim=4"
    )
    graph = "(float[B,T,4] x) => (float[B,T,4] y) { mean = ReduceMean<axes=[1]>(x)  y = Sub(x, mean) }"
    for path, reason in (
        (nnet3("net", config + "output-node name=output input=z\n"), "bidirectional"),
        (onnx_model("net.onnx", graph), "frames over 200 away"),
    ):
        with pytest.raises(InputError, match=reason):
            live_network(load(path), Options(), 1)
