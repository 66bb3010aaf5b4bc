"""Test signals. Each is a vector, or (length, channels) if `channels` is given.

`levels` are the least and greatest value, and a `band` is in fractions of the Nyquist frequency.
"""

from typing import Any

import numpy as np

from sysid_nn.base.arrays import Array, as_columns
from sysid_nn.errors import MOST_VALUES, SettingError, plain_options, whole_number, within_limit

Pair = tuple[float, float]


@plain_options
def prbs(
    length: int,
    *,
    hold: int = 1,
    order: int | None = None,
    levels: Pair = (-1, 1),
    channels: int | None = None,
    seed: int = 0,
) -> Array:
    """Return a maximum-length binary sequence, each value held for `hold` samples.

    It repeats after `hold (2^order - 1)` samples; by default no sooner than it must. Channels are
    evenly spaced along the one sequence, so they are uncorrelated.

    >>> float(prbs(31, levels=(0, 1)).sum())
    16.0
    """
    from scipy.signal import max_len_seq

    count, rng = _prepared(length, channels, seed)
    ticks = np.arange(length) // min(whole_number("hold", hold, 1), length)
    if order is None:
        order = max(int(count * (ticks[-1] + 1)).bit_length(), 2)
    if whole_number("order", order, 2) > 32 or 2**order <= count:
        raise SettingError(f"order is {order}. Give at most 32, and 2^order above the channels.")
    period = 2**order - 1
    state = (int(rng.integers(1, period + 1)) >> np.arange(order)) & 1
    spacing = min(period // count, 2 * int(ticks[-1] + 1))
    bits = max_len_seq(order, state, (count - 1) * spacing + ticks[-1] + 1)[0]
    return _between(bits[ticks[:, None] + spacing * np.arange(count)], levels, channels)


@plain_options
def rbs(
    length: int,
    *,
    band: Pair = (0, 1),
    levels: Pair = (-1, 1),
    channels: int | None = None,
    seed: int = 0,
) -> Array:
    """Return the sign of Gaussian noise whose power lies in `band`.

    >>> np.unique(rbs(100, band=(0, 0.2), levels=(3, 5)))
    array([3., 5.])
    """
    count, rng = _prepared(length, channels, seed)
    spectrum = np.zeros((length + 1, count), complex)
    lines = _lines(2 * length, band, 1)
    spectrum[lines] = rng.normal(size=(len(lines), count, 2)) @ np.array([1, 1j])
    return _between(np.fft.irfft(spectrum, axis=0)[:length] > 0, levels, channels)


@plain_options
def multisine(
    length: int,
    *,
    band: Pair = (0, 1),
    period: int | None = None,
    levels: Pair = (-1, 1),
    channels: int | None = None,
    seed: int = 0,
) -> Array:
    """Return `sum cos(2 pi k t / period + phase_k)` over every k in `band`.

    The phases give a low crest factor (peak over RMS), and so much power within `levels`. Channels
    take the frequencies in turn. The period is by default the length.

    >>> u = multisine(512, band=(0, 0.25))
    >>> bool(np.abs(u).max() / u.std() < 1.55)
    True
    """
    count, rng = _prepared(length, channels, seed)
    period = length if period is None else whole_number("period", period, 1)
    within_limit(period * count, MOST_VALUES, "values", "Lower period")
    lines = _lines(period, band, count)
    waves = np.column_stack([_flat_topped(lines[k::count], period, rng) for k in range(count)])
    unit = 0.5 + 0.5 * waves / np.abs(waves).max(axis=0)
    return _between(unit[np.arange(length) % period], levels, channels)


@plain_options
def chirp(
    length: int,
    *,
    band: Pair = (0, 1),
    logarithmic: bool = False,
    levels: Pair = (-1, 1),
    channels: int | None = None,
) -> Array:
    """Return a sine whose frequency sweeps `band`; each channel starts further along the sweep.

    >>> chirp(1000, band=(0.01, 0.2), logarithmic=True).shape
    (1000,)
    """
    count, (low, high) = _prepared(length, channels, 0)[0], _band(band)
    if logarithmic and not low:
        raise SettingError("A logarithmic sweep cannot start at 0. Give a band like (0.01, 0.5).")
    along = ((np.arange(length)[:, None] + 0.5) / length + np.arange(count) / count) % 1
    rate = np.pi * (low * (high / low) ** along if logarithmic else low + (high - low) * along)
    return _between(0.5 + 0.5 * np.sin(rate.cumsum(axis=0) - rate), levels, channels)


@plain_options
def steps(
    length: int,
    *,
    hold: int | tuple[int, int] = (10, 50),
    levels: Pair = (-1, 1),
    channels: int | None = None,
    seed: int = 0,
) -> Array:
    """Return steps to values that cover `levels` evenly, in random order: for nonlinear plants.

    Each lasts `hold` samples, or a random number between two limits.

    >>> np.unique(steps(50, hold=10, levels=(0, 4)))
    array([0., 1., 2., 3., 4.])
    """
    count, rng = _prepared(length, channels, seed)
    limits = [whole_number("hold", n, 1) for n in (hold if np.iterable(hold) else [hold, hold])]
    if len(limits) != 2 or limits[0] > limits[1]:
        raise SettingError(f"hold is {hold!r}. Give a number of samples, or (shortest, longest).")
    within_limit(limits[1], MOST_VALUES, "samples a step", "Lower hold")
    columns = []
    for _ in range(count):
        ends = rng.integers(limits[0], limits[1] + 1, length // limits[0] + 1).cumsum()
        which = np.searchsorted(ends, np.arange(length), side="right")
        columns.append(rng.permutation(np.linspace(0, 1, which[-1] + 1))[which])
    return _between(np.column_stack(columns), levels, channels)


def _prepared(length: int, channels: int | None, seed: int) -> tuple[int, np.random.Generator]:
    whole_number("length", length, 1)
    count = 1 if channels is None else whole_number("channels", channels, 1)
    within_limit(length * count, MOST_VALUES, "values", "Lower length or channels")
    return count, np.random.default_rng(whole_number("seed", seed))


def _rising(name: str, pair: Any) -> Array:
    values = as_columns(np.ravel(pair), name)[:, 0]
    if len(values) != 2 or not values[0] < values[1]:
        raise SettingError(f"{name} is {pair!r}. Give two numbers, the lower first.")
    return values


def _band(band: Pair) -> Array:
    if (edges := _rising("band", band))[0] < 0 or edges[1] > 1:
        raise SettingError(f"band is {band!r}. Give fractions, 0 to 1, of the Nyquist frequency.")
    return edges


def _lines(period: int, band: Pair, least: int) -> Any:
    """Return the harmonics of a period that lie in the band, without 0 and Nyquist."""
    low, high = _band(band) * period / 2
    lines = np.arange(1, (period + 1) // 2)
    if len(lines := lines[(lines >= low - 1e-9) & (lines <= high + 1e-9)]) < least:
        raise SettingError(
            f"The band {band!r} holds {len(lines)} frequencies, but {least} are needed. Widen it, "
            "or lengthen the signal or its period."
        )
    return lines


def _flat_topped(lines: Any, period: int, rng: np.random.Generator) -> Array:
    """From Schroeder's phases, clip the peaks and restore the amplitudes, over and over."""
    turns = np.arange(len(lines))
    phases = -np.pi * turns**2 / len(lines) + 2 * np.pi * (rng.random() * turns + rng.random())
    spectrum, best = np.zeros(period // 2 + 1, complex), np.full(period, np.inf)
    for share in np.linspace(0.7, 0.97, int(np.clip(2e7 / period, 20, 300))):
        spectrum[lines] = np.exp(1j * phases)
        wave = np.fft.irfft(spectrum, period)
        peak = np.abs(wave).max()
        best = wave if peak < np.abs(best).max() else best
        phases = np.angle(np.fft.rfft(np.clip(wave, -share * peak, share * peak))[lines])
    return best


def _between(unit: Any, levels: Pair, channels: int | None) -> Array:
    low, high = _rising("levels", levels)
    signal = np.clip(low * (1.0 - unit) + high * unit, low, high)
    return signal[:, 0] if channels is None else signal
