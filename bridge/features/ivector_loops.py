"""The compiled loops of i-vector extraction."""

from typing import NamedTuple

import numpy as np

from bridge.arrays import Array
from bridge.compiled.kernels import inline, kernel


class Posteriors(NamedTuple):
    """Frames, and the few Gaussians that explain each."""

    frames: Array
    """[T, D] float32."""
    gaussians: Array
    """[T, N] int32, likeliest first."""
    weights: Array
    """[T, N] float32; 0 for a Gaussian that was dropped."""


class Projections(NamedTuple):
    """What a frame in each of G Gaussians adds to the normal equations of an i-vector of I dimensions."""

    linear: Array
    """[G, D, I] float32, to be multiplied by the frame."""
    quadratic: Array
    """[G, I (I + 1) / 2] float32: a lower triangle, by rows."""


class Statistics(NamedTuple):
    """The normal equations of an i-vector, without the prior. All are float64."""

    frames: Array
    """[1]: their scaled count."""
    linear: Array
    quadratic: Array


class Solver(NamedTuple):
    """The prior, and room for conjugate gradients."""

    prior_offset: float
    max_count: float
    steps: int
    matrix: Array
    """[I, I] float64."""
    vectors: Array
    """[4, I] float64. The first is the estimate, from which the next one starts."""


@kernel
def select_gaussians(log_likelihoods: Array, floors: Array, gaussians: Array, best: Array) -> None:
    """Fill `gaussians` and `best`, which start as 0 and -inf, with each frame's highest entries from its floor up."""
    last = best.shape[1] - 1
    for frame in range(len(log_likelihoods)):
        row, floor = log_likelihoods[frame], floors[frame]
        for gaussian in range(len(row)):
            if row[gaussian] >= floor and row[gaussian] > best[frame, last]:
                place = last
                while place and best[frame, place - 1] < row[gaussian]:
                    best[frame, place], gaussians[frame, place] = best[frame, place - 1], gaussians[frame, place - 1]
                    place -= 1
                best[frame, place], gaussians[frame, place] = row[gaussian], gaussian


@kernel
def estimate(
    posteriors: Posteriors, ends: Array, model: Projections, sums: Array, stats: Statistics, solver: Solver, out: Array
) -> None:
    """Add the frames up to each of `ends` to `stats`, and put the i-vector in that row of `out`, if it has one.

    `sums` is [G, D + 1] float32 of zeros. Frames are first summed there, since neighbours share their Gaussians.
    """
    start, dim = 0, posteriors.frames.shape[1]
    for index in range(len(ends)):
        for frame in range(start, ends[index]):
            for rank in range(posteriors.weights.shape[1]):
                weight, total = posteriors.weights[frame, rank], sums[posteriors.gaussians[frame, rank]]
                if weight != 0:
                    _add_scaled(total[:dim], posteriors.frames[frame], weight)
                    total[dim] += weight
        for gaussian in range(len(sums)):
            total = sums[gaussian]
            if total[dim] != 0:
                stats.frames[0] += total[dim]
                _add_scaled(stats.quadratic, model.quadratic[gaussian], total[dim])
                _add_product(stats.linear, model.linear[gaussian], total)
                total[:] = 0
        start = ends[index]
        if index < len(out):
            _solve(stats, solver)
            for column in range(out.shape[1]):
                out[index, column] = solver.vectors[0, column] - (0 if column else solver.prior_offset)


@inline
def _add_scaled(target: Array, source: Array, scale: float) -> None:
    for index in range(len(target)):
        target[index] += scale * source[index]


@inline
def _add_product(target: Array, rows: Array, scales: Array) -> None:
    """Add `scales @ rows`. Four rows at a time spare most of the loads and stores of `target`."""
    whole = len(rows) // 4 * 4
    for row in range(0, whole, 4):
        a, b, c, d = scales[row], scales[row + 1], scales[row + 2], scales[row + 3]
        first, second, third, fourth = rows[row], rows[row + 1], rows[row + 2], rows[row + 3]
        for index in range(len(target)):
            target[index] += (a * first[index] + b * second[index]) + (c * third[index] + d * fourth[index])
    for row in range(whole, len(rows)):
        _add_scaled(target, rows[row], scales[row])


@inline
def _dot(first: Array, second: Array) -> float:
    total = 0.0
    for index in range(len(first)):
        total += first[index] * second[index]
    return total


@inline
def _solve(stats: Statistics, solver: Solver) -> None:
    """Improve the estimate by as many steps of conjugate gradients as Kaldi takes, which may stop short."""
    matrix, ivector = solver.matrix, solver.vectors[0]
    residual, direction, product = solver.vectors[1], solver.vectors[2], solver.vectors[3]
    prior = max(stats.frames[0] / solver.max_count, 1.0) if solver.max_count > 0 else 1.0
    for row in range(len(matrix)):
        packed = stats.quadratic[row * (row + 1) // 2 :]
        for column in range(row + 1):
            matrix[row, column] = matrix[column, row] = packed[column]
        matrix[row, row] += prior
    product[:] = 0
    _add_product(product, matrix, ivector)
    for row in range(len(matrix)):
        direction[row] = residual[row] = stats.linear[row] - product[row] + (0 if row else prior * solver.prior_offset)
    error = _dot(residual, residual)
    for _ in range(solver.steps):
        if error <= np.float64(1e-200):
            break
        product[:] = 0
        _add_product(product, matrix, direction)
        step = error / _dot(direction, product)
        _add_scaled(ivector, direction, step)
        _add_scaled(residual, product, -step)
        before, error = error, _dot(residual, residual)
        for row in range(len(matrix)):
            direction[row] = residual[row] + error / before * direction[row]
