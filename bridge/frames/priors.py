"""Log-priors from pdf counts, as nnet-forward computes them."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from bridge.errors import InputError

# Subtracting this disables a pdf, yet sums of such scores stay finite.
DISABLED = float(np.sqrt(np.finfo(np.float32).max))


def log_priors(counts: NDArray[np.floating[Any]], floor: float) -> NDArray[np.float32]:
    """The log of each pdf's share of `counts`; DISABLED where the share is under `floor`."""
    counts = counts.astype(np.float64)
    if not (np.isfinite(counts).all() and (counts >= 0).all() and counts.sum() > 0):
        raise InputError("expected frame counts that are finite, not negative, and not all zero")
    shares = counts / counts.sum()
    return np.where(shares < np.float32(floor), DISABLED, np.log(shares + 1e-20)).astype(np.float32)
