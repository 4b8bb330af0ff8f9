"""From lattices and best paths to text, CTM and WER."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path

from bridge.asr.setup import ALIGNMENT_FILES, DecodeSetup
from bridge.ctc.greedy import Greedy
from bridge.decode.data_dir import DataDir
from bridge.decode.jobs import Job
from bridge.decode.sweep import sweep
from bridge.files import scratch_folder
from bridge.kaldi import programs
from bridge.kaldi.symbols import Symbols
from bridge.kaldi.text import read_map, split_words, to_bytes, write_lines, write_map

log = logging.getLogger(__name__)


def read_paths(path: Path) -> dict[str, list[int]]:
    """Read a file of `key id id ...` lines."""
    return {key: list(map(int, ids.split())) for key, ids in read_map(path, allow_empty=True).items()}


def read_transcripts(jobs: Sequence[Job], symbols: Symbols) -> dict[str, str]:
    """The best path of every utterance that was decoded."""
    paths = {key: ids for job in jobs for key, ids in read_paths(job.done / "words.int").items()}
    return {key: " ".join(map(symbols.word, paths[key])) for key in sorted(paths, key=to_bytes)}


def write_ctm(setup: DecodeSetup, data: DataDir, jobs: Sequence[Job], symbols: Symbols, out: Path) -> None:
    """Write the best paths' word times. Without word alignment they can be seconds off, so then none are written."""
    if not (path := setup.word_alignment):
        log.warning("No CTM: neither %s nor its phones folder has %s", setup.graph, " or ".join(ALIGNMENT_FILES))
        return
    aligner = "lattice-align-words" if path.name == "word_boundary.int" else "lattice-align-words-lexicon"
    text = programs.run(
        ["gunzip", "-c", *(job.result for job in jobs)],
        ["lattice-1best", f"--acoustic-scale={setup.beams.stored_scale}", "ark:-", "ark:-"],
        [aligner, path, setup.transition_model, "ark:-", "ark:-"],
        ["nbest-to-ctm", f"--frame-shift={setup.seconds_a_frame(data.frame_shift)}", "--precision=3", "ark:-", "-"],
        log_file=jobs[0].out / "log" / "ctm.log",
    )
    rows = (line.rstrip(" ").rpartition(" ") for line in text.split("\n") if line)
    write_lines(out / "ctm", (f"{times} {symbols.word(int(number))}" for times, _, number in rows))


def write_wer(
    setup: DecodeSetup, data: DataDir, jobs: Sequence[Job], transcripts: Mapping[str, str], symbols: Symbols, out: Path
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
    lines = _score(data.references, transcripts)
    if setup.ctc:
        unknown = sum(symbols.find(word) is None for word in words)
        lines.append(f"Greedy WER {_score(data.references, greedy)[0].removeprefix('%WER ')}")
        lines.append(f"Out of vocabulary (OOV) {100 * unknown / len(words):.2f}% [ {unknown} / {len(words)} ]")
    write_lines(out / "wer", lines)
    write_lines(out / "best_wer", [best := _best_wer(setup, data.references, jobs, symbols)])
    log.info("The best of the sweep is %s", best)
    return "\n".join(lines)


def _best_wer(setup: DecodeSetup, references: Mapping[str, str], jobs: Sequence[Job], symbols: Symbols) -> str:
    """compute-wer's first line for the language weight and insertion penalty with the fewest errors."""
    weights, transcripts = sweep([job.result for job in jobs], references, symbols, setup.beams)
    line = _score(references, transcripts)[0]
    return f"{line} at language weight {weights.language:g}, insertion penalty {weights.penalty:g}"


def _score(references: Mapping[str, str], transcripts: Mapping[str, str]) -> list[str]:
    with scratch_folder() as scratch:
        write_map(scratch / "ref", references.items())
        write_map(scratch / "hyp", ((key, transcripts[key]) for key in references if key in transcripts))
        return programs.run(
            ["compute-wer", "--text", "--mode=present", f"ark:{scratch}/ref", f"ark:{scratch}/hyp"]
        ).splitlines()
