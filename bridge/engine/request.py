"""What is asked of a model, in process or on a server."""

from collections.abc import Generator, Iterable
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from bridge.errors import InputError

Matrix = NDArray[np.float32]
Results = Generator[tuple[str, Matrix], None, None]


@dataclass(frozen=True, eq=False)
class Utterance:
    """One utterance's input."""

    key: str
    features: Matrix
    """[T, D]"""


@dataclass(frozen=True, eq=False)
class Options:
    """The steps after the network, in the order they are applied."""

    no_softmax: bool = False
    """Give what goes into a final softmax, not what comes out."""
    apply_log: bool = False
    log_priors: NDArray[np.float32] | None = None
    """[P], subtracted from every frame."""

    def __post_init__(self) -> None:
        if self.no_softmax and self.apply_log:
            raise InputError("Cannot use both --apply-log=true and --no-softmax=true: use one of the two")


class Forwarder(Protocol):
    """A model, wherever it runs."""

    def forward(self, utterances: Iterable[Utterance], options: Options) -> Results:
        """Each utterance's key and output, in order. A failure is raised after the results before it."""
