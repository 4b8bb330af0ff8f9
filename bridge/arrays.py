"""The type of numpy arrays, whose docstrings give their shapes and element types."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]


def spans(starts: Array, counts: Array) -> tuple[Array, Array]:
    """The indices of some ranges, one after another: for each, which range it is in, and the index itself."""
    owners = np.repeat(np.arange(len(starts)), counts)
    return owners, np.arange(len(owners)) + (starts - (np.cumsum(counts) - counts))[owners]
