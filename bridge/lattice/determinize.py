"""From a lattice of states to one with a single path for each word sequence, in Kaldi's two passes."""

import sys

import numpy as np

from bridge.errors import InputError
from bridge.kaldi.transition_model import TransitionModel
from bridge.lattice.lattice import (
    EPSILON,
    FINAL,
    Lattice,
    backward_costs,
    connect,
    join_chains,
    prune_lattice,
    split_arcs,
)
from bridge.lattice.minimize import minimize
from bridge.lattice.options import DeterminizeOptions
from bridge.lattice.subset_construction import Outcome, Tables, build_subsets

NO_BEAM = sys.float_info.max
_NARROWING = 0.85
# At this beam little but the best path is left, and that is kept whatever memory it takes.
_NARROWEST_BEAM = 0.05
# Beyond this, an index of a symbol would not fit in 32 bits.
_MOST_ROOM = 1 << 26


def determinize(lattice: Lattice, transitions: TransitionModel, options: DeterminizeOptions) -> tuple[Lattice, float]:
    """The lattice as the options ask for it, and its beam, which is narrower than theirs if --max-mem was reached.

    `lattice` is spoilt.
    """
    beam = options.lattice_beam
    if options.phone_determinize:
        lattice = _with_phones(lattice, transitions)
        lattice, beam = _within_budget(lattice, beam, len(transitions.pdfs), options)
        labels = lattice.arcs["label"]
        labels[labels < FINAL] = EPSILON
        # As in Kaldi, a final weight's string becomes an arc, so that the next pass can push it onto a word.
        has_string = (labels == FINAL) & (lattice.arcs["length"] > 0)
        labels[has_string] = EPSILON
        lattice = split_arcs(lattice, has_string * np.int32(FINAL))
    if options.word_determinize:
        return determinize_words(lattice, beam, options, len(transitions.pdfs))
    return join_chains(lattice), beam


def determinize_words(
    lattice: Lattice, beam: float, options: DeterminizeOptions, transition_ids: int = sys.maxsize
) -> tuple[Lattice, float]:
    """The second pass of `determinize`, within `beam`. It takes less memory if there are few `transition_ids`."""
    lattice, beam = _within_budget(lattice, beam, transition_ids, options)
    return minimize(lattice) if options.minimize else lattice, beam


def with_one_path_each(lattice: Lattice, graph_scale: float) -> Lattice:
    """The lattice with only the best path for each word sequence, when graph costs count `graph_scale` times."""
    sources, labels = lattice.sources(), lattice.arcs["label"]
    if labels.all() and len(np.unique(sources << 32 | labels.view(np.uint32))) == len(labels):
        return lattice
    if not len((lattice := connect(lattice)).arcs):
        return lattice
    lattice.arcs["graph"] *= graph_scale
    lattice, _ = determinize_words(lattice, NO_BEAM, DeterminizeOptions(max_mem=0))
    lattice.arcs["graph"] /= graph_scale
    return lattice


def _with_phones(lattice: Lattice, transitions: TransitionModel) -> Lattice:
    """Add a label below FINAL wherever a phone is entered, except out of the start state."""
    labels = lattice.arcs["label"]
    phone_labels = np.where(transitions.entered_phones, FINAL - transitions.entered_phones, EPSILON)
    phones = phone_labels[lattice.arcs["string"]]
    phones[: lattice.first_arc[1]] = EPSILON
    has_word = labels != EPSILON
    labels += phones * ~has_word
    return split_arcs(lattice, phones * has_word)


def _within_budget(
    lattice: Lattice, beam: float, transition_ids: int, options: DeterminizeOptions
) -> tuple[Lattice, float]:
    room = 1 << max(min(len(lattice.arcs) * 2 // 3, 1 << 20).bit_length(), 8)
    while True:
        budget = options.max_mem if options.max_mem > 0 and beam > _NARROWEST_BEAM else sys.maxsize
        tables, backward = Tables.allocate(lattice.state_count, room, transition_ids), backward_costs(lattice)
        outcome = build_subsets(lattice, backward, float(beam), float(options.delta), budget, tables)
        if outcome == Outcome.DONE:
            counts, output = tables.counts[0], tables.output
            ends = counts["states"] + 1, counts["arcs"], counts["output_symbols"]
            return Lattice(*(array[:end] for array, end in zip(output, ends, strict=True))), beam
        del tables
        if outcome == Outcome.TABLES_FULL and room < _MOST_ROOM:
            room *= 2
        elif beam > _NARROWEST_BEAM:
            beam = min(beam, options.lattice_beam, 1000) * _NARROWING
            lattice = prune_lattice(lattice, beam)
        else:
            raise InputError("its lattice is too large to determinize: expected a shorter utterance")
