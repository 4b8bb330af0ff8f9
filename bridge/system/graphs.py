"""What a system's folder gives a search: its own graph with its words, or one made for a caller's words."""

import functools
import itertools
import logging
import re
import threading
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

import numpy as np

from bridge.arrays import Array
from bridge.errors import InputError
from bridge.graph.branch import with_branch, with_cheaper_words
from bridge.graph.files import LookaheadFiles, load_grammar, load_graph, load_lookahead, read_disambiguation
from bridge.graph.layout import Graph
from bridge.graph.lookahead import Lexicon, LookaheadGraph
from bridge.graph.prepared import pack, prepared, unpack
from bridge.graph.vocabulary import Vocabulary
from bridge.kaldi.fst import Fst, read_fst, read_fst_file, read_own_words
from bridge.kaldi.objects import ObjectReader
from bridge.kaldi.symbols import Symbols, SymbolTable
from bridge.lattice.word_times import Span, WordAligner
from bridge.lexicon.graphs import spell_branch, spell_lexicon
from bridge.lexicon.pronunciations import NO_WORD
from bridge.lexicon.recovered import GraphSource
from bridge.lm.bigram import bigram_grammar
from bridge.lm.phrases import UNKNOWN_ID, phrase_grammar, split_sentences, unknown_word
from bridge.model.input_file import InputFile
from bridge.search.foresight import LEAF, PhoneLoop
from bridge.system.callers_words import CallersWords
from bridge.system.setup import ALIGNMENT_FILES, DecodeSetup
from bridge.system.speller import Speller
from bridge.transcripts.phrase_lists import Phrases
from bridge.transcripts.request import Request
from bridge.transcripts.typed_words import UNKNOWN_WORDS, known_form
from bridge.transcripts.vocabulary import Terms

log = logging.getLogger(__name__)

_KEPT_GRAPHS = 8
_LEAST_FORESEEN_WORDS = 5000
# Taken off a favoured word's cost where the graph can take no branch.
_PLAIN_BONUS = 3.0


class GraphWords(NamedTuple):
    """How to read a graph's paths as words."""

    spell: Callable[[int], str]
    aligner: WordAligner | None

    def spans(self, ids: Sequence[int], alignment: Array) -> list[Span]:
        """The frames of each of a path's words. Without an aligner, each spans the whole path."""
        return self.aligner.spans(ids, alignment) if self.aligner else [(0, len(alignment))] * len(ids)


class WordGraph(NamedTuple):
    """A graph to search, and its words."""

    graph: Graph | LookaheadGraph
    words: GraphWords
    longest_phrase: int = 0
    """In words, if the graph is for a list of phrases."""
    has_own_grammar: bool = False
    """Whether its language model is the system's, which a larger one may replace in its lattices."""


class _Words(NamedTuple):
    """A lexicon for a grammar."""

    lexicon: Lexicon
    ids: dict[str, int]
    """Of those of the grammar's words that can be said."""
    labels: dict[int, int]
    """What the lexicon calls each of its words."""
    words: GraphWords


class Graphs:
    """A system's own graph, and those that it makes for callers. Any number of threads may use it."""

    def __init__(self, setup: DecodeSetup, stack: ExitStack) -> None:
        """Load the graph that `setup` names. Its files stay open until `stack` closes."""
        self._setup, self._loading = setup, threading.Lock()
        self._speller: Speller | None = None
        aligner = read_aligner(setup)
        graph: Graph | LookaheadGraph
        if setup.is_composed:
            files = LookaheadFiles.open(setup.lookahead_files, stack)
            graph, file = load_lookahead(files, setup.transitions)
            self._vocabulary: Vocabulary | None = file.vocabulary
            self._read_source = functools.partial(_lexicon_source, files, file.vocabulary)
            self.symbols = _words(setup.lookahead_files[1], file.words, word_ids := file.vocabulary.words)
        else:
            graph, word_ids, table = load_graph(whole := InputFile(setup.graph_files[0], stack), setup.transitions)
            self._vocabulary, self._read_source = None, functools.partial(GraphSource, whole, read_fst, [])
            self.symbols = _words(setup.graph_files[0], table, word_ids)
            if aligner:
                aligner.require_words(word_ids)
        self._word_count = len(word_ids)
        self.own = WordGraph(graph, GraphWords(self.symbols.word, aligner), has_own_grammar=True)
        self._made = functools.lru_cache(_KEPT_GRAPHS)(self._make)

    def hearing(self, request: Request) -> WordGraph:
        """The graph for a request's phrases, grammar and vocabulary. With none, that is the system's own."""
        lists = request.phrases, request.grammar, request.vocabulary
        return self._made(*lists) if any(lists) else self.own

    @property
    def speller(self) -> Speller:
        """How words are said. The first use of a graph's takes seconds."""
        if not (aligner := self.own.words.aligner):
            raise InputError(
                f"the graph has no {' or '.join(ALIGNMENT_FILES)}, so its words' sounds cannot be told apart"
            )
        with self._loading:
            self._speller = self._speller or Speller(
                self._setup, self._read_source(), self.symbols, aligner, self._vocabulary
            )
        return self._speller

    def foresight(self, graph: WordGraph) -> PhoneLoop | None:
        """What guides the search of one of these graphs.

        A caller's grammar or a small vocabulary gets none, since few of the likely sounds can follow in it. Nor does a
        CTC model's graph, where any token can follow any other.
        """
        is_open = graph.has_own_grammar and self._word_count >= _LEAST_FORESEEN_WORDS
        return self._phone_loop if is_open and not self._setup.ctc else None

    @functools.cached_property
    def _phone_loop(self) -> PhoneLoop:
        source, model = self._read_source(), self._setup.transitions
        inputs = [*source.inputs, model.pdfs, model.phones, model.states, model.targets]
        content = prepared(
            source.file,
            "phone loop",
            inputs,
            lambda reader: pack(PhoneLoop.of(model, source.read(reader))),
            "foresight",
        )
        *arrays, costs = unpack(content, LEAF, "i8", "u4", "f4")
        return PhoneLoop._make([*arrays, costs.reshape(-1, 2)])

    def _make(self, phrases: Phrases, grammar: Phrases, terms: Terms) -> WordGraph:
        if phrases:
            return self._for_phrases(phrases, terms)
        return self._for_grammar(grammar, terms) if grammar else self._favouring(terms)

    def _favouring(self, terms: Terms) -> WordGraph:
        graph, aligner = self.own.graph, self.own.words.aligner
        if aligner and aligner.positions and len((junctions := self.speller.recovered.junctions).states):
            words = CallersWords(self.speller, self.symbols, terms)
            branch = spell_branch(self.speller.acoustics, words.favoured_entries(), junctions)
            graph = with_branch(graph, branch, self._setup.transitions)
            return WordGraph(graph, GraphWords(words.spell, aligner), has_own_grammar=True)
        typed = {word: known_form(word, self._find) for term in terms for word in term.text.split()}
        if new := [word for word, known in typed.items() if not known] + [t.text for t in terms if t.sounds_like]:
            raise InputError(
                f"the word {new[0][:60]!r} cannot be added: the graph does not show where its words begin, as one "
                "with word_boundary.int and a back-off language model does. It can favour only the words that it has"
            )
        spellings = {self._find(known): word for word, known in typed.items()}
        graph = with_cheaper_words(graph, np.array(list(spellings)), _PLAIN_BONUS)
        spelled = GraphWords(lambda number: spellings.get(number) or self.symbols.word(number), aligner)
        return WordGraph(graph, spelled, has_own_grammar=True)

    def _for_phrases(self, phrases: Phrases, terms: Terms) -> WordGraph:
        listed = {word for term in terms for word in term.text.split()}
        sentences = sorted({s for p in phrases for s in split_sentences(p, lambda w: w in listed or self._find(w))})
        vocabulary, unknown = self._vocabulary or self.speller.vocabulary, unknown_word(self.symbols)
        others = [self._find(unknown), *vocabulary.words[vocabulary.common].tolist()]
        found = self._lexicon(itertools.chain.from_iterable(sentences), others, terms, may_drop=False)
        costs = vocabulary.look_up(np.array(list(found.labels), np.int32))[1]
        grammar = phrase_grammar([[found.ids[word] for word in each] for each in sentences], found.labels, costs)
        spell, aligner = found.words
        words = GraphWords(
            lambda number: unknown if number == UNKNOWN_ID else spell(number),
            aligner and aligner.with_alias(UNKNOWN_ID, found.labels),
        )
        return WordGraph(LookaheadGraph(found.lexicon, grammar), words, max(len(each.split()) for each in phrases))

    def _for_grammar(self, sentences: Phrases, terms: Terms) -> WordGraph:
        unknown, split = unknown_word(self.symbols), [sentence.split() for sentence in sentences]
        split = [[unknown if word == UNKNOWN_WORDS[0] else word for word in words] for words in split]
        found = self._lexicon(itertools.chain.from_iterable(split), [], terms, may_drop=True)
        if lacking := sorted({word for words in split for word in words} - found.ids.keys()):
            log.warning("Ignoring %d of the grammar's words, which cannot be said: %.200r", len(lacking), lacking)
        grammar = bigram_grammar([[found.ids[w] for w in words if w in found.ids] for words in split], found.labels)
        spell, aligner = found.words
        words = GraphWords(lambda n: UNKNOWN_WORDS[0] if n == found.ids.get(unknown) else spell(n), aligner)
        return WordGraph(LookaheadGraph(found.lexicon, grammar), words)

    def _lexicon(self, typed: Iterable[str], others: Sequence[int], terms: Terms, *, may_drop: bool) -> _Words:
        """A lexicon with some words, and the model's `others`. A lookahead graph's own serves if it has them all."""
        ids, graph = {word: self._find(word) for word in typed}, self.own.graph
        ids = {word: number for word, number in ids.items() if number or word not in UNKNOWN_WORDS}
        if isinstance(graph, LookaheadGraph) and self._vocabulary and not terms:
            numbers = np.union1d(np.array(others, np.int32), np.array(list(ids.values()), np.int32))
            labels = self._vocabulary.look_up(numbers)[0]
            is_spoken = np.isin(labels, graph.lexicon.labels)
            label_of = dict(zip(numbers[is_spoken].tolist(), labels[is_spoken].tolist(), strict=True))
            if all(number in label_of for number in ids.values()) or (may_drop and not self.own.words.aligner):
                return _Words(graph.lexicon, {w: n for w, n in ids.items() if n in label_of}, label_of, self.own.words)
        words, aligner = CallersWords(self.speller, self.symbols, terms), self.own.words.aligner
        ids = words.add(ids) if may_drop else words.require(ids)
        words.add_own(filter(None, others))
        lexicon = spell_lexicon(self.speller.acoustics, words.lexicon_entries())
        spoken = {number: number for number in sorted({*ids.values(), *others}) if words.ways.get(number)}
        return _Words(lexicon, ids, spoken, GraphWords(words.spell, aligner and words.timed_by(aligner)))

    def _find(self, word: str) -> int:
        """The id of a word with just this spelling; 0 if it has none. A disambiguation symbol is no word."""
        number = self.symbols.find(word) or 0
        return number if 0 < number < UNKNOWN_ID and not re.fullmatch(r"#[0-9]+", word) else 0


def _lexicon_source(files: LookaheadFiles, vocabulary: Vocabulary) -> GraphSource:
    """HCLr.fst, with the ids of words for its labels. Its other labels stand for nothing that is said."""
    disambiguation, order = read_disambiguation(files.disambiguation), vocabulary.labels.argsort()

    def read(reader: ObjectReader) -> Fst:
        arcs = (fst := read_fst_file(reader, keep_words=False).fst).arcs.copy()
        arcs["ilabel"][np.isin(arcs["ilabel"], disambiguation)] = 0
        places = order.take(vocabulary.labels[order].searchsorted(arcs["olabel"]), mode="clip")
        is_word = vocabulary.labels[places] == arcs["olabel"]
        # A word that the grammar lacks must still count as one, so it gets an id that no word has.
        is_other = (arcs["olabel"] > 0) & (arcs["next"] != fst.sources())
        arcs["olabel"] = np.where(is_word, vocabulary.words[places], NO_WORD * is_other)
        return fst._replace(arcs=arcs)

    return GraphSource(files.lexicon, read, [disambiguation, vocabulary.words, vocabulary.labels])


def read_aligner(setup: DecodeSetup) -> WordAligner | None:
    """What times the words of the folder's graph, if it has the list for that."""
    return WordAligner(path, setup.transitions) if (path := setup.word_alignment) else None


def read_words(setup: DecodeSetup) -> Symbols:
    """The words of the folder's own graph."""
    with ExitStack() as stack:
        if setup.is_composed:
            file = load_grammar(InputFile(setup.lookahead_files[1], stack))
            return _words(setup.lookahead_files[1], file.words, file.vocabulary.words)
        with InputFile(setup.graph_files[0], stack).reading() as stream:
            table = read_own_words(ObjectReader(stream))
    return _words(setup.graph_files[0], table, table.ids)


def _words(fst: Path, table: SymbolTable, needed: Array) -> Symbols:
    """The graph's words. As in Vosk, a table inside the FST comes first: words.txt may have older numbers."""
    symbols = Symbols(fst, table) if len(table.ids) else Symbols.read(fst.with_name("words.txt"))
    symbols.require(needed)
    return symbols
