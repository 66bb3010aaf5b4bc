"""Filtering by polynomials in q^-1."""

from collections.abc import Iterator, Sequence

import numpy as np
from numba import uint64
from numpy.typing import ArrayLike
from scipy.linalg import lapack

from sysid_nn.base.arrays import Array, row_blocks
from sysid_nn.base.compiled import compiled, reads, writes


@compiled(reads(1), writes(1))
def _divide(denominator: Array, signal: Array) -> None:
    order = len(denominator) - 1
    newest = signal[0] if len(signal) else 0.0
    for t in range(1, len(signal)):
        # The newest term comes last and from a register: it alone waits for the previous step.
        total, lag = signal[t], min(order, t)
        while lag > 1:
            total -= denominator[uint64(lag)] * signal[uint64(t - lag)]
            lag -= 1
        newest = total - denominator[1] * newest
        signal[t] = newest
        if t % 64 == 0 and abs(newest) < 1e-200:  # Denormal numbers are very slow.
            newest = 0.0
            for k in range(max(0, t - order), t + 1):
                signal[k] *= abs(signal[k]) > 1e-190


def filtered(signal: Array, denominator: Array, numerator: Array | None = None) -> Array:
    """Return `numerator / denominator` applied to a signal, from rest; the denominator is monic.

    >>> filtered(np.array([1.0, 0.0, 0.0]), np.array([1.0, -0.5]))
    array([1.  , 0.5 , 0.25])
    """
    result = (
        np.array(signal) if numerator is None else np.convolve(signal, numerator)[: len(signal)]
    )
    if len(denominator) > 1:
        _divide(np.ascontiguousarray(denominator), result)
    return result


def pulse(length: int) -> Array:
    """Return 1, 0, 0.."""
    signal = np.zeros(length)
    signal[0] = 1.0
    return signal


def delayed_columns(columns: Sequence[tuple[Array, int]], length: int) -> Iterator[Array]:
    """Yield blocks of the matrix whose columns are these signals, each delayed by its lag."""
    for rows in row_blocks(length, len(columns)):
        block = np.zeros((len(columns), rows.stop - rows.start))
        for target, (signal, lag) in zip(block, columns, strict=True):
            if lag < rows.stop:
                first = max(rows.start - lag, 0)
                target[first + lag - rows.start :] = signal[first : rows.stop - lag]
        yield block.T


def root_radius(polynomial: Array) -> float:
    """Return the largest magnitude among a monic polynomial's roots; faster than `np.roots`."""
    if len(polynomial) < 2:
        return 0.0
    if not np.isfinite(polynomial).all():
        return np.inf
    companion = np.eye(len(polynomial) - 1, k=-1)
    companion[0] = -polynomial[1:]
    real, imaginary = lapack.dgeev(companion, compute_vl=False, compute_vr=False)[:2]
    return float(np.hypot(real, imaginary).max())


def with_roots(roots: ArrayLike) -> Array:
    """Return the real monic polynomial with these roots."""
    return np.atleast_1d(np.poly(roots).real)


def reflected_inside(polynomial: Array, radius: float = 0.9999) -> Array:
    """Return the monic polynomial with each root mirrored, if need be, to within `radius`."""
    if root_radius(polynomial) <= radius:
        return polynomial
    roots = np.roots(polynomial)
    size = np.abs(roots)
    outside = size > radius
    roots[outside] *= np.minimum(radius, 1 / size[outside]) / size[outside]
    return with_roots(roots)
