"""Copy an ARPA language model into the plain form that arpa2fst reads."""

import gzip
import zlib
from pathlib import Path

from bridge.errors import InputError, error_context
from bridge.kaldi.text import numbered_lines, split_words, to_bytes

_NOT_WORDS = ("<s>", "</s>", "<eps>", "<unk>", "#0")


def copy_arpa(source: Path, target: Path) -> list[str]:
    """Copy and check an ARPA model. Returns its words, the likeliest first."""
    scores: dict[str, float] = {}
    section = ""
    opener = gzip.open if source.suffix == ".gz" else open
    with error_context(str(source)), opener(source, "rb") as stream, target.open("wb") as out:
        try:
            for number, line in numbered_lines(stream):  # type: ignore[arg-type]
                if line.startswith("\\"):
                    section = line
                elif section == "\\1-grams:":
                    scores.update(_unigram(number, line))
                out.write(to_bytes(f"{line}\n"))
        except (EOFError, zlib.error) as error:
            raise InputError(f"the data is damaged or cut short: {error}") from None
        if not scores or section != "\\end\\":
            raise InputError("expected an ARPA model, with \\1-grams: and a closing \\end\\")
        if missing := [mark for mark in ("<s>", "</s>") if mark not in scores]:
            raise InputError(f"expected a unigram for {' and '.join(missing)}, where sentences begin and end")
    return sorted((word for word in scores if word.lower() not in _NOT_WORDS), key=lambda word: -scores[word])


def _unigram(number: int, line: str) -> dict[str, float]:
    try:
        score, word, *_ = split_words(line)
        return {word: float(score)}
    except ValueError:
        raise InputError(f"line {number}: expected a log-probability and a word, found {line[:60]!r}") from None
