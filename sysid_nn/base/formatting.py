"""Numbers, equations, axes and the names of models as text."""

from collections.abc import Iterable, Mapping, Sequence
from html import escape
from typing import Any, ClassVar

import numpy as np

from sysid_nn.base.arrays import Indices
from sysid_nn.errors import SettingError


def terms(coefficients: Iterable[float], symbols: Sequence[str], digits: int = 6) -> str:
    """Return a sum, without its zero terms.

    >>> terms([1.0, 0.0, -0.5], ["", "q^-1", "q^-2"])
    '1 - 0.5 q^-2'
    """
    shown = " ".join(
        f"{'-' if value < 0 else '+'} {abs(value):.{digits}g} {symbol}".rstrip()
        for value, symbol in zip(coefficients, symbols, strict=True)
        if value
    )
    return "0" if not shown else shown[2:] if shown[0] == "+" else f"-{shown[2:]}"


def orders(*given: int | Indices) -> str:
    """Return orders in MATLAB's style; those that differ by channel keep their brackets.

    >>> orders(np.array([[2, 2]]), np.array([[3, 4]]), 1)
    '[2 [3 4] 1]'
    """
    parts = []
    for order in map(np.atleast_2d, given):
        rows = order[:1] if (order == order[:1]).all() else order
        listed = "; ".join(" ".join(map(str, row)) for row in rows)
        parts += [str(order.flat[0]) if np.ptp(order) == 0 else f"[{listed}]"] if order.size else []
    return f"[{' '.join(parts)}]"


def quoted(names: Iterable[object]) -> str:
    """Return names as a list for a message."""
    return ", ".join(f"'{name}'" for name in names) or "none"


def time_label(time_unit: str) -> str:
    """Return the label of a time axis."""
    return f"time [{time_unit}]" if time_unit else "time"


def frequency_label(time_unit: str) -> str:
    """Return the label of a frequency axis."""
    return f"frequency [rad/{time_unit}]" if time_unit else "frequency [rad per unit of time]"


def by_name(given: Any, kinds: type | tuple[type, ...], otherwise: str) -> dict[str, Any]:
    """Return a dict by key or else by `.name`, twins numbered; refuse what is not of `kinds`."""
    listed = list(given.values()) if isinstance(given, Mapping) else given
    listed = listed if isinstance(listed, Sequence) else [listed]
    if not listed or not all(isinstance(one, kinds) for one in listed):
        raise SettingError(otherwise)
    if isinstance(given, Mapping):
        return {str(name): one for name, one in given.items()}
    names = [one.name for one in listed]
    return {
        f"{name} #{names[: k + 1].count(name)}" if names.count(name) > 1 else name: one
        for k, (name, one) in enumerate(zip(names, listed, strict=True))
    }


class Printable:
    """A result that is shown alike on a terminal and in a notebook."""

    # Keywords for pandas' `to_string` and `to_html`.
    _table_style: ClassVar[dict[str, Any]] = {"float_format": "{:.4g}".format, "na_rep": ""}

    def _parts(self) -> list[Any]:
        """Return its lines of text, and its DataFrames, in order."""
        raise NotImplementedError

    def __repr__(self) -> str:
        shown = (
            p if isinstance(p, str) else p.to_string(**self._table_style) for p in self._parts()
        )
        return "\n".join(shown)

    def _repr_html_(self) -> str:
        return "".join(
            f"<p>{escape(part)}</p>" if isinstance(part, str) else part.to_html(**self._table_style)
            for part in self._parts()
        )
