"""Signals at another sample time, with each input still in step with its outputs.

An output is a value at an instant. An input is held from its instant until the next, so a new
input sample stands for the whole interval that follows it.
"""

import numpy as np
from scipy.signal import resample_poly

from sysid_nn.base.arrays import Array, bridged


def resampled_output(signal: Array, up: int, down: int) -> Array:
    """Return an output at `up / down` times its rate, through a zero-phase low-pass filter."""
    rows = _new_rows(len(signal), up, down)
    if len(_codes(signal, down / up)) > 1:
        return signal[rows.astype(int)]
    missing = np.interp(rows, np.arange(len(signal)), np.isnan(signal)) > 0
    return np.where(missing, np.nan, _low_passed(signal, up, down))


def resampled_input(signal: Array, up: int, down: int) -> Array:
    """Return the input that, held for each new sample, drives a plant as the old one did.

    >>> resampled_input(np.array([0.0, 0, 0, 4, 4, 4]), 1, 2)
    array([0., 2., 4.])
    """
    rows, span = _new_rows(len(signal), up, down), down / up
    filled = bridged(signal[:, None])[:, 0]
    # Between two levels a mean is the duty cycle. Among more, it may be another mode.
    if len(_codes(signal, span)) > 2:
        held = filled[np.minimum((rows + span / 2).astype(int), len(signal) - 1)]
    elif span <= 1 or _lasts(signal, span):
        held = _mean_ahead(filled, rows, span)
    else:
        held = _low_passed(_mean_ahead(filled, np.arange(len(signal), dtype=float), span), up, down)
        # Taking the mean, and then holding it, each weakens the quicker part of a smooth signal.
        held[1:-1] -= np.diff(held, 2) * (1 - span**-2) / 12
    held = held.clip(filled.min(), filled.max())
    return np.where(_mean_ahead(1.0 * np.isnan(signal), rows, span) > 0, np.nan, held)


def _new_rows(length: int, up: int, down: int) -> Array:
    return np.arange((length - 1) * up // down + 1) * down / up


def _lasts(signal: Array, span: float) -> bool:
    """Return whether a signal keeps each value for `span` rows, on average."""
    seen = signal[~np.isnan(signal)]
    return bool(np.count_nonzero(np.diff(seen)) * max(span, 2) < len(seen))


def _codes(signal: Array, span: float) -> Array:
    """Return the values of a signal of states, or else none.

    States are single digits, and nine in ten of them last for two new samples: picking one value
    for each sample would move or lose shorter ones.
    """
    seen = signal[~np.isnan(signal)]
    stays = np.diff(np.flatnonzero(np.diff(seen)))
    if len(stays) and np.quantile(stays, 0.1) < 2 * span:
        return seen[:0]
    return np.unique(seen) if np.isin(seen, range(-9, 10)).all() else seen[:0]


def _mean_ahead(signal: Array, rows: Array, span: float) -> Array:
    """Return a held signal's mean over `span` from each row; exact where it does not change."""
    ends = np.minimum(rows + span, len(signal))
    first, last = rows.astype(int), np.ceil(ends - 1e-6).astype(int) - 1
    level, changes = signal.mean(), np.cumsum(np.diff(signal, prepend=0.0) != 0)
    edges, totals = np.arange(len(signal) + 1), np.append(0.0, np.cumsum(signal - level))
    means = (np.interp(ends, edges, totals) - np.interp(rows, edges, totals)) / (ends - rows)
    return np.where(changes[first] == changes[last], signal[first], level + means)


def _low_passed(signal: Array, up: int, down: int) -> Array:
    filled = bridged(signal[:, None])[:, 0]
    level, count = filled.mean(), (len(signal) - 1) * up // down + 1
    return level + resample_poly(filled - level, up, down, padtype="edge")[:count]
