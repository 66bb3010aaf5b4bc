"""The errors that a user can cause, and the warnings."""

from collections.abc import Collection
from numbers import Integral, Real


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
    """A nonlinear model was asked for an operating point beyond the data that it was fitted to."""


def _shown(value: object) -> str:
    """Return a value for a message, or its kind if it is a whole model or array."""
    return text if len(text := repr(value)) <= 60 else f"a {type(value).__name__}"


def whole_number(name: str, value: object, least: int = 0) -> int:
    """Return `value` as an int, or refuse it by name."""
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise SettingError(
            f"{name} must be a whole number, {least} or more, but it is {_shown(value)}."
        )
    return int(value)


def positive_number(name: str, value: object, *, or_zero: bool = False) -> float:
    """Return `value` as a finite float above zero, or refuse it by name."""
    if isinstance(value, Real) and not isinstance(value, bool):
        number = float(value)
        if 0 < number < float("inf") or (or_zero and number == 0):
            return number
    allowed = "zero or a positive number" if or_zero else "a positive number"
    raise SettingError(f"{name} must be {allowed}, but it is {_shown(value)}.")


def one_of(name: str, value: object, choices: Collection[object]) -> None:
    """Refuse `value` by name unless it is among `choices`."""
    if not any(type(value) is type(choice) and value == choice for choice in choices):
        listed = ", ".join(map(repr, choices))
        raise SettingError(f"{name} must be one of {listed}, but it is {_shown(value)}.")
