"""What an exported graph's names, shapes and metadata say about how to call it."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
import onnx

from bridge.errors import InputError
from bridge.model.description import LengthsForm, Signature
from bridge.model.import_options import WAV2VEC2_INPUT, ImportOptions

T = TypeVar("T")

LAYOUTS = ("TD", "DT", "BTD", "TBD", "BDT", "BT", "T")
OUTPUT_LAYOUTS = ("TD", "DT", "BTD", "TBD", "BDT")
_AXIS_NAMES = {
    "B": re.compile(r"(?i)b|n|bs|bsz|.*batch.*"),
    "T": re.compile(r"(?i)t|l|.*(time|seq|len|frame|sample|step).*"),
    "D": re.compile(r"(?i)d|f|c|dim|.*(feat|mel).*"),
}


class AmbiguousError(InputError):
    """The model can be read in more than one way."""

    def __init__(self, problem: str, option: str = "") -> None:
        super().__init__(problem + (f": say which with `kaldi-bridge import {option}`" if option else ""))


@dataclass(frozen=True)
class TensorDeclaration:
    """A declared input or output. Each axis is a size, or a name that may be empty."""

    name: str
    dtype: np.dtype[np.generic]
    axes: tuple[int | str, ...] | None

    @property
    def is_float(self) -> bool:
        """Whether it could hold features or scores."""
        return self.dtype.kind == "f"

    def size(self, axis: str, layout: str) -> int:
        """The fixed size of an axis; 0 if it is free, and 1 if `layout` lacks it."""
        if axis not in layout:
            return 1
        size = self.axes[layout.index(axis)] if self.axes else 0
        return size if isinstance(size, int) else 0


def tensors(values: Sequence[onnx.ValueInfoProto]) -> list[TensorDeclaration]:
    """The declarations in plain form."""
    found = []
    for value in values:
        declared = value.type.tensor_type
        if not declared.elem_type:
            raise InputError(f"expected {value.name} to be a tensor")
        axes = tuple(dim.dim_value if dim.dim_value > 0 else dim.dim_param for dim in declared.shape.dim)
        dtype = onnx.helper.tensor_dtype_to_np_dtype(declared.elem_type)
        found.append(TensorDeclaration(value.name, dtype, axes if declared.HasField("shape") else None))
    return found


def narrow_down(choices: Sequence[T], *tests: Callable[[T], object]) -> list[T]:
    """Apply each test in turn, unless it would leave no choice."""
    for test in tests:
        choices = [choice for choice in choices if test(choice)] or choices
    return list(choices)


def split_inputs(graph: onnx.GraphProto) -> tuple[TensorDeclaration, TensorDeclaration | None]:
    """The input for features or samples, and the one for their lengths if there is one."""
    constants = {constant.name for constant in graph.initializer}
    inputs = tensors([value for value in graph.input if value.name not in constants])
    main = narrow_down(
        [tensor for tensor in inputs if tensor.is_float],
        lambda tensor: not re.search("(?i)len|mask", tensor.name),
        lambda tensor: len(tensor.axes or "any") > 1,
    )
    if len(main) != 1 or len(inputs) > 2:
        names = ", ".join(f"{tensor.name} ({tensor.dtype})" for tensor in inputs)
        raise InputError(f"expected one floating-point input, and perhaps its lengths; found {names or 'none'}")
    return main[0], next((tensor for tensor in inputs if tensor is not main[0]), None)


def signatures(main: TensorDeclaration, lengths: TensorDeclaration | None, options: ImportOptions) -> list[Signature]:
    """A signature, with no output yet, for each layout that the declarations allow."""
    form = options.lengths_form or (_lengths_form(lengths) if lengths else "count")
    return [
        Signature(
            input=main.name,
            input_layout=layout,
            output="",
            output_layout="",
            dtype=main.dtype.name,
            lengths=lengths.name if lengths else "",
            lengths_dtype=lengths.dtype.name if lengths else "int64",
            lengths_form=form,
            lengths_is_scalar=lengths is not None and lengths.axes == (),
        )
        for layout in _layouts(main, options)
    ]


def output_choices(graph: onnx.GraphProto, options: ImportOptions) -> list[str]:
    """The outputs that may hold the scores."""
    scores = [t.name for t in tensors(graph.output) if t.is_float and len(t.axes or "any") > 1]
    if options.output and options.output not in scores:
        raise InputError(f"it has no output of scores named {options.output!r}: it has {', '.join(scores)}")
    if not scores:
        raise InputError("expected a floating-point output with a time axis")
    return narrow_down(
        scores,
        lambda name: name == options.output,
        re.compile(r"(?i)prob|logit|posterior|lik|emission").search,
        re.compile(r"(?i)ctc").search,
    )


def has_attention(graph: onnx.GraphProto, input_name: str) -> bool:
    """Whether it multiplies two matrices that both come from the input."""
    derived = {input_name}
    for node in graph.node:
        uses = sum(name in derived for name in node.input)
        if "Attention" in node.op_type or (node.op_type in ("MatMul", "Einsum") and uses > 1):
            return True
        if uses and node.op_type != "Shape":
            derived.update(node.output)
    return False


def metadata_number(model: onnx.ModelProto, *keys: str) -> int:
    """A whole number under one of `keys`; 0 if there is none."""
    values = (entry.value for entry in model.metadata_props if entry.key in keys)
    return next((int(value) for value in values if re.fullmatch("[0-9]{1,9}", value)), 0)


def _lengths_form(lengths: TensorDeclaration) -> LengthsForm:
    rank = len(lengths.axes or ())
    if rank < 2 and lengths.dtype.kind in "iu":
        return "count"
    if lengths.name == "attention_mask":
        return "mask"
    problem = f"cannot tell what the input {lengths.name} ({lengths.dtype}, {rank} axes) holds"
    raise AmbiguousError(problem, "--lengths-form count|fraction|mask|padding-mask")


def _layouts(main: TensorDeclaration, options: ImportOptions) -> list[str]:
    layouts = [layout for layout in LAYOUTS if main.axes is None or len(layout) == len(main.axes)]
    if options.layout:
        layouts = [layout for layout in layouts if layout == options.layout]
    layouts = [layout for layout in layouts if main.size("B", layout) <= 1]
    if not layouts:
        expected = options.layout or f"one of {', '.join(LAYOUTS)}"
        raise InputError(f"its input {main.name} has shape {main.axes}: expected {expected}, with B free or 1")

    def names_agree(layout: str) -> bool:
        for letter, name in zip(layout, main.axes or (), strict=False):
            meanings = [axis for axis, pattern in _AXIS_NAMES.items() if pattern.fullmatch(str(name))]
            # N is a batch beside T, but a count of frames or samples elsewhere.
            if meanings and letter not in meanings and str(name).lower() != "n":
                return False
        return True

    return narrow_down(
        layouts,
        lambda layout: not main.size("T", layout),
        lambda layout: options.sample_rate and main.size("D", layout) == 1,
        names_agree,
        lambda layout: main.name == WAV2VEC2_INPUT and layout == "BT",
        # [1, N] is a waveform; [D, T] needs to show its D.
        lambda layout: layout != "DT" or main.size("D", layout) > 1,
    )
