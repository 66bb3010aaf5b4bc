"""The radial basis function net."""

from typing import Literal

import numpy as np

from sysid_nn.arrays import Array
from sysid_nn.errors import one_of, positive_number
from sysid_nn.nets.net import Start, some_rows
from sysid_nn.nets.radial import (
    Radial,
    nearest_distances,
    squared_distances,
    weighted_means,
)


class RBF(Radial, stored_type="rbf"):
    """`output @ g`, with Gaussian units `g[k] = exp(-sum(((x - centres[k]) / widths[k])²) / 2)`.

    It starts from k-means centres, each as wide as the distance to its nearest neighbour, with
    output weights by `ridge` regression. `refine` says what follows: "all" trains every weight
    with the estimator's method, "ratsch" is Rätsch's conjugate gradients on centres and widths
    with the output weights solved at each step, and "none" keeps the start.

    >>> RBF(15, refine="ratsch")
    RBF(15, refine='ratsch')
    """

    refine: Literal["all", "ratsch", "none"] = "all"
    ridge: float = 1e-3

    def __post_init__(self) -> None:
        super().__post_init__()
        one_of("refine", self.refine, ("all", "ratsch", "none"))
        self._set("ridge", positive_number("ridge", self.ridge))

    @property
    def finished_by_start(self) -> bool:
        return self.refine != "all"

    def start(self, x: Array, y: Array, rng: np.random.Generator) -> Start:
        x, y = some_rows(rng, 5000 if self.refine == "all" else 50_000, x, y)
        centres = k_means(x, self.units, rng)
        shape = np.append(centres, np.log(nearest_distances(centres)))
        if self.refine == "ratsch":
            from scipy.optimize import minimize

            options = {"maxiter": 300, "gtol": 1e-7}
            shape = minimize(ratsch_cost, shape, (x, y, self.ridge), "CG", True, options=options).x
        centres, widths = (
            shape[: centres.size].reshape(centres.shape),
            np.exp(shape[centres.size :]),
        )
        units = np.exp(-0.5 * squared_distances(x, centres) / widths**2)
        outer, offset = _ridge_fit(units, y, self.ridge)
        return self._start_at(centres, widths, outer.T, normalised=False)._replace(offset=offset)


def k_means(x: Array, count: int, rng: np.random.Generator) -> Array:
    """Return `count` centres by Lloyd's iteration, each seeded far from those before it."""
    centres: Array = np.empty((count, x.shape[1]))
    nearest = np.full(len(x), 1e6)
    for centre in centres:
        centre[:] = x[rng.choice(len(x), p=nearest / nearest.sum())]
        nearest = np.minimum(nearest, np.square(x - centre).sum(axis=1) + 1e-12)
    for _ in range(30):
        members = squared_distances(x, centres).argmin(axis=1)[:, None] == np.arange(count)
        previous, centres = centres, weighted_means(x, 1.0 * members, centres)
        if np.array_equal(previous, centres):
            break
    return centres


def ratsch_cost(shape: Array, x: Array, y: Array, ridge: float) -> tuple[float, Array]:
    """Return the mean penalised error at the best output weights, and its gradient in `shape`.

    That is the centres, then the widths' logarithms. The output weights are at their optimum, so
    their own change adds nothing to the gradient.
    """
    count = len(shape) // (x.shape[1] + 1)
    centres, sharpness = (
        shape[:-count].reshape(count, -1),
        np.exp(-2 * shape[-count:].clip(-20, 20)),
    )
    reach = squared_distances(x, centres) * sharpness
    units = np.exp(-0.5 * reach)
    outer, offset = _ridge_fit(units, y, ridge)
    error = units @ outer + offset - y
    pull = units * (error @ outer.T)
    on_centres = (pull.T @ x - pull.sum(axis=0)[:, None] * centres) * sharpness[:, None]
    cost = 0.5 * (np.sum(error**2) + ridge * np.sum(outer**2))
    return float(cost) / len(x), np.append(on_centres, (pull * reach).sum(axis=0)) / len(x)


def _ridge_fit(units: Array, y: Array, ridge: float) -> tuple[Array, Array]:
    centred = units - units.mean(axis=0)
    outer = np.linalg.solve(centred.T @ centred + ridge * np.eye(units.shape[1]), centred.T @ y)
    return outer, y.mean(axis=0) - units.mean(axis=0) @ outer
