"""The two ways to name the parameters of a continuous-time path. The last is the dead time."""

import re
from typing import Protocol

import numpy as np

from sysid_nn.base.arrays import Array
from sysid_nn.errors import SettingError, whole_number
from sysid_nn.linear.sampling import Rational

_MOST_POLES = 20


class Form(Protocol):
    """A family of paths with `n_poles` poles besides any integrator, and `n_zeros` zeros.

    For each parameter, `is_gain` says whether it scales with the signals' units, and `time_powers`
    gives the power of time in its unit.
    """

    names: list[str]
    is_gain: list[bool]
    time_powers: list[int]
    n_poles: int
    n_zeros: int
    integrates: bool

    def rational(self, values: Array) -> Rational:
        """Return the path with these parameters."""

    def nearest(self, path: Rational) -> Array:
        """Return the parameters of a path, or of one like it."""


class Coefficients:
    """`exp(-delay s) (b_m s^m + .. + b0) / (s^n + .. + a1 s + a0)`."""

    integrates = False

    def __init__(self, poles: int, zeros: int) -> None:
        self.n_poles, self.n_zeros = whole_number("poles", poles), whole_number("zeros", zeros)
        if not zeros <= poles <= _MOST_POLES:
            raise SettingError(
                f"There are {poles} poles and {zeros} zeros. Give at most {_MOST_POLES} poles, and "
                "no more zeros than poles."
            )
        top, bottom = range(zeros, -1, -1), range(poles - 1, -1, -1)
        self.names = [*(f"b{k}" for k in top), *(f"a{k}" for k in bottom), "delay"]
        self.is_gain = [name.startswith("b") for name in self.names]
        self.time_powers = [*(k - poles for k in (*top, *bottom)), 1]

    def rational(self, values: Array) -> Rational:
        numerator, poles = values[: self.n_zeros + 1], values[self.n_zeros + 1 : -1]
        return Rational(numerator, np.append(1.0, poles), float(values[-1]))

    def nearest(self, path: Rational) -> Array:
        both = np.concatenate([path.numerator, path.denominator[1:]]) / path.denominator[0]
        return np.append(both, path.delay)


class Process:
    """`Kp (1 + Tz s) exp(-Td s) / ((1 + Tp1 s) (1 + Tp2 s) (1 + Tp3 s))`, as far as `kind` says.

    U replaces the first two poles by `1 + 2 Zeta Tw s + (Tw s)²`, and I divides by s.
    """

    def __init__(self, kind: str) -> None:
        parts = re.fullmatch(r"P([0-3])([DIUZ]*)", kind.upper()) if isinstance(kind, str) else None
        if not parts or len(set(parts[2])) < len(parts[2]):
            raise SettingError(
                f"{kind!r} is no process model. Write P, the number of poles (0 to 3), then any of "
                "D (dead time), I (integrator), U (underdamped) and Z (zero), as in 'P1D'."
            )
        self.kind, self.n_poles, self.n_zeros = parts[0], int(parts[1]), int("Z" in parts[2])
        self.integrates, self.underdamped, self.has_delay = (c in parts[2] for c in "IUD")
        if self.n_poles < 2 * self.underdamped or self.n_poles + self.integrates < self.n_zeros:
            raise SettingError(f"'{kind}' has too few poles: U needs two, and Z one. Add poles.")
        lags = ["Tw", "Zeta", "Tp3"] if self.underdamped else ["Tp1", "Tp2", "Tp3"]
        self.names = ["Kp", *lags[: self.n_poles], *["Tz"] * self.n_zeros, "Td"]
        self.is_gain = [name == "Kp" for name in self.names]
        self.time_powers = [-self.integrates, *(int(name != "Zeta") for name in self.names[1:])]

    def rational(self, values: Array) -> Rational:
        lags, denominator = values[1 : 1 + self.n_poles], np.ones(1)
        if self.underdamped:
            denominator, lags = np.array([lags[0] ** 2, 2 * lags[0] * lags[1], 1.0]), lags[2:]
        for lag in lags[lags != 0]:
            denominator = np.convolve(denominator, [lag, 1.0])
        numerator = values[0] * np.append(values[1 + self.n_poles : -1], 1.0)
        return Rational(numerator, np.append(denominator, [0.0] * self.integrates), values[-1])

    def nearest(self, path: Rational) -> Array:
        denominator = path.denominator[: self.n_poles + 1]
        poles = np.array(sorted(np.roots(denominator), key=lambda pole: (not pole.imag, abs(pole))))
        lags = 1 / np.maximum(np.abs(poles), 1e-300)
        if self.underdamped:
            period = np.sqrt(lags[0] * lags[1])
            lags[:2] = period, period * np.abs(poles[:2].real).sum() / 2
        else:
            # Equal time constants would be a saddle point.
            lags = np.sort(lags)[::-1] * 0.9 ** np.arange(len(lags))
        level = path.numerator[-1] or 1e-12
        return np.array([level / denominator[-1], *lags, *path.numerator[:-1] / level, path.delay])
