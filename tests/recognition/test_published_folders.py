"""Model folders as Vosk and prepare_online_decoding.sh leave them, in every command; and `decode` from audio."""

import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import soundfile

from bridge.api import Client
from bridge.kaldi.text import read_map

from speech_systems import (
    DEMO_MODEL,
    EXTRACTOR,
    NO_KALDI,
    RATE,
    SYSTEM,
    WAVS,
    add_rescoring,
    audio_data,
    copy_demo,
    flat_layout,
    online_layout,
    samples,
    transcribe,
    vosk_layout,
    write_scp,
)
from support import BRIDGE, assert_same, bridge, layer, nnet3, outputs, refused, run, server, shell

LAYOUTS = {"flat": lambda flat, folder: shutil.copytree(flat, folder), "vosk": vosk_layout, "online": online_layout}


@pytest.fixture(scope="module")
def flat(tmp_path_factory):
    return flat_layout(tmp_path_factory.mktemp("flat"))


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
    arguments = [f"--model={flat_layout('model', is_recurrent=True)}", "--nbest=1", WAVS[0]]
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
        (
            "vosk",
            "mkdir rescore; echo no | tee rescore/G.carpa > rescore/G.fst",
            "G.carpa: expected a const ARPA model",
        ),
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
    bridge("transcribe", "--model=model", WAVS[0], env=NO_KALDI)
    bridge("decode", "--model=model", "--data=data", "--out=out", "--post-decode-acwt=3", env=NO_KALDI)
    decoded = read_map("out/text", allow_empty=True)
    bridge("decode", "--model=model", "--data=data", "--out=piped", "--post-decode-acwt=3", "--search=kaldi")
    assert read_map("piped/text", allow_empty=True) == decoded
    assert Path("piped/best_wer").read_text() == Path("out/best_wer").read_text()
    assert count(decoded) < count(before)
    assert [row.split()[4] for row in Path("out/ctm").read_text().splitlines()] == " ".join(decoded.values()).split()
    if by == "rnnlm":
        Path("model/rnnlm/final.raw").write_text("no")
        assert "rnnlm/final.raw" in refused("transcribe", "--model=model", WAVS[0])
        Path("model/rnnlm/word_feats.txt").unlink()
        assert "expected word_feats.txt" in refused("transcribe", "--model=model", WAVS[0])


def test_a_segment_that_rescoring_leaves_no_path_keeps_its_first_words():
    ids, before = copy_demo(), texts(["--model=model", *WAVS[:3]])
    add_rescoring(ids)
    run("fstcompile", "-", "model/rescore/G.fst", input="0 1 9999 9999\n1\n")
    done = bridge("transcribe", "--model=model", *WAVS[:3])
    assert dict(line.split(" ", 1) for line in done.stdout.splitlines()) == before
    assert done.stderr.count("first-pass words") == 3


@pytest.fixture(scope="module")
def expected(flat):
    return transcribe(f"--model={flat}", WAVS[0])


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_files_of_other_layouts_are_not_read(flat, expected, layout):
    shell(
        """mkdir -p conf; echo --num-ceps=13 --low-freq=900 | tr ' ' '\\n' | tee conf/mfcc_hires.conf > mfcc_hires.conf
        echo --norm-vars=true > cmvn_opts; echo --delta-order=1 > delta_opts; echo no > final.feature_transform""",
        cwd=LAYOUTS[layout](flat, "model"),
    )
    if layout != "online":
        shell(
            "echo 1 | tee frame_subsampling_factor > ivector/online_cmvn_iextractor; echo no > final.nnet", cwd="model"
        )
    assert transcribe("--model=model", WAVS[0]) == expected


def test_a_table_of_words_inside_the_graph_comes_first(flat, expected):
    shell("fstsymbols --osymbols=words.txt HCLG.fst a.fst; mv a.fst HCLG.fst", cwd=shutil.copytree(flat, "model"))
    Path("model/words.txt").write_text("".join(f"stale{number} {number}\n" for number in range(999)))
    assert transcribe("--model=model", WAVS[0]) == expected
    Path("model/words.txt").unlink()
    assert transcribe("--model=model", WAVS[0]) == expected
    audio_data(1)
    bridge("decode", "--model=model", "--data=data", "--out=out")
    assert set(read_map("out/text")[WAVS[0].stem].split()) <= set(read_map(flat / "words.txt"))


def test_a_config_that_the_models_statistics_contradict_is_refused(flat):
    shutil.copytree(SYSTEM / "exp", "exp")
    for folder, witness in ((shutil.copytree(flat, "flat"), "global_cmvn.stats"), ("exp", "final.feature_transform")):
        Path(folder, "mfcc.conf").write_text("")
        assert re.search(f"mfcc.conf .*{witness}", refused("transcribe", f"--model={folder}", DEMO_MODEL[1], WAVS[0]))


def test_a_model_as_it_was_downloaded_works_or_the_cause_is_named(flat, expected):
    shutil.copytree(flat, "unpacked/vosk-model/vosk-model")
    shell("mkdir -p unpacked/__MACOSX/vosk-model")
    assert transcribe("--model=unpacked", WAVS[0]) == expected
    assert "is an archive: unpack it" in refused(
        "transcribe", f"--model={shutil.make_archive('m', 'zip', flat)}", WAVS[0]
    )
    for name in ("ivector/final.ie", "words.txt", "HCLG.fst", "final.mdl"):
        folder = shutil.copytree(flat, Path("cloned"))
        (folder / name).write_text("version https://git-lfs.github.com/spec/v1\noid sha256:1f\nsize 9\n")
        assert f"{name}: it is a Git LFS pointer" in refused("transcribe", f"--model={folder}", WAVS[0])
        shutil.rmtree(folder)
    shutil.copytree(flat, "unpacked/vosk-model/other")
    assert "holds 2 models" in refused("transcribe", "--model=unpacked", WAVS[0])


@pytest.mark.parametrize(("home", "config"), [(".", "mfcc_hires.conf"), ("model", "mfcc-hires.conf")])
def test_zamias_layouts(flat, expected, home, config):
    shell(
        f"""set -e; mkdir -p z/{{conf,model,{home}/ivectors_test_hires/conf}}; cd z
        cp -r {flat}/final.mdl {SYSTEM}/graph model; cp -r {flat}/ivector {home}/extractor
        cp {flat}/mfcc.conf conf/{config}; echo --use-energy=false > conf/mfcc.conf
        echo --norm-means=false --norm-vars=false > model/cmvn_opts; mv {home}/extractor/online_cmvn.conf conf
        cd {home}; xargs < extractor/splice.conf > extractor/splice_opts
        mv extractor/splice.conf ivectors_test_hires/conf"""
    )
    for model in ("z", "z/model"):
        assert transcribe(f"--model={model}", "--beam=13", "--lattice-beam=6", WAVS[0]) == expected


def test_an_extractor_may_be_named_by_kaldis_config(flat, expected):
    online_layout(flat, "elsewhere")
    shutil.copytree(flat, "model", ignore=shutil.ignore_patterns("ivector"))
    assert transcribe("--model=model", "--ivector-extractor=elsewhere/conf/ivector_extractor.conf", WAVS[0]) == expected


def test_options_that_kaldi_takes_in_a_folders_configs(flat, expected):
    shell("echo --endpoint.silence-phones= >> conf/model.conf", cwd=vosk_layout(flat, "model"))
    shell("printf '%s\\n' --channel=1 --min-duration=1.5 --dither=0 >> model/conf/mfcc.conf")
    Path("raw").write_bytes((audio := samples(WAVS[0])).tobytes())
    assert transcribe("--model=model", "--live", f"--rate={RATE}", "raw")
    soundfile.write("two.wav", np.stack([audio[::-1], audio], axis=1), RATE)
    soundfile.write("short.wav", np.stack([audio, audio], axis=1)[:RATE], RATE)
    assert transcribe("--model=model", "two.wav")[0]["words"] == expected[0]["words"]
    waves = write_scp([Path("short.wav"), Path("two.wav")])
    theirs = outputs("compute-mfcc-feats", "--config=model/conf/mfcc.conf", waves)
    assert_same(outputs(BRIDGE, "features", "--model=model", waves), theirs, 5e-3)
