"""An acoustic model of Gaussian mixtures, which scores all of its Gaussians on many frames as matrix products."""

import math
from collections.abc import Iterator

import numpy as np

from bridge.arrays import Array
from bridge.blas import product
from bridge.errors import InputError, error_context
from bridge.graph.prepared import pack, prepared, unpack
from bridge.kaldi.gmm import read_mixture
from bridge.kaldi.objects import ObjectReader
from bridge.kaldi.transition_model import TransitionModel
from bridge.model.input_file import InputFile

# The scores of this many frames and Gaussians stay in a core's cache.
_FRAMES, _GAUSSIANS = 256, 512
# A Gaussian this far below its mixture's best adds nothing in float32, and exp is slow far below it.
_LEAST_EXPONENT = -30


class GmmModel:
    """The mixtures of a final.mdl. Those of one size lie together, so that their sums are over an axis."""

    def __init__(self, file: InputFile) -> None:
        self.name = file.name
        sizes, values = unpack(prepared(file, "gmm", [], _prepare), "i8", "f4")
        rows = values.reshape(sizes.sum(), -1)
        self.pdf_count, self.dim = len(sizes), rows.shape[1] // 2
        self._groups: list[tuple[Array, Array]] = []
        for size in np.unique(sizes).tolist():
            pdfs, step = np.flatnonzero(sizes == size), max(_GAUSSIANS // size, 1)
            for group in np.split(pdfs, range(step, len(pdfs), step)):
                weights, rows = np.split(rows, [len(group) * size])
                self._groups.append((group, weights))

    def check(self, features: Array) -> None:
        """Refuse features of another size than the model's."""
        if features.shape[1] != self.dim:
            raise InputError(f"its features have {features.shape[1]} dimensions, but {self.name} takes {self.dim}")

    def scores(self, features: Array) -> Iterator[Array]:
        """Blocks of [frames, pdfs] float32 log-likelihoods."""
        for block in np.array_split(features.astype(np.float32), -(-len(features) // _FRAMES)):
            scores = np.empty((self.pdf_count, len(block)), np.float32)
            with np.errstate(all="ignore"):  # the search refuses what is not a number
                inputs = np.vstack([block.T, block.T**2, np.ones(len(block), np.float32)])
                for pdfs, weights in self._groups:
                    scores[pdfs] = _log_sums(product(weights, inputs).reshape(len(pdfs), -1, len(block)))
            yield np.ascontiguousarray(scores.T)


def _log_sums(logs: Array) -> Array:
    """The log of the sum of the exponentials along axis 1. `logs` are spoilt."""
    logs -= (highest := logs.max(axis=1))[:, None]
    np.exp(np.maximum(logs, _LEAST_EXPONENT, out=logs), out=logs)
    return np.asarray(highest + np.log(logs.sum(axis=1)))


def _prepare(reader: ObjectReader) -> memoryview:
    """Each pdf's number of Gaussians, and their weights with their constants last, by rising number."""
    reader.begin()
    TransitionModel.read(reader)
    for token in ("</LogProbs>", "</TransitionModel>", "<DIMENSION>"):
        reader.expect(token)
    dim, mixtures = reader.integer(), []
    reader.expect("<NUMPDFS>")
    for pdf in range(reader.integer()):
        with error_context(f"pdf {pdf}"):
            weights, constants = read_mixture(reader)
            if not len(weights) or weights.shape[1] != 2 * dim:
                raise InputError(f"it is damaged: expected Gaussians of {dim} dimensions")
        mixtures.append(np.column_stack([weights, constants - dim * math.log(2 * math.pi) / 2]).astype(np.float32))
    if not mixtures:
        raise InputError("it has no mixtures")
    return pack([np.array(list(map(len, mixtures)), np.int64), np.concatenate(sorted(mixtures, key=len))])
