"""Replace the graph's language model with a folder's larger ones, as Vosk does."""

import logging
from contextlib import ExitStack

import numpy as np

from bridge.errors import error_context
from bridge.lattice.lattice import FINAL, Lattice
from bridge.lm.compose import add_costs
from bridge.lm.const_arpa import load_const_arpa
from bridge.lm.grammar import load_language_fst
from bridge.model.folder import Rescoring
from bridge.model.input_file import InputFile

log = logging.getLogger(__name__)

# A recurrent model takes this much of the n-gram model's share.
_RNNLM_SHARE = 0.5


class Rescorer:
    """A folder's language models. Any number of threads may use them at once."""

    def __init__(self, rescoring: Rescoring) -> None:
        self._files, self._rnnlm = rescoring, None
        with ExitStack() as stack:
            self._new = load_const_arpa(InputFile(rescoring.new, stack))
            self._old = load_language_fst(InputFile(rescoring.old, stack), projects=True)
            if rescoring.rnnlm:
                from bridge.lm.rnnlm import Rnnlm

                network, features, embedding, config = rescoring.rnnlm
                self._rnnlm = Rnnlm(network, InputFile(features, stack), embedding, config)

    def rescore(self, lattice: Lattice, first_new: int = 2**31 - 1) -> Lattice:
        """The lattice, which has its acoustic scale, with these models' costs. If they allow no path, it is kept.

        The models pass over the words from `first_new` on, which a caller has added to the graph.
        """
        (hidden := lattice.arcs.copy())["label"] *= np.where(lattice.arcs["label"] >= first_new, -1, 1)
        labels = (rescored := self._rescore(lattice._replace(arcs=hidden))).arcs["label"]
        labels[labels < FINAL] *= -1
        return rescored

    def _rescore(self, lattice: Lattice) -> Lattice:
        with error_context(f"rescoring with {self._files.old} and {self._files.new}"):
            rescored = add_costs(bare := add_costs(lattice, self._old, -1), self._new, 1)
        if not len(rescored.arcs):
            log.warning(
                "Keeping a segment's first-pass words, since rescoring with %s leaves it no path", self._files.new
            )
            return lattice
        if self._rnnlm:
            return self._rnnlm.rescore(rescored, add_costs(bare, self._new, 1 - _RNNLM_SHARE), _RNNLM_SHARE)
        return rescored
