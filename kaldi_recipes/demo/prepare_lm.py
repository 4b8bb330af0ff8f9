"""Print a Kneser-Ney bigram model of a Kaldi text file as a text FST (G)."""

import argparse
import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path

DISCOUNT = 0.75
START, END = "<s>", "</s>"


def grammar_fst(sentences: list[list[str]]) -> Iterator[str]:
    """Yield G's lines: a state for each previous word, with a #0 arc to the unigram state."""
    followers: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for words in sentences:
        for previous, word in pairwise([START, *words, END]):
            followers[previous][word] += 1
    histories = Counter(word for counts in followers.values() for word in counts)
    unigram = {word: count / histories.total() for word, count in histories.items()}
    states = {previous: i for i, previous in enumerate(followers)}
    unigram_state = len(states)

    def line(state: int, word: str, probability: float) -> str:
        arc = "" if word == END else f" {states[word]} {word} {word}"
        return f"{state}{arc} {-math.log(probability):.6f}"

    for previous, counts in followers.items():
        backoff = DISCOUNT * len(counts) / counts.total()
        yield f"{states[previous]} {unigram_state} #0 <eps> {-math.log(backoff):.6f}"
        for word, count in counts.items():
            yield line(states[previous], word, (count - DISCOUNT) / counts.total() + backoff * unigram[word])
    for word, probability in unigram.items():
        yield line(unigram_state, word, probability)


def main() -> None:
    """Print the model."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    text = parser.parse_args().text.read_text()
    print("\n".join(grammar_fst([line.split()[1:] for line in text.splitlines()])))


if __name__ == "__main__":
    main()
