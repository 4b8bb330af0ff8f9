"""Print a Kneser-Ney bigram model of a Kaldi text file as a text FST (G), or as an ARPA file."""

import argparse
import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path

DISCOUNT = 0.75
START, END = "<s>", "</s>"


class Bigram:
    """Interpolated probabilities, and each history's weight on the unigrams."""

    def __init__(self, sentences: list[list[str]]) -> None:
        followers: defaultdict[str, Counter[str]] = defaultdict(Counter)
        for words in sentences:
            for previous, word in pairwise([START, *words, END]):
                followers[previous][word] += 1
        histories = Counter(word for counts in followers.values() for word in counts)
        self.unigrams = {word: count / histories.total() for word, count in histories.items()}
        self.backoffs = {previous: DISCOUNT * len(counts) / counts.total() for previous, counts in followers.items()}
        self.bigrams = {
            previous: {
                word: (count - DISCOUNT) / counts.total() + self.backoffs[previous] * self.unigrams[word]
                for word, count in counts.items()
            }
            for previous, counts in followers.items()
        }

    def fst(self) -> Iterator[str]:
        """Yield G's lines: a state for each previous word, with a #0 arc to the unigram state."""
        states = {previous: i for i, previous in enumerate(self.bigrams)}
        unigram_state = len(states)

        def line(state: int, word: str, probability: float) -> str:
            arc = "" if word == END else f" {states[word]} {word} {word}"
            return f"{state}{arc} {-math.log(probability):.6f}"

        for previous, following in self.bigrams.items():
            yield f"{states[previous]} {unigram_state} #0 <eps> {-math.log(self.backoffs[previous]):.6f}"
            yield from (line(states[previous], word, probability) for word, probability in following.items())
        yield from (line(unigram_state, word, probability) for word, probability in self.unigrams.items())

    def arpa(self) -> Iterator[str]:
        """Yield the lines of an ARPA file."""
        yield f"\\data\\\nngram 1={len(self.unigrams) + 1}\nngram 2={sum(map(len, self.bigrams.values()))}"
        yield "\n\\1-grams:"
        for word, probability in ({START: 1e-99} | self.unigrams).items():
            yield f"{math.log10(probability):.6f} {word} {math.log10(self.backoffs.get(word, 1)):.6f}"
        yield "\n\\2-grams:"
        for previous, following in self.bigrams.items():
            yield from (f"{math.log10(probability):.6f} {previous} {word}" for word, probability in following.items())
        yield "\n\\end\\"


def main() -> None:
    """Print the model."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--arpa", action="store_true")
    args = parser.parse_args()
    model = Bigram([line.split()[1:] for line in args.text.read_text().splitlines()])
    print("\n".join(model.arpa() if args.arpa else model.fst()))


if __name__ == "__main__":
    main()
