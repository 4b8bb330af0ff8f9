from pathlib import Path

import numpy as np
import pytest

from bridge.api import BridgeError, Corpus, read_alignments

from support import outputs, random_table, run, write_table

TABLE = random_table([7, 3, 9, 1, 5, 4, 8, 2, 6, 10], 2)
# Each frame's label is unique, so it shows where the frame came from.
LABELS = {key: [100 * i + t for t in range(len(x))] for i, (key, x) in enumerate(TABLE.items())}
FRAMES = {label: TABLE[key][t] for key, labels in LABELS.items() for t, label in enumerate(labels)}


def corpus(labels=LABELS, seed=0):
    Path("ali").write_text("".join(f"{key} {' '.join(map(str, ids))}\n" for key, ids in reversed(labels.items())))
    return Corpus(write_table("ark:feats", TABLE), "ark:ali", seed=seed)


def test_alignments_in_every_form():
    Path("ali").write_bytes(b"a 1 2 3\r\nempty\n\nb\t4 \n")
    run("copy-int-vector", "ark:printf 'a 1 2 3\\nempty \\nb 4\\n' |", "ark,scp:binary,ali.scp")
    for rspecifier in ("ark:ali", "ark:binary", "scp:ali.scp"):
        assert {key: ids.tolist() for key, ids in read_alignments(rspecifier)} == {
            "a": [1, 2, 3],
            "empty": [],
            "b": [4],
        }


@pytest.mark.parametrize("seed", range(5))
def test_sortagrad_gives_every_utterance_once(seed):
    def epoch(number):
        return [batch.lengths.tolist() for batch in corpus(seed=seed).sequences(4, number)]

    assert epoch(0) == [[1, 2, 3, 4], [5, 6, 7, 8], [9, 10]]
    later = [epoch(number) for number in range(1, 9)]
    assert all(sorted(batches) == epoch(0) for batches in later)
    assert any(batches != later[0] for batches in later)
    assert epoch(1) == later[0]


def test_sequences_padded_to_a_size_or_flattened():
    for batch in corpus().sequences(4, 1, pad_to=12, max_frames=36):
        assert batch.features.shape == (len(batch.keys), 12, 2)
        assert len(batch.keys) <= 3
        for key, x, labels, length in zip(batch.keys, batch.features, batch.labels, batch.lengths, strict=True):
            assert labels.tolist() == LABELS[key] + [-100] * (12 - length)
            np.testing.assert_array_equal(x, np.pad(TABLE[key], ((0, 12 - length), (0, 0))))
    for batch in corpus().sequences(4, flatten=True):
        np.testing.assert_array_equal(batch.features, np.concatenate([TABLE[key] for key in batch.keys]))
    with pytest.raises(BridgeError, match="u009 has 10 frames"):
        next(corpus().sequences(4, pad_to=9))


@pytest.mark.parametrize("epoch", [0, 1])
def test_frames_and_their_windows_are_kaldis(epoch):
    plain = list(corpus().frames(16, epoch))
    labels = np.concatenate([batch.labels for batch in plain]).tolist()
    assert sorted(labels) == sorted(FRAMES)
    np.testing.assert_array_equal(
        np.concatenate([batch.features for batch in plain]), [FRAMES[label] for label in labels]
    )
    spliced = list(outputs("splice-feats", "--left-context=2", "--right-context=1", "ark:feats").values())
    flat, windows = (next(corpus().frames(99, epoch, context=(2, 1), flatten=flatten)) for flatten in (True, False))
    np.testing.assert_array_equal(flat.features, [spliced[label // 100][label % 100] for label in labels])
    np.testing.assert_array_equal(windows.features, flat.features.reshape(-1, 4, 2))


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        (LABELS | {"u001": [1, 2]}, "key u001 has 3 frames .* 2 frames as in ark:ali"),
        (LABELS | {"extra": [1]}, "key extra is not in ark:feats"),
        ({"u000": LABELS["u000"]}, "key u001 is not in ark:ali"),
    ],
)
def test_a_mismatch_is_an_error(labels, message):
    with pytest.raises(BridgeError, match=message):
        corpus(labels)
