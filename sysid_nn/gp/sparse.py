"""The sparse Gaussian process: Titsias's variational approximation on inducing points.

With L the factor of the inducing points' covariance, a row's features are `a = L^-1 k(z, x)`, and
all that is needed of the data is a sum over its rows. Memory does not grow with their number.
"""

from collections.abc import Callable, Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy.linalg import blas, lapack

from sysid_nn.base.arrays import Array, Indices, row_blocks
from sysid_nn.gp.kernel import Kernel, Pairs
from sysid_nn.gp.posterior import (
    Posterior,
    Rows,
    backward,
    forward,
    generalised_fit,
    gram_factor,
    noise_of,
)

_MOST_CANDIDATES = 5000
_LEAST_NOISE = 1e-10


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
