"""What a system's folder gives a search: its own graph with its words, or one for a list of phrases."""

import functools
import threading
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

from bridge.asr.phrases import UNKNOWN_ID, phrase_grammar, unknown_word
from bridge.asr.setup import DecodeSetup
from bridge.asr.word_times import WordAligner
from bridge.errors import InputError
from bridge.forward.phrases import Phrases
from bridge.kaldi.fst import read_own_words
from bridge.kaldi.objects import Array, ObjectReader
from bridge.kaldi.symbols import Symbols, SymbolTable
from bridge.kaldi.transition_model import TransitionModel
from bridge.model.input_file import InputFile
from bridge.model.layout import HALVES
from bridge.search.graph import Graph
from bridge.search.graph_files import GrammarFile, HalfFiles, load_grammar, load_graph, load_halves
from bridge.search.halves import Halves

_KEPT_PHRASE_LISTS = 8


class WordGraph(NamedTuple):
    """A graph, and how to read its paths."""

    graph: Graph | Halves
    word: Callable[[int], str]
    aligner: WordAligner | None


class Graphs:
    """Any number of threads may use it. Its files stay open as long as `stack`."""

    def __init__(self, setup: DecodeSetup, transitions: TransitionModel, stack: ExitStack) -> None:
        self._setup, self._transitions, self._loading = setup, transitions, threading.Lock()
        self._loaded: tuple[Halves, GrammarFile, Symbols] | None = None
        self._files = HalfFiles.open(setup.halves, stack) if setup.halves else None
        aligner = WordAligner(path, transitions) if (path := setup.word_alignment) else None
        if setup.is_composed:
            halves, _, symbols = self._halves()
            self.own = WordGraph(halves, symbols.word, aligner)
        else:
            graph, word_ids, table = load_graph(InputFile(setup.graph_files[0], stack), transitions)
            symbols = _words(setup.graph_files[0], table, word_ids)
            self.own = WordGraph(graph, symbols.word, aligner)
            if aligner:
                aligner.require_words(word_ids)
        self.for_phrases = functools.lru_cache(_KEPT_PHRASE_LISTS)(self._for_phrases)

    def _for_phrases(self, phrases: Phrases) -> WordGraph:
        halves, file, symbols = self._halves()
        made, unknown = phrase_grammar(phrases, symbols, file.vocabulary, halves.lexicon), unknown_word(symbols)
        return WordGraph(
            Halves(halves.lexicon, made.grammar),
            lambda number: unknown if number == UNKNOWN_ID else symbols.word(number),
            self.own.aligner and self.own.aligner.with_alias(UNKNOWN_ID, made.other_words),
        )

    def _halves(self) -> tuple[Halves, GrammarFile, Symbols]:
        if not self._files:
            raise InputError(
                f"the graph is a whole HCLG.fst, so phrases cannot replace its language model: "
                f"expected {', '.join(HALVES)}, as utils/mkgraph_lookahead.sh makes"
            )
        with self._loading:
            if not self._loaded:
                halves, file = load_halves(self._files, self._transitions)
                self._loaded = halves, file, _words(self._setup.halves[1], file.words, file.vocabulary.words)
        return self._loaded


def read_words(setup: DecodeSetup) -> Symbols:
    """The words of the folder's own graph."""
    with ExitStack() as stack:
        if setup.is_composed:
            file = load_grammar(InputFile(setup.halves[1], stack))
            return _words(setup.halves[1], file.words, file.vocabulary.words)
        with InputFile(setup.graph_files[0], stack).reading() as stream:
            table = read_own_words(ObjectReader(stream))
    return _words(setup.graph_files[0], table, table.ids)


def _words(fst: Path, table: SymbolTable, needed: Array) -> Symbols:
    """As in Vosk, a table inside the FST comes first: words.txt may be from before the words were renumbered."""
    symbols = Symbols(fst, table) if len(table.ids) else Symbols.read(fst.with_name("words.txt"))
    symbols.require(needed)
    return symbols
