"""`score` against Kaldi's programs, and against its script where a source tree is named."""

import gzip
import re
import shutil
from pathlib import Path

import numpy as np
import pytest

from bridge.kaldi.text import read_map, write_map
from bridge.lattice.edits import align_words, count_edits

from speech_systems import SYSTEM
from support import BRIDGE, bridge, refused, run, script, shell, snapshot

WORDS = ["<eps>", "a", "bb", "ça", "<unk>", "a-very-long-word-indeed", "zé"]
SCORE = ["score", "data", "graph", "out"]


def random_lattices(keys, rng):
    """With few distinct costs, so that paths tie, and with states in no order."""
    text = ""
    for key in keys:
        names = [0, *1 + rng.permutation(rng.integers(1, 9))]
        text += f"{key}\n"
        for at, state in enumerate(names[:-1]):
            for step in {1, *rng.integers(1, min(len(names) - at, 3), size=2)}:
                for word in rng.choice(len(WORDS), 2, replace=False):
                    costs = f"{rng.integers(4) / 2},{rng.integers(3) * 10}"
                    text += f"{state} {names[at + step]} {word} {costs},{'_'.join('1' * step)}\n"
        text += f"{names[-1]}\n\n"
    return text


@pytest.fixture
def folders():
    rng, keys = np.random.default_rng(0), [f"s{number % 3}-{number}" for number in range(40)]
    for name in ("data", "graph", "out"):
        Path(name).mkdir()
    write_map(Path("graph/words.txt"), ((word, str(number)) for number, word in enumerate(WORDS)))
    write_map(Path("data/text"), ((key, " ".join(rng.choice([*WORDS[1:], "oov"], rng.integers(7)))) for key in keys))
    write_map(Path("data/utt2spk"), ((key, key[:2]) for key in keys))
    for job, part in enumerate((keys[1:25], [*keys[25:], "unscored"]), 1):
        shell(f"lattice-copy ark:- 'ark:| gzip > out/lat.{job}.gz'", input=random_lattices(part, rng))


def kaldis_words(weight, penalty, last="lattice-best-path"):
    scale = f"lattice-scale --inv-acoustic-scale={weight} 'ark:gunzip -c out/lat.*.gz |' ark:-"
    done = shell(f"{scale} | lattice-add-penalty --word-ins-penalty={penalty} ark:- ark:- | {last} ark:- ark,t:-")
    return {key: " ".join(WORDS[int(n)] for n in ids) for key, *ids in map(str.split, done.stdout.splitlines())}


def transcripts(weight, penalty):
    return read_map(f"out/scoring_kaldi/penalty_{penalty}/{weight}.txt", allow_empty=True)


def test_transcripts_and_errors_are_kaldis_also_where_paths_tie(folders):
    best = bridge("score", "--min_lmwt", 9, "--max-lmwt=11", "--word_ins_penalty", "-0.5,1", *SCORE[1:]).stdout
    reports = {}
    for weight, penalty in ((w, p) for p in ("-0.5", "1") for w in (9, 10, 11)):
        assert transcripts(weight, penalty) == kaldis_words(weight, penalty)
        hypotheses = f"ark:out/scoring_kaldi/penalty_{penalty}/{weight}.txt"
        reports[name := f"out/wer_{weight}_{penalty}"] = run(
            "compute-wer", "--text", "--mode=present", "ark:data/text", hypotheses
        ).stdout
        assert Path(name).read_text() == reports[name]
    name = min(reports, key=lambda name: float(reports[name].split()[1]))
    assert best == Path("out/scoring_kaldi/best_wer").read_text() == f"{reports[name].splitlines()[0]} {name}\n"
    assert "[PARTIAL]" in best


@pytest.mark.parametrize(
    "form", ["--write-compact=false ark:- ark:-", "ark:- ark,t:-", "--write-compact=false ark:- ark,t:-"]
)
def test_lattices_in_kaldis_other_forms(folders, form):
    shell(f"for file in out/lat.*.gz; do gunzip < $file | lattice-copy {form} | gzip > new; mv new $file; done")
    # Weights that are not round leave no ties, which Kaldi breaks after joining chains of arcs.
    bridge(*SCORE, "--min-lmwt=7", "--max-lmwt=7", "--word-ins-penalty=0.37")
    ours, theirs = transcripts(7, 0.37), kaldis_words(7, 0.37)
    assert ours.keys() == theirs.keys()
    assert [len(text.split()) for text in ours.values()] == [len(text.split()) for text in theirs.values()]
    assert sum(ours[key] == theirs[key] for key in ours) > 0.8 * len(ours)


@pytest.mark.parametrize("seed", range(3))
def test_edits_are_those_of_kaldis_two_programs(seed):
    rng = np.random.default_rng(seed)
    pairs = {f"u{n}": [list(rng.choice(list("abc"), rng.integers(9))) for _ in "rh"] for n in range(200)}
    for side, name in enumerate(("ref", "hyp")):
        write_map(Path(name), ((key, " ".join(pair[side])) for key, pair in pairs.items()))
    totals = np.sum([count_edits(*pair) for pair in pairs.values()], axis=0)
    assert "{} ins, {} del, {} sub".format(*totals) in run("compute-wer", "--text", "ark:ref", "ark:hyp").stdout
    run("align-text", "--special-symbol=_", "ark:ref", "ark:hyp", "ark,t:aligned")
    ours = {k: " ; ".join(f"{a or '_'} {b or '_'}" for a, b in align_words(*pair)) for k, pair in pairs.items()}
    assert ours == read_map("aligned", allow_empty=True)


def test_the_interval_is_kaldis_within_its_chance(folders):
    bridge(*SCORE)
    weight, penalty = (Path(f"out/scoring_kaldi/wer_details/{name}").read_text().strip() for name in ("lmwt", "wip"))
    hypotheses = f"ark:out/scoring_kaldi/penalty_{penalty}/{weight}.txt"
    theirs = run("compute-wer-bootci", "--mode=present", "ark:data/text", hypotheses).stdout
    ours, number = Path("out/scoring_kaldi/wer_details/wer_bootci").read_text(), r"\d+\.\d\d"
    assert re.sub(number, "", ours) == re.sub(number, "", theirs)
    assert list(map(float, re.findall(number, ours))) == pytest.approx(
        list(map(float, re.findall(number, theirs))), abs=1
    )


def add_filters():
    Path("local").mkdir()
    script("local/wer_output_filter", "sed 's/<unk> //g; s/ <unk>$//'")
    Path("local/wer_ref_filter").write_text("sed 's/oov/a/g'\n")
    Path("local/wer_ref_filter").chmod(0o755)


@pytest.mark.parametrize("has_filters", [False, True])
def test_every_file_is_that_of_kaldis_script(folders, stock_scripts, has_filters):
    def files():
        found = {
            path: path.read_text()
            for path in Path("out").rglob("*")
            if path.is_file() and path.suffix not in (".gz", ".log")
        }
        del found[Path("out/scoring_kaldi/wer_details/wer_bootci")]
        return {path: re.sub("^compute-wer .*\n", "", text) for path, text in found.items()}

    if has_filters:
        add_filters()
    arguments = ["--min-lmwt", 9, "--max-lmwt", 12, "--cmd", "run.pl", *SCORE[1:]]
    run("steps/score_kaldi.sh", *arguments)
    expected = files()
    shell("rm -r out/wer_* out/scoring_kaldi")
    bridge("score", *arguments)
    assert files() == expected


def test_filters_and_a_later_stage(folders):
    add_filters()
    bridge(*SCORE)
    references = Path("out/scoring_kaldi/test_filt.txt").read_text()
    assert references == Path("data/text").read_text().replace("oov", "a")
    assert transcripts(7, 0.5) == {k: " ".join(v.replace("<unk>", "").split()) for k, v in kaldis_words(7, 0.5).items()}
    Path("out/scoring_kaldi/penalty_1.0/15.txt").write_text(references)
    assert re.fullmatch(r"%WER 0.00 .* out/wer_15_1.0\n", bridge(*SCORE, "--stage", 1).stdout)


def test_references_as_windows_saves_them(folders):
    add_filters()
    clean = bridge(*SCORE).stdout
    Path("data/text").write_text(Path("data/text").read_text(), "utf-8-sig", newline="\r\n")
    assert bridge(*SCORE).stdout == clean


def cut_lattices():
    Path("out/lat.2.gz").write_bytes(gzip.compress(gzip.decompress(Path("out/lat.2.gz").read_bytes())[:-9]))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda: shell("truncate -s -20 out/lat.2.gz"), "out/lat.2.gz: .*expected a whole gzip file"),
        (cut_lattices, "out/lat.2.gz: key unscored: the data is cut short"),
        (lambda: shutil.copy("out/lat.1.gz", "out/lat.3.gz"), "out/lat.3.gz: key s1-1 has a second lattice"),
        (lambda: shell("sed -i '$d' graph/words.txt"), "graph/words.txt has no word 6"),
        (lambda: shell("echo other a > data/text"), "data/text has no words for the utterances in out"),
        (lambda: shell("mkdir local; echo 'cat; exit 3' > local/wer_hyp_filter; chmod +x local/*"), "filter failed"),
        (lambda: shell("rm out/lat.1.gz"), "out has no lat.1.gz"),
    ],
)
def test_bad_input_leaves_earlier_results(folders, damage, message):
    bridge(*SCORE)
    damage()
    before = snapshot("out")
    assert re.search(message, refused(*SCORE, "--word-ins-penalty=0.0,2"))
    assert snapshot("out") == before


def test_a_real_decode_with_mbr_and_confidences(few):
    bridge("decode", "--model=exp", "--graph=graph", "--data=data", "--out=exp/out", "--nj=2")
    line = bridge("score", "data", "graph", "exp/out").stdout
    assert line.split("]")[0] == Path("exp/out/best_wer").read_text().split("]")[0]
    bridge("score", "--decode-mbr", "true", "data", "graph", "exp/out")
    weight, penalty = (Path(f"exp/out/scoring_kaldi/wer_details/{n}").read_text().strip() for n in ("lmwt", "wip"))
    stages = [
        f"lattice-scale --inv-acoustic-scale={weight} 'ark:gunzip -c exp/out/lat.*.gz |' ark:-",
        f"lattice-add-penalty --word-ins-penalty={penalty} ark:- ark:- | lattice-prune --beam=6 ark:- ark:-",
        "lattice-align-words graph/phones/word_boundary.int exp/final.mdl ark:- ark:- | lattice-to-ctm-conf ark:- -",
    ]
    words = {number: word for word, number in read_map(SYSTEM / "graph/words.txt").items()}
    theirs = list(map(str.split, shell(" | ".join(stages)).stdout.splitlines()))
    ours = list(map(str.split, Path("exp/out/scoring_kaldi/ctm").read_text().splitlines()))
    assert [(row[0], row[4]) for row in ours] == [(row[0], words[row[4]]) for row in theirs]
    numbers = [np.array([[row[2], row[3], row[5]] for row in rows], float) for rows in (ours, theirs)]
    np.testing.assert_allclose(*numbers, atol=0.05)
    scored = read_map(f"exp/out/scoring_kaldi/penalty_{penalty}/{weight}.txt", allow_empty=True)
    assert " ".join(scored.values()).split() == [row[4] for row in ours]
    Path("exp/final.mdl").write_text("another kind of model")
    assert "No CTM" in bridge("score", "data", "graph", "exp/out").stderr
    assert not Path("exp/out/scoring_kaldi/ctm").exists()


def test_doctors_remedy_adopts_it_and_spares_the_file_that_the_script_links_to(folders):
    shell("mkdir local steps; echo kaldi > steps/score_kaldi.sh; ln -s ../steps/score_kaldi.sh local/score.sh")
    remedy = re.search(r"note +scoring .*\n +remedy: (.*)", bridge("doctor").stdout)[1]
    done = shell(f"{remedy}; PATH={Path(BRIDGE).parent}:$PATH local/score.sh --cmd run.pl data graph out")
    assert done.stdout.startswith("%WER")
    assert Path("steps/score_kaldi.sh").read_text() == "kaldi\n"
    assert re.search("ok +scoring", bridge("doctor").stdout)
