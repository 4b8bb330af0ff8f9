"""What foresight does for a real system's words."""

import pytest

from bridge.api import Recognizer
from bridge.system import graphs

from lookahead_graphs import demo_lookahead
from speech_systems import SYSTEM, WAVS


def total_score(graph, **beams):
    with Recognizer(SYSTEM / "exp", graph, **beams) as recognizer:
        return sum(recognizer.transcribe(path, nbest=1).alternatives[0].score for path in WAVS)


@pytest.mark.parametrize("is_composed", [False, True])
def test_a_narrow_beam_loses_less_with_foresight_than_without(monkeypatch, is_composed):
    graph = demo_lookahead("graph", "ngram") if is_composed else SYSTEM / "graph"
    plain, best = total_score(graph, beam=5), total_score(graph, beam=16)
    monkeypatch.setattr(graphs, "_LEAST_FORESEEN_WORDS", 0)
    guided = total_score(graph, beam=5)
    assert -0.1 < best - guided < (best - plain) / 2
