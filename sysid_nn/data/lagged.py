"""Least squares among lagged signals, from their products alone, so that N enters only once."""

from collections.abc import Iterable, Sequence

import numpy as np
from scipy.linalg import cho_solve, lapack, solve_toeplitz, solve_triangular

from sysid_nn.base.arrays import Array, Indices, bridged
from sysid_nn.base.filtering import filtered
from sysid_nn.data.experiments import Segment
from sysid_nn.data.regressors import Taps

# Noise-free data makes the products singular; this is a little above their rounding.
_LAGGED_RIDGE = 1e-13
# In units of chi-squared, beyond what chance gives.
_SIGNIFICANT = 25.0
_LONG_ARX = 30
_MOST_LAGS = 64


def end_to_end(tables: Sequence[Array], gap: int) -> Array:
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


def unexplained_by(gram: Array, known: Indices) -> Array:
    """Return the sums of products of what the columns `known` leave unexplained."""
    if not len(known):
        return gram
    explained = np.linalg.solve(np.linalg.cholesky(gram[np.ix_(known, known)]), gram[known])
    return gram - explained.T @ explained


class Lagged:
    """The mean products of `v(t) = [z(t), z(t-1) .. z(t-depth), 1]`, where `z = [y, u]`.

    Missing outputs are bridged. Without `offset`, the final 1 is never used as a regressor.
    """

    def __init__(self, segments: Sequence[Segment], depth: int, offset: bool) -> None:
        self.ny, self.nu = segments[0].y.shape[1], segments[0].u.shape[1]
        self.width = self.ny + self.nu
        self.signals = [np.hstack([bridged(y), u]) for u, y in segments if len(y) > depth]
        self.count = sum(len(z) - depth for z in self.signals)
        self.products = _products(self.signals, depth) / self.count
        self.constant = np.arange(len(self.products) - offset, len(self.products))

    def at(self, first: int, last: int | None = None) -> Indices:
        """Return where all channels are in v, for these lags."""
        return np.arange(first * self.width, ((first if last is None else last) + 1) * self.width)

    def outputs(self, lag: int) -> Indices:
        """Return where the outputs at this lag are in v."""
        return self.at(lag)[: self.ny]

    def inputs(self, lag: int) -> Indices:
        """Return where the inputs at this lag are in v."""
        return self.at(lag)[self.ny :]

    def pick(self, entries: Indices) -> Array:
        """Return the matrix that takes these entries from v."""
        rows = np.zeros((len(entries), len(self.products)))
        rows[np.arange(len(entries)), entries] = 1.0
        return rows

    def regress(self, targets: Array, regressors: Array) -> Array:
        """Return the gains that best give `targets @ v` from `regressors @ v`."""
        weighted = regressors @ self.products
        return cho_solve((root(weighted @ regressors.T), True), weighted @ targets.T).T

    def unexplained(self, targets: Indices, regressors: Indices) -> Array:
        """Return the log of each target's variance after the first 0, 1, 2.. regressors."""
        regressors = np.concatenate([self.constant, regressors])
        factor = root(self.products[np.ix_(regressors, regressors)])
        shares = solve_triangular(factor, self.products[np.ix_(regressors, targets)], lower=True)
        explained = np.cumsum(np.vstack([np.zeros(len(targets)), shares**2]), axis=0)
        left = self.products[targets, targets] - explained[len(self.constant) :]
        return np.log(np.maximum(left, 1e-10))

    def best_depth(self, most: int) -> int:
        """Return the depth of the ARX model that Akaike's corrected criterion prefers."""
        misfit = self.unexplained(self.outputs(0), self.at(1, most))[self.width :: self.width]
        sizes = self.width * np.arange(1, most + 1)
        penalty = 2 * sizes / np.maximum(self.count - sizes - 2, 1e-3)
        return 1 + int(np.argmin(misfit.mean(axis=1) + penalty))

    def helps(self, targets: Indices, known: Indices, extra: Indices) -> bool:
        """Return whether `extra` explains significantly more of the targets than `known` does."""
        misfit = self.unexplained(targets, np.concatenate([known, extra])).sum(axis=1)
        freedom = self.count - len(known) - len(extra)
        chance = 2 * len(targets) * len(extra)
        return bool(freedom * (misfit[len(known)] - misfit[-1]) > chance + _SIGNIFICANT)

    def shows_feedback(self, depth: int) -> bool:
        """Return whether the latest outputs help to predict the inputs."""
        own_past = np.concatenate([self.inputs(lag) for lag in range(1, depth + 1)])
        latest = np.concatenate([self.outputs(lag) for lag in range(1, min(depth, 3) + 1)])
        return self.nu > 0 and self.helps(self.inputs(0), own_past, latest)


def long_arx(segments: Sequence[Segment], output: int) -> tuple[Array, list[Array]]:
    """Return one output's own polynomial in a long ARX model, and each segment's errors."""
    depth = affordable_depth(segments, _LONG_ARX, 5)
    if not depth:
        return np.ones(1), [np.zeros(len(y)) for _, y in segments]
    lagged = Lagged(segments, depth, True)
    regressors = np.concatenate([lagged.at(1, depth), lagged.constant])
    gains = lagged.regress(lagged.pick(np.array([output])), lagged.pick(regressors))[0]
    polynomials = np.vstack([np.eye(lagged.width)[output], -gains[:-1].reshape(depth, -1)]).T
    errors = []
    for u, y in segments:
        signals = np.hstack([bridged(y), u]).T
        parts = [filtered(s, np.ones(1), p) for s, p in zip(signals, polynomials, strict=True)]
        errors.append((np.sum(parts, axis=0) - gains[-1]) * (np.arange(len(y)) >= depth))
    return polynomials[output], errors


def affordable_depth(segments: Sequence[Segment], most: int, rows_each: int, span: int = 1) -> int:
    """Return the greatest depth that leaves `rows_each` windows of `span` depths per regressor."""
    lengths = np.array([len(y) for _, y in segments])
    depths = np.arange(1, most + 1)
    rows = np.maximum(lengths[:, None] - span * depths, 0).sum(axis=0)
    width = segments[0].u.shape[1] + segments[0].y.shape[1]
    return int(np.sum(rows >= rows_each * width * depths))


def root(products: Array) -> Array:
    """Return a lower Cholesky factor of products that may be singular."""
    ridge = _LAGGED_RIDGE * max(products.diagonal().max(initial=0.0), 1e-3)
    for _ in range(14):
        factor, failed = lapack.dpotrf(products + ridge * np.eye(len(products)), lower=True)
        if not failed:
            break
        ridge *= 10
    return factor


def _products(signals: Sequence[Array], depth: int) -> Array:
    """Sum over all windows of the zero-padded signals, then take away those that overhang."""
    width, lags = signals[0].shape[1], np.arange(depth + 1)
    size = width * len(lags)
    length = 1 << (min(max(map(len, signals)), max(900, depth)) + depth).bit_length()
    chunk, products = length - depth, np.zeros((size + 1, size + 1))
    spectra = np.zeros((width, width, length // 2 + 1), dtype=complex)
    for z in signals:
        for first in range(0, len(z), chunk):
            early, late = (
                np.fft.rfft(z[first : first + count].T, length) for count in (chunk, length)
            )
            spectra += late[:, None] * early.conj()
        for edge in (z[:depth], np.zeros((depth, width))), (np.zeros((depth, width)), z[-depth:]):
            overhang = np.vstack(edge[::-1])[np.add.outer(depth + lags[:-1], -lags)]
            overhang = overhang.reshape(depth, size)
            products[:size, :size] -= overhang.T @ overhang
        totals = np.vstack([np.zeros(width), np.cumsum(z, axis=0)])
        products[-1, :size] += (totals[len(z) - lags] - totals[depth - lags]).ravel()
        products[-1, -1] += len(z) - depth
    moments = np.fft.irfft(spectra, length)[..., : depth + 1].transpose(2, 0, 1)
    both_ways = np.concatenate([moments[:0:-1].transpose(0, 2, 1), moments])
    toeplitz = both_ways[depth - np.subtract.outer(lags, lags)]
    products[:size, :size] += toeplitz.transpose(0, 2, 1, 3).reshape(size, size)
    products[:size, -1] = products[-1, :size]
    return products


def convolved(signal: Array, taps: Array) -> Array:
    """Return a signal through a FIR filter; NaN where the filter reaches before the start."""
    return np.convolve(np.append(np.full(len(taps) - 1, np.nan), signal), taps, "valid")


def whitener(errors: Array) -> Array:
    """Return the stable monic D, of the degree that BIC prefers, that makes `D(q) errors` white."""
    n = len(errors)
    lags = range(min(_MOST_LAGS, n // 10) + 1)
    moments = np.array([errors[lag:] @ errors[: n - lag] for lag in lags])
    if not 0 < moments[0] < np.inf:
        return np.ones(1)
    return autoregression(moments, n, (1, 2, 3, 4, 6, 8, 12, 20, 32, _MOST_LAGS), np.log(n))[0]
