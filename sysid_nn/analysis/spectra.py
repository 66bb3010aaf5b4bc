"""`spa` and `etfe`: the frequency response and the noise spectrum, with no model."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from sysid_nn.analysis.lag_windows import LagWindows, SpectralEstimate, regressed
from sysid_nn.analysis.responses import checked_frequencies
from sysid_nn.analysis.views import FrequencyResponse, unwrapped
from sysid_nn.base.arrays import Array, bridged
from sysid_nn.base.statistics import deviations
from sysid_nn.base.threads import public
from sysid_nn.data.experiments import Experiments, Records, Signature, as_records
from sysid_nn.errors import DataError, SettingError, whole_number

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure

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
        from sysid_nn.plots.diagnostics import plot_noise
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
