"""Blackman-Tukey estimates under Hann windows: their variance, their bias, and which to take."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from sysid_nn.base.arrays import Array
from sysid_nn.data.lagged import end_to_end, lagged_products

_WIDEST_DEFAULT = 2000
# How unlikely by chance a change at one frequency must be, as a logarithm; and over all of them,
# in units of one over the root of the width.
_PEAK, _OVERALL = 5.0, 6.0


class SpectralEstimate(NamedTuple):
    """`gains` (n, ny, nu), with their mean square errors `along` and `across` their direction.

    `weakness` (n, nu) is one over the power that each input has of its own.
    """

    gains: Any
    along: Array
    across: Array
    noise: Array
    noise_variance: Array
    coherence: Array
    weakness: Array

    def allowing_for(self, sharper: Any, chance: Array) -> "SpectralEstimate":
        """Add the square of the gains' distance from `sharper` ones, less its `chance` variance."""
        along = np.abs(self.gains) - np.abs(sharper)
        across = np.abs(self.gains) * np.angle(self.gains * sharper.conj())
        along, across = _beyond(along, chance), _beyond(across, chance)
        return self._replace(along=self.along + along, across=self.across + across)


class LagWindows:
    """The covariances of tables of inputs, then outputs, for windows from `narrowest` up."""

    def __init__(self, tables: Sequence[Array], n_inputs: int, narrowest: int) -> None:
        most = min(max(map(len, tables)) // 4, _WIDEST_DEFAULT)
        widths = [narrowest << k for k in range(max(most // narrowest, 1).bit_length() + 1)]
        widest = widths[-1]
        table = end_to_end(tables, widest)
        pairs = np.maximum(lagged_products(1.0 * ~np.isnan(table), widest), 1.0)
        self._nu, self._count = n_inputs, float(np.diag(pairs[0]).min())
        # Shrinking by the share of pairs that the records' ends remove keeps the estimate smooth.
        taper = np.sum([np.maximum(len(t) - np.arange(widest + 1), 0) for t in tables], axis=0)
        taper = taper / taper[0]
        self._covariance = lagged_products(table, widest) / pairs * taper[:, None, None]
        # Scattered missing samples act as white noise on each channel, of this variance.
        self._scatter = np.maximum(np.diag(pairs[0]) * taper[1] / np.diag(pairs[1]) - 1, 0.0)
        # A window longer than an input's period finds nothing between its lines.
        periods = (_period(self._covariance[:, k, k], taper) for k in range(n_inputs))
        period = min(periods, default=np.inf)
        self._widths = [width for width in widths if width <= max(period, narrowest)]
        self._choices = self._widths[: len(widths) - 1]

    def at(self, width: int, angles: Array | int) -> SpectralEstimate:
        """Return the estimate, with its variance alone, at these or so many even `angles`."""
        weighted = self._covariance[:width] * _hann(width)[:, None, None]
        weighted[0] /= 2
        if isinstance(angles, int):
            half = np.fft.rfft(weighted, 2 * angles * (fine := -(-width // angles)), axis=0)
            half, angles = half[fine::fine], np.linspace(0, np.pi, angles + 1)[1:]
        else:
            blocks = np.array_split(angles, 1 + len(angles) * width // 1_000_000)
            turns = (np.exp(-1j * np.outer(block, np.arange(width))) for block in blocks)
            half = np.concatenate([np.tensordot(block, weighted, 1) for block in turns])
        gains, inverse, noise, coherence = regressed(half + half.conj().swapaxes(1, 2), self._nu)
        scatter, share = self._scatter, 0.75 * width / self._count
        total = (
            noise + np.abs(np.nan_to_num(gains)) ** 2 @ scatter[: self._nu] + scatter[self._nu :]
        )
        # The gains have taken up part of the noise.
        total /= max(1 - self._nu * share, 0.1)
        # Near 0 and Nyquist the window overlaps its mirror image, and the variance doubles.
        mirror = 1 + np.exp(-np.square(np.minimum(angles, np.abs(np.pi - angles)) * width / 2))
        spread = (share * mirror)[:, None] * total
        variance = spread[..., None] * inverse[:, None] / 2
        return SpectralEstimate(
            gains, variance, variance, noise, spread * total, coherence, inverse
        )

    @cached_property
    def sharp(self) -> int:
        """The least width beyond which nothing clearly changes.

        A resonance shows at a few frequencies. A dead time shows at all, but only once the window
        reaches it, so each width is set against every wider one.
        """
        found = {width: self.at(width, max(128, self._choices[-1])) for width in self._choices}
        return next(
            width
            for width in found
            if not any(self._differs(found, width, wider) for wider in found if wider > width)
        )

    def with_bias(self, width: int, angles: Array | int) -> SpectralEstimate:
        """Return the estimate at a width, with its squared bias added to its variances.

        The bias falls with the square of the width, so two sharp widths show where it is heading.
        """
        wide = min(2 * self.sharp, self._widths[-1])
        own, near, far = (self.at(each, angles) for each in (width, wide // 2, wide))
        change = _hann(width, wide) - (4 * _hann(wide) - _hann(wide // 2, wide)) / 3
        share = np.sum(change**2) / np.sum(_hann(wide) ** 2)
        noise = (4 * far.noise - near.noise) / 3
        # A spectrum's variance goes with its square, so a flattened peak understates that too.
        variance = own.noise_variance * np.fmax(noise / own.noise, 1.0) ** 2
        blur = _beyond(own.noise - noise, share * far.noise_variance)
        own = own._replace(noise_variance=variance + blur)
        return own.allowing_for((4 * far.gains - near.gains) / 3, share * far.along)

    def steadied(self, found: SpectralEstimate, angles: Array | int) -> SpectralEstimate:
        """Take the gain from a narrower window where the sharp one looks into a notch of an input.

        A held input has such notches, and the noise in them would pass for peaks.
        """
        gains, variance = found.gains, self.at(self.sharp, angles).along
        for width in reversed([width for width in self._choices if width < self.sharp]):
            narrow = self.at(width, angles)
            in_notch = (found.weakness > 2 * narrow.weakness)[:, None]
            # Where the gain is known well, the narrow window would only blur it.
            in_notch = in_notch & (8 * variance > np.abs(narrow.gains) ** 2)
            agrees = np.abs(narrow.gains - found.gains) ** 2 < 18 * variance
            # What a narrow window cannot reach, such as a dead time, it takes for more noise.
            missed = (narrow.noise - found.noise)[..., None] * narrow.weakness[:, None]
            gains = np.where(in_notch & agrees & (missed < 4 * variance), narrow.gains, gains)
        return found._replace(gains=gains)

    def _differs(self, found: dict[int, SpectralEstimate], width: int, wider: int) -> bool:
        """Return whether a wider window changes the gains or the noise by more than chance."""
        own, other, averages = found[width], found[wider], self._count / (0.75 * wider)
        share = np.sum((_hann(wider) - _hann(width, wider)) ** 2) / np.sum(_hann(wider) ** 2)
        # Each is near an exponential variable of mean 1, or half a chi-squared.
        gains = np.abs(other.gains - own.gains) ** 2 / (2 * share * other.along + 1e-20)
        gains = averages * np.log1p(np.nan_to_num(gains) / averages)
        ratio = (other.noise + 1e-12) / (own.noise + 1e-12)
        doubt = share * other.noise_variance / (other.noise**2 + 1e-24) + 1e-12
        noise = (ratio - 1 - np.log(ratio)) / doubt
        return any(
            change.max(initial=0.0) > np.log(change[0].size * wider + 1) + _PEAK
            or change.mean(axis=0).max(initial=0.0) > usual * (1 + _OVERALL / np.sqrt(wider / 2))
            for change, usual in ((gains, 1.0), (noise, 0.5))
        )


def regressed(spectra: Any, nu: int) -> tuple[Any, Array, Array, Array]:
    """Return G, the diagonal of the inputs' inverse spectrum, the noise and the coherence."""
    inputs, cross = spectra[:, :nu, :nu], spectra[:, nu:, :nu]
    total = np.abs(np.einsum("kii->ki", spectra[:, nu:, nu:]).real)
    strengths, axes = np.linalg.eigh(inputs)
    excited = strengths > 1e-11 * strengths.max(initial=0.0)
    inverse = (axes * np.where(excited, 1 / strengths, 0.0)[:, None]) @ axes.conj().swapaxes(1, 2)
    gains = cross @ inverse
    # The Hann window's side lobes can take a weak spectrum below zero; its size is then the error.
    noise = np.abs(total - (gains * cross.conj()).sum(axis=2).real)
    unknown = (np.square(np.abs(axes)) * ~excited[:, None]).sum(axis=2) > 1e-9
    gains = np.where(unknown[:, None], np.nan, gains)
    return gains, np.einsum("kii->ki", inverse).real, noise, np.clip(1 - noise / total, 0, 1)


def _hann(width: int, length: int = 0) -> Array:
    return np.pad(0.5 + 0.5 * np.cos(np.pi * np.arange(width) / width), (0, max(length - width, 0)))


def _beyond(distance: Array, chance: Array) -> Array:
    return np.nan_to_num(np.maximum(distance**2 - chance, 0.0))


def _period(covariance: Array, taper: Array) -> float:
    """Return the lag at which a signal, having changed, is itself again; infinite if never."""
    likeness = covariance / covariance[0] / np.maximum(taper, 0.5)
    repeats = np.flatnonzero((likeness > 0.9) & (np.minimum.accumulate(likeness) < 0.5))
    return repeats[0] if len(repeats) else np.inf
