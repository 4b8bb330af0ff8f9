"""Graphs from files, pipes and tables."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np

from bridge.arrays import Array
from bridge.errors import InputError
from bridge.graph import lookahead
from bridge.graph.layout import Graph, prepare_graph
from bridge.graph.lookahead import Grammar, Lexicon, LookaheadGraph, prepare_grammar, prepare_lexicon
from bridge.graph.prepared import pack, prepared, unpack
from bridge.graph.vocabulary import Vocabulary
from bridge.kaldi.fst import read_fst, read_fst_file, read_graph_file
from bridge.kaldi.objects import ObjectReader
from bridge.kaldi.readers import read_objects
from bridge.kaldi.symbols import SymbolTable
from bridge.kaldi.text import read_lines, split_words
from bridge.kaldi.transition_model import TransitionModel
from bridge.model.input_file import InputFile

_SYMBOL_TYPES = "i8", "i8", "u1", "u8"


class LookaheadFiles(NamedTuple):
    """HCLr.fst, Gr.fst and disambig_tid.int."""

    lexicon: InputFile
    grammar: InputFile
    disambiguation: InputFile

    @classmethod
    def open(cls, names: Sequence[str | Path], stack: ExitStack) -> Self:
        """Open a lookahead graph's files, until `stack` closes."""
        return cls(*(InputFile(name, stack) for name in names))


class GraphFile(NamedTuple):
    """The parts of HCLG.fst that decoding uses."""

    graph: Graph
    word_ids: Array
    """Those that its paths can give, in rising order."""
    words: SymbolTable
    """Empty if the file has none."""


class GrammarFile(NamedTuple):
    """The parts of Gr.fst that decoding uses."""

    grammar: Grammar
    vocabulary: Vocabulary
    words: SymbolTable
    """Empty if the file has none."""


def load_graph(file: InputFile, transitions: TransitionModel) -> GraphFile:
    """Load a whole graph."""

    def prepare(reader: ObjectReader) -> memoryview:
        fst, words, _ = read_graph_file(reader)
        labels = fst.arcs["olabel"]
        used, graph = np.unique(labels[labels != 0]), np.asarray(prepare_graph(fst, transitions))
        del fst, labels
        return pack([graph, used, *words])

    content = prepared(file, "graph", [transitions.pdfs], prepare)
    graph, used, *words = unpack(content, "u1", "i4", *_SYMBOL_TYPES)
    return GraphFile(Graph.view(graph.data), used, SymbolTable(*words))


def read_graphs(rspecifier: str, transitions: TransitionModel) -> Iterator[tuple[str, Graph]]:
    """Stream a table that has a graph for each utterance."""
    return read_objects(rspecifier, lambda reader: Graph.view(prepare_graph(read_fst(reader), transitions)))


def load_lookahead(files: LookaheadFiles, transitions: TransitionModel) -> tuple[LookaheadGraph, GrammarFile]:
    """Load a graph that is to be composed during the search."""
    disambiguation = read_disambiguation(files.disambiguation)

    def prepare(reader: ObjectReader) -> memoryview:
        return pack(prepare_lexicon(read_fst_file(reader, keep_words=False), disambiguation, transitions))

    content = prepared(files.lexicon, "lexicon", [transitions.pdfs, disambiguation], prepare)
    start, *arrays = unpack(content, "i8", lookahead.LEXICON_STATE, lookahead.LEXICON_ARC, "i4", "i4")
    grammar = load_grammar(files.grammar)
    return LookaheadGraph(Lexicon(int(start[0]), *arrays), grammar.grammar), grammar


def load_grammar(file: InputFile) -> GrammarFile:
    """Load Gr.fst."""

    def prepare(reader: ObjectReader) -> memoryview:
        fst, words, _ = read_fst_file(reader, keep_words=True)
        grammar = prepare_grammar(fst)
        del fst
        return pack([*grammar, *Vocabulary.of(grammar), *words])

    grammar_types = "i8", lookahead.GRAMMAR_STATE, lookahead.GRAMMAR_ARC, "i4", "f8"
    content = prepared(file, "grammar", [], prepare)
    start, *arrays = unpack(content, *grammar_types, "i4", "i4", "f4", "i8", *_SYMBOL_TYPES)
    return GrammarFile(Grammar(int(start[0]), *arrays[:4]), Vocabulary(*arrays[4:8]), SymbolTable(*arrays[8:]))


def read_disambiguation(file: InputFile) -> Array:
    """The input labels that disambig_tid.int lists."""
    labels = []
    for number, line in read_lines(file.share()):
        for word in split_words(line):
            if not (word.isdecimal() and len(word) <= 9):
                raise InputError(f"{file.name}: line {number}: expected the id of a symbol, found {word[:40]!r}")
            labels.append(int(word))
    return np.array(labels, np.int32)
