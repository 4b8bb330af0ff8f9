"""How right a recogniser's words and confidences are. Works in the current folder."""

import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from bridge.kaldi import programs
from bridge.kaldi.text import read_map, write_map

# Each recording's words, with their confidences.
Hypotheses = Mapping[str, Sequence[tuple[str, float]]]


def score(system: Path, hypotheses: Hypotheses, keys: Sequence[str]) -> tuple[float, float]:
    """The WER, and the chance that a right word has a higher confidence than a wrong one."""
    references = read_map(system / "data/text", allow_empty=True)
    write_map(Path("ref"), ((key, " ".join(normalised(references[key]))) for key in keys))
    write_map(Path("hyp"), ((key, " ".join(word for word, _ in hypotheses[key])) for key in keys))
    wer = float(programs.run(["compute-wer", "--text", "ark:ref", "ark:hyp"]).split()[1])
    lines = programs.run(["align-text", "ark:ref", "ark:hyp", "ark,t:-"]).splitlines()
    pairs = [pair.split() for line in lines for pair in line.partition(" ")[2].split(" ; ") if pair.strip()]
    is_right = np.array([reference == word for reference, word in pairs if word != "<eps>"])
    confidences = np.array([confidence for key in keys for _, confidence in hypotheses[key]])
    return wer, float(np.sign(confidences[is_right][:, None] - confidences[~is_right]).mean() + 1) / 2


def read_hypotheses(path: Path) -> Hypotheses:
    """Read lines of JSON, as `transcribe` writes them."""
    results = map(json.loads, path.read_bytes().splitlines())
    return {r["key"]: [(part, w["confidence"]) for w in r["words"] for part in normalised(w["word"])] for r in results}


def normalised(text: str) -> list[str]:
    """In lower case, without <tags>, and cut at all but letters, digits and apostrophes."""
    return re.sub(r"<[^>]*>|[^\w']|_", " ", text.lower()).split()
