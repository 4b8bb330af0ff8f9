"""Features and i-vectors, against Kaldi's programs."""

import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest
import soundfile

from bridge.features.cmvn import OnlineCmvn, SpeakerCmvn
from bridge.features.context import Deltas
from bridge.features.ivector import IvectorExtractor, SpeakerIvectors
from bridge.features.options import CmvnOptions, DeltaOptions, IvectorOptions
from bridge.features.toolkits import NemoSpectrum
from bridge.kaldi.cmvn import read_cmvn_stats
from bridge.kaldi.options import parse_arguments

from speech_systems import RATE, SYSTEM, WAVS, samples, train_extractor, write_scp
from support import (
    BRIDGE,
    assert_same,
    bridge,
    onnx_model,
    outputs,
    random_table,
    read_table,
    refused,
    run,
    write_table,
)

FEATURES = [BRIDGE, "features", f"--model={SYSTEM}/exp"]
CONFIGS = [
    "mfcc",
    "mfcc --num-mel-bins=40 --num-ceps=40 --use-energy=false --low-freq=40 --high-freq=-200",
    "mfcc --htk-compat --use-energy=false --cepstral-lifter=0 --window-type=hamming --snip-edges=false",
    "mfcc --htk-compat --raw-energy=false --energy-floor=1e5 --window-type=blackman --blackman-coeff=0.4",
    "mfcc --round-to-power-of-two=false --frame-length=32.5 --frame-shift=7.5 --window-type=sine --subtract-mean",
    "fbank --remove-dc-offset=false --preemphasis-coefficient=0 --window-type=rectangular",
    "fbank --use-energy --vtln-warp=0.9 --window-type=hanning",
    "fbank --use-energy --htk-compat --use-power=false --use-log-fbank=false --vtln-warp=1.1 --vtln-high=3000",
]


@pytest.mark.parametrize("config", CONFIGS)
def test_every_option_gives_kaldis_features(config):
    kind, *options = config.split()
    Path("conf").write_text("\n".join([*options, "--sample-frequency=8000"]))
    waves = write_scp(WAVS[:3])
    theirs = outputs(f"compute-{kind}-feats", "--config=conf", "--dither=0", waves)
    assert_same(outputs(*FEATURES, f"--{kind}-config=conf", "--dither=0", waves), theirs, 5e-3)


def test_dither_is_as_loud_as_kaldis_and_the_same_in_every_run():
    soundfile.write("quiet.wav", np.zeros(20 * RATE), RATE)
    Path("conf").write_text("--sample-frequency=8000\n")
    waves = write_scp([Path("quiet.wav")])
    first, second = (outputs(*FEATURES, "--fbank-config=conf", waves)["quiet"] for _ in range(2))
    theirs = outputs("compute-fbank-feats", "--config=conf", waves)["quiet"]
    assert (first == second).all()
    np.testing.assert_allclose([first.mean(0), first.std(0)], [theirs.mean(0), theirs.std(0)], atol=0.12)


@pytest.mark.parametrize(
    ("cmvn", "options"),
    [
        ("", ["--max-count=100"]),
        (
            "--norm-vars\n--cmn-window=90\n--speaker-frames=60\n--global-frames=20\n",
            ["--online-cmvn-iextractor", "--ivector-period=7", "--max-count=5", "--max-remembered-frames=150"],
        ),
        ("", ["--min-post=0", "--num-gselect=30", "--posterior-scale=0.5"]),
    ],
)
@pytest.mark.parametrize("has_speakers", [False, True])
def test_online_ivectors_are_kaldis(cmvn, options, has_speakers):
    shutil.copytree(SYSTEM / "exp", "exp")
    options = [*train_extractor("extractor", cmvn), *options]
    Path("exp/conf").mkdir()
    Path("exp/conf/online.conf").write_text("--ivector-extraction-config=ivector.conf\n")
    Path("ivector.conf").write_text("\n".join(options))
    keys = [path.stem for path in WAVS[:6]]
    speakers = {"a": keys[:4], "b": keys[4:]} if has_speakers else {key: [key] for key in keys}
    Path("spk2utt").write_text("".join(f"{name} {' '.join(group)}\n" for name, group in speakers.items()))
    bridge("features", "--model=exp", *["--spk2utt=ark:spk2utt"] * has_speakers, write_scp(WAVS[:6]), "ark:f", "ark:i")
    assert_same(read_table("ark:i"), outputs("ivector-extract-online2", *options, "ark:spk2utt", "ark:f"), 2e-2)


def test_a_whole_utterances_ivector_counts_each_frame_by_its_weight():
    options = [*train_extractor("extractor"), "--ivector-period=1", "--min-post=0"]
    features = outputs(*FEATURES, write_scp(WAVS[:1], "wav.scp"))[WAVS[0].stem]
    weights = np.where(np.arange(len(features)) % 50 < 30, 0.5, 1).astype(np.float32) * (np.arange(len(features)) > 40)
    tables = [write_table("ark:w", {"u": weights}), write_table("ark:f", {"u": features})]
    theirs = outputs(
        "ivector-extract-online2", *options, f"--frame-weights-rspecifier={tables[0]}", "ark:echo u u|", "ark:f"
    )
    speaker, other = (SpeakerIvectors(IvectorExtractor(parse_arguments(IvectorOptions, options)[0])) for _ in "12")
    assert np.abs(other.whole(other.posteriors(features), np.ones_like(weights)) - theirs["u"][-1]).max() > 0.1
    assert_same({"u": speaker.whole(speaker.posteriors(features), weights)}, {"u": theirs["u"][-1:]}, 2e-2)


@pytest.mark.parametrize("words", [[], ["--norm-vars", "--skip-dims=1:3"], ["--norm-means=false"]])
def test_cmvn_is_kaldis(words):
    table = {key: 3 * x + 5 for key, x in random_table([700, 2, 150], 4).items()}
    features, speakers = write_table("ark:f", table), f"--spk2utt=ark:echo s {' '.join(table)}|"
    options = parse_arguments(CmvnOptions, words)[0]
    run("compute-cmvn-stats", write_table("ark:g", random_table([30], 4)), "stats")
    online = OnlineCmvn(options, read_cmvn_stats("stats"))
    theirs = outputs("apply-cmvn-online", *words, speakers, "stats", features)
    assert_same({key: online.apply(x) for key, x in table.items()}, theirs)
    theirs = outputs("apply-cmvn", *words, "ark:compute-cmvn-stats ark:f ark:-|", features)
    assert_same({key: SpeakerCmvn(options, 4).apply(x) for key, x in table.items()}, theirs)


@pytest.mark.parametrize("words", [[], ["--delta-order=3", "--delta-window=1", "--truncate=2"]])
def test_deltas_are_kaldis(words):
    table, options = random_table([1, 3, 40], 4), parse_arguments(DeltaOptions, words)[0]
    theirs = outputs("add-deltas", *words, write_table("ark:f", table))
    assert_same({key: Deltas(options).apply(x) for key, x in table.items()}, theirs)


def test_pitch_is_appended():
    shutil.copytree(SYSTEM / "exp", "exp")
    Path("exp/pitch.conf").write_text("--sample-frequency=8000\n--delta-pitch-noise-stddev=0\n")
    waves = write_scp(WAVS[:2])
    programs = {"mfcc": "mfcc", "and-process-kaldi-pitch": "pitch"}
    parts = (f"ark:compute-{name}-feats --config=exp/{kind}.conf {waves} ark:-|" for name, kind in programs.items())
    theirs = outputs("paste-feats", "--length-tolerance=2", *parts)
    assert_same(outputs(BRIDGE, "features", "--model=exp", waves), theirs, 5e-3)


def exported(model_type=None):
    model = onnx.load(onnx_model("model.onnx", "(float[B,T,80] x) => (float[B,T,80] y) { y = LogSoftmax(x) }"))
    onnx.helper.set_model_props(model, {"model_type": model_type} if model_type else {})
    onnx.save(model, "model.onnx")
    noise = np.random.default_rng(0).normal(0, 2000, 12345).astype(np.int16)
    soundfile.write("u.wav", noise, 16000)
    return write_scp([Path("u.wav")])


@pytest.mark.parametrize(
    ("model_type", "options", "offset"),
    [("zipformer2_ctc", ["--snip-edges=false", "--high-freq=-400"], 2 * np.log(32768)), ("wenet_ctc", [], 0)],
)
def test_an_exports_metadata_gives_its_filterbanks(model_type, options, offset):
    waves = exported(model_type)
    theirs = outputs("compute-fbank-feats", "--num-mel-bins=80", "--dither=0", *options, waves)["u"] - offset
    assert_same(outputs(BRIDGE, "features", "--model=model.onnx", waves), {"u": np.maximum(theirs, -15.9424)}, 5e-3)


def test_an_export_that_does_not_name_its_features_is_told_by_import():
    waves = exported()
    assert "import --features" in refused("features", "--model=model.onnx", waves, "ark:f")
    bridge("import", "model.onnx", "final.onnx", "--features=nemo")
    assert "per_feature" in bridge("info", "final.onnx").stdout
    expected = NemoSpectrum(80).compute(samples("u.wav") / 32768)
    assert_same(outputs(BRIDGE, "features", "--model=final.onnx", waves), {"u": expected})


def test_nemos_filters_are_on_slaneys_scale_with_unit_area():
    """The scale is linear to 1 kHz, at mel 15 of 45.25; and white noise has the same power in every hertz."""
    spectrum, time = NemoSpectrum(80), np.arange(160_000) / 16000
    for hertz, band in ((484, 12), (1006, 26), (4008, 62)):
        assert spectrum.compute(np.sin(2 * np.pi * hertz * time[:8000]))[20].argmax() == band
    spectrum._PREEMPHASIS = 0
    power = np.exp(spectrum.compute(np.random.default_rng(0).standard_normal(len(time)))).mean(axis=0)
    np.testing.assert_allclose(power, np.square(np.hanning(400)).sum() * 512 / 16000, rtol=0.25)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--num-ceps=99", "--num-ceps"),
        ("--window-type=kaiser", "kaiser"),
        ("--num-mel-bins=400", "--num-mel-bins"),
        ("--frame-shift=0", "a shift"),
        ("--high-freq=9000", "--high-freq"),
        ("--lpc-order=12", "--lpc-order"),
    ],
)
def test_a_bad_config_is_named(line, message):
    Path("bad.conf").write_text(line)
    error = refused(*FEATURES[1:], "--mfcc-config=bad.conf", write_scp(WAVS[:1]), "ark:f")
    assert message in error
    assert "bad.conf" in error


def test_a_recording_is_not_overwritten():
    shutil.copy(WAVS[0], "u.wav")
    assert "u.wav" in refused(*FEATURES[1:], write_scp([Path("u.wav")]), "ark:u.wav")
    assert Path("u.wav").read_bytes() == WAVS[0].read_bytes()
