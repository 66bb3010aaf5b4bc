"""Where a model's parameters lie among its arrays, and how a fit's unknowns map onto them."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from sysid_nn.base.arrays import Array, Indices


class Parameters(NamedTuple):
    """A model's `arrays` by name, and the parameters' `positions` among their entries, end to end.

    >>> gains = Parameters({"a": np.array([1.0, -0.5]), "b": np.array([0.0, 2.0])}, [1, 3])
    >>> gains.values, gains.placed(np.array([7.0, 8.0]))
    (array([-0.5,  2. ]), {'a': array([1., 7.]), 'b': array([0., 8.])})
    """

    arrays: Mapping[str, Array]
    positions: Indices | slice = slice(None)

    @property
    def values(self) -> Array:
        """The parameters in turn."""
        return np.concatenate([array.ravel() for array in self.arrays.values()])[self.positions]

    def placed(self, values: Array, elsewhere: float | None = None) -> dict[str, Array]:
        """Return the arrays with other values; every other entry stays, or becomes `elsewhere`."""
        entries, arrays = Parameters(self.arrays).values, {}
        if elsewhere is not None:
            entries[:] = elsewhere
        entries[self.positions] = values
        for name, array in self.arrays.items():
            own, entries = entries[: array.size], entries[array.size :]
            arrays[name] = own.reshape(array.shape)
        return arrays


def carried_over(
    covariance: Array, arrays_at: Callable[[Array], Mapping[str, Array]]
) -> tuple[Indices, Array]:
    """Return the positions of the entries that a fit's unknowns move, and their covariance.

    `arrays_at(unknowns)` gives a model's arrays. Each entry is fixed, or a multiple of one unknown.
    """
    ranks = np.arange(1.0, len(covariance) + 1)
    fixed, alike, ranked = (Parameters(arrays_at(x)).values for x in (0 * ranks, ranks**0, ranks))
    positions = np.flatnonzero(alike != fixed)
    factors = alike[positions]
    source = np.rint(ranked[positions] / factors).astype(int) - 1
    return positions, covariance[np.ix_(source, source)] * np.outer(factors, factors)
