"""Sums of lagged products, over experiments and past missing samples."""

from collections.abc import Iterable, Sequence

import numpy as np
from scipy.linalg import solve_toeplitz

from sysid_nn.arrays import Array, Indices
from sysid_nn.data.experiments import Segment
from sysid_nn.data.regressors import Taps


def joined(tables: Sequence[Array], gap: int) -> Array:
    """Return the tables end to end, with `gap` missing rows after each."""
    between = np.full((gap, tables[0].shape[1]), np.nan)
    return np.concatenate([part for table in tables for part in (table, between)])


def lagged_products(table: Array, most: int) -> Array:
    """Return `[k, i, j] = sum table[t + k, i] table[t, j]` for k up to `most`; NaN counts as 0.

    >>> lagged_products(np.array([[1.0], [2.0], [3.0]]), 2).round(9).ravel()
    array([14.,  8.,  3.])
    """
    size = 1 << max(4 * most, 255).bit_length()
    stride = size - most
    padded = np.pad(np.nan_to_num(table), ((0, size), (0, 0)))
    blocks = np.lib.stride_tricks.sliding_window_view(padded, size, axis=0)[::stride]
    later, earlier = np.fft.rfft(blocks), np.fft.rfft(blocks[..., :stride], size)
    spectrum = later.transpose(2, 1, 0) @ earlier.conj().transpose(2, 0, 1)
    return np.fft.irfft(spectrum, axis=0)[: most + 1]


def autoregression(
    covariance: Array, count: int, degrees: Iterable[int] | None = None, toll: float = 2.0
) -> tuple[Array, float]:
    """Return the best monic whitening filter, and the share of variance that it leaves.

    Each coefficient costs `toll`: 2 is AIC, and `log(count)` is BIC.
    """
    best, left, least = np.ones(1), 1.0, 0.0
    moments = np.append(1.0, covariance[1:] / (covariance[0] * (1 + 1e-10) + 1e-300))
    for degree in degrees or range(1, len(moments)):
        if degree >= min(len(moments), count // 10):
            break
        gains = solve_toeplitz(moments[:degree], moments[1 : degree + 1], check_finite=False)
        share = max(1 - gains @ moments[1 : degree + 1], 1e-12)
        if (score := count * np.log(share) + toll * degree) < least:
            best, left, least = np.append(1.0, -gains), share, score
    return best, left


def moments(
    segments: Sequence[Segment], spans: Sequence[range | Indices], centred: bool = True
) -> tuple[Array, list[Indices], int]:
    """Return the sums of products of the outputs', then the inputs', lags in `spans`.

    Also each channel's positions in that matrix, and the number of complete rows behind it.
    """
    sizes = [len(span) for span in spans]
    lags = np.array([lag for span in spans for lag in span], dtype=np.int64)
    taps = Taps(np.repeat(np.arange(len(spans)), sizes), lags, np.ones((1, len(lags)), bool))
    gram, sums, count = np.zeros((len(lags), len(lags))), np.zeros(len(lags)), 0
    for values, _ in taps.rows(segments):
        gram, sums, count = gram + values.T @ values, sums + values.sum(axis=0), count + len(values)
    places: list[Indices] = np.split(np.arange(len(lags)), np.cumsum(sizes)[:-1])
    gram -= centred * np.outer(sums, sums) / max(count, 1)
    # Just above rounding, so that exact data and poor inputs leave it positive definite.
    return gram + 2e-13 * max(count, 1) * np.eye(len(lags)), places, count


def given(gram: Array, known: Indices) -> Array:
    """Return the sums of products of what the columns `known` leave unexplained."""
    if not len(known):
        return gram
    explained = np.linalg.solve(np.linalg.cholesky(gram[np.ix_(known, known)]), gram[known])
    return gram - explained.T @ explained
