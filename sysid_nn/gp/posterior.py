"""A Gaussian process of one output, conditioned on data."""

from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy.linalg import lapack, solve_triangular

from sysid_nn.base.arrays import Array, Indices, row_blocks
from sysid_nn.base.immutable import Immutable
from sysid_nn.gp.kernel import Kernel, Pairs

# Added to the diagonal as a share of its mean, the smallest that lets the factorisation through.
JITTERS = (1e-12, 1e-10, 1e-8, 1e-6, 1e-4)


class Rows(NamedTuple):
    """The data of `y = basis @ coefficients + f(x) + noise`."""

    x: Array
    basis: Array
    y: Array

    def take(self, chosen: Indices | slice) -> "Rows":
        """Return some of the rows."""
        return Rows(self.x[chosen], self.basis[chosen], self.y[chosen])

    def at_most(self, count: int, rng: np.random.Generator) -> "Rows":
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
