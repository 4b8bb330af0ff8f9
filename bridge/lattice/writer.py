"""A lattice as the bytes of Kaldi's Lattice or CompactLattice."""

import struct
from typing import Any

import numpy as np

from bridge.arrays import Array
from bridge.compiled.kernels import inline, kernel
from bridge.kaldi.encoding import Encoded
from bridge.kaldi.fst import MAGIC
from bridge.lattice.lattice import FINAL, Lattice

ARC_TYPES = ("lattice4", "compactlattice44")
"""OpenFst's names for the arcs of a Lattice and of a CompactLattice."""
_VECTOR_VERSION = 2
_EXPANDED_AND_MUTABLE = 3


def encode_lattice(lattice: Lattice, *, compact: bool, binary: bool) -> Encoded:
    """A lattice as a record of a table. Unless it is `compact`, no arc may have more than one transition-id."""
    if not binary:
        return _text(lattice, compact)
    states, finals = lattice.state_count - 1, int(np.count_nonzero(lattice.arcs["label"] == FINAL))
    arcs = len(lattice.arcs) - finals
    symbols = int(lattice.arcs["length"].sum(dtype=np.int64))
    words = np.empty(4 * states + 5 * arcs + (states + arcs + symbols if compact else 0), "<i4")
    write_states(lattice, compact, words, words.view("<f4"))
    head = MAGIC + b"".join(struct.pack("<i", len(name)) + name.encode() for name in ("vector", ARC_TYPES[compact]))
    head += struct.pack("<iiQqqq", _VECTOR_VERSION, 0, _EXPANDED_AND_MUTABLE, 0, states, 0)
    return Encoded(head, [words.data.cast("B")], 1)


def lattice_bytes(lattice: Lattice) -> bytes:
    """A binary CompactLattice, whole."""
    encoded = encode_lattice(lattice, compact=True, binary=True)
    return b"".join([encoded.head, *encoded.parts])


@kernel
def write_states(lattice: Lattice, compact: bool, words: Array, floats: Array) -> None:
    """Fill `words`, whose memory `floats` shares, with each state's final weight, number of arcs, and arcs."""
    end = 0
    for state in range(len(lattice.first_arc) - 2):
        arcs, finals = lattice.arcs[lattice.first_arc[state] : lattice.first_arc[state + 1]], 0
        for arc in arcs:
            if arc.label == FINAL:
                end, finals = _write_weight(lattice, arc, compact, words, floats, end), 1
        if not finals:
            floats[end], floats[end + 1], words[end + 2] = np.inf, np.inf, 0
            end += 2 + compact
        words[end], words[end + 1] = len(arcs) - finals, 0
        end += 2
        for arc in arcs:
            if arc.label != FINAL:
                words[end] = arc.label if compact else lattice.symbols[arc.string] if arc.length else 0
                words[end + 1] = arc.label
                end = _write_weight(lattice, arc, compact, words, floats, end + 2) + 1
                words[end - 1] = arc.next


@inline
def _write_weight(lattice: Lattice, arc: Any, compact: bool, words: Array, floats: Array, start: int) -> int:
    floats[start], floats[start + 1] = arc.graph, arc.acoustic
    if not compact:
        return start + 2
    words[start + 2] = arc.length
    for offset in range(arc.length):
        words[start + 3 + offset] = lattice.symbols[arc.string + offset]
    return int(start + 3 + arc.length)


def _text(lattice: Lattice, compact: bool) -> Encoded:
    """A lattice in text form.

    As OpenFst prints it: a state's arcs and then its final weight, with a weight left out if it is nothing.
    """
    symbols, bounds, lines = list(map(str, lattice.symbols.tolist())), lattice.first_arc.tolist(), []
    for state in range(lattice.state_count - 1):
        arcs = sorted(lattice.arcs[bounds[state] : bounds[state + 1]].tolist(), key=lambda arc: arc[0] == FINAL)
        for label, target, graph, acoustic, start, length in arcs:
            string = "_".join(symbols[start : start + length])
            fields = [] if label == FINAL else [target, label] if compact else [target, string or 0, label]
            if graph or acoustic or (compact and string):
                fields.append(f"{graph:.6g},{acoustic:.6g},{string}" if compact else f"{graph:.6g},{acoustic:.6g}")
            lines.append("\t".join(map(str, [state, *fields])))
    text = "\n".join([*lines, "", ""]).encode()
    # Kaldi takes a text lattice that ends with any whole line; it does not take half a weight.
    last_weight = text.rfind(b"\t", 0, max(text.rfind(b","), 0))
    return Encoded(b"\n", [text], len(text) - text.find(b",", max(last_weight, 0)) - 1)
