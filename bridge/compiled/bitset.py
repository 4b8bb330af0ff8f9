"""Sets of indices, as arrays of 64-bit words. A sparse set is walked in order at 64 indices a step."""

import numpy as np

from bridge.arrays import Array
from bridge.compiled.instructions import trailing_zeros
from bridge.compiled.kernels import inline, signed, unsigned


def empty_bitset(size: int) -> Array:
    """An empty set, with room for the indices up to and including `size`."""
    return np.zeros(size // 64 + 1, np.uint64)


@inline
def has_bit(bits: Array, index: int) -> bool:
    return bool(bits[unsigned(index >> 6)] >> unsigned(index & 63) & unsigned(1))


@inline
def set_bit(bits: Array, index: int) -> None:
    bits[unsigned(index >> 6)] |= unsigned(1) << unsigned(index & 63)


@inline
def pop_next(bits: Array, start: int, end: int) -> int:
    """Remove and return the lowest member, which must not be below `start`; `end` if none is below `end`."""
    for position in range(unsigned(start >> 6), unsigned((end + 63) >> 6)):
        word = bits[position]
        if word:
            index = signed(position) * 64 + trailing_zeros(word)
            if index < end:
                bits[position] = word & (word - unsigned(1))
                return index
    return end
