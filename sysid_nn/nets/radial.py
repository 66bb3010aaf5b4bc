"""`RBF` and `NRBF`: Gaussian units, each with a centre and a width.

The weights are the centres, a row a unit; the widths' logarithms; then a row for each output.
`fixed` is the number of units, and whether they are normalised.
"""

from typing import Any, Literal

import numpy as np

from sysid_nn.base.arrays import Array
from sysid_nn.data.experiments import Scale
from sysid_nn.errors import one_of, positive_number, whole_number
from sysid_nn.nets.net import Net, Start, some_rows


class Radial(Net):
    """Units `exp(-sum(((x - centres[k]) / widths[k])²) / 2)`, round in standardised inputs."""

    units: int = 10

    def __post_init__(self) -> None:
        self._set("units", whole_number("units", self.units, 1))

    def formula(self, x: Any, weights: Any, fixed: Array) -> Any:
        centres, log_widths, outer = self._parts(weights, len(x))
        exponents = np.square(x - centres).sum(axis=1) * (-0.5 * np.exp(-2 * log_widths))
        if not fixed[1]:
            return outer @ np.exp(exponents)
        # Measured from the nearest unit, the sum cannot underflow far from all centres.
        units = np.exp(exponents - exponents.max())
        return outer @ units / units.sum()

    def _parts(self, weights: Array, n_inputs: int) -> tuple[Array, Array, Array]:
        centres, log_widths, outer = np.split(weights, self.units * (n_inputs + np.arange(2)))
        return centres.reshape(self.units, -1), log_widths, outer.reshape(-1, self.units)

    def size(self, n_inputs: int, n_outputs: int) -> int:
        return self.units * (n_inputs + 1 + n_outputs)

    def physical(self, weights: Array, fixed: Array, x: Scale, y_spread: Array) -> dict[str, Any]:
        centres, log_widths, outer = self._parts(weights, len(x.centre))
        widths = np.outer(np.exp(log_widths), x.spread)
        return {"centres": x.undo(centres), "widths": widths, "output": outer * y_spread[:, None]}

    def _start_at(self, centres: Array, widths: Array, outer: Array, normalised: bool) -> Start:
        """Pack a start whose penalty holds the centres near theirs, and favours broad units."""
        inner = np.append(centres, np.log(widths))
        weights = np.append(inner, outer)
        broad = np.full(self.units, np.log(np.sqrt(centres.shape[1])))
        return Start(
            weights,
            np.arange(len(weights)) >= len(inner),
            np.array([self.units, normalised], dtype=float),
            anchor=np.concatenate([centres.ravel(), broad, np.zeros(outer.size)]),
            # A unit that is free to grow narrow fits a few samples, and misleads beside them.
            stiffness=np.repeat(
                [1.0, 1.0 if normalised else 5.0, 1.0], [centres.size, self.units, outer.size]
            ),
        )


def squared_distances(points: Array, centres: Array) -> Array:
    """Return the (points, centres) matrix of squared distances."""
    from scipy.spatial.distance import cdist

    return cdist(points, centres, "sqeuclidean")


def weighted_means(points: Array, memberships: Array, previous: Array) -> Array:
    """Return each cluster's mean; an empty cluster stays where it was."""
    sizes = memberships.sum(axis=0)[:, None]
    return np.where(sizes > 1e-12, memberships.T @ points / np.maximum(sizes, 1e-12), previous)


def nearest_distances(centres: Array) -> Array:
    """Return each centre's distance to the nearest one that is not on top of it; 1 if none."""
    distances = np.sqrt(squared_distances(centres, centres))
    nearest = np.where(distances > 1e-3, distances, np.inf).min(axis=1)
    return np.where(np.isfinite(nearest), nearest, 1.0)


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
    """Return `count` centres by Lloyd's iteration, each seeded far from those before it.

    SciPy's `kmeans2` would warn of each empty cluster, which a stepped input leaves as a rule.
    """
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


class NRBF(Radial, stored_type="nrbf"):
    """`output @ g / sum(g)`, with the Gaussian units of `RBF`; it levels off outside the data.

    It starts from a deterministic annealing of the free energy, on the points (x, y).

    >>> NRBF(12)
    NRBF(12)
    """

    def start(self, x: Array, y: Array, rng: np.random.Generator) -> Start:
        x, y = some_rows(rng, 1500, x, y)
        centres, levels = np.hsplit(anneal(np.hstack([x, y]), self.units, rng), [x.shape[1]])
        # One width for all, so that each unit rules the region nearest to it.
        widths = np.full(self.units, 1.5 * nearest_distances(centres).mean())
        return self._start_at(centres, widths, levels.T, normalised=True)


def anneal(points: Array, count: int, rng: np.random.Generator) -> Array:
    """Return cluster means under memberships `softmax(-beta distance²)`, as beta rises.

    All clusters start as one and split as it cools, until the memberships are nearly hard.
    """
    centres = np.tile(points.mean(axis=0), (count, 1))
    beta = 0.25 / max(points.var(axis=0).sum(), 1e-12)
    for _ in range(40):
        centres = centres + 0.02 / np.sqrt(beta) * rng.normal(size=centres.shape)
        for _ in range(4):
            energy = squared_distances(points, centres)
            memberships = np.exp(-np.minimum(beta * (energy - energy.min(axis=1)[:, None]), 60))
            memberships /= memberships.sum(axis=1)[:, None]
            centres = weighted_means(points, memberships, centres)
        if memberships.max(axis=1).mean() > 0.95:
            break
        beta *= 1.4
    return centres
