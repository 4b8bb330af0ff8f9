"""Build ONNX graphs from standard operators."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from numpy.typing import ArrayLike, NDArray
from onnx import helper, numpy_helper

from bridge import __version__
from bridge.errors import InputError

# Pinned, because the newest onnx writes versions that onnxruntime does not read yet.
OPSET = 17
IR_VERSION = 8
END = np.iinfo(np.int64).max

# Far above any real network. A damaged size must not make us build huge tables or millions of operators.
MAX_COLUMNS = 1 << 20
MAX_PARTS = 4096
MAX_TABLE = 1 << 23
MAX_OFFSET = 10_000

Operand = str | NDArray[Any]


def check_limit(limit: int, count: int, what: str) -> int:
    """Return `count`, or refuse the model if that is beyond the limit."""
    if count > limit:
        raise InputError(f"expected at most {limit} {what}, found {count}")
    return count


def ints(*values: int) -> NDArray[np.int64]:
    """An int64 vector operand."""
    return np.array(values, np.int64)


def floats(values: ArrayLike) -> NDArray[np.float32]:
    """A float32 operand."""
    return np.asarray(values, np.float32)


def tensor(name: str, *shape: int | str | None, element: int = onnx.TensorProto.FLOAT) -> onnx.ValueInfoProto:
    """The declaration of an input or output; with no `shape`, of any rank."""
    return helper.make_tensor_value_info(name, element, shape or None)


class GraphBuilder:
    """Nodes and constants so far. Values are names; frames are [B, T, D] unless a caller says otherwise."""

    def __init__(self, prefix: str = "") -> None:
        self.proto = onnx.GraphProto(name=prefix or "network")
        self._prefix = prefix
        self._numbers = itertools.count()

    def name(self, stem: str) -> str:
        """A name that nothing else has."""
        return f"{self._prefix}{stem}_{next(self._numbers)}"

    def constant(self, value: NDArray[Any], name: str = "") -> str:
        """Store `value` in the graph."""
        name = name or self.name("const")
        self.proto.initializer.append(numpy_helper.from_array(value, name))
        return name

    def op(self, kind: str, *inputs: Operand, to_name: str = "", **attributes: Any) -> str:
        """Add an operator with one output."""
        return self.multi(kind, inputs, [to_name or self.name(kind)], **attributes)[0]

    def multi(self, kind: str, inputs: Sequence[Operand], outputs: list[str], **attributes: Any) -> list[str]:
        """Add an operator with any number of outputs."""
        names = [value if isinstance(value, str) else self.constant(value) for value in inputs]
        self.proto.node.append(helper.make_node(kind, names, outputs, outputs[0], **attributes))
        return outputs

    def rename(self, value: str, name: str) -> str:
        """Give `value` a public name. Unlike an Identity between two outputs, this copies nothing."""
        users = [node for node in self.proto.node if value in (*node.input, *node.output)]
        if not any(value in node.output and node.name == value for node in users):
            return self.op("Identity", value, to_name=name)
        for node in users:
            for names in (node.input, node.output):
                names[:] = [name if old == value else old for old in names]
        return name

    def slice(self, x: str, axis: int, start: int, end: int = END, step: int = 1) -> str:
        """x[start:end:step] along `axis`."""
        if (start, end, step) == (0, END, 1):
            return x
        return self.op("Slice", x, ints(start), ints(end), ints(axis), ints(step))

    def split(self, x: str, sizes: Sequence[int]) -> list[str]:
        """Consecutive groups of columns."""
        return self.multi("Split", [x, ints(*sizes)], [self.name("Split") for _ in sizes], axis=-1)

    def concat(self, parts: Sequence[str]) -> str:
        """Columns side by side."""
        return parts[0] if len(parts) == 1 else self.op("Concat", *parts, axis=-1)

    def regroup(self, x: str, *shape: int) -> str:
        """Reshape each frame."""
        return self.op("Reshape", x, ints(0, 0, *shape))

    def sum(self, x: str, axis: int = -1, *, keep: bool = False) -> str:
        """The sum along `axis`."""
        return self.op("ReduceSum", x, ints(axis), keepdims=int(keep))

    def max_of_columns(self, x: str, pools: NDArray[np.int64]) -> str:
        """For each row of `pools`, the largest of the columns that it lists."""
        check_limit(MAX_PARTS, pools.shape[1], "columns in a pool")
        return self.op("Max", *(self.op("Gather", x, np.array(columns), axis=-1) for columns in pools.T))

    def distinct(self, values: Sequence[str]) -> list[str]:
        """Make `values` fit to be a graph's outputs: each made here by an operator, and none given twice."""
        unused = {name for node in self.proto.node for name in node.output}
        names = []
        for value in values:
            names.append(value if value in unused else self.op("Identity", value))
            unused.discard(value)
        return names

    def affine(self, x: str, weights: NDArray[Any], bias: NDArray[Any] | None = None) -> str:
        """x times Kaldi's [outputs, inputs] `weights`, plus `bias`."""
        product = self.op("MatMul", x, floats(weights.T))
        return product if bias is None or not bias.any() else self.op("Add", product, floats(bias))

    def finish(self, inputs: Sequence[onnx.ValueInfoProto], outputs: Sequence[onnx.ValueInfoProto]) -> onnx.GraphProto:
        """The graph, with its interface."""
        self.proto.input.extend(inputs)
        self.proto.output.extend(outputs)
        return self.proto


def make_model(graph: onnx.GraphProto) -> onnx.ModelProto:
    """A model at the pinned versions."""
    return helper.make_model(
        graph,
        opset_imports=[helper.make_opsetid("", OPSET)],
        ir_version=IR_VERSION,
        producer_name="kaldi-bridge",
        producer_version=__version__,
    )
