"""Language models on random lattices, against Kaldi's programs."""

import re
import struct
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pytest

from bridge.errors import InputError
from bridge.kaldi.readers import read_objects
from bridge.lattice.nbest import paths_by_cost
from bridge.lattice.paths import path_alignment, path_words, total_costs
from bridge.lattice.reader import read_lattice
from bridge.lm.compose import add_costs
from bridge.lm.const_arpa import load_const_arpa
from bridge.lm.rescoring import Rescorer
from bridge.model.folder import Rescoring
from bridge.model.input_file import InputFile

from support import BRIDGE, bridge, layer, nnet3, refused, run, shell

# The lattices have the words 1 to 5, of which the models may lack 5.
BOS, EOS, BACKOFF, WORDS = 6, 7, 8, range(1, 6)
ENV = f'eval "$({BRIDGE} env)"; set -e -o pipefail; '


def write_lattices(rng, longest=7, *, is_deterministic=True):
    text = ""
    for key in range(20):
        count = rng.integers(2, longest)
        text += f"u{key}\n"
        for state in range(count - 1):
            for word in rng.choice(WORDS, 3, replace=False) if is_deterministic else rng.choice(4, 3):
                step = rng.integers(1, min(count - state, 3))
                string = "_".join(map(str, rng.integers(1, 9, step)))
                text += f"{state} {state + step} {word} {rng.uniform(0, 3):.4f},{rng.normal():.4f},{string}\n"
        text += f"{count - 1} 0.5,0.25,7\n\n"
    shell("lattice-copy ark:- ark:in", input=text)


def write_models(rng, order, words=WORDS, unknown=-1):
    """G.carpa and G.fst for one random model, in which backing off is sometimes cheaper than an n-gram."""
    grams = [[(word,) for word in (*words, BOS, EOS)]]
    for _ in range(order - 1):
        longer = [(*gram, word) for gram in grams[-1] if gram[-1] != EOS for word in (*words, EOS)]
        grams.append([gram for gram in longer if rng.random() < 0.5])
    text = "\\data\\\n" + "".join(f"ngram {n}={len(level)}\n" for n, level in enumerate(grams, 1))
    for n, level in enumerate(grams, 1):
        text += f"\n\\{n}-grams:\n"
        for gram in level:
            backoff = f"\t{rng.uniform(-0.6, 0.1):.4f}" * (n < order and gram[-1] != EOS and rng.random() < 0.8)
            text += f"{rng.uniform(-2, -0.1):.4f}\t{' '.join(map(str, gram))}{backoff}\n"
    Path("lm").write_text(text + "\n\\end\\\n")
    Path("words").write_text("".join(f"{number} {number}\n" for number in range(BACKOFF + 1)))
    symbols = f"--bos-symbol={BOS} --eos-symbol={EOS}"
    shell(f"arpa-to-const-arpa {symbols} --unk-symbol={unknown} lm G.carpa")
    shell(f"arpa2fst {symbols} --disambig-symbol={BACKOFF} --read-symbol-table=words lm G.fst")


def paths_of(lattice):
    found = {}
    for _, path in paths_by_cost(lattice, total_costs(lattice)):
        words, costs = (
            tuple(path_words(lattice, path)),
            [lattice.arcs[name][path].sum() for name in ("graph", "acoustic")],
        )
        assert words not in found
        found[words] = [*costs, *path_alignment(lattice, path)]
    return found


def paths(rspecifier):
    """Every path's costs and transition-ids, by its lattice and its words."""
    lattices = read_objects(rspecifier, read_lattice)
    return {(key, words): path for key, lattice in lattices for words, path in paths_of(lattice).items()}


def assert_equivalent(ours, theirs):
    assert ours.keys() == theirs.keys()
    assert len(ours) > 20
    for key, path in ours.items():
        assert path == pytest.approx(theirs[key], abs=0.005), key


def assert_as_kaldi(program, model, *options, table="ark:in"):
    run(program, *options, table, model, "ark:theirs")
    bridge(program, *options, table, model, "ark:ours")
    assert_equivalent(paths("ark:lattice-copy ark:ours ark:- |"), paths("ark:theirs"))


@pytest.mark.parametrize("scale", [1, -1, 0.3])
@pytest.mark.parametrize("order", [1, 2, 3, 4])
def test_random_models(order, scale):
    write_lattices(rng := np.random.default_rng(order), is_deterministic=scale != 0.3)
    write_models(rng, order)
    assert_as_kaldi("lattice-lmrescore-const-arpa", "G.carpa", f"--lm-scale={scale}")
    assert_as_kaldi("lattice-lmrescore", "fstproject --project_type=output G.fst |", f"--lm-scale={scale}")


@pytest.mark.parametrize("unknown", [-1, 2])
def test_a_word_that_the_model_lacks(unknown):
    write_lattices(rng := np.random.default_rng(0))
    write_models(rng, 3, WORDS[:-1], unknown)
    assert_as_kaldi("lattice-lmrescore-const-arpa", "G.carpa")
    assert any(5 in words for _, words in paths("ark:ours")) == (unknown > 0)
    assert_as_kaldi("lattice-lmrescore", "fstproject --project_type=output G.fst |")


@pytest.mark.parametrize("seed", range(4))
def test_any_acceptor_and_any_form_of_lattice(seed):
    write_lattices(rng := np.random.default_rng(seed), 5, is_deterministic=False)
    arcs = [(state, rng.integers(5), word, rng.uniform(0, 2)) for state in range(5) for word in rng.integers(4, size=6)]
    run("fstcompile", "--acceptor", "-", "G.fst", input="".join("{} {} {} {}\n".format(*a) for a in arcs) + "1\n3 1\n")
    shell(f"lattice-copy --write-compact={str(seed < 2).lower()} ark:in ark,scp{',t' * (seed % 2)}:other,other.scp")
    assert_as_kaldi("lattice-lmrescore", "G.fst", "--lm-scale=-1", table="ark:other" if seed % 2 else "scp:other.scp")


def test_the_stock_scripts_pipeline_under_the_env_line():
    write_lattices(rng := np.random.default_rng(0))
    write_models(rng, 3)
    pipeline = (
        "lattice-lmrescore --lm-scale=-1.0 ark:in 'fstproject --project_{} G.fst |' ark:- | "
        "lattice-lmrescore-const-arpa --lm-scale=1.0 ark:- G.carpa 'ark,t:| gzip -c > {}.gz'"
    )
    shell(pipeline.format("type=output", "theirs"))
    assert shell(ENV + pipeline.format("output=true", "ours")).stderr.count("kaldi-bridge") >= 2
    assert_equivalent(paths("ark:gunzip -c ours.gz |"), paths("ark:gunzip -c theirs.gz |"))
    assert "Handing over" in shell(f"{ENV}lattice-lmrescore ark:in G.fst ark:out", check=False).stderr


def test_the_const_arpa_format_of_2015():
    write_lattices(rng := np.random.default_rng(0))
    write_models(rng, 3)
    parts = re.fullmatch(
        rb"(?s).*<LmInfo> (.*)</LmInfo> <LmStates> .{9}(.*)</LmStates> <LmUnigram> .{5}(.*)</LmUnigram>.*",
        Path("G.carpa").read_bytes(),
    )

    def sized(data, size):
        items = (bytes([size]) + data[at : at + size] for at in range(0, len(data), size))
        return struct.pack("<bi", 4, len(data) // size) + b"".join(items)

    Path("old").write_bytes(b"\0B" + parts[1] + sized(parts[2], 4) + sized(parts[3], 8) + sized(b"", 8))
    assert_as_kaldi("lattice-lmrescore-const-arpa", "old")


def test_bad_models_and_lattices_are_named_and_leave_the_old_output():
    write_lattices(rng := np.random.default_rng(0))
    write_models(rng, 3)
    run("fstcompile", "--acceptor", "-", "cycle", input="0 1 0 -1\n1 0 0 0.5\n0\n")
    shell("head -c 300 G.carpa > cut.carpa; head -c 300 G.fst > cut.fst; head -c 900 in > cut; echo old > out")
    for program, lattices, model, message in (
        ("-const-arpa", "in", "cut.carpa", "cut.carpa: the data is cut short"),
        ("-const-arpa", "in", "G.fst", "G.fst: expected a const ARPA model"),
        ("-const-arpa", "cut", "G.carpa", r"cut: key u\d: the data is cut short"),
        ("-const-arpa", "out", "G.carpa", "out"),
        ("", "in", "cut.fst", "cut.fst: the data is cut short"),
        ("", "in", "cycle", "utterance u0: with cycle: .* cycle of epsilon arcs"),
    ):
        assert re.search(message, refused(f"lattice-lmrescore{program}", f"ark:{lattices}", model, "ark:out"))
        assert Path("out").read_text() == "old\n"


def test_a_damaged_const_arpa_is_refused_or_stays_within_its_arrays():
    write_lattices(rng := np.random.default_rng(0))
    write_models(rng, 3)
    content, lattices, errors = Path("G.carpa").read_bytes(), dict(read_objects("ark:in", read_lattice)), 0
    for _ in range(400):
        damaged = bytearray(content)
        damaged[rng.integers(len(content))] = rng.choice([0, 1, 3, 127, 255])
        Path("damaged").write_bytes(damaged)
        try:
            with ExitStack() as stack:
                model = load_const_arpa(InputFile("damaged", stack))
        except InputError:
            errors += 1
        else:
            assert not any(np.isnan(add_costs(each, model, 1).arcs["graph"]).any() for each in lattices.values())
    assert 100 < errors < 400


@pytest.mark.parametrize(("options", "count"), [("", 60_000), ("--normalize-probs=true", 1500)])
def test_a_recurrent_model_gives_kaldis_costs(options, count):
    write_lattices(rng := np.random.default_rng(0), 10)
    write_models(rng, 3)
    inputs = "Append(input, IfDefined(Offset(input, -1)), IfDefined(Offset(hidden, -1)))"
    config = "input-node name=input dim=4\n" + layer("first", "Affine", inputs, "input-dim=14 output-dim=6")
    config += layer("hidden", "Tanh", "first", "dim=6")
    config += layer("last", "Affine", "Append(hidden, IfDefined(Offset(hidden, -2)))", "input-dim=12 output-dim=4")
    nnet3("final.raw", config + "output-node name=output input=last\n")
    Path("features").write_text(
        "".join(f"{word}\t0 0.1 {1 + word % 3} 1 {4 + word % 9} 0.5\n" for word in range(count))
    )
    Path("embedding").write_text("[\n" + "\n".join(" ".join(map(str, r)) for r in rng.normal(size=(13, 4))) + " ]\n")
    Path("symbols").write_text(f"--bos-symbol={BOS}\n--eos-symbol={EOS}\n--brk-symbol=8\n{options}\n")
    shell(
        "lattice-lmrescore --lm-scale=-1 ark:in 'fstproject --project_type=output G.fst |' ark:- | "
        "lattice-lmrescore-const-arpa ark:- G.carpa ark:- | "
        "lattice-lmrescore-kaldi-rnnlm-pruned --lm-scale=0.5 --max-ngram-order=4 --lattice-compose-beam=3 "
        "--acoustic-scale=1 --config=symbols --use-const-arpa G.carpa "
        "'rnnlm-get-word-embedding features embedding - |' final.raw ark:- ark:theirs"
    )
    rnnlm = tuple(map(Path, ("final.raw", "features", "embedding", "symbols")))
    rescorer, theirs = Rescorer(Rescoring(Path("G.fst"), Path("G.carpa"), rnnlm)), paths("ark:theirs")
    rescored = ((key, rescorer.rescore(lattice)) for key, lattice in read_objects("ark:in", read_lattice))
    ours = {(key, words): path for key, lattice in rescored for words, path in paths_of(lattice).items()}
    assert_equivalent(ours, theirs)
