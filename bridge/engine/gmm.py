"""The scores of Gaussian mixtures for gmm-latgen-faster, as matrix products over many frames.

Unlike the model's ONNX form, this can score only the pdfs that an utterance's own graph has.
"""

from collections.abc import Iterator

import numpy as np

from bridge.arrays import Array
from bridge.blas import product
from bridge.errors import InputError
from bridge.graph.prepared import pack, prepared, unpack
from bridge.kaldi.gmm import LEAST_EXPONENT, Mixtures, read_mixtures
from bridge.kaldi.objects import ObjectReader
from bridge.model.input_file import InputFile

_FRAMES = 256
_UNUSED_SCORE = -1e10


class GmmModel:
    """The mixtures of a final.mdl."""

    def __init__(self, file: InputFile) -> None:
        self.name = file.name
        sizes, values = unpack(prepared(file, "gmm", [], _prepare), "i8", "f4")
        self._mixtures = Mixtures(sizes, values.reshape(sizes.sum(), -1))
        self.pdf_count, self.dim = len(sizes), self._mixtures.rows.shape[1] // 2
        self._groups = list(self._mixtures.groups(np.arange(self.pdf_count)))

    def check(self, features: Array) -> None:
        """Refuse features of another size than the model's."""
        if features.shape[1] != self.dim:
            raise InputError(f"its features have {features.shape[1]} dimensions, but {self.name} takes {self.dim}")

    def scores(self, features: Array, wanted: Array | None) -> Iterator[Array]:
        """Blocks of [frames, pdfs] float32 log-likelihoods. If only some pdfs are `wanted`, the rest mean nothing."""
        groups = self._groups if wanted is None else list(self._mixtures.groups(wanted[wanted < self.pdf_count]))
        for block in np.array_split(features.astype(np.float32), -(-len(features) // _FRAMES)):
            scores = np.full((len(block), self.pdf_count), _UNUSED_SCORE, np.float32, "F" if wanted is None else "C")
            with np.errstate(all="ignore"):  # the search refuses what is not a number
                inputs = np.vstack([block.T, block.T**2, np.ones(len(block), np.float32)])
                for pdfs, weights in groups:
                    scores.T[pdfs] = _log_sums(product(weights, inputs).reshape(len(pdfs), -1, len(block)))
            yield np.ascontiguousarray(scores)


def _log_sums(logs: Array) -> Array:
    """The log of the sum of the exponentials along axis 1. `logs` are spoilt."""
    logs -= (highest := logs.max(axis=1))[:, None]
    np.exp(np.maximum(logs, LEAST_EXPONENT, out=logs), out=logs)
    return np.asarray(highest + np.log(logs.sum(axis=1)))


def _prepare(reader: ObjectReader) -> memoryview:
    reader.begin()
    return pack(read_mixtures(reader))
