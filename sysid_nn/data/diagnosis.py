"""What data can tell about a plant: how rich its inputs are, and whether a controller made them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.special import fdtrc

from sysid_nn.base.arrays import Array, Indices, Mask, complete_rows, held, triangle
from sysid_nn.base.process import public
from sysid_nn.data.experiments import Experiments, Records, Scale, Segment, liveliest, with_inputs
from sysid_nn.data.faults import clipped
from sysid_nn.data.lagged import convolved, moments, unexplained_by
from sysid_nn.data.regressors import Taps
from sysid_nn.errors import MOST_UNKNOWNS, DataError, whole_number, within_limit
from sysid_nn.metrics import risk_of, significant

# Above the rounding of a signal that was written to a file with six digits, squared.
_RANK_TOLERANCE = 1e-13
_MOST_LAGS_CHECKED = 50
# Below this share of outputs with a measured past, fits of a noise model begin to go astray.
_LEAST_UNBROKEN = 0.25
# A nonlinear plant leaves traces of its input in the disturbances, which explain a small share.
_LEAST_SHARE = 0.05
# The lags of a controller's law, the fewest that hold a PID law, and the samples searched.
_LAW_LAGS, _PID_LAGS, _LAW_SAMPLES = 5, 2, 2000
# The mean size of errors over their RMS: 0.8 for Gaussian noise, and far less if most are zero.
_SPARSE = 0.45
# The logarithm of a likelihood ratio, for each sample.
_LEAST_GAIN = 0.05
# Of a relay: the switches each way that show it, and the share of other outputs beyond them.
_FEWEST_SWITCHES, _OVERLAP = 8, 0.005


def check_informative(experiments: Experiments, taps: Taps, settings: str | None = None) -> None:
    """Refuse data that is too short for these regressors, or whose inputs are too poor.

    An input must excite as many directions as it has coefficients, and as many again as there are
    poles, unless the output's transient from its initial state shows those. `settings` names
    what the user can lower, for a method that has no orders.
    """
    segments, ny = experiments.segments, experiments.n_outputs
    taps.check_reach(segments, settings)
    lower = f"Lower {settings or 'the orders'}"
    n_rows = sum(max(len(segment.y) - taps.depth, 0) for segment in segments)
    n_regressors = int(taps.used.sum(axis=1).max())
    if n_rows <= n_regressors:
        raise DataError(
            f"The data gives {n_rows} usable sample(s), too few for {n_regressors} regressors. "
            f"{lower}, or use a longer record."
        )
    within_limit(n_regressors, MOST_UNKNOWNS, "regressors", lower)
    n_poles = int(np.bincount(taps.channels, minlength=ny)[:ny].max())
    for k, name in enumerate(experiments.signature.inputs.names):
        n_lags = int(np.sum(taps.channels == ny + k))
        needed = min(n_lags + n_poles, _MOST_LAGS_CHECKED) if n_lags else 0
        alone = [Segment(u[:, k : k + 1], y) for u, y in segments]
        rank, tested = excitation_order([u for u, _ in alone], needed)
        if rank < tested and (rank < n_lags or not _has_transient(alone, needed)):
            raise DataError(
                f"The input '{name}' is too poor for these orders: its lags have rank {rank} of "
                f"{needed}. {lower}, or use a richer input such as a PRBS."
            )
    _check_not_fed_back(experiments, taps)


def check_consecutive(segments: Sequence[Segment], task: str, lags: int = 1) -> None:
    """Refuse an output that is missing so often that few samples follow `lags` measured ones."""
    for output in range(segments[0].y.shape[1]):
        measured = unbroken = 0
        for _, y in segments:
            totals = np.cumsum(np.append(0, ~np.isnan(y[:, output])))
            windows = totals[lags + 1 :] - totals[: -lags - 1]
            measured += int(np.sum(~np.isnan(y[lags:, output])))
            unbroken += int(np.sum(windows > lags))
        if unbroken < _LEAST_UNBROKEN * measured:
            raise DataError(
                f"{task} needs {lags + 1} output samples in a row, but an output is missing so "
                f"often that only {unbroken} of its {measured} samples end such a run. Use oe, "
                "which runs through gaps, or resample the data at the output's rate."
            )


def _check_not_fed_back(experiments: Experiments, taps: Taps) -> None:
    """Refuse an input that is exactly a linear function of the outputs that led up to it."""
    ny = experiments.n_outputs
    for k, name in enumerate(experiments.signature.inputs.names):
        own = taps.channels == ny + k
        if not own.any():
            continue
        newest = own & (taps.lags == taps.lags[own].min())
        older = own & ~newest
        causes = older | ((taps.channels < ny) & (taps.lags >= taps.lags[own].min()))
        if (causes & ~own).any() and _is_determined(experiments.segments, taps, newest, causes):
            if older.any() and _is_determined(experiments.segments, taps, newest, older):
                continue
            raise DataError(
                f"The input '{name}' is an exact linear function of the outputs, as under feedback "
                "with no excitation, so the plant cannot be identified. Add a test signal to the "
                "input or the set point. If the plant responds at once, use nk=0 or "
                "feedthrough=True."
            )


def _is_determined(segments: Sequence[Segment], taps: Taps, target: Mask, causes: Mask) -> bool:
    """Return whether some regressors give another one exactly, in more rows than chance would."""
    factor, count = np.zeros((0, causes.sum() + 2)), 0
    for values, _ in taps.rows(segments, 256):
        block = np.column_stack([np.ones(len(values)), values[:, causes], values[:, target]])
        factor, count = triangle(np.vstack([factor, block])), count + len(block)
        gains = np.linalg.lstsq(factor[:, :-1], factor[:, -1], rcond=1e-9)[0]
        if np.square(factor[:, :-1] @ gains - factor[:, -1]).sum() > 1e-10 * count:
            return False
    varies = np.square(factor[1:, -1]).sum() > 1e-6 * count
    return bool(varies and count > 2 * factor.shape[1])


def excitation_order(parts: Sequence[Array], most: int) -> tuple[int, int]:
    """Return how many directions one input's lags span, and up to how many that was tested.

    That is `most`, or a fifth of the samples of its unbroken `parts`.
    """
    sizes = np.array([len(part) for part in parts])

    def rows_with(depth: int) -> int:
        return int(np.maximum(sizes - depth, 0).sum())

    most = min(most, int(sizes.max(initial=0)))
    while most and rows_with(most - 1) <= 4 * most:
        most -= 1
    if not most:
        return 0, 0
    scale = Scale.of(parts)
    scaled = [Segment(scale.apply(part), part[:, :0]) for part in parts]
    rank = _rank(scaled, np.arange(most))
    if rank < most:
        # Neighbouring lags of a smooth signal differ by less than rounding, however many
        # frequencies it holds. Lags far apart do not, and can show no more than it has.
        count = max(most, _MOST_LAGS_CHECKED)
        lags = np.unique(np.geomspace(1, max(sizes.max() // 4, 1), 2 * count).astype(np.int64)) - 1
        rank = max(rank, _rank(scaled, lags))
    return min(rank, most), most


def _rank(scaled: Sequence[Segment], lags: Indices) -> int:
    """Return the rank of these lags, beside a constant."""
    gram, rank = np.zeros((len(lags) + 1,) * 2), 0
    for values, _ in _taps_at(lags).rows(scaled):
        with_level = np.column_stack([np.ones(len(values)), values])
        gram += with_level.T @ with_level
        # A direction that one block excites stays excited, so a rich input is done at once.
        rank = max(rank, int(np.linalg.matrix_rank(gram, rtol=_RANK_TOLERANCE, hermitian=True)) - 1)
        if rank == len(lags):
            break
    return rank


def _taps_at(lags: Indices) -> Taps:
    return Taps(np.zeros(len(lags), np.int64), lags, np.ones((1, len(lags)), bool))


def _has_transient(segments: Sequence[Segment], n_lags: int) -> bool:
    """Return whether what the input's lags leave unexplained in y is concentrated at the start."""
    taps = _taps_at(np.arange(n_lags))
    usable = [segment for segment in segments if len(segment.u) > taps.depth]
    values = np.concatenate([taps.values(u) for u, _ in usable])
    y = np.concatenate([y[taps.depth :] for _, y in usable])
    early = np.concatenate([np.linspace(0, 1, len(u) - taps.depth) < 0.25 for u, _ in usable])
    seen = complete_rows(y)
    basis: Array = np.column_stack([np.ones(len(values)), values])[seen]
    left = np.square(y[seen] - basis @ np.linalg.lstsq(basis, y[seen], rcond=1e-6)[0]).sum(axis=1)
    first, later = left[early[seen]], left[~early[seen]]
    return bool(len(first) and len(later) and first.mean() > 3 * later.mean() + 1e-12)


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
    so an input also counts if, but for rare moves, it is a linear law that counters an output, or
    if it is a relay's.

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
    # A line across a gap would tell of later inputs.
    later = _later([Segment(u, held(y)) for u, y in segments], _LAW_LAGS)
    return (later.shows(1e-3) & (later.surprise > least_surprise)) | _counters_at_once(segments)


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
    """Return which inputs counter an output within the same sample, by a relay or a linear law."""
    part = liveliest(segments, _LAW_SAMPLES)
    relays = [[any(_is_relay(own, column) for column in y.T) for own in u.T] for u, y in part]
    found = np.any(relays, axis=0) | _follows_a_law(part)
    # At its limits, a controller follows no law.
    limits = [np.column_stack(list(map(clipped, u.T))) for u, _ in part]
    if any(own.any() for own in limits):
        pairs = zip(part, limits, strict=True)
        found |= _follows_a_law([Segment(np.where(at, np.nan, u), y) for (u, y), at in pairs])
    return found


def _follows_a_law(part: Sequence[Segment]) -> Mask:
    """Return which inputs are, but for rare moves, a linear law that counters an output.

    Correlations cannot tell that from a direct term of the plant. But a controller follows its law
    except when the set point moves, so errors are sparse only with the output taken as the cause.
    """
    nu, ny = part[0].u.shape[1], part[0].y.shape[1]
    width, found = ny + nu, np.zeros(nu, dtype=bool)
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


def _is_relay(u: Array, y: Array) -> bool:
    """Return whether an input has two levels, and leaves each as the output passes a mark."""
    levels, switches = np.unique(u), np.diff(u, prepend=u[:1]) != 0
    if len(levels) != 2 or np.isnan(y).mean() > 0.5:
        return False
    rises = []
    for level in levels:
        was_there = (np.roll(u, 1) == level) & ~np.isnan(y)
        leaving, staying = y[was_there & switches], y[was_there & ~switches]
        if len(leaving) < _FEWEST_SWITCHES or len(staying) < len(leaving):
            return False
        rises.append(np.mean(np.searchsorted(np.sort(staying), leaving)) / len(staying))
    return bool(min(rises) < _OVERLAP and max(rises) > 1 - _OVERLAP)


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
