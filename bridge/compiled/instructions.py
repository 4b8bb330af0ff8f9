"""Processor instructions that numba has no function for. `compiler` puts each in place of the Python here."""

from typing import Any

from bridge.arrays import Array


def prefetch(array: Array, index: int) -> None:
    """Hint that an item will soon be read. An index beyond the array is harmless."""


def minimum(a: Any, b: Any) -> Any:
    """The lesser of two floats, neither of them NaN. Unlike `min`, it lets a loop be vectorised."""
    return min(a, b)


def trailing_zeros(word: int) -> int:
    """The zero bits below the lowest set bit of a 64-bit word, which is not 0."""
    return (int(word) & -int(word)).bit_length() - 1
