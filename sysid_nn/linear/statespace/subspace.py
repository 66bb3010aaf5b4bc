"""State-space models of every order from one singular value decomposition (Jansson's SSARX).

A long ARX model takes the effect of future inputs and outputs out of the future outputs. The states
are the combinations of the past that best predict what is left. Nothing assumes that the input is
independent of the noise, so feedback gives no bias.
"""

from collections.abc import Sequence

import numpy as np
from scipy.linalg import solve_triangular

from sysid_nn.base.arrays import Array
from sysid_nn.data.experiments import Segment
from sysid_nn.data.lagged import Lagged, root
from sysid_nn.linear.realization import (
    Realization,
    with_stable_predictor,
)


class Subspace:
    """The states that `horizon` past samples give, in falling order of `correlations`."""

    def __init__(
        self, segments: Sequence[Segment], horizon: int, offset: bool, feedthrough: bool
    ) -> None:
        self.horizon, self.feedthrough = horizon, feedthrough
        self.lagged = lagged = Lagged(segments, 2 * horizon - 1, offset)
        self._now, ny, width = horizon - 1, lagged.ny, lagged.width
        past = lagged.at(horizon, 2 * horizon - 1)
        direct = lagged.inputs(self._now)[: lagged.nu * feedthrough]
        gains = lagged.regress(
            lagged.pick(lagged.outputs(self._now)),
            lagged.pick(np.concatenate([direct, past, lagged.constant])),
        )
        left = np.hstack([np.eye(ny), np.zeros((ny, lagged.nu - len(direct))), -gains])
        future = np.zeros((horizon, ny, horizon * width))
        for lag in range(horizon):
            future[lag, :, lag * width :] = left[:, : (horizon - lag) * width]
        future = future.reshape(horizon * ny, -1)
        products = lagged.products[:-1, :-1]
        if offset:
            products = products - np.outer(lagged.products[-1, :-1], lagged.products[-1, :-1])
        weighted = future @ products[: horizon * width]
        future_root = root(weighted[:, : horizon * width] @ future.T)
        past_root = root(products[np.ix_(past, past)])
        cross = solve_triangular(future_root, weighted[:, past], lower=True)
        directions, self.correlations, _ = np.linalg.svd(
            solve_triangular(past_root, cross.T, lower=True), full_matrices=False
        )
        self._states = solve_triangular(past_root, directions, lower=True, trans="T").T

    def model(self, order: int) -> Realization:
        """Return the predictor with this many states; its last input is a constant 1."""
        lagged, now = self.lagged, self._now
        state, following = np.zeros((2, order, len(lagged.products)))
        state[:, lagged.at(now + 1, now + self.horizon)] = self._states[:order]
        following[:, lagged.at(now, now + self.horizon - 1)] = self._states[:order]
        inputs = lagged.pick(np.append(lagged.inputs(now), len(lagged.products) - 1))
        inputs[-1] *= len(lagged.constant)
        direct = inputs.copy()
        direct[:-1] *= self.feedthrough
        outputs, known = lagged.pick(lagged.outputs(now)), np.vstack([state, direct])
        c, d = np.hsplit(gains := lagged.regress(outputs, known), [order])
        errors = outputs - gains @ known
        step = lagged.regress(following, np.vstack([state, inputs, errors]))
        a, b, k = np.hsplit(step, [order, order + len(inputs)])
        return with_stable_predictor(Realization(a, b, c, d, k))

    def state_after(self, u: Array, y: Array, order: int) -> Array:
        """Return the state that follows these `horizon` samples."""
        return self._states[:order] @ np.hstack([y, u])[::-1].ravel()
