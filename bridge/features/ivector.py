"""Online i-vectors, as ivector-extract-online2 gives them, and one for a whole utterance."""

import copy
from pathlib import Path

import numpy as np
from numpy import float32

from bridge.arrays import Array
from bridge.blas import product
from bridge.errors import InputError
from bridge.features.cmvn import OnlineCmvn
from bridge.features.context import Lda
from bridge.features.ivector_loops import Posteriors, Projections, Solver, Statistics, estimate, select_gaussians
from bridge.features.options import CmvnOptions, IvectorOptions, SpliceOptions
from bridge.kaldi.cmvn import read_cmvn_stats
from bridge.kaldi.gmm import read_mixture
from bridge.kaldi.objects import checked_parameters, open_object
from bridge.kaldi.options import config_words, parse_arguments, read_config

SILENCE_WEIGHT = 0.001
"""What a frame of silence counts for, as in Vosk. An i-vector is to describe the voice, not the pauses."""

ONLINE_STEPS = 15
"""The steps of conjugate gradients from one online i-vector to the next, as in Kaldi."""

_BLOCK_FRAMES = 256


class IvectorExtractor:
    """An extractor's files, read. Any number of threads may share it."""

    def __init__(self, options: IvectorOptions) -> None:
        if min(options.ivector_period, options.num_gselect) < 1 or not 0 <= options.min_post < 0.5:
            raise InputError("expected --ivector-period and --num-gselect from 1, and --min-post from 0 to 0.5")
        self.options = options
        self.cmvn = read_config(CmvnOptions, Path(options.cmvn_config))
        self.global_stats = read_cmvn_stats(Path(options.global_cmvn_stats))
        self.splice = parse_arguments(SpliceOptions, config_words(Path(options.splice_config)))[0]
        self._ubm, self._ubm_constants = _read_ubm(Path(options.diag_ubm))
        self.projections, self.prior_offset = _read_extractor(Path(options.ivector_extractor))
        gaussians, dim, self.dim = self.projections.linear.shape
        self.input_dim = self.global_stats.shape[1] - 1
        self._lda = Lda(self.splice, Path(options.lda_matrix), self.input_dim)
        if self._lda.dim != dim or self._ubm.shape != (2 * dim, gaussians):
            raise InputError(
                f"{options.ivector_extractor} has {gaussians} Gaussians of {dim} dimensions: "
                f"expected {options.lda_matrix} and {options.diag_ubm} to agree with that"
            )

    def posteriors(self, features: Array, normalised: Array) -> Posteriors:
        """The Gaussians of an utterance's frames, which are given before and after online CMVN."""
        options, projected = self.options, self._lda.apply(normalised)
        shape = len(features), min(options.num_gselect, self._ubm.shape[1])
        gaussians, best = np.zeros(shape, np.int32), np.full(shape, -np.inf, float32)
        margin = float32(np.log(options.min_post) if options.min_post else -np.inf)
        for start in range(0, len(features), _BLOCK_FRAMES):
            block = slice(start, start + _BLOCK_FRAMES)
            scores = product(np.hstack([projected[block], np.square(projected[block])]), self._ubm)
            scores += self._ubm_constants
            select_gaussians(scores, scores.max(axis=1) + margin, gaussians[block], best[block])
        weights = np.exp(best - best[:, :1])
        weights[:, 1:] *= weights[:, 1:] >= options.min_post * weights.sum(axis=1, keepdims=True)
        weights *= options.posterior_scale / weights.sum(axis=1, keepdims=True)
        return Posteriors(
            projected if options.online_cmvn_iextractor else self._lda.apply(features), gaussians, weights
        )


class SpeakerIvectors:
    """The i-vectors of one speaker's utterances in turn, each of which starts from the earlier ones' statistics."""

    def __init__(self, extractor: IvectorExtractor) -> None:
        self._extractor = extractor
        self._cmvn = OnlineCmvn(extractor.cmvn, extractor.global_stats, extractor.options.max_remembered_frames)
        self._stats = _no_statistics(extractor)

    def posteriors(self, features: Array) -> Posteriors:
        """Begin the next utterance. Columns beyond the extractor's, which are pitch, are left out."""
        features = features[:, : self._extractor.input_dim]
        return self._extractor.posteriors(features, self._cmvn.apply(features))

    def online(self, posteriors: Posteriors) -> Array:
        """[ceil(T / period), I]: each row knows the frames up to its first. They are remembered."""
        ends = np.arange(0, len(posteriors.frames), self._extractor.options.ivector_period) + 1
        return self._estimate(posteriors, ends, ONLINE_STEPS, remember=True)

    def whole(self, posteriors: Posteriors, frame_weights: Array) -> Array:
        """[1, I]: the i-vector that knows the whole utterance, whose frames count and are remembered by weight."""
        ends = np.array([len(posteriors.frames)])
        return self._estimate(weighted(posteriors, frame_weights), ends, self._extractor.dim, remember=True)

    def _estimate(
        self, posteriors: Posteriors, ends: Array, steps: int, *, remember: bool, guess: Array | None = None
    ) -> Array:
        """The i-vector after each of `ends`. With no `steps` there are only statistics to gather."""
        ivectors, stats = self._gather(
            posteriors, ends, steps, Statistics(*(array.copy() for array in self._stats)), guess
        )
        if remember:
            self._stats = stats
            self._forget()
        return ivectors

    def _gather(
        self, posteriors: Posteriors, ends: Array, steps: int, stats: Statistics, guess: Array | None = None
    ) -> tuple[Array, Statistics]:
        """Like `_estimate`, but it adds to the given `stats`, and returns them too."""
        extractor, options = self._extractor, self._extractor.options
        gaussians, dim, size = extractor.projections.linear.shape
        solver = Solver(extractor.prior_offset, options.max_count, steps, np.empty((size, size)), np.zeros((4, size)))
        solver.vectors[0] = 0 if guess is None else guess[0]
        solver.vectors[0, 0] += extractor.prior_offset
        ivectors, sums = np.empty((len(ends) if steps else 0, size), float32), np.zeros((gaussians, dim + 1), float32)
        estimate(posteriors, ends, extractor.projections, sums, stats, solver, ivectors)
        return ivectors, stats

    def _forget(self, unsettled: float = 0) -> float:
        """Scale the statistics down to what a speaker's earlier utterances may count for, and return the factor.

        The `unsettled` part of their count may yet be taken back, and so pushes nothing out.
        """
        limit = self._extractor.options.max_remembered_frames * self._extractor.options.posterior_scale
        if (frames := float(self._stats.frames[0]) - unsettled) <= limit:
            return 1.0
        self._stats = Statistics(*(array * (limit / frames) for array in self._stats))
        return limit / frames


class ChunkedIvectors(SpeakerIvectors):
    """A speaker's i-vectors in Kaldi's online decoder, which estimates one whenever the network takes a step."""

    def __init__(self, extractor: IvectorExtractor) -> None:
        super().__init__(extractor)
        self.dim = extractor.dim
        self.begin(np.empty((0, extractor.input_dim), float32))

    def begin(self, features: Array) -> None:
        """Start the next utterance. Either `after` must follow, or `reweigh` any number of times and then `end`."""
        self._features, self._earlier_cmvn = features, copy.deepcopy(self._cmvn)
        self._posteriors, self._weights, self._ivector = (
            self.posteriors(features),
            np.empty(0),
            np.zeros((1, self.dim), float32),
        )

    def after(self, ends: Array) -> Array:
        """The i-vector that knows each of those rising numbers of frames. All up to the last are remembered."""
        distinct, places = np.unique(np.append(0, ends), return_inverse=True)
        found = self._estimate(self._posteriors, distinct[1:].copy(), ONLINE_STEPS, remember=True)
        return np.asarray(np.vstack([self._ivector, found])[places[1:]])

    def reweigh(self, weights: Array) -> Array:
        """[1, I]: the i-vector that knows the first frames, with these `weights` in place of any that they had."""
        if len(weights) > len(self._weights):
            changes = weights - np.pad(self._weights, (0, len(weights) - len(self._weights)))
            for sign in (1, -1):
                self._add(np.flatnonzero(sign * changes > 0), abs(changes), sign)
            nothing = Posteriors(*(array[:0] for array in self._posteriors))
            self._ivector = self._estimate(nothing, np.array([0]), ONLINE_STEPS, remember=False, guess=self._ivector)
            self._weights = weights
        return self._ivector

    def end(self, frames: int) -> None:
        """End an utterance after that many of its frames."""
        self._cmvn = self._earlier_cmvn
        self._cmvn.apply(self._features[:frames])
        self._forget()

    def _add(self, frames: Array, weights: Array, sign: int) -> None:
        """Add some frames to the statistics, or take them away. As in Kaldi, a lighter frame has fewer Gaussians."""
        chosen, options = Posteriors(*(array[frames] for array in self._posteriors)), self._extractor.options
        shares = chosen.weights / options.posterior_scale
        shares[:, 1:] *= shares[:, 1:] >= np.minimum(options.min_post / weights[frames], 0.99)[:, None]
        shares *= (options.posterior_scale * weights[frames] / shares.sum(axis=1))[:, None]
        found = self._gather(
            chosen._replace(weights=shares), np.array([len(frames)]), 0, _no_statistics(self._extractor)
        )[1]
        self._stats = Statistics(*(old + sign * new for old, new in zip(self._stats, found, strict=True)))


def _no_statistics(extractor: IvectorExtractor) -> Statistics:
    return Statistics(np.zeros(1), np.zeros(extractor.dim), np.zeros(extractor.projections.quadratic.shape[1]))


def weighted(posteriors: Posteriors, frame_weights: Array) -> Posteriors:
    """The same frames, each counting for its weight. One with a negative weight is taken out of the statistics."""
    return posteriors._replace(weights=posteriors.weights * frame_weights.astype(float32)[:, None])


def _read_ubm(path: Path) -> tuple[Array, Array]:
    """[2 D, G] and [G]: a frame and its squares, times the first and plus the second, are its log-likelihoods."""
    with open_object(path) as reader:
        weights, constants = read_mixture(reader)
    return weights.T.astype(float32, order="C"), constants.astype(float32)


def _read_extractor(path: Path) -> tuple[Projections, float]:
    with open_object(path) as reader:
        for token, axes in (("<IvectorExtractor> <w>", 2), ("<w_vec>", 1)):
            for word in token.split():
                reader.expect(word)
            reader.array(axes)
        reader.expect("<M>")
        means = [checked_parameters(reader.array(2)) for _ in range(reader.integer())]
        reader.expect("<SigmaInv>")
        if len({mean.shape for mean in means}) != 1 or not means[0].size:
            raise InputError("it is damaged: expected a projection of one size for each Gaussian")
        dim, size = means[0].shape
        lower = np.flatnonzero(np.tri(size))
        found = Projections(np.empty((len(means), dim, size), float32), np.empty((len(means), len(lower)), float32))
        for gaussian, mean in enumerate(means):
            if len(precision := checked_parameters(reader.symmetric())) != dim:
                raise InputError(f"it is damaged: expected covariances of {dim} dimensions, found {len(precision)}")
            found.linear[gaussian] = scaled = product(precision, mean)
            found.quadratic[gaussian] = product(mean.T, scaled).take(lower)
        reader.expect("<IvectorOffset>")
        return found, float(checked_parameters(np.array(reader.real())))
