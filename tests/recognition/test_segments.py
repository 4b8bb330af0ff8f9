"""Cutting a recording into segments."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from bridge.recognition.segmenters import PauseSegmenter

RATE, STEP = 1000, 30


def cut(samples, packet):
    segmenter = PauseSegmenter(RATE, STEP)
    found = [
        part for start in range(0, len(samples), packet) for part in segmenter.push(samples[start : start + packet])
    ]
    return [(start, start + len(part)) for start, part in (*found, *segmenter.finish())]


def recording(stretches):
    rng = np.random.default_rng(0)
    return np.concatenate([[], *(rng.normal(0, level, length) for level, length in stretches)]).astype(np.float32)


@given(
    st.lists(st.tuples(st.sampled_from([0, 0.005, 0.1]), st.integers(1, 45_000)), max_size=6), st.integers(333, 9999)
)
def test_segments_are_short_lose_no_sound_and_ignore_the_packets(stretches, packet):
    samples = recording(stretches)
    spans, left_out = cut(samples, packet), samples.copy()
    assert spans == cut(samples, 10**6)
    assert (bounds := [edge for span in spans for edge in span]) == sorted(bounds)
    for start, end in spans:
        assert start % STEP == 0
        assert 0 < end - start <= 20 * RATE + STEP
        left_out[start:end] = 0
    assert np.abs(left_out[: len(samples) // STEP * STEP]).max(initial=0) < 0.0005


def test_a_cut_falls_in_the_pause():
    (_, end), (start, _) = cut(recording([(0.1, 13_000), (0.002, 600), (0.1, 13_000)]), 4000)
    assert 13_100 < end == start < 13_500


def test_a_long_pause_of_quiet_noise_is_left_out_but_not_a_faint_speaker():
    faint = [(0, 300), (0.001, 200)] * 10
    samples = recording([(0.1, 5000), (0, 50_000), *faint, (0, 2000), (0.1, 3000)])
    samples += 0.0001 * np.sin(np.arange(len(samples)), dtype=np.float32)
    (_, pause), (resumed, end) = spans = cut(samples, 4000)
    assert 5250 < pause < 5400
    assert 53_000 < resumed < 55_050
    assert end == len(samples)
    assert spans == cut(samples, 333)
