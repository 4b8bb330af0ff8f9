import os
import re
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pytest

from bridge.importer.prepare import prepare
from bridge.model.session import Session
from bridge.model.source import open_source

from support import (
    BRIDGE,
    assert_same,
    bridge,
    dnn,
    nnet1,
    outputs,
    plain_session,
    random_table,
    read_table,
    refused,
    run,
    running,
    server,
    shell,
    splice,
    write_table,
)

FEATS = "ark:feats.ark"
DIGITS = (
    "ark:apply-cmvn --utt2spk=ark:data/test/utt2spk scp:data/test/cmvn.scp scp:data/test/feats.scp ark:- |"
    "add-deltas ark:- ark:- |"
)


@pytest.fixture(autouse=True)
def features(in_scratch_folder):
    write_table(FEATS, random_table([1, 2, 30, 29, 28, 5000, 7], 6))


def assert_matches_kaldi(*arguments, ours=()):
    assert_same(outputs(BRIDGE, "nnet-forward", *ours, *arguments), outputs("nnet-forward", *arguments))


def test_each_option_on_a_trained_system(digits):
    counts = "--class-frame-counts=exp/dnn/ali_train_pdf.counts"
    with server("exp/dnn") as served:
        for options in (
            [],
            ["--no-softmax=true"],
            ["--apply-log=true"],
            ["--no-softmax=true", counts],
            ["--apply-log=true", counts, "--prior-scale=0.7", "--prior-floor=0.005"],
        ):
            arguments = [*options, "--feature-transform=exp/dnn/final.feature_transform", "exp/dnn/final.nnet"]
            assert_matches_kaldi(*arguments, DIGITS)
            assert_matches_kaldi(*arguments, DIGITS, ours=[f"--server={served.address}"])


@pytest.mark.parametrize("binary", [True, False])
@pytest.mark.parametrize("option", ["--no-softmax=false", "--no-softmax=true"])
def test_every_feed_forward_component(binary, option):
    nnet1(
        "front",
        splice(6, [-3, 0, 1]),
        ("AddShift", 18, 18, "<InitParam> 0.3"),
        ("Rescale", 18, 18, "<InitParam> 1.7"),
        ("Copy", 18, 10, "<BuildVector> 18 1:8 3 </BuildVector>"),
        binary=binary,
    )
    nnet1(
        "net",
        ("AffineTransform", 10, 12, "<ParamStddev> 0.4 <BiasMean> 0"),
        ("ParametricRelu", 12, 12, "<Alpha> 0.9 <Beta> 0.2"),
        ("Dropout", 12, 12, "<DropoutRate> 0.3"),
        splice(12, [2, -1]),
        ("LinearTransform", 24, 8, "<ParamStddev> 0.4"),
        ("Tanh", 8, 8),
        ("HiddenSoftmax", 8, 8),
        ("Sigmoid", 8, 8),
        ("AffineTransform", 8, 7, "<ParamStddev> 9"),
        ("BlockSoftmax", 7, 7, "<BlockDims> 3:4"),
        binary=binary,
    )
    assert_matches_kaldi(option, "--feature-transform=front", "net", FEATS)


@pytest.mark.parametrize("component", [("Softmax", 6, 6), ("Dropout", 6, 6), splice(6, [4]), splice(6, [-2, 2])])
def test_a_network_of_one_component(component):
    assert_matches_kaldi("--no-softmax=true", nnet1("net", component), FEATS)


def test_piped_models_and_standard_streams():
    expected = outputs("nnet-forward", "--no-softmax", dnn("net"), FEATS)
    Path("empty").write_text("<Nnet> </Nnet>\n")
    shell(
        f"{BRIDGE} nnet-forward --no-softmax --feature-transform=<(cat empty) "
        "'nnet-copy --binary=false net - |' ark:- 'ark:| cat' < feats.ark > out.ark"
    )
    assert_same(read_table("ark:out.ark"), expected)
    shell(f"{BRIDGE} nnet-forward --no-softmax - {FEATS} ark:/dev/stdout < net | cat > out.ark")
    assert_same(read_table("ark:out.ark"), expected)


def test_priors_with_an_unseen_pdf():
    Path("counts").write_bytes("[ 3 1 0 ]\r\n".encode("utf-8-sig"))
    zeros = write_table("ark:zeros", {"u": np.zeros((1, 3), np.float32)})
    arguments = ["--apply-log=true", "--class-frame-counts=counts", nnet1("net", ("Softmax", 3, 3)), zeros]
    result = outputs(BRIDGE, "nnet-forward", *arguments)["u"]
    np.testing.assert_allclose(result, [[-0.8109303, 0.2876821, -1.844674e19]], rtol=1e-6)


def test_the_log_is_in_kaldis_style():
    done = bridge("nnet-forward", "--verbose=2", dnn("net"), FEATS, "ark:out")
    assert done.stdout == ""
    assert done.stderr.startswith("nnet-forward --verbose=2 net")
    assert done.stderr.count("VLOG[2]") == 7
    summary = r"LOG \(nnet-forward\[.*\]:\w+\(\):\S+:\d+\) Done 7 files in \S+min, \(fps \S+\)"
    assert re.fullmatch(summary, done.stderr.splitlines()[-1])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--class-frame-counts=echo [ 1 2 ] |", "net", FEATS], "2 entries, but the model has 5 outputs"),
        (["--class-frame-counts=echo [ 0 0 ] |", "net", FEATS], "not all zero"),
        (["--apply-log", "--no-softmax", "net", FEATS], "Cannot use both"),
        (["net", "ark:echo k [ 1 2 ] |"], "utterance k: the features have 2 columns, but net takes 6"),
        (["net", "ark:echo k [ 1 2 3 4 5 inf ] |"], "utterance k: NaN or inf found in features"),
        (["net", "ark:echo k [ ] |"], "utterance k: it is empty"),
        (["net", "ark:/dev/null"], "expected at least one utterance"),
        (["--apply-log", "nnet-copy --remove-last-components=1 net - |", FEATS], "u000: NaN or inf .* output"),
        (["--feature-transform=net", "net", FEATS], "net gives 5 columns, but net takes 6"),
        (["head -c 300 net |", FEATS], "component 1, <AffineTransform>: the data is cut short"),
        (["head -c -8 net |", FEATS], "cut short"),
        (["cat net; false |", FEATS], "status 1"),
        (["feats.ark", FEATS], "feats.ark: expected a Kaldi network or an ONNX model"),
        (["missing", FEATS], "missing: No such file"),
        (["--use-gpu=yes", "net", FEATS], "a GPU was asked for"),
        (["--use-gpu=wait", "net", FEATS], "a GPU was asked for"),
        (["--use-gpu=true", "net", FEATS], "expected yes, no, optional or wait"),
        (["--server=unix:nobody", "net", FEATS], "the server at unix:.*nobody is not answering"),
    ],
)
def test_bad_input(arguments, message):
    dnn("net")
    assert re.search(message, refused("nnet-forward", *arguments, "ark:out"))


def test_a_slip_of_the_hand_loses_no_file():
    before = Path("feats.ark").read_bytes()
    assert "both the input and the output" in refused("nnet-forward", dnn("net"), FEATS, "ark:./feats.ark")
    assert "No such file" in refused("nnet-forward", "net", "ark:typo", FEATS)
    assert "another name" in refused("import", "net", "./net")
    assert Path("feats.ark").read_bytes() == before


@pytest.mark.parametrize("command", ["nnet-forward", "nnet3-compute"])
@pytest.mark.parametrize("output", ["ark:./b.ark", "ark,scp:b.ark,new.scp", "ark,scp:new.ark,b.ark"])
def test_an_archive_that_the_input_scp_points_into_is_kept(command, output):
    shell("copy-feats ark:feats.ark ark,scp:a.ark,a.scp && copy-feats ark:feats.ark ark,scp:b.ark,b.scp")
    key, location = Path("b.scp").read_text().split()[:2]
    Path("all.scp").write_text(Path("a.scp").read_text() + f"last-{key} {location}[0:0]\n")
    before = Path("b.ark").read_bytes()
    message = refused(command, dnn("net"), "scp:all.scp", output)
    assert Path("b.ark").read_bytes() == before
    assert re.search(f"all.scp: key last-{key}: .*b.ark is both the input and the output", message)


def test_an_old_output_that_the_input_scp_does_not_name_is_replaced():
    shell("copy-feats ark:feats.ark ark,scp:a.ark,a.scp")
    Path("out").write_text("old")
    bridge("nnet-forward", dnn("net"), "scp:a.scp", "ark:out")
    assert list(read_table("ark:out")) == list(read_table(FEATS))


def test_an_optional_gpu_is_optional():
    assert_matches_kaldi(dnn("net"), FEATS, ours=["--use-gpu=optional", "--threads=0"])


def test_jobs_that_start_at_once_convert_once():
    expected = outputs("nnet-forward", dnn("net"), FEATS)
    options = {"env": os.environ | {"KALDI_BRIDGE_CACHE": "cache"}, "stderr": subprocess.PIPE, "text": True}
    with ExitStack() as stack:
        jobs = [
            stack.enter_context(running(BRIDGE, "nnet-forward", "net", FEATS, f"ark:{job}", **options))
            for job in range(40)
        ]
        logs = [job.communicate()[1] for job in jobs]
    assert sum("Converting" in log for log in logs) == 1
    for job in range(40):
        assert_same(read_table(f"ark:{job}"), expected)
    assert len(list(Path("cache").glob("*.model"))) == 1


@pytest.mark.parametrize("cache", ["cache", "a cäche\udcff", "net/not-a-folder", "dropped"])
def test_large_weights_are_loaded_wherever_the_cache_is(cache, monkeypatch):
    monkeypatch.setenv("KALDI_BRIDGE_CACHE", cache)
    nnet1("net", ("AffineTransform", 6, 201), ("Tanh", 201, 201), ("AffineTransform", 201, 103))
    assert_matches_kaldi("net", FEATS)
    with open_source("net") as source:
        model, _ = prepare(source)
    assert len(model.graph) < 20_000 < len(model.weights)
    if cache == "dropped":
        model.path.unlink()
    for key, expected in outputs("nnet-forward", "net", FEATS).items():
        (ours,) = Session(model).run(["output"], {"input": read_table(FEATS)[key][None]})
        assert_same({key: ours[0]}, {key: expected})


def test_the_cache_follows_content_and_stays_small(monkeypatch):
    monkeypatch.setenv("KALDI_BRIDGE_CACHE", "cache")
    monkeypatch.setenv("KALDI_BRIDGE_CACHE_MB", "0.005")
    Path("cache").mkdir()
    Path("cache/mine.onnx").write_bytes(bytes(10_000))
    for seed in range(1, 5):
        os.utime(dnn("net", seed=seed), (0, 0))
        assert_matches_kaldi("net", FEATS)
    entries = list(Path("cache").glob("*.model"))
    assert 0 < sum(path.stat().st_size for path in entries) <= 5000
    assert Path("cache/mine.onnx").exists()
    for path in entries:
        path.write_bytes(path.read_bytes()[:-9])
    assert_matches_kaldi("net", FEATS)
    monkeypatch.setenv("KALDI_BRIDGE_CACHE", "net/not-a-folder")
    assert_matches_kaldi("net", FEATS)


def test_an_imported_file_stands_alone_and_takes_its_transform_once():
    nnet1("front", splice(6, [-1, 1]))
    nnet1("other", splice(6, [-2, 2]))
    expected = outputs("nnet-forward", "--feature-transform=front", dnn("net", inputs=12), FEATS)
    bridge("import", "net", "net.onnx", "--feature-transform", "front")
    session = plain_session("net.onnx")
    assert_same({k: session.run(None, {"input": x[None]})[0][0] for k, x in read_table(FEATS).items()}, expected)
    for transform in ("", "front"):
        assert_same(outputs(BRIDGE, "nnet-forward", f"--feature-transform={transform}", "net.onnx", FEATS), expected)
    assert "other is another" in refused("nnet-forward", "--feature-transform=other", "net.onnx", FEATS, "ark:-")


def test_a_newer_format_is_refused():
    bridge("import", dnn("net"), "net.onnx")
    Path("net.onnx").write_bytes(Path("net.onnx").read_bytes().replace(b'version": 1', b'version": 9'))
    assert "format 9" in refused("nnet-forward", "net.onnx", FEATS, "ark:-")


def test_env_installs_the_name_and_hands_kaldi_what_we_cannot_run():
    dnn("net")
    nnet1("odd", ("SimpleSentenceAveragingComponent", 6, 6))
    script = f'eval "$({BRIDGE} env)"; eval $({BRIDGE} env); nnet-forward --threads=1 "$0" {FEATS} ark:- > out'
    assert "kaldi-bridge" in run("sh", "-c", script, "net").stderr
    assert "WARNING" in run("sh", "-c", script, "cat odd |").stderr
    assert_same(read_table("ark:out"), outputs("nnet-forward", "odd", FEATS))
    assert "SimpleSentenceAveragingComponent" in refused("import", "odd", "odd.onnx")


def test_onnxruntime_keeps_no_telemetry():
    Path("home").mkdir()
    command = ["env", "-u", "ORT_DISABLE_TELEMETRY", "-u", "XDG_CACHE_HOME", f"HOME={Path('home').absolute()}"]
    run(*command, sys.executable, "-m", "bridge", "nnet-forward", dnn("net"), FEATS, "ark:out")
    assert list(Path("home").iterdir()) == []


@pytest.mark.parametrize("binary", [True, False])
def test_recurrent_convolutional_and_parallel_components(binary):
    nnet1("left", splice(4, [0, 2]), ("LstmProjected", 8, 3, "<CellDim> 5 <ParamRange> 2 <CellClip> 0.5"))
    nnet1("right", ("RecurrentComponent", 2, 5, "<ParamScale> 0.5"))
    nnet1(
        "net",
        ("ParallelComponent", 6, 8, "<NestedNnetFilename> left right </NestedNnetFilename>"),
        splice(8, [-1, 0, 1]),
        (
            "FramePoolingComponent",
            24,
            16,
            "<FeatureDim> 8 <CentralOffset> [ 0 -1 ] <PoolSize> [ 2 1 ] <PoolWeight> [ 1 2 3 ]",
        ),
        ("ConvolutionalComponent", 16, 18, "<PatchDim> 3 <PatchStep> 1 <PatchStride> 8 <ParamStddev> 1"),
        ("MaxPoolingComponent", 18, 9, "<PoolSize> 2 <PoolStep> 2 <PoolStride> 3"),
        ("AveragePoolingComponent", 9, 6, "<PoolSize> 2 <PoolStep> 1 <PoolStride> 3"),
        ("LengthNormComponent", 6, 6),
        ("BlstmProjected", 6, 8, "<CellDim> 4 <ParamRange> 1"),
        ("Rbm", 8, 7, "<VisibleType> gauss <HiddenType> bern <ParamStddev> 2"),
        ("Rbm", 7, 5, "<VisibleType> bern <HiddenType> gauss <ParamStddev> 2"),
        binary=binary,
    )
    assert_matches_kaldi("net", FEATS, ours=["--batch-frames=20000"])
    assert float(bridge("import", "net", "net.onnx", "--verify").stdout.split()[-1]) < 1e-4


def test_a_forward_lstm_may_be_padded():
    nnet1("net", splice(6, [-1, 2]), ("LstmProjected", 12, 4, "<CellDim> 5 <ParamRange> 1"))
    assert "any lengths together" in bridge("info", "net").stdout
    assert_matches_kaldi("net", FEATS, ours=["--batch-frames=20000"])
