"""The polynomial model `A y = (B / F) u + (C / D) e`, and how it runs."""

from collections.abc import Callable
from typing import Any

import numpy as np

from sysid_nn.base.arrays import Array, Indices
from sysid_nn.base.immutable import stored_as
from sysid_nn.core.structure import Parameters, carried_over
from sysid_nn.data.experiments import Signature
from sysid_nn.errors import MOST_UNKNOWNS, within_limit
from sysid_nn.linear.model import LinearModel, safe_digits, uncertain_terms
from sysid_nn.linear.realization import Realization


class PolynomialModel(LinearModel, kw_only=True, stored_type="polynomial"):
    """`A(q) y = (B(q) / F(q)) u + (C(q) / D(q)) e`, in deviations from `u0` and `y0`.

    The last axis of each array holds the coefficients of 1, q^-1, q^-2.., in physical units, and
    B's leading zeros are the delay. `a` is (ny, ny, .), `b` and `f` (ny, nu, .), `c` and `d`
    (ny, .). The capitals give the same, as plain vectors for one input and one output.

    `estimated` says where `parameters` lie among the entries of a, b, c, d and f, end to end. By
    default they are all coefficients but the zeros and the leading ones.
    """

    structure: str = stored_as("title")
    a: Array
    b: Array
    c: Array
    d: Array
    f: Array
    estimated: Indices = stored_as("parameter_positions", default=None)

    def __post_init__(self) -> None:
        if self.estimated is None:
            free = {letter: getattr(self, letter).copy() for letter in "abcdf"}
            for letter in "acdf":
                free[letter][..., 0] = 0.0
            self._set("estimated", np.flatnonzero(Parameters(free).values))
        super().__post_init__()

    @classmethod
    def from_fit(
        cls,
        signature: Signature,
        polynomials_at: Callable[[Array], dict[str, Array]],
        unknowns: Array,
        covariance: Array,
        **fields: Any,
    ) -> PolynomialModel:
        """Build the model whose polynomials between scaled signals a fit's `unknowns` give."""

        def arrays_at(x: Array) -> dict[str, Any]:
            return in_units(signature, **polynomials_at(x))

        fields["estimated"], fields["covariance"] = carried_over(covariance, arrays_at)
        return cls(signature=signature, **arrays_at(unknowns), **fields)

    @property
    def _parameters(self) -> Parameters:
        return Parameters({letter: getattr(self, letter) for letter in "abcdf"}, self.estimated)

    @property
    def name(self) -> str:
        return self.structure

    A = property(lambda self: self._plain(self.a), doc="The output polynomial.")
    B = property(lambda self: self._plain(self.b), doc="The input's numerator.")
    C = property(lambda self: self._plain(self.c), doc="The noise's numerator.")
    D = property(lambda self: self._plain(self.d), doc="The noise's denominator.")
    F = property(lambda self: self._plain(self.f), doc="The input's denominator.")

    def _plain(self, polynomials: Array) -> Array:
        return polynomials.ravel() if self.b.shape[:2] in ((1, 1), (1, 0)) else polynomials

    def _entry_name(self, letter: str, index: tuple[int, ...]) -> str:
        sources = {"a": self.outputs, "b": self.inputs, "f": self.inputs}.get(letter)
        return (
            f"{letter}{index[-1]}{self._path_name(index[0], sources[index[1]] if sources else '')}"
        )

    def _realize(self, dt: float, predictor: bool) -> Realization:
        on_a, on_b = _unit_factors(self.signature)
        a, b = self.a / on_a, self.b / on_b
        ny, nu = b.shape[:2]
        paths = [[(j, b[i, j], self.f[i, j]) for j in range(nu)] for i in range(ny)]
        noisy = predictor and max(a.shape[2], self.c.shape[1], self.d.shape[1]) > 1
        if noisy:
            for i in range(ny):
                paths[i].append((nu + i, self.c[i], self.d[i]))
        step, output = _observer_form(a, paths, nu + noisy * ny)
        nx = len(step)
        gain = step[:, nx + nu :] if noisy else None
        return Realization(
            step[:, :nx], step[:, nx : nx + nu], output[:, :nx], output[:, nx : nx + nu], gain
        )

    def _describe(self) -> list[str]:
        has = {
            letter: getattr(self, letter.lower()).shape[-1] > 1
            or (letter == "B" and self.b.size > 0)
            for letter in "ABCDF"
        }
        plant = "[B(q) / F(q)] u + " if has["F"] else "B(q) u + " if has["B"] else ""
        noise = "[C(q) / D(q)] e" if has["D"] else "C(q) e" if has["C"] else "e"
        lines = [f"{'A(q) ' * has['A']}y = {plant}{noise}"]
        errors = self._errors
        for letter in filter(has.get, "ABCDF"):
            polynomials = getattr(self, letter.lower())
            axes = (self.outputs, self.outputs if letter == "A" else self.inputs)
            for index in np.ndindex(polynomials.shape[:-1]):
                names = ", ".join(axis[k] for axis, k in zip(axes, index, strict=False))
                where = f"[{names}]" if polynomials[..., 0].size > 1 else ""
                powers = ["", *(f"q^-{k}" for k in range(1, polynomials.shape[-1]))]
                digits = safe_digits(polynomials[index]) if letter in "ADF" else 6
                spread = errors[letter.lower()][index]
                shown = uncertain_terms(polynomials[index], spread, powers, digits)
                lines.append(f"{letter}{where}(q) = {shown}")
        return lines + self._describe_operating_point()


def in_units(signature: Signature, b: Array, **others: Array) -> dict[str, Any]:
    """Return polynomials between scaled signals in physical units; one that is left out is 1."""
    (ny, nu), (on_a, on_b) = b.shape[:2], _unit_factors(signature)
    a, one = others.get("a", np.eye(ny)[..., None]), np.ones((ny, 1))
    unitless = {"c": one, "d": one, "f": np.ones((ny, nu, 1))}
    return {"a": a * on_a, "b": b * on_b} | {k: others.get(k, unitless[k]) for k in unitless}


def realization_of(a: Array, b: Array) -> Realization:
    """Return a realization of `A y = B u`."""
    one: Array = np.ones(1)
    paths = [[(j, top, one) for j, top in enumerate(row)] for row in b]
    step, output = _observer_form(a, paths, b.shape[1])
    return Realization(*np.hsplit(step, [len(step)]), *np.hsplit(output, [len(step)]))


def _unit_factors(signature: Signature) -> tuple[Array, Array]:
    """Return what turns scaled A and B into physical ones."""
    y, u = signature.y_scale.spread, signature.u_scale.spread
    return np.divide.outer(y, y)[..., None], np.divide.outer(y, u)[..., None]


def _degree(polynomial: Array) -> int:
    return int(np.flatnonzero(polynomial).max(initial=0))


def _observer_form(
    a: Array, paths: list[list[tuple[int, Array, Array]]], n_sources: int
) -> tuple[Array, Array]:
    """Return [A B] and [C D] for `a y = sum (numerator / denominator) source` on each output.

    Each output has a chain of states for `a` and the plain numerators, and each path with a
    denominator has a chain of its own.
    """
    ny = len(a)
    plain = [[(j, top) for j, top, bottom in row if not _degree(bottom)] for row in paths]
    rational = [(i, *path) for i, row in enumerate(paths) for path in row if _degree(path[2])]
    sizes = [max(map(_degree, [*a[i], *(top for _, top in plain[i])])) for i in range(ny)]
    sizes += [max(_degree(top), _degree(bottom)) for _, _, top, bottom in rational]
    firsts, nx = np.cumsum([0, *sizes]), sum(sizes)
    remedy = "Each sample of delay takes one, so resample the data at a lower rate"
    within_limit(nx, 2 * MOST_UNKNOWNS, "states", remedy)
    identity = np.eye(nx + n_sources)
    step, output = np.zeros((nx, nx + n_sources)), np.zeros((ny, nx + n_sources))

    def head(chain: int) -> Array:
        first, last = firsts[chain], firsts[chain + 1]
        step[first : max(last - 1, first)] += identity[first + 1 : last]
        return identity[first] if last > first else np.zeros(nx + n_sources)

    def feed(chain: int, polynomial: Array, signal: Array) -> None:
        tail = polynomial[1 : sizes[chain] + 1]
        step[firsts[chain] : firsts[chain] + len(tail)] += np.outer(tail, signal)

    for chain, (i, j, top, bottom) in enumerate(rational, start=ny):
        response = head(chain) + top[0] * identity[nx + j]
        feed(chain, top, identity[nx + j])
        feed(chain, -bottom, response)
        output[i] += response
    for i in range(ny):
        output[i] += head(i)
        for j, top in plain[i]:
            output[i] += top[0] * identity[nx + j]
            feed(i, top, identity[nx + j])
    for i, j in np.ndindex(ny, ny):
        feed(i, -a[i, j], output[j])
    return step, output
