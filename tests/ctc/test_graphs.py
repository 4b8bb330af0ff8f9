"""CTC graphs, with a model that passes on scores that the tests lay out frame by frame."""

import gzip
from pathlib import Path

import numpy as np
import pytest

from bridge.kaldi.text import read_map

from ctc_systems import DECODE, KINDS, SENTENCES, lay_out, write_tokens
from support import bridge, refused, shell, write_table


@pytest.mark.parametrize("kind", KINDS)
def test_words_and_their_times(kind):
    options, times = lay_out(kind)
    assert "such as unspellable!" in bridge("mkgraph", *options, "graph").stderr
    report = bridge(*DECODE).stdout
    assert read_map("out/text") == read_map("out/greedy.txt") == SENTENCES
    for line in ("%WER 0.00 [ 0 / 14", "Greedy WER 0.00", "(OOV) 0.00%"):
        assert line in report
    ctm = [line.split() for line in Path("out/ctm").read_text().splitlines()]
    assert [(key, round(float(a) * 50), round((float(a) + float(d)) * 50), word) for key, _, a, d, word in ctm] == times
    aligned = shell(
        "lattice-align-words graph/phones/word_boundary.int graph/final.mdl 'ark:gunzip -c out/lat.*.gz |' "
        "ark:/dev/null"
    )
    assert "Successfully aligned 4 lattices; 0 had errors" in aligned.stderr


def test_the_language_model_mends_spelling_and_oov_is_counted():
    options, _ = lay_out("characters", SENTENCES | {"five": "a bal", "six": "lab"})
    Path("data/text").write_text(Path("data/text").read_text().replace("a bal\n", "a ball\n"))
    bridge("mkgraph", *options, "graph")
    report = bridge(*DECODE, "--beam=30").stdout
    assert (read_map("out/text")["five"], read_map("out/greedy.txt")["five"]) == ("a ball", "a bal")
    assert "Greedy WER 5.88 [ 1 / 17" in report
    assert "(OOV) 5.88% [ 1 / 17 ]" in report


@pytest.mark.parametrize(("kind", "held", "once"), [("characters", "B E E E", "be"), ("pieces", "▁a ▁a ▁a", "a")])
def test_a_repeat_needs_a_blank_however_much_the_language_model_wants_it(kind, held, once):
    options, _ = lay_out(kind)
    Path("lm.arpa").write_text(Path("lm.arpa").read_text().replace("-1 bee", "2 bee").replace("-1 a ", "1 a "))
    bridge("mkgraph", *options, "graph")
    tokens = KINDS[kind][0]
    scores = 12 * np.eye(len(tokens), dtype=np.float32)[[tokens.index(token) for token in held.split()]]
    write_table("ark,scp:data/feats.ark,data/feats.scp", {"one": scores})
    bridge(*DECODE)
    assert read_map("out/text") == {"one": once}


def test_homophones_are_told_apart_by_the_language_model():
    options, _ = lay_out("phones")
    with Path("lexicon.txt").open("a") as file:
        file.write("unspellable! B O L\n")
    bridge("mkgraph", *options, "graph")
    bridge(*DECODE)
    assert read_map("out/text")["one"] == "a ball"


def test_files_as_people_save_them():
    options, _ = lay_out("phones")
    bridge("mkgraph", *options, "graph")
    for name in ("tokens.txt", "lexicon.txt", "lm.arpa"):
        lines = Path(name).read_text().replace(" ", "\t").replace("ngram\t", "ngram ").splitlines()
        Path(name).write_bytes("\r\n\r\n".join(lines[::-1] if name == "tokens.txt" else lines).encode("utf-8-sig"))
    Path("lm.arpa.gz").write_bytes(gzip.compress(Path("lm.arpa").read_bytes()))
    bridge("mkgraph", *options, "--lm=lm.arpa.gz", "it's another")
    assert Path("it's another/HCLG.fst").read_bytes() == Path("graph/HCLG.fst").read_bytes()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda tokens: [*tokens, "Z"], "made for 10 tokens, but"),
        (lambda tokens: [*tokens[1:], tokens[0]], "the blank, <pad> in column 8, wins"),
        (lambda tokens: [*tokens[:3], *tokens[4:], tokens[3]], "spell words of the graph"),
    ],
)
def test_tokens_that_are_not_the_models_are_caught(change, message):
    options, _ = lay_out("characters")
    write_tokens(change(KINDS["characters"][0]))
    bridge("mkgraph", *options, "graph")
    assert message in refused(*DECODE)
    assert not Path("out").exists()


def test_tokens_stored_with_the_model_must_be_the_graphs():
    options, _ = lay_out("characters")
    bridge("mkgraph", *options, "graph")
    write_tokens([token.lower() for token in KINDS["characters"][0]])
    bridge("import", Path("model.onnx").rename("exported.onnx"), "model.onnx", "--tokens=tokens.txt")
    assert "token 3 is 'A'" in refused(*DECODE)


def test_what_mkgraph_refuses():
    options, _ = lay_out("phones")
    assert "phones need a --lexicon" in refused("mkgraph", *options[:2], "graph")
    assert "does not list '_'" in refused("mkgraph", *options, "--blank=_", "graph")
    bridge("mkgraph", *options, "graph")
    before = Path("graph/HCLG.fst").read_bytes()
    for name, old, new, message in (
        ("lexicon.txt", "B O L", "B O X", "lexicon.txt: line 3: ball uses 'X'"),
        ("tokens.txt", "N 5", "N 9", "5 is missing"),
        ("tokens.txt", "N 5", "N 4", "line 6: the id 4 appears twice"),
        ("lm.arpa", "\\end\\", "", "lm.arpa: expected an ARPA model"),
        ("lm.arpa", "-0.2 a ball", "x a ball", "lm.arpa: "),
    ):
        good = Path(name).read_text()
        Path(name).write_text(good.replace(old, new))
        assert message in refused("mkgraph", *options, "graph")
        Path(name).write_text(good)
    assert Path("graph/HCLG.fst").read_bytes() == before
    Path("graph/ctc.json").write_text('{"format_version": 2}')
    assert "it has format 2" in refused(*DECODE)
    Path("graph/ctc.json").unlink()
    assert "that mkgraph did not make" in refused("mkgraph", *options, "graph")
