"""The backward pass over the trellis, which prunes it to the lattice beam."""

from typing import Any, NamedTuple, Self

import numpy as np
from numpy import float32

from bridge.arrays import Array
from bridge.compiled.bitset import empty_bitset, pop_next, set_bit
from bridge.compiled.kernels import inline, kernel, unsigned
from bridge.search.trellis import ORIGIN, Trellis


class Survivors(NamedTuple):
    """The working memory of `prune`."""

    links: Array
    """A bitset, empty before and after."""
    extra_costs: Array
    """For each token, how much worse the best path through it is than the best of all."""
    new_indices: Array
    """Where each surviving token has moved. It shares the memory of `extra_costs`."""

    @classmethod
    def allocate(cls, links: int) -> Self:
        """Working memory for a trellis of that many links."""
        extra_costs = np.empty(links + 1, float32)
        return cls(empty_bitset(links), extra_costs, extra_costs.view(np.uint32))


@kernel
def prune(trellis: Trellis, survivors: Survivors, end_costs: Array, beam: float32, first: int, last: int) -> None:
    """Drop from the frames `first` to `last` whatever is on no path within `beam` of the best, and close the gaps.

    `end_costs` are the extra costs of the last frame's tokens. Where they are all 0, whatever is dropped could not
    have reached the lattice however the utterance goes on.
    """
    frames, extra_costs = trellis.frames, survivors.extra_costs
    for index in range(len(end_costs)):
        extra_costs[frames[last].first_token + index] = end_costs[index]
    for frame in range(last, first - 1, -1):
        extra_costs[frames[frame - 1].first_token if frame else ORIGIN : frames[frame].first_token] = np.inf
        end = frames[frame + 1].first_link
        # Epsilon links are mostly, but not always, in topological order.
        while _pass_back(trellis, survivors, frames[frame].first_epsilon, end, beam):
            pass
        _pass_back(trellis, survivors, frames[frame].first_link, frames[frame].first_epsilon, beam)
    _close_gaps(trellis, survivors, beam, first, last)


@inline
def arrival_cost(trellis: Trellis, link: Any) -> Any:
    """The cost at a link's target by way of it, rounded as in the forward pass: a best link's is its token's."""
    return trellis.costs[link.source] + link.cost


@inline
def _pass_back(trellis: Trellis, survivors: Survivors, start: int, end: int, beam: float32) -> bool:
    """Mark the links within `beam`, and lower their sources' extra costs. Returns whether any fell."""
    extra_costs, has_changed = survivors.extra_costs, False
    for index in range(end - 1, start - 1, -1):
        link = trellis.links[unsigned(index)]
        if extra_costs[link.target] > beam:
            continue
        extra_cost = extra_costs[link.target] + (arrival_cost(trellis, link) - trellis.costs[link.target])
        if extra_cost <= beam:
            set_bit(survivors.links, index)
            has_changed |= extra_cost < extra_costs[link.source]
            extra_costs[link.source] = min(extra_costs[link.source], extra_cost)
    return has_changed


@inline
def _close_gaps(trellis: Trellis, survivors: Survivors, beam: float32, first: int, last: int) -> None:
    frames, new_indices = trellis.frames, survivors.new_indices
    floor = start = token_end = frames[first].first_token
    index = link_end = frames[first].first_link
    for frame in range(first, last + 1):
        this, following = frames[frame], frames[frame + 1]
        for token in range(unsigned(start), unsigned(following.first_token)):
            if survivors.extra_costs[token] <= beam:
                trellis.states[token_end], trellis.costs[token_end] = trellis.states[token], trellis.costs[token]
                new_indices[token] = token_end
                token_end += 1
        first_epsilon, this.first_epsilon = this.first_epsilon, link_end
        index = pop_next(survivors.links, index, following.first_link)
        while index < following.first_link:
            old, new = trellis.links[unsigned(index)], trellis.links[unsigned(link_end)]
            new.source = new_indices[old.source] if old.source >= floor else old.source
            new.target, new.arc, new.cost = new_indices[old.target], old.arc, old.cost
            this.first_epsilon += index < first_epsilon
            index, link_end = pop_next(survivors.links, index, following.first_link), link_end + 1
        start, following.first_token, following.first_link = following.first_token, token_end, link_end
