"""The errors that a user can cause, and the warnings."""

from collections.abc import Callable, Collection
from functools import wraps
from numbers import Integral, Real
from typing import Any

# Levenberg-Marquardt holds about five square matrices of this size, which makes 1 GB.
MOST_UNKNOWNS = 5000
# In a signal that is made on request.
MOST_VALUES = 50_000_000


class SysidError(ValueError):
    """Something that the caller can put right. The message gives the fact and the remedy."""


class DataError(SysidError):
    """The data is malformed, does not match the model, or cannot tell us about the plant."""


class SettingError(SysidError):
    """An order, size or option is not allowed."""


class ModelFileError(SysidError):
    """A model file cannot be written or opened."""


class DivergenceWarning(RuntimeWarning):
    """A simulation blew up; its output is NaN from that sample on."""


class ExtrapolationWarning(UserWarning):
    """A nonlinear model was given inputs beyond the data that it was fitted to."""


def _shown(value: object) -> str:
    """Return a value for a message, or its kind if it is a whole model or array."""
    return text if len(text := repr(value)) <= 60 else f"a {type(value).__name__}"


def _is_number(value: object, kind: type) -> bool:
    # NumPy counts a duration among its integers.
    return isinstance(value, kind) and type(value).__name__ not in ("bool", "timedelta64")


def plain(value: Any) -> Any:
    """Return a NumPy scalar as Python's own: it may overflow, and its booleans do not add up."""
    is_scalar = type(value).__module__ == "numpy" and getattr(value, "ndim", None) == 0
    return value.item() if is_scalar and value.dtype.kind in "biufU" else value


def plain_options[**Arguments, Result](
    function: Callable[Arguments, Result],
) -> Callable[Arguments, Result]:
    """Decorate a public call, so that it is given `plain` values."""

    @wraps(function)
    def call(*arguments: Any, **options: Any) -> Result:
        return function(*map(plain, arguments), **{k: plain(v) for k, v in options.items()})

    return call


def whole_number(name: str, value: Any, least: int = 0) -> int:
    """Return `value` as an int, or refuse it by name."""
    if not _is_number(value := plain(value), Integral) or int(value) < least:
        raise SettingError(
            f"{name} must be a whole number, {least} or more, but it is {_shown(value)}."
        )
    return int(value)


def positive_number(name: str, value: Any, *, or_zero: bool = False) -> float:
    """Return `value` as a finite float above zero, or refuse it by name."""
    if _is_number(value := plain(value), Real):
        number = float(value)
        if 0 < number < float("inf") or (or_zero and number == 0):
            return number
    allowed = "zero or a positive number" if or_zero else "a positive number"
    raise SettingError(f"{name} must be {allowed}, but it is {_shown(value)}.")


def one_of(name: str, value: object, choices: Collection[object]) -> None:
    """Refuse `value` by name unless it is among `choices`."""
    value = plain(value)
    if not any(type(value) is type(choice) and value == choice for choice in choices):
        listed = ", ".join(map(repr, choices))
        raise SettingError(f"{name} must be one of {listed}, but it is {_shown(value)}.")


def within_limit(count: int, limit: int, things: str, remedy: str) -> None:
    """Refuse a request for more `things` than the limit, before anything is allocated."""
    if count > limit:
        raise SettingError(f"That needs {count:,} {things}, and the limit is {limit:,}. {remedy}.")
