"""`n4sid`: state-space models of every order from one singular value decomposition.

The method is Jansson's SSARX. A long ARX model takes the effect of future inputs and outputs out of
the future outputs. The states are the combinations of the past that best predict what is left.
Nothing assumes that the input is independent of the noise, so feedback gives no bias.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache
from typing import NamedTuple

import numpy as np
from scipy.linalg import solve_triangular

from sysid_nn.base.arrays import Array, bridged
from sysid_nn.core.training import Training
from sysid_nn.data.diagnosis import check_informative, controlled_inputs
from sysid_nn.data.experiments import Experiments, Records, Segment, liveliest
from sysid_nn.data.lagged import Lagged, affordable_depth, root
from sysid_nn.data.regressors import Regressors
from sysid_nn.errors import DataError, SettingError, one_of, whole_number
from sysid_nn.fit.estimator import Loss, estimator
from sysid_nn.linear.realization import (
    Realization,
    with_poles_within,
    with_stable_predictor,
)
from sysid_nn.linear.statespace import StateSpaceModel

_LONGEST_HORIZON = 50
_MOST_REGRESSORS = 2000
_HIGHEST_CHOSEN = 20
_NEARLY_ALL = 0.75
_SCORED_SAMPLES = 20_000
# How much the simulation error counts beside the prediction error, for a stable plant.
_ON_SIMULATION = 0.25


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


class SubspaceModel(NamedTuple):
    """One order at one horizon, with the mean square of each output's one-step error."""

    badness: float
    model: Realization
    subspace: Subspace
    variances: Array


class SubspaceSearch(NamedTuple):
    """All candidates, best first, and what the data showed.

    `least_misfit` is the log of each output's one-step variance under a long ARX model. The
    test for `feedback` is made only if it is asked for.
    """

    candidates: list[SubspaceModel]
    feedback: Callable[[], np.bool_]
    feedthrough: bool
    unstable: bool
    least_misfit: Array


@estimator
def n4sid(
    data: Records,
    order: int | None = None,
    *,
    horizon: int | None = None,
    feedthrough: bool | None = None,
    offset: bool = True,
    loss: Loss = "squared",
) -> StateSpaceModel:
    """Fit `x(t+1) = A x + B u + K e` and `y = C x + D u + e` by a subspace method.

    Feedback gives no bias. Whatever is None is chosen from the data: the order (up to 20), the
    `horizon` (samples of past and of future), and whether D is estimated or zero.
    `model.plot_singular_values()` shows the evidence for the order. `ssest` adds standard errors.

    >>> from sysid_nn import datasets
    >>> n4sid(datasets.mr_damper(), 3).A.shape
    (3, 3)
    """
    experiments = Experiments.of(data, centred=offset)
    found = search(experiments, order, horizon, feedthrough, offset)
    best = found.candidates[0]
    targets, errors = _errors(best.subspace, best.model, experiments.segments)
    training = Training.scored(
        targets,
        [errors],
        experiments.signature.y_scale.spread,
        method=f"subspace method with horizon {best.subspace.horizon}",
        focus="prediction",
        stop="solved directly",
        parameters=n_parameters(best.model, found.feedthrough, offset),
    )
    return StateSpaceModel.from_affine(
        experiments.signature,
        best.model,
        training=training,
        singular_values=best.subspace.correlations,
    )


def n_parameters(model: Realization, feedthrough: bool, offset: bool) -> int:
    """Return the degrees of freedom of a model whose last input is a constant."""
    (ny, order), nu = model.C.shape, model.B.shape[1] - 1
    return order * (nu + ny + ny * (model.K is not None)) + ny * (nu * feedthrough + offset)


def search(
    experiments: Experiments,
    order: int | None,
    horizon: int | None,
    feedthrough: bool | None,
    offset: bool,
) -> SubspaceSearch:
    """Rank the subspace models of every order and horizon that is left open."""
    segments, ny = experiments.segments, experiments.n_outputs
    one_of("feedthrough", feedthrough, (None, True, False))
    lags = -(-whole_number("order", 1 if order is None else order, 1) // ny)
    shortest = lags + 1 if horizon is None else whole_number("horizon", horizon, lags + 1)
    longest = _longest_horizon(experiments, shortest)
    signature = experiments.signature
    regressors = Regressors(lags * np.eye(ny, dtype=int), lags, 0 if feedthrough else 1)
    check_informative(experiments, regressors.taps(signature.inputs, signature.outputs))
    lagged = Lagged(segments, longest, offset)
    depth, feedback = lagged.best_depth(longest), cache(lambda: controlled_inputs(segments).any())
    if feedthrough is None:
        known = lagged.at(1, depth)
        feedthrough = lagged.helps(lagged.outputs(0), known, lagged.inputs(0)) and not feedback()
    tried = (depth, 2 * depth + 2) if depth < 0.6 * _LONGEST_HORIZON else (2 * depth,)
    horizons = {int(np.clip(each, shortest, longest)) for each in tried}
    subspaces = [
        Subspace(segments, each, offset, feedthrough)
        for each in (sorted(horizons) if horizon is None else [horizon])
    ]
    every = [
        (subspace, n)
        for subspace in subspaces
        for n in range(1, min(ny * (subspace.horizon - 1), _HIGHEST_CHOSEN) + 1)
    ]
    wanted = every if order is None else [(subspace, order) for subspace in subspaces]
    model = cache(Subspace.model)
    # A pole outside the unit circle is believed if it shows at nearly every order.
    unstable = any(model(*pair).radius > 1 for pair in wanted) and (
        np.mean([model(*pair).radius > 1 for pair in every]) >= _NEARLY_ALL
    )
    scored, candidates = liveliest(segments, _SCORED_SAMPLES), []
    for subspace, n in wanted:
        found = model(subspace, n)
        if not unstable:
            found = with_stable_predictor(with_poles_within(found, 1.0))
        simulates = bool(experiments.n_inputs and not unstable)
        candidates.append(_judged(subspace, found, scored, subspaces[-1].horizon, simulates))
    candidates.sort(key=lambda candidate: candidate.badness)
    past = np.concatenate([lagged.at(1, depth), lagged.inputs(0)[: lagged.nu * feedthrough]])
    least = lagged.unexplained(lagged.outputs(0), past)[-1] + len(past) / lagged.count
    return SubspaceSearch(candidates, feedback, feedthrough, bool(unstable), least)


def _longest_horizon(experiments: Experiments, shortest: int) -> int:
    """Return the longest horizon worth trying, or refuse if even `shortest` is too long."""
    segments, width = experiments.segments, experiments.n_inputs + experiments.n_outputs
    if shortest * width > _MOST_REGRESSORS:
        raise SettingError(
            f"A horizon of {shortest} on {width} channels is over the limit of "
            f"{_MOST_REGRESSORS} lagged values. Lower the order or the horizon."
        )
    if affordable_depth(segments, shortest, 1, span=2) < shortest:
        raise DataError(
            f"The data is too short for a horizon of {shortest} samples, which takes "
            f"{shortest * (width + 2)} in a row. Lower the order or the horizon, or use a longer "
            "record."
        )
    wanted = min(max(_LONGEST_HORIZON, 2 * shortest), max(300 // width, 2 * shortest))
    longest = affordable_depth(segments, wanted, 5, span=2)
    # A step that comes before the first full window would not be seen.
    for j, name in enumerate(experiments.signature.inputs.names):
        changes = [np.flatnonzero(np.diff(u[:, j])).max(initial=-1) + 1 for u, _ in segments]
        if 0 < max(changes) < shortest:
            raise DataError(
                f"The input '{name}' last changes at sample {max(changes)}, before a horizon of "
                f"{shortest} has passed. Fit such a step test with procest or tfest."
            )
        longest = min(longest, int(max(changes)) or longest)
    return max(longest, shortest)


def with_constant(u: Array) -> Array:
    """Return the inputs followed by a column of ones."""
    return np.column_stack([u, np.ones(len(u))])


@np.errstate(all="ignore")
def _errors(
    subspace: Subspace, model: Realization, segments: Sequence[Segment], first: int = 0
) -> tuple[Array, Array]:
    """Return the targets and the model's errors from `first` on; the past gives the state."""
    first, targets, errors = max(first, subspace.horizon), [], []
    past = slice(first - subspace.horizon, first)
    for u, y in segments:
        if len(y) > first:
            state = subspace.state_after(u[past], bridged(y)[past], len(model.A))
            signals = with_constant(u) if model.K is None else np.hstack([with_constant(u), y])
            targets.append(y[first:])
            errors.append(model.run(state, signals[first:]) - y[first:])
    return np.concatenate(targets), np.concatenate(errors)


@np.errstate(all="ignore")
def _judged(
    subspace: Subspace, model: Realization, segments: Sequence[Segment], first: int, simulates: bool
) -> SubspaceModel:
    """Score a model by BIC. If it `simulates`, that has to be good as well."""

    def variances(system: Realization) -> Array:
        targets, errors = _errors(subspace, system, segments, first)
        squares = np.where(np.isnan(targets), 0.0, errors**2).sum(axis=0)
        counts = np.maximum((~np.isnan(targets)).sum(axis=0), 1)
        # Below the floor only rounding would be compared.
        return np.clip(np.nan_to_num(squares / counts, nan=1e30), 1e-10, 1e30)

    one_step, count = variances(model), sum(len(y) for _, y in segments)
    misfit = np.log(one_step).sum()
    if simulates:
        simulated = np.log(np.minimum(variances(replace(model, K=None)), 10.0)).sum()
        misfit += _ON_SIMULATION * (simulated - misfit)
    badness = count * misfit + n_parameters(model, False, False) * np.log(count)
    return SubspaceModel(float(badness), model, subspace, one_step)
