"""Seeded graphs and scores for the demo's transition model, and decoders' results in comparable form."""

from pathlib import Path

import numpy as np

from bridge.kaldi.objects import open_object
from bridge.kaldi.transition_model import TransitionModel

from support import BRIDGE, DEMO, run

MODEL = DEMO / "system/exp/final.mdl"
GRAPH = DEMO / "system/graph/HCLG.fst"
OURS, KALDI = [BRIDGE, "latgen-faster-mapped"], ["latgen-faster-mapped"]
UNPRUNED = ["--beam=1e9", "--allow-partial"]

with open_object(MODEL) as _reader:
    TRANSITIONS = TransitionModel.read(_reader)


def random_graph(rng, states=12):
    """As text. It has negative weights, and chains of epsilons in no order that could help, but no cycle of them."""
    rank, lines = rng.permutation(states), []
    for source in range(states):
        for _ in range(rng.integers(1, 4)):
            ilabel = rng.integers(1, len(TRANSITIONS.pdfs))
            lines.append(f"{source} {rng.integers(states)} {ilabel} {_word(rng)} {rng.uniform(-1, 3):.4f}")
        for target in rng.integers(states, size=rng.integers(0, 3)):
            if rank[target] > rank[source]:
                lines.append(f"{source} {target} 0 {_word(rng)} {rng.uniform(-1, 2):.4f}")
        if rng.random() < 0.3:
            lines.append(f"{source} {rng.uniform(-1, 2):.4f}")
    return "\n".join(lines) + "\n"


def _word(rng):
    return rng.integers(1, 5) if rng.random() < 0.35 else 0


def random_scores(rng, frames):
    return 10 * rng.standard_normal((frames, TRANSITIONS.pdf_count), np.float32)


def compile_graph(text, path="graph.fst"):
    run("fstcompile", "-", path, input=text)
    return path


def decode(program, name, *arguments, **kwargs):
    """Leaves the lattices in `name`.lat. Returns the words and alignments, as text, and the log."""
    outputs = [f"ark:{name}.lat", f"ark,t:{name}.words", f"ark,t:{name}.ali"]
    log = run(*program, *arguments, *outputs, **kwargs).stderr
    return Path(f"{name}.words").read_text(), Path(f"{name}.ali").read_text(), log


def assert_kaldis_results(*arguments):
    """Returns our log."""
    *theirs, _ = decode(KALDI, "kaldi", *arguments)
    *ours, log = decode(OURS, "ours", *arguments)
    assert theirs[0]
    assert ours == theirs
    run("lattice-equivalent", "--delta=0.02", "--num-paths=10", "ark:kaldi.lat", "ark:ours.lat")
    return log


def arc_count(name):
    text = run("lattice-copy", f"ark:{name}.lat", "ark,t:-").stdout
    return sum(len(line.split()) > 2 for line in text.splitlines())
