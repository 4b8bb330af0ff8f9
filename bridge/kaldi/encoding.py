"""Turn matrices, vectors and alignments into Kaldi's bytes. The only module that imports kaldi-io."""

import contextlib
import io
import itertools
import os
import struct
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from bridge.arrays import Array
from bridge.errors import InputError
from bridge.kaldi.objects import SIZED_INTEGER

# Importing kaldi-io rewrites PATH and KALDI_ROOT, and prints a banner.
_environment = {name: os.environ.get(name) for name in ("PATH", "KALDI_ROOT")}
with contextlib.redirect_stderr(io.StringIO()):
    import kaldi_io
for _name, _value in _environment.items():
    if _value is None:
        os.environ.pop(_name, None)
    else:
        os.environ[_name] = _value

_TEXT_END = b"]\n"


class _Parts(list[bytes]):
    """Collects what kaldi-io writes."""

    mode = "wb"
    write = list.append


class Encoded(NamedTuple):
    """An object as a short head and the rest."""

    head: bytes
    parts: Iterable[bytes | memoryview]
    essential_bytes: int
    """How much of its end to leave off so that Kaldi refuses it."""


def encode(array: Array, *, binary: bool) -> Encoded:
    """A matrix or a vector. float64 is kept; all else becomes float32."""
    array = np.asarray(array)
    if array.ndim not in (1, 2):
        raise InputError(f"expected a matrix or a vector, got shape {array.shape}")
    array = array.astype(np.float64 if array.dtype == np.float64 else np.float32, copy=False)
    if not array.size:
        array = array.reshape((0,) * array.ndim)
    if not binary:
        return Encoded(b" [", [_text(array) + _TEXT_END if array.size else b" " + _TEXT_END], len(_TEXT_END))
    parts = _Parts()
    (kaldi_io.write_mat if array.ndim == 2 else kaldi_io.write_vec_flt)(parts, array)
    *head, data = (part for part in parts if part)
    return Encoded(b"".join(head), [data], 1)


def encode_rows(shape: tuple[int, int], blocks: Iterable[Array], *, binary: bool) -> Encoded:
    """A float32 matrix that arrives in contiguous blocks of rows. kaldi-io would need it whole, and copy it."""
    if not binary:
        return Encoded(b" [", itertools.chain(map(_text, blocks), [_TEXT_END]), len(_TEXT_END))
    head = b"\0BFM " + struct.pack("<bibi", 4, shape[0], 4, shape[1])
    return Encoded(head, (block.data.cast("B") for block in blocks), 1)


def encode_real(value: float, *, binary: bool) -> Encoded:
    """A table's single float32, such as an utterance's score."""
    return Encoded(b"\0B", [struct.pack("<bf", 4, value)], 1) if binary else Encoded(b"", [b"%.7g \n" % value], 0)


def encode_integers(values: Array, *, binary: bool) -> Encoded:
    """A table's vector of integers, such as words or an alignment. In text, Kaldi takes any part for the whole."""
    if not binary:
        return Encoded(b"", [b"".join(b"%d " % value for value in values.tolist()) + b"\n"], 0)
    items = np.empty(1 + len(values), SIZED_INTEGER)
    items["size"], items["value"][0], items["value"][1:] = 4, len(values), values
    return Encoded(b"\0B", [items.tobytes()], 1)


def _text(array: Array) -> bytes:
    # Floats get Kaldi's 7 digits; doubles get enough to be read back exactly.
    number = b"%.17g " if array.dtype == np.float64 else b"%.7g "
    line = (b"\n  " if array.ndim == 2 else b" ") + number * array.shape[-1]
    return b"".join(line % tuple(row.tolist()) for row in np.atleast_2d(array))
