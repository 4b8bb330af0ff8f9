"""The search's record of an utterance: each frame's tokens, and the links that lead into them."""

from typing import NamedTuple, Self

import numpy as np

from bridge.errors import InputError
from bridge.kaldi.objects import Array

LINK = np.dtype([("source", "u4"), ("arc", "u4"), ("cost", "f4"), ("previous", "u4")], align=True)
FRAME = np.dtype([("first_token", "i8"), ("first_link", "i8"), ("offset", "f4")], align=True)

NO_LINK = 0
# Token 0 is in no frame. It is the source of the link to the start state, and marks a free slot in a hash table.
ORIGIN = 0
MAX_LINKS = 2**32 - 1


class Trellis(NamedTuple):
    """A token is a graph state that has been reached in a frame; frame 0 is before the first score.

    Every token has a link into it, so the arrays for tokens need be no longer than the one for links.
    """

    states: Array
    """Each token's state."""
    costs: Array
    """The cost of the best path to each token, less the offsets of the frames so far."""
    last_links: Array
    """The head of each token's list of links."""
    links: Array
    """LINK: the token that it comes from, the graph's arc, what it adds to the cost, and the next in its list."""
    frames: Array
    """FRAME: where its tokens and links begin, and the offset that keeps its best cost near 0.

    The entry after the last frame says where the tokens and links end."""

    @classmethod
    def allocate(cls, links: int, frames: int) -> Self:
        """An empty trellis. Room that is never used takes no memory."""
        if links > MAX_LINKS:
            raise InputError(f"the search needs over {MAX_LINKS} links: expected narrower beams or a shorter utterance")
        states, costs, last_links = (np.empty(links, dtype) for dtype in (np.uint32, np.float32, np.uint32))
        trellis = cls(states, costs, last_links, np.empty(links, LINK), np.empty(frames, FRAME))
        trellis.costs[ORIGIN], trellis.frames[0] = 0, (ORIGIN + 1, NO_LINK + 1, 0)
        return trellis

    def resized(self, links: int, frames_used: int) -> Self:
        """A copy of the first `frames_used` frames, with room for `links`."""
        larger = self.allocate(links, len(self.frames))
        token_end, link_end, _ = self.frames[frames_used].item()
        for old, new, end in zip(self, larger, (*[token_end] * 3, link_end, frames_used + 1), strict=True):
            new[:end] = old[:end]
        return larger
