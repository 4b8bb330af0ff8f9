"""Convert between [T, D] utterances and the layouts of a graph's own inputs and outputs."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bridge.errors import InputError
from bridge.model.description import Signature


def stack(batch: Sequence[NDArray[np.float32]]) -> NDArray[np.float32]:
    """A batch of utterances as [B, T, D]. Shorter ones are padded with copies of their last frame."""
    x = np.empty((len(batch), max(map(len, batch)), batch[0].shape[1]), np.float32)
    for row, features in zip(x, batch, strict=True):
        row[: len(features)], row[len(features) :] = features, features[-1]
    return x


def make_feed(signature: Signature, x: NDArray[np.float32], lengths: Sequence[int]) -> dict[str, NDArray[Any]]:
    """The graph's inputs for [B, T, D] `x`."""
    layout = signature.input_layout
    absent = [axis for axis in "BTD" if axis not in layout]
    ordered = x.transpose(["BTD".index(axis) for axis in (*absent, *layout)])[(0,) * len(absent)]
    with np.errstate(over="ignore"):
        feed = {signature.input: np.ascontiguousarray(ordered, signature.dtype)}
    if signature.lengths:
        counts = np.array(lengths)
        is_real = np.arange(x.shape[1]) < counts[:, None] if "mask" in signature.lengths_form else counts
        forms = {"count": counts, "fraction": counts / x.shape[1], "mask": is_real, "padding-mask": ~is_real}
        value = forms[signature.lengths_form].astype(signature.lengths_dtype)
        feed[signature.lengths] = value[0, ...] if signature.lengths_is_scalar else value
    return feed


def unstack(
    signature: Signature, count: int, y: NDArray[Any], lengths: NDArray[Any] | None = None
) -> list[NDArray[Any]]:
    """[T, P] for each of `count` utterances, cut to the graph's own output `lengths` if it has them."""
    layout, shape = signature.output_layout, y.shape
    if y.ndim == 2 and len(layout) == 3 and y.size and not len(y) % count:
        y = y.reshape((count, -1, y.shape[1]) if layout == "BTD" else (-1, count, y.shape[1]))
    if "B" not in layout:
        y, layout = y[None], "B" + layout
    if y.ndim != 3 or y.shape[layout.index("B")] != count or (lengths is not None and lengths.size != count):
        raise InputError(f"the model's output has shape {shape}: expected {layout} with B = {count}")
    rows = list(y.transpose([layout.index(axis) for axis in "BTD"]))
    if lengths is None:
        return rows
    return [row[: max(int(length), 0)] for row, length in zip(rows, lengths.ravel(), strict=True)]
