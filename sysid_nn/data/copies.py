"""Finds inputs that carry nothing of their own, such as one signal logged in two units."""

from collections.abc import Sequence

import numpy as np

from sysid_nn.arrays import Array, complete_rows
from sysid_nn.data.channels import quoted

# Of a column's variance: above the rounding of a file that was written with six digits.
_UNEXPLAINED = 1e-10


def copied_columns(table: Array) -> dict[int, list[int]]:
    """Return each column that is a linear function of earlier ones, with those; constants are not.

    >>> copied_columns(np.array([[t, t * t, 32 + 1.8 * t] for t in range(20)]))
    {2: [0]}
    """
    if table.shape[1] < 2 or len(table := table[complete_rows(table)]) < 4 * table.shape[1]:
        return {}
    deviations = table - table[0]
    deviations -= deviations.mean(axis=0)
    deviations /= np.abs(deviations).max(axis=0) + 1e-300
    gram, own, copies = deviations.T @ deviations, list[int](), {}
    for k in np.flatnonzero(gram.diagonal()).tolist():
        gains = np.linalg.solve(gram[np.ix_(own, own)], gram[own, k])
        if gram[k, k] - gains @ gram[own, k] > _UNEXPLAINED * gram[k, k]:
            own.append(k)
        else:
            copies[k] = [j for j, gain in zip(own, gains, strict=True) if abs(gain) > 1e-4]
    return copies


def copy_sentence(names: Sequence[str], copy: int, sources: Sequence[int]) -> str:
    """Return one entry of `copied_columns` in words."""
    return f"'{names[copy]}' follows exactly from {quoted(names[k] for k in sources)}"
