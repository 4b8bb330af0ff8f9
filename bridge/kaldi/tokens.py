"""A CTC model's tokens."""

import json
from collections.abc import Iterator
from pathlib import Path

from bridge.errors import InputError, error_context
from bridge.kaldi.text import read_lines, split_words


def read_tokens(path: Path) -> tuple[str, ...]:
    """The symbols by id, from Hugging Face's vocab.json, `symbol id` lines, or a symbol a line."""
    symbols: dict[int, str] = {}
    for place, symbol, index in _json_entries(path) if path.suffix.lower() == ".json" else _line_entries(path):
        if index in symbols:
            raise InputError(f"{path}: {place}: the id {index} appears twice")
        symbols[index] = symbol
    if (gap := next((index for index in range(len(symbols) or 1) if index not in symbols), None)) is not None:
        raise InputError(f"{path}: expected ids from 0 with no gap, one for each output; {gap} is missing")
    tokens = [symbols[index] for index in range(len(symbols))]
    # icefall lists its disambiguation symbols after the model's outputs.
    while "#0" in tokens and tokens[-1][:1] == "#" and tokens[-1][1:].isdigit():
        tokens.pop()
    if len(set(tokens)) < len(tokens):
        repeated = next(token for token in tokens if tokens.count(token) > 1)
        raise InputError(f"{path}: the symbol {repeated!r} appears twice")
    return tuple(tokens)


def _json_entries(path: Path) -> Iterator[tuple[str, str, int]]:
    with error_context(str(path)):
        try:
            table = json.loads(path.read_bytes())
        except (ValueError, RecursionError) as error:
            raise InputError(f"expected JSON: {error}") from None
        if not isinstance(table, dict) or not all(symbol and type(index) is int for symbol, index in table.items()):
            raise InputError("expected one object that gives each token's id")
    return ((repr(symbol), symbol, index) for symbol, index in table.items())


def _line_entries(path: Path) -> Iterator[tuple[str, str, int]]:
    """Each line's place, symbol and id. A line with an id alone, or with a space alone, is the space."""
    lines = read_lines(path)
    if all(len(split_words(line)) == 1 for _, line in lines):
        raw = path.read_text("utf-8-sig", "surrogateescape").split("\n")
        lines = sorted([*lines, *((number, line) for number, line in enumerate(raw, 1) if line == " ")])
        yield from ((f"line {number}", line, index) for index, (number, line) in enumerate(lines))
        return
    for number, line in lines:
        *symbol, index = split_words(line)
        if len(symbol) > 1 or not (index.isascii() and index.isdigit()):
            raise InputError(f"{path}: line {number}: expected `symbol id`, found {line[:60]!r}")
        yield f"line {number}", symbol[0] if symbol else " ", int(index)
