"""Split a lattice's likeliest paths by their last few words, so that a recurrent model can score them."""

import heapq
from typing import NamedTuple

import numpy as np

from bridge.arrays import Array
from bridge.kaldi.fst import running_total
from bridge.lattice.lattice import FINAL, Lattice, backward_costs


class Histories(NamedTuple):
    """A tree of word sequences. Number 0 is the start of the sentence, and each other extends an earlier one."""

    parents: Array
    words: Array
    depths: Array


def split_by_history(lattice: Lattice, words: int, beam: float, most_arcs: int) -> tuple[Lattice, Array, Histories]:
    """The best arcs, with states split by their last `words` words; the history before each arc; and the histories.

    Of the paths that end in the same words, the best one's whole history stands for all. Some states may be dead ends.
    """
    to_end, bounds, last = backward_costs(lattice), lattice.first_arc.tolist(), lattice.state_count - 1
    sources = np.repeat(np.arange(last + 1), np.diff(bounds))
    detours = to_end[lattice.arcs["next"]] + lattice.arcs["graph"] + lattice.arcs["acoustic"] - to_end[sources]
    by_detour = np.lexsort([detours, sources])
    extras, labels, targets = (
        each[by_detour].tolist() for each in (detours, lattice.arcs["label"], lattice.arcs["next"])
    )
    endings: list[tuple[int, ...]] = [(0,)]
    tree, histories, states, numbers = [(0, 0, 0)], {endings[0]: 0}, [(0, 0)], {(0, 0): 0}
    found: list[tuple[int, int, int, int]] = []
    # How much worse than the best the path through an arc is; the arc; the state that it leaves; and that one's cost.
    queue, worst = [(0.0, 0, 0, 0.0)], 0.0
    while queue and queue[0][0] <= (beam if len(found) < most_arcs else worst):
        worst, arc, source, before = heapq.heappop(queue)
        (state, history), label, target = states[source], labels[arc], targets[arc]
        if arc + 1 < bounds[state + 1]:
            heapq.heappush(queue, (before + extras[arc + 1], arc + 1, source, before))
        after = 0 if label == FINAL else history
        if label > 0:
            ending = (*endings[history], label)[-words:]
            if (after := histories.setdefault(ending, len(tree))) == len(tree):
                tree.append((history, label, tree[history][2] + 1))
                endings.append(ending)
        if (number := numbers.setdefault((target, after), len(states))) == len(states):
            states.append((target, after))
            if target != last:
                heapq.heappush(queue, (worst, bounds[target], number, worst))
        found.append((source, number, arc, history))
    ranks = np.argsort([state for state, _ in states], kind="stable").argsort()
    leaves, enters, chosen, before_arcs = np.array(found).T
    order = ranks[leaves].argsort(kind="stable")
    arcs = lattice.arcs[by_detour[chosen[order]]]
    arcs["next"] = ranks[enters[order]]
    first_arc = running_total(np.bincount(ranks[leaves], minlength=len(states))).astype(np.uint32)
    return Lattice(first_arc, arcs, lattice.symbols), before_arcs[order], Histories(*np.array(tree).T)
