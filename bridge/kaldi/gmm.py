"""Read Kaldi's mixtures of Gaussians with diagonal covariances."""

from typing import NamedTuple

import numpy as np

from bridge.arrays import Array
from bridge.errors import InputError
from bridge.kaldi.objects import ObjectReader, checked_parameters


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
