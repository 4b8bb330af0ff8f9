"""Turn matrices and vectors into Kaldi's bytes. The only module that imports kaldi-io."""

import contextlib
import io
import itertools
import os
import struct
from collections.abc import Iterable

import numpy as np

from bridge.errors import InputError
from bridge.kaldi.objects import Array

# Importing kaldi-io rewrites PATH and KALDI_ROOT, and prints a banner.
_environment = {name: os.environ.get(name) for name in ("PATH", "KALDI_ROOT")}
with contextlib.redirect_stderr(io.StringIO()):
    import kaldi_io
for _name, _value in _environment.items():
    if _value is None:
        os.environ.pop(_name, None)
    else:
        os.environ[_name] = _value


class _Parts(list[bytes]):
    """Collects what kaldi-io writes."""

    mode = "wb"
    write = list.append


Encoded = tuple[bytes, Iterable[bytes | memoryview]]


def encode(array: Array, *, binary: bool) -> Encoded:
    """A matrix or vector as a short head and the rest. float64 is kept; all else becomes float32."""
    array = np.asarray(array)
    if array.ndim not in (1, 2):
        raise InputError(f"expected a matrix or a vector, got shape {array.shape}")
    array = array.astype(np.float64 if array.dtype == np.float64 else np.float32, copy=False)
    if not array.size:
        array = array.reshape((0,) * array.ndim)
    if not binary:
        return b" [", [_text(array) + b"]\n" if array.size else b" ]\n"]
    parts = _Parts()
    (kaldi_io.write_mat if array.ndim == 2 else kaldi_io.write_vec_flt)(parts, array)
    *head, data = (part for part in parts if part)
    return b"".join(head), [data]


def encode_rows(shape: tuple[int, int], blocks: Iterable[Array], *, binary: bool) -> Encoded:
    """A float32 matrix that arrives in contiguous blocks of rows. kaldi-io would need it whole, and copy it."""
    if not binary:
        return b" [", itertools.chain(map(_text, blocks), [b"]\n"])
    return b"\0BFM " + struct.pack("<bibi", 4, shape[0], 4, shape[1]), (block.data.cast("B") for block in blocks)


def _text(array: Array) -> bytes:
    # Floats get Kaldi's 7 digits; doubles get enough to be read back exactly.
    number = b"%.17g " if array.dtype == np.float64 else b"%.7g "
    line = (b"\n  " if array.ndim == 2 else b" ") + number * array.shape[-1]
    return b"".join(line % tuple(row.tolist()) for row in np.atleast_2d(array))
