"""Read an nnet3 file. Every component is `<Name> values...` pairs, so one parser serves them all."""

import re
import struct
from dataclasses import dataclass, field

import numpy as np

from bridge.arrays import Array
from bridge.errors import InputError, error_context
from bridge.importer.graph_builder import MAX_COLUMNS
from bridge.kaldi.objects import ObjectReader
from bridge.kaldi.text import to_text

# In binary these look like a lone integer until one knows better.
_INTEGER_LISTS = ("ColumnMap", "RequiredTimeOffsets", "Sizes", "TimeOffsets")
_MAX_NESTING = 10

# A binary number stays bytes, because only its user knows whether it is an integer.
FieldValue = bytes | str | list[int] | Array


@dataclass
class Component:
    """A component's type and fields."""

    type: str
    fields: dict[str, list[FieldValue]] = field(default_factory=dict)
    children: list["Component"] = field(default_factory=list)

    def integer(self, name: str, default: int | None = None, *, least: int = 1) -> int:
        """A size or count."""
        if default is not None and name not in self.fields:
            return default
        if not least <= (value := self._number(name, "<i")) <= MAX_COLUMNS or value != int(value):
            raise InputError(f"<{name}> is {value}: expected a whole number from {least} to {MAX_COLUMNS}")
        return int(value)

    def real(self, name: str, default: float | None = None) -> float:
        """A field that holds one number."""
        return default if default is not None and name not in self.fields else self._number(name, "<f")

    def flag(self, name: str) -> bool:
        """A boolean. Some are written as a bare token, and only when true."""
        return all(isinstance(value, str) and value == "T" for value in self.fields.get(name, ["F"]))

    def integers(self, name: str) -> list[int]:
        """A list of integers, which old models store as a float vector."""
        value = self._value(name)
        return value if isinstance(value, list) else [round(x) for x in self.vector(name).tolist()]

    def vector(self, name: str) -> Array:
        """A vector of parameters."""
        return self.matrix(name).ravel()

    def matrix(self, name: str) -> Array:
        """A matrix of parameters."""
        value = self._value(name)
        if not isinstance(value, np.ndarray) or not (np.abs(value) <= np.finfo(np.float32).max).all():
            raise InputError(f"<{name}>: expected an array with no NaN or inf")
        return np.atleast_2d(value)

    def _value(self, name: str) -> FieldValue:
        if not self.fields.get(name):
            raise InputError(f"expected a value for <{name}>")
        return self.fields[name][0]

    def _number(self, name: str, form: str) -> float:
        value = self._value(name)
        try:
            if isinstance(value, bytes):
                number = float(struct.unpack("<d" if len(value) == 8 else form, value)[0])
            else:
                number = float(value if isinstance(value, str) else "nan")
        except ValueError:
            number = float("nan")
        if not np.isfinite(number):
            raise InputError(f"<{name}>: expected a number")
        return number


@dataclass(frozen=True)
class NodeLine:
    """A line of the network's config, such as `component-node name=a component=a input=b`."""

    kind: str
    values: dict[str, str]

    def __getitem__(self, name: str) -> str:
        if name not in self.values:
            raise InputError(f"expected {name}= on its line")
        return self.values[name]

    def integer(self, name: str, least: int = 1) -> int:
        """A size or offset."""
        if not re.fullmatch(r"[0-9]{1,7}", self[name]) or not least <= int(self[name]) <= MAX_COLUMNS:
            raise InputError(f"{name}={self[name]}: expected a whole number from {least} to {MAX_COLUMNS}")
        return int(self[name])


@dataclass(frozen=True)
class Nnet3:
    """A file's content. `priors` is empty for a raw network and for a chain model."""

    nodes: dict[str, NodeLine]
    components: dict[str, Component]
    priors: Array


def read_nnet3(reader: ObjectReader) -> Nnet3:
    """Read a `.raw` network or a `.mdl` acoustic model."""
    is_acoustic_model = (first := reader.token()) == "<TransitionModel>"
    if is_acoustic_model:
        reader.skip_past(b"</TransitionModel>")
        reader.skip_space()
        first = reader.token() if reader.peek() else "the end of the file"
    if first != "<Nnet3>":
        raise InputError(f"expected an nnet3 network, found {first[:40]!r}")
    nodes = _read_nodes(reader)
    reader.expect("<NumComponents>")
    components = {}
    for _ in range(reader.integer()):
        reader.expect("<ComponentName>")
        name = reader.token()
        with error_context(f"component {name}"):
            components[name] = _read_component(reader, reader.token(), 0)
    reader.expect("</Nnet3>")
    if not is_acoustic_model:
        return Nnet3(nodes, components, np.empty(0))
    for token in ("<LeftContext>", "<RightContext>"):
        reader.expect(token)
        reader.integer()
    reader.expect("<Priors>")
    return Nnet3(nodes, components, reader.array(1))


def _read_nodes(reader: ObjectReader) -> dict[str, NodeLine]:
    reader.skip_space()
    nodes = {}
    while line := to_text(reader.stream.readline()).strip():
        kind, *pairs = re.split(r"\s([a-z-]+)=", line)
        node = NodeLine(kind.strip(), {k: v.strip() for k, v in zip(pairs[::2], pairs[1::2], strict=True)})
        if node.kind not in ("input-node", "component-node", "dim-range-node", "output-node"):
            raise InputError(f"expected a node, found {line[:60]!r}")
        with error_context(f"node {line[:60]!r}"):
            nodes[node["name"]] = node
    return nodes


def _read_component(reader: ObjectReader, opening: str, depth: int) -> Component:
    if not re.fullmatch(r"<\w+>", opening) or depth > _MAX_NESTING:
        raise InputError(f"expected a component's type, found {opening[:40]!r}")
    component = Component(opening[1:-1])
    # Old versions of some components close with their opening token.
    closings = (f"</{component.type}>", *([] if component.type == "CompositeComponent" else [opening]))
    while (token := reader.token()) not in closings:
        if not re.fullmatch(r"</?\w+>", token) or token == "<ComponentName>":
            raise InputError(f"expected a field or {closings[0]}, found {token[:40]!r}")
        name = token[1:-1]
        if component.type == "CompositeComponent" and name.endswith("Component"):
            component.children.append(_read_component(reader, token, depth + 1))
        elif name == "Offsets" and "ConvolutionModel" in component.fields:
            component.fields[name] = [reader.integers(per_item=2)]
        elif name in _INTEGER_LISTS and reader.peek() != b"F":
            component.fields[name] = [reader.integers()]
        else:
            component.fields[name] = values = []
            while reader.peek() != b"<":
                values.append(_read_value(reader))
    return component


def _read_value(reader: ObjectReader) -> FieldValue:
    if not reader.binary:
        return reader.array(2) if reader.peek() == b"[" else reader.token()
    ahead = reader.look_ahead(2)
    if ahead in (b"FM", b"DM", b"CM", b"FV", b"DV"):
        return reader.array(2 if ahead.endswith(b"M") else 1)
    first = bytes(reader.read(1))
    if first in (b"T", b"F"):
        return first.decode()
    if first not in (b"\4", b"\x08"):
        raise InputError(f"expected a number, a boolean or an array, found the byte {first!r}")
    return bytes(reader.read(first[0]))
