"""The search's record of an utterance: each frame's tokens, and the links that lead into them."""

from typing import NamedTuple, Self

import numpy as np

from bridge.arrays import Array
from bridge.errors import InputError

LINK = np.dtype([("source", "u4"), ("target", "u4"), ("arc", "u4"), ("cost", "f4")], align=True)
FRAME = np.dtype([("first_token", "i8"), ("first_link", "i8"), ("first_epsilon", "i8"), ("offset", "f4")], align=True)

# Token 0 is in no frame. It is the source of the link to the start state, and marks a free slot in a hash table.
ORIGIN = 0
MAX_LINKS = 2**32 - 3


class Trellis(NamedTuple):
    """The tokens and links of an utterance so far.

    A token is a graph state that has been reached in a frame; frame 0 is before the first score.

    Every token has a link into it, so there is room for the tokens whenever there is for the links.
    """

    states: Array
    """Each token's state."""
    costs: Array
    """The cost of the best path to each token, less the offsets of the frames so far."""
    links: Array
    """LINK: the tokens that it joins, the graph's arc, and what it adds to the cost."""
    frames: Array
    """FRAME: where its tokens, its links and the epsilon ones among them begin, and
    the offset that keeps its best cost near 0.

    The entry after the last frame says where the tokens and links end."""

    @classmethod
    def allocate(cls, links: int, frames: int) -> Self:
        """An empty trellis. Room that is never used takes no memory."""
        if links > MAX_LINKS:
            raise InputError(f"the search needs over {MAX_LINKS} links: expected narrower beams or a shorter utterance")
        states, costs = (np.empty(links + 2, dtype) for dtype in (np.uint32, np.float32))
        trellis = cls(states, costs, np.empty(links, LINK), np.empty(frames, FRAME))
        trellis.costs[ORIGIN], trellis.frames[0] = 0, (ORIGIN + 1, 0, 0, 0)
        return trellis

    def resized(self, links: int, frames_used: int) -> Self:
        """A copy of the first `frames_used` frames, with room for `links`."""
        larger = self.allocate(links, len(self.frames))
        token_end, link_end, *_ = self.frames[frames_used].item()
        for old, new, end in zip(self, larger, (token_end, token_end, link_end, frames_used + 1), strict=True):
            new[:end] = old[:end]
        return larger
