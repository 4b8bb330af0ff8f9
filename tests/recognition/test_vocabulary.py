"""A caller's own words, through each interface. The demo's known lexicon and tree check what is recovered."""

import json
import os
import re
import shutil
import urllib.request
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from websockets.sync.client import connect

from bridge import vosk
from bridge.api import BridgeError, Client, Recognizer
from bridge.engine.engine import EngineResources
from bridge.kaldi.text import read_map
from bridge.lexicon.letter_rules import learn_rules
from bridge.model.folder import ModelFolder
from bridge.model.source import open_source
from bridge.system.decoders import GraphDecoder
from bridge.system.discovery import DecodeOverrides, find_setup
from bridge.system.system import System
from bridge.transcripts.request import Request
from bridge.transcripts.vocabulary import check_terms

import ctc_systems
from lookahead_graphs import demo_lookahead
from speech_systems import DEMO_MODEL, NO_KALDI, RATE, SYSTEM, WAVS, add_rescoring, copy_demo, samples, transcribe
from support import BRIDGE, SHARED, bridge, http_server, read_table, refused, shell

TEXTS, IDS = read_map(SYSTEM / "test/text"), read_map(SYSTEM / "graph/words.txt")
LACKED = "conference"
WITH_IT = [path for path in WAVS if LACKED in TEXTS[path.stem].split()]


@pytest.fixture(scope="module")
def speller():
    with ExitStack() as stack:
        yield System.open(
            SYSTEM / "exp", DecodeOverrides(SYSTEM / "graph"), EngineResources(), stack
        ).decoder.graphs.speller


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """The demo without one word, with a whole graph and with a lookahead graph."""
    shutil.copytree(SYSTEM / "exp", whole := tmp_path_factory.mktemp("lacking") / "whole")
    shutil.copytree(whole, composed := whole.with_name("composed"))
    shutil.copytree(SYSTEM / "graph", whole / "graph")
    demo_lookahead(composed / "graph", "const")
    for graph in (whole / "graph/HCLG.fst", composed / "graph/Gr.fst"):
        shell(
            f"fstprint {graph} | awk '$4 != {IDS[LACKED]}' | fstcompile | fstconnect > new; mv new {graph}", cwd=whole
        )
        (graph.parent / "words.txt").write_text("".join(f"{w} {n}\n" for w, n in IDS.items() if w != LACKED))
    return {"whole": whole, "composed": composed}


def test_the_recovered_lexicon_is_the_real_one(speller):
    arcs = {}
    for source, target, phone, word, *_ in (
        list(map(float, line.split()))
        for line in shell(f"fstprint {SYSTEM}/lang/L_disambig.fst").stdout.splitlines()
        if line.count("\t") > 2
    ):
        arcs.setdefault(source, []).append((target, int(phone), int(word)))
    real, phones = set(), speller.phones
    for target, phone, word in (arc for out in arcs.values() for arc in out if arc[2] and arc[1] < len(phones.places)):
        spoken = [phone]
        while not phones.ends[spoken[-1]]:
            ((target, phone, _),) = arcs[target]
            spoken.append(phone)
        real.add((word, *spoken))
    found = speller.recovered.pronunciations
    assert {(word, *phones.in_word(way)) for word in found.words.tolist() for way in found.find(word)} == real


def test_the_recovered_tree_is_the_real_one(speller):
    """Every triphone of the graph has Kaldi's HMM, and so do most of those that the graph never shows."""
    (transitions, phones, contexts, *_), rng = speller.acoustics, np.random.default_rng(0)
    found = speller.recovered.pronunciations
    words = [phones.in_word(found.find(word)[0]) for word in found.words.tolist()]
    seen = sorted({tuple(word[at : at + 3]) for word in words for at in range(len(word) - 2)})
    new = [tuple(phones.in_word(tuple(rng.choice(found.sounds, 5).tolist()))[1:4]) for _ in range(500)]
    for triphones, least in ((seen, 1), (new, 0.7)):
        Path("contexts").write_text(
            f"{len(triphones) + 1} [ ]\n" + "".join(f"[ {a} {b} {c} ]\n" for a, b, c in triphones)
        )
        arcs = shell(f"make-h-transducer contexts {SYSTEM}/lang/tree {SYSTEM}/exp/final.mdl | fstprint").stdout
        arcs = [list(map(int, line.split()[:4])) for line in arcs.splitlines() if line.count("\t") > 2]
        onward, right = {source: (target, step) for source, target, step, _ in arcs}, []
        for _, state, step, number in (arc for arc in arcs if arc[3]):
            steps = [step]
            while state:
                state, step = onward[state]
                steps.append(step)
            real = transitions.firsts[list(filter(None, steps))]
            right += (np.array(contexts.hmm(*triphones[number - 1])) == real).tolist()
        assert len(right) == 2 * len(triphones)
        assert np.mean(right) >= least


def test_letter_rules_learn_digraphs_silent_letters_and_context():
    def say(word):
        spoken = re.sub("e$", "", re.sub("c(?=[ei])", "s", word.replace("sh", "S").replace("x", "ks"))).replace(
            "c", "k"
        )
        return tuple(map(ord, spoken))

    rng = np.random.default_rng(0)
    words = sorted(
        {"".join(rng.choice(["a", "e", "i", "c", "k", "s", "sh", "x", "t"], rng.integers(3, 8))) for _ in range(3000)}
    )
    held_out = words[::10]
    guesses = learn_rules([(word, say(word)) for word in set(words) - set(held_out)]).guess(
        [w.upper() for w in held_out], 1, 1
    )
    assert np.mean([ways[0][0] == say(word) for word, ways in zip(held_out, guesses, strict=True)]) > 0.97


@pytest.mark.parametrize("kind", ["whole", "composed"])
def test_a_word_that_the_model_lacks_is_heard_in_files_and_live(models, kind):
    model, others = f"--model={models[kind]}", [path for path in WAVS if path not in WITH_IT]
    Path("words").write_text("Conference\n")
    before, after = (
        transcribe(model, *extra, *WITH_IT, *others, env=NO_KALDI) for extra in ([], ["--vocabulary=words"])
    )
    assert not any(LACKED in result["text"].split() for result in before)
    assert sum("Conference" in result["text"].split() for result in after) in (len(WITH_IT) - 1, len(WITH_IT))
    assert sum(a["text"] != b["text"] for a, b in zip(before[len(WITH_IT) :], after[len(WITH_IT) :], strict=True)) <= 1
    (found,), (real,) = (
        [word for word in result["words"] if word["word"].lower() == LACKED]
        for result in (after[0], *transcribe(*DEMO_MODEL, WITH_IT[0]))
    )
    assert (found["start"], found["end"]) == pytest.approx((real["start"], real["end"]), abs=0.06)
    assert "Conference" in transcribe(model, "--vocabulary=words", "--live", f"--rate={RATE}", WITH_IT[0])[-1]["text"]


def test_info_shows_any_word_in_any_locale(models):
    Path("words").write_text(f"Café\t{LACKED}\n")
    locale = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    assert bridge("info", models["whole"], "--vocabulary=words", env=locale).stdout.startswith("Café\t/")


def test_what_a_word_sounds_like_and_info(models):
    Path("words").write_text(f"X-42\t{LACKED}\nNumber\n")
    shown = bridge("info", models["whole"], "--vocabulary=words").stdout
    assert {line.partition("\t/")[0] for line in shown.splitlines()} == {"X-42", "Number"}
    Path("phones").write_text(shown.replace("\t", "  "))
    heard = [transcribe(f"--model={models['whole']}", f"--vocabulary={name}", *WITH_IT) for name in ("words", "phones")]
    assert [result["text"] for result in heard[0]] == [result["text"] for result in heard[1]]
    assert any("X-42 Number" in result["text"] for result in heard[0])


def test_a_phrase_is_favoured_and_the_language_model_stays():
    with Recognizer(SYSTEM / "exp", SYSTEM / "graph") as recognizer:
        before = {path: recognizer.transcribe(path).text for path in WAVS}
        wrong = [path for path in WAVS if before[path] != TEXTS[path.stem] and len(TEXTS[path.stem].split()) <= 12]
        after = {path: recognizer.transcribe(path, vocabulary=[TEXTS[p.stem] for p in wrong]).text for path in WAVS}
    assert sum(after[path] == TEXTS[path.stem] for path in wrong) > 0.6 * len(wrong) > 2
    assert sum(after[path] != before[path] for path in set(WAVS) - set(wrong)) <= 1


@pytest.mark.parametrize("kind", ["whole", "composed"])
def test_phrases_and_grammars_take_new_words(models, kind):
    said = TEXTS[WITH_IT[0].stem]
    with Recognizer(models[kind]) as recognizer:
        assert recognizer.transcribe(WITH_IT[0], phrases=[said.capitalize() + ".", "call forward"]).text == said
        hinted = said.replace(LACKED, "7")
        assert recognizer.transcribe(WITH_IT[0], phrases=[hinted], vocabulary={"7": LACKED}).text == hinted
        assert set(recognizer.transcribe(WAVS[0], phrases=[said]).text.split()) == {"[unk]"}
    recognizer = vosk.KaldiRecognizer(vosk.Model(models[kind]), RATE, json.dumps(said.split()))
    recognizer.AcceptWaveform(samples(WITH_IT[0]).tobytes())
    assert json.loads(recognizer.FinalResult())["text"] == said


def test_a_servers_callers_each_have_their_own_words(models):
    audio, form = samples(WITH_IT[0]), b'--x\r\nContent-Disposition: form-data; name="%s"\r\n\r\n%s\r\n'
    with (
        http_server(models["whole"]) as served,
        Client(served.address) as client,
        connect(served.ws, proxy=None) as link,
    ):
        remote = client.recognizer()
        plain = remote.transcribe(WITH_IT[0])
        link.send(json.dumps({"config": {"vocabulary": [f"Socket\t{LACKED}"]}}))
        link.send(audio[:4000].tobytes())
        assert "File" in remote.transcribe(WITH_IT[0], vocabulary={"File": LACKED}).text
        assert "Live" in list(remote.stream([audio], RATE, vocabulary={"Live": LACKED}))[-1].text
        body = (
            form % (b"vocabulary", b"Form\t%s\r\nother" % LACKED.encode())
            + form % (b"file", WITH_IT[0].read_bytes())
            + b"--x--"
        )
        post = urllib.request.Request(
            f"{served.url}/v1/audio/transcriptions", body, {"Content-Type": "multipart/form-data; boundary=x"}
        )
        assert b"Form" in urllib.request.build_opener(urllib.request.ProxyHandler({})).open(post).read()
        assert remote.transcribe(WITH_IT[0]) == plain
        link.send(audio[4000:].tobytes())
        link.send('{"eof" : 1}')
        assert "Socket" in list(link)[-1]


def test_rescoring_keeps_a_new_word(models):
    add_rescoring(copy_demo())
    shutil.copy(models["whole"] / "graph/HCLG.fst", "model/graph")
    with Recognizer("model") as recognizer:
        assert "Meeting" in recognizer.transcribe(WITH_IT[0], vocabulary={"Meeting": LACKED}).text


@pytest.mark.parametrize("kind", ctc_systems.KINDS)
def test_a_ctc_model_spells_a_new_word_with_its_tokens(kind, monkeypatch):
    monkeypatch.setitem(ctc_systems.SPELLED, "belle", "▁b e ll e")
    monkeypatch.setitem(ctc_systems.LEXICON, "belle", "B I L")
    options, times = ctc_systems.lay_out(kind, {"u": "a belle ball belle"})
    bridge("mkgraph", *options, "graph")
    with ExitStack() as stack:
        source = stack.enter_context(open_source("model.onnx"))
        decoder = GraphDecoder(
            find_setup(ModelFolder.find(Path("model.onnx")), source, DecodeOverrides(Path("graph"))), stack
        )
        terms = check_terms({"Belle": "/B I L/" * (kind == "phones")})
        for request in (Request(vocabulary=terms), Request(("a Belle", "ball Belle"), vocabulary=terms)):
            graph = decoder.graphs.hearing(request)
            (search := decoder.searches.start(graph.graph)).advance(read_table("scp:data/feats.scp")["u"] - 12)
            ids, alignment = (path := search.best_path()).words.tolist(), path.alignment
            assert list(map(graph.words.spell, ids)) == ["a", "Belle", "ball", "Belle"]
            assert [end for _, end in graph.words.spans(ids, alignment)] == [end for _, _, end, _ in times]


def test_a_graph_that_marks_no_words_favours_its_own_and_refuses_others():
    copy_demo()
    Path("model/graph/phones/word_boundary.int").unlink()
    with Recognizer("model") as recognizer:
        assert not recognizer.transcribe(WAVS[0]).text.endswith("no answer")
        assert recognizer.transcribe(WAVS[0], vocabulary=["No", "Answer"]).text.endswith("No Answer")
        with pytest.raises(BridgeError, match="'xyzzy' cannot be added: the graph does not show where its words begin"):
            recognizer.transcribe(WAVS[0], vocabulary=["xyzzy"])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("R2D2\n", "words: the word 'R2D2' cannot be added: .* the letter '2'; after a tab"),
        ("a\t/nope/\n", "words: 'a': the model has no phone 'nope'"),
        ("a\t東京\n", "words: 'a': it sounds like '東京', but"),
        ("\n", "words: expected at least one word"),
        ("".join(f"w{n}\n" for n in range(10_001)), "words: expected a vocabulary of at most 10000"),
    ],
    ids=range(5),
)
def test_a_bad_list_is_refused(content, message):
    Path("words").write_text(content)
    assert re.search(message, refused("transcribe", *DEMO_MODEL, "--vocabulary=words", WAVS[0]))


@given(st.lists(st.text("ab /\t\r\u00a0é", max_size=12), max_size=5))
def test_terms_survive_being_sent(lines):
    assert check_terms(list(map(str, terms := check_terms(lines)))) == terms


@pytest.mark.skipif(not (SHARED / "breton").exists(), reason="../shared/breton is not there")
def test_breton_hears_a_new_word_from_a_mapped_graph():
    shell(f"{SHARED}/breton/prepare breton", env={"PATH": f"{Path(BRIDGE).parent}:{os.environ['PATH']}"})
    clip = read_map("breton/data/wav.scp")["chess-0007770"]
    with Recognizer("breton/published") as recognizer:
        plain = recognizer.transcribe(clip)
        assert "LANGONNED" in recognizer.transcribe(clip, vocabulary=["LANGONNED"]).text.split()
        assert recognizer.transcribe(clip) == plain
