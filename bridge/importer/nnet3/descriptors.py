"""Descriptors such as `Append(Offset(a, -1), IfDefined(b))`: parse them, and make nodes of them."""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from bridge.errors import InputError, UnsupportedModelError
from bridge.importer.graph_builder import MAX_COLUMNS, MAX_OFFSET
from bridge.importer.nnet3 import ir
from bridge.importer.nnet3.ir import Edge

_MAX_DEPTH = 100
# For each function: d is a descriptor, n a number, w a word; * repeats and ? is optional.
_ARGUMENTS = {
    "Append": "dd*", "Sum": "dd*", "Switch": "dd*", "Failover": "dd", "IfDefined": "d", "Offset": "dnn?",
    "Round": "dn", "ReplaceIndex": "dwn", "Scale": "nd", "Const": "nn",
}  # fmt: skip


@dataclass(frozen=True)
class Term:
    """A node's name, or a function with its descriptors, numbers and word."""

    head: str
    parts: tuple["Term", ...] = ()
    numbers: tuple[float, ...] = ()
    word: str = ""

    @property
    def modulus(self) -> int:
        """The period in time after which this descriptor repeats. Kaldi makes chunks a multiple of it."""
        if self.head == "Round":
            return _integer(self.numbers[0], 1)
        if self.head == "ReplaceIndex":
            return 1
        return math.lcm(len(self.parts) if self.head == "Switch" else 1, *(p.modulus for p in self.parts))

    def names(self, *, at_any_time: bool = False) -> list[str]:
        """The nodes that it reads; with `at_any_time`, except those whose time it fixes."""
        if self.head not in _ARGUMENTS:
            return [self.head]
        if at_any_time and self.word == "t":
            return []
        return [name for part in self.parts for name in part.names(at_any_time=at_any_time)]


def parse(text: str) -> Term:
    """The term that `text` spells."""
    tokens = re.findall(r"[(),]|[^\s(),]+", text)[::-1]
    try:
        term = _parse_term(tokens, 0)
        if tokens:
            raise ValueError(text)
    except (IndexError, ValueError):
        raise InputError(f"expected a descriptor, found {text[:80]!r}") from None
    return term


def _parse_term(tokens: list[str], depth: int) -> Term:
    head = tokens.pop()
    if head not in _ARGUMENTS:
        return Term(head)
    arguments = []
    if tokens.pop() != "(" or depth > _MAX_DEPTH:
        raise ValueError(head)
    separator = ","
    while separator == ",":
        arguments.append(_parse_term(tokens, depth + 1))
        separator = tokens.pop()
    letters = _ARGUMENTS[head].strip("*?")
    kinds = (letters + letters[-1] * len(arguments))[: len(arguments)]
    if separator != ")" or not re.fullmatch(_ARGUMENTS[head], kinds):
        raise ValueError(head)
    of_kind = {kind: [a for a, k in zip(arguments, kinds, strict=True) if k == kind] for kind in "dnw"}
    numbers = tuple(float(term.head) for term in of_kind["n"])
    if not all(map(math.isfinite, numbers)):
        raise ValueError(head)
    return Term(head, tuple(of_kind["d"]), numbers, "".join(term.head for term in of_kind["w"]))


def lower_descriptor(term: Term, node: Callable[[str], Edge]) -> Edge:
    """The edge for `term`, given a way to look up nodes."""
    parts = [lower_descriptor(part, node) for part in term.parts]
    if term.head in ("Sum", "Failover") and len({part.dim for part in parts}) > 1:
        raise InputError(f"{term.head} joins {' and '.join(str(part.dim) for part in parts)} columns")
    match term.head, term.numbers:
        case "Append", _:
            return ir.concat(parts)
        case "Sum", _:
            dim = parts[0].dim
            return ir.make(ir.Mix([np.ones(dim)] * len(parts), np.zeros(dim)), dim, *parts)
        case "Scale", (scale,):
            return ir.scaled(parts[0], scale)
        case "Const", (value, columns):
            return ir.constant(np.full(_integer(columns, 1, MAX_COLUMNS), value))
        case "Offset", (frames,) | (frames, 0):
            return parts[0].shifted(_integer(frames, -MAX_OFFSET))
        case "Round", (modulus,):
            return ir.make(ir.Round(_integer(modulus, 1)), parts[0].dim, parts[0])
        case "IfDefined" | "Failover", _:
            return ir.make(ir.Failover(), parts[0].dim, *parts)
        case "ReplaceIndex", (0,) if term.word in ("t", "x"):
            # x is always 0 here, and `lower` has checked that t is fixed only for i-vectors.
            return parts[0]
        case "Switch" | "Offset" | "ReplaceIndex", _:
            raise UnsupportedModelError(f"this use of the descriptor {term.head} is not supported")
    return node(term.head)


def _integer(value: float, least: int, most: int = MAX_OFFSET) -> int:
    if value != int(value) or not least <= value <= most:
        raise InputError(f"expected a whole number from {least} to {most} in a descriptor, found {value:g}")
    return int(value)
