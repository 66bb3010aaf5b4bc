"""The statistical tests of one output's errors. Each allows for their colour, and for gaps."""

from collections.abc import Iterator
from itertools import chain, combinations
from typing import NamedTuple

import numpy as np
from scipy.fft import irfft, next_fast_len, rfft
from scipy.linalg import toeplitz
from scipy.special import chdtrc, stdtr

from sysid_nn.base.arrays import Array
from sysid_nn.base.statistics import chance_of_squares
from sysid_nn.data.lagged import autoregression, lagged_products
from sysid_nn.metrics import correlation_time

# In units of the output's spread: errors below it are those of arithmetic, not of the model.
EXACT = 1e-6
# Samples over which the errors may be correlated.
_LONGEST_COLOUR = 30_000
# Errors that stay above the output's own variation count as at least this many independent ones.
_FEWEST_INDEPENDENT = 15


class Dependence(NamedTuple):
    """The `cross` correlation of e(t) with a signal at t - lag, from -L to L, and how to judge it.

    `own` is the signal's autocorrelation, and `by_chance` the autocovariance that `cross` has over
    its lags by chance. `growth` is how far the errors' square grows with the signal's.
    """

    cross: Array
    own: Array
    by_chance: Array
    growth: float


def curves_of(signals: Array) -> Iterator[tuple[set[int], Array]]:
    """Yield nonlinear functions of the columns, each with the columns that it depends on.

    They are an odd and an even curve of each, its product with its previous value, and the product
    of each pair; all less what straight lines in those columns explain.
    """
    lines = np.column_stack([_normalised(column, 1e-12) for column in signals.T] or [signals])
    known = ~np.isnan(signals)
    # Bounded, so that a few extreme samples cannot carry a test.
    squashed = np.where(known, np.tanh(lines * np.sqrt(known.sum(axis=0))), np.nan).T
    curves = (
        ({j}, curve)
        for j, own in enumerate(squashed)
        for curve in (own, own**2, own * np.roll(own, 1))
    )
    pairs = (({j, k}, squashed[j] * squashed[k]) for j, k in combinations(range(len(squashed)), 2))
    for columns, curve in chain(curves, pairs):
        for j in columns:
            curve = curve - lines[:, j] * np.nansum(lines[:, j] * curve)
        # A signal of two values has no curve.
        if not np.isnan(curve).all() and np.nanstd(curve) > EXACT:
            yield columns, curve


class ErrorTests:
    """Errors with gaps, of a model that had `parameters` fitted to `samples` for each output."""

    def __init__(self, errors: Array, lags: int, parameters: int, samples: float) -> None:
        self._seen = errors[~np.isnan(errors)]
        self.count, self.mean = len(self._seen), float(self._seen.mean())
        self._errors, self._lags = _normalised(errors, EXACT), lags
        self._lasting = correlation_time((self._seen - self.mean)[:, None])
        self.correlation = lagged_products(self._errors[:, None], lags)[:, 0, 0]
        self._colour = _colour(self.correlation, self.count, len(errors)) / self.count
        # Estimation error adds to at most one direction for each parameter: take the worst.
        self._doubt = 1 + self.count / samples * (np.arange(lags + 1) < parameters)

    def whiteness(self) -> float:
        """Return the p-value of Box and Pierce's sum, each lag scaled by its own products' spread.

        That scale allows for gaps, outliers and noise whose size varies.
        """
        variances = lagged_products(np.square(self._errors)[:, None], self._lags)[1:, 0, 0]
        usable = variances > 1e-9 * variances.max()
        total = np.sum(self.correlation[1:][usable] ** 2 / variances[usable])
        return chance_of_squares(total, self._doubt[: usable.sum()])

    def zero_mean(self) -> float:
        """Return the p-value of Student's t, on as many errors as are independent."""
        independent = self.count / self._lasting
        # Taking the mean off hides part of the colour, the more so the fewer errors there are.
        freedom = max(independent / 3 - 1, 1.0)
        variance = self._doubt[0] * self._seen.var() / max(independent - 3, 1.0)
        return float(2 * stdtr(freedom, -abs(self.mean) / np.sqrt(variance + EXACT**2)))

    def size(self, variance: float) -> float:
        """Return the p-value of errors that exceed this `variance` of the output itself."""
        independent = max(self.count / self._lasting / self._doubt[0], _FEWEST_INDEPENDENT)
        excess = np.log((np.mean(self._seen**2) + EXACT**2) / (variance + 2 * EXACT**2))
        return float(chdtrc(1, excess * independent) / 2) if excess > 0 else 1.0

    def against(self, signal: Array) -> Dependence:
        """Return how the errors depend on a signal with gaps."""
        values, lags, reach = _normalised(signal, 1e-12), self._lags, len(self._colour) - 1
        products = lagged_products(np.array([self._errors, values]).T, lags + reach)
        own, colour = products[:, 1, 1], np.append(self._colour[:0:-1], self._colour)
        return Dependence(
            np.concatenate([products[lags:0:-1, 1, 0], products[: lags + 1, 0, 1]]),
            own[: lags + 1],
            np.convolve(np.append(own[reach:0:-1], own), colour, "valid"),
            self.count * np.sum(np.square(self._errors * values)) - 1,
        )

    def explained(self, found: Dependence, first: int, last: int) -> tuple[float, Array]:
        """Return the share of the errors that the lags from `first` to `last` explain.

        Also the weights of the squared normal variables that this share is the sum of, by chance.
        """
        cross = found.cross[self._lags + first : self._lags + last + 1]
        strengths, axes = np.linalg.eigh(toeplitz(found.own[: len(cross)]))
        excited = strengths > max(1e-9 * strengths.max(), 1e-100)
        basis = axes[:, excited] / np.sqrt(strengths[excited])
        expected = toeplitz(found.by_chance[: len(cross)])
        weights = np.linalg.eigvalsh(basis.T @ expected @ basis)[::-1]
        share = float(np.square(cross @ basis).sum())
        # Noise that grows with the signal is no misfit; only the unexplained part can be noise.
        growth = 1 + max(found.growth * (1 - share), 0.0)
        return share, weights * self._doubt[: len(weights)] * growth


def _colour(correlation: Array, count: int, length: int) -> Array:
    """Return the autocorrelation of an autoregression with these first lags, until it has died."""
    white, left = autoregression(correlation, count)
    reach = min(length, _LONGEST_COLOUR)
    size = next_fast_len(2 * reach, real=True)
    lasting = irfft(left / np.abs(rfft(white, size)) ** 2, size)[:reach]
    # A sharp cut would give the errors' spectrum negative parts.
    lasting *= np.exp(-np.square(4 * np.arange(reach) / _LONGEST_COLOUR))
    return lasting[: np.flatnonzero(np.abs(lasting) >= 1e-10 * lasting[0])[-1] + 1]


def _normalised(signal: Array, least: float) -> Array:
    """Return the deviations from the mean at unit norm; zero in gaps, or if they are too small."""
    seen = ~np.isnan(signal)
    deviations = np.where(seen, signal - np.mean(signal, where=seen), 0.0)
    norm = np.linalg.norm(deviations)
    return deviations / norm if norm > least * np.sqrt(len(signal)) else 0 * deviations
