"""A decode folder's words as a CTM with confidences."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Self

from bridge.errors import InputError, error_context
from bridge.kaldi.objects import open_object
from bridge.kaldi.symbols import Symbols
from bridge.kaldi.text import read_number
from bridge.kaldi.transition_model import TransitionModel
from bridge.lattice.reader import read_gzipped
from bridge.lattice.word_times import WordAligner
from bridge.model.folder import ModelFolder
from bridge.recognition.result import LatticeResult, Stretch, Timeline
from bridge.scoring.sweep import Setting
from bridge.system.graphs import GraphWords
from bridge.system.setup import ALIGNMENT_FILES, find_word_alignment
from bridge.transcripts.formats import ctm_lines

_USUAL_FRAME_SHIFT = 0.01


def read_frame_shift(data: Path) -> float:
    """The seconds between the frames of a data folder's features."""
    return read_number(path, float) if (path := data / "frame_shift").exists() else _USUAL_FRAME_SHIFT


class CtmWriter:
    """Times the words that have the fewest expected errors, as `transcribe` does."""

    def __init__(self, words: GraphWords, frame_seconds: float) -> None:
        self._words, self._timeline = words, Timeline([Stretch(0, 0.0, math.inf)], frame_seconds)

    @classmethod
    def load(cls, data: Path, graph: Path, model: Path, symbols: Symbols) -> Self:
        """Read what word times need, for lattices that the transition `model` made."""
        if not (alignment := find_word_alignment(graph)) or not model.exists():
            raise InputError(f"it needs {model}, and {' or '.join(ALIGNMENT_FILES)} in {graph / 'phones'}")
        with open_object(model) as reader:
            aligner = WordAligner(alignment, TransitionModel.read(reader))
        subsampling = ModelFolder.find(model).subsampling or 1
        return cls(GraphWords(symbols.word, aligner), read_frame_shift(data) * subsampling)

    def lines(self, lattices: Path, setting: Setting, beam: float) -> Iterator[str]:
        """The lines for one lat.JOB.gz."""
        for key, lattice in read_gzipped(lattices):
            result = LatticeResult(setting.apply(lattice, beam), 1, self._words, self._timeline, graph_scale=1)
            with error_context(f"{lattices}: key {key}"):
                words = result.words
            yield from ctm_lines(key, 1, words)
