"""Run a batch of utterances through a graph, whatever its signature."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bridge.model.description import Signature
from bridge.model.session import Session


def call(
    session: Session, signature: Signature, output: str, batch: Sequence[NDArray[np.float32]]
) -> list[NDArray[Any]]:
    """[T, P] for each [T, D]. Shorter ones are padded with copies of their last frame."""
    longest = max(map(len, batch))
    x = np.empty((len(batch), longest, batch[0].shape[1]), signature.dtype)
    for row, features in zip(x, batch, strict=True):
        row[: len(features)], row[len(features) :] = features, features[-1]
    (y,) = session.run([output], {signature.input: x if "B" in signature.input_layout else x[0]})
    y = y if "B" in signature.output_layout else y[None]
    return [row[: len(row) - (longest - len(features))] for row, features in zip(y, batch, strict=True)]
