"""Kaldi's three compressed matrix forms. The order and width of each operation give Kaldi's bits."""

import struct
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from bridge.errors import InputError

Read = Callable[[int], bytes | bytearray]


def read_compressed(form: str, read: Read) -> NDArray[np.float32]:
    """Decode what follows the token CM, CM2 or CM3."""
    low, span, rows, cols = struct.unpack("<ffii", read(16))
    if rows < 0 or cols < 0 or (cols and not rows):
        raise InputError(f"expected a matrix size, found {rows}x{cols}")
    if cols == 0:
        # Kaldi writes an empty matrix with its whole in-memory header, which is 4 bytes longer.
        read(4)
        return np.empty((0, 0), np.float32)
    with np.errstate(all="ignore"):
        if form == "CM":
            return _read_quartiles(read, low, span, rows, cols)
        width = 2 if form == "CM2" else 1
        codes = np.frombuffer(read(rows * cols * width), f"<u{width}").reshape(rows, cols)
        step = np.float32(span * (1.0 / (256**width - 1)))
        return np.float32(low) + codes.astype(np.float32) * step


def _read_quartiles(read: Read, low: float, span: float, rows: int, cols: int) -> NDArray[np.float32]:
    """Decode a matrix of one byte a value, which is linear between each column's 0, 25, 75 and 100% points."""
    header = np.frombuffer(read(cols * 8), "<u2").reshape(cols, 4).astype(np.float32)
    codes = np.frombuffer(read(rows * cols), np.uint8).reshape(cols, rows)
    points = np.float32(low) + np.float32(span) * np.float32(1 / 65535) * header
    if rows <= 256:
        return np.ascontiguousarray(_interpolate(points, codes).T)
    every_code = _interpolate(points, np.arange(256, dtype=np.uint8)[None])
    return np.ascontiguousarray(np.take_along_axis(every_code, codes, axis=1).T)


def _interpolate(points: NDArray[np.float32], codes: NDArray[np.uint8]) -> NDArray[np.float32]:
    part = (codes > 64).astype(np.intp) + (codes > 192)
    steps = codes - np.array([0, 64, 192], np.float32)[part]
    rise = np.take_along_axis(np.diff(points), part, axis=1) * steps
    values = np.take_along_axis(points, part, axis=1) + rise * np.array([1 / 64, 1 / 128, 1 / 63])[part]
    return np.asarray(values, np.float32)
