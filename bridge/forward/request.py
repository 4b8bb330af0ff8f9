"""The inputs, options and outputs of a forward pass, in this process or on a server."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass
from typing import NamedTuple, get_args

import numpy as np
from numpy.typing import NDArray

from bridge.errors import InputError
from bridge.forward.profile import Profile
from bridge.frames.pooling import Pool
from bridge.kaldi.options import flag_of

Matrix = NDArray[np.float32]

MAX_CONTEXT = 10_000
MAX_SUBSAMPLING = 1000


@dataclass(frozen=True, eq=False)
class Utterance:
    """One utterance's input."""

    key: str
    features: Matrix
    """[T, D]; or, for a waveform model, [samples, 1] between -1 and 1."""
    ivectors: Matrix | None = None
    """[1, I], or a row for every `Options.online_ivector_period` frames."""
    sample_rate: int = 0

    def __post_init__(self) -> None:
        """Take anything that numpy does, with samples or one i-vector as a plain vector."""
        features = _floats(self.features, f"utterance {self.key}: its features")
        object.__setattr__(self, "features", features[:, None] if self.sample_rate and features.ndim == 1 else features)
        if self.ivectors is not None:
            object.__setattr__(
                self, "ivectors", np.atleast_2d(_floats(self.ivectors, f"utterance {self.key}: its i-vectors"))
            )


def _floats(values: object, subject: str) -> Matrix:
    try:
        with np.errstate(over="ignore"):
            return np.asarray(values, np.float32)
    except (TypeError, ValueError) as error:
        raise InputError(f"{subject} are not an array of numbers: {str(error)[:100]}") from None


class NetworkInput(NamedTuple):
    """A live stream's next frames, and its newest i-vector as [1, I]."""

    frames: Matrix
    ivector: Matrix | None
    is_last: bool


@dataclass(frozen=True, eq=False)
class Options:
    """How to run the network, then the steps after it in order. The names are those of Kaldi's options."""

    frame_subsampling_factor: int = 0
    """0 for the model's own."""
    frames_per_chunk: int = 50
    extra_left_context: int = 0
    extra_right_context: int = 0
    extra_left_context_initial: int = -1
    extra_right_context_final: int = -1
    online_ivector_period: int = 0
    looped: bool = False
    no_softmax: bool = False
    """Give what goes into a final softmax, not what comes out."""
    pool: Pool | None = None
    pool_stride: int = 0
    apply_log: bool = False
    log_priors: NDArray[np.float32] | None = None
    """[P], subtracted from every frame."""
    use_priors: bool = False
    """Subtract the logs of the priors stored with an nnet3 model, if it has any."""
    acoustic_scale: float = 1.0
    apply_exp: bool = False
    keep_state: bool = False
    """Run a recurrent network through the whole utterance, as Kaldi's looped decoder does, and not in chunks."""

    def __post_init__(self) -> None:
        if self.log_priors is not None:
            object.__setattr__(self, "log_priors", priors := _floats(self.log_priors, "log_priors"))
            if priors.ndim != 1 or not priors.size:
                raise InputError(f"expected log_priors to have a number for each output, got shape {priors.shape}")
        if self.no_softmax and self.apply_log:
            raise InputError("Cannot use both --apply-log=true and --no-softmax=true: use one of the two")
        if self.pool not in (None, *get_args(Pool)):
            raise InputError(f"Invalid option --pool={self.pool}: expected {', '.join(get_args(Pool))}")
        if self.pool_stride and not self.pool:
            raise InputError("--pool-stride needs --pool")
        if not math.isfinite(self.acoustic_scale):
            raise InputError(f"Invalid option --acoustic-scale={self.acoustic_scale}: expected a finite number")
        for name, (least, most) in _RANGES.items():
            if not isinstance(value := getattr(self, name), int | np.integer) or not least <= value <= most:
                raise InputError(f"Invalid option {flag_of(name)}={value}: expected {least} to {most}")


_INT32 = 2**31 - 1
_RANGES = {
    "frame_subsampling_factor": (0, MAX_SUBSAMPLING),
    "frames_per_chunk": (1, _INT32),
    "extra_left_context": (0, MAX_CONTEXT),
    "extra_right_context": (0, MAX_CONTEXT),
    "extra_left_context_initial": (-_INT32, MAX_CONTEXT),
    "extra_right_context_final": (-_INT32, MAX_CONTEXT),
    "online_ivector_period": (0, _INT32),
    "pool_stride": (0, _INT32),
}


@dataclass(frozen=True)
class Output:
    """One utterance's result, as it arrives."""

    key: str
    shape: tuple[int, int]
    blocks: Iterator[Matrix]
    """Its rows. A block is valid only until the next block or output is asked for."""

    def whole(self) -> Matrix:
        """All the output's rows, in an array of their own."""
        matrix, start = np.empty(self.shape, np.float32), 0
        for block in self.blocks:
            matrix[start : (start := start + len(block))] = block
        return matrix


OutputStream = Generator[Output, None, None]


class Forwarder(ABC):
    """A model, wherever it runs."""

    sample_rate: int
    """Not 0 if it takes a waveform."""
    threads: int = 1
    """The cores of this host that its user has been given."""

    @property
    @abstractmethod
    def precision(self) -> str:
        """The precision of the model's matrix products, such as float32."""

    @abstractmethod
    def stream(self, utterances: Iterable[Utterance], options: Options, profile: Profile) -> OutputStream:
        """Each utterance's output, in order. A failure is raised after the outputs before it."""

    def forward(self, utterances: Iterable[Utterance], options: Options | None = None) -> Iterator[tuple[str, Matrix]]:
        """Each utterance's key and whole output matrix, in order."""
        with closing(self.stream(utterances, options or Options(), Profile())) as outputs:
            for output in outputs:
                yield output.key, output.whole()


def chain_blocks(first: Matrix, more: Callable[[], Matrix], rows: int) -> Iterator[Matrix]:
    """The blocks of a matrix of `rows`: `first`, and then `more()` as often as it takes."""
    block = first
    del first
    yield block
    while (rows := rows - len(block)) > 0:
        block = more()
        yield block
