"""A CTC model's tokens."""

from pathlib import Path

from bridge.errors import InputError
from bridge.kaldi.text import read_lines, split_words


def read_tokens(path: Path) -> tuple[str, ...]:
    """The symbols of a file of `symbol id` lines, by id. A line with an id alone is the space."""
    symbols: dict[int, str] = {}
    for number, line in read_lines(path):
        *symbol, index = split_words(line)
        if len(symbol) > 1 or not (index.isascii() and index.isdigit()):
            raise InputError(f"{path}: line {number}: expected `symbol id`, found {line[:60]!r}")
        if int(index) in symbols:
            raise InputError(f"{path}: line {number}: the id {index} appears twice")
        symbols[int(index)] = symbol[0] if symbol else " "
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
