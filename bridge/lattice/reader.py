"""Read an archive of Kaldi's binary CompactLattices."""

import io
import struct

import numpy as np

from bridge.arrays import Array
from bridge.compiled.kernels import inline, kernel, signed
from bridge.errors import InputError
from bridge.kaldi.text import to_text
from bridge.lattice.lattice import FINAL, Lattice
from bridge.lattice.writer import header_start

_READ_BYTES = 1 << 20
_HEADER_END = struct.Struct("<iiQqqq")


class LatticeReader:
    """Reads no further than it must, so the stream may be a program that answers each lattice with another."""

    def __init__(self, stream: io.BufferedIOBase) -> None:
        self._stream, self._buffer = stream, bytearray()

    def text_until(self, end: bytes) -> str | None:
        """The text before the next `end`, such as the space after a key. None at the end of the stream."""
        while (found := self._buffer.find(end)) < 0:
            if not self._fill():
                return None
        return to_text(self._take(found + len(end))[:found])

    def lattice(self) -> Lattice:
        """The lattice that follows a key."""
        if self._take(len(expected := header_start(compact=True))) != expected:
            raise InputError("expected a binary CompactLattice")
        _, flags, _, start, states, _ = _HEADER_END.unpack(self._take(_HEADER_END.size))
        if flags or not -1 <= start < max(states, 0):
            raise InputError("the header of a lattice is damaged")
        progress = np.zeros(3, np.int64)
        while not _measure(np.frombuffer(self._buffer, "<i4", len(self._buffer) // 4), states, progress):
            self._require_more()
        words = np.frombuffer(self._take(4 * int(progress[1])), "<i4")
        given = Lattice.allocate(states + 1, int(progress[2]), words)
        _read_states(words.view("<f4"), given)
        if (given.arcs["next"] > states).any():
            raise InputError("a lattice has an arc to a state that it lacks")
        return _sorted(given, start) if start >= 0 else Lattice.allocate(2, 0, words)

    def _fill(self) -> bool:
        self._buffer += (data := self._stream.read1(_READ_BYTES))
        return bool(data)

    def _require_more(self) -> None:
        if not self._fill():
            raise InputError("the data is cut short: expected the rest of a lattice")

    def _take(self, size: int) -> bytes:
        while len(self._buffer) < size:
            self._require_more()
        data = bytes(self._buffer[:size])
        del self._buffer[:size]
        return data


def _sorted(lattice: Lattice, start: int) -> Lattice:
    """The states that `start` reaches, numbered from it in topological order, and then the last state."""
    last, counts = lattice.state_count - 1, np.diff(lattice.first_arc).astype(np.int64)
    order = np.empty(last, np.int64)
    if (size := _order(lattice, start, np.zeros(last + 1, np.int64), order)) < 0:
        raise InputError("a lattice has a cycle")
    order = np.append(order[:size], last)
    numbers = np.zeros(last + 1, np.uint32)
    numbers[order] = np.arange(len(order))
    first_arc = np.append(0, counts[order].cumsum())
    arcs = lattice.arcs[np.arange(first_arc[-1]) + np.repeat(lattice.first_arc[order] - first_arc[:-1], counts[order])]
    arcs["next"] = numbers[arcs["next"]]
    return Lattice(first_arc.astype(np.uint32), arcs, lattice.symbols)


@inline
def _after_weight(words: Array, at: int) -> int:
    """Where a weight ends: it is two costs, a length and that many transition-ids. Past `words`, if it is cut."""
    return at + 3 + signed(np.uint32(words[at + 2])) if at + 3 <= len(words) else len(words) + 1


@kernel
def _measure(words: Array, states: int, progress: Array) -> bool:
    """Whether `words` hold all the states. `progress` counts the whole states, their words and their arcs."""
    while progress[0] < states:
        at = _after_weight(words, progress[1]) + 2
        if at > len(words):
            return False
        arcs = signed(np.uint32(words[at - 2]))
        for _ in range(arcs):
            at = _after_weight(words, at + 2) + 1
            if at > len(words):
                return False
        progress[2] += arcs + (words[progress[1]] != 0x7F800000)  # the bits of inf, for a state that is not final
        progress[0], progress[1] = progress[0] + 1, at
    return True


@kernel
def _read_states(floats: Array, lattice: Lattice) -> None:
    """Fill `lattice`, whose symbols are the measured words, which `floats` also are."""
    words, last, at, count = lattice.symbols, len(lattice.first_arc) - 2, 0, 0
    for state in range(last):
        if floats[at] != np.inf:
            _read_arc(floats, lattice, count, at, FINAL, last)
            count += 1
        at = _after_weight(words, at) + 2
        for _ in range(words[at - 2]):
            end = _after_weight(words, at + 2)
            _read_arc(floats, lattice, count, at + 2, words[at], words[end])
            at, count = end + 1, count + 1
        lattice.first_arc[state + 1] = count
    lattice.first_arc[last + 1] = count


@inline
def _read_arc(floats: Array, lattice: Lattice, index: int, weight: int, label: int, target: int) -> None:
    arc = lattice.arcs[index]
    arc.label, arc.next, arc.graph, arc.acoustic = label, target, floats[weight], floats[weight + 1]
    arc.string, arc.length = weight + 3, lattice.symbols[weight + 2]


@kernel
def _order(lattice: Lattice, start: int, waiting: Array, order: Array) -> int:
    """Put the states that `start` reaches, but the last, in topological order. Returns their count; -1 for a cycle."""
    last, reached = len(order), 0
    for is_sorting in (False, True):
        # The first walk counts the arcs into each state, and the second takes a state once all of them are passed.
        order[0], done, size = start, 0, 1
        while done < size:
            for arc in lattice.arcs[lattice.first_arc[order[done]] : lattice.first_arc[order[done] + 1]]:
                if arc.next == start:
                    return -1
                waiting[arc.next] += -1 if is_sorting else 1
                if waiting[arc.next] == (0 if is_sorting else 1) and arc.next != last:
                    order[size], size = arc.next, size + 1
            done += 1
        if is_sorting and size < reached:
            return -1
        reached = size
    return reached
