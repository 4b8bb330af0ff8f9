"""Read the statistics that compute-cmvn-stats writes."""

from pathlib import Path

import numpy as np

from bridge.arrays import Array
from bridge.errors import InputError
from bridge.kaldi.objects import checked_parameters, open_object

VARIANCE_FLOOR = 1e-20


def read_cmvn_stats(rxfilename: str | Path) -> Array:
    """[2, D + 1]: each column's sum and then the count; and each column's sum of squares."""
    with open_object(rxfilename) as reader, np.errstate(all="ignore"):
        stats = reader.array(2).astype(np.float64)
        if len(stats) != 2 or stats.shape[1] < 2 or not np.isfinite(stats).all() or stats[0, -1] <= 0:
            raise InputError(f"expected CMVN statistics (2 rows, the first ending in a count), found {stats.shape}")
        checked_parameters(stats[0] / stats[0, -1])
        checked_parameters(np.sqrt(np.abs(stats[1] / stats[0, -1])))
    return stats


def read_global_cmvn(rxfilename: str) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """The shift and the scale that give each column zero mean and unit variance."""
    stats = read_cmvn_stats(rxfilename)
    mean, square = stats[:, :-1] / stats[0, -1]
    return tuple((-mean).tolist()), tuple((np.maximum(square - mean**2, VARIANCE_FLOOR) ** -0.5).tolist())
