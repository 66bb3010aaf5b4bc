"""`spa` and `etfe`: the frequency response and the noise spectrum, with no model."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from sysid_nn.arrays import Array, bridged
from sysid_nn.data.covariances import joined, lagged_products
from sysid_nn.data.experiments import Experiments, Records, Signature, as_records
from sysid_nn.data.significance import deviations
from sysid_nn.errors import DataError, SettingError, whole_number
from sysid_nn.linear.responses import checked_frequencies
from sysid_nn.linear.views import FrequencyResponse, unwrapped
from sysid_nn.threads import single_threaded_blas

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure

_WIDEST_DEFAULT = 2000
_NOISE_AVERAGES = 12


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

    def plot(self, *, confidence: float = 0.95) -> "Figure":
        """Draw the Bode plot, or the spectrum of a time series."""
        draw = super().plot if len(self.inputs) else self.plot_noise
        return draw(confidence=confidence)

    def plot_noise(self, *, confidence: float = 0.95) -> "Figure":
        """Plot each output's noise spectrum, and its coherence with the inputs."""
        from sysid_nn.plots.analysis import plot_noise
        from sysid_nn.plots.responses import Line

        noise = Line(self.frequency, self.noise, deviations(confidence) * self.noise_std, "line")
        coherence = Line(self.frequency, self.coherence, None, "line")
        shown = coherence if len(self.inputs) else None
        return plot_noise(noise, shown, self.outputs.labels, self.time_unit)

    def table(self) -> "pd.DataFrame":
        """Return the main figures; for a time series, where each spectrum peaks."""
        import pandas as pd

        if len(self.inputs):
            return super().table()
        peaks = self.frequency[self.noise.argmax(axis=0)]
        return pd.DataFrame({"peak": self.noise.max(axis=0), "at": peaks}, [*self.outputs.names])

    @property
    def _style(self) -> str:
        return "estimate" if self.smooth else "dots"

    def __repr__(self) -> str:
        return f"{self.title}\n{self.table().to_string(float_format='{:.4g}'.format)}"

    def _repr_html_(self) -> str:
        return f"<p>{self.title}</p>{self.table().to_html(float_format='{:.4g}'.format)}"


@single_threaded_blas()
@np.errstate(all="ignore")
def spa(data: Records, *, window: int | None = None, frequency: Any = None) -> Spectrum:
    """Estimate `G = Phi_yu Phi_u^-1` from covariances under a Hann window of `window` lags.

    By default the window starts at `min(N / 10, 30)`, and doubles while that explains the outputs
    better by more than chance. `frequency` is in radians per unit of time.

    >>> from sysid_nn import Data, prbs
    >>> spa(Data(u=prbs(255), y=3 * prbs(255)), frequency=[1.0]).magnitude.round(6)
    array([[[3.]]])
    """
    signature, tables = _tables(data)
    nu, dt, longest = len(signature.inputs), signature.dt, max(map(len, tables))
    widths = [
        max(min(longest // 10, 30), 2) if window is None else whole_number("window", window, 2)
    ]
    if widths[0] > longest:
        raise SettingError(f"window is {window}, but the record has {longest} samples. Lower it.")
    while window is None and 2 * widths[-1] <= min(longest // 5, _WIDEST_DEFAULT):
        widths.append(2 * widths[-1])
    table = joined(tables, widths[-1])
    pairs = np.maximum(lagged_products(1.0 * ~np.isnan(table), widths[-1]), 1.0)
    count = float(np.diag(pairs[0]).min())
    # Shrinking by the share of pairs that the records' ends remove keeps the estimate smooth.
    taper = np.sum([np.maximum(len(t) - np.arange(widths[-1] + 1), 0) for t in tables], axis=0)
    taper = taper / taper[0]
    covariance = lagged_products(table, widths[-1]) / pairs * taper[:, None, None]
    # Scattered missing samples act as white noise on each channel, of this variance.
    scatter = np.maximum(np.diag(pairs[0]) * taper[1] / np.diag(pairs[1]) - 1, 0.0)

    def spectra(width: int, angles: Array | None = None) -> Any:
        weighted = covariance[:width] * _hann(width)[:, None, None]
        weighted[0] /= 2
        if angles is None:
            half = np.fft.rfft(weighted, 2 * max(128, 2 * width), axis=0)[1:]
        else:
            half = np.tensordot(np.exp(-1j * np.outer(angles, np.arange(width))), weighted, 1)
        return half + half.conj().swapaxes(1, 2)

    def badness(width: int) -> float:
        gains, _, noise, _ = _regressed(spectra(width), nu)
        total = noise + _scattered(gains, scatter) + 1e-12
        return float(np.log(total).mean() + 2 * (2 * nu + 1) * width / count)

    width = widths[0]
    for wider in widths[1:]:
        # A dead time shows only once the window reaches it, so one failure does not end the search.
        width = wider if badness(wider) < badness(width) else width
    angles = None if frequency is None else checked_frequencies(frequency) * dt
    gains, inverse, noise, coherence = _regressed(spectra(width, angles), nu)
    angles = np.linspace(0, np.pi, len(gains) + 1)[1:] if angles is None else angles
    share = (2 * np.sum(_hann(width) ** 2) - 1) / count
    # Near 0 and Nyquist the window overlaps its mirror image, and the variance doubles.
    mirror = 1 + np.exp(-np.square(np.minimum(angles, np.abs(np.pi - angles)) * width / 2))
    spread = (share * mirror)[:, None] * (total := noise + _scattered(gains, scatter))
    variance = spread[..., None] * inverse[:, None]
    parts = gains, variance, noise, np.sqrt(spread * total), coherence
    return _spectrum(f"spa, window {width}", signature, angles, *parts, smooth=True)


@single_threaded_blas()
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
    gains, inverse, _, _ = _regressed(own, nu)
    width = group * int(np.ceil((nu + _NOISE_AVERAGES) / (group * repeats)) if nu else 1)
    wide, wide_counts, _ = pooled(width)
    nearest = np.minimum(firsts // width, len(wide) - 1)
    noise, coherence = (values[nearest] for values in _regressed(wide, nu)[2:])
    averages = (repeats * wide_counts[nearest])[:, None]
    noise = noise * averages / np.maximum(averages - nu, 1e-9)
    variance = (noise / (repeats * counts[:, None]))[..., None] * inverse[:, None]
    angles = 2 * np.pi * (firsts + (counts + 1) / 2) / size
    parts = gains, variance, noise, noise / np.sqrt(np.maximum(averages - nu, 1)), coherence
    return _spectrum("etfe", signature, angles, *parts, smooth=False)


def _tables(data: Records) -> tuple[Signature, list[Array]]:
    signature = Experiments.of(data).signature
    return signature, [np.hstack(signature.scaled(r)) for r in as_records(data) if len(r)]


def _hann(width: int) -> Array:
    return 0.5 + 0.5 * np.cos(np.pi * np.arange(width) / width)


def _scattered(gains: Any, scatter: Array) -> Array:
    nu = gains.shape[2]
    return np.square(np.abs(np.nan_to_num(gains))) @ scatter[:nu] + scatter[nu:]


def _regressed(spectra: Any, nu: int) -> tuple[Any, Array, Array, Array]:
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


def _spectrum(
    name: str, signature: Signature, angles: Array, *parts: Any, smooth: bool
) -> Spectrum:
    gains, variance, noise, noise_std, coherence = parts
    units = np.divide.outer(signature.y_scale.spread, signature.u_scale.spread)
    density = signature.dt * signature.y_scale.spread**2
    std = np.where(np.isnan(gains), np.nan, np.sqrt(variance / 2))
    return Spectrum(
        name=name,
        title="Frequency response" if gains.size else "Spectrum",
        inputs=signature.inputs,
        outputs=signature.outputs,
        time_unit=signature.time_unit,
        frequency=angles / signature.dt,
        response=gains * units,
        phase=unwrapped(gains),
        magnitude_std=std * units,
        phase_std=np.degrees(std / np.abs(gains)),
        noise=noise * density,
        noise_std=noise_std * density,
        coherence=coherence,
        smooth=smooth,
    )
