"""Lower the precision of a graph's matrix products. Only the cache holds the result."""

from collections.abc import Iterator

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import numpy_helper

from bridge.errors import InputError
from bridge.importer.graph import Graph, floats
from bridge.model.device import Precision

_CONTRIB = "com.microsoft"
_BLOCK = 128
# Below this, conversions cost more than they save. It also leaves most input layers exact.
_SMALLEST_SIDE = 64
_INT8_ACTIVATIONS = 4


def lower_precision(content: bytes, precision: Precision) -> bytes:
    """Products with constant float32 weights are changed; everything between them stays float32."""
    model = onnx.load_model_from_string(content)
    graphs = list(_graphs(model.graph))
    constants = {constant.name: constant for graph in graphs for constant in graph.initializer}
    changed = sum(
        _rewrite(graph, f"kaldi_bridge/{precision}/{i}/", constants, precision) for i, graph in enumerate(graphs)
    )
    if not changed:
        raise InputError(f"--precision={precision} has nothing to act on: no float32 MatMul or Gemm is large enough")
    used = {name for graph in graphs for node in graph.node for name in node.input}
    used |= {value.name for graph in graphs for value in (*graph.input, *graph.output)}
    for graph in graphs:
        for index in reversed(range(len(graph.initializer))):
            if graph.initializer[index].name not in used:
                del graph.initializer[index]
    if precision == "int8" and all(entry.domain != _CONTRIB for entry in model.opset_import):
        model.opset_import.add(domain=_CONTRIB, version=1)
    model.ir_version = max(model.ir_version, 4)
    return bytes(model.SerializeToString())


def _graphs(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    yield graph
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from _graphs(attribute.g)


def _rewrite(graph: onnx.GraphProto, prefix: str, constants: dict[str, onnx.TensorProto], precision: Precision) -> int:
    changed = 0
    for index in reversed(range(len(graph.node))):
        node = graph.node[index]
        if (weights := _weights(node, constants)) is None:
            continue
        g = Graph(f"{prefix}{index}/")
        y = (_int8 if precision == "int8" else _fp16)(g, node.input[0], weights)
        g.rename(g.op("Add", y, node.input[2]) if any(node.input[2:]) else y, node.output[0])
        del graph.node[index]
        for new in reversed(g.proto.node):
            graph.node.insert(index, new)
        graph.initializer.extend(g.proto.initializer)
        changed += 1
    return changed


def _weights(node: onnx.NodeProto, constants: dict[str, onnx.TensorProto]) -> NDArray[np.float32] | None:
    """[inputs, outputs], if `node` is a plain product that is worth changing."""
    if node.op_type not in ("MatMul", "Gemm") or (constant := constants.get(node.input[1])) is None:
        return None
    given = {attribute.name: onnx.helper.get_attribute_value(attribute) for attribute in node.attribute}
    is_plain = (given.get("alpha", 1), given.get("beta", 1), given.get("transA", 0)) == (1, 1, 0)
    if not is_plain or constant.data_type != onnx.TensorProto.FLOAT or len(constant.dims) != 2:
        return None
    if min(constant.dims) < _SMALLEST_SIDE:
        return None
    weights = numpy_helper.to_array(constant)
    return weights.T if given.get("transB") else weights


def _fp16(g: Graph, x: str, weights: NDArray[np.float32]) -> str:
    half = g.op("MatMul", g.op("Cast", x, to=onnx.TensorProto.FLOAT16), weights.astype(np.float16))
    return g.op("Cast", half, to=onnx.TensorProto.FLOAT)


def _int8(g: Graph, x: str, weights: NDArray[np.float32]) -> str:
    """Weights and activations get a scale for each block of one row, so no frame affects another."""
    inputs, outputs = weights.shape
    blocks = np.pad(weights.T, ((0, 0), (0, -inputs % _BLOCK))).reshape(outputs, -1, _BLOCK)
    scales = np.maximum(np.abs(blocks).max(axis=-1), 1e-30) / 127
    codes = (np.rint(blocks / scales[..., None]) + 128).astype(np.uint8)
    sizes = {"K": inputs, "N": outputs, "bits": 8, "block_size": _BLOCK}
    return g.op("MatMulNBits", x, codes, floats(scales), domain=_CONTRIB, accuracy_level=_INT8_ACTIVATIONS, **sizes)
