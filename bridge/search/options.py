"""The search's settings. They are Kaldi's, under Kaldi's names and with its defaults."""

import math
import os
from dataclasses import dataclass

from bridge.errors import InputError
from bridge.kaldi.options import flag_of, option
from bridge.lattice.options import DeterminizeOptions

SEARCHES = ("bridge", "kaldi")
SEARCH_VARIABLE = "KALDI_BRIDGE_SEARCH"
SEARCH_HELP = f"bridge, or kaldi for Kaldi's decoder; if not given, ${SEARCH_VARIABLE} or bridge"
_NO_EFFECT = "Tunes the memory of Kaldi's decoder only"


@dataclass
class SearchOptions(DeterminizeOptions):
    """The options of Kaldi's lattice decoders."""

    acoustic_scale: float = option(0.1, "Scale on the log-likelihoods")
    allow_partial: bool = option(False, "Give a lattice even if no final state is reached")
    beam: float = option(16.0, "Decoding beam")
    beam_delta: float = option(0.5, "Slack on the beam when --max-active applies")
    max_active: int = option(2**31 - 1, "Most active states")
    min_active: int = option(200, "Fewest active states")
    determinize_lattice: bool = option(True, "Keep only the best pdf sequence for each word sequence")
    prune_interval: int = option(25, _NO_EFFECT)
    hash_ratio: float = option(2.0, _NO_EFFECT)
    memory_pool_links_block_size: int = option(256, _NO_EFFECT)
    memory_pool_tokens_block_size: int = option(256, _NO_EFFECT)

    def validate(self) -> None:
        """Refuse the values that Kaldi does."""
        for name, is_valid, expected in (
            ("acoustic_scale", math.isfinite(self.acoustic_scale), "a finite number"),
            ("beam", self.beam > 0, "a number above 0"),
            ("beam_delta", self.beam_delta > 0, "a number above 0"),
            ("lattice_beam", self.lattice_beam > 0, "a number above 0"),
            ("max_active", 1 < self.max_active < 2**31, f"2 to {2**31 - 1}"),
            ("min_active", 0 <= self.min_active <= self.max_active, f"0 to --max-active, which is {self.max_active}"),
            ("max_mem", abs(self.max_mem) < 2**63, "a number of bytes"),
            ("prune_interval", self.prune_interval > 0, "1 or more"),
            ("hash_ratio", self.hash_ratio >= 1, "1 or more"),
        ):
            if not is_valid:
                flag = f"{flag_of(name)}={getattr(self, name)}"
                raise InputError(f"Invalid option {flag}: expected {expected}")


def choose_search(given: str | None) -> str:
    """Whose search to run: the `given` one of SEARCHES, else the environment's, else ours."""
    if (search := given or os.environ.get(SEARCH_VARIABLE) or SEARCHES[0]) not in SEARCHES:
        setting = "option --search" if given else SEARCH_VARIABLE
        raise InputError(f"Invalid {setting}={search}: expected {' or '.join(SEARCHES)}")
    return search
