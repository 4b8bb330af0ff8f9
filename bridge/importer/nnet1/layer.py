"""What each nnet1 component is read from, and what it becomes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from bridge.arrays import Array
from bridge.errors import InputError
from bridge.importer.graph_builder import GraphBuilder
from bridge.kaldi.objects import ObjectReader

Emit = Callable[[GraphBuilder, str], str]


@dataclass(frozen=True)
class Layer:
    """A function from [B, T, D] to [B, T, D'], and how it treats time."""

    emit: Emit
    context: tuple[int, int] | None = (0, 0)
    """Frames seen to the left and right; None if there is no bound."""
    ignores_padding: bool = True
    """Whether copies of its last input frame may be appended without changing its earlier outputs."""
    keeps_padding: bool = True
    """Whether such copies come out as copies of its last output frame."""
    looks_ahead: bool = False
    is_softmax: bool = False
    first_scale: float | None = None
    """What it multiplies the first column by, if its own first column is no more than that, shifted."""


@dataclass
class Body:
    """The stream just after a component's marker and sizes."""

    reader: ObjectReader
    input_dim: int
    output_dim: int

    def settings(self, *known: str, integers: Sequence[str] = (), until: str = "") -> dict[str, float]:
        """Any `<Name> number` pairs that come next, then the token `until`. Old models lack some pairs."""
        found: dict[str, float] = {}
        while until or self.reader.peek() == b"<":
            token = self.reader.token()
            if token == (until or "<!EndOfComponent>"):
                break
            if (name := token[1:-1]) not in (*known, *integers):
                raise InputError(f"expected one of <{'>, <'.join(known)}>, found {token[:40]!r}")
            found[name] = self.reader.integer() if name in integers else self.reader.real()
        return found

    def array(self, *shape: int) -> Array:
        """A vector or matrix of finite numbers that must have `shape`."""
        array = self.reader.array(len(shape))
        if array.shape != shape:
            raise InputError(f"expected parameters of size {shape}, found {array.shape}")
        with np.errstate(over="ignore"):
            array = array.astype(np.float32, copy=False)
        if not np.isfinite(array).all():
            raise InputError("NaN or inf in the parameters")
        return array

    def require(self, condition: object, expected: str) -> None:
        """Refuse a component whose parts disagree."""
        if not condition:
            raise InputError(f"expected {expected} (it maps {self.input_dim} columns to {self.output_dim})")

    def same_dim(self) -> int:
        """The size of a component that keeps it."""
        self.require(self.input_dim == self.output_dim, "as many outputs as inputs")
        return self.input_dim
