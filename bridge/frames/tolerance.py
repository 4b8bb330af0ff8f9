"""When two ways of running a model count as giving the same output."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

# Well inside the 1e-3 that users are promised, and above float32's rounding in a deep network.
_TOLERANCE = 2e-4


def agree(a: NDArray[Any], b: NDArray[Any]) -> bool:
    """Whether two outputs are the same but for rounding."""
    return a.shape == b.shape and bool(np.allclose(a, b, rtol=_TOLERANCE, atol=_TOLERANCE))
