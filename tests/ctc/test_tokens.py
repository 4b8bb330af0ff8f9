"""The ways in which tokens, lexicons and language models come."""

import json
from pathlib import Path

import numpy as np
import pytest

from bridge.kaldi.text import read_map

from ctc_systems import DECODE as DECODE_CTC
from ctc_systems import KINDS, lay_out
from support import (
    bridge,
    onnx_model,
    refused,
    write_table,
)


@pytest.mark.parametrize(
    ("tokens", "said", "words"),
    [
        ("▁ ▁HELLO ▁OK 我 们 喜 欢", "我 们 喜 欢 ▁OK", "我们 喜欢 OK"),
        ("▁HELLO ▁OK 我 们 喜 欢", "▁HELLO 我 们 喜 欢", "HELLO 我们 喜欢"),
        ("▁ ▁OK ▁我 我 们 喜 欢", "▁我 们 ▁ 喜 欢 我 们", "我们 喜欢 我们"),
        ("| O K 我 们 喜 欢", "我 们 喜 欢 O K | O K", "我们 喜欢 OK OK"),
        ("play ##ing the game ##s s |", "play ##ing the game ##s", "playing the games"),
        ("play ##ing 我 们 喜 欢", "我 们 喜 欢 play ##ing", "我们 喜欢 playing"),
        ("play play@@ ing the game game@@ s", "play@@ ing the game@@ s play", "playing the games play"),
        ("play play</w> ing</w> the</w> game s</w>", "play ing</w> the</w> game s</w>", "playing the games"),
        ("Ġplay ing Ġthe Ġgame s", "Ġplay ing Ġthe Ġgame s", "playing the games"),
    ],
)
def test_each_way_of_marking_words(tokens, said, words):
    tokens, vocabulary = ["<blk>", *tokens.split()], sorted({*words.split(), *words.replace("ing", "").split()})
    Path("tokens.txt").write_text("".join(f"{token} {column}\n" for column, token in enumerate(tokens)))
    unigrams = "".join(f"-1 {word}\n" for word in ["<s>", "</s>", *vocabulary])
    Path("lm.arpa").write_text(f"\\data\\\nngram 1={len(vocabulary) + 2}\n\n\\1-grams:\n{unigrams}\n\\end\\\n")
    frames = [column for token in said.split() for column in (tokens.index(token), 0)]
    Path("data").mkdir()
    write_table("ark,scp:data/feats.ark,data/feats.scp", {"k": 12 * np.eye(len(tokens), dtype="f")[frames]})
    onnx_model("model.onnx", f"(float[B,T,{len(tokens)}] x) => (float[B,T,{len(tokens)}] y) {{ y = LogSoftmax(x) }}")
    bridge("mkgraph", "--tokens=tokens.txt", "--lm=lm.arpa", "graph")
    bridge(*DECODE_CTC)
    assert read_map("out/text") == read_map("out/greedy.txt") == {"k": words}
    assert [line.split()[4] for line in Path("out/ctm").read_text().splitlines()] == words.split()


def test_numbered_pronunciations_are_the_same_word():
    options, _ = lay_out("phones")
    Path("lexicon.txt").write_text(Path("lexicon.txt").read_text().replace("ball B", "ball N N\nball(2) B"))
    bridge("mkgraph", *options, "graph")
    bridge(*DECODE_CTC)
    assert read_map("out/text")["one"] == "a ball"


def test_tokens_as_vocab_json_or_one_a_line():
    options, _ = lay_out("characters")
    bridge("mkgraph", *options, "graph")
    tokens = KINDS["characters"][0]
    Path("vocab.json").write_text(json.dumps({token: tokens.index(token) for token in sorted(tokens)}), "utf-8-sig")
    Path("plain.txt").write_text("\r\n".join(tokens) + "\r\n\r\n")
    Path("space.txt").write_text("\n".join(tokens).replace("|", " "))
    for name in ("vocab.json", "plain.txt", "space.txt"):
        bridge("mkgraph", f"--tokens={name}", "--lm=lm.arpa", "other")
        assert Path("other/HCLG.fst").read_bytes() == Path("graph/HCLG.fst").read_bytes()
    Path("vocab.json").write_text('{"eng": {"a": 0}}')
    assert "vocab.json: expected one object" in refused("mkgraph", "--tokens=vocab.json", "--lm=lm.arpa", "other")


def test_a_language_model_without_an_end_of_sentence():
    options, _ = lay_out("characters")
    Path("lm.arpa").write_text(Path("lm.arpa").read_text().replace("</s>", "other"))
    assert "lm.arpa: expected a unigram for </s>" in refused("mkgraph", *options, "graph")
