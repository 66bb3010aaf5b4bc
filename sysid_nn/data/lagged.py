"""Least squares among lagged signals, from their products alone, so that N enters only once."""

from collections.abc import Iterable, Sequence

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy import fft
from scipy.linalg import cho_solve, lapack, solve_toeplitz, solve_triangular

from sysid_nn.base.arrays import Array, Indices, Mask, bridged, delayed, row_blocks, stretches
from sysid_nn.data.experiments import Segment
from sysid_nn.metrics import significant

# Noise-free data makes the products singular; this is a little above their rounding.
_LAGGED_RIDGE = 1e-13
_LONG_ARX = 30
_MOST_LAGS = 64
# What correlations cost, in multiplications of a matrix product: for each sample, and once.
_PRODUCTS_PER_CORRELATION, _PRODUCTS_TO_SET_UP = 500, 10_000_000


def end_to_end(tables: Sequence[Array], gap: int) -> Array:
    """Return the tables end to end, with `gap` missing rows after each."""
    between = np.full((gap, tables[0].shape[1]), np.nan)
    return np.concatenate([part for table in tables for part in (table, between)])


def lagged_products(table: Array, most: int, earlier: Array | None = None) -> Array:
    """Return `[k, i, j] = sum table[t + k, i] earlier[t, j]` for k up to `most`; NaN counts as 0.

    By default the table is its own `earlier` one.

    >>> lagged_products(np.array([[1.0], [2.0], [3.0]]), 2).round(9).ravel()
    array([14.,  8.,  3.])
    """
    size = 1 << int(min(max(4 * most, 255), len(table) + most)).bit_length()
    stride, earlier = size - most, table if earlier is None else earlier

    def blocks(signals: Array, some: slice) -> Array:
        padded = np.zeros((signals.shape[1], (some.stop - some.start) * stride + most))
        part = signals[some.start * stride : some.stop * stride + most].T
        np.copyto(padded[:, : part.shape[1]], part, where=~np.isnan(part))
        return sliding_window_view(padded, size, axis=1)[:, ::stride]

    spectrum = np.zeros((size // 2 + 1, table.shape[1], earlier.shape[1]), complex)
    # A few blocks at a time, so that they and their spectra stay in the processor's cache.
    for some in row_blocks(-(-len(table) // stride), 8 * size, least=1):
        late, early = blocks(table, some), blocks(earlier, some)[..., :stride]
        first, second = fft.rfft(late), fft.rfft(early, size).conj()
        spectrum += first.transpose(2, 0, 1) @ second.transpose(2, 1, 0)
    return fft.irfft(spectrum, size, axis=0)[: most + 1]


def window_products(signals: Array, used: Mask, length: int, beside: Array) -> Array:
    """Return the sums over the `used` rows of the products of some columns, without forming them.

    The columns are each signal at lags 0 to `length - 1` in turn, then those `beside`. One more lag
    on both sides changes a product only by the rows where a stretch of used ones begins or ends, so
    a correlation, the first row of each block, gives all the rest.
    """
    width, size = signals.shape[1], signals.shape[1] * length
    now = np.vstack([signals.T, beside.T]).T
    now[~used] = 0.0
    first = lagged_products(now, length - 1, signals).transpose(1, 2, 0)
    edges, change = np.diff(np.pad(used, 1).view(np.int8)), np.zeros((size, size))
    at = np.flatnonzero(edges)
    for some in row_blocks(len(at), size):
        before = signals[np.maximum(at[some, None] - 1 - np.arange(length), 0)]
        before = np.nan_to_num(before.transpose(0, 2, 1).reshape(-1, size))
        change += (before.T * edges[at[some]]) @ before
    change, lagged = change.reshape((width, length) * 2), np.empty((width, length) * 2)
    lagged[:, 0], lagged[..., 0] = first[:width], first[:width].transpose(1, 2, 0)
    for lag in range(1, length):
        lagged[:, lag, :, 1:] = lagged[:, lag - 1, :, :-1] + change[:, lag - 1, :, :-1]
    across, own = first[width:].reshape(-1, size), now[:, width:]
    return np.block([[lagged.reshape(size, size), across.T], [across, own.T @ own]])


def gram_of(tables: Sequence[Array], channels: Indices, lags: Indices) -> Array:
    """Return the sums of products of `table[t - lags[k], channels[k]]`, and last of a constant 1.

    The sums run over each row of each table in which none of those is missing.

    >>> gram_of([np.array([[1.0], [2.0], [3.0]])], np.array([0, 0]), np.array([0, 1])).round(9)
    array([[13.,  8.,  5.],
           [ 8.,  5.,  3.],
           [ 5.,  3.,  2.]])
    """
    # Correlations cost the same at any depth, and so pay only for many lags of a long record.
    rows, columns = sum(map(len, tables)), len(lags) + 1
    if rows * (columns**2 - _PRODUCTS_PER_CORRELATION * tables[0].shape[1]) > _PRODUCTS_TO_SET_UP:
        return _gram_by_correlation(tables, channels, lags)
    gram, depth = np.zeros((columns, columns)), int(lags.max())
    for table in tables:
        for some in row_blocks(len(table) - depth, columns):
            signals = np.ascontiguousarray(table[some.start : some.stop + depth].T)
            windows = sliding_window_view(signals, signals.shape[1] - depth, axis=1)
            values = np.vstack([windows[channels, depth - lags], np.ones(windows.shape[2])])
            if np.isnan(signals).any():
                values = values[:, ~np.isnan(values).any(axis=0)]
            gram += values @ values.T
    return gram


def _gram_by_correlation(tables: Sequence[Array], channels: Indices, lags: Indices) -> Array:
    used = np.concatenate([np.arange(len(own)) >= lags.max() for own in tables])
    # Each run of consecutive lags is a window on one delayed signal.
    signals: list[Array] = []
    windows, places = np.zeros(len(lags), int), np.zeros(len(lags), int)
    for channel in np.unique(channels).tolist():
        own = channels == channel
        for run in stretches(np.bincount(lags[own]) > 0):
            inside = own & (run.start <= lags) & (lags < run.stop)
            windows[inside], places[inside] = len(signals), lags[inside] - run.start
            signal = np.concatenate([table[:, channel] for table in tables])
            signals.append(signal := np.roll(signal, run.start) if run.start else signal)
            if (missing := np.isnan(signal)).any():
                so_far = np.cumsum(np.pad(missing, (run.stop - run.start, 0)))
                used &= so_far[-len(used) :] == so_far[: len(used)]
    length = int(places.max()) + 1
    gram = window_products(np.array(signals).T, used, length, np.ones((len(used), 1)))
    order = np.append(windows * length + places, -1)
    return gram[np.ix_(order, order)]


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
    tables = [np.hstack([y, u]) for u, y in segments]
    whole = gram_of(tables, np.repeat(np.arange(len(spans)), sizes), lags)
    gram, sums, count = whole[:-1, :-1], whole[-1, :-1], round(whole[-1, -1])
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
        lags, channels = np.divmod(np.arange(self.width * (depth + 1)), self.width)
        sums = gram_of([np.hstack([bridged(y), u]) for u, y in segments], channels, lags)
        self.count = round(sums[-1, -1])
        self.products = sums / self.count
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
        return significant(freedom * (misfit[len(known)] - misfit[-1]), len(targets) * len(extra))


def long_arx(segments: Sequence[Segment], output: int) -> tuple[Array, list[Array]]:
    """Return one output's own polynomial in a long ARX model, and each segment's errors."""
    depth = affordable_depth(segments, _LONG_ARX, 5)
    if not depth:
        return np.ones(1), [np.zeros(len(y)) for _, y in segments]
    lagged = Lagged(segments, depth, True)
    regressors = np.concatenate([lagged.at(1, depth), lagged.constant])
    gains = lagged.regress(lagged.pick(np.array([output])), lagged.pick(regressors))[0]
    lags, channels = np.divmod(regressors[:-1], lagged.width)
    tables = (np.hstack([bridged(y), u]) for u, y in segments)
    errors = (
        t[:, output] - weighted_lags(t, channels, lags, gains[:-1]) - gains[-1] for t in tables
    )
    return np.append(1.0, -gains[:-1][channels == output]), list(map(np.nan_to_num, errors))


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


def convolved(signal: Array, taps: Array) -> Array:
    """Return a signal through a FIR filter; NaN where the filter reaches before the start."""
    return np.convolve(np.append(np.full(len(taps) - 1, np.nan), signal), taps, "valid")


def weighted_lags(table: Array, channels: Indices, lags: Indices, gains: Array) -> Array:
    """Return `sum gains[k] table[t - lags[k], channels[k]]`; NaN before all lags are known."""
    total = np.zeros(len(table))
    for channel in np.unique(channels):
        first = lags[own := channels == channel].min()
        taps = np.zeros(lags[own].max() + 1)
        taps[lags[own]] = gains[own]
        total += convolved(delayed(table[:, channel], first), taps[first:])
    return total


def whitener(errors: Array) -> Array:
    """Return the stable monic D, of the degree that BIC prefers, that makes `D(q) errors` white."""
    n = len(errors)
    lags = range(min(_MOST_LAGS, n // 10) + 1)
    moments = np.array([errors[lag:] @ errors[: n - lag] for lag in lags])
    if not 0 < moments[0] < np.inf:
        return np.ones(1)
    return autoregression(moments, n, (1, 2, 3, 4, 6, 8, 12, 20, 32, _MOST_LAGS), np.log(n))[0]
