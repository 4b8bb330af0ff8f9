"""What a user may say about a model, beyond its files."""

from dataclasses import dataclass

from bridge.model.description import LengthsForm, Toolkit, WaveformScale

# Exports from Hugging Face's wav2vec2 family all have this input, and most take this rate.
WAV2VEC2_INPUT, WAV2VEC2_RATE = "input_values", 16000


@dataclass(frozen=True)
class ImportOptions:
    """The options of `import`. Empty values leave the choice to the importer.

    The fields' names are hashed into model ids, so they must not change.
    """

    output: str = ""
    """An nnet3 output node, or an ONNX output."""

    # For nnet3 models.
    subsampling: int = 0
    """Compute only every this-many-th frame."""
    looped: bool = False
    """Take an i-vector for every frame, so that chunks need not follow the i-vectors."""

    # For ONNX models exported elsewhere.
    layout: str = ""
    output_layout: str = ""
    input_dim: int = 0
    lengths_form: LengthsForm | None = None
    sample_rate: int = 0
    waveform_scale: WaveformScale | None = None
    features: Toolkit | None = None

    # Steps to put in front of the network: (x + shift) * scale, and splicing.
    shift: tuple[float, ...] = ()
    scale: tuple[float, ...] = ()
    splice: tuple[int, ...] = ()

    # Facts for decoding.
    tokens: tuple[str, ...] = ()
    frame_shift: float = 0.0
