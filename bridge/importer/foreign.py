"""Work out how to call an ONNX model that was exported elsewhere."""

import re
from typing import Literal

import numpy as np
import onnx

from bridge.errors import InputError
from bridge.importer.edits import expose_logits
from bridge.model.description import Description, Signature
from bridge.model.session import Session

_PROBE_FRAMES = 100


def describe(model: onnx.ModelProto) -> Description:
    """Inspect a model with one input, [T, D] or [B, T, D], and run it once. It may gain a logits output."""
    constants = {constant.name for constant in model.graph.initializer}
    inputs = [value for value in model.graph.input if value.name not in constants]
    if len(inputs) != 1 or len(model.graph.output) != 1:
        raise InputError(
            f"expected one input and one output, found {len(inputs)} and {len(model.graph.output)}"
        )
    declared, output = inputs[0].type.tensor_type, model.graph.output[0].name
    dims = declared.shape.dim
    is_time_major = len(dims) == 3 and (dims[1].dim_value == 1 or re.match("(?i)b", dims[1].dim_param))
    if len(dims) not in (2, 3) or not dims[-1].dim_value or is_time_major:
        raise InputError("expected an input of shape [T, D] or [B, T, D]")
    dtype = onnx.helper.tensor_dtype_to_np_dtype(declared.elem_type)
    logits = expose_logits(model.graph, output)
    shape = (1, dims[-2].dim_value or _PROBE_FRAMES, dims[-1].dim_value)[-len(dims) :]
    probe = np.random.default_rng(0).standard_normal(shape).astype(dtype)
    (result,) = Session(model.SerializeToString()).run([output], {inputs[0].name: probe})
    if result.ndim not in (2, 3) or (result.ndim == 3 and len(result) != 1):
        raise InputError(f"expected an output of shape [T, P] or [B, T, P], found {result.shape}")
    layouts = ["BTD"[-rank:] for rank in (len(dims), result.ndim)]
    signature = Signature(inputs[0].name, layouts[0], output, layouts[1], dtype.name, logits)
    is_normalised = (result >= 0).all() and np.allclose(result.sum(-1), 1, atol=1e-2)
    kind: Literal["probabilities", "logits"] = "probabilities" if logits or is_normalised else "logits"
    return Description("onnx", signature, shape[-1], result.shape[-1], kind, "alone")
