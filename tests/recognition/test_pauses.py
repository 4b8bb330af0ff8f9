"""Room noise between utterances is no part of the speaker."""

import shutil
from pathlib import Path

import numpy as np
import pytest

from bridge.api import Recognizer
from bridge.kaldi.text import read_map

from speech_systems import RATE, SYSTEM, WAVS, samples, write_scp
from support import run, shell


def with_pauses(seconds, decibels=-80):
    rng, level = np.random.default_rng(0), 32768 * 10 ** (decibels / 20)
    parts = (part for path in WAVS for part in (rng.normal(0, level, seconds * RATE).round(), samples(path)))
    return np.concatenate(list(parts)).astype(np.int16)


def error_rates(recognizer, audio):
    """As a file, and as a live stream."""
    references = read_map(SYSTEM / "test/text")
    Path("ref").write_text(f"u {' '.join(references[path.stem] for path in WAVS)}\n")
    live = " ".join(result.text for result in recognizer.stream([audio], RATE) if result.final)
    texts = recognizer.transcribe(audio, RATE).text, live
    return np.array(
        [float(run("compute-wer", "--text", "ark:ref", "ark:-", input=f"u {t}\n").stdout.split()[1]) for t in texts]
    )


@pytest.mark.parametrize("seconds", [3, 8])
def test_the_words_are_those_of_a_recording_with_no_pauses(seconds):
    with Recognizer(SYSTEM / "exp", SYSTEM / "graph") as recognizer:
        assert (error_rates(recognizer, with_pauses(seconds)) < error_rates(recognizer, with_pauses(0)) + 2).all()
        noise = with_pauses(30)[: 30 * RATE]
        assert not recognizer.transcribe(noise, RATE).words
        assert not list(recognizer.stream([noise], RATE))


def test_online_cmvn_leaves_pauses_out_too():
    shutil.copytree(SYSTEM / "exp", "exp", ignore=shutil.ignore_patterns("cmvn_opts"))
    Path("exp/online_cmvn_opts").write_text("--norm-means=true\n")
    features = f"compute-mfcc-feats --config=exp/mfcc.conf {write_scp(WAVS)} ark:-"
    shell(f"{features} | compute-cmvn-stats ark:- exp/global_cmvn_stats.mat")
    with Recognizer("exp", SYSTEM / "graph") as recognizer:
        assert (error_rates(recognizer, with_pauses(8)) < error_rates(recognizer, with_pauses(0)) + 4).all()


def test_packet_sizes_do_not_change_where_a_stream_is_taken_to_begin():
    audio = np.concatenate([np.zeros(5000, np.int16), with_pauses(2)[10000:90000]])
    with Recognizer(SYSTEM / "exp", SYSTEM / "graph") as recognizer:
        whole, *cut = (list(recognizer.stream(np.array_split(audio, count), RATE)) for count in (1, 13, 999))
    assert cut == [whole, whole] != [[], []]
