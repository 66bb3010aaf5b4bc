"""Refuses estimation data that cannot tell a model of the wanted orders about the plant."""

from collections.abc import Sequence

import numpy as np

from sysid_nn.base.arrays import Array, Indices, Mask, complete_rows, triangle
from sysid_nn.data.experiments import Experiments, Scale, Segment
from sysid_nn.data.regressors import Taps
from sysid_nn.errors import MOST_UNKNOWNS, DataError, within_limit

# Above the rounding of a signal that was written to a file with six digits, squared.
_RANK_TOLERANCE = 1e-13
_MOST_LAGS_CHECKED = 50
# Below this share of outputs with a measured past, fits of a noise model begin to go astray.
_LEAST_UNBROKEN = 0.25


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
        rank = max(rank, np.linalg.matrix_rank(gram, rtol=_RANK_TOLERANCE, hermitian=True) - 1)
        if rank == len(lags):
            break
    return int(rank)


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
