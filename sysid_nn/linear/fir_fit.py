"""Fits one output's impulse responses, in scaled units, from the products of their regressors.

The first rows of a segment depend on inputs from before it. Dropping them wastes much of a short
record, and all of a step test; taking those inputs as zero biases the fit. Here they are a level
(the mean, first, lowest or highest input) plus noise, as the likelihood of those rows chooses.
"""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy import fft
from scipy.linalg import eigh, hankel, lapack, toeplitz

from sysid_nn.base.arrays import Array, Indices, Mask
from sysid_nn.data.experiments import Segment
from sysid_nn.data.lagged import window_products
from sysid_nn.linear.fir_priors import Estimate, Evidence, Products, without_prior
from sysid_nn.metrics import correlation_time

# Above the rounding of the products, so that noise-free data still has a positive misfit.
_RIDGE = 1e-13
_MOST_STARTS = 50
# The first rows matter only if they are at least this share of the data or of its excitation.
_WORTH_KEEPING = 0.03
# The unknown past's variance, as a share of the inputs'.
_PAST_SIZES = np.append(0.0, 10.0 ** np.arange(-8, 0.6, 0.5))
_COLOUR_ROWS = 20_000
_FEWEST_ROWS = 20
_SHORT_DELAY = 4


class Fitted(NamedTuple):
    """An estimate with its coefficients by input, then lag; the output's level; the rows used.

    The kernel begins after `n_before` lags. `colour` is the errors' correlation time, and `overlap`
    the number of rows that were counted as one because errors and inputs are both slow.
    """

    estimate: Estimate
    kernel: str
    level: float
    n_rows: float
    n_before: int
    evidence: Evidence | None
    colour: float = 1.0
    overlap: float = 1.0


class OutputRecord:
    """One output's segments end to end.

    Inputs are moved by the first lag, so that `y[t]` depends on `u[t], u[t-1]..`. `position`
    counts from where a segment's inputs begin, so row t has `position[t] + 1` lags measured.
    """

    def __init__(self, segments: Sequence[Segment], output: int, nk: int) -> None:
        inputs, targets = [], []
        for u, y in segments:
            if (size := len(u) - max(nk, 0)) > max(-nk, 0):
                inputs.append(u[:size])
                targets.append(
                    np.append(np.full(max(-nk, 0), np.nan), y[max(nk, 0) :, output])[:size]
                )
        sizes = np.array([len(u) for u in inputs], dtype=np.int64)
        self.u, self.y = np.vstack([segments[0].u[:0], *inputs]), np.concatenate([[], *targets])
        self.firsts, self.sizes = np.cumsum(sizes) - sizes, sizes
        self.position = np.arange(len(self.y)) - np.repeat(self.firsts, sizes)
        self.seen = ~np.isnan(self.y)

    def full(self, length: int) -> Mask:
        """Return which rows have an output and all their lags."""
        return self.seen & (self.position >= length - 1)

    def products(self, length: int) -> Array:
        """Return the products over the `full` rows of a constant, each input's lags, then y."""
        beside = np.column_stack([self.y, np.ones(len(self.y))])
        return np.roll(window_products(self.u, self.full(length), length, beside), (1, 1), (0, 1))

    def errors(self, gains: Array, level: float) -> Array:
        """Return what gains (nu, length) leave of y, on the `full` rows; elsewhere NaN."""
        size = fft.next_fast_len(len(self.y) + gains.shape[1], real=True)
        spectrum = np.sum(fft.rfft(gains, size) * fft.rfft(self.u.T, size), axis=0)
        errors = self.y - level - fft.irfft(spectrum, size)[: len(self.y)]
        return np.where(self.full(gains.shape[1]), errors, np.nan)

    def early(self, segment: int, length: int, past: Array) -> tuple[Indices, Array]:
        """Return the positions and rows of a segment's start, if its inputs had stood at `past`."""
        first = self.firsts[segment]
        positions = np.flatnonzero(self.seen[first : first + min(self.sizes[segment], length - 1)])
        known = positions[:, None, None] >= np.arange(length)
        measured = self.u.take(first + positions[:, None] - np.arange(length), axis=0, mode="clip")
        lags = np.where(known, measured.transpose(0, 2, 1), past[:, None])
        columns = np.ones(len(lags)), lags.reshape(len(lags), len(past) * length)
        return positions, np.column_stack([*columns, self.y[first + positions]])


class OutputFit:
    """One output at one length. The first `n_ahead` lags are negative, and have a loose prior."""

    def __init__(self, record: OutputRecord, length: int, n_ahead: int, offset: bool) -> None:
        self.record, self.length, self.n_ahead = record, length, n_ahead
        self.offset, self.nu = offset, record.u.shape[1]
        self.full = record.products(length)
        # A step test's excitation is all in its first rows.
        centred = self.full.diagonal() - self.full[0] ** 2 / max(self.full[0, 0], 1)
        shares = centred[1:-1].reshape(self.nu, -1) / (np.var(record.u, axis=0)[:, None] + 1e-300)
        self._kept = min(shares.min(), self.full[0, 0]) / record.seen.sum()
        self._segments = np.argsort(-record.sizes, kind="stable")[:_MOST_STARTS]

    def fit(self, kernels: list[str]) -> Fitted:
        """Return the estimate with the best evidence among these kernels."""
        padded = self._kept < 0.3
        products, count = self._padded() if padded else (self.full, self.full[0, 0])
        fitted = self._estimate(kernels[0], products, count, None, self.n_ahead)
        if self.length > 1 and (
            padded or self.full[0, 0] < (1 - _WORTH_KEEPING) * len(self.record.y)
        ):
            for _ in range(4):
                products, count = self._with_early_rows(fitted)
                noise = fitted.estimate.noise
                start = fitted.estimate.point
                fitted = self._estimate(kernels[0], products, count, start, self.n_ahead)
                if fitted.estimate.noise > 0.7 * noise:
                    break
        colour, overlap = self._colour(fitted, padded)
        if kernels == ["none"]:
            return fitted._replace(colour=colour, overlap=overlap)
        # Counting rows as fewer must shrink the fit within its errors, and not undo it.
        while overlap > 1:
            fewer = self._estimate(
                kernels[0], products / overlap, count / overlap, None, self.n_ahead
            )
            if fewer.estimate.noise < 2 * fitted.estimate.noise:
                fitted, products, count = fewer, products / overlap, count / overlap
                break
            overlap = max(overlap / 3, 1.0)
        fitted = self._delayed(fitted, products)
        rivals = (self._estimate(k, products, count, None, fitted.n_before) for k in kernels[1:])
        best = max([fitted, *rivals], key=lambda rival: rival.estimate.log_likelihood)
        return best._replace(colour=colour, overlap=overlap)

    def useful_length(self, overlap: float) -> int:
        """Return a length at which to begin, from least-squares fits of every shorter one."""
        products, count = self._padded()
        by_lag = np.append(np.arange(self.nu * self.length).reshape(self.nu, -1).T, -1)
        matrix = self._centred(products)[np.ix_(by_lag, by_lag)]
        matrix.flat[:: len(matrix) + 1] += 1e-9 * matrix.diagonal().max()
        last = lapack.dpotrf(matrix, lower=True)[0][-1]
        misfits = np.cumsum(last[::-1] ** 2)[::-1][self.nu :: self.nu]
        sizes = self.nu * np.arange(1, self.length + 1)
        criterion = count * np.log(misfits) + 3 * overlap * sizes * count / np.maximum(
            count - sizes, 1e-9
        )
        return min(self.length, int(1.5 * np.argmin(criterion)) + 10)

    def is_cut_short(self, fitted: Fitted) -> bool:
        """Return whether the last coefficients may still explain more of the output than chance."""
        tail = np.tile(np.arange(self.length) >= 0.85 * self.length, self.nu)
        mean, covariance, noise = fitted.estimate[:3]
        moment = (np.outer(mean, mean) + (fitted.kernel != "none") * covariance)[np.ix_(tail, tail)]
        explained = np.sum(moment * self._centred(self._padded()[0])[:-1, :-1][np.ix_(tail, tail)])
        chance = 2 * tail.sum() + 6 if fitted.kernel == "none" else 1.5 * self.nu
        return bool(explained > max(chance * noise * fitted.colour, 1e-10 * fitted.n_rows))

    def beats(self, shorter: Fitted) -> bool:
        """Return whether this length has clearly better evidence than a shorter one.

        Slow errors that are a response cut short vanish here; a disturbance does not.
        """
        products = self._padded()[0] / shorter.overlap
        count = products[0, 0]
        kept = np.tile(np.arange(self.length) < len(shorter.estimate.mean) // self.nu, self.nu)
        kept = np.concatenate([[True], kept, [True]])
        whole, cut = (
            self._evidence("tc", own, count, self.n_ahead).best().log_likelihood
            for own in (products, products * np.outer(kept, kept))
        )
        return whole > cut + 3

    def finished(self, fitted: Fitted) -> Fitted:
        """Return the fit with the doubt about its hyperparameters in its covariance."""
        if fitted.evidence is None:
            return fitted
        order = self._order(fitted.n_before)
        wide = fitted.evidence.widened(_reordered(fitted.estimate, order))
        return fitted._replace(estimate=_reordered(wide, np.argsort(order)))

    def _colour(self, fitted: Fitted, padded: bool) -> tuple[float, float]:
        """Return the errors' correlation time, and how much of it inflates the gains' variance.

        The second is `sum rho_e(k) rho_u(k)`. Each is 1 unless it is clearly more.
        """
        gains = fitted.estimate.mean.reshape(self.nu, -1)
        errors = self.record.errors(gains, fitted.level)
        if padded:
            for segment in self._segments:
                positions, rows = self._padded_rows(segment)
                errors[self.record.firsts[segment] + positions] = rows @ [
                    -fitted.level,
                    *-gains.ravel(),
                    1,
                ]
        errors = errors[~np.isnan(errors)][:_COLOUR_ROWS, None]
        colour = correlation_time(errors - errors.mean())
        if colour < 2:
            return 1.0, 1.0
        joint = (colour - 1) / (colour + 1) * max(self._correlations.max(), 0.0)
        overlap = min((1 + joint) / (1 - joint), fitted.n_rows / _FEWEST_ROWS)
        return colour, overlap if overlap > 1.5 else 1.0

    def _delayed(self, fitted: Fitted, products: Array) -> Fitted:
        """Begin the kernel after a dead time, if the evidence clearly prefers that."""
        estimate, first = fitted.estimate, self.n_ahead
        size = np.abs(estimate.mean).reshape(self.nu, -1)[:, first:]
        std = np.sqrt(estimate.covariance.diagonal()).reshape(self.nu, -1)[:, first:]
        onset = first + int(np.argmax((size > np.maximum(4 * std, 0.05 * size.max())).any(axis=0)))
        # A long dead time has drawn the decay out, so the kernel behind it needs a fresh start.
        start = estimate.point if onset <= first + _SHORT_DELAY else None
        rivals = {
            n: self._evidence(fitted.kernel, products, fitted.n_rows, n)
            for n in range(max(onset - 1, first + 1), min(onset + 3, self.length - 1))
        }
        if not rivals:
            return fitted
        point = rivals[min(rivals)].best().point if start is None else start
        scores = {n: evidence.score(point) for n, evidence in rivals.items()}
        n_before = max(scores, key=scores.__getitem__)
        if scores[n_before] < estimate.log_likelihood + 2:
            return fitted
        return self._estimate(fitted.kernel, products, fitted.n_rows, point, n_before)

    def _estimate(
        self, kernel: str, products: Array, count: float, start: Array | None, n_before: int
    ) -> Fitted:
        if kernel == "none":
            evidence, estimate = None, without_prior(self._reduced(products, count, n_before))
        else:
            evidence = self._evidence(kernel, products, count, n_before)
            estimate = evidence.best(start)
        estimate = _reordered(estimate, np.argsort(self._order(n_before)))
        level = self.offset * (products[0, -1] - products[0, 1:-1] @ estimate.mean) / products[0, 0]
        return Fitted(estimate, kernel, level, count, n_before, evidence)

    def _evidence(self, kernel: str, products: Array, count: float, n_before: int) -> Evidence:
        """Negative lags are all but free; those in a dead time are no larger than their error."""
        loose = np.tile(np.where(np.arange(n_before) < self.n_ahead, 1e3, 1 / count), self.nu)
        reduced = self._reduced(products, count, n_before)
        return Evidence(kernel, reduced, self.nu, self.length - n_before, loose)

    def _reduced(self, products: Array, count: float, n_before: int) -> Products:
        order = np.append(self._order(n_before), -1)
        matrix = self._centred(products)[order][:, order]
        matrix.flat[:: len(matrix) + 1] += _RIDGE * max(products.diagonal()[1:].max(), 1.0)
        return Products(matrix, max(count - self.offset, 1))

    def _order(self, n_before: int) -> Indices:
        """Return the coefficients before the kernel begins, then the others."""
        columns = np.arange(self.nu * self.length).reshape(self.nu, -1)
        return np.append(columns[:, :n_before], columns[:, n_before:])

    def _centred(self, products: Array) -> Array:
        """Eliminate the constant."""
        level = self.offset / max(products[0, 0], 1e-300)
        return products[1:, 1:] - level * np.outer(products[0, 1:], products[0, 1:])

    def _padded(self) -> tuple[Array, float]:
        """Return the products and count with the first rows as if the past were known."""
        products = self.full.copy()
        for segment in self._segments:
            rows = self._padded_rows(segment)[1]
            products += rows.T @ rows
        return products, products[0, 0]

    def _padded_rows(self, segment: int) -> tuple[Indices, Array]:
        """Return a segment's first rows, with a slow input held and a fast one at its mean."""
        past = self.record.u[self.record.firsts[segment]] * (self._correlations > 0.7)
        return self.record.early(segment, self.length, past)

    def _with_early_rows(self, fitted: Fitted) -> tuple[Array, float]:
        """Return the products and count with the first rows whitened against the unknown past."""
        record, estimate = self.record, fitted.estimate
        transient = self._transient(estimate) / estimate.noise
        gains = estimate.mean.reshape(self.nu, -1)
        pending = np.cumsum(gains[:, :0:-1], axis=1)[:, ::-1]
        # Even a plant at rest stands at a level that the record's mean only estimates.
        rho = np.clip(self._correlations, 0.0, 0.9)
        doubt = record.u.var(axis=0) * (1 + rho) / (1 - rho) / len(record.u) * self.offset
        known = (
            np.eye(self.length - 1)
            + (pending.T * np.minimum(doubt / estimate.noise, 1e6)) @ pending
        )
        products, count = self.full.copy(), self.full[0, 0]
        extremes = record.u.min(axis=0), record.u.max(axis=0)
        for segment in self._segments:
            pasts = np.array([np.zeros(self.nu), record.u[record.firsts[segment]], *extremes])
            positions, rows = record.early(segment, self.length, pasts[0])
            errors = rows @ [-fitted.level, *-estimate.mean, 1.0] - pasts @ pending[:, positions]
            block = np.ix_(positions, positions)
            sizes, directions = eigh(transient[block], known[block], check_finite=False)
            variances = 1 + np.outer(_PAST_SIZES, np.maximum(sizes, 0.0))
            badness = (errors @ directions) ** 2 @ (1 / variances.T) / estimate.noise
            badness += np.log(variances).sum(axis=1)
            past, size = np.unravel_index(np.argmin(badness), badness.shape)
            rows = (directions / np.sqrt(variances[size])).T @ record.early(
                segment, self.length, pasts[past]
            )[1]
            products += rows.T @ rows
            count += len(rows)
        return products, count

    def _transient(self, estimate: Estimate) -> Array:
        """Return the covariance that earlier inputs like the record's give the first rows."""
        doubts = estimate.covariance.diagonal().reshape(self.nu, -1).sum(axis=0)
        covariance = np.diag(np.cumsum(doubts[:0:-1])[::-1])
        for gains, rho in zip(estimate.mean.reshape(self.nu, -1), self._correlations, strict=True):
            effect = hankel(gains[1:])
            powers = rho ** np.arange(self.length - 1)
            covariance += effect @ toeplitz(powers * (np.abs(powers) > 1e-30)) @ effect
        return covariance

    @cached_property
    def _correlations(self) -> Array:
        """Each input's correlation with its previous sample."""
        u = self.record.u
        moves = np.mean(np.diff(u, axis=0) ** 2, axis=0)
        return np.clip(1 - moves / (2 * np.var(u, axis=0) + 1e-300), -1.0, 1.0)


def _reordered(estimate: Estimate, order: Indices) -> Estimate:
    covariance = estimate.covariance[order][:, order]
    return estimate._replace(mean=estimate.mean[order], covariance=covariance)
