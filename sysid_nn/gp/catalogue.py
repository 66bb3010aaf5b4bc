"""The standard kernels, valid ways to make one from another, and a user's own.

In their equations `r = |(x - z) / length|`. A `length` is one number for all inputs, or a list with
one for each.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from scipy.spatial.distance import cdist

from sysid_nn.base.arrays import Array, as_columns
from sysid_nn.errors import SettingError, one_of, whole_number
from sysid_nn.gp.kernel import Derived, Kernel, Pairs, Traced, shown

# Smaller covariances make no difference, except that their products are denormal and very slow.
_LEAST_EXPONENT = -100.0
_ROUNDING = 1e-9
_MOST_CHECKED = 500
_STEP = 1e-5


class _WithLengths(Kernel):
    length: Any = 1.0

    def lengths(self, n_inputs: int) -> Array:
        """Return the length of each input."""
        lengths = self._value("length")
        if len(lengths) not in (1, n_inputs):
            raise SettingError(
                f"{type(self).__name__} has {len(lengths)} lengths, but there are {n_inputs} "
                "input(s). Give one length, or one for each input."
            )
        return np.broadcast_to(lengths, n_inputs)

    def _pooled(self, by_input: Any) -> list[float]:
        """Return slopes by input as slopes by length."""
        return list(by_input) if len(self._value("length")) > 1 else [float(np.sum(by_input))]

    def _typical_lengths(self, sizes: Array) -> list[float]:
        """Return lengths at which rows with columns of these sizes lie about 1 apart."""
        sizes = np.where(sizes > 0, sizes, self.lengths(len(sizes)))
        if len(self._value("length")) > 1:
            return list(sizes * np.sqrt(len(sizes)))
        return [float(np.linalg.norm(sizes))]


class Stationary(_WithLengths):
    """A function of r² alone."""

    variance: Any = 1.0
    _hypers = ("length", "variance")

    def profile(self, squared: Array) -> tuple[Array, Callable[[], tuple[Array, ...]]]:
        """Return the values for unit variance, which may overwrite r², and their log's slopes.

        The slopes are in -r²/2, then in the log of each further hyperparameter.
        """
        raise NotImplementedError

    def trace(self, pairs: Pairs) -> Traced:
        variance, lengths = self._value("variance")[0], self.lengths(pairs.x.shape[1])
        if pairs.z is None:
            flat, further = [0.0] * len(self._value("length")), [0.0] * (len(self._hypers) - 2)
            return variance, lambda weights: [*flat, variance * weights.sum(), *further]
        origin = pairs.z[0] if len(pairs.z) else 0.0
        x, z = (pairs.x - origin) / lengths, (pairs.z - origin) / lengths
        values, slopes = self.profile(cdist(x, z, "sqeuclidean"))
        values *= variance

        def pull(weights: Array) -> list[Any]:
            weighted = weights * values
            radial, *further = slopes()
            on_pair = weighted * radial if np.ndim(radial) else weighted
            by_input = on_pair.sum(axis=1) @ x**2 + on_pair.sum(axis=0) @ z**2
            by_input -= 2 * np.sum(x * (on_pair @ z), axis=0)
            return [
                *self._pooled(by_input),
                weighted.sum(),
                *(np.vdot(weighted, s) for s in further),
            ]

        return values, pull

    def typical(self, x: Array, variance: float) -> list[float]:
        spreads = np.where(np.ptp(x, axis=0) > 0, x.std(axis=0), 0.0)
        return self._typical_lengths(spreads) + super().typical(x, variance)[1:]


class SquaredExponential(Stationary, stored_type="squared-exponential-kernel"):
    """`variance exp(-r²/2)`: a very smooth function.

    >>> SquaredExponential(length=2.0)([0], [2]).round(4)
    array([[0.6065]])
    """

    def profile(self, squared: Array) -> tuple[Array, Callable[[], tuple[Any, ...]]]:
        squared *= -0.5
        return _decay(squared), lambda: (1.0,)


class Matern(Stationary, stored_type="matern-kernel"):
    """`variance p(s) exp(-s)` with `s = sqrt(2 nu) r`: a function of limited smoothness.

    p is 1, `1 + s` or `1 + s + s²/3` for `nu` 0.5, 1.5 or 2.5.

    >>> Matern(nu=1.5)([0], [1]).round(4)
    array([[0.4834]])
    """

    nu: float = 2.5

    def __post_init__(self) -> None:
        one_of("nu", self.nu, (0.5, 1.5, 2.5))
        super().__post_init__()

    def profile(self, squared: Array) -> tuple[Array, Callable[[], tuple[Array, ...]]]:
        return _matern(squared, self.nu)


class Exponential(Stationary, stored_type="exponential-kernel"):
    """`variance exp(-r)`: a rough function, such as a first-order filter makes of white noise.

    >>> Exponential()([0], [1]).round(4)
    array([[0.3679]])
    """

    def profile(self, squared: Array) -> tuple[Array, Callable[[], tuple[Array, ...]]]:
        return _matern(squared, 0.5)


class RationalQuadratic(Stationary, stored_type="rational-quadratic-kernel"):
    """`variance (1 + r² / (2 alpha))^-alpha`: a mixture of many lengths.

    >>> RationalQuadratic(alpha=2.0)([0], [2])
    array([[0.25]])
    """

    alpha: Any = 1.0
    _hypers = ("length", "variance", "alpha")  # type: ignore[assignment]

    def profile(self, squared: Array) -> tuple[Array, Callable[[], tuple[Array, ...]]]:
        alpha = self._value("alpha")[0]
        excess = squared / (2 * alpha)
        log = np.log1p(excess)
        return _decay(-alpha * log), lambda: (
            1 / (1 + excess),
            alpha * (excess / (1 + excess) - log),
        )


class Periodic(_WithLengths, stored_type="periodic-kernel"):
    """`variance exp(-2 sum (sin(pi (x - z) / period) / length)²)`, summed over the inputs.

    >>> Periodic(period=3.0)([0], [6]).round(6)
    array([[1.]])
    """

    variance: Any = 1.0
    period: Any = 1.0
    _hypers = ("length", "variance", "period")

    def trace(self, pairs: Pairs) -> Traced:
        lengths, rate = self.lengths(pairs.x.shape[1]), np.pi / self._value("period")[0]
        # The angle-difference formulas take a sine for each row, not for each pair.
        origin = pairs.x[0] if len(pairs.x) else 0.0
        x = rate * (pairs.x - origin).T[:, :, None]
        z = x if pairs.z is None else rate * (pairs.z - origin).T[:, None, :]
        sines = np.sin(x) * np.cos(z) - np.cos(x) * np.sin(z)
        terms = 2 * np.square(sines / lengths[:, None, None])
        values = self._value("variance")[0] * _decay(-terms.sum(axis=0))

        def pull(weights: Array) -> list[float]:
            weighted = weights.reshape(values.shape) * values
            cosines = np.cos(x) * np.cos(z) + np.sin(x) * np.sin(z)
            on_period = np.tensordot(sines * cosines * (x - z), weighted) @ (4 / lengths**2)
            return [*self._pooled(2 * np.tensordot(terms, weighted)), weighted.sum(), on_period]

        return values.reshape(pairs.shape), pull

    def typical(self, x: Array, variance: float) -> list[float]:
        return [1.0] * len(self._value("length")) + super().typical(x, variance)[1:]


class _DotProduct(_WithLengths):
    def _dot(self, pairs: Pairs) -> Traced:
        """Return `sum x z / length²`."""
        lengths = self.lengths(pairs.x.shape[1])
        scaled = pairs.mapped(lambda rows: rows / lengths)

        def pull(weights: Array) -> list[float]:
            partner = weights[:, None] * scaled.x if scaled.z is None else weights @ scaled.z
            return self._pooled(-2 * np.sum(scaled.x * partner, axis=0))

        return scaled.dot(), pull


class Linear(_DotProduct, stored_type="linear-kernel"):
    """`sum x z / length²`: a plane through the origin, with slopes of about 1 / length.

    >>> Linear()([[1, 2]], [[3, 4]])
    array([[11.]])
    """

    _hypers = ("length",)

    def trace(self, pairs: Pairs) -> Traced:
        return self._dot(pairs)

    def typical(self, x: Array, variance: float) -> list[float]:
        sizes = self._typical_lengths(np.sqrt(np.mean(x**2, axis=0)))
        return [size / np.sqrt(variance) for size in sizes]


class Polynomial(_DotProduct, kw_only=True, stored_type="polynomial-kernel"):
    """`(sum x z / length² + offset)^degree`: a polynomial of the inputs.

    >>> Polynomial(degree=2)([[1, 2]], [[3, 4]])
    array([[144.]])
    """

    degree: int = 2
    offset: Any = 1.0
    _hypers = ("length", "offset")

    def __post_init__(self) -> None:
        self._set("degree", whole_number("degree", self.degree, 1))
        super().__post_init__()

    def trace(self, pairs: Pairs) -> Traced:
        (dot, pull_dot), offset = self._dot(pairs), self._value("offset")[0]

        def pull(weights: Array) -> list[float]:
            inner = weights * self.degree * (dot + offset) ** (self.degree - 1)
            return [*pull_dot(inner), offset * inner.sum()]

        return (dot + offset) ** self.degree, pull

    def typical(self, x: Array, variance: float) -> list[float]:
        root = variance ** (1 / self.degree)
        sizes = self._typical_lengths(np.sqrt(np.mean(x**2, axis=0)))
        return [*(size / np.sqrt(root) for size in sizes), root]


def _decay(exponent: Array) -> Array:
    """Return the exponential, in place."""
    return np.exp(np.maximum(exponent, _LEAST_EXPONENT, out=exponent), out=exponent)


def _matern(squared: Array, nu: float) -> tuple[Array, Callable[[], tuple[Array, ...]]]:
    s = np.sqrt(2 * nu * squared)
    if nu == 0.5:
        return _decay(-s), lambda: (1 / np.where(s > 1e-9, s, np.inf),)
    if nu == 1.5:
        return (1 + s) * _decay(-s), lambda: (3 / (1 + s),)
    polynomial = 1 + s * (1 + s / 3)
    return polynomial * _decay(-s), lambda: (5 / 3 * (1 + s) / polynomial,)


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
    def of(cls, gram: Array) -> GramCheck:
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
