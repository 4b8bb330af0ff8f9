"""Word and sentence error rates, in the words of compute-wer and compute-wer-bootci."""

import functools
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from bridge.kaldi.text import split_words
from bridge.lattice.edits import Edits, count_edits

_REPLICATIONS, _AT_A_TIME, _DEVIATIONS_FOR_95 = 10_000, 500, 1.96


@dataclass(frozen=True)
class ErrorRates:
    """The errors of a set of transcripts. A reference that has no transcript is left out, and counted as `absent`."""

    utterances: Counter[tuple[int, Edits]]
    """How many utterances have each length of reference and each count of errors."""
    absent: int

    @functools.cached_property
    def _totals(self) -> list[int]:
        rows = np.array([(1, any(edits), words, *edits) for words, edits in self.utterances], np.int64).reshape(-1, 6)
        return list(map(int, np.array(list(self.utterances.values()), np.int64) @ rows))

    @property
    def words(self) -> int:
        """The number of words in the references that were scored."""
        return self._totals[2]

    @property
    def percent(self) -> float:
        """The word error rate, as it is printed."""
        return _percent(sum(self._totals[3:]), self.words)

    def lines(self) -> list[str]:
        """The report of compute-wer."""
        count, wrong, words, *edits = self._totals
        kinds = ", ".join(f"{number} {name}" for number, name in zip(edits, ("ins", "del", "sub"), strict=True))
        return [
            f"%WER {self.percent:.2f} [ {sum(edits)} / {words}, {kinds} ]{' [PARTIAL]' * bool(self.absent)}",
            f"%SER {_percent(wrong, count):.2f} [ {wrong} / {count} ]",
            f"Scored {count} sentences, {self.absent} not present in hyp.",
        ]

    def interval(self) -> str:
        """The 95% confidence interval, by drawing utterances again (Bisani and Ney, 2004). Each run gives the same."""
        sizes = np.array([(sum(edits), words) for words, edits in self.utterances], float)
        counts, rng = np.array(list(self.utterances.values())), np.random.default_rng(0)
        draws = (
            rng.multinomial(counts.sum(), counts / counts.sum(), _AT_A_TIME) for _ in range(_REPLICATIONS // _AT_A_TIME)
        )
        errors, words = np.concatenate([drawn @ sizes for drawn in draws]).T
        rates = 100 * errors[words > 0] / words[words > 0]
        mean, margin = rates.mean(), _DEVIATIONS_FOR_95 * rates.std()
        return f"Set1: %WER {mean:.2f} 95% Conf Interval [ {mean - margin:.2f}, {mean + margin:.2f} ]"


class Scorer:
    """Scores sets of transcripts against references. An utterance's text is aligned once, however many sets have it."""

    def __init__(self, references: Mapping[str, str]) -> None:
        self._references = references
        self._errors = functools.cache(_errors)

    def score(self, transcripts: Mapping[str, str]) -> ErrorRates:
        """Transcripts that have no reference are passed over."""
        found = Counter(
            self._errors(said, transcripts[key]) for key, said in self._references.items() if key in transcripts
        )
        return ErrorRates(found, len(self._references) - found.total())


def _errors(reference: str, transcript: str) -> tuple[int, Edits]:
    return len(said := split_words(reference)), count_edits(said, split_words(transcript))


def _percent(part: int, whole: int) -> float:
    """Rounded by way of float32, as Kaldi's is."""
    return round(float(np.float32(100 * part / whole)), 2)
