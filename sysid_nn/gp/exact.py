"""The exact Gaussian process: its posterior, marginal likelihood and leave-one-out score."""

import numpy as np
from scipy.linalg import blas, lapack

from sysid_nn.base.arrays import Array, row_blocks
from sysid_nn.gp.kernel import Kernel, Pairs
from sysid_nn.gp.posterior import (
    Posterior,
    Rows,
    backward,
    forward,
    generalised_fit,
    gram_factor,
)


def condition(kernel: Kernel, rows: Rows) -> tuple[Posterior, Array]:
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


def likelihood(kernel: Kernel, rows: Rows) -> tuple[float, Array]:
    """Return the log marginal likelihood, and its gradient in the log hyperparameters."""
    posterior, factor = condition(kernel, rows)
    slopes = lapack.dpotri(factor, lower=True, overwrite_c=True)[0]
    slopes = blas.dsyr(-1.0, posterior.weights, a=slopes, lower=True, overwrite_a=True)
    return posterior.log_likelihood, -0.5 * _gradient(kernel, rows.x, slopes)


def leave_one_out(kernel: Kernel, rows: Rows) -> tuple[float, Array]:
    """Return the summed log density of each y given all the others, and its gradient.

    With P the precision once the mean is fitted, y's error is `(P y)_i / P_ii`, of variance
    `1 / P_ii`.
    """
    posterior, factor = condition(kernel, rows)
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
