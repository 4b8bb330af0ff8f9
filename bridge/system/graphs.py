"""What a system's folder gives a search: its own graph with its words, or one for a list of phrases."""

import functools
import threading
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

import numpy as np

from bridge.arrays import Array
from bridge.errors import InputError
from bridge.graph.files import GrammarFile, LookaheadFiles, load_grammar, load_graph, load_lookahead
from bridge.graph.layout import Graph
from bridge.graph.lookahead import LookaheadGraph
from bridge.kaldi.fst import read_own_words
from bridge.kaldi.objects import ObjectReader
from bridge.kaldi.symbols import Symbols, SymbolTable
from bridge.lattice.word_times import Span, WordAligner
from bridge.lm.bigram import bigram_grammar
from bridge.lm.phrases import UNKNOWN_ID, phrase_grammar, unknown_word
from bridge.model.input_file import InputFile
from bridge.model.layout import LOOKAHEAD_FILES
from bridge.system.setup import DecodeSetup
from bridge.transcripts.phrase_lists import Phrases
from bridge.transcripts.request import Request

_KEPT_PHRASE_LISTS = 8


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


class Graphs:
    """A system's own graph, and those that it makes for lists of phrases. Any number of threads may use it."""

    def __init__(self, setup: DecodeSetup, stack: ExitStack) -> None:
        """Load the graph that `setup` names. Its files stay open until `stack` closes."""
        self._setup, self._loading = setup, threading.Lock()
        self._loaded: tuple[LookaheadGraph, GrammarFile, Symbols] | None = None
        self._files = LookaheadFiles.open(setup.lookahead_files, stack) if setup.lookahead_files else None
        aligner = read_aligner(setup)
        if setup.is_composed:
            lookahead, _, self.symbols = self._lookahead()
            self.own = WordGraph(lookahead, GraphWords(self.symbols.word, aligner))
        else:
            graph, word_ids, table = load_graph(InputFile(setup.graph_files[0], stack), setup.transitions)
            self.symbols = _words(setup.graph_files[0], table, word_ids)
            self.own = WordGraph(graph, GraphWords(self.symbols.word, aligner))
            if aligner:
                aligner.require_words(word_ids)
        self._for_phrases = functools.lru_cache(_KEPT_PHRASE_LISTS)(self._make_for_phrases)
        self._for_grammar = functools.lru_cache(_KEPT_PHRASE_LISTS)(self._make_for_grammar)

    def hearing(self, request: Request) -> WordGraph:
        """The graph for a request's phrases or grammar. With neither, that is the system's own."""
        if request.grammar:
            return self._for_grammar(request.grammar)
        return self._for_phrases(request.phrases) if request.phrases else self.own

    def _make_for_grammar(self, sentences: Phrases) -> WordGraph:
        (lexicon, _), file, symbols = self._lookahead()

        def find(word: str) -> tuple[int, int] | None:
            number = symbols.find(word) or 0
            label = int(file.vocabulary.look_up(np.array([number]))[0][0])
            return (number, label) if label and label in lexicon.labels else None

        words = GraphWords(symbols.word, self.own.words.aligner)
        return WordGraph(LookaheadGraph(lexicon, bigram_grammar(sentences, find)), words)

    def _make_for_phrases(self, phrases: Phrases) -> WordGraph:
        (lexicon, _), file, symbols = self._lookahead()
        made, unknown = phrase_grammar(phrases, symbols, file.vocabulary, lexicon), unknown_word(symbols)
        words = GraphWords(
            lambda number: unknown if number == UNKNOWN_ID else symbols.word(number),
            self.own.words.aligner and self.own.words.aligner.with_alias(UNKNOWN_ID, made.other_words),
        )
        return WordGraph(LookaheadGraph(lexicon, made.grammar), words, max(len(each.split()) for each in phrases))

    def _lookahead(self) -> tuple[LookaheadGraph, GrammarFile, Symbols]:
        if not self._files:
            raise InputError(
                f"the graph is a whole HCLG.fst, so phrases cannot replace its language model: "
                f"expected {', '.join(LOOKAHEAD_FILES)}, as utils/mkgraph_lookahead.sh makes"
            )
        with self._loading:
            if not self._loaded:
                graph, file = load_lookahead(self._files, self._setup.transitions)
                self._loaded = graph, file, _words(self._setup.lookahead_files[1], file.words, file.vocabulary.words)
        return self._loaded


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
