"""Finds what a sensor or a logger, not the plant, has put into a record."""

from collections.abc import Sequence

import numpy as np

from sysid_nn.base.arrays import Array, Indices, Mask, bridged, complete_rows, stretches
from sysid_nn.base.formatting import quoted

# The size that nine in ten normal deviates stay below.
_NINE_IN_TEN = 1.645
# Of an output's variance.
_HARMFUL = 0.005
_SOON = 30
# In usual sizes: what is wrong whatever its neighbours do.
_WILD = 12.0
# Of a column's variance: above the rounding of a file that was written with six digits.
_UNEXPLAINED = 1e-10


def from_running_median(signal: Array, window: int) -> Array:
    """Return how far each sample is from the median of those around it; NaN where it is missing."""
    from scipy.ndimage import median_filter

    return signal - median_filter(bridged(signal[:, None])[:, 0], window, mode="mirror")


def usual_size(deviations: Array) -> float:
    """Return a standard deviation that up to a tenth of wild values do not change much."""
    seen = np.abs(deviations[~np.isnan(deviations)])
    return float(np.quantile(seen, 0.9)) / _NINE_IN_TEN if len(seen) else 0.0


def spikes(signal: Array) -> Mask:
    """Return the samples that leave their neighbours, alone or in twos, far more than is usual.

    >>> np.flatnonzero(spikes(np.sin(np.arange(99) / 9) + 5 * (np.arange(99) == 40)))
    array([40])
    """
    changes = np.abs(np.diff(signal))
    moves = changes[changes > 0]
    if not len(moves):
        return np.zeros(len(signal), bool)
    # A quantised signal flickers by its smallest change.
    usual = max(usual_size(changes), moves.min() if len(moves) > 0.05 * len(changes) else 0)
    return np.abs(from_running_median(signal, 5)) > 6 * usual


def wild(table: Array) -> Mask:
    """Return the values that lie far outside their column's usual range."""
    deviations = table - np.median(bridged(table), axis=0)
    usual = np.array([usual_size(column) or np.inf for column in deviations.T])
    return np.abs(deviations) > _WILD * usual


def error_codes(table: Array) -> Mask:
    """Return the `wild` values that equal a neighbour, which a plant's own peaks do not."""
    return wild(table) & ((table == np.roll(table, 1, 0)) | (table == np.roll(table, -1, 0)))


def output_spikes(u: Array, y: Array) -> Mask:
    """Return the spikes in the outputs, except in one whose spikes follow an input's events."""
    found = np.column_stack([spikes(column) for column in y.T])
    if not found.any():
        return found
    pulses = [np.flatnonzero(spikes(column)) for column in u.T]
    edges = [np.flatnonzero(np.diff(column)) for column in u.T]
    for own in found.T:
        rows = np.flatnonzero(own)
        own &= not any(2 * _in_step(rows, causes) > len(causes) for causes in pulses)
        own &= not any(_in_step(rows, causes) > max(len(causes) / 4, 2) for causes in edges)
    return found


def harmful_spikes(u: Array, y: Array) -> Mask:
    """Return the `output_spikes` that are large enough, beside the noise, to sway a fit."""
    found = output_spikes(u, y)
    for own, column in zip(found.T, y.T, strict=True):
        if own.any():
            roughness = from_running_median(column, 5)
            excess = np.sum(roughness[own] ** 2) / len(column)
            own &= excess > max(_HARMFUL * np.nanvar(column), usual_size(roughness) ** 2)
    return found


def _in_step(effects: Indices, causes: Indices) -> int:
    """Return how many causes have an effect at one and the same delay."""
    after = np.searchsorted(effects, causes)
    answered = after < len(effects)
    counts = np.bincount(effects[after[answered]] - causes[answered])
    # One effect has some delay after any earlier cause, so it has to come soon.
    return int(counts[(counts > 1) | (np.arange(len(counts)) <= _SOON)].max(initial=0))


def clipped(signal: Array) -> Mask:
    """Return where the signal stays at its highest or lowest value, far more than near it."""
    found = np.zeros(len(signal), bool)
    levels = np.unique(signal[~np.isnan(signal)])
    if len(levels) < 10:
        return found
    for level, inner in ((levels[0], levels[1:4]), (levels[-1], levels[-4:-1])):
        at_level = signal == level
        # Resting there at the start is no sign of a limit.
        runs = [r for r in stretches(at_level) if r.start and r.stop - r.start >= 3]
        held = sum(run.stop - run.start for run in runs)
        if runs and held >= max(5, 2 * int(np.isin(signal, inner).sum())):
            found |= at_level
    return found


def frozen(signal: Array) -> Mask:
    """Return the stretches of one value that are far longer than this signal's others."""
    repeats = stretches(np.diff(signal) == 0)
    lengths = np.array([run.stop - run.start + 1 for run in repeats])
    found = np.zeros(len(signal), bool)
    if len(repeats):
        others = np.append(
            np.sort(lengths)[:-1], np.ones(len(signal) - min(lengths.sum(), len(signal)))
        )
        longest = max(10, 10 * np.quantile(others, 0.9)) if len(others) else np.inf
        for k in np.flatnonzero(lengths >= longest):
            start, stop = repeats[k].start, repeats[k].stop + 1
            # A coarse or settling signal slows down first; a sensor sticks while it is busy.
            changes = np.abs(np.diff(signal[max(start - 20, 0) : start + 1]))
            found[start:stop] = start > 5 and np.mean(changes > 0) > 0.7
    return found


def copied_columns(table: Array) -> dict[int, list[int]]:
    """Return each column that is a linear function of earlier ones, with those; constants are not.

    >>> copied_columns(np.array([[t, t * t, 32 + 1.8 * t] for t in range(20)]))
    {2: [0]}
    """
    if table.shape[1] < 2 or len(table := table[complete_rows(table)]) < 4 * table.shape[1]:
        return {}
    deviations = table - table[0]
    deviations -= deviations.mean(axis=0)
    deviations /= np.abs(deviations).max(axis=0) + 1e-300
    gram, own, copies = deviations.T @ deviations, list[int](), {}
    for k in np.flatnonzero(gram.diagonal()).tolist():
        gains = np.linalg.solve(gram[np.ix_(own, own)], gram[own, k])
        if gram[k, k] - gains @ gram[own, k] > _UNEXPLAINED * gram[k, k]:
            own.append(k)
        else:
            copies[k] = [j for j, gain in zip(own, gains, strict=True) if abs(gain) > 1e-4]
    return copies


def copy_sentence(names: Sequence[str], copy: int, sources: Sequence[int]) -> str:
    """Return one entry of `copied_columns` in words."""
    return f"'{names[copy]}' follows exactly from {quoted(names[k] for k in sources)}"
