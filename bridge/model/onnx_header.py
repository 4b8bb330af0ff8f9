"""Read an ONNX file's metadata and external data names without onnx, and without loading its weights.

A client needs these to name a model, and must stay small. So this walks protobuf's wire format and
seeks past everything else. The numbers are field numbers in onnx.proto.
"""

import hashlib
import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import IO

from bridge.errors import InputError
from bridge.kaldi.text import to_text

DESCRIPTION_KEY = "kaldi_bridge.description"
SEAL_KEY = "kaldi_bridge.seal"

_GRAPH = 7
_MAX_DEPTH = 100
_CHILDREN = {
    "model": {_GRAPH: "graph", 14: "metadata", 25: "function"},
    "function": {7: "node"},
    "graph": {1: "node", 5: "tensor", 15: "sparse"},
    "node": {5: "attribute"},
    "attribute": {5: "tensor", 6: "graph", 10: "tensor", 11: "graph", 22: "sparse", 23: "sparse"},
    "sparse": {1: "tensor", 2: "tensor"},
    "tensor": {13: "external"},
}
_DAMAGED = "expected a Kaldi network or an ONNX model, found neither (is the file cut short?)"


@dataclass
class OnnxHeader:
    """An ONNX file's metadata, the names of its data files, and where its graph lies."""

    metadata: dict[str, str] = field(default_factory=dict)
    data_files: set[str] = field(default_factory=set)
    graph_spans: list[tuple[int, int]] = field(default_factory=list)


def read_onnx_header(file: IO[bytes]) -> OnnxHeader:
    """Walk `file`, which must be a whole ONNX model."""
    header = OnnxHeader()
    _walk(file, "model", 0, file.seek(0, os.SEEK_END), header, 0)
    if not header.graph_spans:
        raise InputError(_DAMAGED)
    return header


def seal(file: IO[bytes], header: OnnxHeader) -> str:
    """A digest of the graph and its description. It stops matching when another tool edits either."""
    digest = hashlib.sha256(header.metadata[DESCRIPTION_KEY].encode(errors="surrogateescape"))
    for start, end in header.graph_spans:
        file.seek(start)
        for at in range(start, end, 1 << 20):
            digest.update(file.read(min(1 << 20, end - at)))
    return digest.hexdigest()


def _walk(file: IO[bytes], kind: str, start: int, end: int, header: OnnxHeader, depth: int) -> None:
    if depth > _MAX_DEPTH:
        raise InputError(_DAMAGED)
    for number, first, last in _fields(file, start, end):
        child = _CHILDREN[kind].get(number)
        if (kind, number) == ("model", _GRAPH):
            header.graph_spans.append((first, last))
        if child in ("metadata", "external"):
            pair = {n: to_text(file.read(b - a)) for n, a, b in _fields(file, first, last)}
            if child == "metadata":
                header.metadata[pair.get(1, "")] = pair.get(2, "")
            elif pair.get(1) == "location":
                header.data_files.add(pair.get(2, ""))
        elif child:
            _walk(file, child, first, last, header, depth + 1)


def _fields(file: IO[bytes], at: int, end: int) -> Iterator[tuple[int, int, int]]:
    """The number, start and end of each length-delimited field, with `file` at its start."""
    while at < end:
        file.seek(at)
        number, wire_type = divmod(_varint(file), 8)
        if not number or wire_type not in (0, 1, 2, 5):
            raise InputError(_DAMAGED)
        value = _varint(file) if wire_type in (0, 2) else 0
        start = file.tell()
        at = start + {0: 0, 1: 8, 2: value, 5: 4}[wire_type]
        if at > end:
            raise InputError(_DAMAGED)
        if wire_type == 2:
            yield number, start, at


def _varint(file: IO[bytes]) -> int:
    value = 0
    for shift in range(0, 70, 7):
        if not (byte := file.read(1)):
            break
        value |= (byte[0] & 0x7F) << shift
        if byte[0] < 0x80:
            return value
    raise InputError(_DAMAGED)
