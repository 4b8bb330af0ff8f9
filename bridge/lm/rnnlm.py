"""Kaldi's recurrent language models: a network that predicts the next word's embedding."""

import io
from collections.abc import Sequence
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
from bridge.lattice.lattice import FINAL, Lattice
from bridge.lm.best_first import History, rescore_best_first
from bridge.model.input_file import InputFile
from bridge.model.session import Session
from bridge.model.source import open_source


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


class _Memory(NamedTuple):
    """The network's output and state after a history."""

    prediction: Array
    log_total: float
    state: list[Array]


class Rnnlm:
    """A recurrent model's files, read. Any number of threads may rescore with it."""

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
        if (self._layout.lookahead, self._layout.step_frames, self._session.input_shape("frames")[2]) != (0, 1, dim):
            raise InputError(f"{network}: expected a network that takes one word at a time, in {dim} dimensions")
        self._all_words = self.embed(np.arange(1, self._word_count)) if self._options.normalize_probs else None
        self._first = _Memory(np.empty(0), 0.0, [np.zeros(shape, np.float32) for shape in self._layout.states.values()])
        for _ in range(self._layout.warm_up_steps + 1):
            with error_context(str(network)):
                (self._first,) = self.step(self.embed(np.array([self._options.bos_symbol])), [self._first])

    def rescore(self, lattice: Lattice, rest: Lattice, scale: float) -> Lattice:
        """The best paths of `rest`, with `scale` times this model's costs. `lattice` is as for `rescore_best_first`."""
        labels = np.unique(lattice.arcs["label"].clip(min=FINAL))
        if labels[-1] >= self._word_count:
            raise InputError(f"{self._name} has no word {labels[-1]}: expected the words of the graph")
        embeddings = self.embed(np.where(labels == FINAL, self._options.eos_symbol, labels))
        model = _ScaledModel(self, dict(zip(labels.tolist(), embeddings, strict=True)), scale)
        return rescore_best_first(lattice, rest, model, History(None, (self._options.bos_symbol,), self._first))

    def step(self, inputs: Array, before: Sequence[_Memory]) -> list[_Memory]:
        """What follows from each of some memories and the embedding of a word."""
        rows, names = np.arange(len(inputs)), list(self._layout.states)
        state = {name: np.stack([memory.state[index] for memory in before]) for index, name in enumerate(names)}
        feed = {"frames": inputs[:, None], "rows": rows, "next_rows": rows[:, None], **state}
        output, *after = self._session.run(["output", *(f"next_{name}" for name in names)], feed)
        if (predictions := output[:, 0]).shape != inputs.shape or not np.isfinite(predictions).all():
            raise InputError(f"expected the network to give {inputs.shape[1]} finite numbers, as many as it takes")
        totals = np.zeros(len(rows))
        if self._all_words is not None:
            totals = np.logaddexp.reduce(product(predictions, self._all_words.T), axis=1)
        return [
            _Memory(predictions[row], float(totals[row]), [part[row] for part in after]) for row in range(len(rows))
        ]

    def embed(self, words: Array) -> Array:
        """The embeddings of some words. They are made when they are needed, since all of them can take a gigabyte."""
        bounds, indices, values = self._features
        spans = (slice(bounds[word], bounds[word + 1]) for word in words.tolist())
        return np.array([np.einsum("i,ij->j", values[span], self._embedding[indices[span]]) for span in spans])


class _ScaledModel(NamedTuple):
    """The `SlowModel` for one lattice's words."""

    rnnlm: Rnnlm
    embeddings: dict[int, Array]
    scale: float

    def read(self, histories: Sequence[History]) -> None:
        inputs = np.stack([self.embeddings[history.ending[-1]] for history in histories])
        before = [history.before for history in histories]
        for history, memory in zip(histories, self.rnnlm.step(inputs, before), strict=True):
            history.memory = memory

    def cost(self, history: History, word: int) -> float:
        memory: _Memory = history.memory
        return self.scale * (memory.log_total - float(memory.prediction @ self.embeddings[word]))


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
