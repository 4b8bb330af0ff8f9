"""All that is recovered from a graph. That takes seconds, so it is done once and kept in the cache."""

import logging
import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from bridge.arrays import Array
from bridge.graph.prepared import pack, prepared, unpack
from bridge.kaldi.fst import Fst
from bridge.kaldi.objects import ObjectReader
from bridge.kaldi.symbols import Symbols
from bridge.kaldi.transition_model import TransitionModel
from bridge.lattice.word_times import WordAligner
from bridge.lexicon.contexts import Neighbours, read_neighbours
from bridge.lexicon.letter_rules import NODE, LetterRules, learn_rules
from bridge.lexicon.paths import Junctions, Paths, find_junctions
from bridge.lexicon.phones import NONWORD, PhoneSet, Sounds
from bridge.lexicon.pronunciations import Pronunciations, read_pronunciations
from bridge.model.input_file import InputFile

log = logging.getLogger(__name__)

# More words teach the rules next to nothing. A word with more pronunciations than this is no word, or has a loop.
_MOST_TAUGHT, _MOST_WAYS, _LONGEST_WORD = 150_000, 8, 60
_MARKUP = re.compile(r"[<\[!#{].*")


class Recovered(NamedTuple):
    """What a graph shows of the lexicon and the tree that it was made from."""

    pronunciations: Pronunciations
    neighbours: Neighbours
    junctions: Junctions
    rules: LetterRules
    silences: Array
    """The phones that stand between its words."""
    loop_scale: float


class GraphSource(NamedTuple):
    """HCLG.fst, or a lookahead graph's HCLr.fst."""

    file: InputFile
    read: Callable[[ObjectReader], Fst]
    """Gives it with transition-ids and the ids of words as its labels."""
    inputs: Sequence[Array]
    """What else that depends on."""


def recover(
    source: GraphSource,
    transitions: TransitionModel,
    phones: PhoneSet,
    symbols: Symbols,
    aligner: WordAligner,
    *,
    learns: bool,
) -> Recovered:
    """Work it all out, or find it in the cache. Letter-to-sound rules are left empty unless it `learns` them."""
    listed = [(word, 0.0, tuple(way)) for word, ways in aligner.lexicon.items() for way in ways if word and way]
    given = Pronunciations.of(listed)

    def prepare(reader: ObjectReader) -> memoryview:
        paths = Paths(source.read(reader), transitions, phones)
        junctions, widest = find_junctions(paths)
        costs = transitions.costs(1, paths.loop_scale)
        found = read_pronunciations(paths, widest, phones, costs) if phones.marks_words else given
        rules = learn_rules(taught_words(found, symbols) if learns else [])
        used = np.flatnonzero(np.bincount(paths.entered, minlength=len(phones.places)))
        silences = used[(phones.places[used] == NONWORD) & (used > 0)]
        return pack(
            [*found, *read_neighbours(paths, transitions, phones), *junctions, *rules, silences, paths.loop_scale]
        )

    inputs = [*source.inputs, transitions.pdfs, transitions.log_probs, phones.places, *symbols.content, *given]
    content = prepared(source.file, f"pronunciations {learns}", inputs, prepare, purpose="new words")
    parts = unpack(content, "i8", "f8", "i8", "i8", "i8", "?", "?", *["i8"] * 5, "f8", *["i8"] * 4, NODE, "i8", "f8")
    return Recovered(
        Pronunciations(*parts[:4]),
        Neighbours(*parts[4:9]),
        Junctions(*parts[9:15]),
        LetterRules(*parts[15:18]),
        parts[18],
        float(parts[19][0]),
    )


def taught_words(pronunciations: Pronunciations, symbols: Symbols) -> list[tuple[str, Sounds]]:
    """The words to learn rules from, with their sounds. Marks such as <unk> are left out."""
    words = np.unique(pronunciations.words)
    spelled = ((symbols.word(word), word) for word in words[:: len(words) // _MOST_TAUGHT + 1].tolist())
    found = ((text, pronunciations.find(word)) for text, word in spelled if not _MARKUP.fullmatch(text))
    usable = ((text, ways) for text, ways in found if len(ways) <= _MOST_WAYS and len(text) <= _LONGEST_WORD)
    return [(text, way) for text, ways in usable for way in ways if len(way) <= 4 * _LONGEST_WORD]
