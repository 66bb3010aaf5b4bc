"""Covariance functions for `GP`. They compose with `+`, `*` and `**`.

>>> 4 * SquaredExponential(2.0) + White(fixed(0.1))
SquaredExponential(length=2, variance=4) + White(variance=fixed(0.1))
"""

from sysid_nn.gp.catalogue import (
    Bilinear,
    Custom,
    Exp,
    Exponential,
    Linear,
    Matern,
    OnColumns,
    Periodic,
    Polynomial,
    RationalQuadratic,
    SquaredExponential,
    Warped,
    Weighted,
    check,
)
from sysid_nn.gp.kernel import Constant, Kernel, PolynomialOf, White, bounded, fixed

__all__ = [
    "Bilinear",
    "Constant",
    "Custom",
    "Exp",
    "Exponential",
    "Kernel",
    "Linear",
    "Matern",
    "OnColumns",
    "Periodic",
    "Polynomial",
    "PolynomialOf",
    "RationalQuadratic",
    "SquaredExponential",
    "Warped",
    "Weighted",
    "White",
    "bounded",
    "check",
    "fixed",
]
