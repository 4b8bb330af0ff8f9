"""Small CTC systems, whose model passes on scores that are laid out frame by frame."""

from pathlib import Path

import numpy as np

from support import onnx_model, write_table

WORDS = ["all", "a", "ball", "label", "élan", "be", "bee", "unspellable!"]
SENTENCES = {"one": "a ball", "two": "all label be", "three": "élan a a bee", "four": "label all ball be a"}


DECODE = ["decode", "--model=model.onnx", "--graph=graph", "--data=data", "--out=out", "--frame-shift=0.02", "--nj=2"]


LETTERS = list("ablené")


PIECES = ["▁", "▁a", "▁b", "ll", "▁la", "bel", *LETTERS]


SPELLED = {
    "all": "▁a l l",
    "a": "▁a",
    "ball": "▁b a ll",
    "label": "▁la bel",
    "élan": "▁ é l a n",
    "be": "▁b e",
    "bee": "▁b e e",
}


LEXICON = {"all": "O L", "a": "E", "ball": "B O L", "label": "L E B L", "élan": "E L O N", "be": "B I", "bee": "B I I"}


# name: the tokens, and each word's tokens
KINDS = {
    "characters": (["<pad>", "<s>", "|", *map(str.upper, LETTERS)], lambda word: [*word.upper(), "|"]),
    "pieces": ([*PIECES, "<unk>", "<blk>"], lambda word: SPELLED[word].split()),
    "phones": (["O", "L", "E", "<blank>", "B", "N", "I"], lambda word: LEXICON[word].split()),
}


def write_lm():
    unigrams = ["-99 <s> -0.3", "-1 </s>", "-2 <unk>", *(f"-1 {word} -0.3" for word in WORDS)]
    lines = ["\\data\\", f"ngram 1={len(unigrams)}", "ngram 2=1", "", "\\1-grams:", *unigrams, "", "\\2-grams:"]
    Path("lm.arpa").write_text("\n".join([*lines, "-0.2 a ball", "", "\\end\\", ""]))


def write_tokens(tokens):
    Path("tokens.txt").write_text("".join(f"{token} {column}\n" for column, token in enumerate(tokens)))


def lay_out(kind, sentences=SENTENCES):
    """Write a model, data and mkgraph's inputs. Returns mkgraph's options, and each word's first and last frame."""
    tokens, spell = KINDS[kind]
    blank = next(token for token in tokens if token in ("<pad>", "<blk>", "<blank>"))
    rng, table, times = np.random.default_rng(0), {}, []
    for key, sentence in sorted(sentences.items()):
        frames = [blank] * rng.integers(0, 9)
        for word in sentence.split():
            marks = []
            for token in spell(word):
                frames += [blank] * (rng.integers(0, 3) + (frames[-1:] == [token]))
                marks += [len(frames)] * (token != "|")
                frames += [token] * rng.integers(1, 3)
                end = len(frames) if token != "|" else end  # noqa: F821
            times.append((key, marks[0], end, word))
            frames += [blank] * rng.choice([0, 30])
        table[key] = 12 * np.eye(len(tokens), dtype=np.float32)[[tokens.index(token) for token in frames]]
    Path("data").mkdir(exist_ok=True)
    write_table("ark,scp:data/feats.ark,data/feats.scp", table)
    Path("data/text").write_text("".join(f"{key} {sentence}\n" for key, sentence in sentences.items()))
    onnx_model("model.onnx", f"(float[B,T,{len(tokens)}] x) => (float[B,T,{len(tokens)}] y) {{ y = LogSoftmax(x) }}")
    write_tokens(tokens)
    write_lm()
    Path("lexicon.txt").write_text("".join(f"{word} {phones}\n" for word, phones in [*LEXICON.items(), ("a", "O")]))
    return ["--tokens=tokens.txt", "--lm=lm.arpa", *["--lexicon=lexicon.txt"] * (kind == "phones")], times
