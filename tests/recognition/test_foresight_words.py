"""What foresight does for a real system's words."""

from bridge.api import Recognizer
from bridge.system import graphs

from speech_systems import SYSTEM, WAVS


def total_score(**beams):
    with Recognizer(SYSTEM / "exp", SYSTEM / "graph", **beams) as recognizer:
        return sum(recognizer.transcribe(path, nbest=1).alternatives[0].score for path in WAVS)


def test_a_narrow_beam_loses_less_with_foresight_than_without(monkeypatch):
    plain, best = total_score(beam=5), total_score(beam=16)
    monkeypatch.setattr(graphs, "_LEAST_FORESEEN_WORDS", 0)
    guided = total_score(beam=5)
    assert -0.1 < best - guided < (best - plain) / 2
