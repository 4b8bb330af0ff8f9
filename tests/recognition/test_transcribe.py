"""`transcribe` and `Recognizer` on the demo's recordings, in every form that audio comes in."""

import html
import re
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from pathlib import Path

import numpy as np
import pytest
import soundfile
import soxr

from bridge.api import BridgeError, Recognizer
from bridge.kaldi.text import read_map
from bridge.lattice.word_times import WordAligner

from graphs import TRANSITIONS
from speech_systems import DEMO_MODEL, RATE, SYSTEM, WAVS, samples, transcribe, write_scp
from support import BRIDGE, bridge, onnx_model, refused, run, shell

NO_KALDI = {"PATH": "/nonexistent", "KALDI_PATH": "", "KALDI_ROOT": ""}


@pytest.fixture(scope="module")
def recognizer():
    with Recognizer(SYSTEM / "exp", SYSTEM / "graph") as opened:
        yield opened


def test_words_times_and_confidences_are_those_of_kaldis_programs_and_need_no_kaldi():
    ours = transcribe(*DEMO_MODEL, *WAVS, env=NO_KALDI)
    assert [(result["key"], result["final"]) for result in ours] == [(path.stem, True) for path in WAVS]
    shell(
        f"""set -e -o pipefail; e={SYSTEM}/exp g={SYSTEM}/graph
        compute-mfcc-feats --config=$e/mfcc.conf {write_scp(WAVS)} ark:f; compute-cmvn-stats ark:f ark:stats
        apply-cmvn ark:stats ark:f ark:- | nnet-forward --no-softmax --feature-transform=$e/final.feature_transform \
          --class-frame-counts=$e/ali_train_pdf.counts $e/final.nnet ark:- ark:- |
        latgen-faster-mapped --beam=13 --lattice-beam=8 --allow-partial $e/final.mdl $g/HCLG.fst ark:- ark:- |
        lattice-scale --acoustic-scale=0.1 --lm-scale=0.9 ark:- ark:lat
        lattice-to-ctm-conf ark:lat consensus
        lattice-1best ark:lat ark:- | lattice-align-words $g/phones/word_boundary.int $e/final.mdl ark:- ark:- |
        nbest-to-ctm ark:- best"""
    )
    names = {number: word for word, number in read_map(SYSTEM / "graph/words.txt").items()}
    consensus, best = ([line.split() for line in Path(name).read_text().splitlines()] for name in ("consensus", "best"))
    words = [(result["key"], word) for result in ours for word in result["words"]]
    assert [(key, word["word"]) for key, word in words] == [(row[0], names[row[4]]) for row in consensus]
    assert (
        np.mean([abs(word["confidence"] - float(row[5])) for (_, word), row in zip(words, consensus, strict=True)])
        < 0.01
    )
    times = {(row[0], names[row[4]], float(row[2]), round(float(row[2]) + float(row[3]), 2)) for row in best}
    assert np.mean([(key, word["word"], word["start"], word["end"]) in times for key, word in words]) > 0.95


def test_the_same_samples_give_the_same_result_in_any_container():
    audio, names = samples(WAVS[0]), []
    for subtype in ("PCM_24", "PCM_32", "FLOAT", "DOUBLE"):
        soundfile.write(name := f"{subtype}.WAV", audio / 32768, RATE, subtype, format="WAV")
        names.append(name)
    soundfile.write("a.flac", audio, RATE)
    soundfile.write("two.wav", np.stack([audio, audio], axis=1), RATE)
    soundfile.write("plain.wav", audio, RATE)
    content = Path("plain.wav").read_bytes()
    for name, size in (("zero.wav", bytes(4)), ("piped.wav", b"\xff" * 4)):
        Path(name).write_bytes(b"RIFF" + size + content[8:40] + size + content[44:])
    names += ["a.flac", "two.wav", "zero.wav", "piped.wav", "-"]
    with Path("zero.wav").open("rb") as file:
        first, *others = (result["words"] for result in transcribe(*DEMO_MODEL, WAVS[0], *names, stdin=file))
    assert first
    assert others == [first] * len(names)
    piped = shell(f"cat a.flac | {BRIDGE} transcribe {' '.join(DEMO_MODEL)} /dev/stdin").stdout
    assert piped.split()[1:] == [word["word"] for word in first]


@pytest.mark.parametrize(
    ("name", "subtype", "rate"),
    [("a.wav", "ULAW", 8000), ("a.mp3", None, 44100), ("a.ogg", None, 48000), ("a.flac", None, 11025)],
)
def test_lossy_audio_and_other_rates(recognizer, name, subtype, rate):
    soundfile.write(name, soxr.resample(samples(WAVS[3]) / 32768, RATE, rate), rate, subtype)
    expected, found = (recognizer.transcribe(path).words for path in (WAVS[3], name))
    assert [word.word for word in found] == [word.word for word in expected]
    np.testing.assert_allclose([word.start for word in found], [word.start for word in expected], atol=0.035)


def test_each_channel_on_request():
    left, right = (np.resize(np.append(samples(path), np.zeros(40000, np.int16)), 40000) for path in WAVS[:2])
    for name, audio in {"call": np.stack([left, right], axis=1), "left": left, "right": right}.items():
        soundfile.write(f"{name}.wav", audio, RATE)
    split = transcribe(*DEMO_MODEL, "--split-channels", "call.wav")
    assert [result["key"] for result in split] == ["call-1", "call-2"]
    assert [r["words"] for r in split] == [r["words"] for r in transcribe(*DEMO_MODEL, "left.wav", "right.wav")]


def test_odd_recordings_give_a_line_and_bad_files_an_error_each():
    audio = samples(WAVS[0])
    odd = {"empty": audio[:0], "short": audio[4000:4080], "silent": audio * 0, "clipped": np.sign(audio) * 32767}
    for name, content in odd.items():
        soundfile.write(f"{name}.wav", content, RATE)
    bad = [f"cut.{kind}" for kind in ("wav", "flac", "mp3", "ogg")]
    for name in bad:
        soundfile.write(name, np.tile(audio, 3), RATE)
        Path(name).write_bytes(Path(name).read_bytes()[: Path(name).stat().st_size * 2 // 3])
    Path("notes.mp3").write_text("not audio\n")
    Path("nothing.wav").touch()
    soundfile.write("nan.wav", np.full(RATE, np.nan), RATE, "FLOAT")
    bad += ["notes.mp3", "nothing.wav", "nan.wav", "missing.wav"]
    done = bridge("transcribe", *DEMO_MODEL, *bad, *(f"{name}.wav" for name in odd), WAVS[0], check=False)
    lines = done.stdout.splitlines()
    assert done.returncode == 1
    assert lines[:3] == ["empty", "short", "silent"]
    assert [line.split()[0] for line in lines[3:]] == ["clipped", WAVS[0].stem]
    assert re.findall(r"^ERROR \S+ (\S+):", done.stderr, re.MULTILINE) == bad


def test_times_stay_true_after_minutes_of_silence(recognizer):
    audio = samples(WAVS[2])
    gap = np.zeros(200 * RATE - len(audio), np.int16)
    words = recognizer.transcribe(np.concatenate([audio, gap, audio, gap, audio]), RATE).words
    alone = recognizer.transcribe(audio, RATE).words
    assert [word.word for word in words] == [word.word for word in alone] * 3
    expected = [word.start + offset for offset in (0, 200, 400) for word in alone]
    np.testing.assert_allclose([word.start for word in words], expected, atol=0.031)


def test_a_long_recording_has_the_words_of_its_parts_on_any_number_of_threads(recognizer):
    soundfile.write("long.wav", np.concatenate([samples(path) for path in WAVS]), RATE)
    one, two = (transcribe(*DEMO_MODEL, f"--threads={threads}", "long.wav") for threads in (1, 2))
    assert one == two
    Path("whole").write_text(f"u {one[0]['text']}\n")
    Path("parts").write_text(f"u {' '.join(read_map(SYSTEM / 'test/text')[path.stem] for path in WAVS)}\n")
    assert float(run("compute-wer", "--text", "ark:parts", "ark:whole").stdout.split()[1]) < 20
    times = [word[edge] for word in one[0]["words"] for edge in ("start", "end")]
    assert times == sorted(times)
    assert [asdict(word) for word in recognizer.transcribe("long.wav").words] == one[0]["words"]


def test_every_format_keeps_odd_words_as_text():
    shutil.copytree(SYSTEM / "graph", "graph")
    shutil.copy(WAVS[0], "my talk.wav")
    arguments = [DEMO_MODEL[0], "--graph=graph", "my talk.wav"]
    odd = dict(zip(transcribe(*arguments)[0]["text"].split(), ["<i>", "-->", '"c\'h"&é'], strict=False))
    table = read_map("graph/words.txt")
    Path("graph/words.txt").write_text("".join(f"{odd.get(word, word)} {number}\n" for word, number in table.items()))
    (result,) = transcribe(*arguments)
    text, ctm, srt, vtt = (
        bridge("transcribe", *arguments, f"--format={f}").stdout for f in ("text", "ctm", "srt", "vtt")
    )
    assert result["text"].startswith('<i> --> "c\'h"&é')
    assert (result["key"], text) == ("my talk", f"my_talk {result['text']}\n")
    rows = [(row[4], float(row[2])) for row in map(str.split, ctm.splitlines())]
    assert rows == [(word["word"], word["start"]) for word in result["words"]]
    number, times, *lines = srt.strip().splitlines()
    assert (number, times[:12]) == ("1", f"00:00:{rows[0][1]:06.3f}".replace(".", ","))
    assert " ".join(lines).replace("\u200b", "") == result["text"]
    assert not re.search(r"<\w|-->", "".join(lines))
    assert vtt.splitlines()[:4] == ["WEBVTT", "", number, times.replace(",", ".")]
    assert html.unescape(" ".join(vtt.strip().splitlines()[4:])) == result["text"]
    assert not re.search("[<>]", "".join(vtt.splitlines()[4:]))


def test_times_are_refused_without_word_boundaries_and_a_lexicon_gives_the_same():
    shutil.copytree(SYSTEM / "graph", "graph", ignore=shutil.ignore_patterns("phones"))
    arguments = ["transcribe", DEMO_MODEL[0], "--graph=graph", WAVS[0]]
    assert bridge(*arguments).stdout == bridge("transcribe", *DEMO_MODEL, WAVS[0]).stdout
    assert "word_boundary.int" in refused(*arguments, "--format=srt")
    Path("align_lexicon.int").write_text("0 0 1\n5 5 2\n5 5 2 3\n6 6 3 3\n7 7 3\n")
    first_id = {phone: int(np.argmax(TRANSITIONS.entered_phones == phone)) for phone in (1, 2, 3)}
    loop = int(np.argmin(TRANSITIONS.entered_phones[1:])) + 1
    alignment = np.array([frame for phone in (1, 2, 3, 3, 1, 3) for frame in (first_id[phone], loop)])
    aligner = WordAligner(Path("align_lexicon.int"), TRANSITIONS)
    assert aligner.spans([5, 6, 7], alignment) == [(2, 4), (4, 8), (10, 12)]
    assert aligner.is_silence(alignment).nonzero()[0].tolist() == [0, 1, 8, 9]


def level_model():
    """model/model.onnx, whose token for each 20 ms is the level of the signal. Returns the levels."""
    levels = np.arange(4, dtype=np.float32) / 10
    graph = """(float[B,N] input_values) => (float[B,T,4] y) {
        wide = Unsqueeze(input_values, axis)
        mean = AveragePool<kernel_shape=[320], strides=[320]>(wide)
        frames = Transpose<perm=[0,2,1]>(mean)
        off = Sub(frames, levels)  distance = Abs(off)  y = Mul(distance, scale) }"""
    onnx_model("exported.onnx", graph, axis=[1], levels=levels, scale=np.float32(-30))
    Path("model").mkdir()
    bridge("import", "exported.onnx", "model/model.onnx", "--sample-rate=16000", "--waveform-scale=unit")
    return levels


def test_a_ctc_model_without_a_graph_is_read_greedily_at_any_rate():
    signal = np.repeat(level_model()[[0, 2, 0, 2, 3, 1, 3, 0]], 4800)
    soundfile.write("u.wav", signal + 0.01 * np.sin(np.arange(len(signal)) / 5), 48000)
    assert "tokens.txt" in refused("transcribe", "--model=model", "u.wav")
    Path("model/vocab.json").write_text('{"<pad>": 0, "|": 1, "A": 2, "B": 3}')
    words = transcribe("--model=model", "u.wav", env=NO_KALDI)[0]["words"]
    assert [(word["word"], word["start"], word["end"]) for word in words] == [("AAB", 0.1, 0.5), ("B", 0.6, 0.7)]
    assert all(0.85 < word["confidence"] < 1 for word in words)
    Path("lm.arpa").write_text("\\data\\\nngram 1=4\n\n\\1-grams:\n-99 <s>\n-1 </s>\n-1 AAB\n-1 B\n\n\\end\\\n")
    bridge("mkgraph", "--tokens=model/vocab.json", "--lm=lm.arpa", "graph")
    searched = transcribe("--model=model", "--graph=graph", "u.wav")[0]["words"]
    assert [(word["word"], word["start"]) for word in searched] == [("AAB", 0.1), ("B", 0.6)]
    Path("data").mkdir()
    write_scp([Path("u.wav")], "data/wav.scp")
    bridge("decode", "--model=model", "--graph=graph", "--data=data", "--out=out")
    assert Path("out/text").read_text() == "u AAB B\n"


@pytest.mark.parametrize("repeats", [12, 900])
def test_a_ctc_graph_for_other_tokens_is_refused(repeats):
    signal = np.repeat(np.tile(level_model()[[0, 2, 0, 2, 3, 1]], repeats), 640)
    soundfile.write("u.wav", signal + 0.01 * np.sin(np.arange(len(signal)) / 2), 16000)
    Path("lm.arpa").write_text("\\data\\\nngram 1=3\n\n\\1-grams:\n-99 <s>\n-1 </s>\n-1 AAB\n\n\\end\\\n")
    for name, letters in (("right", "A\nB"), ("wrong", "B\nA")):
        Path(f"{name}.txt").write_text(f"<pad>\n|\n{letters}\n")
        bridge("mkgraph", f"--tokens={name}.txt", "--lm=lm.arpa", name)
    command = ["transcribe", "--model=model", "u.wav"]
    assert bridge(*command, "--graph=right").stdout.startswith("u AAB AAB")
    assert "spell words of the graph; they read 'BBA BBA" in refused(*command, "--graph=wrong")
    for number in range(repeats // 100):  # each has too few tokens to tell by
        soundfile.write(f"short{number}.wav", soundfile.read("u.wav")[0][: 3 * 6 * 640], 16000)
    if shorts := sorted(Path().glob("short*.wav")):
        assert bridge(*command[:2], "--graph=wrong", shorts[0]).stdout.startswith("short0")
        assert "spell words of the graph" in refused(*command[:2], "--graph=wrong", *shorts)
    Path("right.txt").rename("model/tokens.txt")
    assert "token 2 is 'B', but 'A' in" in refused("serve", "model", "--graph=wrong", "--listen=unix:s")
    assert bridge(*command, "--graph=wrong", "--trust-tokens").stdout.startswith("u")


def test_the_recognizer_takes_arrays_from_many_threads(recognizer):
    expected = [recognizer.transcribe(path) for path in WAVS[:6]]
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(lambda path: recognizer.transcribe(samples(path), RATE), WAVS[:6])) == expected
    audio = samples(WAVS[0]) / 32768
    assert recognizer.transcribe(np.stack([audio, audio], axis=1), RATE) == expected[0]
    for arguments, message in (
        ((audio,), "sample_rate"),
        ((audio[None], RATE), "channels"),
        ((audio.astype(np.int32), RATE), "int16"),
        ((audio * 32768, RATE), "between -1 and 1"),
        ((audio, 16), "rate is 16 Hz"),
        (("missing.wav",), "missing.wav"),
    ):
        with pytest.raises(BridgeError, match=message):
            recognizer.transcribe(*arguments)


def test_a_program_may_leave_its_recognizer_open_but_not_use_a_closed_one():
    code = f"""from bridge.api import *
first, second = (Recognizer("{SYSTEM}/exp", "{SYSTEM}/graph") for _ in range(2))
first.close()
try: first.transcribe("{WAVS[0]}")
except BridgeError as error: print(error, len(second.transcribe("{WAVS[0]}").words) > 0)"""
    assert run(sys.executable, "-c", code).stdout == "the recognizer is closed True\n"
