"""Reading Kaldi's lattices, and their best paths and consensus, against Kaldi's programs."""

import io
from pathlib import Path

import numpy as np
import pytest

from bridge.errors import InputError
from bridge.kaldi.objects import ObjectReader
from bridge.kaldi.records import read_key
from bridge.lattice.consensus import consensus
from bridge.lattice.paths import CheapestPaths, path_alignment, path_words
from bridge.lattice.reader import read_lattice

from support import run


class Trickle(io.BytesIO):
    def readinto(self, buffer):
        return super().readinto(memoryview(buffer)[:7])


def random_lattices(seed):
    """Kaldi's bytes. The states are in no order, and some arcs have no word."""
    rng, text = np.random.default_rng(seed), ""
    for key in range(25):
        names = [0, *1 + rng.permutation(rng.integers(1, 12))]
        text += f"u{key}\n"
        for at, state in enumerate(names[:-1]):
            for step in {1, *rng.integers(1, min(len(names) - at, 4), size=3)}:
                for word in rng.choice(6, rng.integers(1, 3), replace=False):
                    string = "_".join(map(str, rng.integers(1, 9, step)))
                    text += f"{state} {names[at + step]} {word} {rng.uniform(0, 3):.4f},{rng.normal():.4f},{string}\n"
        text += f"{names[-1]} 0.5,0.25,7\n\n"
    run("lattice-copy", "ark:-", "ark:lattices", input=text)
    return Path("lattices").read_bytes()


def read(stream):
    reader = ObjectReader(io.BufferedReader(stream))
    while key := read_key(reader):
        lattice = read_lattice(reader)
        yield key, lattice, lattice.arcs["graph"].astype(float) + lattice.arcs["acoustic"]


def table(name):
    return {key: list(map(int, ids)) for key, *ids in map(str.split, Path(name).read_text().splitlines())}


@pytest.mark.parametrize("seed", range(3))
def test_best_paths_are_kaldis_however_the_bytes_arrive(seed):
    content = random_lattices(seed)
    run("lattice-best-path", "ark:lattices", "ark,t:words", "ark,t:alignments")
    paths = {key: (lattice, CheapestPaths(lattice, costs).best) for key, lattice, costs in read(Trickle(content))}
    assert {key: path_words(*path) for key, path in paths.items()} == table("words")
    assert {key: path_alignment(*path).tolist() for key, path in paths.items()} == table("alignments")


@pytest.mark.parametrize("seed", range(3))
def test_consensus_words_and_confidences_are_kaldis(seed):
    content = random_lattices(seed)
    ctm = run("lattice-to-ctm-conf", "--confidence-digits=4", "ark:lattices", "-").stdout
    theirs = [(fields[0], int(fields[4]), float(fields[5])) for fields in map(str.split, ctm.splitlines())]
    ours = []
    for key, lattice, costs in read(io.BytesIO(content)):
        for found in consensus(lattice, costs):
            assert path_words(lattice, found.path)[found.position] == found.word
            ours.append((key, found.word, found.confidence))
    assert [entry[:2] for entry in ours] == [entry[:2] for entry in theirs]
    np.testing.assert_allclose([entry[2] for entry in ours], [entry[2] for entry in theirs], atol=0.01)


@pytest.mark.filterwarnings("ignore:invalid value")
def test_cut_or_damaged_lattices_are_errors_or_still_whole():
    content, rng, errors = random_lattices(0)[:4000], np.random.default_rng(0), 0
    for _ in range(300):
        damaged = bytearray(content)
        damaged[rng.integers(1000)] = rng.choice([0, 1, 127, 255])
        try:
            for _, lattice, _ in read(io.BytesIO(damaged)):
                sources = np.repeat(np.arange(lattice.state_count), np.diff(lattice.first_arc))
                assert (sources < lattice.arcs["next"]).all()
                assert (lattice.arcs["next"] < lattice.state_count).all()
        except InputError:
            errors += 1
    assert errors > 200
