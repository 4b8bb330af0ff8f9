"""Read OpenFst's FSTs with standard arcs, as flat arrays."""

import re
import struct
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from bridge.arrays import Array
from bridge.errors import InputError, UnsupportedGraphError
from bridge.kaldi.ngram_fst import START, read_ngrams
from bridge.kaldi.objects import ObjectReader
from bridge.kaldi.symbols import SymbolTable, read_binary_symbols, read_string
from bridge.kaldi.text import to_text

MAGIC = struct.pack("<i", 2125659606)
ARC = np.dtype([("ilabel", "<i4"), ("olabel", "<i4"), ("weight", "<f4"), ("next", "<i4")])

_CONST_STATE = np.dtype([("final", "<f4"), ("first", "<u4"), ("arcs", "<u4"), ("epsilons", "<u4", 2)])
_VECTOR_STATE = np.dtype([("final", "<f4"), ("arcs", "<i8")])
_ADD_ON_MAGIC = struct.pack("<i", 446681434)
_HAS_INPUT_SYMBOLS, _HAS_OUTPUT_SYMBOLS, _IS_ALIGNED = 1, 2, 4
_ALIGNMENT_BYTES = 16
_OLDEST_VERSION = {"const": 1, "vector": 2, "ngram": 4, "olabel_lookahead": 1}
_UNKNOWN_COUNT = -1
_NO_WORDS = SymbolTable.of([], [])


class Fst(NamedTuple):
    """A weighted transducer. The arcs of state s are `arcs[first_arc[s]:first_arc[s + 1]]`."""

    start: int
    """-1 if there is none."""
    finals: Array
    """[states] float32; inf for a state that is not final."""
    first_arc: Array
    """[states + 1] int64."""
    arcs: Array
    """[arcs] of ARC."""

    def sources(self) -> Array:
        """[arcs] int32: the state that each arc leaves."""
        return np.repeat(np.arange(len(self.finals), dtype=np.int32), np.diff(self.first_arc))


class Reachability(NamedTuple):
    """For each state of an olabel_lookahead FST, the output labels that can come next. Its lengths are unchecked."""

    final_label: int
    """It stands for reaching a final state first."""
    sets: Array
    """int32. For each state: its number of ranges, in two values; each range's first label and end; one spare value."""


class FstFile(NamedTuple):
    """An FST, with what else its file holds."""

    fst: Fst
    words: SymbolTable
    """Its output symbols; empty if it has none."""
    reachability: Reachability | None = None


def read_fst(reader: ObjectReader) -> Fst:
    """The const or vector FST at the reader's position, or one in the text form of Kaldi's tables.

    Its indices are checked.
    """
    is_text = reader.stream.peek(1)[:1].isspace()
    fst = _read_text(reader) if is_text else _read_binary(reader, ("const", "vector"), keep_words=False).fst
    _validate(fst)
    return fst


def read_graph_file(reader: ObjectReader) -> FstFile:
    """Like `read_fst`, with the words that the file holds."""
    if reader.stream.peek(1)[:1].isspace():
        return FstFile(read_fst(reader), _NO_WORDS)
    file = _read_binary(reader, ("const", "vector"), keep_words=True)
    _validate(file.fst)
    return file


def read_fst_file(reader: ObjectReader, *, keep_words: bool) -> FstFile:
    """Like `read_fst`, for a lookahead graph's files, which may also be ngram or olabel_lookahead FSTs."""
    file = _read_binary(reader, tuple(_OLDEST_VERSION), keep_words=keep_words)
    _validate(file.fst)
    return file


def read_own_words(reader: ObjectReader) -> SymbolTable:
    """The output symbols in the header of an FST of any type; empty if it has none."""
    if reader.stream.peek(len(MAGIC))[: len(MAGIC)] != MAGIC:
        return _NO_WORDS
    read_types(reader)
    return _read_symbols(reader, struct.unpack("<4xi32x", reader.read(40))[0], keep_words=True)


def read_types(reader: ObjectReader) -> tuple[str, str]:
    """The start of a binary FST: the names of its own type and of its arcs'."""
    if (magic := bytes(reader.read(4))) != MAGIC:
        raise InputError(f"expected a binary FST, as fstcompile writes; found {magic!r}")
    return _type_name(reader), _type_name(reader)


def _read_symbols(reader: ObjectReader, flags: int, *, keep_words: bool) -> SymbolTable:
    if flags & _HAS_INPUT_SYMBOLS:
        read_binary_symbols(reader, keep=False)
    return read_binary_symbols(reader, keep=keep_words) if flags & _HAS_OUTPUT_SYMBOLS else _NO_WORDS


def _read_binary(reader: ObjectReader, types: tuple[str, ...], *, keep_words: bool) -> FstFile:
    fst_type, arc_type = read_types(reader)
    if arc_type != "standard":
        raise InputError(f"expected an FST with standard arcs, found {arc_type} arcs")
    if fst_type not in types:
        raise UnsupportedGraphError(f"its FST type is {fst_type}, not {' or '.join(types)}")
    version, flags, _, start, states, arcs = struct.unpack("<iiQqqq", reader.read(40))
    if version < _OLDEST_VERSION[fst_type] or states < (0 if fst_type == "const" else _UNKNOWN_COUNT):
        raise InputError(f"its header is damaged: it claims version {version} and {states} states")
    words = _read_symbols(reader, flags, keep_words=keep_words)
    if fst_type == "olabel_lookahead":
        return _read_lookahead(reader, keep_words=keep_words)
    if fst_type == "ngram":
        return FstFile(_read_ngram(reader), words)
    if fst_type == "vector":
        return FstFile(_read_vector(reader, start, states), words)
    is_aligned = version == 1 or bool(flags & _IS_ALIGNED)
    table = _read_records(reader, _CONST_STATE, states, is_aligned)
    first_arc = running_total(table["arcs"])
    if first_arc[-1] != arcs or (first_arc[:-1] != table["first"]).any():
        raise InputError(f"it is damaged: its states do not add up to the {arcs} arcs that its header claims")
    return FstFile(Fst(start, table["final"].copy(), first_arc, _read_records(reader, ARC, arcs, is_aligned)), words)


def _read_lookahead(reader: ObjectReader, *, keep_words: bool) -> FstFile:
    """A const FST, and then the labels that each of its states can reach."""
    if reader.read(4) != _ADD_ON_MAGIC:
        raise InputError("it is damaged: expected the FST that its lookahead is for")
    file = _read_binary(reader, ("const",), keep_words=keep_words)
    # It has an addition; none for input labels; one for output labels; which says that it is not for input labels.
    if reader.read(4) != bytes([True, False, True, False]):
        raise InputError("it is damaged: expected the lookahead for its output labels")
    if reader.read(1) != b"\0":  # pairs of old and new labels, which the grammar has had applied already
        reader.read(8 * int.from_bytes(reader.read(8), "little"))
    final_label, states = struct.unpack("<iq", reader.read(12))
    if states != len(file.fst.finals):
        raise InputError(f"it is damaged: it has {len(file.fst.finals)} states, but a lookahead for {states}")
    rest = reader.stream.read()
    return file._replace(reachability=Reachability(final_label, np.frombuffer(rest, "<i4", len(rest) // 4)))


def _read_ngram(reader: ObjectReader) -> Fst:
    ngrams = read_ngrams(reader)
    arcs = np.empty(len(ngrams.words), ARC)
    arcs["ilabel"] = arcs["olabel"] = ngrams.words
    arcs["weight"], arcs["next"] = ngrams.weights, ngrams.targets
    return Fst(START, ngrams.finals, running_total(ngrams.arc_counts), arcs)


def _read_vector(reader: ObjectReader, start: int, states: int) -> Fst:
    """An FST that was written to a pipe may not know its size, and then runs to the end of the data."""
    heads, arcs, read = bytearray(), bytearray(), reader.read
    while len(heads) < states * _VECTOR_STATE.itemsize or (states == _UNKNOWN_COUNT and reader.stream.peek(1)):
        heads += (head := read(_VECTOR_STATE.itemsize))
        arcs += read(int.from_bytes(head[4:], "little") * ARC.itemsize)
    table = np.frombuffer(heads, _VECTOR_STATE)
    return Fst(start, table["final"].copy(), running_total(table["arcs"]), np.frombuffer(arcs, ARC))


def _read_records(reader: ObjectReader, dtype: np.dtype[np.void], count: int, is_aligned: bool) -> Array:
    if is_aligned:
        reader.read(-reader.stream.tell() % _ALIGNMENT_BYTES)
    return np.frombuffer(reader.read(count * dtype.itemsize), dtype)


def _type_name(reader: ObjectReader) -> str:
    if not re.fullmatch(rb"\w{1,64}", name := read_string(reader)):
        raise InputError(f"its header is damaged: expected the name of a type, found {name[:20]!r}")
    return name.decode()


def _read_text(reader: ObjectReader) -> Fst:
    """States are numbered in order of appearance, so that a large id costs no memory."""
    states: dict[int, int] = {}
    finals: dict[int, float] = {}
    sources, arcs = [], []
    for fields in text_lines(reader):
        try:
            source = states.setdefault(int(fields[0]), len(states))
            weight = float(fields[-1]) if len(fields) in (2, 5) else 0.0
            if len(fields) <= 2:
                finals[source] = weight
                continue
            target, ilabel, olabel = np.array(fields[1:-1] if len(fields) == 5 else fields[1:], np.int32).tolist()
        except (ValueError, OverflowError):
            line = to_text(b" ".join(fields))[:60]
            raise InputError(f"expected `FROM TO ILABEL OLABEL [WEIGHT]` or `STATE [WEIGHT]`, found {line!r}") from None
        sources.append(source)
        arcs.append((ilabel, olabel, weight, states.setdefault(target, len(states))))
    with np.errstate(over="ignore"):
        return Fst(
            0 if states else -1,
            np.array([finals.get(state, np.inf) for state in range(len(states))], np.float32),
            running_total(np.bincount(np.array(sources, np.int64), minlength=len(states))),
            np.array(arcs, ARC)[np.argsort(sources, kind="stable")],
        )


def text_lines(reader: ObjectReader) -> Iterator[list[bytes]]:
    """The lines after the key's own, up to the blank one that ends the FST."""
    if reader.stream.readline().strip():
        raise InputError("expected a binary FST, or a text one that starts on a new line")
    while fields := reader.stream.readline().split():
        yield fields


def running_total(counts: Array) -> Array:
    """Where each of some runs of those lengths begins, and the last ends."""
    return np.concatenate([[0], np.cumsum(counts, dtype=np.int64)])


def _validate(fst: Fst) -> None:
    states, arcs = len(fst.finals), fst.arcs
    if not -1 <= fst.start < states:
        raise InputError(f"it is damaged: it starts in state {fst.start}, but has {states} states")
    if not 0 <= arcs["next"].min(initial=0) <= arcs["next"].max(initial=0) < max(states, 1):
        raise InputError(f"it is damaged: an arc leads outside its {states} states")
    if min(arcs["ilabel"].min(initial=0), arcs["olabel"].min(initial=0)) < 0:
        raise InputError("it is damaged: an arc has a negative label")
