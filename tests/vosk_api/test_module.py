"""`bridge.vosk`, against Vosk itself where it can load the model, and on the demo's speech where words matter."""

import io
import json
import multiprocessing
import re
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import srt
import vosk as real

from bridge import vosk
from bridge.api import BridgeError, Recognizer
from bridge.kaldi.text import read_map

from lookahead_graphs import demo_lookahead
from speech_systems import RATE, SYSTEM, WAVS, demo_folder, flat_layout, packets, samples
from support import BRIDGE, layer, nnet3, run, shell

TEXTS = read_map(SYSTEM / "test/text")
PAUSE = np.zeros(3 * RATE, np.int16)
THREE = np.concatenate([samples(WAVS[3]), PAUSE, samples(WAVS[5]), PAUSE, samples(WAVS[7])])


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    shutil.copytree(SYSTEM / "exp", folder := tmp_path_factory.mktemp("vosk") / "model")
    demo_lookahead(folder / "graph", "ngram")
    return vosk.Model(str(folder))


@pytest.fixture(scope="module")
def flat(tmp_path_factory):
    """A folder that Vosk loads too. Its network is random."""
    real.SetLogLevel(-1)
    return flat_layout(tmp_path_factory.mktemp("vosk") / "flat")


def results(recognizer, audio, size=1600):
    found = [recognizer.Result() for packet in packets(audio, size) if recognizer.AcceptWaveform(packet)]
    return list(map(json.loads, [*found, recognizer.FinalResult()]))


def text(recognizer, audio, size=1600):
    return " ".join(filter(None, (result["text"] for result in results(recognizer, audio, size))))


def shape(answer):
    """An answer with its words, numbers and the lengths of its lists left out."""
    answer = re.sub(r'(?<=: )"[^"]+"', '"words"', re.sub(r"-?\d+\.\d{6}", "0.0", answer))
    while (shorter := re.sub(r"(?s)(\{\n.*?\}), \1", r"\1", answer)) != answer:
        answer = shorter
    return answer


@pytest.mark.parametrize("settings", [{}, {"SetWords": 1}, {"SetMaxAlternatives": 3, "SetWords": True}])
def test_every_answer_is_laid_out_as_vosks(flat, settings):
    def answers(module):
        recognizer = module.KaldiRecognizer(module.Model(str(flat)), float(RATE))
        for name, value in settings.items():
            getattr(recognizer, name)(value)
        found = [recognizer.PartialResult(), recognizer.Result(), recognizer.FinalResult()]
        found += [str(recognizer.AcceptWaveform(bytes(200))), recognizer.PartialResult()]
        for end in (recognizer.Result, recognizer.FinalResult, lambda: str(recognizer.Reset())):
            recognizer.AcceptWaveform(samples(WAVS[0]).tobytes())
            found += [recognizer.PartialResult(), end(), recognizer.PartialResult(), recognizer.Result()]
        return list(map(shape, found))

    assert answers(vosk) == answers(real)


def test_the_words_are_those_of_a_live_stream_whatever_the_packets():
    with Recognizer(demo_folder("model")) as ours:
        words = [word for result in ours.stream([THREE], RATE) if result.final for word in result.words]
    model = vosk.Model("model")
    for size in (333, 8000, 64_000, 10**7):
        (recognizer := vosk.KaldiRecognizer(model, RATE)).SetWords(True)
        found = [word for result in results(recognizer, THREE, size) for word in result.get("result", ())]
        assert found == [{"conf": w.confidence, "end": w.end, "start": w.start, "word": w.word} for w in words]


@pytest.mark.parametrize("end", ["Result", "FinalResult"])
def test_a_program_that_ignores_endpoints_loses_nothing(model, end):
    recognizer, expected = vosk.KaldiRecognizer(model, RATE), text(vosk.KaldiRecognizer(model, RATE), THREE)
    assert sum(map(recognizer.AcceptWaveform, packets(THREE))) > 2
    assert json.loads(recognizer.PartialResult())["partial"].split()[:9] == expected.split()[:9]
    assert json.loads(getattr(recognizer, end)())["text"] == expected


@pytest.mark.parametrize("loudness", [0, 3])
def test_five_seconds_with_no_speech_are_an_endpoint(model, loudness):
    recognizer = vosk.KaldiRecognizer(model, RATE)
    quiet = np.random.default_rng(0).normal(0, loudness, 17 * RATE).astype(np.int16)
    for _ in range(2):
        ends = [n / 10 for n, p in enumerate(packets(quiet)) if recognizer.AcceptWaveform(p) and recognizer.Result()]
        assert np.diff(ends[-3:]) == pytest.approx([5, 5], abs=0.6)
        assert text(recognizer, samples(WAVS[3]))


def test_reset_drops_the_utterance_and_times_go_on(model):
    (recognizer := vosk.KaldiRecognizer(model, RATE)).SetWords(True)
    recognizer.SetPartialWords(True)
    recognizer.AcceptWaveform((first := samples(WAVS[5])).tobytes())
    partial = json.loads(recognizer.PartialResult())
    assert [word["word"] for word in partial["partial_result"]] == partial["partial"].split() != []
    recognizer.Reset()
    (result,) = results(recognizer, samples(WAVS[3]))
    assert result["text"] == TEXTS[WAVS[3].stem]
    assert 0 <= result["result"][0]["start"] - len(first) / RATE < 0.5


def test_the_endpoint_settings(model):
    def count(change):
        change(recognizer := vosk.KaldiRecognizer(model, RATE))
        audio = np.concatenate([samples(WAVS[3]), PAUSE[: 3 * RATE // 2]] * 3)
        return sum(bool(result["text"]) for result in results(recognizer, audio))

    assert count(lambda _: None) == count(lambda r: r.SetEndpointerMode(vosk.EndpointerMode.SHORT)) == 3
    assert count(lambda r: r.SetEndpointerMode(vosk.EndpointerMode.VERY_LONG)) == 1
    assert count(lambda r: r.SetEndpointerDelays(5, 3, 60)) == 1
    assert count(lambda r: r.SetEndpointerDelays(5, 3, 1)) > 3


def test_a_grammar_is_heard_in_any_order_and_can_be_changed(model, caplog):
    said, other = (TEXTS[path.stem] for path in (WAVS[3], WAVS[5]))
    recognizer = vosk.KaldiRecognizer(model, RATE, json.dumps([" ".join(said.split()[::-1]), "42 [unk]"]))
    assert "'42'" in caplog.text
    assert text(recognizer, samples(WAVS[3])) == said
    assert set(text(recognizer, samples(WAVS[5])).split()) <= set(said.split())
    recognizer.SetGrammar(json.dumps([other]))
    assert text(recognizer, samples(WAVS[5])) == other
    recognizer.SetGrammar("[]")
    assert set(text(recognizer, samples(WAVS[3])).split()) - set(other.split())
    for bad in ("call", '{"a": 1}', "[1]"):
        with pytest.raises(BridgeError, match="expected"):
            recognizer.SetGrammar(bad)


def test_a_grammars_costs_are_vosks(flat):
    """With a random network the graph decides little, so each side's score for the one sentence must agree."""
    shell(f"cp -r {flat} model; rm model/HCLG.fst model/words.txt; echo --dither=0 >> model/mfcc.conf")
    shell(f"cp {demo_lookahead('graph', 'ngram')}/{{HCLr.fst,Gr.fst,disambig_tid.int}} model")
    config = "input-node name=input dim=13\ninput-node name=ivector dim=7\noutput-node name=output input=a\n"
    config += layer(
        "a",
        "Affine",
        "Append(input, ReplaceIndex(ivector, t, 0))",
        "input-dim=20 output-dim=288 param-stddev=0 bias-stddev=0",
    )
    run("nnet3-am-init", SYSTEM / "exp/final.mdl", nnet3("net", config), "model/final.mdl")

    def scores(module):
        recognizer = module.KaldiRecognizer(module.Model("model"), RATE, '["a a to", "to a", "to", "or"]')
        recognizer.SetMaxAlternatives(4)
        return {
            each["text"]: each["confidence"]
            for each in results(recognizer, samples(WAVS[0])[:4000], 10**6)[-1]["alternatives"]
        }

    expected = scores(real)
    assert len(expected) == 4
    assert scores(vosk) == pytest.approx(expected, abs=0.01)


def speaker_model(folder, rate):
    (folder := Path(folder)).mkdir()
    (folder / "mfcc.conf").write_text(f"--sample-frequency={rate}\n--num-ceps=20\n--snip-edges=false\n--dither=0\n")
    config = "input-node name=input dim=20\noutput-node name=output input=last\n"
    config += layer("a", "Affine", "Append(Offset(input, -2), input, Offset(input, 3))", "input-dim=60 output-dim=32")
    config += layer("b", "RectifiedLinear", "a", "dim=32")
    config += layer(
        "sums", "StatisticsExtraction", "b", "input-dim=32 input-period=1 output-period=1 include-variance=true"
    )
    pooling = (
        "input-dim=65 input-period=1 left-context=0 right-context=10000 num-log-count-features=0 output-stddevs=true"
    )
    config += layer("pool", "StatisticsPooling", "sums", pooling)
    config += layer("last", "Affine", "Round(pool, 1)", "input-dim=64 output-dim=24")
    nnet3(folder / "final.ext.raw", config)
    rng = np.random.default_rng(0)
    (folder / "mean.vec").write_text(f"[ {' '.join(map(str, rng.normal(size=24)))} ]\n")
    (folder / "transform.mat").write_text(
        "[\n" + "\n".join(" ".join(map(str, r)) for r in rng.normal(size=(16, 24))) + " ]\n"
    )
    return str(folder)


def test_speaker_vectors_are_vosks(flat):
    folder = speaker_model("speaker", RATE)

    def vector(module, audio):
        recognizer = module.KaldiRecognizer(module.Model(str(flat)), RATE, module.SpkModel(folder))
        recognizer.AcceptWaveform(audio.tobytes())
        result = json.loads(recognizer.FinalResult())
        return result.get("spk"), result.get("spk_frames")

    for audio in (samples(WAVS[0]), samples(WAVS[5])):
        (ours, frames), (theirs, their_frames) = vector(vosk, audio), vector(real, audio)
        assert frames == pytest.approx(their_frames, rel=0.1)
        assert ours == pytest.approx(theirs, abs=0.1)
    assert vector(vosk, samples(WAVS[0])[:3000]) == vector(real, samples(WAVS[0])[:3000]) == (None, None)


def test_subtitles(model):
    (recognizer := vosk.KaldiRecognizer(model, RATE)).SetWords(True)
    written = recognizer.SrtResult(io.BytesIO(THREE.tobytes()), 3)
    assert srt.compose(cues := list(srt.parse(written))) == written
    assert " ".join(cue.content for cue in cues) == text(vosk.KaldiRecognizer(model, RATE), THREE)
    assert max(len(cue.content.split()) for cue in cues) == 3


def test_threads_and_forked_children_share_a_model(model):
    def hear(path):
        return text(vosk.KaldiRecognizer(model, RATE), samples(path))

    expected = list(map(hear, WAVS[:12]))
    with ThreadPoolExecutor(12) as pool:
        assert list(pool.map(hear, WAVS[:12])) == expected
    (used := vosk.KaldiRecognizer(model, RATE)).AcceptWaveform(bytes(100))
    heard = (context := multiprocessing.get_context("fork")).SimpleQueue()
    child = context.Process(target=lambda: heard.put([hear(WAVS[0]), text(used, samples(WAVS[1]))]))
    child.start()
    assert heard.get() == expected[:2]
    child.join()


def test_a_program_runs_unmodified_under_the_env_line_and_only_there():
    demo_folder("models/vosk-model-small-en-us-0.1")
    Path("program.py").write_text(
        f"""import json, vosk, wave
from vosk import Model, KaldiRecognizer, SetLogLevel, GpuInit, GpuThreadInit
SetLogLevel(-1); GpuInit(); GpuThreadInit()
model = Model(lang="en-us")
recognizer = KaldiRecognizer(model, {RATE})
recognizer.AcceptWaveform(open("{WAVS[3]}", "rb").read())
print(recognizer.FinalResult()[14:-3], model.vosk_model_find_word("xyzzy"), model.vosk_model_find_word("<eps>"))
import vosk.transcriber.cli"""
    )
    done = shell(f'eval "$({BRIDGE} env --vosk)"; {sys.executable} program.py', env={"VOSK_MODEL_PATH": "models"})
    assert (done.stdout, done.stderr) == (f"{TEXTS[WAVS[3].stem]} -1 0\n", "")
    assert "bridge" not in run(sys.executable, "-c", "import vosk; print(vosk.Model.__module__)").stdout


def test_what_is_left_out_or_missing_says_so(model):
    for call, message in (
        (lambda: vosk.Model(lang="xx"), "no model for the language xx .* get one from https"),
        (lambda: vosk.Model(model_name="big"), "no model named big"),
        (lambda: vosk.Model("absent"), "Failed to create a model: .*absent: no such"),
        (lambda: vosk.SpkModel("absent"), "Failed to create a speaker model: .*mfcc.conf"),
        (lambda: vosk.BatchModel("model"), "no BatchModel"),
        (lambda: vosk.BatchRecognizer(model, RATE), "no BatchRecognizer"),
        (vosk.list_models, "downloads nothing"),
        (lambda: vosk.KaldiRecognizer(model, RATE).SetNLSML(True), "no NLSML"),
        (lambda: vosk.KaldiRecognizer(model, float("nan")), "its rate is nan"),
    ):
        with pytest.raises(BridgeError, match=message):
            call()
