"""Describe an exported model, from its declarations and from trial runs."""

import contextlib
import itertools
from dataclasses import replace

import onnx

from bridge.errors import InputError
from bridge.frames.tolerance import agree
from bridge.importer.edits import expose_logits
from bridge.importer.foreign import declarations, probe
from bridge.importer.foreign.declarations import AmbiguousError, TensorDeclaration
from bridge.importer.foreign.probe import CallCandidate
from bridge.model.cores import usable_cores
from bridge.model.description import Description, Signature
from bridge.model.import_options import WAV2VEC2_INPUT, WAV2VEC2_RATE, ImportOptions
from bridge.model.session import Session

# Tried when the graph leaves its feature size free, though its weights may fix it.
_COMMON_DIMS = (40, 80, 13, 39, 23, 64, 120, 128)


def describe(model: onnx.ModelProto, options: ImportOptions) -> Description:
    """How to call and batch `model`, which may gain an output for its logits."""
    session = Session(model.SerializeToString(), threads=usable_cores())
    main, lengths = declarations.split_inputs(model.graph)
    candidates, failures = [], []
    for signature in declarations.signatures(main, lengths, options):
        try:
            candidates.append(_read(model, session, main, signature, options))
        except AmbiguousError:
            raise
        except InputError as error:
            failures.append(f"as {signature.input_layout}, {error}")
    if not candidates:
        hint = "`kaldi-bridge import --layout` and `--input-dim` can say what it takes"
        raise InputError(f"no trial run worked ({hint}): {'; '.join(failures)}")
    candidate = _choose_layout(candidates, main)
    batchable = candidate.batchable()
    candidate = batchable or candidate
    signature = replace(candidate.signature, logits=expose_logits(model.graph, candidate.signature.output))
    takes_any_dim = not main.size("D", signature.input_layout) and _runs_wider(candidate)
    description = Description(
        origin="onnx",
        signature=signature,
        input_dim=0 if takes_any_dim else candidate.dim,
        output_dim=0 if takes_any_dim else candidate.alone(candidate.lengths[0]).shape[1],
        output_kind=candidate.output_kind(),
        batching="equal" if batchable else "alone",
        subsampling=candidate.subsampling(),
        has_attention=declarations.has_attention(model.graph, main.name),
    )
    if _takes_samples(main, signature.input_layout, options):
        description = _with_waveform(description, model, options)
    return candidate.with_padding(description) if batchable else description


def _takes_samples(main: TensorDeclaration, layout: str, options: ImportOptions) -> bool:
    return "D" not in layout or (main.size("D", layout) == 1 and (layout == "BDT" or options.sample_rate > 0))


def _read(
    model: onnx.ModelProto, session: Session, main: TensorDeclaration, signature: Signature, options: ImportOptions
) -> CallCandidate:
    """Find a size and lengths that run, and the output to use."""
    layout = signature.input_layout
    outputs = declarations.output_choices(model.graph, options)
    counts = [tensor.name for tensor in declarations.tensors(model.graph.output) if tensor.dtype.kind in "iu"]
    dim = main.size("D", layout) or options.input_dim or declarations.metadata_number(model, "feat_dim", "feature_dim")
    pairs = probe.SAMPLE_LENGTHS if _takes_samples(main, layout, options) else probe.FRAME_LENGTHS
    fixed = main.size("T", layout)
    failures = []
    for size in [dim] if dim else _COMMON_DIMS:
        for lengths in [(fixed, fixed)] if fixed else pairs:
            try:
                candidates = probe.find_candidates(session, signature, size, lengths, outputs, counts)
            except InputError as error:
                failures.append(error)
                continue
            if candidates:
                return _choose_output(candidates, options)
            failures.append(InputError("no output has an axis that grows with the input's length"))
    raise failures[0]


def _choose_output_layout(candidates: list[CallCandidate], options: ImportOptions) -> CallCandidate:
    """Choose among the candidates for one output. Only a model with a fixed length leaves a choice."""
    name, layouts = (
        candidates[0].signature.output,
        "|".join(candidate.signature.output_layout for candidate in candidates),
    )

    def shape(candidate: CallCandidate) -> tuple[int, ...]:
        return candidate.alone(candidate.lengths[0]).shape

    if options.output_layout:
        if not (candidates := [each for each in candidates if each.signature.output_layout == options.output_layout]):
            raise AmbiguousError(f"its output {name} cannot be {options.output_layout}", f"--output-layout {layouts}")
    elif len(candidates) > 1:
        candidates = declarations.narrow_down(
            candidates,
            lambda candidate: shape(candidate)[1] > 1,
            CallCandidate.keeps_order,
            lambda candidate: shape(candidate)[1] == len(options.tokens),
            lambda candidate: candidate.output_kind() != "logits",
            lambda candidate: shape(candidate)[0] == candidate.lengths[0],
        )
    if len(candidates) > 1 and any(shape(candidate)[0] > 1 for candidate in candidates):
        raise AmbiguousError(f"cannot tell which axis of its output {name} is time", f"--output-layout {layouts}")
    return candidates[0]


def _choose_output(candidates: list[CallCandidate], options: ImportOptions) -> CallCandidate:
    by_output = itertools.groupby(candidates, lambda candidate: candidate.signature.output)
    candidates = [_choose_output_layout(list(layouts), options) for _, layouts in by_output]
    candidates = declarations.narrow_down(
        candidates,
        lambda candidate: candidate.alone(candidate.lengths[0]).shape[1] == len(options.tokens),
        lambda candidate: candidate.output_kind() != "logits",
    )
    if len(candidates) > 1:
        names = ", ".join(candidate.signature.output for candidate in candidates)
        raise AmbiguousError(f"any of the outputs {names} could hold the scores", "--output NAME")
    return candidates[0]


def _choose_layout(candidates: list[CallCandidate], main: TensorDeclaration) -> CallCandidate:
    """Choose among the candidates for the input's layout.

    Frames affect one another along the time axis only. If along neither, the layout does not matter.
    """
    if len(candidates) > 1 and all("B" in candidate.signature.input_layout for candidate in candidates):
        candidates = declarations.narrow_down(candidates, CallCandidate.batchable)
    first, *others = candidates
    frames = first.lengths[0]
    with contextlib.suppress(InputError):
        if all(other.dim == first.dim and agree(other.alone(frames), first.alone(frames)) for other in others):
            return first
    layouts = "|".join(candidate.signature.input_layout for candidate in candidates)
    problem = f"cannot tell the batch (B), time (T) and feature (D) axes of the input {main.name} apart"
    raise AmbiguousError(problem, f"--layout {layouts}")


def _runs_wider(candidate: CallCandidate) -> bool:
    try:
        replace(candidate, dim=candidate.dim + 1).alone(candidate.lengths[0])
    except InputError:
        return False
    return True


def _with_waveform(description: Description, model: onnx.ModelProto, options: ImportOptions) -> Description:
    is_wav2vec2 = description.signature.input == WAV2VEC2_INPUT
    rate = options.sample_rate or declarations.metadata_number(model, "sample_rate", "sampling_rate")
    if not rate and not is_wav2vec2:
        raise AmbiguousError("it takes a waveform, but does not say at what rate", "--sample-rate HZ")
    scale = options.waveform_scale or ("standard" if is_wav2vec2 else "unit")
    return replace(description, sample_rate=rate or WAV2VEC2_RATE, waveform_scale=scale)
