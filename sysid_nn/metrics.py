"""How closely one signal follows another."""

from typing import Any

import numpy as np

from sysid_nn.base.arrays import Array, as_columns, check_same_index
from sysid_nn.errors import DataError


def rmse(y: Any, y_hat: Any) -> Array:
    """Return the root mean square of `y - y_hat` for each output, where y is not missing.

    It is infinite if `y_hat` is missing where `y` is not.
    """
    return np.array([_root_mean_square(a - b) for a, b in _measured_columns(y, y_hat)])


def fit_percent(y: Any, y_hat: Any) -> Array:
    """Return `100 (1 - |y - y_hat| / |y - mean(y)|)` for each output; NaN if y is constant.

    >>> fit_percent([0.0, 2.0], [0.5, 1.5])
    array([50.])
    """
    return np.array(
        [
            100 * (1 - _root_mean_square(a - b) / _root_mean_square(a - a.mean()))
            if len(a) and np.ptp(a) > 0
            else np.nan
            for a, b in _measured_columns(y, y_hat)
        ]
    )


def correlation_time(errors: Array) -> float:
    """Return how many consecutive errors (N, ny) hold the information of one independent error.

    It is one plus twice the sum of the autocorrelation's leading positive lags, over all outputs.
    Only measured errors count, and a lag at which gaps leave few pairs does not end the sum.

    >>> round(correlation_time(np.array([[1], [np.nan], [1], [np.nan], [-1], [np.nan], [-1]])), 2)
    1.5
    """
    errors = errors[:100_000]
    length, seen = len(errors), ~np.isnan(errors)

    def lagged(table: Array) -> Array:
        size = 1 << (2 * length - 1).bit_length()
        power = np.square(np.abs(np.fft.rfft(table, size, axis=0))).sum(axis=1)
        return np.fft.irfft(power, size)[:length]

    covariance = lagged(np.nan_to_num(errors))
    ends = covariance <= 0
    if not seen.all():
        ends &= lagged(1.0 * seen) > 0.5 * np.sum(seen.mean(axis=0) ** 2) * np.arange(length, 0, -1)
    leading = covariance[1 : np.argmax(np.append(ends, True))]
    return float(1 + 2 * leading.sum() / covariance[0]) if covariance[0] > 0 else 1.0


def _measured_columns(y: Any, y_hat: Any) -> list[tuple[Array, Array]]:
    measured, modelled = as_columns(y, "y"), as_columns(y_hat, "y_hat")
    if measured.shape != modelled.shape:
        raise DataError(f"y is {measured.shape} but y_hat is {modelled.shape}. Give equal shapes.")
    check_same_index(y, y_hat, "y and y_hat")
    return [
        (a[seen], b[seen]) if not (seen := ~np.isnan(a)).all() else (a, b)
        for a, b in zip(measured.T, modelled.T, strict=True)
    ]


def _root_mean_square(values: Array) -> float:
    if not len(values):
        return np.nan
    peak = np.abs(values).max()
    if not peak > 0:
        return 0.0 if peak == 0 else np.inf
    return float(peak * np.sqrt(np.mean(np.square(values / peak))))
