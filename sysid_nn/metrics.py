"""How closely one signal follows another, and how likely that is by chance."""

from numbers import Real
from statistics import NormalDist
from typing import Any

import numpy as np

from sysid_nn.base.arrays import Array, as_columns, check_same_index
from sysid_nn.errors import DataError, SettingError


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


def risk_of(confidence: object) -> float:
    """Return `1 - confidence`, or refuse what is no probability."""
    if not (isinstance(confidence, Real) and 0 < float(confidence) < 1):
        raise SettingError(
            f"confidence must lie between 0 and 1, such as 0.95, but it is {confidence!r}."
        )
    return 1 - float(confidence)


def deviations(confidence: float) -> float:
    """Return the half-width of a normal interval, in standard deviations.

    >>> round(deviations(0.99), 2)
    2.58
    """
    return -NormalDist().inv_cdf(risk_of(confidence) / 2)


def chance_of_squares(total: float, weights: Array) -> float:
    """Return the probability that `sum(weights * z²)` exceeds `total`, for standard normal z.

    It is that of the shifted and scaled chi-square with the same first three moments.
    """
    from scipy.special import chdtrc

    if not (largest := weights.max(initial=0.0)) > 0:
        return 1.0
    first, second, third = (np.sum((weights / largest) ** power) for power in (1, 2, 3))
    freedom = second**3 / third**2
    return float(chdtrc(freedom, max(freedom + (total / largest - first) * second / third, 0.0)))


def significant(evidence: float, freedom: int = 1, risk: float = 1e-5) -> bool:
    """Return whether `freedom` more unknowns gained more than chance would, at this `risk`.

    `evidence` is twice the logarithm of a likelihood ratio, such as `Score.gain_over` gives. The
    usual risk is low because each model that is tested is already the best of many.

    >>> significant(19), significant(20), significant(20, freedom=2)
    (False, True, False)
    """
    return chance_of_squares(evidence, np.ones(max(freedom, 1))) < risk


def information(log_loss: float, samples: int, parameters: int, outputs: int) -> dict[str, float]:
    """Return the criteria for `log_loss = ln det(E'E / N)`; lower is better in each.

    >>> {k: round(v, 1) for k, v in information(np.log(1.6575), 300, 6, 1).items()}
    {'loss': 1.7, 'FPE': 1.7, 'nAIC': 0.5, 'AIC': 1015.0, 'AICc': 1015.2, 'BIC': 1037.2}
    """
    n, d = samples, parameters
    with np.errstate(over="ignore"):
        loss = np.exp(log_loss)
    fit = n * (log_loss + outputs * np.log(2 * np.pi) + 1)
    values = {
        "loss": loss,
        "FPE": loss * (n + d) / (n - d) if n > d else np.inf,
        "nAIC": log_loss + 2 * d / n,
        "AIC": fit + 2 * d,
        "AICc": fit + 2 * d + 2 * d * (d + 1) / (n - d - 1) if n > d + 1 else np.inf,
        "BIC": fit + d * np.log(n),
    }
    return {name: float(value) for name, value in values.items()}
