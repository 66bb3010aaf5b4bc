"""The polynomial net, whole or with a few selected terms."""

from collections import Counter
from collections.abc import Sequence
from itertools import combinations_with_replacement, product
from math import comb, prod
from typing import Any, Literal

import numpy as np

from sysid_nn.base.arrays import Array, Indices
from sysid_nn.base.formatting import terms as written
from sysid_nn.data.experiments import Scale
from sysid_nn.errors import whole_number
from sysid_nn.nets.net import Net, Start, some_rows

_LONGEST_EQUATION = 40


class Polynomial(Net, stored_type="polynomial-net"):
    """`output @ prod(x ** powers[k])`: the monomials up to `degree`, beside the linear term.

    `terms` keeps only that many beyond the linear ones, chosen by forward orthogonal least
    squares on the one-step error; "auto" stops where BIC does. The monomials are those of the
    centred inputs, so the equation in physical units may show lower powers too.

    >>> Polynomial(3, terms=5)
    Polynomial(3, terms=5)
    """

    degree: int = 2
    terms: int | Literal["auto"] | None = None

    with_linear_term = True

    def __post_init__(self) -> None:
        self._set("degree", whole_number("degree", self.degree, 1))
        if self.terms not in (None, "auto"):
            self._set("terms", whole_number("terms, unless it is 'auto',", self.terms, 1))

    def formula(self, x: Any, weights: Any, fixed: Array) -> Any:
        """`fixed` is the degree, then each term's factors; factor `len(x)` is the number 1."""
        factors = fixed[1:].astype(int).reshape(-1, self.degree)
        return (
            weights.reshape(-1, len(factors)) @ np.append(x, 1.0)[factors].prod(axis=1)
            if len(factors)
            else 0.0
        )

    def size(self, n_inputs: int, n_outputs: int) -> int:
        count = comb(n_inputs + self.degree, self.degree) - n_inputs - 1
        return count * (n_outputs if self.terms is None else 1)

    def start(self, x: Array, y: Array, rng: np.random.Generator) -> Start:
        n = x.shape[1]
        every = combinations_with_replacement(range(n + 1), self.degree)
        factors = np.array([term for term in every if term.count(n) < self.degree - 1], dtype=int)
        factors = factors.reshape(-1, self.degree)
        factors = factors[np.argsort((factors < n).sum(axis=1), kind="stable")]
        if self.terms is not None:
            x, y = some_rows(rng, 10_000_000 // (len(factors) + 100), x, y)
            factors = factors[_forward_selection(x, y, factors, self.terms)]
        weights = np.zeros(y.shape[1] * len(factors))
        return Start(weights, np.ones(len(weights), bool), np.append(float(self.degree), factors))

    def physical(self, weights: Array, fixed: Array, x: Scale, y_spread: Array) -> dict[str, Any]:
        n, factors = len(x.centre), fixed[1:].astype(int).reshape(-1, self.degree)
        expanded: dict[tuple[int, ...], Array] = {}
        for term, gains in zip(factors, weights.reshape(len(y_spread), -1).T, strict=True):
            exponents = Counter(term[term < n].tolist())
            for kept in product(*(range(power + 1) for power in exponents.values())):
                parts = list(zip(exponents.items(), kept, strict=True))
                share = prod(
                    comb(p, k) * (-x.centre[j]) ** (p - k) / x.spread[j] ** p for (j, p), k in parts
                )
                key = tuple(sorted(j for (j, _), k in parts for _ in range(k)))
                expanded[key] = expanded.get(key, 0.0) + share * gains * y_spread
        keys = sorted(expanded, key=lambda key: (len(key), key))
        return {
            "powers": np.array([[key.count(j) for j in range(n)] for key in keys], int).reshape(
                -1, n
            ),
            "output": np.array([expanded[key] for key in keys]).reshape(-1, len(y_spread)).T,
        }

    def equations(
        self,
        weights: dict[str, Any],
        x: Scale,
        inputs: Sequence[str],
        selected: Indices,
        outputs: Sequence[str],
    ) -> list[str]:
        powers = np.zeros((len(weights["powers"]), len(inputs)), dtype=int)
        powers[:, selected] = weights["powers"]
        powers = np.vstack([np.zeros(len(inputs), int), np.eye(len(inputs), dtype=int), powers])
        gains = np.column_stack([weights["offset"], weights["linear"], weights["output"]])
        distinct, first, which = np.unique(powers, axis=0, return_index=True, return_inverse=True)
        if len(distinct) > _LONGEST_EQUATION:
            return []
        order = np.argsort(first)
        merged = gains @ (which.reshape(-1, 1) == order)
        sizes = np.abs(merged) * np.prod(np.hypot(x.centre, x.spread) ** distinct[order], axis=1)
        symbols = [
            " ".join(
                f"{name}^{p}" if p > 1 else name for name, p in zip(inputs, row, strict=True) if p
            )
            for row in distinct[order]
        ]
        return [
            f"{name} = {written(np.where(size > 1e-8 * size.max(), row, 0.0), symbols)}"
            for name, row, size in zip(outputs, merged, sizes, strict=True)
        ]


def _forward_selection(x: Array, y: Array, factors: Indices, wanted: int | str) -> list[int]:
    """Return the terms that, each in its turn, explain most of what the others have left."""
    padded = np.column_stack([x, np.ones(len(x))])
    pool = np.ones((len(x), len(factors)))
    for column in factors.T:
        pool *= padded[:, column]
    floor, exact = 1e-10 * np.square(pool).sum(axis=0), 1e-24 * y.size
    pool, left = (
        table - padded @ np.linalg.lstsq(padded, table, rcond=1e-10)[0] for table in (pool, y)
    )
    chosen: list[int] = []
    while len(chosen) < (wanted if isinstance(wanted, int) else len(x) // 4):
        energy, unexplained = np.einsum("ij,ij->j", pool, pool), np.sum(left**2)
        gain = np.square(left.T @ pool).sum(axis=0) / np.where(energy > floor, energy, np.inf)
        # BIC, with a toll for having searched the pool.
        toll = (y.shape[1] * np.log(len(x)) + 2 * np.log(len(gain) + 1)) / y.size
        if unexplained < exact or gain.max(initial=0.0) <= unexplained * toll * (wanted == "auto"):
            break
        chosen.append(int(gain.argmax()))
        direction = pool[:, chosen[-1]] / np.sqrt(energy[chosen[-1]])
        pool, left = (table - np.outer(direction, direction @ table) for table in (pool, left))
    return sorted(chosen)
