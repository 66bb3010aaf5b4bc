"""The products of a FIR model's regressors, found without forming them.

The columns are a constant, each input at each lag, then the output.
"""

from collections.abc import Sequence

import numpy as np
from scipy import fft

from sysid_nn.base.arrays import Array, Indices, Mask
from sysid_nn.data.experiments import Segment
from sysid_nn.data.lagged import window_products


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
        """Return the products over the `full` rows."""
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
