"""Read Kaldi's mixtures of Gaussians with diagonal covariances."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from bridge.arrays import Array
from bridge.errors import InputError, error_context
from bridge.kaldi.objects import ObjectReader, checked_parameters
from bridge.kaldi.transition_model import TransitionModel

# The scores of this many Gaussians, on a few hundred frames, stay in a core's cache.
_GROUP_GAUSSIANS = 512
LEAST_EXPONENT = -30
"""A Gaussian this far below its mixture's best adds nothing in float32, and exp is slow far below it."""


class Mixture(NamedTuple):
    """A frame and its squares, times `weights` and plus `constants`, are its log-likelihoods but for (2 pi)^(-D/2)."""

    weights: Array
    """[G, 2 D] float64."""
    constants: Array


def read_mixture(reader: ObjectReader) -> Mixture:
    """The DiagGmm at the reader's position."""
    if (token := reader.token()) not in ("<DiagGMM>", "<DiagGMMBegin>"):
        raise InputError(f"expected <DiagGMM>, found {token[:40]!r}")
    if reader.token() == "<GCONSTS>":
        reader.array(1)
        reader.expect("<WEIGHTS>")
    weights = checked_parameters(reader.array(1))
    reader.expect("<MEANS_INVVARS>")
    scaled_means = checked_parameters(reader.array(2))
    reader.expect("<INV_VARS>")
    precisions = checked_parameters(reader.array(2))
    reader.expect("</DiagGMM>" if token == "<DiagGMM>" else "<DiagGMMEnd>")
    if scaled_means.shape != precisions.shape or len(weights) != len(precisions) or not (precisions > 0).all():
        raise InputError("it is damaged: expected a weight, a mean and a positive variance for each Gaussian")
    checked_parameters(scaled_means / precisions)
    spreads = (np.log(precisions) - scaled_means**2 / precisions).sum(axis=1) / 2
    return Mixture(np.hstack([scaled_means, -precisions / 2]), np.log(np.maximum(weights, 1e-300)) + spreads)


class Mixtures(NamedTuple):
    """An acoustic model that has a mixture for each pdf."""

    sizes: Array
    """int64: each pdf's number of Gaussians."""
    rows: Array
    """[Gaussians, 2 D + 1] float32, by rising size of mixture. A row times a frame, its squares and 1 is a score."""

    def groups(self, pdfs: Array) -> Iterator[tuple[Array, Array]]:
        """Some of `pdfs` whose mixtures have one size, and their rows, so that their sums are over an axis."""
        order, firsts = self.sizes.argsort(kind="stable"), np.empty_like(self.sizes)
        firsts[order] = self.sizes[order].cumsum() - self.sizes[order]
        for size in sorted(set(self.sizes[pdfs].tolist())):
            alike, step = pdfs[self.sizes[pdfs] == size], max(_GROUP_GAUSSIANS // size, 1)
            for group in np.split(alike, range(step, len(alike), step)):
                places = (firsts[group, None] + np.arange(size)).ravel()
                is_run = places[-1] - places[0] == len(places) - 1
                yield group, self.rows[slice(places[0], places[-1] + 1) if is_run else places]


def read_mixtures(reader: ObjectReader) -> Mixtures:
    """Read a GMM's final.mdl."""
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
    return Mixtures(np.array(list(map(len, mixtures)), np.int64), np.concatenate(sorted(mixtures, key=len)))
