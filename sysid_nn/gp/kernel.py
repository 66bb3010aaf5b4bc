"""What every kernel shares: its hyperparameters, and the sums and products of kernels."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from numbers import Real
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np

from sysid_nn.base.arrays import Array, as_columns
from sysid_nn.base.immutable import Immutable
from sysid_nn.errors import (
    MOST_VALUES,
    DataError,
    SettingError,
    positive_number,
    whole_number,
    within_limit,
)

type Numbers = float | tuple[float, ...]
# A kernel's values (or one number for all), and a function that takes a weight for each value and
# returns the gradient of their weighted sum in the logarithms of the hyperparameters.
type Traced = tuple[Any, Callable[[Array], list[Any]]]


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


class Pairs(NamedTuple):
    """Each row of `x` with each row of `z`; or, if `z` is None, each row with itself.

    Only in a `noisy` pair of a row with itself are the two the same measurement.
    """

    x: Array
    z: Array | None = None
    noisy: bool = False

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of a kernel's values."""
        return (len(self.x),) if self.z is None else (len(self.x), len(self.z))

    def mapped(self, function: Callable[[Array], Array]) -> Pairs:
        """Return the pairs of a function of the rows."""
        return Pairs(function(self.x), None if self.z is None else function(self.z), self.noisy)

    def dot(self) -> Array:
        """Return each pair's inner product."""
        return np.square(self.x).sum(axis=1) if self.z is None else self.x @ self.z.T


class Kernel(Immutable):
    """A covariance function. Kernels compose with `+`, `*` and `**`.

    A subclass names its `_hypers`, and gives `trace` and perhaps `typical`. Hyperparameters are
    ordered as in `_hypers`, followed by those of each field that is a kernel.
    """

    _hypers: ClassVar[tuple[str, ...]] = ()
    # NumPy's scalars then leave `c * kernel` to us.
    __array_ufunc__ = None

    def __post_init__(self) -> None:
        for name in self._hypers:
            self._set(name, checked(name, getattr(self, name)))
        super().__post_init__()

    def trace(self, pairs: Pairs) -> Traced:
        """Return the values at these pairs, and their gradient on demand."""
        raise NotImplementedError

    def typical(self, x: Array, variance: float) -> list[float]:
        """Return hyperparameters that suit rows `x` and outputs of this variance."""
        own = [variance if name == "variance" else self._value(name)[0] for name in self._hypers]
        return own + [v for part in self._parts.values() for v in part.typical(x, variance)]

    def __call__(self, X: Any, Z: Any = None) -> Array:
        """Return the matrix `k(X[i], Z[j])`. Without `Z` it is X's own, with any white noise."""
        x = _rows(X)
        z = x if Z is None else _rows(Z)
        if x.shape[1] != z.shape[1]:
            raise DataError(f"X has {x.shape[1]} column(s) but Z has {z.shape[1]}. Give the same.")
        within_limit(len(x) * len(z), 10 * MOST_VALUES, "values", "Give fewer rows")
        matrix = np.array(self.at(Pairs(x, z)))
        if Z is None:
            np.fill_diagonal(matrix, self.at(Pairs(x, noisy=True)))
        return matrix

    def at(self, pairs: Pairs) -> Array:
        """Return the values at these pairs; read-only."""
        return np.broadcast_to(self.trace(pairs)[0], pairs.shape)

    def gradient(self, pairs: Pairs, weights: Array) -> Array:
        """Return the slopes of `sum(weights * values)` in the log hyperparameters."""
        return np.array(self.trace(pairs)[1](weights))

    def sample(self, X: Any, count: int = 1, *, seed: int = 0) -> Array:
        """Return `count` functions from the zero-mean prior, as columns (N, count)."""
        return gaussian_draws(self(X), count, np.random.default_rng(whole_number("seed", seed)))

    @property
    def hyperparameters(self) -> list[tuple[str, Any]]:
        """The name and setting of each hyperparameter, in order."""
        return [(name, getattr(part, name)) for part in self.walk() for name in part._hypers]

    @property
    def limits(self) -> Array:
        """A row (value, low, high) for each number among the hyperparameters."""
        return np.vstack([np.zeros((0, 3)), *(limits_of(h) for _, h in self.hyperparameters)])

    def with_values(self, values: Array) -> Self:
        """Return the kernel with other numbers, in the order of `limits`."""
        return self._taking(iter(values))

    def frozen(self) -> Self:
        """Return the kernel with every hyperparameter fixed."""
        own = {name: getattr(self, name) for name in self._hypers}
        own = {name: fixed(h.value if isinstance(h, Hyper) else h) for name, h in own.items()}
        return replace(self, **own, **{name: part.frozen() for name, part in self._parts.items()})

    def walk(self) -> Iterator[Kernel]:
        """Yield this kernel and all those inside it."""
        yield self
        for part in self._parts.values():
            yield from part.walk()

    @property
    def _parts(self) -> dict[str, Kernel]:
        return {name: value for name, value in vars(self).items() if isinstance(value, Kernel)}

    def _value(self, name: str) -> Array:
        return values_of(getattr(self, name))

    def _taking(self, values: Iterator[float]) -> Self:
        own = {
            name: changed(getattr(self, name), np.array([next(values) for _ in self._value(name)]))
            for name in self._hypers
        }
        return replace(self, **own, **{k: part._taking(values) for k, part in self._parts.items()})

    def __add__(self, other: Kernel | float) -> Kernel:
        return Sum(self, other if isinstance(other, Kernel) else Constant(other))

    def __radd__(self, other: float) -> Kernel:
        return self + other if other else self

    def __mul__(self, other: Kernel | float) -> Kernel:
        own = getattr(self, "variance", None)
        if not isinstance(other, Kernel):
            factor = checked("A kernel's factor", other)
            if isinstance(own, float) and isinstance(factor, Real):
                return replace(self, variance=own * factor)  # type: ignore[call-arg]
            return Constant(factor) * self
        # A product has one size, so the second factor's would only duplicate the first's.
        size = getattr(other, "variance", None)
        if isinstance(size, float) and (isinstance(own, float) or (own is not None and size == 1)):
            other = replace(other, variance=fixed(size))  # type: ignore[call-arg]
        return Product(self, other)

    __rmul__ = __mul__

    def __pow__(self, exponent: int) -> Kernel:
        return PolynomialOf(self, (0.0,) * whole_number("A kernel's power", exponent, 1) + (1.0,))

    def __repr__(self) -> str:
        given = (
            shown(value) if isinstance(value, Kernel) else f"{name}={shown(value)}"
            for name, value in self.fields().items()
        )
        return f"{type(self).__name__}({', '.join(given)})"


class Constant(Kernel, stored_type="constant-kernel"):
    """`k = variance`: an unknown level.

    >>> Constant(2.0)([0, 1]).tolist()
    [[2.0, 2.0], [2.0, 2.0]]
    """

    variance: Any = 1.0
    _hypers = ("variance",)

    def trace(self, pairs: Pairs) -> Traced:
        value = self._value("variance")[0]
        return value, lambda weights: [value * weights.sum()]


class White(Kernel, stored_type="white-kernel"):
    """`k = variance` between a measurement and itself, and otherwise 0: measurement noise.

    >>> White(0.5)([3, 3]).tolist()
    [[0.5, 0.0], [0.0, 0.5]]
    """

    variance: Any = 1.0
    _hypers = ("variance",)

    def trace(self, pairs: Pairs) -> Traced:
        value = self._value("variance")[0] * pairs.noisy
        return value, lambda weights: [value * weights.sum() if value else 0.0]

    def typical(self, x: Array, variance: float) -> list[float]:
        return [0.1 * variance]


class Sum(Kernel, stored_type="sum-kernel"):
    """`k1 + k2`: the sum of two independent functions."""

    first: Kernel
    second: Kernel

    def trace(self, pairs: Pairs) -> Traced:
        (a, pull_a), (b, pull_b) = self.first.trace(pairs), self.second.trace(pairs)
        total = a if np.ndim(b) == 0 and b == 0 else a + b
        return total, lambda weights: pull_a(weights) + pull_b(weights)

    def __repr__(self) -> str:
        return f"{self.first} + {self.second}"


class Product(Kernel, stored_type="product-kernel"):
    """`k1 k2`: one function modulated by another."""

    first: Kernel
    second: Kernel

    def trace(self, pairs: Pairs) -> Traced:
        (a, pull_a), (b, pull_b) = self.first.trace(pairs), self.second.trace(pairs)
        return a * b, lambda weights: pull_a(weights * b) + pull_b(weights * a)

    def typical(self, x: Array, variance: float) -> list[float]:
        return self.first.typical(x, variance) + self.second.typical(x, 1.0)

    def __repr__(self) -> str:
        return " * ".join(f"({k})" if isinstance(k, Sum) else f"{k}" for k in self._parts.values())


class Derived(Kernel):
    """A kernel made from one other."""

    kernel: Kernel

    def __post_init__(self) -> None:
        check_kernel(self.kernel)
        super().__post_init__()


class PolynomialOf(Derived, stored_type="polynomial-of-kernel"):
    """`c0 + c1 k + c2 k² + ..`, with non-negative coefficients.

    >>> PolynomialOf(Constant(2.0), [1, 0, 3])([0]).tolist()
    [[13.0]]
    """

    coefficients: Any

    def __post_init__(self) -> None:
        given = np.array(self.coefficients, dtype=object).ravel()
        numbers = (positive_number("A coefficient", c, or_zero=True) for c in given)
        self._set("coefficients", tuple(numbers) or (0.0,))
        super().__post_init__()

    def trace(self, pairs: Pairs) -> Traced:
        inner, pull = self.kernel.trace(pairs)
        polynomial = np.polynomial.Polynomial(self.coefficients)
        return polynomial(inner), lambda weights: pull(weights * polynomial.deriv()(inner))

    def typical(self, x: Array, variance: float) -> list[float]:
        return self.kernel.typical(x, variance ** (1 / max(len(self.coefficients) - 1, 1)))


def check_kernel(kernel: object) -> None:
    """Refuse what is no kernel."""
    if not isinstance(kernel, Kernel):
        raise SettingError(
            f"Expected a kernel, but got {shown(kernel)}. Make one from sn.kernels, such as "
            "sn.kernels.Matern(), or wrap your own function in sn.kernels.Custom."
        )


def gaussian_draws(covariance: Array, count: int, rng: np.random.Generator) -> Array:
    """Return columns of zero-mean draws; the covariance may be singular."""
    count = whole_number("count", count, 1)
    within_limit(count * len(covariance), MOST_VALUES, "values", "Lower count")
    sizes, directions = np.linalg.eigh(covariance)
    normal = rng.normal(size=(count, len(sizes))).T
    # The symmetric root does not depend on the signs that LAPACK gives the directions.
    return (directions * np.sqrt(np.maximum(sizes, 0.0))) @ (directions.T @ normal)


def _rows(table: Any) -> Array:
    rows = as_columns(table, "X")
    if np.isnan(rows).any():
        raise DataError("A kernel cannot take a missing value. Leave out the rows that have one.")
    return rows
