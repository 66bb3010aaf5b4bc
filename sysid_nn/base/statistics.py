"""Confidence levels, tail probabilities and information criteria."""

from numbers import Real
from statistics import NormalDist

import numpy as np

from sysid_nn.base.arrays import Array
from sysid_nn.errors import SettingError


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
