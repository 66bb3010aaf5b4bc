"""`delayest`: where each input's effect begins."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from sysid_nn.base.arrays import Array, Indices, bridged
from sysid_nn.base.threads import public
from sysid_nn.data.excerpts import liveliest
from sysid_nn.data.excitation import check_consecutive
from sysid_nn.data.experiments import Records, Segment, as_records, of_output, unitless, with_inputs
from sysid_nn.data.feedback import controlled_inputs
from sysid_nn.data.lagged import (
    autoregression,
    convolved,
    end_to_end,
    lagged_products,
    moments,
    unexplained_by,
    weighted_lags,
)
from sysid_nn.errors import DataError, SettingError, whole_number
from sysid_nn.linear.polynomial.estimators import fit_oe

# In units of the output's variance: sums of products cannot tell smaller losses apart.
_FLOOR = 2e-11
# In parameters. Of delays that explain the data alike, as for one sine, the shortest is safest.
_PRICE_OF_A_SAMPLE = 0.05
# Delays that are tried together, the longest of all, and the lags that a response may take.
_NEAR, _LONGEST, _WIDEST = 100, 2000, 16
_REFINED_SAMPLES = 8000
# Of an input's variance: a lag that holds less of its own is no different from its neighbours.
_DISTINCT = 1e-3


@public
def delayest(data: Records, *, max_delay: int | None = None, per_output: bool = False) -> Indices:
    """Return each input's `nk`: the first lag of the ARX or small OE model that BIC prefers.

    Orders and delays are searched together, up to `max_delay` samples (by default half the
    record, or 2,000). An input gets its least delay to any output, or with `per_output` a matrix
    (ny, nu). An input with no visible effect gets 1; if no input has one, the data is refused.
    Spikes in the outputs are left out.

    >>> from sysid_nn import Data, prbs
    >>> delayest(Data(u=prbs(255), y=np.roll(prbs(255), 7)))
    array([7])
    """
    records = [record.despike() for record in as_records(data)]
    signature = with_inputs(records, "A delay").signature
    scaled = (signature.scaled(record) for record in records)
    segments = [Segment(bridged(u), y) for u, y in scaled if len(u)]
    limit = min(max(len(u) for u, _ in segments) // 2, _LONGEST)
    most = limit if max_delay is None else whole_number("max_delay", max_delay)
    if most > limit:
        raise SettingError(
            f"max_delay is {most}, but the limit for this data is {limit}. Lower it."
        )
    alone = [of_output(segments, i) for i in range(len(signature.outputs))]
    delays = np.array([_delays(one, np.zeros(len(signature.inputs), int), most) for one in alone])
    # A controller also ties u(t) to y(t), and that is no path through the plant.
    if most and (delays == 0).any() and (controlled := controlled_inputs(segments)).any():
        delays = np.array([_delays(one, 1 * controlled, most) for one in alone])
    if delays.min() > most:
        wider = f"raise max_delay (up to {limit})" if most < limit else "use a longer record"
        raise DataError(
            f"No input shows any effect on an output within {most} samples, so no delay can be "
            f"found. Check that these are the right channels, excite the plant more, or {wider}."
        )
    found = delays if per_output else delays.min(axis=0)
    return np.where(found > most, 1, found)


class _Arx(NamedTuple):
    """One output's lags `1 .. na`, each input's `lags`, their `gains`, and the errors' variance.

    It is `blurred` if an input is so smooth that its lags stand in for each other.
    """

    na: int
    lags: list[Indices]
    gains: Array
    variance: float
    blurred: bool

    def errors(self, u: Array, y: Array) -> Array:
        """Return the one-step errors of a segment; NaN where a regressor is unknown."""
        lags = [np.arange(1, self.na + 1), *self.lags]
        taps = np.repeat(np.arange(len(lags)), list(map(len, lags))), np.concatenate(lags)
        return y[:, 0] - weighted_lags(np.hstack([y, u]), *taps, self.gains)


def _delays(segments: Sequence[Segment], least: Indices, most: int) -> Indices:
    """Return one output's delays, from `least` on; `most + 1` for an input that does nothing."""
    near = min(most, _NEAR, max(len(u) for u, _ in segments) // 5)
    firsts = [np.arange(own, near + 1) for own in least]
    found = _best_arx(segments, firsts)
    for _ in least:
        far = _overlooked(segments, found, firsts, most)
        if not any(map(len, far)):
            break
        firsts = list(map(np.union1d, firsts, far))
        with suppress(DataError):  # The samples that are left so far back may be too few.
            wider = _best_arx(segments, firsts)
            found = wider if any(own[0] > near for own in wider.lags if len(own)) else found
    delays = np.array([own[0] if len(own) else most + 1 for own in found.lags])
    # Noise on the output shows as a high order.
    is_noisy, acting = found.na + max(map(len, found.lags)) >= 5, delays <= most
    if (is_noisy or found.blurred) and (delays > least)[acting].any():
        part = [Segment(u[:, acting], y) for u, y in liveliest(segments, _REFINED_SAMPLES)]
        delays[acting] = _refined(part, delays[acting], least[acting], found)
    return delays


def _best_arx(segments: Sequence[Segment], firsts: list[Indices]) -> _Arx:
    """Return the model that BIC prefers, in which each input begins at one of its `firsts`."""
    nu, longest = len(firsts), max(len(u) for u, _ in segments)
    for order in (n for n in (_WIDEST, 8, 4, 2, 1) if 20 * n <= max(longest, 20)):
        spans = [np.unique(np.add.outer(np.append(0, own), np.arange(order))) for own in firsts]
        known = [_with_history(segment, 1 + max(map(max, spans))) for segment in segments]
        gram, places, count = moments(known, [range(order + 1), *spans])
        if count >= max(10 * order, np.sum([np.isfinite(y).sum() for _, y in segments]) / 4):
            break
    if count < 4:
        check_consecutive(segments, "Finding a delay")
        raise DataError("Too few consecutive samples to find a delay. Use a longer record.")
    # Each input is first judged beside all lags of the others, if the data can bear that.
    windows = [place if count > 4 * len(gram) else place[:0] for place in places[1:]]
    for j in list(range(nu)) * min(nu, 2):
        own = np.concatenate([places[0], places[1 + j]])
        left = unexplained_by(gram, np.concatenate([own[:0], *windows[:j], *windows[j + 1 :]]))
        starts = np.searchsorted(spans[j], firsts[j])
        na, window = _best_window(left[np.ix_(own, own)], starts, order, count)
        windows[j] = places[1 + j][window]
    used = np.concatenate([np.arange(1, na + 1), *windows])
    gains = np.linalg.solve(gram[np.ix_(used, used)], gram[used, 0])
    variance = (gram[0, 0] - gains @ gram[used, 0]) / count + _FLOOR
    new = [
        unexplained_by(gram[np.ix_(w, w)], np.arange(1, len(w)))[0, 0] for w in windows if len(w)
    ]
    blurred = min(new, default=count) < _DISTINCT * count
    lags = np.concatenate([np.arange(order + 1), *spans])
    return _Arx(na, [lags[window] for window in windows], gains, variance, blurred)


def _best_window(gram: Array, starts: Indices, order: int, count: int) -> tuple[int, Indices]:
    """Return `na`, and positions among the input's lags, which follow the output's in `gram`."""
    price, best, chosen = np.log(count), np.inf, (0, starts[:0])
    for na in (n for n in (0, 1, 2, 3, 4, 6, 8, 12, 16) if n <= order):
        rest = unexplained_by(gram, np.arange(1, na + 1))
        if (score := count * np.log(rest[0, 0] + _FLOOR * count) + price * na) < best:
            best, chosen = score, (na, starts[:0])
        # A row for each delay: its lags in turn, then the output.
        rows = np.pad(order + 1 + starts[:, None] + np.arange(order), ((0, 0), (0, 1)))
        blocks = rest[rows[:, :, None], rows[:, None]] + _FLOOR * count * np.eye(order + 1)
        last = np.square(np.linalg.cholesky(blocks)[:, -1])
        losses = last[:, ::-1].cumsum(axis=1)[:, -2::-1]
        # Choosing among many delays costs about one more parameter.
        scores = count * np.log(losses) + price * (na + 2 + np.arange(order))
        scores += _PRICE_OF_A_SAMPLE * price * starts[:, None]
        row, extra = np.unravel_index(np.argmin(scores), scores.shape)
        if scores[row, extra] < best:
            best, chosen = scores[row, extra], (na, starts[row] + np.arange(extra + 1))
    return chosen


def _overlooked(
    segments: Sequence[Segment], model: _Arx, tried: list[Indices], most: int
) -> list[Indices]:
    """Return for each input the new delays that lead up to where the model's errors follow it."""
    far = [own[:0] for own in tried]
    if min(own.max(initial=0) for own in tried) >= most:
        return far
    tables = [np.column_stack([model.errors(u, y), u]) for u, y in segments]
    errors, *inputs = end_to_end(tables, most + _WIDEST).T
    errors -= np.nanmean(errors)
    count = int(np.sum(~np.isnan(errors)))
    for j, u in enumerate(inputs):
        white = autoregression(lagged_products(u[:, None], 4)[:, 0, 0], len(u))[0]
        pair = np.column_stack([errors, convolved(u, white)])
        products = lagged_products(pair, most + _WIDEST)
        squares = count * products[:, 0, 1] ** 2 / (products[0, 0, 0] * products[0, 1, 1] + 1e-300)
        # A response is sharp or spread out; each lag adds 1 by chance.
        gains = np.maximum(squares, np.convolve(squares - 2, np.ones(_WIDEST), "same"))
        gains[tried[j]] = 0.0
        last, peak = tried[j][-1], int(np.argmax(gains))
        if gains[peak] < 3 * np.log(count):
            # Lags that reach past the last delay tried may only stand in for later ones.
            peak = last + _NEAR // 2 if model.lags[j].max(initial=-1) >= last else -_WIDEST - 1
        lags = np.arange(max(peak + _WIDEST - _NEAR, tried[j][0]), min(peak + _WIDEST, most) + 1)
        far[j] = np.setdiff1d(lags, tried[j])
    return far


def _refined(part: list[Segment], delays: Indices, least: Indices, arx: _Arx) -> Indices:
    """Shorten the delays while small models gain by it, if those can be trusted over ARX.

    Noise on the output hides the first, small coefficients from ARX, which then answers late; OE
    models that match its errors know better. On a smooth input ARX's many coefficients imitate any
    delay, so small models decide even if they leave more, with that left to a model of the noise.
    """
    count = sum(len(y) for _, y in part)
    # Those may leave so much that feedback would pass for a direct term.
    least = np.maximum(least, np.minimum(delays, 1)) if arx.blurred else least

    @cache
    def misfit(nb: int, nf: int, *nk: int) -> float:
        with suppress(DataError):
            fit: Any = fit_oe(unitless(part), nb, nf, nk, True, 15, 2 * arx.blurred).training
            price = fit.parameters * np.log(count) / count
            return float(np.log(fit.rmse[0] ** 2 / arx.variance + 1e-3) + price)
        return np.inf

    def score(nk: Indices) -> float:
        """Try more orders only where the first comes close to ARX."""
        first = misfit(2, 2, *nk)
        others = () if np.inf > first > 3 else ((1, 1), (1, 2), (2, 3))
        return min([first, *(misfit(*orders, *nk) for orders in others)])

    best = min((np.maximum(delays - back, least) for back in (0, 6, 12, 18)), key=score)
    if score(best) > 3:
        return delays
    for stride, move in product((8, 4, 2, 1), np.eye(len(delays), dtype=np.int64)):
        for sign in (-1, 1):
            while score(other := np.clip(best + sign * stride * move, least, delays)) < score(best):
                best = other
    matches = score(best) < 0.05 + 6 * len(best) * np.log(count) / count
    return best if matches or arx.blurred else delays


def _with_history(segment: Segment, depth: int) -> Segment:
    """Take the inputs to have stood still before a step test, whose only event comes early."""
    moves = np.square(np.diff(segment.u, axis=0))
    if not (moves[: 2 * depth].sum(axis=0) > 0.9 * moves.sum(axis=0)).any():
        return segment
    before = ((depth, 0), (0, 0))
    return Segment(
        np.pad(segment.u, before, "edge"), np.pad(segment.y, before, constant_values=np.nan)
    )
