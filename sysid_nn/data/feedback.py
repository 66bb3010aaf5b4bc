"""`feedback_test`: whether a controller made the inputs from the outputs."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.special import fdtrc

from sysid_nn.base.arrays import Array, Indices, Mask
from sysid_nn.base.statistics import risk_of, significant
from sysid_nn.base.threads import public
from sysid_nn.data.excerpts import liveliest
from sysid_nn.data.excitation import check_consecutive
from sysid_nn.data.experiments import Records, Segment, with_inputs
from sysid_nn.data.lagged import convolved, moments, unexplained_by
from sysid_nn.data.regressors import Taps
from sysid_nn.errors import MOST_UNKNOWNS, DataError, whole_number, within_limit

# A nonlinear plant leaves traces of its input in the disturbances, which explain a small share.
_LEAST_SHARE = 0.05
# The lags of a controller's law, the fewest that hold a PID law, and the samples searched.
_LAW_LAGS, _PID_LAGS, _LAW_SAMPLES = 5, 2, 2000
# The mean size of errors over their RMS: 0.8 for Gaussian noise, and far less if most are zero.
_SPARSE = 0.45
# The logarithm of a likelihood ratio, for each sample.
_LEAST_GAIN = 0.05


@dataclass(frozen=True, eq=False)
class FeedbackTest:
    """The `inputs` that react to the outputs; those in `at_once` do so within the same sample.

    For each input, `shares` has the part of its surprises that earlier disturbances explain, and
    `p_values` the chance of that without feedback.
    """

    inputs: list[str]
    at_once: list[str]
    p_values: dict[str, float]
    shares: dict[str, float]
    confidence: float

    def __bool__(self) -> bool:
        return bool(self.inputs)

    def __repr__(self) -> str:
        level = f"at {100 * self.confidence:g}% confidence"
        if not self:
            return f"No sign of feedback {level}: no input notably follows the disturbances."
        found = "; ".join(
            f"'{name}' counters the outputs within the same sample"
            if name in self.at_once
            else f"earlier disturbances help to predict '{name}' (p = {self.p_values[name]:.1g})"
            for name in self.inputs
        )
        return (
            f"Feedback {level}: {found}. Use a model with a noise part (arx, armax, bj) and nk of "
            "1 or more; oe, cra, spa and etfe are biased."
        )


@public
def feedback_test(data: Records, *, lags: int = 10, confidence: float = 0.99) -> FeedbackTest:
    """Test whether the inputs react to the outputs; the result is true if they do.

    A long ARX fit gives the outputs' disturbances. An F test then asks whether their last `lags`
    values predict an input better than the inputs' own past does. They must also explain over 5%
    of what that past leaves open. A controller that acts within the sample can escape that test,
    so an input also counts if, but for rare moves, it is a linear law that counters an output.

    >>> from sysid_nn import Data
    >>> u, noise = np.random.default_rng(0).normal(size=(2, 500))
    >>> bool(feedback_test(Data(u=u, y=np.roll(u, 1) + noise)))
    False
    """
    risk = risk_of(confidence)
    signature, segments = with_inputs(data, "A test for feedback")
    width = 3 * len(signature.inputs) + len(signature.outputs)
    within_limit(whole_number("lags", lags, 1) * width, MOST_UNKNOWNS, "regressors", "Lower lags")
    later, at_once = _later(segments, lags), _counters_at_once(segments)
    names = np.array(signature.inputs.names, dtype=object)
    return FeedbackTest(
        inputs=names[later.shows(risk / len(names)) | at_once].tolist(),
        at_once=names[at_once].tolist(),
        p_values=dict(zip(names, later.chances.tolist(), strict=True)),
        shares=dict(zip(names, later.shares.tolist(), strict=True)),
        confidence=confidence,
    )


def controlled_inputs(segments: Sequence[Segment], least_surprise: float = 0.0) -> Mask:
    """Return which inputs of scaled data surely react to the outputs; none, if it is too short.

    A reaction in later samples counts only in an input whose own past leaves `least_surprise` of
    its variance open.
    """
    nu, ny = segments[0].u.shape[1], segments[0].y.shape[1]
    if not nu or max(len(u) for u, _ in segments) <= 20 * (nu + ny):
        return np.zeros(nu, dtype=bool)
    later = _later([Segment(u, _held(y)) for u, y in segments], _LAW_LAGS)
    return (later.shows(1e-3) & (later.surprise > least_surprise)) | _counters_at_once(segments)


def _held(y: Array) -> Array:
    """Fill gaps with the last value. A line across them would tell of later inputs."""
    rows = np.where(np.isnan(y), 0, np.arange(len(y))[:, None])
    return np.nan_to_num(np.take_along_axis(y, np.maximum.accumulate(rows), axis=0))


class _Later(NamedTuple):
    """Each input's `surprise` given its own past, and the share that disturbances explain."""

    chances: Array
    shares: Array
    surprise: Array

    def shows(self, risk: float) -> Mask:
        return (self.chances < risk) & (self.shares > _LEAST_SHARE)


def _later(segments: Sequence[Segment], lags: int) -> _Later:
    nu, ny = segments[0].u.shape[1], segments[0].y.shape[1]
    for depth in range(lags, 0, -1):
        own_past = [range(3 * depth + 1)] * nu
        gram, places, count = moments(segments, [range(depth + 1)] * ny + own_past)
        if count < 3 * len(gram):
            continue
        disturbed = _disturbances(segments, gram, places, count)
        gram, places, count = moments(disturbed, [range(1, depth + 1)] * ny + own_past)
        if count < 2 * len(gram):
            continue
        now, own = [place[0] for place in places[ny:]], [place[1:] for place in places[ny:]]
        before = np.diag(unexplained_by(gram, np.concatenate(own)))[now]
        after = np.diag(unexplained_by(gram, np.concatenate(own + places[:ny])))[now]
        shares = np.where(before > 1e-8 * count, np.maximum(1 - after / before, 0.0), 0.0)
        freedom = count - len(gram) + nu - 1
        chances = fdtrc(depth * ny, freedom, shares / (1 - shares) * freedom / (depth * ny))
        return _Later(chances, shares, before / count)
    check_consecutive(segments, "A test for feedback")
    raise DataError("Too few consecutive samples to test for feedback. Use a longer record.")


def _disturbances(
    segments: Sequence[Segment], gram: Array, places: list[Indices], count: int
) -> list[Segment]:
    """Return the segments with each output replaced by the errors of its ARX fit."""
    now = np.array([place[0] for place in places[: segments[0].y.shape[1]]])
    known = np.setdiff1d(np.arange(len(gram)), now)
    weights = np.eye(len(gram))[:, now]
    weights[known] = -np.linalg.solve(gram[np.ix_(known, known)], gram[np.ix_(known, now)])
    noise = np.sqrt(np.diag(weights.T @ gram @ weights) / count)
    # What is left of noise-free data is rounding, which tells nothing.
    weights *= np.where(noise > 5e-6, 1 / noise, 0.0)

    def errors(table: Array) -> Array:
        lagged = list(zip(table.T, places, strict=True))
        return np.transpose([sum(convolved(c, own[at]) for c, at in lagged) for own in weights.T])

    return [Segment(u, errors(np.hstack([y, u]))) for u, y in segments]


def _counters_at_once(segments: Sequence[Segment]) -> Mask:
    """Return which inputs counter an output within the same sample.

    Correlations cannot tell that from a direct term of the plant. But a controller follows its law
    except when the set point moves, so errors are sparse only with the output taken as the cause.
    """
    nu, ny = segments[0].u.shape[1], segments[0].y.shape[1]
    width, found = ny + nu, np.zeros(nu, dtype=bool)
    part = liveliest(segments, _LAW_SAMPLES)
    rows = _lagged_rows(part, _LAW_LAGS)
    if 2 * len(rows) < sum(len(u) for u, _ in part):
        rows = _lagged_rows(part, _PID_LAGS)  # Gaps leave few rows with every lag.
    if len(rows) < 4 * rows.shape[1]:
        return found
    past = np.column_stack([rows[:, width:], np.ones(len(rows))])
    alone = [_least_absolute(column, past) for column in rows[:, :width].T]
    for j in range(nu):
        u, of_u = rows[:, ny + j], alone[ny + j]
        i = int(np.argmax([abs(of_y.signs @ of_u.signs) for of_y in alone[:ny]]))
        law = _least_absolute(u, np.column_stack([rows[:, i], past]))
        plant_gain = alone[i].gains[ny + j : -1 : width].sum()
        if law.gains[0] * plant_gain < 0 and law.size < _SPARSE * law.errors.std():
            direct = _least_absolute(rows[:, i], np.column_stack([u, past]))
            gain = np.log(of_u.size * direct.size / (alone[i].size * law.size))
            found[j] = gain > _LEAST_GAIN and significant(2 * len(rows) * gain)
    return found


def _lagged_rows(segments: Sequence[Segment], depth: int) -> Array:
    """Return the complete rows of `[y u]` now, then at each lag."""
    width = segments[0].u.shape[1] + segments[0].y.shape[1]
    lags, channels = np.divmod(np.arange(width * (depth + 1)), width)
    blocks = Taps(channels, lags, np.ones((1, len(lags)), bool)).rows(segments)
    return np.concatenate([np.zeros((0, len(lags))), *(values for values, _ in blocks)])


class _Regression(NamedTuple):
    gains: Array
    errors: Array

    @property
    def size(self) -> float:
        return float(np.abs(self.errors).mean()) + 1e-7

    @property
    def signs(self) -> Array:
        return np.sign(self.errors)


def _least_absolute(target: Array, regressors: Array) -> _Regression:
    """Minimise the summed size of the errors, roughly, by reweighted least squares."""
    weights, ridge = np.ones(len(target)), 1e-10 * np.eye(regressors.shape[1])
    for _ in range(12):
        weighted = regressors.T * (weights / weights.sum())
        gains = np.linalg.solve(weighted @ regressors + ridge, weighted @ target)
        fit = _Regression(gains, target - regressors @ gains)
        weights = 1 / np.maximum(np.abs(fit.errors), 0.01 * fit.size)
    return fit
