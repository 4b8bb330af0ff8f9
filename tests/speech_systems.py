"""The demo's recordings, and a small online system for them in each layout that is published."""

import json
import shutil
from pathlib import Path

import numpy as np
import soundfile

from bridge.kaldi.text import read_map

from support import DEMO, bridge, layer, nnet3, run, shell

SYSTEM = DEMO / "system"
WAVS = sorted((SYSTEM / "test/wav").glob("*.wav"))
RATE = 8000
DEMO_MODEL = [f"--model={SYSTEM}/exp", f"--graph={SYSTEM}/graph"]
NO_KALDI = {"PATH": "/usr/bin:/bin", "KALDI_PATH": "", "KALDI_ROOT": ""}
EXTRACTOR = {
    "splice-config": "splice.conf",
    "cmvn-config": "online_cmvn.conf",
    "lda-matrix": "final.mat",
    "global-cmvn-stats": "global_cmvn.stats",
    "diag-ubm": "final.dubm",
    "ivector-extractor": "final.ie",
}
# What Vosk builds in for its flat layout.
SETTINGS = "--acoustic-scale=1.0\n--beam=13\n--lattice-beam=6\n--max-active=7000\n--frame-subsampling-factor=3\n"


def samples(path):
    return soundfile.read(path, dtype="int16")[0]


def write_scp(paths, name="wav.scp"):
    Path(name).write_text("".join(f"{path.stem} {path}\n" for path in paths))
    return f"scp:{name}"


def transcribe(*arguments, **kwargs):
    """The JSON objects that `transcribe` prints."""
    return [
        json.loads(line) for line in bridge("transcribe", "--format=json", *arguments, **kwargs).stdout.splitlines()
    ]


def train_extractor(folder, cmvn=""):
    """An extractor of 7 dimensions for the demo's features, by Kaldi's programs. Returns Kaldi's options for it."""
    (folder := Path(folder)).mkdir(parents=True)
    (folder / "splice.conf").write_text("--left-context=2\n--right-context=1\n")
    (folder / "online_cmvn.conf").write_text(cmvn)
    lda = np.random.default_rng(0).normal(0, 0.02, (10, 53))
    (folder / "final.mat").write_text("[\n" + "\n".join(" ".join(map(str, row)) for row in lda) + " ]\n")
    write_scp(WAVS[:12], folder / "wav.scp")
    shell(
        f"""set -e -o pipefail; cd {folder}
        compute-mfcc-feats --config={SYSTEM}/exp/mfcc.conf scp:wav.scp ark:raw
        compute-cmvn-stats ark:raw global_cmvn.stats
        splice-feats --config=splice.conf ark:raw ark:- | transform-feats final.mat ark:- ark:lda
        gmm-global-init-from-feats --num-gauss=16 --num-iters=4 ark:lda final.dubm
        ivector-extractor-init --ivector-dim=7 --use-weights=false 'gmm-global-to-fgmm final.dubm - |' 0.ie
        gmm-global-get-post --n=5 final.dubm ark:lda ark:post
        ivector-extractor-acc-stats 0.ie ark:lda ark:post acc
        ivector-extractor-est 0.ie acc final.ie
        rm wav.scp raw lda post acc 0.ie"""
    )
    return [f"--{option}={folder / name}" for option, name in EXTRACTOR.items()]


def flat_layout(folder, *, is_recurrent=False):
    """Vosk's flat layout, with a random network that takes i-vectors."""
    train_extractor((folder := Path(folder)) / "ivector")
    memory = ", IfDefined(Offset(hidden, -3))" * is_recurrent
    inputs = f"Append(Offset(input, -1), input, Offset(input, 2), ReplaceIndex(ivector, t, 0){memory})"
    config = "input-node name=input dim=13\ninput-node name=ivector dim=7\n"
    config += layer("first", "Affine", inputs, f"input-dim={46 + 24 * is_recurrent} output-dim=24 param-stddev=0.03")
    config += layer("hidden", "Tanh", "first", "dim=24")
    config += layer("last", "Affine", "hidden", "input-dim=24 output-dim=288 param-stddev=2")
    raw = nnet3(folder / "net", config + "output-node name=output input=last\n")
    run("nnet3-am-init", SYSTEM / "exp/final.mdl", raw, folder / "final.mdl")
    raw.unlink()
    for name in ("exp/mfcc.conf", "graph/HCLG.fst", "graph/words.txt", "graph/phones/word_boundary.int"):
        shutil.copy(SYSTEM / name, folder)
    return folder


def vosk_layout(flat, folder):
    shell(f"mkdir -p {folder}/{{am,conf}}; cp -r {flat}/ivector {SYSTEM}/graph {folder}")
    shell(f"cp {flat}/final.mdl {folder}/am; cp {flat}/mfcc.conf {folder}/conf")
    Path(folder, "conf/model.conf").write_text(SETTINGS + "--endpoint.silence-phones=1:2:3:4:5\n")
    return Path(folder)


def online_layout(flat, folder):
    """As prepare_online_decoding.sh left it on another machine."""
    shell(f"mkdir -p {folder}/conf; cp -r {flat}/final.mdl {SYSTEM}/graph {folder}; cp {flat}/mfcc.conf {folder}/conf")
    shell(f"cp -r {flat}/ivector {folder}/ivector_extractor; mv {folder}/ivector_extractor/*.conf {folder}/conf")
    home = "/export/recipe/exp/tdnn_online"
    places = {name: "conf" if name.endswith(".conf") else "ivector_extractor" for name in EXTRACTOR.values()}
    lines = "".join(f"--{option}={home}/{places[name]}/{name}\n" for option, name in EXTRACTOR.items())
    Path(folder, "conf/ivector_extractor.conf").write_text(lines + "--max-count=100\n")
    Path(folder, "conf/online.conf").write_text(
        f"--feature-type=mfcc\n--mfcc-config={home}/conf/mfcc.conf\n"
        f"--ivector-extraction-config={home}/conf/ivector_extractor.conf\n{SETTINGS}"
    )
    return Path(folder)


def audio_data(count=6):
    Path("data").mkdir()
    write_scp(WAVS[:count], "data/wav.scp")
    Path("data/text").write_text("".join((SYSTEM / "test/text").read_text().splitlines(keepends=True)[:count]))


def copy_demo():
    """The demo as `model`, with its own graph. Returns the ids of the words that a language model has."""
    demo_folder("model")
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


def demo_folder(folder):
    """The demo as one folder, with its own graph."""
    shutil.copytree(SYSTEM / "exp", folder)
    shutil.copytree(SYSTEM / "graph", Path(folder, "graph"))
    return Path(folder)


def packets(audio, size=1600):
    data = audio if isinstance(audio, bytes) else audio.tobytes()
    return [data[start : start + size] for start in range(0, len(data), size)]
