"""Priors for impulse responses, and the marginal likelihood of `y = Phi g + e` under them.

Each kernel is `K = U diag(d²) U'` in closed form, so K is never factored or inverted. The data
enters only through the products of [Phi y], so the search does not depend on its length. The
noise's variance is solved for, and every other variance is relative to it.
"""

from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from scipy.linalg import block_diag, lapack

from sysid_nn.base.arrays import Array
from sysid_nn.optimize.likelihood import maximise

# Every factor is analytic, so a step along the imaginary axis gives its slope exactly.
_STEP = 1e-30
# The fall in log likelihood at the edge of the 95% region of two hyperparameters.
_PLAUSIBLE = 3.0
# The reward for slowing the decay by a factor e, which shows the direction of that edge.
_TILT = 10.0
_LOG_SIZE_BOUNDS = (-35.0, 35.0)
# Smaller variances make no difference, except that their products are denormal and very slow.
_LEAST_LOG_VARIANCE = -120.0


def _correlated(n: int, rate: Any, correlation: Any) -> Any:
    """Return the factor of `lam^((i+j)/2) rho^|i-j|`, a fading first-order process."""
    lags, rho = np.arange(n), np.tanh(correlation)
    powers = np.cumprod(np.append(1.0, np.full(n - 1, rho)))
    powers[np.abs(powers) < 1e-30] = 0.0
    factor = np.tril(powers[np.abs(lags[:, None] - lags)]) * _fading(rate / 2, n)[:, None]
    return factor * np.where(lags > 0, 1 / np.cosh(correlation), 1.0)


def _spline(n: int, rate: Any) -> Any:
    """Return the factor of an integrated random walk at the times `lam^i`: two columns a step."""
    times = _fading(rate, n)
    steps = times * np.append(np.full(n - 1, 1 - np.exp(-rate)), 1.0)
    slopes = np.triu(times[:, None] - times + steps / 2) * np.sqrt(steps)
    return np.hstack([slopes, np.triu(np.ones((n, n))) * steps * np.sqrt(steps / 12)])


def _fading(rate: Any, n: int) -> Any:
    exponents = -rate * np.arange(n)
    return np.exp(np.where(exponents.real > -40, exponents, -40))


def _steps(n: int, rate: Any) -> Any:
    """Return the log variances of the steps of a random walk at the times `lam^i`."""
    return -rate * np.arange(n) + np.append(np.full(n - 1, np.log(1 - np.exp(-rate))), 0.0)


class Family(NamedTuple):
    """U and log d² as functions of the length and the shape: `rate = -log lam`, then any more.

    Either `log_variances` is given and U is constant, or it is None and U holds the whole shape.
    """

    basis: Callable[..., Any]
    log_variances: Callable[..., Any] | None
    more_starts: tuple[float, ...] = ()


FAMILIES = {
    "tc": Family(lambda n: np.tri(n).T, _steps),
    "dc": Family(_correlated, None, (1.0,)),
    "ss": Family(_spline, None),
    "di": Family(np.eye, lambda n, rate: -rate * np.arange(n)),
    "hf": Family(lambda n: np.tri(n).T * (-1.0) ** np.arange(n)[:, None], _steps),
}


class Products(NamedTuple):
    """`[Phi y]'[Phi y]`, and the number of rows."""

    matrix: Array
    n_rows: float


class Estimate(NamedTuple):
    """The coefficients' posterior, the noise's variance, and a row of hyperparameters an input."""

    mean: Array
    covariance: Array
    noise: float
    log_likelihood: float
    point: Array
    iterations: int = 0


class Evidence:
    """The marginal likelihood for blocks of `length` coefficients, a block an input.

    A point has a row for each block: log c, log rate, then any more. Any columns of Phi before
    the blocks have independent priors with the variances in `loose`.
    """

    def __init__(
        self, kernel: str, products: Products, n_blocks: int, length: int, loose: Array
    ) -> None:
        self.family, self.products = FAMILIES[kernel], products
        self.n_blocks, self.length = n_blocks, length
        self._loose = np.log(loose)

    def best(self, start: Array | None = None) -> Estimate:
        """Return the estimate at the highest likelihood near `start`, or near the best guess."""
        if start is None:
            start = max(self._guesses(), key=self.score)
        while self.score(start) == -np.inf and start[:, 0].max() > _LOG_SIZE_BOUNDS[0]:
            start = start - 2.0 * (np.arange(start.shape[1]) == 0)
        peak = maximise(self, start.ravel(), self._bounds, 2e-3)
        return self.estimate(peak.x.reshape(start.shape))._replace(iterations=peak.iterations)

    def estimate(self, point: Array) -> Estimate:
        """Return the posterior at these hyperparameters."""
        score, misfit, inner, white, sizes = self._solve(point)
        root = lapack.dtrtri(inner, lower=True)[0] @ (self._basis(point) * sizes).T
        noise = misfit / self.products.n_rows
        return Estimate(root.T @ white, noise * (root.T @ root), noise, score, point)

    def widened(self, best: Estimate) -> Estimate:
        """Return the estimate with a covariance that allows for doubt about the decay.

        The best prior tends to die away before the response does, and then claims to know that the
        tail is zero. This is the error's second moment under the slowest prior that is plausible.
        """
        tilt = np.zeros(best.point.shape)
        tilt[:, 1] = -_TILT

        def tilted(x: Array) -> tuple[float, Array]:
            score, gradient = self(x)
            return score + float(tilt.ravel() @ x), gradient + tilt.ravel()

        base = self._audible(best.point)
        far = maximise(tilted, base.ravel(), self._bounds, 0.05, 8).x.reshape(tilt.shape)
        slow, top = base.copy(), self.score(base)
        for k, move in enumerate(far - base):
            trial, share, bounds = base.copy(), 1.0, self._bounds[: len(move)].T
            for _ in range(3):
                trial[k] = np.clip(base[k] + share * move, *bounds)
                drop = np.clip(np.nan_to_num(top - self.score(trial)), 1e-9, 1e4)
                share = min(share * np.sqrt(_PLAUSIBLE / drop), 4.0)
            slow[k] = np.clip(base[k] + share * move, *bounds)
        slow = self._audible(slow)
        if self.score(slow) == -np.inf:
            return best
        wide = self.estimate(slow)
        bias = wide.mean - best.mean
        return best._replace(covariance=wide.covariance + np.outer(bias, bias))

    def __call__(self, x: Array) -> tuple[float, Array]:
        """Return the log marginal likelihood at a flattened point, and its gradient."""
        point = x.reshape(self.n_blocks, -1)
        score, misfit, inner, white, sizes = self._solve(point)
        root = lapack.dtrtri(inner, lower=True, overwrite_c=True)[0]
        z, precision = root.T @ white, self.products.n_rows / misfit
        on_variances = 0.5 * (np.einsum("ij,ij->j", root, root) + precision * z**2 - 1)
        on_variances = on_variances[len(self._loose) :].reshape(self.n_blocks, -1)
        gradient = np.zeros(point.shape)
        gradient[:, 0] = on_variances.sum(axis=1)
        if self.family.log_variances is not None:
            for k, row in enumerate(point):
                gradient[k, 1] = on_variances[k] @ self._slope(self.family.log_variances, row, 1)
            return score, gradient.ravel()
        pulled = self.products.matrix[:-1, :-1] @ (self._basis(point) * sizes)
        left = self.products.matrix[:-1, -1] - pulled @ z
        on_basis = (precision * np.outer(left, z) - pulled @ (root.T @ root)) * sizes
        on_basis = on_basis[len(self._loose) :, len(self._loose) :]
        on_basis = on_basis.reshape(self.n_blocks, self.length, self.n_blocks, -1)
        for k, row in enumerate(point):
            for j in range(1, len(row)):
                gradient[k, j] = np.sum(on_basis[k, :, k] * self._slope(self.family.basis, row, j))
        return score, gradient.ravel()

    def _solve(self, point: Array) -> tuple[float, float, Array, Array, Array]:
        """Return the score, the penalised misfit, the factor F of `I + d U'Phi'Phi U d`,
        `F^-1 d U'Phi'y`, and d."""
        gram, pull = self._rotated(point)
        sizes, count = self._sizes(point, len(gram)), self.products.n_rows
        inner = gram * sizes
        inner *= sizes[:, None]
        inner.flat[:: len(inner) + 1] += 1.0
        inner, failed = lapack.dpotrf(inner.T, lower=True, overwrite_a=True)
        white = lapack.dtrtrs(inner, sizes * pull, lower=True)[0]
        misfit = self.products.matrix[-1, -1] - white @ white
        if failed or not misfit > 0:
            raise np.linalg.LinAlgError("the prior is too wide for the products' precision")
        score = -0.5 * count * (1 + np.log(2 * np.pi * misfit / count))
        return float(score - np.log(inner.diagonal()).sum()), misfit, inner, white, sizes

    @property
    def _bounds(self) -> Array:
        bounds = [_LOG_SIZE_BOUNDS, (np.log(0.01 / self.length), np.log(8.0)), (-6.0, 6.0)]
        return np.tile(bounds[: 2 + len(self.family.more_starts)], (self.n_blocks, 1))

    def score(self, point: Array) -> float:
        """Return the log marginal likelihood, or -inf where rounding hides it."""
        try:
            return self._solve(point)[0]
        except np.linalg.LinAlgError:
            return -np.inf

    def _guesses(self) -> list[Array]:
        """Return short and long memories, sized so that each input explains most of the output."""
        guesses = []
        for memory in sorted({max(self.length / share, 1.0) for share in (2, 8, 32)}):
            point = np.tile([0.0, -np.log(memory), *self.family.more_starts], (self.n_blocks, 1))
            point[:, 0] = np.log(5 * self.products.n_rows / self._explained(point))
            guesses.append(point)
        return guesses

    def _audible(self, point: Array) -> Array:
        """Raise each c, if need be: an input may always have as much effect as the noise hides."""
        raised = point.copy()
        raised[:, 0] += np.maximum(-np.log(self._explained(point)), 0.0)
        return raised

    def _explained(self, point: Array) -> Array:
        """Return the summed square that each input is expected to add to y, over the noise."""
        gram = self._rotated(point)[0]
        explained = (gram.diagonal() * self._sizes(point, len(gram)) ** 2)[len(self._loose) :]
        return explained.reshape(self.n_blocks, -1).sum(axis=1)

    def _sizes(self, point: Array, size: int) -> Array:
        logs = np.repeat(point[:, :1], (size - len(self._loose)) // self.n_blocks, axis=1)
        if self.family.log_variances is not None:
            logs += [self.family.log_variances(self.length, np.exp(row[1])) for row in point]
        return np.exp(0.5 * np.maximum(np.append(self._loose, logs), _LEAST_LOG_VARIANCE))

    def _basis(self, point: Array) -> Array:
        if self.family.log_variances is not None:
            return self._constant[0]
        blocks = (self.family.basis(self.length, np.exp(row[1]), *row[2:]) for row in point)
        return block_diag(np.eye(len(self._loose)), *blocks)

    def _rotated(self, point: Array) -> tuple[Array, Array]:
        if self.family.log_variances is not None:
            return self._constant[1]
        return self._rotate(self._basis(point))

    @cached_property
    def _constant(self) -> tuple[Array, tuple[Array, Array]]:
        blocks = [self.family.basis(self.length)] * self.n_blocks
        basis = block_diag(np.eye(len(self._loose)), *blocks)
        return basis, self._rotate(basis)

    def _rotate(self, basis: Array) -> tuple[Array, Array]:
        half = basis.T @ self.products.matrix[:-1]
        return half[:, :-1] @ basis, half[:, -1]

    def _slope(self, function: Callable[..., Any], row: Array, entry: int) -> Array:
        moved = row + 1j * _STEP * (np.arange(len(row)) == entry)
        return np.imag(function(self.length, np.exp(moved[1]), *moved[2:])) / _STEP


def without_prior(products: Products) -> Estimate:
    """Return the estimate without a prior; its likelihood is NaN, since it has no marginal one."""
    root = np.linalg.inv(np.linalg.cholesky(products.matrix[:-1, :-1]))
    white = root @ products.matrix[:-1, -1]
    noise = abs(products.matrix[-1, -1] - white @ white) / max(products.n_rows - len(white), 1)
    return Estimate(root.T @ white, noise * (root.T @ root), noise, np.nan, np.zeros((0, 0)))
