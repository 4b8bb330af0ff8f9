"""Tell the search which sounds the coming frames favour, so that it can drop paths sooner.

A backward pass over a loop of phones gives each pdf of each frame the cost of its best future. The search prunes on a
path's cost with that added. The costs in its lattice are the true ones.
"""

from dataclasses import replace
from typing import NamedTuple, Self

import numpy as np
from numpy import float32

from bridge.arrays import Array
from bridge.compiled.instructions import minimum
from bridge.compiled.kernels import kernel, unsigned
from bridge.kaldi.fst import Fst, running_total
from bridge.kaldi.transition_model import TransitionModel
from bridge.search.options import SearchOptions

# What a phone costs in the loop, in place of the language model; and more, if the graph never has it after the last.
_PHONE_COST, _UNSEEN_COST = 2.0, 4.0
_MOST_SUCCESSIONS = 20_000
# Enough of a graph to show every succession of phones that is at all common.
_MOST_ARCS, _EPSILONS_IN_A_ROW = 1 << 22, 3
_WORST = float32(40)
# With foresight, these shares of the beam and of max-active make as few search errors as all of them do without.
_BEAM_SHARE, _ACTIVE_SHARE = 0.92, 0.57

LEAF = np.dtype([("pdf", "u4"), ("loop_pdf", "u4"), ("junction", "u4")], align=True)


class PhoneLoop(NamedTuple):
    """A leaf is a transition with the self-loop that follows it. It leads to a junction, and that to other leaves.

    A junction is a state of a phone's HMM, or its end. Junction 0 leads to every leaf that begins a phone.
    """

    leaves: Array
    bounds: Array
    """[junctions + 1]: where each one's leaves lie in `following`."""
    following: Array
    costs: Array
    """[junctions, 2]: of going on to one of its own leaves, and to one of junction 0's."""

    @classmethod
    def of(cls, model: TransitionModel, graph: Fst) -> Self:
        """The loop for a graph whose input labels are the model's transition-ids."""
        successions = _successions(graph, model)
        steps = np.flatnonzero(model.self_loops != np.arange(len(model.pdfs)))
        sounds, width = _sounds(model), int(model.states.max()) + 2
        if len(successions) > _MOST_SUCCESSIONS * len(sounds) // len(set(sounds.tolist())):
            successions = successions[:0]
        starts = sounds[model.phones[steps]] * width + 1
        loops = np.where(model.self_loops[steps], model.pdfs[model.self_loops[steps]], model.pdfs[steps])
        junctions = starts + np.where(model.targets[steps] < 0, 0, model.targets[steps])
        keys = (junctions.astype(np.int64) << 21 | loops) << 21 | model.pdfs[steps]
        _, firsts, which = np.unique(keys, return_index=True, return_inverse=True)
        (leaf_of := np.zeros(len(model.pdfs), np.int64))[steps] = which
        sources = np.append(
            np.where(model.states[steps], starts + model.states[steps], 0), sounds[successions[:, 0]] * width + 1
        )
        pairs = np.unique(sources.astype(np.int64) << 32 | np.append(which, leaf_of[successions[:, 1]]))
        used = np.union1d(pairs >> 32, junctions)
        leaves = np.empty(len(firsts), LEAF)
        leaves["pdf"], leaves["loop_pdf"] = model.pdfs[steps[firsts]], loops[firsts]
        leaves["junction"] = used.searchsorted(junctions[firsts])
        counts, is_end = np.bincount(used.searchsorted(pairs >> 32), minlength=len(used)), (used - 1) % width == 0
        costs = np.column_stack(
            [is_end * _PHONE_COST, np.where(is_end, _PHONE_COST + _UNSEEN_COST * (counts > 0), _WORST)]
        )
        return cls(leaves, running_total(counts), (pairs & 0xFFFFFFFF).astype(np.uint32), costs.astype(float32))

    def guide(self, log_likelihoods: Array, scale: float32) -> Array:
        """Those scores, scaled, and less the cost of each one's best future as far as they show it."""
        guided, sizes = np.empty_like(log_likelihoods), (len(self.leaves), len(self.leaves), len(self.costs))
        _look_back(self, log_likelihoods, scale, guided, *(np.zeros(size, float32) for size in sizes))
        return guided


def narrowed(options: SearchOptions) -> SearchOptions:
    """The options with which a search that has foresight is as thorough as one without."""
    most = max(round(options.max_active * _ACTIVE_SHARE), options.min_active + 1, 2)
    return replace(options, beam=options.beam * _BEAM_SHARE, max_active=min(most, options.max_active))


def _successions(graph: Fst, transitions: TransitionModel) -> Array:
    """[successions, 2]: each is a phone, and a transition-id that begins the next phone somewhere in the graph."""
    sources, steps, targets = graph.sources(), graph.arcs["ilabel"], graph.arcs["next"]
    (last_phones := np.zeros(len(graph.finals), np.int32))[targets[steps > 0]] = transitions.phones[steps[steps > 0]]
    starts, ends = sources[steps == 0], targets[steps == 0]
    for _ in range(_EPSILONS_IN_A_ROW):
        last_phones[ends] = np.where(last_phones[ends], last_phones[ends], last_phones[starts])
    arcs = np.flatnonzero(transitions.entered_phones[steps])
    arcs = arcs[:: len(arcs) // _MOST_ARCS + 1]
    pairs = np.unique(last_phones[sources[arcs]].astype(np.int64) << 32 | steps[arcs])
    return np.column_stack([pairs >> 32, pairs & 0xFFFFFFFF])


def _sounds(model: TransitionModel) -> Array:
    """A number for each phone, which is the same for those that share pdfs, as a sound's places in a word do."""
    sounds = np.arange(model.phones.max() + 1)
    for _ in range(2):
        np.minimum.at(by_pdf := np.full(model.pdf_count, len(sounds)), model.pdfs[1:], sounds[model.phones[1:]])
        np.minimum.at(sounds, model.phones[1:], by_pdf[model.pdfs[1:]])
    return sounds


@kernel
def _look_back(
    loop: PhoneLoop,
    log_likelihoods: Array,
    scale: float32,
    guided: Array,
    futures: Array,
    entering: Array,
    onward: Array,
) -> None:
    """Fill `guided`. `futures` are the leaves' costs to the last frame, above the least, and start as zeros."""
    for frame in range(len(guided) - 1, -1, -1):
        scores, row = log_likelihoods[frame], guided[frame]
        row[:] = _WORST
        for index in range(unsigned(len(futures))):
            leaf, future = loop.leaves[index], futures[index]
            row[leaf.pdf] = minimum(row[leaf.pdf], future)
            row[leaf.loop_pdf] = minimum(row[leaf.loop_pdf], future)
            entering[index] = future - scale * scores[leaf.pdf]
            futures[index] = future - scale * scores[leaf.loop_pdf]
        for pdf in range(len(row)):
            row[pdf] = scale * scores[pdf] - row[pdf]
        for junction in range(len(onward)):
            least = float32(1e30)
            for place in range(unsigned(loop.bounds[junction]), unsigned(loop.bounds[junction + 1])):
                least = minimum(least, entering[loop.following[place]])
            onward[junction] = least + loop.costs[junction, 0]
            onward[junction] = minimum(onward[junction], onward[0] + loop.costs[junction, 1])
        least = float32(1e30)
        for index in range(unsigned(len(futures))):
            futures[index] = minimum(futures[index], onward[loop.leaves[index].junction])
            least = minimum(least, futures[index])
        for index in range(len(futures)):
            futures[index] = minimum(futures[index] - least, _WORST)
