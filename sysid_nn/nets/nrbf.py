"""The normalised radial basis function net."""

import numpy as np

from sysid_nn.arrays import Array
from sysid_nn.nets.net import Start, some_rows
from sysid_nn.nets.radial import (
    Radial,
    nearest_distances,
    squared_distances,
    weighted_means,
)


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
