"""Make a deterministic lattice as small as it can be. Few ask for it, so it is plain Python."""

import numpy as np

from bridge.lattice.lattice import ARC, Lattice

_SYMBOL_BYTES = 4
_STEPS_A_COST = 1024

# label, string, target, graph cost, acoustic cost
Arc = tuple[int, bytes, int, float, float]


def minimize(lattice: Lattice) -> Lattice:
    """Push strings and costs toward the start, and merge the states whose arcs are then the same."""
    symbols, bounds = lattice.symbols.tobytes(), lattice.first_arc.tolist()
    uses = np.bincount(lattice.arcs["next"], minlength=lattice.state_count).tolist()
    # For each state that is still needed: the string and costs taken off its arcs, and the state that it became.
    pushed: dict[int, tuple[bytes, float, float, int]] = {lattice.state_count - 1: (b"", 0.0, 0.0, 0)}
    merged: list[list[Arc]] = [[]]
    numbers: dict[tuple[object, ...], int] = {}
    for state in reversed(range(lattice.state_count - 1)):
        arcs: list[Arc] = []
        for label, target, graph, acoustic, start, length in lattice.arcs[bounds[state] : bounds[state + 1]].tolist():
            uses[target] -= 1
            rest, more_graph, more_acoustic, number = pushed[target] if uses[target] else pushed.pop(target)
            string = symbols[_SYMBOL_BYTES * start : _SYMBOL_BYTES * (start + length)] + rest
            arcs.append((label, string, number, graph + more_graph, acoustic + more_acoustic))
        prefix, graph, acoustic = _common_part(arcs) if state else (b"", 0.0, 0.0)
        arcs = sorted((label, s[len(prefix) :], to, g - graph, a - acoustic) for label, s, to, g, a in arcs)
        identity = tuple((*arc[:3], round(arc[3] * _STEPS_A_COST), round(arc[4] * _STEPS_A_COST)) for arc in arcs)
        if numbers.setdefault(identity, len(merged)) == len(merged):
            merged.append(arcs)
        pushed[state] = prefix, graph, acoustic, numbers[identity]
    return _reversed_lattice(merged)


def _common_part(arcs: list[Arc]) -> tuple[bytes, float, float]:
    """The string that all begin with, and the costs of the best."""
    low, high = (np.frombuffer(pick(arc[1] for arc in arcs), np.int32) for pick in (min, max))
    size = min(len(low), len(high))
    differing = np.flatnonzero(low[:size] != high[:size])
    *_, graph, acoustic = min(arcs, key=lambda arc: arc[3] + arc[4])
    return low[: differing[0] if len(differing) else size].tobytes(), graph, acoustic


def _reversed_lattice(states: list[list[Arc]]) -> Lattice:
    """Build a lattice from each state's arcs, for `states` that are numbered from the end."""
    records, symbols = [], bytearray()
    for label, string, target, graph, acoustic in (arc for arcs in reversed(states) for arc in arcs):
        place = len(symbols) // _SYMBOL_BYTES, len(string) // _SYMBOL_BYTES
        records.append((label, len(states) - 1 - target, graph, acoustic, *place))
        symbols += string
    first_arc = np.cumsum([0, *map(len, reversed(states))], dtype=np.uint32)
    return Lattice(first_arc, np.array(records, ARC), np.frombuffer(symbols, np.int32))
