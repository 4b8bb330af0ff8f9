"""A decode's text, CTM and WER, from its jobs' lattices and best paths."""

import logging
import math
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from bridge.ctc.greedy import Greedy
from bridge.decode.data_dir import DataDir
from bridge.decode.jobs import Job
from bridge.decode.plan import Plan
from bridge.kaldi.symbols import Symbols
from bridge.kaldi.text import read_lines, read_map, split_words, to_bytes, write_lines, write_map
from bridge.lattice.lattice import Lattice
from bridge.recognition.result import LatticeResult, Stretch, Timeline
from bridge.scoring.error_rates import Scorer
from bridge.scoring.sweep import PENALTIES, USUAL_WEIGHT, WEIGHTS, Sweep, settings_of
from bridge.system.graphs import GraphWords, read_aligner
from bridge.system.setup import ALIGNMENT_FILES, DecodeSetup, RecipeBeams
from bridge.transcripts.formats import ctm_lines

log = logging.getLogger(__name__)


def read_paths(path: Path) -> dict[str, list[int]]:
    """Read a file of `key id id ...` lines."""
    return {key: list(map(int, ids.split())) for key, ids in read_map(path, allow_empty=True).items()}


def read_transcripts(jobs: Sequence[Job], symbols: Symbols) -> dict[str, str]:
    """The best path of every utterance that was decoded."""
    paths = {key: ids for job in jobs for key, ids in read_paths(job.done / "words.int").items()}
    return {key: " ".join(map(symbols.word, paths[key])) for key in sorted(paths, key=to_bytes)}


def recipe_sweep(beams: RecipeBeams, symbols: Symbols) -> Sweep:
    """Kaldi's sweep, with its language weights scaled if the lattices' own is not the usual one."""
    unit = 1 / (beams.stored_scale * USUAL_WEIGHT)
    return Sweep(settings_of([weight * unit for weight in WEIGHTS], PENALTIES), symbols)


def write_ctm(
    plan: Plan, data: DataDir, jobs: Sequence[Job], symbols: Symbols, out: Path, lattices: Iterable[tuple[str, Lattice]]
) -> None:
    """Write the words' times, and read all of `lattices`. Without word alignment there are no times to trust."""
    setup, words = plan.setup, GraphWords(symbols.word, read_aligner(plan.setup))
    timeline = Timeline([Stretch(0, 0.0, math.inf)], setup.seconds_a_frame(data.frame_shift))

    def best_path_lines() -> Iterator[str]:
        for key, lattice in lattices:
            lattice.arcs["acoustic"] *= (scale := setup.beams.stored_scale)
            path = LatticeResult(lattice, scale, words, timeline).best_path()
            yield from ctm_lines(key, 1, path, has_confidences=False)

    if not words.aligner:
        log.warning("No CTM: neither %s nor its phones folder has %s", setup.graph, " or ".join(ALIGNMENT_FILES))
    elif plan.like == "decode":
        write_lines(out / "ctm", best_path_lines())
    else:
        write_lines(out / "ctm", (line for job in jobs for _, line in read_lines(job.done / "ctm")))
    deque(lattices, maxlen=0)


def write_wer(
    setup: DecodeSetup,
    data: DataDir,
    jobs: Sequence[Job],
    transcripts: Mapping[str, str],
    sweep: Sweep,
    symbols: Symbols,
    out: Path,
) -> str:
    """Write and return compute-wer's report, over the utterances that have a reference. CTC adds two lines."""
    greedy = {}
    if setup.ctc:
        reader = Greedy(setup.ctc)
        greedy = {k: reader.transcript(p) for job in jobs for k, p in read_paths(job.done / "greedy.int").items()}
        write_map(out / "greedy.txt", greedy.items())
    if data.references is None:
        return ""
    references = {key: data.references[key] for key in transcripts if key in data.references}
    if unscored := [key for key in transcripts if key not in references]:
        log.warning("Not scored, for want of a line in %s: %s", data.folder / "text", " ".join(unscored))
    if absent := [key for key in data.references if key not in transcripts]:
        log.warning("Not scored, for want of features or audio: %s", " ".join(absent))
    if not (words := [word for text in references.values() for word in split_words(text)]):
        return ""
    # With every reference, the report itself says if some were left out.
    scorer = Scorer(data.references)
    lines = scorer.score(transcripts).lines()
    if setup.ctc:
        unknown = sum(symbols.find(word) is None for word in words)
        lines.append(f"Greedy WER {scorer.score(greedy).lines()[0].removeprefix('%WER ')}")
        lines.append(f"Out of vocabulary (OOV) {100 * unknown / len(words):.2f}% [ {unknown} / {len(words)} ]")
    write_lines(out / "wer", lines)
    write_lines(out / "best_wer", [best := _best_wer(scorer, sweep)])
    log.info("The best of the sweep is %s", best)
    return "\n".join(lines)


def _best_wer(scorer: Scorer, sweep: Sweep) -> str:
    """compute-wer's first line for the language weight and insertion penalty with the lowest WER."""
    found = {setting: scorer.score(sweep.transcripts(setting)) for setting in sweep.settings}
    weight, penalty = best = min(found, key=lambda setting: found[setting].percent)
    return f"{found[best].lines()[0]} at language weight {weight:g}, insertion penalty {float(penalty):g}"
