"""A caller's vocabulary, guessed pronunciations and `align`. Settings were chosen on the other half of the speech."""

import json
import random
import shlex
import time
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import soundfile

from benchmarks.measuring import alternate, measure
from benchmarks.report import Row
from benchmarks.suites import costs
from benchmarks.word_errors import Hypotheses, normalised, read_hypotheses, score
from benchmarks.workloads import BRIDGE
from bridge.engine.engine import EngineResources
from bridge.kaldi.text import read_map, write_lines
from bridge.lattice.edits import count_edits
from bridge.lexicon.letter_rules import learn_rules
from bridge.lexicon.phones import Sounds
from bridge.lexicon.recovered import taught_words
from bridge.system.decoders import GraphDecoder
from bridge.system.discovery import DecodeOverrides
from bridge.system.graphs import Graphs
from bridge.system.system import System
from bridge.transcripts.request import Request
from bridge.transcripts.vocabulary import check_terms

# A word is rare if the language model gives it at least this cost with no history: about one in 60,000.
_RARE_COST, _UNSPOKEN, _HELD_OUT = 11, 1000, 1000


@dataclass
class OwnWords:
    """Works in the current folder. `system` has the model in `published`, and WAV files and text in `data`."""

    system: Path
    composed: Path | None
    rounds: int

    @cached_property
    def _waves(self) -> dict[str, str]:
        return dict(sorted(read_map(self.system / "data/wav.scp").items()))

    @cached_property
    def _texts(self) -> dict[str, str]:
        return read_map(self.system / "data/text", allow_empty=True)

    def vocabulary(self) -> Iterator[Row]:
        """On every second recording."""
        keys = list(self._waves)[1::2]
        spoken = {word for text in self._texts.values() for word in normalised(text)}
        with _graphs(self.system / "published") as graphs:
            model = graphs.speller.vocabulary
            ranked = sorted(zip(model.costs.tolist(), model.words.tolist(), strict=True), reverse=True)
            known = {graphs.symbols.word(word).lower(): cost for cost, word in ranked}
            others = random.Random(0).sample(sorted(w for w in known.keys() - spoken if w.isalpha()), _UNSPOKEN)
            start = time.perf_counter()
            graphs.hearing(Request(vocabulary=check_terms(others)))
            yield Row("1,000 words take effect in", 1000 * (time.perf_counter() - start), 200, "", True, " ms")
        said = {word for key in keys for word in normalised(self._texts[key])}
        new = {word for word in said - known.keys() if len(word) >= 5}
        rare = {word for word in said if known.get(word, 0) > _RARE_COST and len(word) >= 4}
        plain, with_new, with_rare, with_others = (self._hear(keys, w) for w in ([], new, [*rare, *others], others))
        wer, new_wer, rare_wer, other_wer = (
            score(self.system, each, keys)[0] for each in (plain, with_new, with_rare, with_others)
        )
        missed, count = self._missed(with_new, new)
        details = f"{count - missed} of {count}; WER {new_wer:.2f} against {wer:.2f}"
        yield Row("New words that are heard", 100 - 100 * missed / count, 50, details, unit="%")
        before, after = (self._missed(each, rare)[0] for each in (plain, with_rare))
        details = f"{after} against {before}; WER {rare_wer:.2f} against {wer:.2f}"
        yield Row("Fewer errors on rare words, among 1,000 others", 100 - 100 * after / before, 40, details, unit="%")
        details = f"{other_wer:.2f} against {wer:.2f}"
        yield Row("WER that 1,000 unspoken words add", other_wer - wer, 0.3, details, True, "")
        sides = (
            [self._command("transcribe", *option, *self._waves.values())] for option in (["--vocabulary=list"], [])
        )
        listed, bare = alternate(self.rounds, *sides, cores=1)
        yield Row("Their time, against none", listed.cpu_seconds / bare.cpu_seconds, 1.25, costs(listed, bare), True)
        for name, folder in (("", self.system / "published"), (", composed model", self.composed)):
            if folder:
                yield Row(f"Guessed phones that are right{name}", _right_phones(folder), 90, "", unit="%")

    def align(self) -> Iterator[Row]:
        """All recordings are joined, and the words of every second one are counted."""
        recordings = [soundfile.read(path, dtype="int16") for path in self._waves.values()]
        soundfile.write("joined.wav", np.concatenate([samples for samples, _ in recordings]), recordings[0][1])
        edges = np.cumsum([0, *(len(samples) / rate for samples, rate in recordings)])
        lines, rng = list(enumerate(self._texts[key] for key in self._waves)), random.Random(0)
        messy, words = sorted(rng.sample(lines, len(lines) * 9 // 10)), " ".join(self._texts.values()).split()
        for _ in range(len(lines) - len(messy)):
            messy.insert(rng.randrange(len(messy)), (0, " ".join(rng.sample(words, len(words) // len(lines)))))
        align = self._command("align", "joined.wav", "text")
        for name, text, target in ((", with a tenth of the lines replaced", messy, 95), ("", lines, 97)):
            write_lines(Path("text"), (line for _, line in text))
            measure(align)
            clips, found = (n for n, line in text for _ in line.split()), json.loads(Path("ours.json").read_bytes())
            is_inside = [
                word["start"] is not None and edges[clip] <= (word["start"] + word["end"]) / 2 <= edges[clip + 1]
                for clip, word in zip(clips, found["words"], strict=True)
                if clip % 2
            ]
            yield Row(f"`align`: words in their own clip{name}", 100 * float(np.mean(is_inside)), target, "", unit="%")
        ours, free = alternate(self.rounds, [align], [self._command("transcribe", "joined.wav")], cores=1)
        yield Row(
            "`align`'s time, against `transcribe`'s", ours.cpu_seconds / free.cpu_seconds, 1, costs(ours, free), True
        )

    def _command(self, name: str, *arguments: str) -> str:
        options = ["--device=cpu", "--format=json", f"--model={self.system}/published"]
        return f"{shlex.join([*BRIDGE, name, *options, *arguments])} > ours.json"

    def _hear(self, keys: Sequence[str], words: Collection[str]) -> Hypotheses:
        write_lines(Path("list"), sorted(words))
        measure(self._command("transcribe", *["--vocabulary=list"] * bool(words), *(self._waves[key] for key in keys)))
        return read_hypotheses(Path("ours.json"))

    def _missed(self, hypotheses: Hypotheses, words: Collection[str]) -> tuple[int, int]:
        """How many times one of `words` was said and not heard, and how many times one was said."""
        said = Counter((key, word) for key in hypotheses for word in normalised(self._texts[key]) if word in words)
        heard = Counter((key, word) for key, found in hypotheses.items() for word, _ in found)
        return (said - heard).total(), said.total()


@contextmanager
def _graphs(model: Path) -> Iterator[Graphs]:
    with ExitStack() as stack:
        decoder = System.open(model, DecodeOverrides(), EngineResources(), stack).decoder
        assert isinstance(decoder, GraphDecoder)
        yield decoder.graphs


def _right_phones(model: Path) -> float:
    """The percentage, for words that the rules were not learnt from. A guess is held against the nearest true way."""
    with _graphs(model) as graphs:
        lexicon = taught_words(graphs.speller.recovered.pronunciations, graphs.symbols)
    ways: dict[str, list[Sounds]] = {w: [] for w in random.Random(0).sample(sorted(dict(lexicon)), _HELD_OUT)}
    for word, sounds in lexicon:
        ways.get(word, []).append(sounds)
    guesses = learn_rules([entry for entry in lexicon if entry[0] not in ways]).guess(list(ways), 1, 3.0)
    nearest = [
        min(
            (sum(count_edits([*map(str, true)], [*map(str, guess[0][0] if guess else ())])), len(true)) for true in each
        )
        for guess, each in zip(guesses, ways.values(), strict=True)
    ]
    errors, phones = np.sum(nearest, axis=0)
    return float(100 - 100 * errors / phones)
