"""Put what is declared and what is probed together."""

import contextlib
import itertools
from dataclasses import replace

import onnx

from bridge.errors import InputError
from bridge.frames.tolerance import agree
from bridge.importer.edits import expose_logits
from bridge.importer.foreign import declared, probing
from bridge.importer.foreign.declared import AmbiguousError, Tensor
from bridge.importer.foreign.probing import Reading
from bridge.model.description import Description, Signature
from bridge.model.device import usable_cores
from bridge.model.session import Session
from bridge.model.settings import Settings

# Tried when the graph leaves its feature size free, though its weights may fix it.
_USUAL_DIMS = (40, 80, 13, 39, 23, 64, 120, 128)
# Exports from Hugging Face's wav2vec2 family all have this input, and expect this of it.
_WAV2VEC2_INPUT, _WAV2VEC2_RATE = "input_values", 16000


def describe(model: onnx.ModelProto, settings: Settings) -> Description:
    """How to call and batch `model`, which may gain an output for its logits."""
    session = Session(model.SerializeToString(), threads=usable_cores())
    main, lengths = declared.split_inputs(model.graph)
    readings, failures = [], []
    for signature in declared.signatures(main, lengths, settings):
        try:
            readings.append(_read(model, session, main, signature, settings))
        except AmbiguousError:
            raise
        except InputError as error:
            failures.append(f"as {signature.input_layout}, {error}")
    if not readings:
        hint = "`kaldi-bridge import --layout` and `--input-dim` can say what it takes"
        raise InputError(f"no trial run worked ({hint}): {'; '.join(failures)}")
    reading = _choose_layout(readings, main)
    batchable = reading.batchable()
    reading = batchable or reading
    signature = replace(reading.signature, logits=expose_logits(model.graph, reading.signature.output))
    takes_any_dim = not main.size("D", signature.input_layout) and _runs_wider(reading)
    description = Description(
        origin="onnx",
        signature=signature,
        input_dim=0 if takes_any_dim else reading.dim,
        output_dim=0 if takes_any_dim else reading.alone(reading.lengths[0]).shape[1],
        output_kind=reading.output_kind(),
        batching="equal" if batchable else "alone",
        subsampling=reading.subsampling(),
        has_attention=declared.has_attention(model.graph, main.name),
    )
    if _takes_samples(main, signature.input_layout, settings):
        description = _with_waveform(description, model, settings)
    return reading.with_padding(description) if batchable else description


def _takes_samples(main: Tensor, layout: str, settings: Settings) -> bool:
    return "D" not in layout or (main.size("D", layout) == 1 and (layout == "BDT" or settings.sample_rate > 0))


def _read(model: onnx.ModelProto, session: Session, main: Tensor, signature: Signature, settings: Settings) -> Reading:
    """Find a size and lengths that run, and the output to use."""
    layout = signature.input_layout
    outputs = declared.output_choices(model.graph, settings)
    counts = [tensor.name for tensor in declared.tensors(model.graph.output) if tensor.dtype.kind in "iu"]
    dim = main.size("D", layout) or settings.input_dim or declared.metadata_number(model, "feat_dim", "feature_dim")
    pairs = probing.SAMPLE_LENGTHS if _takes_samples(main, layout, settings) else probing.FRAME_LENGTHS
    fixed = main.size("T", layout)
    failures = []
    for size in [dim] if dim else _USUAL_DIMS:
        for lengths in [(fixed, fixed)] if fixed else pairs:
            try:
                readings = probing.find_readings(session, signature, size, lengths, outputs, counts)
            except InputError as error:
                failures.append(error)
                continue
            if readings:
                return _choose_output(readings, settings)
            failures.append(InputError("no output has an axis that grows with the input's length"))
    raise failures[0]


def _choose_output_layout(readings: list[Reading], settings: Settings) -> Reading:
    """Among those of one output. Only a model with a fixed length leaves a choice."""
    name, layouts = readings[0].signature.output, "|".join(reading.signature.output_layout for reading in readings)

    def shape(reading: Reading) -> tuple[int, ...]:
        return reading.alone(reading.lengths[0]).shape

    if settings.output_layout:
        if not (readings := [each for each in readings if each.signature.output_layout == settings.output_layout]):
            raise AmbiguousError(f"its output {name} cannot be {settings.output_layout}", f"--output-layout {layouts}")
    elif len(readings) > 1:
        readings = declared.preferring(
            readings,
            lambda reading: shape(reading)[1] > 1,
            Reading.keeps_order,
            lambda reading: shape(reading)[1] == len(settings.tokens),
            lambda reading: reading.output_kind() != "logits",
            lambda reading: shape(reading)[0] == reading.lengths[0],
        )
    if len(readings) > 1 and any(shape(reading)[0] > 1 for reading in readings):
        raise AmbiguousError(f"cannot tell which axis of its output {name} is time", f"--output-layout {layouts}")
    return readings[0]


def _choose_output(readings: list[Reading], settings: Settings) -> Reading:
    by_output = itertools.groupby(readings, lambda reading: reading.signature.output)
    readings = [_choose_output_layout(list(layouts), settings) for _, layouts in by_output]
    readings = declared.preferring(
        readings,
        lambda reading: reading.alone(reading.lengths[0]).shape[1] == len(settings.tokens),
        lambda reading: reading.output_kind() != "logits",
    )
    if len(readings) > 1:
        names = ", ".join(reading.signature.output for reading in readings)
        raise AmbiguousError(f"any of the outputs {names} could hold the scores", "--output NAME")
    return readings[0]


def _choose_layout(readings: list[Reading], main: Tensor) -> Reading:
    """Frames affect one another along the time axis only. If along neither, the layout does not matter."""
    if len(readings) > 1 and all("B" in reading.signature.input_layout for reading in readings):
        readings = declared.preferring(readings, Reading.batchable)
    first, *others = readings
    frames = first.lengths[0]
    with contextlib.suppress(InputError):
        if all(other.dim == first.dim and agree(other.alone(frames), first.alone(frames)) for other in others):
            return first
    layouts = "|".join(reading.signature.input_layout for reading in readings)
    problem = f"cannot tell the batch (B), time (T) and feature (D) axes of the input {main.name} apart"
    raise AmbiguousError(problem, f"--layout {layouts}")


def _runs_wider(reading: Reading) -> bool:
    try:
        replace(reading, dim=reading.dim + 1).alone(reading.lengths[0])
    except InputError:
        return False
    return True


def _with_waveform(description: Description, model: onnx.ModelProto, settings: Settings) -> Description:
    is_wav2vec2 = description.signature.input == _WAV2VEC2_INPUT
    rate = settings.sample_rate or declared.metadata_number(model, "sample_rate", "sampling_rate")
    if not rate and not is_wav2vec2:
        raise AmbiguousError("it takes a waveform, but does not say at what rate", "--sample-rate HZ")
    scale = settings.waveform_scale or ("standard" if is_wav2vec2 else "unit")
    return replace(description, sample_rate=rate or _WAV2VEC2_RATE, waveform_scale=scale)
