"""Valid ways to make a kernel from another, a user's own kernel, and the check of one."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from sysid_nn.base.arrays import Array, as_columns
from sysid_nn.errors import SettingError, whole_number
from sysid_nn.gp.kernel import Derived, Kernel, Pairs, Traced, shown

_ROUNDING = 1e-9
_MOST_CHECKED = 500
_STEP = 1e-5


class Exp(Derived, stored_type="exp-kernel"):
    """`exp(k)`.

    >>> from sysid_nn.kernels import Constant
    >>> Exp(Constant(1.0))([0]).round(3)
    array([[2.718]])
    """

    def trace(self, pairs: Pairs) -> Traced:
        inner, pull = self.kernel.trace(pairs)
        values = np.exp(inner)
        return values, lambda weights: pull(weights * values)

    def typical(self, x: Array, variance: float) -> list[float]:
        return self.kernel.typical(x, 1.0)


class Weighted(Derived):
    """`f(x) k(x, z) f(z)`, where `function` takes rows (N, n) and gives a number for each.

    >>> from sysid_nn.kernels import Constant
    >>> Weighted(Constant(1.0), lambda X: X[:, 0])([2], [3])
    array([[6.]])
    """

    function: Callable[[Array], Any]

    def trace(self, pairs: Pairs) -> Traced:
        inner, pull = self.kernel.trace(pairs)
        factor = pairs.mapped(lambda rows: called(self.function, rows, 1)).dot()
        return factor * inner, lambda weights: pull(weights * factor)

    def typical(self, x: Array, variance: float) -> list[float]:
        return self.kernel.typical(x, variance / (np.mean(called(self.function, x, 1) ** 2) or 1))


class _OnFeatures(Derived):
    def _features(self, rows: Array) -> Array:
        raise NotImplementedError

    def trace(self, pairs: Pairs) -> Traced:
        return self.kernel.trace(pairs.mapped(self._features))

    def typical(self, x: Array, variance: float) -> list[float]:
        return self.kernel.typical(self._features(x), variance)


class Warped(_OnFeatures):
    """`k(phi(x), phi(z))`, where `function` takes rows (N, n) and gives rows of features.

    >>> from sysid_nn.kernels import Linear
    >>> Warped(Linear(), np.square)([2], [3])
    array([[36.]])
    """

    function: Callable[[Array], Any]

    def _features(self, rows: Array) -> Array:
        return called(self.function, rows)


class OnColumns(_OnFeatures, stored_type="on-columns-kernel"):
    """`k(x[columns], z[columns])`, with columns by position from 0.

    >>> from sysid_nn.kernels import Linear
    >>> OnColumns(Linear(), [1])([[1, 2]], [[3, 4]])
    array([[8.]])
    """

    columns: Any

    def __post_init__(self) -> None:
        given = np.array(self.columns, dtype=object).ravel()
        self._set("columns", tuple(whole_number("A column's position", k) for k in given))
        super().__post_init__()

    def _features(self, rows: Array) -> Array:
        if not self.columns or max(self.columns) >= rows.shape[1]:
            raise SettingError(
                f"columns is {shown(self.columns)}. Choose from 0 to {rows.shape[1] - 1}."
            )
        return rows[:, self.columns]


class Bilinear(Kernel, stored_type="bilinear-kernel"):
    """`variance x'Az`, for a symmetric positive semi-definite `matrix` A.

    >>> Bilinear([[2, 1], [1, 2]])([[1, 0]], [[0, 1]])
    array([[1.]])
    """

    matrix: Any
    variance: Any = 1.0
    _hypers = ("variance",)

    def __post_init__(self) -> None:
        matrix = as_columns(self.matrix, "matrix")
        if matrix.shape != matrix.T.shape or not matrix.size or not GramCheck.of(matrix).valid:
            raise SettingError("matrix must be square, symmetric and positive semi-definite.")
        self._set("matrix", matrix)
        super().__post_init__()

    def trace(self, pairs: Pairs) -> Traced:
        if pairs.x.shape[1] != len(self.matrix):
            raise SettingError(f"matrix must have a row for each of the {pairs.x.shape[1]} inputs.")
        left = self._value("variance")[0] * pairs.x @ self.matrix
        values = np.sum(left * pairs.x, axis=1) if pairs.z is None else left @ pairs.z.T
        return values, lambda weights: [np.vdot(weights, values)]

    def typical(self, x: Array, variance: float) -> list[float]:
        return [variance / (replace(self, variance=1.0).at(Pairs(x)).mean() or 1.0)]


class Custom(Kernel):
    """`variance function(X, Z)`, a matrix with a row for each row of X and a column for each of Z.

    If `length` is given, X and Z are divided by it first, and it is tuned like any other.

    >>> brownian = Custom(lambda X, Z: np.minimum(X, Z.T))
    >>> brownian([1, 2]).tolist()
    [[1.0, 1.0], [1.0, 2.0]]
    """

    function: Callable[[Array, Array], Any]
    variance: Any = 1.0
    length: Any = None

    @property
    def _hypers(self) -> tuple[str, ...]:  # type: ignore[override]
        return ("variance",) if self.length is None else ("variance", "length")

    def trace(self, pairs: Pairs) -> Traced:
        variance = self._value("variance")[0]
        lengths = np.ones(1) if self.length is None else self._value("length")
        if len(lengths) not in (1, pairs.x.shape[1]):
            raise SettingError(f"Give one length, or one for each of {pairs.x.shape[1]} input(s).")

        def at(lengths: Array) -> Array:
            x, z, _ = pairs.mapped(lambda rows: rows / lengths)
            if z is not None:
                return variance * self._table(x, z)
            blocks = np.array_split(x, 1 + len(x) // 64)
            return variance * np.concatenate([np.diag(self._table(b, b)) for b in blocks])

        def pull(weights: Array) -> list[Any]:
            moves: Any = [] if self.length is None else np.exp(_STEP * np.eye(len(lengths)))
            changes = (at(lengths * move) - at(lengths / move) for move in moves)
            return [np.vdot(weights, values), *(np.vdot(weights, c) / (2 * _STEP) for c in changes)]

        values = at(lengths)
        return values, pull

    def typical(self, x: Array, variance: float) -> list[float]:
        return [variance, *([] if self.length is None else self._value("length"))]

    def _table(self, x: Array, z: Array) -> Array:
        return called(lambda rows: _callable(self.function)(rows, z), x, len(z))


class GramCheck(NamedTuple):
    """A Gram matrix's asymmetry and smallest eigenvalue, each relative to its largest entry."""

    asymmetry: float
    smallest_eigenvalue: float
    valid: bool

    @classmethod
    def of(cls, gram: Array) -> "GramCheck":
        """Judge a square matrix."""
        if not np.isfinite(gram).all():
            return cls(np.inf, -np.inf, False)
        gram = gram / (np.abs(gram).max(initial=0.0) or 1.0)
        asymmetry = float(np.abs(gram - gram.T).max(initial=0.0))
        smallest = float(np.linalg.eigvalsh((gram + gram.T) / 2).min(initial=np.inf))
        return cls(asymmetry, smallest, asymmetry < _ROUNDING and smallest > -_ROUNDING)

    def __bool__(self) -> bool:
        return self.valid


def check(kernel: Kernel | Callable[[Array, Array], Any], X: Any) -> GramCheck:
    """Test that a kernel's matrix on up to 500 rows of X is symmetric and positive semi-definite.

    Failing proves that it is no covariance; passing shows only that it is one on these rows.

    >>> check(lambda X, Z: np.abs(X - Z.T), [0, 1, 2]).valid
    False
    """
    rows = as_columns(X, "X")
    kernel = kernel if isinstance(kernel, Kernel) else Custom(kernel)
    return GramCheck.of(kernel(rows[:: 1 + len(rows) // (_MOST_CHECKED + 1)]))


def called(function: Callable[[Array], Any], rows: Array, width: int | None = None) -> Array:
    """Return a user's function of rows, as a finite table with as many rows."""
    table = as_columns(_callable(function)(rows), "Your function's result")
    if len(table) != len(rows) or width not in (None, table.shape[1]) or np.isnan(table).any():
        raise SettingError(
            f"Your function gave shape {table.shape} for {len(rows)} rows. It must give "
            f"{len(rows)} rows{'' if width is None else f' of {width} number(s)'}, with no NaN."
        )
    return table


def _callable(function: Any) -> Any:
    if not callable(function):
        raise SettingError(f"function must be a Python function, but it is {function!r}.")
    return function
