"""Kaldi's recurrent language models: a network that predicts the next word's embedding."""

import io
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from bridge.arrays import Array
from bridge.blas import product
from bridge.errors import InputError, error_context
from bridge.graph.prepared import pack, prepared, unpack
from bridge.importer.prepare import prepare_stream
from bridge.kaldi.fst import running_total
from bridge.kaldi.objects import ObjectReader, checked_parameters, open_object
from bridge.kaldi.options import StandardOptions, option, read_config
from bridge.kaldi.text import numbered_lines
from bridge.lattice.lattice import FINAL, Lattice, connect
from bridge.lm.histories import Histories, split_by_history
from bridge.model.input_file import InputFile
from bridge.model.session import Session
from bridge.model.source import open_source

# As in Vosk, histories that end in the same three words are one, and only a lattice's best arcs are scored.
_REMEMBERED_WORDS, _MOST_ARCS = 3, 3000
# Vosk keeps what is within 3 of the best after rescoring. We choose before it, and so must look further.
_BEAM = 6.0
_WORDS_AT_A_TIME = 1024


@dataclass
class _SpecialSymbols(StandardOptions):
    """What special_symbol_opts.conf may hold."""

    IGNORED = ("brk-symbol", "optimization.*", "computation.debug", "debug-computation")

    bos_symbol: int = option(-1, "The word for the start of a sentence")
    eos_symbol: int = option(-1, "The word for its end")
    normalize_probs: bool = option(False, "Make the probabilities sum to 1, which training only approximates")


class _WordFeatures(NamedTuple):
    """A sparse matrix: word w has the features `indices[bounds[w]:bounds[w + 1]]`, with those `values`."""

    bounds: Array
    indices: Array
    values: Array


class Rnnlm:
    """Scores lattices, for any number of threads. All the histories of one length are one batch for the network."""

    def __init__(self, network: Path, word_features: InputFile, embedding: Path, config: Path) -> None:
        self._name, self._options = word_features.name, read_config(_SpecialSymbols, config)
        with open_source(network) as source:
            if source.origin != "nnet3":
                raise InputError(f"{network}: expected an nnet3 network")
            content, self._layout = prepare_stream(source, 1, 1, "float32")
        self._session = Session(content)
        self._features = _WordFeatures(*unpack(prepared(word_features, "word features", [], _parse), "i8", "i4", "f4"))
        with open_object(embedding) as reader:
            self._embedding = checked_parameters(reader.array(2)).astype(np.float32)
        if (needed := self._features.indices.max(initial=0)) >= len(self._embedding):
            raise InputError(f"{self._name} has the feature {needed}, but {embedding} has {len(self._embedding)} rows")
        self._word_count, dim = len(self._features.bounds) - 1, self._embedding.shape[1]
        if not all(0 < word < self._word_count for word in (self._options.bos_symbol, self._options.eos_symbol)):
            raise InputError(f"{config}: expected --bos-symbol and --eos-symbol to be words of {self._name}")
        if self._layout.lookahead or self._session.input_shape("frames")[1:] != [1, dim]:
            raise InputError(f"{network}: expected a network that takes one word at a time, in {dim} dimensions")
        state = [np.zeros((1, *shape), np.float32) for shape in self._layout.states.values()]
        for _ in range(self._layout.warm_up_steps + 1):
            self._first_prediction, state = self._step(self._embed(np.array([self._options.bos_symbol])), state)
        if self._first_prediction.shape[1] != dim:
            raise InputError(f"{network}: expected an output of {dim} dimensions, as {embedding} has")
        self._first_state = state

    def add_costs(self, lattice: Lattice, scale: float) -> Lattice:
        """The best paths of a connected lattice, with `scale` times this model's cost on each."""
        lattice, before, histories = split_by_history(lattice, _REMEMBERED_WORDS, _BEAM, _MOST_ARCS)
        labels = np.where(lattice.arcs["label"] == FINAL, self._options.eos_symbol, lattice.arcs["label"])
        if labels.max() >= self._word_count:
            raise InputError(f"{self._name} has no word {labels.max()}: expected the words of the graph")
        vocabulary, numbered = np.unique(labels, return_inverse=True)
        embeddings = self._embed(vocabulary)
        predictions = self._predict(histories, embeddings, vocabulary.searchsorted(histories.words))
        scores = np.einsum("ij,ij->i", predictions[before], embeddings[numbered])
        if self._options.normalize_probs:
            scores -= self._log_totals(predictions)[before]
        lattice.arcs["graph"] -= scale * scores * (labels > 0)
        return connect(lattice)

    def _predict(self, histories: Histories, embeddings: Array, words: Array) -> Array:
        """The network's output after each history, whose last word has the row `words` of `embeddings`."""
        predictions = self._first_prediction.repeat(len(words), axis=0)
        state, rows = self._first_state, np.zeros(len(words), np.int64)
        _, *levels = np.split(histories.depths.argsort(kind="stable"), np.bincount(histories.depths).cumsum()[:-1])
        for level in levels:
            parents = rows[histories.parents[level]]
            predictions[level], state = self._step(embeddings[words[level]], [part[parents] for part in state])
            rows[level] = np.arange(len(level))
        return predictions

    def _step(self, inputs: Array, state: list[Array]) -> tuple[Array, list[Array]]:
        rows, names = np.arange(len(inputs)), list(self._layout.states)
        feed = {
            "frames": inputs[:, None],
            "rows": rows,
            "next_rows": rows[:, None],
            **dict(zip(names, state, strict=True)),
        }
        output, *state = self._session.run(["output", *(f"next_{name}" for name in names)], feed)
        return output[:, 0], state

    def _embed(self, words: Array) -> Array:
        """Each word's embedding is made when it is needed, since all of them can take a gigabyte."""
        bounds, indices, values = self._features
        spans = (slice(bounds[word], bounds[word + 1]) for word in words.tolist())
        return np.array([np.einsum("i,ij->j", values[span], self._embedding[indices[span]]) for span in spans])

    def _log_totals(self, predictions: Array) -> Array:
        totals = np.full(len(predictions), -np.inf)
        for first in range(1, self._word_count, _WORDS_AT_A_TIME):
            embeddings = self._embed(np.arange(first, min(first + _WORDS_AT_A_TIME, self._word_count)))
            totals = np.logaddexp(totals, np.logaddexp.reduce(product(predictions, embeddings.T), axis=1))
        return totals


def _parse(reader: ObjectReader) -> memoryview:
    """Read word_feats.txt, whose lines are `WORD FEATURE VALUE FEATURE VALUE ...` for the words 0, 1, 2..."""
    rows: list[Array] = []
    for number, line in numbered_lines(io.BytesIO(reader.stream.read())):
        with error_context(f"line {number}"):
            problem = InputError(f"expected the word {len(rows)}, and then pairs of a feature and a value")
            try:
                row = np.array(line.split(), float)
            except ValueError:
                raise problem from None
            if row[0] != len(rows) or len(row) % 2 == 0:
                raise problem
            rows.append(row[1:])
    indices, values = np.concatenate([np.empty(0), *rows]).reshape(-1, 2).T
    if not ((indices >= 0) & (indices < 1 << 31) & (indices == indices.round())).all():
        raise InputError("expected its features to be whole numbers from 0")
    bounds = running_total(np.array([len(row) // 2 for row in rows], np.int64))
    return pack([bounds, indices.astype(np.int32), checked_parameters(values).astype(np.float32)])
