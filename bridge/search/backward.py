"""The backward passes over the trellis: pruning to the lattice beam, and tracing the best path.

Both follow links from their targets, so they touch only the few tokens that survive.
"""

from typing import NamedTuple, Self

import numpy as np
from numpy import float32

from bridge.kaldi.objects import Array
from bridge.search.bitset import empty_bitset, has_bit, pop_next, previous_member, set_bit
from bridge.search.kernels import inline, kernel, signed
from bridge.search.trellis import NO_LINK, ORIGIN, Trellis


class Survivors(NamedTuple):
    """Room for `prune`. The sets are empty before and after."""

    tokens: Array
    links: Array
    extra_costs: Array
    """For each of `tokens`, how much worse the best path through it is than the best of all."""
    new_indices: Array
    """For each of `tokens`, where it has moved. It shares the memory of `extra_costs`."""

    @classmethod
    def allocate(cls, links: int) -> Self:
        """For a trellis of that size."""
        extra_costs = np.empty(links, float32)
        return cls(empty_bitset(links), empty_bitset(links), extra_costs, extra_costs.view(np.uint32))


@kernel
def prune(trellis: Trellis, survivors: Survivors, end_costs: Array, beam: float32, first: int, last: int) -> None:
    """Drop from the frames `first` to `last` whatever is on no path within `beam` of the best, and close the gaps.

    `end_costs` are the extra costs of the last frame's tokens. Where they are all 0, whatever is dropped could not
    have reached the lattice however the utterance goes on.
    """
    frames = trellis.frames
    for index in range(len(end_costs)):
        if end_costs[index] <= beam:
            _offer(survivors, frames[last].first_token + index, end_costs[index])
    for frame in range(last, first - 1, -1):
        start, end = frames[frame].first_token, frames[frame + 1].first_token
        while _spread_within_frame(trellis, survivors, start, end, beam):
            pass
        _keep_links(trellis, survivors, start, end, frames[first].first_token, beam)
    _close_gaps(trellis, survivors, first, last)


@inline
def _offer(survivors: Survivors, token: int, extra_cost: float32) -> bool:
    """Note a path through `token`. Returns whether it is the best so far."""
    if has_bit(survivors.tokens, token) and survivors.extra_costs[token] <= extra_cost:
        return False
    set_bit(survivors.tokens, token)
    survivors.extra_costs[token] = extra_cost
    return True


@inline
def _extra_cost(trellis: Trellis, survivors: Survivors, token: int, link: int) -> float32:
    """The sum is rounded as in the forward pass, so a token's best link adds exactly 0."""
    arrival = trellis.costs[trellis.links[link].source] + trellis.links[link].cost
    return float32(survivors.extra_costs[token] + (arrival - trellis.costs[token]))


@inline
def _spread_within_frame(trellis: Trellis, survivors: Survivors, start: int, end: int, beam: float32) -> bool:
    """Pass extra costs back over epsilon links, which head their lists. Returns whether to do so again."""
    token, again = previous_member(survivors.tokens, start, end), False
    while token >= start:
        link = trellis.last_links[token]
        while link != NO_LINK and trellis.links[link].source >= start:
            source, extra_cost = signed(trellis.links[link].source), _extra_cost(trellis, survivors, token, link)
            if extra_cost <= beam and _offer(survivors, source, extra_cost):
                again |= source > token
            link = trellis.links[link].previous
        token = previous_member(survivors.tokens, start, token)
    return again


@inline
def _keep_links(trellis: Trellis, survivors: Survivors, start: int, end: int, floor: int, beam: float32) -> None:
    """Mark the links into a frame that survive, and their sources from `floor` on.

    Until `_close_gaps`, the `previous` of such a link holds its target.
    """
    token = previous_member(survivors.tokens, start, end)
    while token >= start:
        following = trellis.last_links[token]
        while following != NO_LINK:
            index, link = signed(following), trellis.links[following]
            following = link.previous
            extra_cost = _extra_cost(trellis, survivors, token, index)
            if extra_cost <= beam:
                set_bit(survivors.links, index)
                link.previous = token
                if link.source >= floor:
                    _offer(survivors, signed(link.source), extra_cost)
        token = previous_member(survivors.tokens, start, token)


@inline
def _close_gaps(trellis: Trellis, survivors: Survivors, first: int, last: int) -> None:
    frames, new_indices = trellis.frames, survivors.new_indices
    floor = token = token_end = frames[first].first_token
    index = link_end = frames[first].first_link
    for frame in range(first + 1, last + 2):
        token = pop_next(survivors.tokens, token, frames[frame].first_token)
        while token < frames[frame].first_token:
            trellis.states[token_end], trellis.costs[token_end] = trellis.states[token], trellis.costs[token]
            trellis.last_links[token_end], new_indices[token] = NO_LINK, token_end
            token, token_end = pop_next(survivors.tokens, token, frames[frame].first_token), token_end + 1
        index = pop_next(survivors.links, index, frames[frame].first_link)
        while index < frames[frame].first_link:
            old, new = trellis.links[index], trellis.links[link_end]
            target = new_indices[old.previous]
            new.source = new_indices[old.source] if old.source >= floor else old.source
            new.arc, new.cost, new.previous = old.arc, old.cost, trellis.last_links[target]
            trellis.last_links[target] = link_end
            index, link_end = pop_next(survivors.links, index, frames[frame].first_link), link_end + 1
        frames[frame].first_token, frames[frame].first_link = token_end, link_end


@kernel
def trace_back(trellis: Trellis, token: int, path: Array) -> int:
    """Fill `path` with the best links from `token` back to the start. Returns how many, or -1 if it is too short."""
    for length in range(len(path)):
        link = path[length] = trellis.last_links[token]
        while link != NO_LINK:
            # Of equal links the earliest is taken, since a later one may close a cycle of epsilons.
            if trellis.costs[trellis.links[link].source] + trellis.links[link].cost <= trellis.costs[token]:
                path[length] = link
            link = trellis.links[link].previous
        token = signed(trellis.links[path[length]].source)
        if token == ORIGIN:
            return length
    return -1
