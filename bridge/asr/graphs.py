"""What a system's folder gives a search: its own graph with its words, or one for a list of phrases."""

import functools
import threading
from collections.abc import Callable
from contextlib import ExitStack
from typing import NamedTuple

from bridge.asr.phrases import UNKNOWN_ID, phrase_grammar, unknown_word
from bridge.asr.setup import DecodeSetup
from bridge.asr.word_times import WordAligner
from bridge.errors import InputError
from bridge.forward.phrases import Phrases
from bridge.kaldi.symbols import Symbols
from bridge.kaldi.transition_model import TransitionModel
from bridge.model.folder import HALVES
from bridge.model.input_file import InputFile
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
            word = read_words(setup).word
            self.own = WordGraph(load_graph(InputFile(setup.graph_files[0], stack), transitions), word, aligner)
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
                self._loaded = halves, file, _grammar_words(self._setup, file)
        return self._loaded


def read_words(setup: DecodeSetup) -> Symbols:
    """The words of the folder's own graph."""
    if not setup.is_composed:
        return Symbols.read(setup.graph / "words.txt")
    with ExitStack() as stack:
        return _grammar_words(setup, load_grammar(InputFile(setup.halves[1], stack)))


def _grammar_words(setup: DecodeSetup, file: GrammarFile) -> Symbols:
    """As in Vosk, a table inside the grammar comes first: words.txt may be from before the words were renumbered."""
    return Symbols(setup.halves[1], file.words) if len(file.words.ids) else Symbols.read(setup.graph / "words.txt")
