"""Tell how much silence a path ends with, which is what decides where a live utterance ends."""

from collections.abc import Sequence

import numpy as np

from bridge.arrays import Array
from bridge.lattice.word_times import WordAligner
from bridge.system.decoders import GraphDecoder

_GOES_ON, _SILENCE, _SPEECH = range(3)


class Silences:
    """Silence is a CTC model's blank, or else certain phones: by default, those that belong to no word."""

    def __init__(self, decoder: GraphDecoder, aligner: WordAligner | None, phones: Sequence[int]) -> None:
        transitions = decoder.transitions
        if decoder.blank is not None:
            kinds = np.where(transitions.pdfs == decoder.blank, _SILENCE, _SPEECH)
        else:
            entered = transitions.entered_phones if aligner else transitions.phones
            is_silence = np.isin(entered, phones or (aligner.silences if aligner else ()))
            kinds = np.where(entered, np.where(is_silence, _SILENCE, _SPEECH), _GOES_ON)
        self._kinds = kinds.astype(np.uint8)
        """What each transition-id begins."""

    def at_end(self, alignment: Array) -> int:
        """How many of the last frames are silence."""
        kinds = self._kinds.take(alignment).tobytes()
        if (speech := kinds.rfind(_SPEECH)) < 0:
            return len(kinds)
        return len(kinds) - start if (start := kinds.find(_SILENCE, speech)) >= 0 else 0
