"""What an imported ONNX file records about itself. docs/models.md specifies the format."""

import dataclasses
import json
from dataclasses import dataclass
from typing import Literal, Self

from bridge.errors import InputError

FORMAT_VERSION = 1

Batching = Literal["padded", "equal", "alone"]


@dataclass(frozen=True)
class Signature:
    """How to call a graph. A layout names the axes in order: Batch, Time, Dimension."""

    input: str
    input_layout: str
    output: str
    output_layout: str
    dtype: str = "float32"
    logits: str = ""
    """The output that holds what goes into the final softmax, if the graph has one."""


@dataclass(frozen=True)
class Description:
    """A model's origin, its signature, and what may be done to its inputs without changing a result."""

    origin: Literal["nnet1", "onnx"]
    signature: Signature
    input_dim: int
    output_dim: int
    output_kind: Literal["probabilities", "log-probabilities", "logits"]
    batching: Batching
    """padded: utterances may be lengthened to share a batch. equal: only equal lengths may share one."""
    context: tuple[int, int] | None = None
    """If known, how many frames to the left and right an output frame depends on."""
    network_digest: str = ""
    transform_digest: str = ""

    def to_json(self) -> str:
        """The stored form."""
        return json.dumps({"format_version": FORMAT_VERSION, **dataclasses.asdict(self)})

    @classmethod
    def from_json(cls, text: str) -> Self:
        """The inverse of `to_json`."""
        try:
            fields = json.loads(text)
            if (version := fields.pop("format_version")) != FORMAT_VERSION:
                raise InputError(
                    f"it was imported in format {version}, and this release reads format {FORMAT_VERSION}: "
                    "upgrade kaldi-bridge"
                )
            fields["signature"] = Signature(**fields["signature"])
            return cls(**{k: tuple(v) if isinstance(v, list) else v for k, v in fields.items()})  # type: ignore[arg-type]
        except (ValueError, TypeError, KeyError, AttributeError) as error:
            raise InputError(f"its kaldi-bridge metadata is damaged ({error}): import it again") from None
