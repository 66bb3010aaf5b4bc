"""The two compiled loops over time that serve every nonlinear model.

Both work on a table of signals, a row a sample. At each row a stage reads its taps (a channel at
a lag), and writes `offset + linear @ taps + net(taps[selected])` into its own channels. Its
parameters are the net's weights, then a row of `linear` for each output, then the offsets.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numba import types, uint64

from sysid_nn.base.arrays import Array, Indices
from sysid_nn.base.compiled import (
    FLAG,
    INDICES,
    INT,
    Compiled,
    UsersFunction,
    compiled,
    reads,
    writes,
)

_ROW = types.void(reads(1), reads(1), reads(1), writes(1), writes(1), writes(2), writes(2), FLAG)
_STAGE = (types.FunctionType(_ROW), reads(1), INT, reads(1), reads(2), INDICES, INDICES, INDICES)


class Routine(NamedTuple):
    """A net as the loops take it: a row function, its `fixed` numbers, and its scratch space."""

    function: Any
    fixed: Array
    work_size: int


def row_function(function: Callable[..., None]) -> Compiled:
    """Compile a nonlinearity: `f(x, weights, fixed, work, value, d_x, d_weights, derivatives)`.

    It writes `value[i]` for one row `x`. If `derivatives` is true, it also writes
    `d_x[i, j]` and `d_weights[i, k]`; an entry that it never writes stays zero. `fixed` holds
    constants that training leaves alone, and `work` is scratch space.
    """
    return UsersFunction(function, _ROW, allocates=True)


def lean_row_function(function: Callable[..., None]) -> Compiled:
    """Compile a `row_function` that creates no array, and so can run twice as fast."""
    return Compiled(function, _ROW, allocates=False)


@lean_row_function
def no_net(
    x: Array, w: Array, fixed: Array, work: Array, value: Array, d_x: Array, d_w: Array, _: bool
) -> None:
    """Stand in for the net of a stage that has none."""


@compiled(*_STAGE, INT, writes(2), INT, reads(1))
def advance(
    net: Callable[..., None],
    fixed: Array,
    work_size: int,
    weights: Array,
    linear: Array,
    selected: Indices,
    channels: Indices,
    lags: Indices,
    first_output: int,
    signals: Array,
    first_row: int,
    offset: Array,
) -> None:
    """Fill in a stage's channels from `first_row` to the end of the table.

    This is every nonlinear model's step. Uncompiled, it also runs on a table of symbols.
    """
    n_outputs, n_linear = linear.shape
    width, flat = signals.shape[1], signals.reshape(signals.size)
    x, value = np.zeros(len(selected), signals.dtype), np.zeros(n_outputs, signals.dtype)
    work, unused = np.zeros(work_size), np.zeros((n_outputs, 0))
    taps = np.empty(len(lags), np.int64)
    for tap in range(len(lags)):
        taps[tap] = channels[tap] - lags[tap] * width
    for row in range(first_row, len(signals)):
        now = row * width
        if len(selected):
            for k in range(len(selected)):
                x[k] = flat[uint64(now + taps[uint64(selected[k])])]
            net(x, weights, fixed, work, value, unused, unused, False)
        for i in range(n_outputs):
            total = offset[i]
            for tap in range(n_linear):
                total += linear[i, tap] * flat[uint64(now + taps[tap])]
            flat[uint64(now + first_output + i)] = total + value[i]


@compiled(*_STAGE, INT, reads(2), INT, writes(3), INT, FLAG)
def differentiate(
    net: Callable[..., None],
    fixed: Array,
    work_size: int,
    weights: Array,
    linear: Array,
    selected: Indices,
    channels: Indices,
    lags: Indices,
    first_output: int,
    signals: Array,
    first_row: int,
    slopes: Array,
    first_column: int,
    has_offset: bool,
) -> None:
    """Add a stage's `S[t] = df/dtheta[t] + sum df/dtap S[t - lag]` to zeroed rows of `slopes`.

    `slopes[row, channel, column]` is the derivative of `signals[row, channel]`, for the leading
    channels. The stage's parameters begin at `first_column`; if that is negative they have none.
    """
    n_outputs, n_linear = linear.shape
    n_tracked, n_columns = slopes.shape[1], slopes.shape[2]
    flat = slopes.reshape(slopes.size)
    x, work, value = np.zeros(len(selected)), np.zeros(work_size), np.zeros(n_outputs)
    d_x, d_weights = np.zeros((n_outputs, len(selected))), np.zeros((n_outputs, len(weights)))
    taps, d_taps = np.zeros(len(lags)), np.zeros(len(lags))
    for row in range(first_row, len(signals)):
        for tap in range(len(lags)):
            taps[tap] = signals[uint64(row - lags[tap]), uint64(channels[tap])]
        if len(selected):
            for k in range(len(selected)):
                x[k] = taps[uint64(selected[k])]
            net(x, weights, fixed, work, value, d_x, d_weights, True)
        for i in range(n_outputs):
            target = uint64((row * n_tracked + first_output + i) * n_columns)
            if first_column >= 0:
                at = target + uint64(first_column)
                for k in range(len(weights)):
                    flat[at + uint64(k)] = d_weights[i, k]
                at += uint64(len(weights))
                for tap in range(n_linear):
                    flat[at + uint64(i * n_linear + tap)] = taps[tap]
                if has_offset:
                    flat[at + uint64(n_outputs * n_linear + i)] = 1.0
            for tap in range(len(lags)):
                d_taps[tap] = linear[i, tap] if n_linear else 0.0
            for k in range(len(selected)):
                d_taps[uint64(selected[k])] += d_x[i, k]
            for tap in range(len(lags)):
                if channels[tap] < n_tracked:
                    source = uint64(((row - lags[tap]) * n_tracked + channels[tap]) * n_columns)
                    gain = d_taps[tap]
                    for k in range(n_columns):
                        flat[target + uint64(k)] += gain * flat[source + uint64(k)]
    # Decaying slopes would turn denormal, and so very slow, within a few thousand rows.
    for k in range(max(0, len(signals) - first_row) * n_tracked * n_columns, slopes.size):
        if abs(flat[k]) < 1e-100:
            flat[k] = 0.0
