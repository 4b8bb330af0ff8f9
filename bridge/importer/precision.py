"""Lower the precision of a graph's matrix products. Only the cache holds the result."""

import functools
from collections.abc import Callable, Iterator

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import numpy_helper

from bridge.errors import NoProductsError
from bridge.importer.edits import opset_of, upgraded
from bridge.importer.graph_builder import GraphBuilder, floats, ints
from bridge.model.device import Precision

_CONTRIB = "com.microsoft"
# Seven bits: without VNNI, x86 adds pairs of products in 16 bits, which eight would overflow.
_LARGEST_WEIGHT = 63
# Below this, conversions cost more than they save. It also leaves most input layers exact.
_SMALLEST_SIDE = 64

Change = Callable[[GraphBuilder, str, NDArray[np.float32]], str]


def lower_precision(content: bytes, precision: Precision) -> bytes:
    """Products with constant float32 weights are changed; everything between them stays float32."""
    model = upgraded(onnx.load_model_from_string(content))
    graphs = list(_graphs(model.graph))
    constants = {constant.name: constant for graph in graphs for constant in graph.initializer}
    change: Change = functools.partial(_int8, opset=opset_of(model)) if precision == "int8" else _fp16
    sides = [min(w.shape) for graph in graphs for node in graph.node if (w := _weights(node, constants)) is not None]
    if not sides:
        raise NoProductsError(
            f"--precision={precision} has nothing to act on: expected float32 MatMul or Gemm operators"
        )
    for number, graph in enumerate(graphs):
        _rewrite(graph, f"kaldi_bridge/{precision}/{number}/", constants, change, min(_SMALLEST_SIDE, max(sides)))
    used = {name for graph in graphs for node in graph.node for name in node.input}
    used |= {value.name for graph in graphs for value in (*graph.input, *graph.output)}
    for graph in graphs:
        for index in reversed(range(len(graph.initializer))):
            if graph.initializer[index].name not in used:
                del graph.initializer[index]
    if precision == "int8" and all(entry.domain != _CONTRIB for entry in model.opset_import):
        model.opset_import.add(domain=_CONTRIB, version=1)
    return bytes(model.SerializeToString())


def _graphs(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    yield graph
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from _graphs(attribute.g)


def _rewrite(
    graph: onnx.GraphProto, prefix: str, constants: dict[str, onnx.TensorProto], change: Change, least: int
) -> None:
    for index in reversed(range(len(graph.node))):
        node = graph.node[index]
        if (weights := _weights(node, constants)) is None or min(weights.shape) < least:
            continue
        g = GraphBuilder(f"{prefix}{index}/")
        y = change(g, node.input[0], weights)
        g.rename(g.op("Add", y, node.input[2]) if any(node.input[2:]) else y, node.output[0])
        del graph.node[index]
        for new in reversed(g.proto.node):
            graph.node.insert(index, new)
        graph.initializer.extend(g.proto.initializer)


def _weights(node: onnx.NodeProto, constants: dict[str, onnx.TensorProto]) -> NDArray[np.float32] | None:
    """[inputs, outputs], if `node` is a plain product."""
    if node.op_type not in ("MatMul", "Gemm") or (constant := constants.get(node.input[1])) is None:
        return None
    given = {attribute.name: onnx.helper.get_attribute_value(attribute) for attribute in node.attribute}
    is_plain = (given.get("alpha", 1), given.get("beta", 1), given.get("transA", 0)) == (1, 1, 0)
    if not is_plain or constant.data_type != onnx.TensorProto.FLOAT or len(constant.dims) != 2:
        return None
    weights = numpy_helper.to_array(constant)
    return weights.T if given.get("transB") else weights


def _fp16(g: GraphBuilder, x: str, weights: NDArray[np.float32]) -> str:
    half = g.op("MatMul", g.op("Cast", x, to=onnx.TensorProto.FLOAT16), weights.astype(np.float16))
    return g.op("Cast", half, to=onnx.TensorProto.FLOAT)


def _int8(g: GraphBuilder, x: str, weights: NDArray[np.float32], opset: int) -> str:
    """Quantise a product with a scale for each frame. onnxruntime's own way has one for the whole batch."""
    scales = np.maximum(np.abs(weights).max(axis=0), 1e-30) / _LARGEST_WEIGHT
    codes, zero = np.rint(weights / scales).astype(np.int8), np.array(128, np.uint8)
    rows = g.op("Reshape", x, ints(-1, len(weights)))
    extremes = _along_rows(g, "ReduceMax", rows, opset), g.op("Neg", _along_rows(g, "ReduceMin", rows, opset))
    steps = g.op("Mul", g.op("Max", *extremes, floats(1e-20)), floats(1 / 127))
    quantised = g.op("QuantizeLinear", rows, steps, g.op("Expand", zero, g.op("Shape", steps)), axis=0)
    product = g.op("MatMulIntegerToFloat", quantised, codes, floats(1), floats(scales), zero, domain=_CONTRIB)
    shape = g.op("Concat", g.slice(g.op("Shape", x), 0, 0, -1), ints(weights.shape[1]), axis=0)
    return g.op("Reshape", g.op("Mul", product, g.op("Unsqueeze", steps, ints(1))), shape)


def _along_rows(g: GraphBuilder, kind: str, x: str, opset: int) -> str:
    return g.op(kind, x, ints(1), keepdims=0) if opset >= 18 else g.op(kind, x, axes=[1], keepdims=0)
