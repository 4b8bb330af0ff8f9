"""Model folders as Vosk and prepare_online_decoding.sh leave them, in every command; and `decode` from audio."""

import shutil
from pathlib import Path

import pytest

from bridge.api import Client
from bridge.kaldi.text import read_map

from speech_systems import (
    DEMO_MODEL,
    EXTRACTOR,
    SYSTEM,
    WAVS,
    flat_layout,
    online_layout,
    transcribe,
    vosk_layout,
    write_scp,
)
from support import bridge, layer, nnet3, refused, run, server, shell

LAYOUTS = {"flat": lambda flat, folder: shutil.copytree(flat, folder), "vosk": vosk_layout, "online": online_layout}


@pytest.fixture(scope="module")
def flat(tmp_path_factory):
    return flat_layout(tmp_path_factory.mktemp("flat"))


def audio_data(count=6):
    Path("data").mkdir()
    write_scp(WAVS[:count], "data/wav.scp")
    Path("data/text").write_text("".join((SYSTEM / "test/text").read_text().splitlines(keepends=True)[:count]))


def texts(arguments):
    return {result["key"]: result["text"] for result in transcribe(*arguments)}


@pytest.mark.parametrize("layout", ["vosk", "online"])
def test_every_command_reads_each_layout_alike(flat, layout):
    folder = LAYOUTS[layout](flat, "model")
    expected = transcribe(f"--model={flat}", *WAVS[:3])
    assert all(result["words"] for result in expected)
    assert transcribe(f"--model={folder}", *WAVS[:3]) == expected
    assert "subsampling  3" in bridge("info", folder).stdout
    with server(folder) as served, Client(served.address) as client:
        assert len(client.model().compute([[0] * 13] * 30, ivectors=[0] * 7)) == 10


def test_an_experiment_folder_finds_its_extractor_by_its_id(flat):
    shutil.copytree(flat / "ivector", "exp/nnet3/extractor")
    shell(f"mkdir -p exp/chain/tdnn; cp {flat}/final.mdl exp/chain/tdnn")
    shell("cd exp; echo 3 > chain/tdnn/frame_subsampling_factor; echo 1f > chain/tdnn/final.ie.id")
    arguments = ["--model=exp/chain/tdnn", DEMO_MODEL[1], "--beam=13", "--lattice-beam=6", WAVS[0]]
    assert "--mfcc-config" in refused("transcribe", *arguments)
    arguments.append(f"--mfcc-config={flat}/mfcc.conf")
    assert "--ivector-extractor" in refused("transcribe", *arguments)
    Path("exp/nnet3/extractor/final.ie.id").write_text("1f\n")
    assert transcribe(*arguments) == transcribe(f"--model={flat}", WAVS[0])


def test_a_published_recurrent_model_runs_without_chunks():
    arguments = [f"--model={flat_layout('model', is_recurrent=True)}", WAVS[0]]
    assert transcribe(*arguments)[0]["words"]
    assert transcribe(*arguments) == transcribe(*arguments, "--frames-per-chunk=9999", "--extra-left-context=0")
    assert transcribe(*arguments) != transcribe(*arguments, "--frames-per-chunk=21", "--extra-left-context=0")


@pytest.mark.parametrize(
    ("layout", "damage", "message"),
    [
        ("flat", "rm ivector/final.dubm", "final.dubm"),
        ("flat", "rm mfcc.conf", "mfcc.conf"),
        ("vosk", "rm conf/model.conf", "model.conf"),
        ("flat", ": > word_boundary.int", "word_boundary.int: it is empty"),
        ("flat", "rm words.txt", "words.txt"),
        ("flat", "truncate -s 2000 ivector/final.ie", "final.ie: the data is cut short"),
        ("flat", "echo --num-ceps=12 >> mfcc.conf", "mfcc.conf gives 12 columns"),
        ("flat", "echo --left-context=5 >> ivector/splice.conf", "final.mat"),
        ("vosk", "mv graph/HCLG.fst graph/HCLr.fst", "Gr.fst"),
        ("vosk", "rm conf/mfcc.conf", "mfcc.conf"),
        ("vosk", "mkdir rescore; touch rescore/G.carpa", "G.fst"),
        ("vosk", "mkdir rescore; echo no | tee rescore/G.carpa > rescore/G.fst", "G.carpa failed"),
        ("online", "rm ivector_extractor/final.mat", "ivector_extractor/final.mat"),
        ("online", "echo --feature-type=plp >> conf/online.conf", "plp"),
    ],
)
def test_what_a_folder_lacks_is_named(flat, layout, damage, message):
    shell(damage, cwd=LAYOUTS[layout](flat, "model"))
    assert message in refused("transcribe", "--model=model", WAVS[0])


@pytest.mark.parametrize("has_cmvn", [False, True])
def test_decode_makes_features_and_ivectors_as_kaldis_programs_do(flat, has_cmvn):
    vosk_layout(flat, "model")
    audio_data()
    keys = [path.stem for path in WAVS[:6]]
    Path("data/utt2spk").write_text("".join(f"{key} s{index // 3}\n" for index, key in enumerate(keys)))
    Path("spk2utt").write_text(f"s0 {' '.join(keys[:3])}\ns1 {' '.join(keys[3:])}\n")
    cmvn = "apply-cmvn-online --spk2utt=ark:spk2utt model/am/global_cmvn.stats" if has_cmvn else "copy-feats"
    if has_cmvn:
        shutil.copy(flat / "ivector/global_cmvn.stats", "model/am")
    bridge("decode", "--model=model", "--data=data", "--out=out", "--nj=4", "--beam=40")
    extractor = " ".join(f"--{option}=model/ivector/{name}" for option, name in EXTRACTOR.items())
    log = shell(
        f"""set -e; compute-mfcc-feats --config=model/conf/mfcc.conf scp:data/wav.scp ark:f
        ivector-extract-online2 {extractor} --max-count=100 ark:spk2utt ark:f ark:i
        nnet3-latgen-faster --acoustic-scale=1 --beam=40 --max-active=7000 --lattice-beam=1 --allow-partial \
          --frame-subsampling-factor=3 --online-ivectors=ark:i --online-ivector-period=10 \
          --word-symbol-table=model/graph/words.txt model/am/final.mdl model/graph/HCLG.fst \
          'ark:{cmvn} ark:f ark:- |' ark:/dev/null"""
    ).stderr
    theirs = [line.strip() for line in log.splitlines() if line.split(" ")[0] in keys]
    assert Path("out/text").read_text().splitlines() == theirs


def test_decode_from_audio_is_decode_from_kaldis_features_and_its_sweep_is_kaldis(demo):
    from_features = bridge("decode", *DEMO_MODEL, "--data=data", "--out=features").stdout
    assert bridge("decode", *DEMO_MODEL, f"--data={SYSTEM}/test", "--out=out", "--nj=2").stdout == from_features
    assert Path("out/ctm").read_text() == Path("features/ctm").read_text()
    shell("gunzip -c out/lat.*.gz > lat")
    ids = read_map("graph/words.txt")
    lines = (" ".join([key, *map(ids.get, text.split())]) for key, text in read_map("data/text").items())
    Path("text.int").write_text("\n".join([*lines, ""]))
    scores = shell(
        """for p in 0 0.5 1; do for w in $(seq 7 17); do
        echo $(lattice-scale --inv-acoustic-scale=$w ark:lat ark:- |
        lattice-add-penalty --word-ins-penalty=$p ark:- ark:- |
        lattice-best-path ark:- ark,t:- | compute-wer --text ark:text.int ark:- | head -1
        ) at language weight $w, insertion penalty $p; done; done"""
    ).stdout.splitlines()
    assert len({line.split()[1] for line in scores}) > 1
    assert Path("out/best_wer").read_text().strip() == min(scores, key=lambda line: float(line.split()[1]))


def test_decode_takes_segments_and_notices_a_changed_config():
    shutil.copytree(SYSTEM / "exp", "exp")
    audio_data(1)
    Path("data/text").unlink()
    Path("data/segments").write_text(f"a {WAVS[0].stem} 0 1.2\nb {WAVS[0].stem} 1.2 -1\n")
    command = ["decode", "--model=exp", DEMO_MODEL[1], "--data=data", "--out=out"]
    bridge(*command)
    assert list(read_map("out/text", allow_empty=True)) == ["a", "b"]
    assert "already done" in bridge(*command).stderr
    shell("echo --low-freq=100 >> exp/mfcc.conf")
    assert "already done" not in bridge(*command).stderr


def copy_demo():
    """The demo as `model`, with its own graph. Returns the ids of the words that a language model has."""
    shutil.copytree(SYSTEM / "exp", "model")
    shutil.copytree(SYSTEM / "graph", "model/graph")
    audio_data()
    ids = read_map("model/graph/words.txt")
    ids |= {word: str(len(ids) + index) for index, word in enumerate(["<s>", "</s>"]) if word not in ids}
    return {word: number for word, number in ids.items() if word not in ("<eps>", "#0")}


def add_rescoring(ids, forbidden=None):
    """The old model costs nothing, and the new one next to nothing but for one word."""
    unigrams = "".join(f"{-30 if word == forbidden else -0.001}\t{ids[word]}\n" for word in ids)
    header = f"\\data\\\nngram 1={len(ids)}\nngram 2=1\n\n\\1-grams:\n"
    Path("lm").write_text(f"{header}{unigrams}\n\\2-grams:\n-0.001\t{ids['<s>']} {ids['</s>']}\n\n\\end\\\n")
    Path("model/rescore").mkdir()
    run(
        "arpa-to-const-arpa", f"--bos-symbol={ids['<s>']}", f"--eos-symbol={ids['</s>']}", "lm", "model/rescore/G.carpa"
    )
    run("fstcompile", "-", "model/rescore/G.fst", input="".join(f"0 0 {n} {n}\n" for n in ids.values()) + "0\n")


def add_rnnlm(ids, forbidden):
    """A network that always predicts 1, so that a word's score is its embedding."""
    (folder := Path("model/rnnlm")).mkdir()
    Path("affine").write_text("[ 0 1 ]\n")
    config = layer("a", "Affine", "input", "matrix=affine")
    nnet3(folder / "final.raw", f"input-node name=input dim=1\n{config}output-node name=output input=a\n")
    count = max(map(int, ids.values())) + 2
    lines = (f"{number}\t{int(str(number) == ids[forbidden])} 1\n" for number in range(count))
    (folder / "word_feats.txt").write_text("".join(lines))
    (folder / "feat_embedding.final.mat").write_text("[ -0.001\n -200 ]\n")
    symbols = {"bos": ids["<s>"], "eos": ids["</s>"], "brk": count - 1}
    (folder / "special_symbol_opts.conf").write_text("".join(f"--{k}-symbol={v}\n" for k, v in symbols.items()))


@pytest.mark.parametrize("by", ["rescore", "rnnlm"])
def test_a_folders_language_models_replace_the_graphs(by):
    ids, before = copy_demo(), texts(["--model=model", *WAVS[:6]])
    words = (word for result in transcribe("--model=model", *WAVS[:6]) for word in result["words"])
    doubtful = min(words, key=lambda word: word["confidence"])["word"]

    def count(transcripts):
        return " ".join(transcripts.values()).split().count(doubtful)

    if by == "rnnlm":
        add_rescoring(ids)
        assert count(texts(["--model=model", *WAVS[:6]])) == count(before)
        add_rnnlm(ids, doubtful)
    else:
        add_rescoring(ids, doubtful)
    assert count(texts(["--model=model", *WAVS[:6]])) < count(before)
    assert texts(["--model=model", DEMO_MODEL[1], *WAVS[:6]]) == before
    bridge("decode", "--model=model", "--data=data", "--out=out")
    decoded = read_map("out/text", allow_empty=True)
    assert count(decoded) < count(before)
    assert [row.split()[4] for row in Path("out/ctm").read_text().splitlines()] == " ".join(decoded.values()).split()
    if by == "rnnlm":
        Path("model/rnnlm/final.raw").write_text("no")
        assert "rnnlm/final.raw and " in refused("transcribe", "--model=model", WAVS[0])
        Path("model/rnnlm/word_feats.txt").unlink()
        assert "expected word_feats.txt" in refused("transcribe", "--model=model", WAVS[0])
