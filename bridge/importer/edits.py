"""Edits to finished ONNX graphs."""

import onnx
from onnx import external_data_helper, version_converter

from bridge.errors import InputError
from bridge.importer.graph_builder import GraphBuilder, ints
from bridge.importer.nnet1.layer import Layer
from bridge.model.description import Signature
from bridge.model.split_model import FOOTER, PLACEHOLDER

# Operators that move values about without changing them.
_RESHAPING = ("Cast", "Flatten", "Identity", "Reshape", "Squeeze", "Transpose", "Unsqueeze")
# From here on, the operators that `GraphBuilder` emits have the same form.
_OLDEST_OPSET = 13
_PREFIX = "kaldi_bridge/"
_LEAST_SPLIT_BYTES, _ALIGNMENT_BYTES = 1 << 16, 64


def expose_logits(graph: onnx.GraphProto, output: str) -> str:
    """If `output` comes from a softmax, add an output that skips it, and return its name."""
    name = f"{_PREFIX}logits"
    if any(value.name == name for value in graph.output):
        return name
    producers = {value: node for node in graph.node for value in node.output}
    added: list[onnx.NodeProto] = []

    def without_softmax(value: str) -> str | None:
        node = producers.pop(value, None)
        if node is None or node.op_type not in ("Softmax", "Concat", *_RESHAPING):
            return None
        if node.op_type == "Softmax":
            return str(node.input[0])
        copy = onnx.NodeProto()
        copy.CopyFrom(node)
        for index in range(len(node.input) if node.op_type == "Concat" else 1):
            if not (source := without_softmax(node.input[index])):
                return None
            copy.input[index] = source
        copy.name = copy.output[0] = f"{name}/{value}"
        added.append(copy)
        return copy.name

    if not (logits := without_softmax(output)):
        return ""
    graph.node.extend([*added, onnx.helper.make_node("Identity", [logits], [name], name)])
    graph.output.add(name=name, type=next(value.type for value in graph.output if value.name == output))
    return name


def prepend(model: onnx.ModelProto, signature: Signature, layer: Layer, input_dim: int) -> onnx.ModelProto:
    """The model with `layer` in front. Its input changes only in having `input_dim` columns."""
    model = upgraded(model)
    graph, layout = model.graph, signature.input_layout
    declared = next(value for value in graph.input if value.name == signature.input).type.tensor_type
    g = GraphBuilder(f"{_PREFIX}{len(graph.node)}/")
    x = g.op("Cast", signature.input, to=onnx.TensorProto.FLOAT)
    if "B" not in layout:
        x, layout = g.op("Unsqueeze", x, ints(0)), "B" + layout
    x = layer.emit(g, g.op("Transpose", x, perm=[layout.index(axis) for axis in "BTD"]))
    x = g.op("Transpose", x, perm=["BTD".index(axis) for axis in layout])
    if "B" not in signature.input_layout:
        x = g.op("Squeeze", x, ints(0))
    _replace_uses(graph, signature.input, g.op("Cast", x, to=declared.elem_type))
    if declared.shape.dim:
        declared.shape.dim[signature.input_layout.index("D")].dim_value = input_dim
    nodes = [*g.proto.node, *graph.node]
    del graph.node[:]
    graph.node.extend(nodes)
    graph.initializer.extend(g.proto.initializer)
    stale = [value for value in graph.value_info if value.name == signature.input]
    for value in stale:
        graph.value_info.remove(value)
    return model


def opset_of(model: onnx.ModelProto) -> int:
    """The version of the standard operators."""
    return next((entry.version for entry in model.opset_import if entry.domain in ("", "ai.onnx")), 0)


def upgraded(model: onnx.ModelProto) -> onnx.ModelProto:
    """The model at versions that what `GraphBuilder` emits can be added to."""
    if (opset := opset_of(model)) < _OLDEST_OPSET:
        try:
            model = version_converter.convert_version(model, _OLDEST_OPSET)
        except (RuntimeError, version_converter.ConvertError) as error:
            raise InputError(f"expected opset {_OLDEST_OPSET} or later, found {opset}: {error}") from None
    # Before IR version 4, every constant also had to be listed as an input.
    model.ir_version = max(model.ir_version, 4)
    return model


def _replace_uses(graph: onnx.GraphProto, old: str, new: str) -> None:
    for node in graph.node:
        node.input[:] = [new if name == old else name for name in node.input]
        for attribute in node.attribute:
            if attribute.HasField("g"):
                _replace_uses(attribute.g, old, new)


def split_weights(content: bytes) -> memoryview:
    """The content of a `SplitModel`."""
    model, result = onnx.load_model_from_string(content), bytearray()
    for constant in model.graph.initializer:
        if len(data := constant.raw_data) >= _LEAST_SPLIT_BYTES:
            external_data_helper.set_external_data(constant, PLACEHOLDER, len(result), len(data))
            constant.ClearField("raw_data")
            result += data + bytes(-len(data) % _ALIGNMENT_BYTES)
    result += model.SerializeToString() + FOOTER.pack(len(result))
    return memoryview(result)
