"""A CTC graph folder. docs/formats.md specifies the format."""

import json
import logging
from collections import Counter
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Self

from bridge.ctc.alphabet import Alphabet
from bridge.ctc.arpa import copy_arpa
from bridge.ctc.spelling import Spelling, read_lexicon, spell
from bridge.ctc.transducers import Phones, lexicon
from bridge.errors import InputError, error_context
from bridge.files import scratch_folder
from bridge.kaldi import programs
from bridge.kaldi.text import read_lines, split_key, to_bytes, write_lines

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
MANIFEST = "ctc.json"
# HCLG.fst goes in last, so a folder that has one is whole.
_FILES = (MANIFEST, "words.txt", "spellings.txt", "phones.txt", "phones/word_boundary.int", "final.mdl", "HCLG.fst")


@dataclass(frozen=True)
class CtcGraph:
    """What decoding needs to know of a CTC graph beyond Kaldi's own files."""

    alphabet: Alphabet
    has_lexicon: bool
    words: dict[str, str]
    """The likeliest word for each `Spelling.text`."""

    @classmethod
    def read(cls, folder: Path) -> Self | None:
        """Read a graph folder's manifest; None if `mkgraph` did not make the folder."""
        if not (path := folder / MANIFEST).exists():
            return None
        with error_context(str(path)):
            try:
                fields = json.loads(path.read_bytes())
                if (version := fields["format_version"]) != FORMAT_VERSION:
                    raise InputError(f"it has format {version}, and this release reads {FORMAT_VERSION}: upgrade")
                alphabet = Alphabet(tuple(fields["tokens"]), fields["blank"], fields["word_mark"])
                has_lexicon = fields["has_lexicon"]
            except (ValueError, KeyError, TypeError) as error:
                raise InputError(f"it is damaged ({error}): run mkgraph again") from None
        entries = (split_key(line) for _, line in reversed(read_lines(folder / "spellings.txt")))
        return cls(alphabet, has_lexicon, {text: word for word, text in entries})


def graph_files(folder: Path) -> list[Path]:
    """The files that `make_graph` writes."""
    return [folder / name for name in _FILES]


def make_graph(alphabet: Alphabet, arpa: Path, lexicon_file: Path | None, folder: Path) -> None:
    """Build a graph in `folder`. One that is already there stays until the new one is complete."""
    if not (folder / MANIFEST).exists() and (taken := [name for name in _FILES if (folder / name).exists()]):
        raise InputError(f"{folder} has a {taken[0]} that mkgraph did not make: expected another folder")
    (folder / "phones").mkdir(parents=True, exist_ok=True)
    with scratch_folder(folder, ".building-") as work:
        (work / "phones").mkdir()
        spellings = _spellings(copy_arpa(arpa, work / "lm.arpa"), alphabet, arpa, lexicon_file)
        manifest = {"format_version": FORMAT_VERSION, **asdict(alphabet), "has_lexicon": bool(lexicon_file)}
        write_lines(work / MANIFEST, [json.dumps(manifest)])
        write_lines(work / "spellings.txt", (f"{spelling.word} {spelling.text}" for spelling in spellings))
        with error_context(str(arpa)):
            _compile(spellings, Phones(alphabet), work)
        (folder / "HCLG.fst").unlink(missing_ok=True)
        for name in _FILES:
            (work / name).replace(folder / name)


def _spellings(words: list[str], alphabet: Alphabet, arpa: Path, lexicon_file: Path | None) -> list[Spelling]:
    spellings = read_lexicon(lexicon_file, words, alphabet) if lexicon_file else spell(words, alphabet)
    rank = {word: position for position, word in enumerate(words)}
    known = {spelling.word for spelling in spellings}
    if lost := [word for word in words if word not in known]:
        problem = (
            f"{len(lost)} of the {len(words)} words in {arpa} "
            f"{f'are not in {lexicon_file}' if lexicon_file else 'cannot be spelled with the tokens'}, "
            f"such as {', '.join(lost[:5])}"
        )
        if not known or (len(lost) > len(known) and not lexicon_file):
            raise InputError(problem + ("" if lexicon_file else ": phones need a --lexicon"))
        log.warning("Left out of the graph: %s", problem)
    if not known:
        raise InputError(f"{arpa}: expected at least one word")
    return sorted(spellings, key=lambda spelling: rank[spelling.word])


def _compile(spellings: list[Spelling], phones: Phones, work: Path) -> None:
    symbols = ["<eps>", *sorted({spelling.word for spelling in spellings}, key=to_bytes), "#0", "<s>", "</s>"]
    words = {word: number for number, word in enumerate(symbols)}
    homophones = max(Counter(spelling.text for spelling in spellings).values())
    otherwise = phones.disambiguation(homophones + 1)
    for name, lines in {
        "words.txt": (f"{word} {number}" for word, number in words.items()),
        "phones.txt": phones.symbols(),
        "phones/word_boundary.int": phones.word_boundary(),
        "disambig.int": map(str, range(phones.disambiguation(0), otherwise)),
        "model.txt": phones.transition_model(),
        "H.txt": phones.topology(otherwise),
        "L.txt": lexicon(spellings, phones, words),
    }.items():
        write_lines(work / name, lines)
    run, by_input, by_output = programs.run, "--sort_type=ilabel", "--sort_type=olabel"
    run(["copy-transition-model", work / "model.txt", work / "final.mdl"])
    run(["fstcompile", work / "H.txt"], ["fstarcsort", by_input, "-", work / "H.fst"])
    run(["arpa2fst", "--disambig-symbol=#0", f"--read-symbol-table={work}/words.txt", work / "lm.arpa", work / "G.fst"])
    run(
        ["fstcompile", work / "L.txt"],
        ["fstarcsort", by_output],
        ["fsttablecompose", "-", work / "G.fst"],
        ["fstdeterminizestar", "--use-log=true"],
        ["fstminimizeencoded"],
        ["fstrmsymbols", work / "disambig.int"],
        # Only the right-hand side of a composition may have failure arcs, so it is done upside down.
        ["fstinvert"],
        ["fstphicompose", str(otherwise), "-", work / "H.fst"],
        ["fstinvert"],
        ["fstconvert", "--fst_type=const", "-", work / "HCLG.fst"],
    )
