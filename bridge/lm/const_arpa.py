"""Kaldi's const ARPA models, such as G.carpa: a tree of n-grams in one array of 32-bit words.

A node is its log-probability, its back-off weight, its number of children, and a word and a link for each child, in
rising order. An even link is a leaf's log-probability. Half of an odd one is how far on the child's node is or, if not
above 0, which entry of the overflow table says where.
"""

from typing import NamedTuple

import numpy as np

from bridge.arrays import Array
from bridge.compiled.kernels import inline, kernel, signed
from bridge.errors import InputError
from bridge.graph.prepared import pack, prepared, unpack
from bridge.kaldi.objects import ObjectReader
from bridge.model.input_file import InputFile

_NO_NODE = -1


class ConstArpa(NamedTuple):
    """A model whose every index has been checked."""

    first_word: int
    last_word: int
    """These two stand for the start and the end of a sentence."""
    unknown_word: int
    """It stands for words that the model lacks; -1 if those have no probability."""
    order: int
    nodes: Array
    """int32."""
    floats: Array
    """The same memory, as float32."""
    unigrams: Array
    """int64: each word's node, or -1."""
    overflow: Array


def load_const_arpa(file: InputFile) -> ConstArpa:
    """Load a model. A large one is checked once, and then mapped from the cache."""
    header, *arrays = unpack(prepared(file, "const arpa", [], _prepare), "i8", "i4", "i8", "i8")
    return _view(header, *arrays)


def _view(header: Array, nodes: Array, unigrams: Array, overflow: Array) -> ConstArpa:
    first, last, unknown, order = header.tolist()
    return ConstArpa(first, last, unknown, order, nodes, nodes.view(np.float32), unigrams, overflow)


def _prepare(reader: ObjectReader) -> memoryview:
    reader.begin()
    if not reader.binary:
        raise InputError("expected a const ARPA model, as arpa-to-const-arpa writes")
    is_old = reader.peek() == b"\4"  # until 2016 there were no tokens, and each number had its size before it

    def expect(*tokens: str) -> None:
        for token in () if is_old else tokens:
            reader.expect(token)

    def numbers(count: int, dtype: str) -> Array:
        record = np.dtype([("size", "i1"), ("value", dtype)] if is_old else [("value", dtype)])
        if count < 0:
            raise InputError(f"it is damaged: it claims {count} entries")
        return np.ascontiguousarray(np.frombuffer(reader.read(count * record.itemsize), record)["value"])

    expect("<ConstArpaLm>", "<LmInfo>")
    header = reader.many_integers(4).astype(np.int64)
    expect("</LmInfo>", "<LmStates>")
    nodes = numbers(reader.integer() if is_old else int.from_bytes(reader.read(9)[1:], "little", signed=True), "<i4")
    expect("</LmStates>", "<LmUnigram>")
    unigrams = numbers(reader.integer(), "<i8") - 1
    expect("</LmUnigram>", "<LmOverflow>")
    overflow = numbers(reader.integer(), "<i8") - 1
    expect("</LmOverflow>", "</ConstArpaLm>")
    _check(_view(header, nodes, unigrams, overflow))
    return pack([header, nodes, unigrams, overflow])


def _check(model: ConstArpa) -> None:
    words = range(1, len(model.unigrams))
    if not (model.order > 0 and model.first_word in words and model.last_word in words):
        raise InputError("it is damaged: expected an order, and words for the start and the end of a sentence")
    is_node, roots = np.zeros(len(model.nodes), bool), np.append(model.unigrams, model.overflow)
    roots = roots[roots != _NO_NODE]
    if (
        not (model.unknown_word == -1 or model.unknown_word in words)
        or not _is_tree(model, is_node)
        or not (((roots >= 0) & (roots < len(is_node))).all() and is_node[roots].all())
    ):
        raise InputError("it is damaged: its n-grams do not form a tree of sorted words with probabilities")


@kernel
def _is_tree(model: ConstArpa, is_node: Array) -> bool:
    """Mark where the nodes begin, and then check that every link leads to one."""
    nodes, floats, node = model.nodes, model.floats, 0
    while node < len(nodes):
        if node + 3 > len(nodes) or nodes[node + 2] < 0 or not (floats[node] < np.inf and floats[node + 1] < np.inf):
            return False
        is_node[node] = True
        node += 3 + 2 * signed(nodes[node + 2])
    if node > len(nodes):
        return False
    node = 0
    while node < len(nodes):
        end = node + 3 + 2 * signed(nodes[node + 2])
        for entry in range(node + 3, end, 2):
            link = signed(nodes[entry + 1])
            if entry > node + 3 and nodes[entry] <= nodes[entry - 2]:
                return False
            if not link & 1:
                if not floats[entry + 1] < np.inf:
                    return False
            elif link > 1:
                if node + (link >> 1) >= len(nodes) or not is_node[node + (link >> 1)]:
                    return False
            elif abs(link) >> 1 >= len(model.overflow) or model.overflow[abs(link) >> 1] == _NO_NODE:
                return False
        node = end
    return True


@inline
def _unigram(model: ConstArpa, word: int) -> int:
    return signed(model.unigrams[word]) if 0 <= word < len(model.unigrams) else _NO_NODE


@inline
def _find_link(nodes: Array, node: int, word: int) -> int:
    """Where the link to a node's child is; 0 if it has no child for `word`."""
    low, high = 0, signed(nodes[node + 2])
    while low < high:
        middle = (low + high) >> 1
        if nodes[node + 3 + 2 * middle] < word:
            low = middle + 1
        else:
            high = middle
    return node + 4 + 2 * low if low < nodes[node + 2] and nodes[node + 3 + 2 * low] == word else 0


@inline
def start_history(model: ConstArpa, history: Array) -> int:
    """Write the state at the start of a sentence, and return its length."""
    history[0].state, history[0].cost = _unigram(model, model.first_word), 0
    if history[0].state == _NO_NODE:
        history[0].state = _unigram(model, model.unknown_word)
    return int(model.order > 1 and history[0].state != _NO_NODE)


@inline
def follow_history(model: ConstArpa, history: Array, word: int, after: Array) -> tuple[int, float]:
    """Write the state after `word`, and return its length and the word's cost, which is inf if it cannot follow.

    A state lists the nodes of the history and of its endings, longest first. `after` has room for one more than that.
    """
    is_known = _unigram(model, word) != _NO_NODE
    word = word if is_known or model.unknown_word < 0 else model.unknown_word
    cost, is_found, length = 0.0, False, 0
    for index in range(len(history) + 1):
        if index == len(history):
            child = place = _unigram(model, word)
        else:
            node = history[index].state
            place = _find_link(model.nodes, node, word) or _NO_NODE
            child, link = _NO_NODE, signed(model.nodes[max(place, 0)])
            if place == _NO_NODE:
                cost -= 0.0 if is_found else model.floats[node + 1]
            elif link & 1:
                child = place = node + (link >> 1) if link > 1 else model.overflow[abs(link) >> 1]
        if place != _NO_NODE and not is_found:
            cost, is_found = cost - model.floats[place], True
        # As in Kaldi, a history that no n-gram continues is forgotten, and so is all before an unknown word.
        if is_known and child != _NO_NODE and (length or model.nodes[child + 2]):
            after[length].state, after[length].cost = child, 0
            length += 1
    return length, cost if is_found else np.inf
