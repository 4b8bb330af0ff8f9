"""What tests/stress/fuzz.py, and setting each number of a model to extremes, have found."""

import contextlib

import pytest

import parsers
from support import layer, nnet1, nnet3

CONVOLUTION = (
    "input-x-dim=2 input-y-dim=3 input-z-dim=2 filt-x-dim=1 filt-y-dim=2 filt-x-step=1 filt-y-step=1 num-filters=3"
)
TIME_HEIGHT = "num-filters-in=2 num-filters-out=3 height-in=6 height-out=6 height-offsets=0 time-offsets=0,1"


@pytest.mark.parametrize(
    ("kind", "settings", "old", "new", "message"),
    [
        ("Convolution", CONVOLUTION, b"<InputXDim> 2", b"<InputXDim> 16776962", "expected a whole number from 1 to"),
        ("Convolution", CONVOLUTION, b"<InputXDim> 2", b"<InputXDim> 1000000", "expected at most 1048576 columns"),
        ("TimeHeightConvolution", TIME_HEIGHT, b"[ 0,0 1,0 ]", b"[ ,0 1,0 ]", "expected groups of 2 integers"),
    ],
)
def test_damaged_sizes(kind, settings, old, new, message):
    config = f"input-node name=input dim=12\n{layer('c', kind, 'input', settings)}output-node name=output input=c\n"
    (error,) = parsers.model(nnet3("net", config, binary=False).read_bytes().replace(old, new))
    assert message in error


@pytest.mark.filterwarnings("error")
def test_a_cell_clip_beyond_float32():
    content = nnet1("net", ("LstmProjected", 2, 2, "<CellDim> 2"), binary=False).read_bytes()
    assert b"<CellClip> 50" in content
    assert parsers.model(content.replace(b"<CellClip> 50", b"<CellClip> 1e39")) == []


def test_the_fuzzers_request_seed_is_served_and_its_cuts_are_refused():
    serve, (seed,) = parsers.requests(), parsers.sample_requests()
    assert serve(seed) == []
    assert serve(seed[2 + seed[0] :]) == ["expected a setup as the next message, found block"]


def test_impossible_numbers_in_a_front_end_are_refused_by_the_name_of_their_file():
    load = parsers.folders()
    seeds = dict(
        zip(parsers.FOLDER_FILES, parsers.originals([f"vosk/{name}" for name in parsers.FOLDER_FILES]), strict=True)
    )
    assert load(seeds["conf/mfcc.conf"]) == []
    assert "mfcc.conf: expected numbers" in load(seeds["conf/mfcc.conf"] + b"--cepstral-lifter=inf")[0]
    for name in ("global_cmvn.stats", "final.dubm", "final.ie"):
        for filling in (b"\xff", b"\x7e"):
            seed = seeds[f"ivector/{name}"]
            (error,) = load(seed[:-96] + filling * 16 + seed[-80:])
            assert f"ivector/{name}: " in error


def test_the_fuzzers_seeds_of_graphs_and_audio_are_taken():
    load = parsers.graphs()
    for name, seed in zip(parsers.GRAPH_FILES, parsers.originals(parsers.GRAPH_FILES[:4]), strict=False):
        assert load(seed) == []
        assert load(seed[: len(seed) // 2])[0].startswith(f"{name}: ")
    call = parsers.audio()
    assert [call(seed) for seed in parsers.sample_audio()] == [[]] * 6
    assert len(call(b"")) == 1


def test_the_fuzzers_seeds_of_lattices_and_language_models_are_taken():
    load = parsers.lattices()
    for name, seed in zip(parsers.LATTICE_FILES, parsers.originals(parsers.LATTICE_FILES), strict=True):
        assert load(seed) == []
        assert name == "text" or load(seed[: len(seed) // 2])[0].startswith(f"{name}: ")


def test_the_fuzzers_seeds_of_mixtures_words_and_web_requests_are_taken():
    load = parsers.mixtures()
    for name, seed in zip(parsers.MIXTURE_FILES, parsers.originals(parsers.MIXTURE_FILES), strict=True):
        assert load(seed) == []
        assert load(seed[:-30])[0].startswith(f"{name}: ")
    assert list(map(parsers.words(), parsers.SAMPLE_WORDS)) == [[]] * 3
    with contextlib.closing(parsers.web()) as call:
        assert [(call(seed), len(call(seed[:-20]))) for seed in parsers.sample_web()] == [([], 1)] * 2
