"""What an imported ONNX file records about itself. docs/formats.md specifies the format."""

import dataclasses
import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, Self

from bridge.errors import InputError

FORMAT_VERSION = 1

# The further inputs of a graph made from nnet3.
IVECTOR = "ivector"
MARGINS = "margins"
EXTRA_CONTEXT = "extra_context"

Batching = Literal["padded", "equal", "alone"]
LengthsForm = Literal["count", "fraction", "mask", "padding-mask"]
OutputKind = Literal["probabilities", "log-probabilities", "logits"]
WaveformScale = Literal["unit", "standard", "int16"]
Toolkit = Literal["icefall", "wenet", "nemo"]

TOOLKIT_KEY = "features"
# How the `model_type` begins that each toolkit's export script for sherpa-onnx writes.
_MODEL_TYPES: dict[Toolkit, tuple[str, ...]] = {
    "icefall": ("zipformer",),
    "wenet": ("wenet",),
    "nemo": ("encdecctc", "encdechybrid"),
}


def read_toolkit(metadata: Mapping[str, str]) -> Toolkit | None:
    """Whose features an exported model takes, if its metadata says."""
    named = (toolkit for toolkit in _MODEL_TYPES if toolkit == metadata.get(TOOLKIT_KEY))
    model_type = metadata.get("model_type", "").lower()
    # GigaAM's exports have NeMo's type, but features of their own.
    typed = (t for t, starts in _MODEL_TYPES.items() if model_type.startswith(starts) and "is_giga_am" not in metadata)
    return next(named, None) or next(typed, None)


def read_normalization(metadata: Mapping[str, str]) -> str:
    """What an export from NeMo says is done to its features."""
    kind = metadata.get("normalize_type", "")
    if kind.lower() in ("", "na", "none"):
        return ""
    if kind not in ("per_feature", "all_features"):
        raise InputError(f"its metadata has normalize_type={kind[:40]}: expected per_feature, all_features or none")
    return kind


@dataclass(frozen=True)
class Signature:
    """How to call a graph. A layout names the axes in order: Batch, Time, Dimension."""

    input: str
    input_layout: str
    output: str
    output_layout: str
    """An output with two axes but a layout of three has B and T merged, in that layout's order."""
    dtype: str = "float32"
    logits: str = ""
    """The output that holds what goes into the final softmax, if the graph has one."""
    lengths: str = ""
    lengths_dtype: str = "int64"
    lengths_form: LengthsForm = "count"
    lengths_is_scalar: bool = False
    output_lengths: str = ""


@dataclass(frozen=True)
class Chunking:
    """What decides whether Kaldi's chunks change an nnet3 network's result."""

    ivector_dim: int
    modulus: int
    sees_start: bool
    """Whether the result depends on where the frames given begin, as with a forward recurrence."""
    sees_end: bool
    looped: bool


MOST_STEPS = 16
"""How many steps the graph of a `StreamLayout` takes in one run."""


@dataclass(frozen=True)
class StreamLayout:
    """How to call the graph that carries an nnet3 network's state. Only the cache holds one."""

    step_frames: int
    lookahead: int
    """A step's first input frame is this much later than its first output."""
    warm_up_steps: int
    """The steps before time 0 that fill the state, and whose outputs mean nothing."""
    states: Mapping[str, tuple[int, int]]
    """The shape of a stream's row in each table of states."""


@dataclass(frozen=True)
class Description:
    """A model's origin, its signature, and what may be done to its inputs without changing a result."""

    origin: Literal["nnet1", "nnet3", "gmm", "onnx"]
    signature: Signature
    input_dim: int
    """0 if any will do; then `output_dim` is 0 too."""
    output_dim: int
    output_kind: OutputKind
    batching: Batching
    """padded: utterances may be lengthened to share a batch. equal: only equal lengths may share one."""
    context: tuple[int, int] | None = None
    """If known, how many frames to the left and right an output frame needs."""
    subsampling: int = 1
    """Input frames, or samples, for each output frame."""
    length_offset: int = 0
    """A model that may be padded gives ceil((T + length_offset) / subsampling) frames."""
    shortest_padded: int = 1
    """Padding has not been shown to be safe for fewer frames than this."""
    has_attention: bool = False
    """Whether memory may grow with the square of the length."""
    sample_rate: int = 0
    """Not 0 for a model that takes a waveform."""
    waveform_scale: WaveformScale = "unit"
    chunking: Chunking | None = None
    priors: tuple[float, ...] = ()
    tokens: tuple[str, ...] = ()
    frame_shift: float = 0.0
    """Seconds an output frame, if the user has said."""
    network_digest: str = ""
    transform_digest: str = ""
    normalization: str = ""
    """`per_feature` or `all_features`, over each utterance. It is not stored, since the file's own metadata says it."""
    toolkit: Toolkit | None = None
    """Whose features it takes. Like `normalization`, it comes from the file's own metadata."""

    @property
    def ivector_dim(self) -> int:
        """The size of the model's i-vector; 0 if it takes none."""
        return self.chunking.ivector_dim if self.chunking else 0

    def row_step(self, factor: int, model: str) -> int:
        """Every how-many-th row of the output to keep, for a subsampling of `factor` in all. 1 asks for none."""
        own = 1 if self.sample_rate else self.subsampling
        if factor != 1 and factor % own:
            raise InputError(f"--frame-subsampling-factor is {factor}, but {model} itself subsamples by {own}")
        return max(factor // own, 1)

    def at_subsampling(self, factor: int, model: str) -> Self:
        """This description with the rows dropped that a subsampling of `factor` drops; 0 leaves it as it is."""
        step = self.row_step(factor or 1, model)
        return dataclasses.replace(self, subsampling=self.subsampling * step, frame_shift=self.frame_shift * step)

    def output_frames(self, frames: int) -> int:
        """The length of the output, for a model that may be padded."""
        return max(-(-(frames + self.length_offset) // self.subsampling), 0)

    def seconds_a_frame(self, input_shift: float = 0.01) -> float:
        """The output's frame shift, for features that are `input_shift` seconds apart."""
        return self.frame_shift or self.subsampling * (1 / self.sample_rate if self.sample_rate else input_shift)

    def to_json(self) -> str:
        """The description as it is stored in an imported file."""
        fields = dataclasses.asdict(self)
        del fields["normalization"], fields["toolkit"]
        return json.dumps({"format_version": FORMAT_VERSION, **fields})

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
            fields["chunking"] = fields["chunking"] and Chunking(**fields["chunking"])
            return cls(**{k: tuple(v) if isinstance(v, list) else v for k, v in fields.items()})  # type: ignore[arg-type]
        except (ValueError, TypeError, KeyError, AttributeError) as error:
            raise InputError(f"its kaldi-bridge metadata is damaged ({error}): import it again") from None
