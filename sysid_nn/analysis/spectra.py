"""`spa` and `etfe`: the frequency response and the noise spectrum, with no model."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from sysid_nn.analysis.responses import checked_frequencies
from sysid_nn.analysis.views import FrequencyResponse, unwrapped
from sysid_nn.base.arrays import Array, bridged
from sysid_nn.base.process import public
from sysid_nn.data.experiments import Experiments, Records, Signature, as_records
from sysid_nn.data.lagged import end_to_end, lagged_products
from sysid_nn.errors import DataError, SettingError, whole_number
from sysid_nn.metrics import deviations

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure

_WIDEST_DEFAULT = 2000
# How unlikely by chance a change at one frequency must be, as a logarithm; and over all of them,
# in units of one over the root of the width.
_PEAK, _OVERALL = 5.0, 6.0
_NOISE_AVERAGES = 12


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

    def allowing_for(self, sharper: Any, chance: Array) -> SpectralEstimate:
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


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Spectrum(FrequencyResponse):
    """An estimated frequency response, NaN where the inputs have no power.

    `noise` (n, ny) is the spectrum of what the inputs do not explain: white noise of variance v
    gives `v dt`. `coherence` (n, ny) is the share of each output's power that they do explain.
    """

    noise: Array
    noise_std: Array
    coherence: Array
    smooth: bool

    def plot(self, *, confidence: float = 0.95) -> Figure:
        """Draw the Bode plot, or the spectrum of a time series."""
        draw = super().plot if len(self.inputs) else self.plot_noise
        return draw(confidence=confidence)

    def plot_noise(self, *, confidence: float = 0.95) -> Figure:
        """Plot each output's noise spectrum, and its coherence with the inputs."""
        from sysid_nn.plots.diagnostics import plot_noise
        from sysid_nn.plots.responses import Line

        noise = Line(self.frequency, self.noise, deviations(confidence) * self.noise_std, "line")
        coherence = Line(self.frequency, self.coherence, None, "line")
        shown = coherence if len(self.inputs) else None
        return plot_noise(noise, shown, self.outputs.labels, self.time_unit)

    def table(self) -> pd.DataFrame:
        """Return the main figures; for a time series, where each spectrum peaks."""
        import pandas as pd

        if len(self.inputs):
            return super().table()
        peaks = self.frequency[self.noise.argmax(axis=0)]
        return pd.DataFrame({"peak": self.noise.max(axis=0), "at": peaks}, [*self.outputs.names])

    @property
    def _style(self) -> str:
        return "estimate" if self.smooth else "dots"


@public
@np.errstate(all="ignore")
def spa(data: Records, *, window: int | None = None, frequency: Any = None) -> Spectrum:
    """Estimate `G = Phi_yu Phi_u^-1` from covariances under a Hann window of `window` lags.

    By default the window starts at `min(N / 10, 30)`, and doubles while a wider one shows more than
    chance would. The standard deviations allow for what the window still blurs. `frequency` is in
    radians per unit of time.

    >>> from sysid_nn import Data, prbs
    >>> spa(Data(u=prbs(255), y=3 * prbs(255)), frequency=[1.0]).magnitude.round(6)
    array([[[3.]]])
    """
    signature, tables = _tables(data)
    longest = max(map(len, tables))
    if window is not None and whole_number("window", window, 2) > longest:
        raise SettingError(f"window is {window}, but the record has {longest} samples. Lower it.")
    windows = LagWindows(tables, len(signature.inputs), window or max(min(longest // 10, 30), 2))
    width = window or windows.sharp
    if frequency is None:
        angles: Array = np.linspace(0, np.pi, max(128, 2 * width) + 1)[1:]
    else:
        angles = checked_frequencies(frequency) * signature.dt
    grid = len(angles) if frequency is None else angles
    found = windows.with_bias(width, grid)
    found = found if window else windows.steadied(found, grid)
    return _spectrum(f"spa, window {width}", signature, angles, found, smooth=True)


@public
@np.errstate(all="ignore")
def etfe(data: Records, *, smoothing: int | None = None, period: int | None = None) -> Spectrum:
    """Estimate `G = Y(w) / U(w)`, the ratio of the Fourier transforms.

    Experiments, whole periods of a periodic input, and groups of `smoothing` neighbouring
    frequencies are pooled by least squares. By default one input has no smoothing, and several
    have enough to tell them apart. A time series gives its periodogram.

    >>> from sysid_nn import Data, prbs
    >>> etfe(Data(u=prbs(31), y=3 * prbs(31))).magnitude[0].round(6)
    array([[3.]])
    """
    signature, tables = _tables(data)
    nu = len(signature.inputs)
    group = max(3 * nu - 2, 1) if smoothing is None else whole_number("smoothing", smoothing, 1)
    if period is not None:
        size = whole_number("period", period, 2)
        # The last periods are kept, because the first holds the transient.
        tables = [p for t in tables for p in t[len(t) % size :].reshape(-1, size, t.shape[1])]
    size = max(map(len, tables), default=0)
    if size // 2 < group or group * len(tables) < nu:
        raise DataError(
            f"{len(tables)} stretch(es) of {size} samples with smoothing {group} cannot determine "
            f"{nu} input(s). Give a period within the record, and a smoothing from the number of "
            "inputs up to half of the samples."
        )
    seen = np.mean(~np.isnan(np.concatenate(tables)[:, nu:]), axis=0)
    power: Any = 0.0
    for table in tables:
        filled = np.hstack([bridged(table[:, :nu]), np.nan_to_num(table[:, nu:]) / seen])
        lines = np.fft.rfft(filled, size, axis=0)[1:]
        power = power + lines[:, :, None] * lines[:, None].conj()
    samples = sum(map(len, tables))
    repeats = samples / size

    def pooled(width: int) -> tuple[Any, Array, Any]:
        firsts = width * np.arange(max(len(power) // width, 1))
        counts = np.diff(firsts, append=len(power))
        return np.add.reduceat(power, firsts) / (samples * counts[:, None, None]), counts, firsts

    own, counts, firsts = pooled(group)
    gains, inverse, _, _ = regressed(own, nu)
    width = group * int(np.ceil((nu + _NOISE_AVERAGES) / (group * repeats)) if nu else 1)
    wide, wide_counts, _ = pooled(width)
    nearest = np.minimum(firsts // width, len(wide) - 1)
    noise, coherence = (values[nearest] for values in regressed(wide, nu)[2:])
    averages = (repeats * wide_counts[nearest])[:, None]
    noise = noise * averages / np.maximum(averages - nu, 1e-9)
    variance = (noise / (repeats * counts[:, None]))[..., None] * inverse[:, None]
    angles = 2 * np.pi * (firsts + (counts + 1) / 2) / size
    doubt = noise**2 / np.maximum(averages - nu, 1)
    found = SpectralEstimate(gains, variance / 2, variance / 2, noise, doubt, coherence, inverse)
    if (third := group // 3) * len(tables) >= max(nu, 1):
        # Pooling blurs a peak; the middle third of each group shows by how much.
        middles = (firsts + (counts - third) // 2)[:, None] + np.arange(third)
        sharper = regressed(power[middles].mean(axis=1), nu)[0]
        found = found.allowing_for(sharper, found.along * (group / third - 1))
    return _spectrum("etfe", signature, angles, found, smooth=False)


def _tables(data: Records) -> tuple[Signature, list[Array]]:
    signature = Experiments.of(data).signature
    return signature, [np.hstack(signature.scaled(r)) for r in as_records(data) if len(r)]


def _spectrum(
    name: str, signature: Signature, angles: Array, found: SpectralEstimate, smooth: bool
) -> Spectrum:
    gains = found.gains
    units = np.divide.outer(signature.y_scale.spread, signature.u_scale.spread)
    density = signature.dt * signature.y_scale.spread**2
    along, across = np.where(np.isnan(gains), np.nan, np.sqrt([found.along, found.across]))
    return Spectrum(
        name=name,
        title="Frequency response" if gains.size else "Spectrum",
        inputs=signature.inputs,
        outputs=signature.outputs,
        time_unit=signature.time_unit,
        frequency=angles / signature.dt,
        response=gains * units,
        phase=unwrapped(gains, across),
        magnitude_std=along * units,
        phase_std=np.degrees(across / np.abs(gains)),
        noise=found.noise * density,
        noise_std=np.sqrt(found.noise_variance) * density,
        coherence=found.coherence,
        smooth=smooth,
    )
