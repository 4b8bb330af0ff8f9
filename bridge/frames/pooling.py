"""Pool a sequence over time."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

Pool = Literal["max", "average", "sum", "sqrt-n", "first", "last"]

_REDUCE: dict[str, Callable[[NDArray[Any]], NDArray[Any]]] = {
    "max": lambda rows: rows.max(axis=0),
    "first": lambda rows: rows[0].copy(),
    "last": lambda rows: rows[-1].copy(),
    # In double, since a window may be an hour long.
    "sum": lambda rows: rows.sum(axis=0, dtype=np.float64),
}
_POWER_OF_COUNT = {"average": 1.0, "sqrt-n": 0.5}


def pool(
    blocks: Iterable[NDArray[np.float32]], frames: int, method: Pool, stride: int
) -> Iterator[NDArray[np.float32]]:
    """Pool `frames` rows that come in blocks: a row for every `stride`, and one for any that are left."""
    reduce = _REDUCE.get(method, _REDUCE["sum"])
    so_far, seen = None, 0
    for block in blocks:
        finished = []
        for part in np.split(block, range(stride - seen % stride, len(block), stride)):
            so_far = reduce(part) if so_far is None else reduce(np.stack([so_far, reduce(part)]))
            seen += len(part)
            if seen % stride == 0 or seen == frames:
                finished.append(so_far / ((seen - 1) % stride + 1) ** _POWER_OF_COUNT.get(method, 0.0))
                so_far = None
        if finished:
            yield np.array(finished, np.float32)
