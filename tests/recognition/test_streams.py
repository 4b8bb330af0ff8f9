"""Streams that a caller pushes audio into, and the one recogniser behind every front."""

import re
import threading
from pathlib import Path

import numpy as np
import pytest
import soundfile

from bridge.api import BridgeError, Recognizer, Result, Stream
from bridge.cache import COMPILED_PACKAGES
from bridge.kaldi.text import read_map

from speech_systems import DEMO_MODEL, RATE, SYSTEM, WAVS, audio_data, flat_layout, samples, transcribe
from support import ROOT, bridge, refused

PAUSE = np.random.default_rng(0).normal(0, 3, 3 * RATE).astype(np.int16)
SPEECH = np.concatenate([part for path in WAVS[:4] for part in (samples(path), PAUSE)])


@pytest.fixture(scope="module")
def recognizer(environment):
    with Recognizer(SYSTEM / "exp", SYSTEM / "graph") as recognizer:
        yield recognizer


def pushed(stream, audio, size=4000):
    results = [result for start in range(0, len(audio), size) for result in stream.accept(audio[start : start + size])]
    return results + stream.finalize()


def words_of(results):
    return [word for result in results for word in result.words]


@pytest.mark.parametrize(("audio", "size"), [(SPEECH, 160), (SPEECH, len(SPEECH)), (SPEECH.tobytes(), 1001)], ids="abc")
def test_pushed_audio_gives_the_final_results_of_stream(recognizer, audio, size):
    finals = [update.words for update in recognizer.stream([SPEECH], RATE) if update.final]
    with recognizer.open_stream(RATE) as stream:
        results = pushed(stream, audio, size)
    assert isinstance(stream, Stream)
    assert all(isinstance(result, Result) for result in results)
    assert len(finals) >= 4
    assert [result.words for result in results if result.words] == finals


def test_a_stream_that_is_cut_at_pauses_gives_the_words_of_transcribe(recognizer):
    audio = np.tile(SPEECH, 3)
    with recognizer.open_stream(RATE, segmenter="pauses") as stream:
        results = pushed(stream, audio)
    assert len(results) > 2
    assert words_of(results) == list(recognizer.transcribe(audio, RATE).words)


def test_every_endpoint_is_seen_and_utterances_cover_the_audio(recognizer):
    audio, results = np.concatenate([samples(WAVS[0]), np.tile(PAUSE, 5)]), []
    with recognizer.open_stream(RATE) as stream:
        for start in range(0, len(audio), 800):
            ended = stream.accept(audio[start : start + 800])
            assert stream.is_endpoint == bool(ended)
            results += ended
        results += stream.finalize()
    assert results[0].text
    assert [result.text for result in results[1:3]] == ["", ""]
    assert [result.start for result in results[1:]] == [result.end for result in results[:-1]]
    assert results[-1].end == pytest.approx(len(audio) / RATE, abs=1e-3)


def test_finalize_ends_an_utterance_at_once_and_more_may_follow(recognizer):
    first, second = samples(WAVS[0]), samples(WAVS[1])
    with recognizer.open_stream(RATE) as stream:
        assert stream.accept(first) == []
        assert stream.partial().text
        assert not stream.partial().final
        (result,) = stream.finalize()
        assert result.words == list(recognizer.stream([first], RATE))[-1].words
        assert stream.partial().text == ""
        assert [empty.text for empty in stream.finalize()] == [""]
        later = words_of(pushed(stream, second))
    assert [word.word for word in later[:2]] == ["call", "forward"]
    assert len(first) / RATE <= later[0].start < later[-1].end <= (len(first) + len(second)) / RATE + 1e-3


def test_reset_drops_the_words_and_keeps_the_speaker():
    first, second = samples(WAVS[0]), samples(WAVS[1])

    def score(before, end):
        with recognizer.open_stream(RATE, {"rule2.min-trailing-silence": 9}) as stream:
            stream.accept(before)
            end(stream)
            assert stream.partial().text == ""
            last = pushed(stream, second)[-1]
        assert last.end == pytest.approx((len(before) + len(second)) / RATE, abs=1e-3)
        return last.alternatives(1)[0].score

    with Recognizer(flat_layout("model")) as recognizer:
        assert score(first, Stream.reset) == score(first, Stream.finalize) != score(first[:0], Stream.reset)


def test_streams_need_no_thread_and_do_not_disturb_each_other(recognizer):
    with recognizer.open_stream(RATE) as stream:
        alone = words_of(pushed(stream, SPEECH))
    threads, streams = threading.active_count(), [recognizer.open_stream(RATE) for _ in range(8)]
    heard = [[] for _ in streams]
    for start in range(0, len(SPEECH), 4000):
        for stream, words in zip(streams, heard, strict=True):
            words += words_of(stream.accept(SPEECH[start : start + 4000]))
    assert threading.active_count() == threads
    assert [words + words_of(stream.finalize()) for stream, words in zip(streams, heard, strict=True)] == [alone] * 8


def test_a_result_outlives_its_stream(recognizer):
    with recognizer.open_stream(RATE) as stream:
        (result,) = pushed(stream, samples(WAVS[0]))
    recognizer.transcribe(WAVS[1])
    assert result.words == list(recognizer.stream([samples(WAVS[0])], RATE))[-1].words
    for call in (stream.partial, stream.finalize, lambda: stream.accept(b"\0\0")):
        with pytest.raises(BridgeError, match="the stream is closed"):
            call()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"segmenter": "words"}, "found words"),
        ({"segmenter": "pauses", "adaptation": "running"}, "found pauses with running"),
        ({"segmenter": "given", "endpoint": {"rule1.min-trailing-silence": 1}}, "need the segmenter endpoints"),
        ({"sample_rate": 0}, "rate"),
    ],
)
def test_a_stream_that_cannot_be_is_refused(recognizer, options, message):
    with pytest.raises(BridgeError, match=message):
        recognizer.open_stream(**{"sample_rate": RATE} | options)


@pytest.mark.parametrize("like", ["transcribe", "live"])
@pytest.mark.parametrize("has_ivectors", [False, True])
def test_decode_like_a_command_has_its_words(like, has_ivectors):
    model = [f"--model={flat_layout('model')}"] if has_ivectors else DEMO_MODEL
    audio_data(2)
    soundfile.write("long.wav", np.tile(SPEECH, 2), RATE)
    for name, value in (("wav.scp", "long.wav"), ("text", "A")):
        Path("data", name).write_text(f"{Path('data', name).read_text()}long {value}\n")
    paths = [*WAVS[:2], Path("long.wav")]
    live = ["--live", f"--rate={RATE}"] * (like == "live")
    ctm = [
        line for path in paths for line in bridge("transcribe", *model, *live, "--format=ctm", path).stdout.splitlines()
    ]
    bridge("decode", *model, "--data=data", "--out=out", f"--like={like}", "--nj=2")
    assert Path("out/ctm").read_text().splitlines() == ctm
    texts = {path.stem: " ".join(line.split()[4] for line in ctm if line.split()[0] == path.stem) for path in paths}
    assert read_map("out/text", allow_empty=True) == texts
    assert texts["long"]
    assert Path("out/wer").read_text().startswith("%WER")


def test_decode_like_needs_audio_and_our_search(few):
    decode = ["decode", "--model=exp", "--graph=graph", "--data=data", "--out=out", "--like=live"]
    Path("data/wav.scp").unlink(missing_ok=True)
    assert "wav.scp" in refused(*decode)
    Path("data/wav.scp").write_text(f"{WAVS[0].stem} {WAVS[0]}\n")
    assert "--search" in refused(*decode, "--search=kaldi")


def test_a_call_gives_no_alternatives_unasked():
    assert transcribe(*DEMO_MODEL, WAVS[0])[0].keys() == {"key", "text", "final", "words"}


def test_a_search_is_built_in_one_place_and_the_cache_knows_every_compiled_loop():
    sources = {path.relative_to(ROOT / "bridge"): path.read_text() for path in (ROOT / "bridge").rglob("*.py")}
    assert [str(path) for path, text in sources.items() if re.search(r"\bBeamSearch\(", text)] == ["search/pool.py"]
    compiled = {str(path.parent) for path, text in sources.items() if re.search("^@(kernel|inline)", text, re.M)}
    assert compiled == set(COMPILED_PACKAGES)
