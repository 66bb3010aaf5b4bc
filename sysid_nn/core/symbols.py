"""NumPy arrays of CasADi's symbols, so that a function in plain NumPy can be traced."""

from collections.abc import Callable
from itertools import combinations
from typing import Any

import casadi
import numpy as np

from sysid_nn.errors import SettingError

# NumPy applies these to any objects that have the operators.
_ARITHMETIC = {"add", "subtract", "multiply", "divide", "negative", "positive", "power", "matmul"}
# The others go by their own name in CasADi, unless they are listed here.
_COUNTERPARTS: dict[str, Callable[..., Any]] = {
    "absolute": casadi.fabs,
    "maximum": casadi.fmax,
    "minimum": casadi.fmin,
    "less": casadi.lt,
    "less_equal": casadi.le,
    "greater": casadi.gt,
    "greater_equal": casadi.ge,
    "equal": casadi.eq,
    "not_equal": casadi.ne,
    "bitwise_and": casadi.logic_and,
    "bitwise_or": casadi.logic_or,
    "invert": casadi.logic_not,
    "square": lambda x: x * x,
    "clip": lambda x, low, high: casadi.fmin(casadi.fmax(x, low), high),
}


class Symbols(np.ndarray[Any, Any]):
    """An array whose entries are CasADi's expressions; a single entry is one too, with no axis.

    >>> x = Symbols.named("x", 2)
    >>> np.maximum(x, 0).sum().column()
    SX(@1=0, (fmax(x_0,@1)+fmax(x_1,@1)))
    """

    @classmethod
    def named(cls, name: str, count: int) -> "Symbols":
        """Return a vector of new unknowns."""
        return cls.of(casadi.SX.sym(name, count).elements())

    @classmethod
    def of(cls, values: Any) -> "Symbols":
        """Return numbers or expressions, alone or in nested lists, as symbols."""
        if isinstance(values, list | tuple) and len(values):
            return np.stack([cls.of(value) for value in values]).view(cls)
        if isinstance(values, casadi.SX):
            (entry := np.empty((), object))[()] = values
            return entry.view(cls)
        return np.asarray(values, object).view(cls)

    def column(self) -> Any:
        """Return the entries as one of CasADi's vectors."""
        return casadi.SX(casadi.vertcat(*np.asarray(self).flat))

    def __getitem__(self, index: Any) -> "Symbols":
        return self.of(super().__getitem__(index))

    def __bool__(self) -> bool:
        raise SettingError(
            "A formula cannot branch on a signal or a weight. In place of `if a > b`, write "
            "np.where(a > b, this, that); in place of max and min, np.maximum and np.minimum."
        )

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **options: Any) -> "Symbols":
        name = ufunc.__name__
        if name not in _ARITHMETIC:
            own = name.replace("arc", "a").replace("logical", "logic")
            if not (function := _COUNTERPARTS.get(name) or getattr(casadi, own, None)):
                raise SettingError(f"A formula cannot use np.{name}. Write it in simpler terms.")
            ufunc = np.frompyfunc(function, ufunc.nin, 1, identity=None)
        if "out" in options:
            options["out"] = tuple(map(np.asarray, options["out"]))
        return self.of(getattr(ufunc, method)(*map(_entries, inputs), **options))

    def __array_function__(self, function: Any, types: Any, arguments: Any, options: Any) -> Any:
        if function is np.where:
            return self.of(np.frompyfunc(casadi.if_else, 3, 1)(*map(_entries, arguments)))
        if function is np.sort:
            return _sorted(*arguments, **options)
        result = super().__array_function__(function, types, arguments, options)
        is_table = isinstance(result, np.ndarray) and result.dtype == object
        return (
            result.view(Symbols) if is_table else self.of(result) if function is np.dot else result
        )


def _entries(values: Any) -> Any:
    return np.asarray(Symbols.of(values))


def _sorted(values: Symbols, axis: int = -1) -> Any:
    """Sort by exchanging each pair, which needs no branch."""
    rows = list(np.moveaxis(values, axis, 0))
    for i, j in combinations(range(len(rows)), 2):
        rows[i], rows[j] = np.minimum(rows[i], rows[j]), np.maximum(rows[i], rows[j])
    return np.moveaxis(np.stack(rows), 0, axis)
