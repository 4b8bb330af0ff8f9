"""Unpack OpenFst's `ngram` type, which stores a backoff language model as a tree of histories, without its arcs.

State 0 is the tree's root, the empty history. A state's child has one more word, an older one, so its parent is the
state that it backs off to. A word leads to the longest history that the tree has of that word and those before it.
"""

import struct
from typing import NamedTuple

import numpy as np

from bridge.arrays import Array
from bridge.errors import InputError
from bridge.kaldi.objects import ObjectReader

START = 1
_MOST_ORDER = 32
_DAMAGED = "it is damaged: its tree of n-grams does not fit the counts before it"


class Ngrams(NamedTuple):
    """A language model. Every state but 0 has a backoff arc, with the word 0, before its other arcs."""

    finals: Array
    """[states]; inf for a state that is not final."""
    arc_counts: Array
    """[states]."""
    words: Array
    """[arcs], as are the weights and targets."""
    weights: Array
    targets: Array


def read_ngrams(reader: ObjectReader) -> Ngrams:
    """What follows the header and symbol tables."""
    states, ngrams, final_count = struct.unpack("<QQQ", reader.read(24))

    def bits(count: int) -> Array:
        data = np.frombuffer(reader.read(-(-count // 64) * 8), np.uint8)
        return np.unpackbits(data, count=count, bitorder="little").view(bool)

    def values(count: int, dtype: str) -> Array:
        return np.frombuffer(reader.read(4 * count), dtype)

    # The first two are unary: a one for each child, or each n-gram, of a state, and then a zero.
    tree, successors, is_final = bits(2 * states + 1), bits(ngrams + states + 1), bits(states)
    oldest_words, words = values(states + 1, "<i4")[:-1], values(ngrams, "<i4")
    backoffs, final_weights = values(states + 1, "<f4")[:-1], values(final_count, "<f4")
    weights = values(ngrams + 1, "<f4")[:-1]
    nodes, ends = np.flatnonzero(tree), np.flatnonzero(~successors)
    if not (states > START and len(nodes) == states == len(ends) - 1 and is_final.sum() == final_count):
        raise InputError(_DAMAGED)
    numbers = np.arange(states)
    parents, counts = nodes - numbers - 1, np.diff(ends) - 1
    if counts.sum() != ngrams or not ((parents >= 0) & (parents < numbers))[1:].all():
        raise InputError(_DAMAGED)
    parents[0] = 0
    finals = np.full(states, np.inf, np.float32)
    finals[is_final] = final_weights
    targets = _targets(parents, oldest_words, numbers.astype(np.int32).repeat(counts), words)
    places = counts.cumsum()[:-1]
    return Ngrams(
        finals,
        counts + (numbers > 0),
        np.insert(words, places, 0),
        np.insert(weights, places, backoffs[1:]),
        np.insert(targets, places, parents[1:]),
    )


def _targets(parents: Array, oldest_words: Array, sources: Array, words: Array) -> Array:
    """Walk down the tree for all n-grams at once: by the word, and then by its source's history, newest first."""
    depths, children = _depths(parents), parents[1:] << 32 | oldest_words[1:].view(np.uint32)
    targets, walking = np.zeros(len(words), np.int32), np.arange(len(words))
    for depth in range(1, depths.max() + 1):
        wanted = targets[walking].astype(np.int64) << 32 | words.view(np.uint32)
        places = children.searchsorted(wanted).clip(max=len(children) - 1)
        is_found = children[places] == wanted
        targets[walking[is_found]] = places[is_found] + 1
        walking = walking[is_found & (depths[sources[walking]] >= depth)]
        ancestors = sources[walking]
        while (is_deeper := depths[ancestors] > depth).any():
            ancestors[is_deeper] = parents[ancestors[is_deeper]]
        words = oldest_words[ancestors]
    return targets


def _depths(parents: Array) -> Array:
    depths, nodes = np.zeros(len(parents), np.int8), np.arange(len(parents))
    for _ in range(_MOST_ORDER):
        if not nodes.any():
            return depths
        depths, nodes = depths + (nodes > 0), parents[nodes]
    raise InputError(f"expected n-grams of at most {_MOST_ORDER} words")
