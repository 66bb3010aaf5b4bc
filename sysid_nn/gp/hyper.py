"""Hyperparameters: positive numbers that are free, bounded or fixed."""

from typing import Any, TypeAlias

import numpy as np

from sysid_nn.arrays import Array
from sysid_nn.errors import SettingError, positive_number
from sysid_nn.immutable import Immutable

Numbers: TypeAlias = float | tuple[float, ...]


class Hyper(Immutable, stored_type="hyperparameter"):
    """A value that tuning keeps from `low` to `high`, or leaves alone if they are None."""

    value: Numbers
    low: float | None = None
    high: float | None = None

    def __repr__(self) -> str:
        if self.low is None:
            return f"fixed({shown(self.value)})"
        return f"bounded({shown(self.value)}, {shown(self.low)}, {shown(self.high)})"


def fixed(value: Any) -> Hyper:
    """Mark a hyperparameter that tuning must leave alone.

    >>> fixed(0.25)
    fixed(0.25)
    """
    return Hyper(_numbers("A fixed value", value, or_zero=True))


def bounded(value: Any, low: float, high: float) -> Hyper:
    """Mark a hyperparameter that starts at `value` and stays from `low` to `high`.

    >>> bounded([1, 2], 0.1, 10)
    bounded([1, 2], 0.1, 10)
    """
    start = _numbers("A bounded value", value, or_zero=False)
    low, high = positive_number("low", low), positive_number("high", high)
    if not low <= np.min(start) <= np.max(start) <= high:
        raise SettingError(f"{shown(start)} is not from {low:g} to {high:g}. Start between them.")
    return Hyper(start, low, high)


def checked(name: str, given: Any) -> Numbers | Hyper:
    """Return a hyperparameter in its stored form, or refuse it by name."""
    per_input, or_zero = name == "length", name in ("variance", "offset", "noise")
    value = _numbers(name, given.value if isinstance(given, Hyper) else given, or_zero)
    if isinstance(value, tuple) and not per_input:
        raise SettingError(f"{name} must be one number, but it is {shown(value)}.")
    return given if isinstance(given, Hyper) else value


def values_of(given: Any) -> Array:
    """Return a hyperparameter's numbers as a vector."""
    return np.array(given.value if isinstance(given, Hyper) else given, dtype=float, ndmin=1)


def limits_of(given: Any) -> Array:
    """Return a row (value, low, high) for each number; NaN limits are left to the data."""
    values = values_of(given)
    limits = np.column_stack([values, values, values])
    if not isinstance(given, Hyper):
        limits[values > 0, 1:] = np.nan
    elif given.low is not None:
        limits[:, 1:] = given.low, given.high
    return limits


def changed(given: Any, values: Array) -> Numbers | Hyper:
    """Return a hyperparameter of the same form with other numbers."""
    if isinstance(given, Hyper):
        return Hyper(changed(given.value, values), given.low, given.high)  # type: ignore[arg-type]
    return tuple(values.tolist()) if isinstance(given, tuple) else float(values[0])


def shown(value: Any) -> str:
    """Return a setting as short text."""
    if isinstance(value, np.ndarray):
        value = tuple(value.tolist())
    if isinstance(value, tuple | list):
        return f"[{', '.join(map(shown, value))}]"
    if isinstance(value, float):
        return f"{value:.4g}"
    return getattr(value, "__name__", None) or repr(value)


def _numbers(name: str, value: Any, or_zero: bool) -> Numbers:
    if np.iterable(value) and not isinstance(value, str) and len(listed := list(value)):
        return tuple(positive_number(name, item, or_zero=or_zero) for item in listed)
    return positive_number(name, value, or_zero=or_zero)
