"""`align`: times for a known text, against Kaldi's aligner and against what was really said where."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
import soundfile
import srt

from bridge.api import Client, Recognizer
from bridge.kaldi.text import read_map

from lookahead_graphs import demo_lookahead
from speech_systems import DEMO_MODEL, NO_KALDI, RATE, SYSTEM, WAVS, demo_folder, samples
from support import bridge, refused, server, shell

TEXTS = read_map(SYSTEM / "test/text")


@pytest.fixture(scope="module")
def local():
    with Recognizer(SYSTEM / "exp", SYSTEM / "graph") as recognizer:
        yield recognizer


def test_word_times_are_kaldis(demo, local):
    ids = read_map("graph/words.txt")
    Path("text").write_text("".join(f"{key} {' '.join(map(ids.get, text.split()))}\n" for key, text in TEXTS.items()))
    ctm = shell(
        f"""set -e -o pipefail; lang={SYSTEM}/lang
        compile-train-graphs --read-disambig-syms=$lang/disambig.int $lang/tree exp/final.mdl $lang/L_disambig.fst \\
          ark:text ark:graphs
        apply-cmvn $(cat exp/cmvn_opts) --utt2spk=ark:data/utt2spk scp:data/cmvn.scp scp:data/feats.scp ark:- |
          nnet-forward --no-softmax --feature-transform=exp/final.feature_transform \\
            --class-frame-counts=exp/ali_train_pdf.counts exp/final.nnet ark:- ark:- |
          align-compiled-mapped --self-loop-scale=0.1 --acoustic-scale=0.1 exp/final.mdl ark:graphs ark:- ark:- |
          linear-to-nbest ark:- ark:text '' '' ark:- |
          lattice-align-words graph/phones/word_boundary.int exp/final.mdl ark:- ark:- | nbest-to-ctm ark:- -"""
    ).stdout
    starts = dict(
        zip((path.stem for path in WAVS), np.cumsum([0, *(len(padded(p)) for p in WAVS)]) / RATE, strict=False)
    )
    rows = sorted(map(str.split, ctm.splitlines()), key=lambda row: starts[row[0]])
    theirs = [starts[key] + float(start) + np.array([0, float(length)]) for key, _, start, length, _ in rows]
    ours = local.align(np.concatenate(list(map(padded, WAVS))), " ".join(TEXTS[path.stem] for path in WAVS), RATE)
    assert len(ours.words) == len(theirs)
    assert (
        np.abs(np.array([(word.start, word.end) for word in ours.words]) - theirs).max(axis=1) < 0.025
    ).mean() >= 0.95


def padded(path):
    """A recording, cut to a whole number of frames."""
    return (audio := samples(path))[: len(audio) // 80 * 80]


@pytest.mark.parametrize("is_composed", [False, True])
def test_omitted_speech_and_unspoken_text(is_composed):
    spoken, rng = WAVS[:24], np.random.default_rng(0)
    bounds = np.cumsum([0, *(len(samples(path)) for path in spoken)]) / RATE
    lines = [(index, TEXTS[path.stem]) for index, path in enumerate(spoken) if index not in (0, 13, 15, 16)]
    lines[4:4] = [(None, "purple elephants juggle quietly beneath enormous umbrellas")]
    lines[11:11] = [(None, " ".join(rng.choice(["zebra", "mango", "fjord", "vivid", "jumble"], 1500)))]
    owners = [index for index, line in lines for _ in line.split()]
    with Recognizer(
        SYSTEM / "exp", demo_lookahead("graph", "ngram") if is_composed else SYSTEM / "graph"
    ) as recognizer:
        found = recognizer.align(np.concatenate(list(map(samples, spoken))), "\n".join(line for _, line in lines), RATE)
    pairs = list(zip(owners, found.alignment, strict=True))
    assert [word for index, word in pairs if index is None and word.start is not None] == []
    inside = [
        w.start is not None and bounds[i] <= (w.start + w.end) / 2 <= bounds[i + 1] for i, w in pairs if i is not None
    ]
    assert np.mean(inside) > 0.95


def test_a_text_that_repeats_itself_is_followed_in_order(local):
    audio, text = np.concatenate(list(map(padded, WAVS[:5]))), " ".join(TEXTS[path.stem] for path in WAVS[:5])
    found = local.align(np.tile(audio, 6), " ".join([text] * 6), RATE)
    assert [int(word.end * RATE // len(audio)) for word in found.words] == np.arange(6).repeat(
        len(text.split())
    ).tolist()


def test_a_refrain_from_further_on_does_not_lead_the_rest_astray(local):
    rng, longest = np.random.default_rng(3), sorted(WAVS, key=lambda path: -len(TEXTS[path.stem]))
    verses, refrain = longest[:5], longest[5:11]
    lines = [verses[index] for _ in range(9) for index in rng.permutation(5)]
    written = [*lines[:25], *refrain, *lines[25:]]
    spoken = [*written[:12], *refrain, *written[12:]]
    audio = np.concatenate(list(map(samples, spoken)))
    found = local.align(audio, " ".join(TEXTS[path.stem] for path in written), RATE)
    assert len(found.words) > 0.95 * len(found.alignment)


def test_every_format_keeps_the_texts_own_spelling_here_and_on_a_server():
    (path,) = (path for path in WAVS if TEXTS[path.stem].startswith("that is not a valid conference"))
    text = '“That is NOT a valid-conference” number — 42. Please, "try" agenn!'
    Path("text").write_text(text.replace(". ", ".\r\n\r\n"), "utf-8-sig")
    soundfile.write("call.flac", samples(path), RATE)

    def align(form, *where):
        return bridge("align", *(where or DEMO_MODEL), f"--format={form}", "call.flac", "text", env=NO_KALDI).stdout

    words = json.loads(result := align("json"))["words"]
    assert [word["word"] for word in words] == text.split()
    assert [word["word"] for word in words if word["start"] is None and word["end"] is None] == ["—", "42."]
    assert " ".join(cue.content for cue in srt.parse(align("srt"))).split() == text.split()
    assert len(align("ctm").splitlines()) == len(words) - 2
    tiers = [
        re.findall(r'xmin = (.*)\n +xmax = (.*)\n +text = "(.*)"', tier)
        for tier in align("TextGrid").split("item [")[2:]
    ]
    for tier in tiers:
        assert [float(start) for start, _, _ in tier] == [0, *(float(end) for _, end, _ in tier[:-1])]
        assert float(tier[-1][1]) == pytest.approx(len(samples(path)) / RATE, abs=0.001)
    assert [label.replace('""', '"') for _, _, label in tiers[0] if label] == [w["word"] for w in words if w["end"]]
    assert len(tiers[1]) > 3 * len(words)
    with server(SYSTEM / "exp", DEMO_MODEL[1]) as served, Client(served.address) as client:
        assert align("json", f"--server={served.address}") == result
        assert client.recognizer().align(path, "that is 0", vocabulary={"0": "not"}).alignment[2].start


def test_a_text_with_nothing_to_say_or_audio_with_no_speech(local):
    assert [word.start for word in local.align(WAVS[0], "— 42").alignment] == [None, None]
    assert [word.start for word in local.align(np.zeros(RATE), "call forward", RATE).alignment] == [None, None]
    Path("text").write_text("\n")
    assert "text: expected a text of 1 to" in refused("align", *DEMO_MODEL, WAVS[0], "text")


def test_a_model_with_an_alignment_lexicon_in_place_of_word_boundaries(local):
    speller, text = local._system.get().decoder.graphs.speller, TEXTS[WAVS[4].stem]
    found, folder = speller.recovered.pronunciations, demo_folder("model") / "graph/phones"
    ways = [(word, word, *speller.phones.in_word(way)) for word in found.words.tolist() for way in found.find(word)]
    (folder / "word_boundary.int").unlink()
    (folder / "align_lexicon.int").write_text("".join(f"{' '.join(map(str, way))}\n" for way in [(0, 0, 1), *ways]))
    with Recognizer("model") as recognizer:
        assert recognizer.transcribe(WAVS[4], phrases=[text]).text == text
        times = [[(word.start, word.end) for word in each.align(WAVS[4], text).words] for each in (recognizer, local)]
    assert times[0] == times[1]
