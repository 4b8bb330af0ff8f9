"""Folders with a lookahead graph, and lists of phrases, through each interface."""

import json
import shutil
import unicodedata
from pathlib import Path

import numpy as np
import pytest

from bridge.api import BridgeError, Client, Recognizer
from bridge.kaldi.text import read_map

from graphs import decode
from lookahead_graphs import FILES, SYSTEM, demo_lookahead, expand, with_fst_types
from speech_systems import DEMO_MODEL, RATE, WAVS, flat_layout, samples, transcribe
from support import BRIDGE, bridge, layer, nnet3, refused, run, server, shell

TEXTS = read_map(SYSTEM / "test/text")
LISTED, OTHERS = WAVS[::2], WAVS[1::2]
PHRASES = [TEXTS[path.stem] for path in LISTED]
PROGRAM = "nnet3-latgen-faster-lookahead"


@pytest.fixture(scope="module")
def graphs(tmp_path_factory):
    return {kind: demo_lookahead(tmp_path_factory.mktemp("halves") / kind, kind) for kind in ("const", "ngram")}


@pytest.fixture(scope="module")
def local(graphs):
    with Recognizer(SYSTEM / "exp", graphs["ngram"]) as recognizer:
        yield recognizer


def system(graph):
    return [DEMO_MODEL[0], f"--graph={graph}"]


def texts(*arguments):
    return [result["text"] for result in transcribe(*arguments)]


@pytest.mark.parametrize("kind", ["const", "ngram"])
def test_decode_gives_the_words_and_times_of_the_whole_graph(demo, graphs, kind):
    for name, graph in (("whole", "graph"), ("composed", graphs[kind])):
        bridge("decode", "--model=exp", f"--graph={graph}", "--data=data", f"--out={name}", "--nj=1", "--beam=20")
    for name in ("text", "wer"):
        assert Path("composed", name).read_text() == Path("whole", name).read_text()
    ours, theirs = (np.loadtxt(f"{name}/ctm", usecols=(2, 3)) for name in ("composed", "whole"))
    assert (np.abs(ours - theirs) < 0.025).mean() > 0.95
    assert "--search=bridge" in refused("decode", *system(graphs[kind]), "--data=data", "--out=o", "--search=kaldi")


@pytest.mark.parametrize("kind", ["const", "ngram"])
def test_kaldis_program_name_gives_kaldis_results(few, graphs, kind):
    config = "input-node name=input dim=288\noutput-node name=output input=a\n" + layer("a", "NoOp", "input", "dim=288")
    run("nnet3-am-init", "exp/final.mdl", nnet3("net.raw", config), "net.mdl")
    shell(
        """apply-cmvn --utt2spk=ark:data/utt2spk scp:data/cmvn.scp scp:data/feats.scp ark:- |
        nnet-forward --no-softmax --feature-transform=exp/final.feature_transform \\
          --class-frame-counts=exp/ali_train_pdf.counts exp/final.nnet ark:- ark:scores"""
    )
    files = ["net.mdl", *(graphs[kind] / name for name in FILES), "ark:scores"]
    options, env = ["--beam=18", "--lattice-beam=7", "--allow-partial"], with_fst_types()
    *theirs, _ = decode([PROGRAM], "kaldi", *options, *files, env=env)
    *ours, log = decode(["bash", "-c", f'eval "$({BRIDGE} env)"; exec {PROGRAM} "$@"', "-"], "ours", *options, *files)
    assert "kaldi-bridge" in log
    assert ours[0] == theirs[0]
    whole = [files[0], expand(graphs[kind], "HCLG.fst"), files[-1]]
    assert decode([BRIDGE, "nnet3-latgen-faster"], "whole", *options, *whole)[0] == ours[0]
    costs = []
    for name in ("whole", "ours"):
        best = f"lattice-to-nbest --acoustic-scale=0.1 --n=2 ark:{name}.lat ark:-"
        rows = shell(f"{best} | nbest-to-linear ark:- '' '' ark,t:- ''").stdout.splitlines()
        costs.append([float(row.split()[1]) for row in rows])
    assert len(costs[0]) > 3
    assert costs[1] == pytest.approx(costs[0], abs=0.05)

    piped = [files[0], *(f"cat {path} |" for path in files[1:4]), files[4]]
    decode([BRIDGE, PROGRAM], "piped", "--num-threads=2", *options, *piped)
    assert Path("piped.lat").read_bytes() == Path("ours.lat").read_bytes()
    assert "Handing over" in decode([BRIDGE, PROGRAM], "handed", "--search=kaldi", *options, *files, env=env)[2]
    assert Path("handed.lat").read_bytes() == Path("kaldi.lat").read_bytes()
    assert "Gr.fst" in refused(PROGRAM, *files, f"ark:{files[2]}")


def test_a_published_folder_is_transcribed_with_no_kaldi(graphs):
    flat = flat_layout("flat")
    shell(f"rm flat/{{HCLG.fst,words.txt}}; cp {graphs['ngram']}/{{{','.join(FILES)}}} flat")
    (result,) = transcribe(f"--model={flat}", WAVS[0], env={"PATH": "/usr/bin:/bin", "KALDI_PATH": ""})
    assert result["words"]
    assert set(result["text"].split()) <= set(read_map(SYSTEM / "graph/words.txt"))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        ("rm Gr.fst", "Gr.fst"),
        ("rm disambig_tid.int", "disambig_tid.int"),
        ("rm words.txt", "words.txt"),
        ("echo '#0' >> disambig_tid.int", "expected the id of a symbol, found '#0'"),
        (": > disambig_tid.int", "HCLr.fst: it has the input label"),
        ("truncate -s -100 HCLr.fst", "HCLr.fst: it is damaged"),
    ],
)
def test_what_is_wrong_with_a_folder_is_named(graphs, damage, message):
    shell(damage, cwd=shutil.copytree(graphs["const"], "graph"))
    assert message in refused("transcribe", *system("graph"), WAVS[0])


@pytest.mark.parametrize("kind", ["const", "ngram"])
def test_listed_phrases_are_heard_and_other_speech_is_unknown(graphs, kind):
    Path("phrases").write_text("".join(f"{phrase}\n" for phrase in PHRASES))
    results = texts(*system(graphs[kind]), "--phrases=phrases", *LISTED, *OTHERS)
    assert results[: len(LISTED)] == PHRASES
    # The others include near misses, such as "unmuted" for "muted".
    assert results[len(LISTED) :].count("[unk]") >= 12


def test_a_phrase_is_found_amid_other_speech_at_its_time(local):
    before, phrase = samples(OTHERS[-1]), samples(LISTED[0])
    result = local.transcribe(
        np.concatenate([before, phrase, samples(OTHERS[-2])]), RATE, phrases=[PHRASES[0], "[unk]"]
    )
    assert result.text == f"[unk] {PHRASES[0]} [unk]"
    assert len(before) / RATE - 0.1 < result.words[1].start < result.words[-2].end < (len(before) + len(phrase)) / RATE
    assert result.words[0].end - result.words[0].start > 1


def test_each_stream_and_file_has_its_own_list_here_and_on_a_server(local, graphs):
    pause = np.zeros(3 * RATE, np.int16)
    pcm = np.concatenate([samples(LISTED[0]), pause, samples(OTHERS[-1]), pause, samples(LISTED[2])]).tobytes()
    packets = [pcm[start : start + 1600] for start in range(0, len(pcm), 1600)]
    with server(SYSTEM / "exp", f"--graph={graphs['ngram']}") as process, Client(process.address) as client:
        assert client.model().info.takes_phrases
        remote = client.recognizer()
        for phrases in (PHRASES, None, PHRASES[:1]):
            results = list(local.stream(packets, RATE, phrases=phrases))
            assert list(remote.stream(packets, RATE, phrases=phrases)) == results
            assert remote.transcribe(LISTED[2], phrases=phrases) == local.transcribe(LISTED[2], phrases=phrases)
        assert [result.text for result in results if result.final] == [PHRASES[0], "[unk]", "[unk]"]
        assert all(word.end > word.start for result in results for word in result.words)
        with pytest.raises(BridgeError, match="'911' cannot be added"):
            list(remote.stream(packets, RATE, phrases=["call 911"]))

        Path("phrases").write_text("\n".join(PHRASES))
        Path("pcm").write_bytes(pcm)
        for where in (system(graphs["ngram"]), [f"--server={process.address}"]):
            live = bridge("transcribe", *where, "--phrases=phrases", "--live", "--rate=8000", "--format=json", "pcm")
            finals = [result["text"] for result in map(json.loads, live.stdout.splitlines()) if result["final"]]
            assert finals == [PHRASES[0], "[unk]", PHRASES[2]]
        assert texts(where[0], "--phrases=phrases", OTHERS[-1]) == ["[unk]"]


@pytest.mark.parametrize(
    ("phrases", "message"),
    [
        (["call 911", "7"], r"'7' cannot be added \(nor can 1 more"),
        (["Goodbye, R2!"], "'R2' cannot be added"),
        (["#0"], "'#0' cannot be added"),
        (["<eps>"], "'<eps>' cannot be added"),
        ([" ", ""], "at least one phrase"),
        ("goodbye", "not one string"),
        (map(str, range(10**9)), "at most 10000 phrases"),
        (["a " * 100_001], "100000 words"),
    ],
)
def test_a_bad_list_is_refused(local, phrases, message):
    with pytest.raises(BridgeError, match=message):
        local.transcribe(WAVS[0], phrases=phrases)


def test_a_whole_graph_takes_phrases_too():
    Path("phrases").write_text(PHRASES[0])
    assert texts(*DEMO_MODEL, "--phrases=phrases", LISTED[0], OTHERS[-1]) == [PHRASES[0], "[unk]"]


def test_a_list_may_be_saved_as_editors_save_it(graphs):
    words = Path(shutil.copytree(graphs["const"], "graph"), "words.txt")
    words.write_text(words.read_text().replace("\ncall ", "\ncäll "))
    phrase = PHRASES[0].replace("call", "cäll")
    typed = unicodedata.normalize("NFD", phrase).replace(" ", " \t\xa0")
    Path("phrases").write_text(f"\ufeff\r\n {typed} \r\n{phrase}\r\n")
    assert texts(*system("graph"), "--phrases=phrases", LISTED[0]) == [phrase]
    Path("phrases").write_text(phrase, "latin-1")
    assert "phrases: line 1: expected UTF-8" in refused("transcribe", *system("graph"), "--phrases=phrases", WAVS[0])


def test_a_list_may_be_typed_as_sentences_or_come_from_vosk(graphs, local):
    first, second = PHRASES[:2]
    plain = [local.transcribe(path, phrases=[first, second]).text for path in (*LISTED[:2], OTHERS[-1])]
    assert plain == [first, second, "[unk]"]
    for content in (
        f'{first.capitalize()}.\n\n- "{second.upper().replace(" ", ", ", 1)}!"\n',
        f"{first} [unk]\n[unk] {second}\n",
        json.dumps([first, second, "[unk]"], indent=1),
    ):
        Path("phrases").write_text(content)
        assert texts(*system(graphs["ngram"]), "--phrases=phrases", *LISTED[:2], OTHERS[-1]) == plain
    Path("phrases").write_text(f'["{first}",')
    assert "expected a JSON list" in refused("transcribe", *system(graphs["ngram"]), "--phrases=phrases", WAVS[0])


@pytest.mark.parametrize("pause", [0, 2.5])
def test_a_phrase_that_is_longer_than_a_segment_is_heard_whole(local, pause):
    parts = [np.append(samples(path), np.zeros(int(pause * RATE), np.int16)) for path in WAVS[:17]]
    phrase, audio = " ".join(TEXTS[path.stem] for path in WAVS[:17]), np.concatenate(parts)
    heard = local.transcribe(audio, RATE, phrases=[phrase, "goodbye"])
    assert heard.text == phrase
    last = heard.words[-len(TEXTS[WAVS[16].stem].split())]
    assert last.start == pytest.approx((len(audio) - len(parts[-1])) / RATE, abs=0.3)
    assert [result.text for result in local.stream([audio], RATE, phrases=[phrase]) if result.final] == [phrase]
    with pytest.raises(BridgeError, match="at most 250 in a live stream"):
        list(local.stream([audio], RATE, phrases=["call " * 251]))
