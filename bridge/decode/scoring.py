"""From lattices and best paths to text, CTM and WER."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path

from bridge.decode import programs
from bridge.decode.jobs import Job
from bridge.decode.system import System
from bridge.errors import InputError
from bridge.kaldi.text import read_map, to_bytes, write_lines, write_map

log = logging.getLogger(__name__)


class Symbols:
    """A graph's words.txt."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._words = {number: word for word, number in read_map(path).items()}

    def word(self, number: str) -> str:
        """The word with this id."""
        if number not in self._words:
            raise InputError(
                f"{self._path} has no word {number}: expected the list that the graph was made with"
            )
        return self._words[number]


def read_transcripts(jobs: Sequence[Job], symbols: Symbols) -> dict[str, str]:
    """The best path of every utterance that was decoded."""
    paths = {key: ids for job in jobs for key, ids in read_map(job.words, allow_empty=True).items()}
    return {key: " ".join(map(symbols.word, paths[key].split())) for key in sorted(paths, key=to_bytes)}


def write_ctm(system: System, jobs: Sequence[Job], symbols: Symbols, out: Path) -> None:
    """Time the best path's words. Times without word alignment can be seconds off, so none are written."""
    aligners = {
        "word_boundary.int": "lattice-align-words",
        "align_lexicon.int": "lattice-align-words-lexicon",
    }
    name = next((name for name in aligners if (system.graph / "phones" / name).exists()), None)
    if name is None:
        log.warning("No CTM: %s has neither %s", system.graph / "phones", " nor ".join(aligners))
        return
    text = programs.run(
        ["gunzip", "-c", *(job.lattices for job in jobs)],
        ["lattice-1best", f"--acoustic-scale={system.search.acoustic_scale}", "ark:-", "ark:-"],
        [aligners[name], system.graph / "phones" / name, system.transition_model, "ark:-", "ark:-"],
        ["nbest-to-ctm", f"--frame-shift={system.frame_shift}", "--precision=3", "ark:-", "-"],
        log_file=out / "log" / "ctm.log",
    )
    rows = (line.rstrip(" ").rpartition(" ") for line in text.split("\n") if line)
    write_lines(out / "ctm", (f"{times} {symbols.word(number)}" for times, _, number in rows))


def score(references: Mapping[str, str], transcripts: Mapping[str, str], scratch: Path) -> str:
    """compute-wer's report, over the utterances that have both."""
    keys = [key for key in transcripts if key in references]
    write_map(scratch / "reference.txt", ((key, references[key]) for key in keys))
    write_map(scratch / "hypothesis.txt", ((key, transcripts[key]) for key in keys))
    tables = (f"ark:{scratch / name}" for name in ("reference.txt", "hypothesis.txt"))
    return programs.run(["compute-wer", "--text", "--mode=strict", *tables])
