"""Score a decode folder, and write the files of steps/score_kaldi.sh into it."""

import logging
import os
from collections.abc import Callable, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from bridge.errors import InputError, error_context
from bridge.files import scratch_folder
from bridge.kaldi.symbols import Symbols
from bridge.kaldi.text import read_map, to_bytes
from bridge.lattice.reader import read_gzipped
from bridge.model.cores import usable_cores
from bridge.overwrites import OutputGuard
from bridge.scoring.confidences import CtmWriter
from bridge.scoring.details import Details
from bridge.scoring.error_rates import ErrorRates, Scorer
from bridge.scoring.filters import apply_filter, parse_transcripts
from bridge.scoring.sweep import Setting, Sweep

log = logging.getLogger(__name__)

_REFERENCES = "scoring_kaldi/test_filt.txt"
_CTM = "scoring_kaldi/ctm"


@dataclass(frozen=True)
class ScoreOptions:
    """The options of Kaldi's script."""

    settings: Sequence[Setting]
    is_mbr: bool
    beam: float
    """Of the paths that count for MBR words and confidences."""
    has_details: bool
    reuses_transcripts: bool
    """Whether to start from those of an earlier run, and not from the lattices."""
    model_name: str


def score_folder(data: Path, graph: Path, folder: str, options: ScoreOptions) -> str:
    """Returns the line of `best_wer`. Earlier results are replaced only once all the new ones are whole."""
    out = Path(folder)
    if not (out / "lat.1.gz").exists():
        raise InputError(f"{out} has no lat.1.gz: expected a decode folder")
    lattices, symbols = sorted(out.glob("lat.*.gz")), Symbols.read(graph / "words.txt")
    with ExitStack() as stack:
        staged = stack.enter_context(scratch_folder(out, ".scoring-"))
        stack.callback((pool := ThreadPoolExecutor(usable_cores())).shutdown, cancel_futures=True)

        def write(name: str, *lines: str, end: str = "\n") -> None:
            (staged / name).parent.mkdir(parents=True, exist_ok=True)
            (staged / name).write_bytes(to_bytes("".join(line + end for line in lines)))

        read_map(data / "text", allow_empty=True)  # for errors that name this file
        write(_REFERENCES, text := apply_filter("ref", _read_text(data / "text")), end="")
        scorer = Scorer(references := parse_transcripts(text, _REFERENCES))
        text_at = _earlier_texts(out) if options.reuses_transcripts else _texts(lattices, symbols, options, pool)

        def score(setting: Setting) -> ErrorRates:
            write(_transcript_name(setting), text := text_at(setting), end="")
            if not (rates := scorer.score(parse_transcripts(text, _transcript_name(setting)))).words:
                raise InputError(f"{data / 'text'} has no words for the utterances in {out}: expected their references")
            write(_report_name(setting), *rates.lines())
            return rates

        found = dict(zip(options.settings, pool.map(score, options.settings), strict=True))
        best = min(found, key=lambda setting: found[setting].percent)
        write("scoring_kaldi/best_wer", line := f"{found[best].lines()[0]} {folder}/{_report_name(best)}")
        transcripts = read_map(staged / _transcript_name(best), allow_empty=True)
        if absent := [key for key in references if key not in transcripts]:
            log.warning(
                "%d keys of %s have no lattice, and are not scored; such as %r", len(absent), data / "text", absent[0]
            )
        if options.has_details:
            details = Details(references, transcripts)
            tables = {
                "lmwt": [f"{best.weight:g}"],
                "wip": [best.penalty],
                "per_utt": details.per_utterance(),
                "per_spk": details.per_speaker(read_map(path) if (path := data / "utt2spk").exists() else {}),
                "ops": details.per_word(),
                "wer_bootci": [found[best].interval()],
            }
            for name, lines in tables.items():
                write(f"scoring_kaldi/wer_details/{name}", *lines)
            try:
                ctm = CtmWriter.load(data, graph, Path(os.path.abspath(out)).parent / options.model_name, symbols)
                parts = pool.map(lambda path: list(ctm.lines(path, best, options.beam)), lattices)
                write(_CTM, *(line for part in parts for line in part))
            except InputError as error:  # Kaldi's script needs no model, so neither must the scores
                log.warning("No CTM: %s", error)
                (out / _CTM).unlink(missing_ok=True)
        _publish(staged, out, [data / "text", data / "utt2spk", graph / "words.txt"])
    return line


def _texts(
    lattices: Sequence[Path], symbols: Symbols, options: ScoreOptions, pool: Executor
) -> Callable[[Setting], str]:
    """Read the lattices, and return what gives the filtered file of transcripts at each setting."""
    sweep = Sweep(options.settings, symbols, options.beam if options.is_mbr else None)

    def read(path: Path) -> list[tuple[str, list[str]]]:
        return [(key, sweep.texts(key, lattice)) for key, lattice in read_gzipped(path)]

    for path, found in zip(lattices, pool.map(read, lattices), strict=True):
        with error_context(str(path)):
            for key, texts in found:
                sweep.add(key, texts)

    def text_at(setting: Setting) -> str:
        # As in Kaldi a space follows every word, which filters may count on.
        lines = (f"{key} {text} \n" if text else f"{key} \n" for key, text in sweep.transcripts(setting).items())
        return apply_filter("hyp", "".join(lines))

    return text_at


def _earlier_texts(out: Path) -> Callable[[Setting], str]:
    return lambda setting: _read_text(out / _transcript_name(setting))


def _read_text(path: Path) -> str:
    with error_context(str(path)):
        return path.read_text("utf-8-sig", "surrogateescape")


def _transcript_name(setting: Setting) -> str:
    return f"scoring_kaldi/penalty_{setting.penalty}/{setting.weight:g}.txt"


def _report_name(setting: Setting) -> str:
    return f"wer_{setting.weight:g}_{setting.penalty}"


def _publish(staged: Path, out: Path, inputs: Sequence[Path]) -> None:
    names = [path.relative_to(staged) for path in staged.rglob("[!.]*") if path.is_file()]
    OutputGuard(*(out / name for name in names)).protect(*inputs)
    for name in names:
        (out / name).parent.mkdir(parents=True, exist_ok=True)
        (staged / name).replace(out / name)
