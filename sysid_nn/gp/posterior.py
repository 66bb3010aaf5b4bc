"""A Gaussian process of one output, conditioned on data: exactly, or on inducing points.

The sparse one is Titsias's variational approximation. With L the factor of the inducing points'
covariance, a row's features are `a = L^-1 k(z, x)`, and all that is needed of the data is a sum
over its rows. Memory does not grow with their number.
"""

from collections.abc import Callable, Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy.linalg import blas, lapack, solve_triangular

from sysid_nn.base.arrays import Array, Indices, row_blocks
from sysid_nn.base.immutable import Immutable
from sysid_nn.gp.kernel import Kernel, Pairs

# Added to the diagonal as a share of its mean, the smallest that lets the factorisation through.
JITTERS = (1e-12, 1e-10, 1e-8, 1e-6, 1e-4)
_MOST_CANDIDATES = 5000
_LEAST_NOISE = 1e-10


class Rows(NamedTuple):
    """The data of `y = basis @ coefficients + f(x) + noise`."""

    x: Array
    basis: Array
    y: Array

    def take(self, chosen: Indices | slice) -> Rows:
        """Return some of the rows."""
        return Rows(self.x[chosen], self.basis[chosen], self.y[chosen])

    def at_most(self, count: int, rng: np.random.Generator) -> Rows:
        """Return all the rows, or `count` of them at random."""
        return self if len(self.y) <= count else self.take(rng.permutation(len(self.y))[:count])


class Posterior(Immutable, stored_type="posterior"):
    """The mean at x is `basis @ coefficients + k(x, centres) @ weights`.

    The centres are the data's rows, or inducing points if `inner` is given: a factor of the
    precision of their whitened values. `basis_weights` are the weights that would fit each column
    of the basis, and `coefficient_root` is a factor of the coefficients' covariance.
    """

    kernel: Kernel
    centres: Array
    weights: Array
    coefficients: Array
    basis_weights: Array
    coefficient_root: Array
    log_likelihood: float
    inner: Array | None = None

    def expansion(self, x: Array) -> Array:
        """Return `k(x, centres) @ weights`."""
        values = np.empty(len(x))
        for rows in row_blocks(len(x), len(self.centres), least=16):
            values[rows] = self.kernel.at(Pairs(x[rows], self.centres)) @ self.weights
        return values

    def mean(self, x: Array, basis: Array) -> Array:
        """Return the posterior mean."""
        return basis @ self.coefficients + self.expansion(x)

    def variance(self, x: Array, basis: Array, noisy: bool) -> Array:
        """Return the variance of the function, or of a `noisy` measurement, at each row."""
        variance = np.array(self.kernel.at(Pairs(x)))
        for rows in row_blocks(len(x), len(self.centres), least=512):
            explained, doubtful = self._parts(x[rows], basis[rows])
            variance[rows] += np.sum(doubtful**2, axis=0) - np.sum(explained**2, axis=0)
        return np.maximum(variance, 0.0) + (noise_of(self.kernel, x) if noisy else 0.0)

    def covariance(self, x: Array, basis: Array, other: Array, other_basis: Array) -> Array:
        """Return the function's covariance between two sets of rows."""
        covariance, right = (
            np.array(self.kernel.at(Pairs(x, other))),
            self._parts(other, other_basis),
        )
        for rows in row_blocks(len(x), len(self.centres), least=512):
            explained, doubtful = self._parts(x[rows], basis[rows])
            covariance[rows] += doubtful.T @ right[1] - explained.T @ right[0]
        return covariance

    def _parts(self, x: Array, basis: Array) -> tuple[Array, Array]:
        """Return factors of the covariance that the centres explain, and that they leave."""
        cross = self.kernel.at(Pairs(x, self.centres))
        explained = forward(self._factor, cross.T)
        doubtful = ((basis - cross @ self.basis_weights) @ self.coefficient_root).T
        if self.inner is not None:
            doubtful = np.vstack([doubtful, forward(self.inner, explained)])
        return explained, doubtful

    @cached_property
    def _factor(self) -> Array:
        return gram_factor(self.kernel, self.centres, noisy=self.inner is None)


def noise_of(kernel: Kernel, x: Array) -> Array:
    """Return the variance that a measurement has beyond the function's."""
    return np.maximum(kernel.at(Pairs(x, noisy=True)) - kernel.at(Pairs(x)), 0.0)


def gram_factor(kernel: Kernel, x: Array, noisy: bool) -> Array:
    """Return the lower Cholesky factor of the rows' covariance, using one matrix of memory."""
    diagonal = kernel.at(Pairs(x, noisy=noisy))
    matrix = np.zeros((len(x), len(x)), order="F")
    # Inducing points have no noise to steady them, and rounding in their factor reaches every row.
    for jitter in JITTERS[0 if noisy else 1 :]:
        for rows in row_blocks(len(x), len(x), least=16):
            matrix.T[rows, rows.start :] = kernel.trace(Pairs(x[rows], x[rows.start :]))[0]
        np.fill_diagonal(matrix, diagonal + jitter * (diagonal.mean() or 1.0))
        factor, failed = lapack.dpotrf(matrix, lower=True, overwrite_a=True)
        if not failed and np.isfinite(factor.diagonal()).all():
            return factor
    raise np.linalg.LinAlgError("the kernel's matrix is not positive definite")


def forward(factor: Array, right: Array) -> Array:
    """Return `factor^-1 @ right` for a lower triangular factor."""
    return solve_triangular(factor, right, lower=True, check_finite=False)


def backward(factor: Array, right: Array) -> Array:
    """Return `factor^-T @ right` for a lower triangular factor."""
    return solve_triangular(factor, right, lower=True, trans="T", check_finite=False)


def generalised_fit(products: Array) -> tuple[Array, Array]:
    """Return the mean's coefficients and a factor of their covariance, from `T' S^-1 T`.

    T is the basis followed by y. What a dependent basis leaves open is set to zero.
    """
    sizes, directions = np.linalg.eigh(products[:-1, :-1])
    kept = sizes > 1e-13 * sizes.max(initial=0.0)
    root = directions[:, kept] / np.sqrt(sizes[kept])
    return root @ (root.T @ products[:-1, -1]), root


def exact_posterior(kernel: Kernel, rows: Rows) -> tuple[Posterior, Array]:
    """Return the posterior, and the Cholesky factor of the measurements' covariance S.

    With r what the mean leaves of y, the log likelihood is `-r'S^-1 r/2 - log|2 pi S|/2`.
    """
    factor = gram_factor(kernel, rows.x, noisy=True)
    white = forward(factor, np.column_stack([rows.basis, rows.y]))
    coefficients, root = generalised_fit(white.T @ white)
    white[:, -1] -= white[:, :-1] @ coefficients
    score = (
        -0.5 * white[:, -1] @ white[:, -1] - np.log(np.sqrt(2 * np.pi) * factor.diagonal()).sum()
    )
    solved = backward(factor, white)
    fitted = solved[:, -1], coefficients, solved[:, :-1], root
    return Posterior(kernel, rows.x, *fitted, float(score)), factor


def exact_likelihood(kernel: Kernel, rows: Rows) -> tuple[float, Array]:
    """Return the log marginal likelihood, and its gradient in the log hyperparameters."""
    posterior, factor = exact_posterior(kernel, rows)
    slopes = lapack.dpotri(factor, lower=True, overwrite_c=True)[0]
    slopes = blas.dsyr(-1.0, posterior.weights, a=slopes, lower=True, overwrite_a=True)
    return posterior.log_likelihood, -0.5 * _gradient(kernel, rows.x, slopes)


def leave_one_out(kernel: Kernel, rows: Rows) -> tuple[float, Array]:
    """Return the summed log density of each y given all the others, and its gradient.

    With P the precision once the mean is fitted, y's error is `(P y)_i / P_ii`, of variance
    `1 / P_ii`.
    """
    posterior, factor = exact_posterior(kernel, rows)
    precision = lapack.dpotri(factor, lower=True, overwrite_c=True)[0]
    precision += np.tril(precision, -1).T
    from_mean = posterior.basis_weights @ posterior.coefficient_root
    precision -= from_mean @ from_mean.T
    own = precision.diagonal().copy()
    errors = posterior.weights / own
    score = 0.5 * np.sum(np.log(own / (2 * np.pi)) - own * errors**2)
    mixed = np.outer(precision @ errors, posterior.weights)
    precision *= np.sqrt(1 / own + errors**2)
    slopes = np.tril(mixed + mixed.T - precision @ precision.T)
    return float(score), 0.5 * _gradient(kernel, rows.x, slopes)


def _gradient(kernel: Kernel, x: Array, lower: Array) -> Array:
    """Return the gradient of `sum(W * S)`, given the symmetric W's lower triangle to overwrite."""
    gradient = kernel.gradient(Pairs(x, noisy=True), lower.diagonal())
    np.fill_diagonal(lower, 0.0)
    for rows in row_blocks(len(x), len(x), least=16):
        pairs = Pairs(x[rows], x[rows.start :])
        gradient += 2 * kernel.gradient(pairs, lower.T[rows, rows.start :])
    return gradient


class Sums(NamedTuple):
    """Sums over rows: the products of [a, basis, y] over the noise, and the rest of the bound."""

    products: Array
    constant: float


class Inducing:
    """A kernel seen through inducing points."""

    def __init__(self, kernel: Kernel, points: Array) -> None:
        self.kernel, self.points = kernel, points
        self._factor = gram_factor(kernel, points, noisy=False)
        self._least_noise = _LEAST_NOISE * self._factor[0, 0] ** 2

    def sums(self, rows: Rows) -> Sums:
        """Reduce the rows."""
        size = len(self.points) + rows.basis.shape[1] + 1
        products, constant = np.zeros((size, size)), 0.0
        for block, features, noise, missed in self._features(rows):
            table = np.vstack([features, block.basis.T, block.y]) / np.sqrt(noise)
            products += table @ table.T
            constant -= 0.5 * np.sum(np.log(2 * np.pi * noise) + missed / noise)
        return Sums(products, constant)

    def condition(self, sums: Sums) -> Posterior:
        """Return the posterior, whose `log_likelihood` is the variational lower bound."""
        m = len(self.points)
        inner = np.linalg.cholesky(sums.products[:m, :m] + np.eye(m))
        white = forward(inner, sums.products[:m, m:])
        left = sums.products[m:, m:] - white.T @ white
        coefficients, root = generalised_fit(left)
        residual = np.append(-coefficients, 1.0)
        bound = sums.constant - 0.5 * residual @ left @ residual - np.log(inner.diagonal()).sum()
        solved = backward(self._factor, backward(inner, white))
        fitted = solved @ residual, coefficients, solved[:, :-1], root
        return Posterior(self.kernel, self.points, *fitted, float(bound), inner)

    def bound(self, rows: Rows) -> tuple[float, Array]:
        """Return the bound on the log marginal likelihood, and its gradient."""
        sums, m, kernel = self.sums(rows), len(self.points), self.kernel
        posterior = self.condition(sums)
        values = self._factor.T @ posterior.weights
        root = lapack.dtrtri(posterior.inner, lower=True)[0]
        doubt = root.T @ root
        on_points = np.outer(values, values) + sums.products[:m, :m] - np.eye(m) + doubt
        on_points = backward(self._factor, backward(self._factor, on_points).T)
        gradient = -0.5 * kernel.gradient(Pairs(self.points, self.points), on_points)
        for block, features, noise, missed in self._features(rows):
            pulls = (block.y - block.basis @ posterior.coefficients - values @ features) / noise
            doubted = doubt @ features
            on_cross = (features - doubted) / noise + np.outer(values, pulls)
            on_cross = blas.dtrmm(1.0, self._whitener, on_cross, lower=True, trans_a=True)
            spread = np.einsum("ij,ij->j", features, doubted) + missed
            on_noise = 0.5 * (pulls**2 + (spread / noise - 1) / noise)
            gradient += kernel.gradient(Pairs(block.x, self.points), on_cross.T)
            gradient += kernel.gradient(Pairs(block.x, noisy=True), on_noise)
            gradient -= kernel.gradient(Pairs(block.x), on_noise + 0.5 / noise)
        return posterior.log_likelihood, gradient

    @cached_property
    def _whitener(self) -> Array:
        return lapack.dtrtri(self._factor, lower=True)[0]

    def _features(self, rows: Rows) -> Iterator[tuple[Rows, Array, Array, Array]]:
        """Yield with their features, noise, and the variance that the features miss."""
        for span in row_blocks(len(rows.y), len(self.points), least=512):
            block = rows.take(span)
            cross = self.kernel.at(Pairs(block.x, self.points)).T
            features = blas.dtrmm(1.0, self._whitener, cross, lower=True)
            missed = self.kernel.at(Pairs(block.x)) - np.einsum("ij,ij->j", features, features)
            yield block, features, noise_of(self.kernel, block.x) + self._least_noise, missed


def choose_points(
    kernel: Kernel, x: Array, most: int, rng: np.random.Generator, *, thrifty: bool = True
) -> Array:
    """Return up to `most` rows that explain the rest; if `thrifty`, as few as will do."""
    # Leaving this share of the noise unexplained in every row costs the bound a half in all.
    share, x = thrifty / len(x), x[rng.permutation(len(x))[: max(_MOST_CANDIDATES, 2 * most)]]
    variance = kernel.at(Pairs(x))
    enough = share * noise_of(kernel, x).mean()
    chosen, _ = pivots(lambda k: kernel.at(Pairs(x[k : k + 1], x))[0], variance, most, enough, rng)
    return x[chosen] if len(chosen) else x[:1]


def pivots(
    column: Callable[[int], Array],
    variance: Array,
    most: int,
    enough: float,
    rng: np.random.Generator,
) -> tuple[Indices, Array]:
    """Factor a covariance as F'F by Cholesky steps, until the mean variance left is `enough`.

    Each pivot is drawn in proportion to the variance left, which covers dense regions and
    outliers alike. Returns the pivots and F.
    """
    factor, left = np.zeros((min(most, len(variance)), len(variance))), np.array(variance)
    chosen: list[int] = []
    for rank, draw in enumerate(rng.random(len(factor))):
        if not left.mean() > max(enough, 1e-11 * variance.mean()):
            break
        running = np.cumsum(left)
        pivot = int(np.searchsorted(running, draw * running[-1], side="right"))
        factor[rank] = (column(pivot) - factor[:rank, pivot] @ factor[:rank]) / np.sqrt(left[pivot])
        left = np.maximum(left - factor[rank] ** 2, 0.0)
        left[pivot] = 0.0
        chosen.append(pivot)
    return np.array(chosen, dtype=np.int64), factor[: len(chosen)]
