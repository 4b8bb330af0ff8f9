"""Read Kaldi's lattices: compact or not, binary or text."""

import gzip
import io
import struct
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import cast

import numpy as np

from bridge.arrays import Array
from bridge.compiled.kernels import inline, kernel, signed
from bridge.errors import InputError, error_context
from bridge.kaldi.fst import read_types, running_total, text_lines
from bridge.kaldi.objects import ObjectReader
from bridge.kaldi.records import read_key
from bridge.kaldi.text import to_text
from bridge.lattice.lattice import ARC, FINAL, Lattice
from bridge.lattice.writer import ARC_TYPES

_BUFFER_BYTES = 1 << 16
_HEADER_END = struct.Struct("<iiQqqq")


def read_gzipped(path: Path) -> Iterator[tuple[str, Lattice]]:
    """The keys and lattices of a lat.JOB.gz."""
    with error_context(str(path)), gzip.open(path) as file:
        reader = ObjectReader(io.BufferedReader(cast(io.RawIOBase, file), _BUFFER_BYTES))
        try:
            while (key := read_key(reader)) is not None:
                with error_context(f"key {key}"):
                    lattice = read_lattice(reader)
                yield key, lattice
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            raise InputError(f"expected a whole gzip file: {error}") from None


def read_lattice(reader: ObjectReader) -> Lattice:
    """The lattice that follows a key. Nothing beyond it is waited for, so a program may answer one with another."""
    lattice, start = _read_text(reader) if reader.stream.peek(1)[:1].isspace() else _read_binary(reader)
    labels, targets, last = lattice.arcs["label"], lattice.arcs["next"], lattice.state_count - 1
    if targets.max(initial=0) > last or labels.min(initial=0) < FINAL or ((labels == FINAL) != (targets == last)).any():
        raise InputError("a lattice has an arc with a negative label, or to a state that it lacks")
    if not min(lattice.arcs[name].min(initial=0) > -np.inf for name in ("graph", "acoustic")):
        raise InputError("a lattice has a cost that is not a number")
    return sort_states(lattice, start) if start >= 0 else Lattice.allocate(2, 0, lattice.symbols)


def _read_binary(reader: ObjectReader) -> tuple[Lattice, int]:
    """A lattice in the file's order of states, and its start. Its symbols are all of the file's words."""
    fst_type, arc_type = read_types(reader)
    if fst_type != "vector" or arc_type not in ARC_TYPES:
        raise InputError(f"expected a lattice, found a {fst_type} FST with {arc_type} arcs")
    _, flags, _, start, states, _ = _HEADER_END.unpack(reader.read(_HEADER_END.size))
    if flags or states < 0 or not -1 <= start < states:
        raise InputError("the header of a lattice is damaged")
    compact, progress, data = ARC_TYPES.index(arc_type), np.zeros(3, np.int64), bytearray()
    while progress[0] < states:
        if not (ahead := reader.stream.peek(1)):
            raise InputError("the data is cut short: expected the rest of a lattice")
        data += ahead
        _measure(np.frombuffer(data, "<i4", len(data) // 4), compact, states, progress)
        reader.read(len(ahead) - (len(data) - 4 * int(progress[1]) if progress[0] == states else 0))
    words = np.frombuffer(data, "<i4", progress[1]).copy()
    lattice = Lattice.allocate(states + 1, int(progress[2]), words)
    _read_states(words.view("<f4"), compact, lattice)
    return lattice, start


def _read_text(reader: ObjectReader) -> tuple[Lattice, int]:
    """Like `_read_binary`. A line is `FROM TO [ILABEL] WORD [WEIGHT]`, or `STATE [WEIGHT]` for a final one."""
    symbols: list[int] = []
    rows = []
    try:
        for fields in text_lines(reader):
            graph, acoustic, *string = fields.pop().split(b",") if b"," in fields[-1] else (b"0", b"0")
            source, *numbers = map(int, fields)
            ids = [*filter(None, numbers[1:-1]), *map(int, filter(None, b"".join(string).split(b"_")))]
            if len(numbers) not in (0, 2, 3) or len(string) > 1 or min([source, *numbers]) < 0:
                raise ValueError
            label, target = (numbers[-1], numbers[0]) if numbers else (FINAL, source)
            rows.append((source, (label, target, float(graph), float(acoustic), len(symbols), len(ids))))
            symbols += ids
        with np.errstate(over="ignore"):
            arcs, strings = np.array([arc for _, arc in rows], ARC), np.array(symbols, np.int32)
        named = np.append(np.array([source for source, _ in rows], np.uint32), arcs["next"])
    except (ValueError, OverflowError):
        line = to_text(b" ".join(fields))[:60]
        raise InputError(f"expected a lattice's arcs and final states, found {line!r}") from None
    states, numbered = np.unique(named, return_inverse=True)
    sources, targets = numbered.reshape(2, -1)
    arcs["next"] = np.where(arcs["label"] == FINAL, len(states), targets)
    first_arc = running_total(np.bincount(sources, minlength=len(states) + 1)).astype(np.uint32)
    return Lattice(first_arc, arcs[np.argsort(sources, kind="stable")], strings), int(sources[0]) if rows else -1


def sort_states(lattice: Lattice, start: int) -> Lattice:
    """Number the states from `start` in topological order, as OpenFst does, since that order decides ties."""
    last, counts = lattice.state_count - 1, np.diff(lattice.first_arc).astype(np.int64)
    if not start and (lattice.sources() < lattice.arcs["next"]).all():
        return lattice
    finished, stack, taken = np.zeros((3, last + 1), np.int64)
    if (size := _finish_states(lattice, start, stack, taken, finished)) < 0:
        raise InputError("a lattice has a cycle")
    order = np.append(finished[:size][::-1], last)
    numbers = np.zeros(last + 1, np.uint32)
    numbers[order] = np.arange(len(order))
    first_arc = running_total(counts[order])
    arcs = lattice.arcs[np.arange(first_arc[-1]) + np.repeat(lattice.first_arc[order] - first_arc[:-1], counts[order])]
    arcs["next"] = numbers[arcs["next"]]
    return Lattice(first_arc.astype(np.uint32), arcs, lattice.symbols)


@inline
def _after_weight(words: Array, compact: int, at: int) -> int:
    """Where a weight ends: it is two costs, and if `compact` a length and that many transition-ids.

    The result is past `words` if the weight is cut.
    """
    if not compact:
        return at + 2
    return at + 3 + signed(np.uint32(words[at + 2])) if at + 3 <= len(words) else len(words) + 1


@kernel
def _measure(words: Array, compact: int, states: int, progress: Array) -> None:
    """Go on counting in `progress` the whole states that `words` hold, their words and their arcs."""
    while progress[0] < states:
        at = _after_weight(words, compact, progress[1]) + 2
        if at > len(words):
            return
        arcs = signed(np.uint32(words[at - 2]))
        for _ in range(arcs):
            at = _after_weight(words, compact, at + 2) + 1
            if at > len(words):
                return
        progress[2] += arcs + (words[progress[1]] != 0x7F800000)  # the bits of inf, for a state that is not final
        progress[0], progress[1] = progress[0] + 1, at


@kernel
def _read_states(floats: Array, compact: int, lattice: Lattice) -> None:
    """Fill `lattice`, whose symbols are the measured words, which `floats` also are."""
    words, last, at, count = lattice.symbols, len(lattice.first_arc) - 2, 0, 0
    for state in range(last):
        if floats[at] != np.inf:
            _read_arc(floats, compact, lattice, count, at, FINAL, last)
            count += 1
        at = _after_weight(words, compact, at) + 2
        for _ in range(words[at - 2]):
            end = _after_weight(words, compact, at + 2)
            _read_arc(floats, compact, lattice, count, at + 2, words[at + 1], words[end])
            if not compact:
                lattice.arcs[count].string, lattice.arcs[count].length = at, words[at] != 0
            at, count = end + 1, count + 1
        lattice.first_arc[state + 1] = count
    lattice.first_arc[last + 1] = count


@inline
def _read_arc(floats: Array, compact: int, lattice: Lattice, index: int, weight: int, label: int, target: int) -> None:
    arc = lattice.arcs[index]
    arc.label, arc.next, arc.graph, arc.acoustic = label, target, floats[weight], floats[weight + 1]
    arc.string, arc.length = weight + 2 + compact, lattice.symbols[weight + 2] if compact else 0


@kernel
def _finish_states(lattice: Lattice, start: int, stack: Array, taken: Array, finished: Array) -> int:
    """List the states but the last as a depth-first walk leaves them. Returns their count; -1 for a cycle.

    `taken` is 0 for a state that is new, -1 for one that is finished, and else 1 more than the arcs followed from it.
    """
    stack[0], taken[start], taken[-1], depth, size = start, 1, -1, 1, 0
    while depth:
        state = stack[depth - 1]
        arc = lattice.first_arc[state] + taken[state] - 1
        if arc == lattice.first_arc[state + 1]:
            finished[size], taken[state], size, depth = state, -1, size + 1, depth - 1
            continue
        target = lattice.arcs[arc].next
        taken[state] += 1
        if taken[target] > 0:
            return -1
        if not taken[target]:
            stack[depth], taken[target], depth = target, 1, depth + 1
    return size
