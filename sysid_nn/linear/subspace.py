"""State-space models of every order from one singular value decomposition (Jansson's SSARX).

A long ARX model takes the effect of future inputs and outputs out of the future outputs. The states
are the combinations of the past that best predict what is left. Nothing assumes that the input is
independent of the noise, so feedback gives no bias.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from scipy.linalg import LinAlgError, solve_discrete_are, solve_discrete_lyapunov, solve_triangular

from sysid_nn.arrays import Array
from sysid_nn.data.experiments import Segment
from sysid_nn.linear.lagged import Lagged, root
from sysid_nn.linear.realization import Realization, showing_states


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


def predictor_radius(model: Realization) -> float:
    """Return the magnitude of the one-step predictor's slowest pole."""
    transition = model.A if model.K is None else model.A - model.K @ model.C
    return float(np.abs(np.linalg.eigvals(transition)).max())


def with_stable_predictor(model: Realization) -> Realization:
    """Return the model with the Kalman gain for the same noise spectrum, if its own is unstable."""
    if model.K is None or predictor_radius(model) < 1:
        return model
    a, c, k, unit = model.A, model.C, model.K, np.eye(len(model.C))
    try:
        spread = solve_discrete_are(a.T, c.T, k @ k.T + 1e-8 * np.eye(len(a)), unit, s=k)
    except (LinAlgError, ValueError):  # An unstable mode that no output shows.
        return Realization(a, model.B, c, model.D, 0 * k)
    gain = np.linalg.solve(c @ spread @ c.T + unit, (a @ spread @ c.T + k).T).T
    return Realization(a, model.B, c, model.D, gain)


def observer(plant: Realization) -> Realization:
    """Return the plant with the K that suits white noise on its outputs: zero if it is stable."""
    return with_stable_predictor(replace(plant, K=np.zeros(plant.C.T.shape)))


def calmed(model: Realization, radius: float) -> Realization:
    """Return the model with its poles mirrored, or drawn in, to within `radius`."""
    if model.radius <= radius:
        return model
    poles, modes = np.linalg.eig(model.A)
    size = np.maximum(np.abs(poles), 1e-9)
    poles = poles * np.minimum(np.minimum(size, 1 / size), radius) / size
    return replace(model, A=((modes * poles) @ np.linalg.pinv(modes)).real)


def reduced(plant: Realization, order: int, inputs: Sequence[Array]) -> Realization:
    """Return a stable plant with only the states that these inputs move most and the outputs show.

    It is a balanced truncation. The last input is a constant, which keeps the outputs' means.
    """
    rest, moves = np.zeros(len(plant.A)), showing_states(plant.A, plant.B)
    visited = np.concatenate([moves.run(rest, u - u.mean(axis=0)) for u in inputs])
    moved = root(visited.T @ visited / len(visited))
    shown = root(solve_discrete_lyapunov(plant.A.T, plant.C.T @ plant.C))
    left, sizes, right = np.linalg.svd(shown.T @ moved)
    weights = sizes[:order] ** -0.5
    onto, back = (shown @ left[:, :order] * weights).T, moved @ right[:order].T * weights
    small = Realization(onto @ plant.A @ back, onto @ plant.B, plant.C @ back, plant.D.copy())
    mean = np.concatenate(inputs).mean(axis=0)
    lost = [m.C @ np.linalg.lstsq(np.eye(len(m.A)) - m.A, m.B @ mean)[0] for m in (plant, small)]
    small.D[:, -1] += lost[0] - lost[1]
    return small
