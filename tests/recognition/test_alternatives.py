"""Alternatives and lattices of results, against Kaldi's programs on the same lattices."""

import itertools
from pathlib import Path

import numpy as np
import pytest
import soundfile

from bridge.api import BridgeError, Client, Recognizer
from bridge.kaldi.text import read_map

from speech_systems import DEMO_MODEL, RATE, SYSTEM, WAVS, add_rescoring, copy_demo, samples, transcribe
from support import bridge, server, shell

WORDS = {number: word for word, number in read_map(SYSTEM / "graph/words.txt").items()}
# Noise makes the demo's model doubt.
NOISY = [
    (clean + np.random.default_rng(0).normal(0, 500, len(clean))).clip(-32768, 32767).astype(np.int16)
    for clean in map(samples, WAVS[:6])
]


def kaldis_nbest(lattice, count):
    """The texts and scores that lattice-to-nbest gives, at the demo's acoustic scale."""
    Path("lat").write_bytes(b"key " + lattice)
    shell(
        f"lattice-to-nbest --acoustic-scale=0.1 --n={count} ark:lat ark:- | "
        "nbest-to-linear ark:- ark:/dev/null ark,t:ids ark,t:graph ark,t:acoustic"
    )
    ids, graph, acoustic = (read_map(name, allow_empty=True) for name in ("ids", "graph", "acoustic"))
    return [(" ".join(map(WORDS.get, ids[k].split())), -float(graph[k]) - 0.1 * float(acoustic[k])) for k in ids]


def assert_kaldis(alternatives, lattice, count):
    theirs = kaldis_nbest(lattice, count)
    assert [each.text for each in alternatives] == [text for text, _ in theirs]
    assert [each.score for each in alternatives] == pytest.approx([score for _, score in theirs], abs=0.01)
    for each in alternatives:
        assert all(one.start < one.end <= other.start for one, other in itertools.pairwise(each.words))


@pytest.mark.parametrize("is_rescored", [False, True])
def test_alternatives_are_those_of_lattice_to_nbest(is_rescored):
    ids, found = copy_demo(), 0
    if is_rescored:
        add_rescoring(ids)
    with Recognizer("model", beam=20, lattice_beam=14) as recognizer:
        for audio in NOISY:
            whole = recognizer.transcribe(audio, RATE, nbest=10, lattice=True)
            assert_kaldis(whole.alternatives, whole.lattice, 10)
            assert whole.words == recognizer.transcribe(audio, RATE).words
            with recognizer.open_stream(RATE) as stream:
                for result in [*stream.accept(audio), *stream.finalize()]:
                    assert_kaldis(result.alternatives(10), result.lattice(), 10)
            found += len(whole.alternatives)
    assert found > 30


def test_a_long_recordings_alternatives_span_its_segments():
    audio = np.concatenate([part for each in NOISY for part in (each, np.zeros(2 * RATE, np.int16))])
    with Recognizer(SYSTEM / "exp", SYSTEM / "graph", beam=20, lattice_beam=14) as recognizer:
        whole = recognizer.transcribe(audio, RATE, nbest=20, lattice=True)
    assert len(whole.alternatives) == 20
    assert_kaldis(whole.alternatives, whole.lattice, 20)
    assert whole.alternatives[0].words[-1].start > (len(audio) - len(NOISY[-1])) / RATE - 2


def test_every_front_gives_the_same_alternatives():
    soundfile.write("noisy.wav", NOISY[0], RATE)
    with (
        Recognizer(SYSTEM / "exp", SYSTEM / "graph") as local,
        server(SYSTEM / "exp", DEMO_MODEL[1]) as served,
        Client(served.address) as client,
    ):
        whole, updates = local.transcribe("noisy.wav", nbest=3), list(local.stream(NOISY[:1], RATE, nbest=3))
        assert client.recognizer().transcribe("noisy.wav", nbest=3) == whole
        assert list(client.recognizer().stream(NOISY[:1], RATE, nbest=3)) == updates
        assert all(bool(update.alternatives) == update.final for update in updates)
        for where, (live, expected) in itertools.product(
            [DEMO_MODEL, [f"--server={served.address}"]], [([], whole), (["--live", f"--rate={RATE}"], updates[-1])]
        ):
            printed = transcribe(*where, *live, "--nbest=3", "noisy.wav")[-1]["alternatives"]
            assert len(printed) > 1
            assert [(each["text"], each["score"], len(each["words"])) for each in printed] == [
                (each.text, each.score, len(each.words)) for each in expected.alternatives
            ]


def test_silence_has_one_empty_alternative_and_a_lattice():
    with Recognizer(SYSTEM / "exp", SYSTEM / "graph") as recognizer:
        silence = recognizer.transcribe(np.zeros(3 * RATE, np.int16), RATE, nbest=5, lattice=True)
        assert_kaldis(silence.alternatives, silence.lattice, 5)
        with pytest.raises(BridgeError, match="nbest is -1: expected a whole number up to 1000"):
            recognizer.transcribe(WAVS[0], nbest=-1)
    assert [each.text for each in silence.alternatives] == [""]


def test_nbest_needs_a_format_that_can_hold_it():
    done = bridge("transcribe", *DEMO_MODEL, "--nbest=2", "--format=ctm", WAVS[0], check=False)
    assert (done.returncode, done.stdout) == (2, "")
    assert "--nbest needs --format json" in done.stderr
