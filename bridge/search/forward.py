"""The forward pass: extend the trellis, frame by frame.

It prunes by Kaldi's rules, including a cutoff that tightens as better arcs are found, starting from the best token.
The inner loops avoid branches on costs, which a processor cannot predict: they write every result, and then count
it or not. Their indices are unsigned, which spares numba's test for negative ones.
"""

from enum import IntEnum
from typing import Any, NamedTuple, Self

import numpy as np
from numpy import float32, int32, uint32

from bridge.arrays import Array
from bridge.compiled.instructions import minimum, prefetch
from bridge.compiled.kernels import inline, kernel, signed, unsigned
from bridge.graph.layout import UNREACHABLE, UNRESOLVED, Graph
from bridge.search.compose import Composer, resolve
from bridge.search.trellis import ORIGIN, Trellis

_INFINITY = float32(np.inf)
_ONE = unsigned(1)
_FETCH_AHEAD = unsigned(16)
_GOLDEN_RATIO = 0x9E3779B1
_SLOTS_A_TOKEN = 2
# Keeps the shortcut in `_expand` from dropping, by rounding, an arc that is within the beam.
_ROUNDING = float32(1e-3)


class Beams(NamedTuple):
    """How the forward pass prunes. The names are those of Kaldi's options."""

    beam: float32
    beam_delta: float32
    max_active: int
    min_active: int


class Scores(NamedTuple):
    """The scores of some frames of an utterance."""

    log_likelihoods: Array
    """[frames, pdfs] float32."""
    scale: float32
    highest: Array
    """[frames]: the largest of each frame's scaled log-likelihoods, or of its guided ones if there are any."""


class Workspace(NamedTuple):
    """The working memory for one frame."""

    slots: Array
    """A hash table from state to token. A slot is free unless its token is in the frame that is being made."""
    queue: Array
    expanded_at: Array
    """The cost that each of the frame's tokens had when its epsilon arcs were last followed."""
    futures: Array
    """[2, tokens]: with foresight, the cost of each token's best future, for even frames and for odd ones."""
    hopes: Array
    """Room for the sums of those and the tokens' costs."""

    @classmethod
    def allocate(cls, tokens: int) -> Self:
        """Working memory for frames of up to `tokens`, which must be a power of two."""
        return cls(
            np.zeros(_SLOTS_A_TOKEN * tokens, uint32),
            np.empty(2 * tokens, uint32),
            np.empty(tokens, float32),
            np.zeros((2, tokens), float32),
            np.empty(tokens, float32),
        )


class Stop(IntEnum):
    """Why `advance` returned. Unless it is done, the workspace's slots must be cleared before it goes on."""

    DONE = 0
    TRELLIS_FULL = 1
    WORKSPACE_FULL = 2
    NEGATIVE_CYCLE = 3
    GRAPH_FULL = 4


@kernel
def advance(
    graph: Graph,
    composer: Composer | None,
    trellis: Trellis,
    work: Workspace,
    beams: Beams,
    scores: Scores,
    guided: Array | None,
    frame: int,
) -> tuple[int, Stop]:
    """Make frame number `frame` and those after it, until the scores are used up. Frame 0 takes none.

    A `composer` adds states to the graph as paths reach them. Paths are pruned by the `guided` scores of `foresight`,
    if there are any. Returns the number of the first frame that was not made.
    """
    frames, first_scored = trellis.frames, max(frame, 1)
    while frame < first_scored + len(scores.highest):
        if frame == 0:
            start = trellis.links[frames[0].first_link]
            start.source, start.arc, start.cost, start.target = ORIGIN, 0, 0, graph.arcs[0].next
            link_end, best, beam = frames[0].first_link + 1, float32(0), beams.beam
        else:
            first, end = frames[frame - 1].first_token, frames[frame].first_token
            hopes, row = trellis.costs[first:end], frame - first_scored
            log_likelihoods, scale = scores.log_likelihoods[row], scores.scale
            if guided is not None:
                hopes, log_likelihoods, scale = work.hopes[: end - first], guided[row], float32(1)
                for index in range(len(hopes)):
                    hopes[index] = trellis.costs[first:end][index] + work.futures[~frame & 1, index]
            best = _lowest(hopes)
            cutoff, beam = _cutoff(hopes, best, beams)
            active = work.queue[: _select(hopes, first, best, cutoff, work.queue)]
            link_end, best = _expand(
                graph, trellis, active, log_likelihoods, scale, scores.highest[row], beam, frames[frame]
            )
            if link_end < 0:
                return frame, Stop.TRELLIS_FULL
        if composer is not None:
            link_end = _resolve_links(graph, composer, trellis, frames[frame].first_link, link_end, best + beam)
            if link_end < 0:
                return frame, Stop.GRAPH_FULL
        elif guided is not None:
            link_end = _keep_links(trellis, frames[frame].first_link, link_end, best + beam)
        futures = work.futures[frame & 1]
        frames[frame].offset, frames[frame].first_epsilon = best, link_end
        if guided is not None and frame:
            token_end = _merge(
                graph, trellis, work, frames[frame], futures, scores.log_likelihoods[frame - first_scored], scores.scale
            )
        else:
            token_end, futures[0] = _merge(graph, trellis, work, frames[frame], futures, None, scores.scale), 0
        if token_end < 0:
            return frame, Stop.WORKSPACE_FULL
        token_end, link_end, stop = _follow_epsilons(
            graph, composer, trellis, work, frames[frame], token_end, beam, futures, guided
        )
        if stop != Stop.DONE:
            return frame, stop
        frame += 1
        frames[frame].first_token, frames[frame].first_link = token_end, link_end
    return frame, Stop.DONE


@inline
def _lowest(costs: Array) -> float32:
    lowest = _INFINITY
    for index in range(len(costs)):
        lowest = minimum(lowest, costs[index])
    return lowest


@inline
def _cutoff(costs: Array, best: float32, beams: Beams) -> tuple[float32, float32]:
    """The highest of a frame's `costs` that is expanded, and the beam for the next frame."""
    if len(costs) <= beams.min_active:
        return UNREACHABLE, UNREACHABLE
    cutoff = best + beams.beam
    within = _count_up_to(costs, cutoff)
    if beams.min_active < within <= beams.max_active:
        return cutoff, beams.beam
    if within > beams.max_active:
        rank, low, high = beams.max_active, best, cutoff
    else:
        rank, low, high = beams.min_active, cutoff, UNREACHABLE
    cutoff = _nth_smallest(costs, rank, low, high)
    return cutoff, min(cutoff - best + beams.beam_delta, UNREACHABLE)


@inline
def _count_up_to(costs: Array, limit: float32) -> int32:
    count = int32(0)
    for index in range(len(costs)):
        count = int32(count + (costs[index] <= limit))
    return count


@inline
def _nth_smallest(costs: Array, n: int, low: float32, high: float32) -> float32:
    """The `n`th smallest of `costs`, counted from 0, which lies from `low` to `high`.

    Counting is vectorised, so bisection beats quickselect.
    """
    while True:
        middle = min(float32(0.5) * low + float32(0.5) * high, low + abs(low) + float32(16))
        if not low < middle < high:
            return low if _count_up_to(costs, low) > n else high
        if _count_up_to(costs, middle) > n:
            high = middle
        else:
            low = middle


@inline
def _select(costs: Array, first: int, best: float32, cutoff: float32, queue: Array) -> int:
    """Queue the tokens from `first` whose `costs` are up to `cutoff`, with one of the best first. Returns how many."""
    count = leader = unsigned(0)
    for index in range(unsigned(len(costs))):
        queue[count] = index + unsigned(first)
        leader = count if costs[index] == best else leader
        count += unsigned(costs[index] <= cutoff)
    queue[0], queue[leader] = queue[leader], queue[0]
    return signed(count)


@inline
def _expand(
    graph: Graph,
    trellis: Trellis,
    active: Array,
    log_likelihoods: Array,
    scale: float32,
    highest: float32,
    beam: float32,
    frame: Any,
) -> tuple[int, float32]:
    """Add a link for each emitting arc of the `active` tokens that is within `beam` of the best so far.

    Until `_merge`, a link's `target` is a state, not a token. Returns the links' end, or -1, and the best cost.
    """
    states, costs, links, arcs = trellis.states, trellis.costs, trellis.links, graph.arcs
    highest += _ROUNDING
    end, best, last = unsigned(frame.first_link), UNREACHABLE, unsigned(len(active) - 1)
    for position in range(unsigned(len(active))):
        ahead = states[active[min(position + _FETCH_AHEAD, last)]] >> 1
        prefetch(arcs, ahead)
        prefetch(arcs, ahead + 5)
        token = active[position]
        cost, header = costs[token], graph.states[states[token] >> 1]
        if end + header.emitting > unsigned(len(links)):
            return signed(-1), best
        index = unsigned(states[token] >> 1) + _ONE + header.epsilons
        stop, allowance, least = index + header.emitting, best + beam - cost, _INFINITY
        # The arcs are sorted, so after one that even the frame's best score cannot save, none is within the beam.
        while (index < stop) & (arcs[index].weight - highest <= allowance):
            arc, link = arcs[index], links[end]
            step = arc.weight - scale * log_likelihoods[arc.pdf]
            link.source, link.arc, link.cost, link.target = token, index, step, arc.next
            end += unsigned(step < allowance)
            least = minimum(least, step)
            index += _ONE
        best = min(best, cost + least)
    return signed(end), best


@inline
def _keep_links(trellis: Trellis, first: int, end: int, cutoff: float32) -> int:
    """Drop the links beyond `cutoff`, which were made before a better one was found. Returns the others' end."""
    links, kept = trellis.links, unsigned(first)
    for index in range(unsigned(first), unsigned(end)):
        old, new = links[index], links[kept]
        new.source, new.target, new.arc, new.cost = old.source, old.target, old.arc, old.cost
        kept += unsigned(trellis.costs[new.source] + new.cost <= cutoff)
    return signed(kept)


@inline
def _resolve_links(graph: Graph, composer: Composer, trellis: Trellis, first: int, end: int, cutoff: float32) -> int:
    """Compose the states that the links up to `cutoff` lead to, and drop the other links. Returns their end, or -1."""
    kept = _keep_links(trellis, first, end, cutoff)
    for index in range(unsigned(first), unsigned(kept)):
        link = trellis.links[index]
        if link.target == UNRESOLVED:
            link.target = resolve(graph, composer, signed(link.arc))
            if link.target == UNRESOLVED:
                return -1
    return signed(kept)


@inline
def _home_slot(slots: Array, state: uint32) -> int:
    return unsigned(uint32(state * _GOLDEN_RATIO)) * unsigned(len(slots)) >> unsigned(32)


@inline
def _find_token(trellis: Trellis, slots: Array, first: int, end: int, state: uint32) -> int:
    """The frame's token for `state`. If it has none yet, that is `end`, at an infinite cost."""
    states, slot = trellis.states, _home_slot(slots, state)
    states[end], trellis.costs[end] = state, _INFINITY
    while True:
        token = unsigned(slots[slot])
        token = token if token >= first else end
        if states[token] == state:
            slots[slot] = token
            return token
        slot = (slot + _ONE) & unsigned(len(slots) - 1)


@inline
def _merge(
    graph: Graph,
    trellis: Trellis,
    work: Workspace,
    frame: Any,
    futures: Array,
    true_scores: Array | None,
    scale: float32,
) -> int:
    """Give the frame's emitting links their tokens. Returns the tokens' end, or -1.

    Given `true_scores`, the links' costs are guided ones. They get their true costs, and their tokens the difference.
    """
    costs, links, slots = trellis.costs, trellis.links, work.slots
    first = end = unsigned(frame.first_token)
    limit, offset, last = first + unsigned(len(work.expanded_at)), frame.offset, unsigned(frame.first_epsilon - 1)
    for index in range(unsigned(frame.first_link), unsigned(frame.first_epsilon)):
        if end == limit:
            return -1
        prefetch(slots, _home_slot(slots, links[min(index + _FETCH_AHEAD, last)].target))
        link = links[index]
        token, step = _find_token(trellis, slots, first, end, link.target), link.cost - offset
        if true_scores is not None:
            arc, futures[end - first] = graph.arcs[link.arc], _INFINITY
            true_cost = arc.weight - scale * true_scores[arc.pdf]
            futures[token - first], step = minimum(futures[token - first], link.cost - true_cost), true_cost - offset
        end += unsigned(token == end)
        costs[token] = min(costs[token], costs[link.source] + step)
        link.target, link.cost = token, step
    return signed(end)


@inline
def _follow_epsilons(
    graph: Graph,
    composer: Composer | None,
    trellis: Trellis,
    work: Workspace,
    frame: Any,
    token_end: int,
    beam: float32,
    futures: Array,
    guided: Array | None,
) -> tuple[int, int, Stop]:
    """Follow epsilon arcs within the frame, in rounds, until no cost falls. Returns the tokens' and links' ends."""
    states, costs, links, link_end = trellis.states, trellis.costs, trellis.links, frame.first_epsilon
    first, end, room = unsigned(frame.first_token), unsigned(token_end), unsigned(len(work.expanded_at))
    queue, later, waiting = work.queue[:room], work.queue[room:], unsigned(0)
    for token in range(first, end):
        queue[waiting], work.expanded_at[token - first] = token, _INFINITY
        waiting += unsigned(states[token] & 1)
    rounds = unsigned(0)
    while waiting:
        rounds += _ONE
        if rounds > end - first:
            return signed(0), 0, Stop.NEGATIVE_CYCLE
        queued = unsigned(0)
        for position in range(
            _keep_hopeful(graph, trellis, queue[:waiting], work.expanded_at, first, beam, futures, guided)
        ):
            source = unsigned(queue[position])
            cost, before = costs[source], work.expanded_at[source - first]
            work.expanded_at[source - first], limit = cost, beam
            if guided is not None:
                limit = beam - futures[source - first]
            index = unsigned(states[source] >> 1) + _ONE
            stop = index + graph.states[index - _ONE].epsilons
            while index < stop and cost + graph.arcs[index].weight < limit:
                arc = graph.arcs[index]
                if composer is not None:  # noqa: SIM102 (numba drops a branch only if this is its whole test)
                    if arc.next == UNRESOLVED and resolve(graph, composer, signed(index)) == UNRESOLVED:
                        return signed(0), 0, Stop.GRAPH_FULL
                if link_end == len(links):
                    return signed(0), 0, Stop.TRELLIS_FULL
                if end - first == room:
                    return signed(0), 0, Stop.WORKSPACE_FULL
                work.expanded_at[end - first] = _INFINITY
                if guided is not None:
                    futures[end - first] = futures[source - first]
                token = _find_token(trellis, work.slots, first, end, arc.next)
                end += unsigned(token == end)
                if not (before < limit and before + arc.weight < limit):  # else the link was made that time
                    link = links[unsigned(link_end)]
                    link.source, link.target, link.arc, link.cost = source, token, index, arc.weight
                    link_end += 1
                # A token whose cost has fallen since it was expanded is in a queue already.
                is_idle = costs[token] == work.expanded_at[token - first]
                later[queued] = token
                queued += unsigned(arc.next & (is_idle & (cost + arc.weight < costs[token])))
                costs[token] = min(costs[token], cost + arc.weight)
                index += _ONE
        queue, later, waiting = later, queue, queued
    return signed(end), link_end, Stop.DONE


@inline
def _keep_hopeful(
    graph: Graph,
    trellis: Trellis,
    queue: Array,
    expanded_at: Array,
    first: int,
    beam: float32,
    futures: Array,
    guided: Array | None,
) -> int:
    """Keep the tokens whose cheapest epsilon arc is within `beam`; the others count as expanded. Returns how many."""
    count, last = unsigned(0), unsigned(len(queue) - 1)
    for position in range(unsigned(len(queue))):
        prefetch(graph.arcs, (trellis.states[queue[min(position + _FETCH_AHEAD, last)]] >> 1) + 1)
        token = unsigned(queue[position])
        cost, weight = trellis.costs[token], graph.arcs[unsigned(trellis.states[token] >> 1) + _ONE].weight
        limit = beam
        if guided is not None:
            limit = beam - futures[token - first]
        is_hopeful = (cost < limit) & (cost + weight < limit)
        queue[count] = token
        count += unsigned(is_hopeful)
        expanded_at[token - first] = expanded_at[token - first] if is_hopeful else cost
    return count
