"""`delayest` and `order_search`: a plant's delays and orders, from ARX fits by sums of products."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from itertools import islice, product
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import numpy as np

from sysid_nn.base.arrays import Array, Indices, bridged
from sysid_nn.base.formatting import Printable
from sysid_nn.base.process import public
from sysid_nn.data.diagnosis import check_consecutive, controlled_inputs
from sysid_nn.data.experiments import (
    Experiments,
    Records,
    Segment,
    as_records,
    liveliest,
    of_output,
    unitless,
    with_inputs,
)
from sysid_nn.data.lagged import (
    autoregression,
    convolved,
    end_to_end,
    lagged_products,
    moments,
    unexplained_by,
    weighted_lags,
)
from sysid_nn.data.regressors import order_matrix
from sysid_nn.errors import DataError, SettingError, one_of, whole_number
from sysid_nn.linear.arx import arx
from sysid_nn.linear.pem import fit_oe
from sysid_nn.linear.polynomial import PolynomialModel
from sysid_nn.metrics import information

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure

# In units of the output's variance: sums of products cannot tell smaller losses apart.
_LEAST_LOSS = 2e-11
# In parameters. Of delays that explain the data alike, as for one sine, the shortest is safest.
_PRICE_OF_A_SAMPLE = 0.05
# Delays that are tried together, the longest of all, and the lags that a response may take.
_NEAR, _LONGEST, _WIDEST = 100, 2000, 16
_REFINED_SAMPLES = 8000
# Of an input's variance: a lag that holds less of its own is no different from its neighbours.
_DISTINCT = 1e-3
# In units of the output's variance: sums of products cannot tell smaller losses apart.
_FLOOR = 2e-9
_MOST_LAGS = 2000
_MOST_STRUCTURES = 100_000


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
        firsts = list(map(np.union1d, firsts, far, strict=True))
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
    variance = (gram[0, 0] - gains @ gram[used, 0]) / count + _LEAST_LOSS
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
        if (score := count * np.log(rest[0, 0] + _LEAST_LOSS * count) + price * na) < best:
            best, chosen = score, (na, starts[:0])
        # A row for each delay: its lags in turn, then the output.
        rows = np.pad(order + 1 + starts[:, None] + np.arange(order), ((0, 0), (0, 1)))
        blocks = rest[rows[:, :, None], rows[:, None]] + _LEAST_LOSS * count * np.eye(order + 1)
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


@dataclass(frozen=True, eq=False, repr=False)
class OrderSearch(Printable):
    """`table` has a row for each ARX structure, best first by `criterion`; `model` is the best."""

    table: pd.DataFrame
    criterion: str
    model: PolynomialModel

    @property
    def best(self) -> dict[str, Any]:
        """The best `na`, `nb` and `nk`, as keywords for an estimator."""
        return _structure(self.table, 0)

    def plot(self) -> Figure:
        """Plot the loss against the number of parameters, and mark each criterion's choice."""
        from sysid_nn.plots.diagnostics import plot_orders

        rows = {name: int(self.table[name].argmin()) for name in ("FPE", "AIC", "BIC")}
        shown = "{}: na = {na}, nb = {nb}, nk = {nk}".format
        chosen = {shown(name, **_structure(self.table, row)): row for name, row in rows.items()}
        return plot_orders(
            self.table["parameters"].to_numpy(), self.table["loss"].to_numpy(), chosen
        )

    _table_style: ClassVar[dict[str, Any]] = {"index": False}

    def _parts(self) -> list[Any]:
        return [
            f"The best of {len(self.table)} ARX structures, by {self.criterion}",
            self.table.head(),
        ]


@public
def order_search(
    data: Records,
    na: int | Iterable[int] = range(1, 11),
    nb: int | Iterable[int] = range(1, 11),
    nk: Any = None,
    *,
    criterion: str = "BIC",
    offset: bool = True,
) -> OrderSearch:
    """Fit ARX models of every listed order to the same samples, and rank them.

    `nk` lists the delays to try, each a number or a list by input; by default it is what
    `delayest` finds. `criterion` is "FPE", "AIC", "AICc" or "BIC".

    >>> from sysid_nn import Data, prbs
    >>> order_search(Data(u=prbs(255), y=np.roll(prbs(255), 3))).best["nk"]
    3
    """
    import pandas as pd

    one_of("criterion", criterion, ("FPE", "AIC", "AICc", "BIC"))
    experiments = Experiments.of(data, centred=offset)
    ny, nu = experiments.n_outputs, experiments.n_inputs
    nas, nbs = _orders("na", na), _orders("nb", nb) if nu else [0]
    listed = ([delayest(data)] if nk is None else nk if np.iterable(nk) else [nk]) if nu else [0]
    nks = [order_matrix("nk", one, 1, nu)[0] for one in listed]
    if not 0 < len(nas) * len(nbs) * len(nks) <= _MOST_STRUCTURES:
        raise SettingError(f"Give na, nb and nk that make 1 to {_MOST_STRUCTURES:,} structures.")
    first, last = np.min(nks, axis=0), np.max(nks, axis=0) + max(nbs)
    spans = [range(max(nas) + 1)] * ny + [*map(range, first, last, strict=True)]
    if sum(map(len, spans)) > _MOST_LAGS:
        raise SettingError(f"These orders span more than {_MOST_LAGS} regressors. Lower them.")
    gram, places, count = moments(experiments.segments, spans, centred=offset)
    now, rows = [place[0] for place in places[:ny]], []
    units = 2 * np.log(experiments.signature.y_scale.spread).sum()
    for a, b, delays in product(nas, nbs, nks):
        lags = [p[k : k + b] for p, k in zip(places[ny:], delays - first, strict=True)]
        used = np.concatenate([*(place[1 : a + 1] for place in places[:ny]), *lags, now])
        if ny < len(used) <= count // 2:
            part = gram[np.ix_(used, used)] / count
            errors = np.diag(np.linalg.cholesky(part))[-ny:]
            log_loss = np.log(np.maximum(errors**2, _FLOOR)).sum() + units
            size = ny * (len(used) - ny + offset)
            delay = delays.tolist() if nu > 1 else int(delays.sum())
            row = {"na": a, "nb": b, "nk": delay, "parameters": size}
            rows.append(row | information(log_loss, count, size, ny))
    if not rows:
        check_consecutive(experiments.segments, f"A search up to na = {max(nas)}", max(nas))
        raise DataError(
            f"Only {count} sample(s) have all the lags of the highest orders, too few to compare "
            "them. Lower na, nb or nk, or use a longer record."
        )
    table = pd.DataFrame(rows).drop(columns="nAIC").sort_values(criterion, ignore_index=True)
    while True:
        best = _structure(table, 0)
        try:
            return OrderSearch(table, criterion, arx(data, **best, offset=offset))
        except DataError:  # The input is too poor for this structure, and so for any larger one.
            smaller = (table["na"] < best["na"]) | (table["nb"] < best["nb"])
            if (table := table[smaller].reset_index(drop=True)).empty:
                raise


def _orders(name: str, orders: Any) -> list[int]:
    listed = islice(orders, _MOST_STRUCTURES + 1) if np.iterable(orders) else [orders]
    return sorted({whole_number(name, n) for n in listed})


def _structure(table: pd.DataFrame, row: int) -> dict[str, Any]:
    return {name: table[name].tolist()[row] for name in ("na", "nb", "nk")}
