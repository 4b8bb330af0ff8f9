"""Rewrites that leave every value, and the times at which it exists, as they were."""

from collections import Counter
from collections.abc import Callable

import numpy as np

from bridge.blas import product
from bridge.errors import InputError
from bridge.importer.nnet3 import ir
from bridge.importer.nnet3.ir import Edge, Node, Weights

# How many nodes read each node.
Readers = Counter[Node]
# Deferred scales multiply up from layer to layer. This keeps the sums well inside float16's range.
_LEAST_DEFERRED = 1 / 32


def fold(output: Node) -> None:
    """Fold scales, batch-norms and fixed affines into their neighbours, and lift work out of recurrences."""
    _check_no_empty_cycle(output)
    _rewrite(output, (_skip_copies, _narrow_columns, _absorb_inputs))
    _defer_scales(output)
    _rewrite(output, (_skip_copies, _absorb_scale))
    _rewrite(output, (_skip_copies, _absorb_linear))
    for group in ir.groups(output):
        for node in group if ir.is_recurrent(group) else []:
            _lift(node, set(group))


def _rewrite(output: Node, rules: tuple[Callable[[Node, Readers], bool], ...]) -> None:
    changed = True
    while changed:
        changed = False
        nodes = ir.nodes(output)
        readers = Counter(source for node in nodes for source in {edge.node for edge in node.inputs})
        for node in nodes:
            for rule in rules:
                before = {edge.node for edge in node.inputs}
                if rule(node, readers):
                    changed = True
                    # Counts may now be too high, which only puts a rewrite off until the next round.
                    readers.update({edge.node for edge in node.inputs} - before)


def _check_no_empty_cycle(output: Node) -> None:
    """Refuse a cycle of nodes that has no IfDefined.

    A recurrence with no IfDefined could never start, and would be unrolled for ever.
    """
    nodes = ir.nodes(output)
    required = {node: Node(node.op, node.dim) for node in nodes}
    for node, copy in required.items():
        edges = node.inputs[1:] if isinstance(node.op, ir.Failover) else node.inputs
        copy.inputs = [Edge(required[edge.node]) for edge in edges]
    if any(map(ir.is_recurrent, ir.groups(Node(ir.Concat(), 0, [Edge(n) for n in required.values()])))):
        raise InputError("it has a recurrence that cannot start: expected IfDefined around its offset")


def _through(edge: Edge) -> list[Edge]:
    """The inputs of `edge`'s node, as seen by the reader of `edge`."""
    return [inner.shifted(edge.offset) for inner in edge.node.inputs]


def _is_scale(node: Node) -> bool:
    return isinstance(node.op, ir.Mix) and len(node.inputs) == 1


def _is_copy(node: Node) -> bool:
    if len(node.inputs) != 1:
        return False
    if isinstance(node.op, ir.Mix):
        return bool((node.op.scales[0] == 1).all() and not node.op.shift.any())
    return isinstance(node.op, ir.Concat | ir.Columns) and node.dim == node.inputs[0].dim


def _skip_copies(node: Node, _: Readers) -> bool:
    changed = False
    for index, edge in enumerate(node.inputs):
        while _is_copy(edge.node):
            (edge,) = _through(edge)
            node.inputs[index], changed = edge, True
    return changed


def _narrow_columns(node: Node, _: Readers) -> bool:
    """An Apply of columns that were only just appended takes the parts themselves."""
    if not isinstance(node.op, ir.Apply) or len(node.inputs) < 2:
        return False
    wholes = {edge.node.inputs[0] if isinstance(edge.node.op, ir.Columns) else None for edge in node.inputs}
    whole = wholes.pop()
    if wholes or whole is None or not isinstance(whole.node.op, ir.Concat):
        return False
    # All the parts must still be read, or the node would exist at more times than before.
    parts = _through(whole)
    starts = np.cumsum([0, *(part.dim for part in parts)])[:-1].tolist()
    taken = [(getattr(edge.node.op, "start", None), edge.dim, edge.offset) for edge in node.inputs]
    if taken != [(start, part.dim, 0) for start, part in zip(starts, parts, strict=True)]:
        return False
    node.inputs = parts
    return True


def _absorb_inputs(node: Node, _: Readers) -> bool:
    """A Linear takes in the appends and scales that feed it; a Mix, the scales."""
    if isinstance(node.op, ir.Mix):
        return _absorb_into_mix(node, node.op)
    if not isinstance(node.op, ir.Linear):
        return False
    terms: list[tuple[Edge, Weights]] = []
    bias, changed = node.op.bias, False
    for edge, weights in zip(node.inputs, node.op.weights, strict=True):
        op, inner = edge.node.op, _through(edge)
        if isinstance(op, ir.Concat):
            terms += zip(inner, np.split(weights, np.cumsum([e.dim for e in inner])[:-1], axis=1), strict=True)
        elif isinstance(op, ir.Mix) and len(inner) == 1:
            terms.append((inner[0], (weights * op.scales[0]).astype(np.float32)))
            bias = bias + product(weights, op.shift)
        else:
            terms.append((edge, weights))
            continue
        changed = True
    if changed:
        _set_linear(node, terms, bias)
    return changed


def _absorb_into_mix(node: Node, mix: ir.Mix) -> bool:
    changed = False
    for index, edge in enumerate(node.inputs):
        if isinstance(op := edge.node.op, ir.Mix) and _is_scale(edge.node):
            mix.shift = mix.shift + mix.scales[index] * op.shift
            mix.scales[index] = mix.scales[index] * op.scales[0]
            (node.inputs[index],) = _through(edge)
            changed = True
    return changed


def _defer_scales(output: Node) -> None:
    """A residual sum a * x + y + b becomes x + y / a, and its readers take over the a and the b."""
    nodes = [group[0] for group in ir.groups(output) if not ir.is_recurrent(group)]
    readers: dict[Node, list[Node]] = {}
    for node in ir.nodes(output):
        for edge in node.inputs:
            readers.setdefault(edge.node, []).append(node)
    for node in nodes:
        is_absorbed = node in readers and all(isinstance(r.op, ir.Linear | ir.Mix) for r in readers[node])
        if not isinstance(mix := node.op, ir.Mix) or len(node.inputs) < 2 or not is_absorbed:
            continue
        common = next((s[0] for s in mix.scales if (s == s[0]).all() and _LEAST_DEFERRED <= s[0] < 1), 1.0)
        total = ir.make(ir.Mix([scale / common for scale in mix.scales], np.zeros(node.dim)), node.dim, *node.inputs)
        node.op, node.inputs = ir.Mix([np.full(node.dim, common)], mix.shift), [total]
        for reader in readers[node]:
            _absorb_inputs(reader, Readers())


def _absorb_scale(node: Node, readers: Readers) -> bool:
    """A Linear that only a Mix reads takes the Mix's scale, also across a ReLU if the scale is positive."""
    if not isinstance(mix := node.op, ir.Mix):
        return False
    changed = False
    for index, (edge, scale) in enumerate(zip(node.inputs, mix.scales, strict=True)):
        chain = [edge.node]
        if isinstance(edge.node.op, ir.Apply) and edge.node.op.name == "Relu" and (scale > 0).all():
            chain.append(edge.node.inputs[0].node)
        is_read_once = sum(other.node is edge.node for other in node.inputs) == 1
        is_private = is_read_once and all(readers[link] == 1 for link in chain)
        if not isinstance(op := chain[-1].op, ir.Linear) or not is_private:
            continue
        shift = mix.shift if len(chain) == 1 else np.zeros_like(mix.shift)
        if (scale != 1).any() or shift.any():
            op.weights = [(weights * scale[:, None]).astype(np.float32) for weights in op.weights]
            op.bias = op.bias * scale + shift
            mix.scales[index], mix.shift = np.ones_like(scale), mix.shift - shift
            changed = True
    return changed


def _absorb_linear(node: Node, readers: Readers) -> bool:
    """Two Linears in a row become one, where that takes fewer multiplications: an LDA, but no bottleneck."""
    if not isinstance(op := node.op, ir.Linear):
        return False
    for first in dict.fromkeys(edge.node for edge in node.inputs):
        if not isinstance(first.op, ir.Linear) or readers[first] > 1:
            continue
        uses = [edge for edge in node.inputs if edge.node is first]
        apart = node.dim * first.dim * len(uses) + first.dim * sum(edge.dim for edge in first.inputs)
        if node.dim * sum(edge.dim for edge in {inner for use in uses for inner in _through(use)}) > apart:
            continue
        terms: list[tuple[Edge, Weights]] = []
        bias = op.bias
        for edge, weights in zip(node.inputs, op.weights, strict=True):
            if edge.node is first:
                exact = weights.astype(np.float64)
                terms += [(e, product(exact, w)) for e, w in zip(_through(edge), first.op.weights, strict=True)]
                bias = bias + product(exact, first.op.bias)
            else:
                terms.append((edge, weights))
        _set_linear(node, terms, bias)
        return True
    return False


def _set_linear(node: Node, terms: list[tuple[Edge, Weights]], bias: Weights) -> None:
    merged: dict[Edge, Weights] = {}
    for edge, weights in terms:
        merged[edge] = merged[edge] + weights if edge in merged else weights
    node.op, node.inputs = ir.Linear(list(merged.values()), bias), list(merged)


def _lift(node: Node, recurrence: set[Node]) -> None:
    """The part of a Linear that is not recurrent becomes one large product, made before the loop."""
    if not isinstance(op := node.op, ir.Linear) or all(edge.node in recurrence for edge in node.inputs):
        return
    halves = [Node(op, node.dim), Node(op, node.dim)]
    for half, is_inside in zip(halves, (False, True), strict=True):
        terms = [t for t in zip(node.inputs, op.weights, strict=True) if (t[0].node in recurrence) == is_inside]
        _set_linear(half, terms, op.bias * (not is_inside))
    node.op = ir.Mix([np.ones(node.dim)] * 2, np.zeros(node.dim))
    node.inputs = [Edge(half) for half in halves]
