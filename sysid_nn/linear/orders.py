"""`delayest` and `order_search`: many ARX fits from one pass over the data."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from itertools import product
from typing import TYPE_CHECKING, Any

import numpy as np

from sysid_nn.arrays import Indices, bridged
from sysid_nn.data.covariances import given, moments
from sysid_nn.data.excitation import check_consecutive
from sysid_nn.data.experiments import Experiments, Records, Segment, as_records
from sysid_nn.data.record import Data
from sysid_nn.data.regressors import order_matrix
from sysid_nn.errors import DataError, SettingError, one_of, whole_number
from sysid_nn.linear.arx import arx
from sysid_nn.linear.correlation import with_inputs
from sysid_nn.linear.feedback import controlled_inputs
from sysid_nn.linear.oe import oe
from sysid_nn.linear.polynomial import PolynomialModel
from sysid_nn.optimize.information import information
from sysid_nn.threads import single_threaded_blas

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure

# In units of the output's variance: sums of products cannot tell smaller losses apart.
_FLOOR = 2e-11
# In parameters. Of delays that explain the data alike, as for one sine, the shortest is safest.
_PRICE_OF_A_SAMPLE = 0.05
_LONGEST_REFINED = 20_000
_MOST_LAGS = 2000
# Rows times regressors squared, in a search that the user did not ask for.
_MOST_PRODUCTS = 4e10
_MOST_STRUCTURES = 100_000


@single_threaded_blas()
def delayest(data: Records, *, max_delay: int | None = None, per_output: bool = False) -> Indices:
    """Return each input's `nk`: the first lag of the ARX or small OE model that BIC prefers.

    Orders and delays are searched together, up to `max_delay` samples (by default 100, or a fifth
    of a short record, and further if that finds nothing). An input gets its least delay to any
    output, or with `per_output` a matrix (ny, nu). An input with no visible effect gets 1; if no
    input has one, the data is refused. Spikes in the outputs are left out.

    >>> from sysid_nn import Data, prbs
    >>> delayest(Data(u=prbs(255), y=np.roll(prbs(255), 7)))
    array([7])
    """
    records = [record.despike() for record in as_records(data)]
    signature = with_inputs(records, "A delay").signature
    scaled = (signature.scaled(record) for record in records)
    segments = [Segment(bridged(u), y) for u, y in scaled if len(u)]
    longest = max(len(segment.u) for segment in segments)
    most = min(100, longest // 5) if max_delay is None else whole_number("max_delay", max_delay)
    if most > (limit := min(longest // 2, _MOST_LAGS)):
        raise SettingError(
            f"max_delay is {most}, but the limit for this data is {limit}. Lower it."
        )
    delays, rows = _all_delays(segments, most), sum(len(u) for u, _ in segments)
    affordable = int(min(_MOST_LAGS, np.sqrt(_MOST_PRODUCTS / rows))) // len(signature.inputs)
    further = min(limit, affordable)
    # A delay at the very end of the range may stand in for a longer one.
    if max_delay is None and further > most and (delays.min() > most or (delays == most).any()):
        delays, most = _all_delays(segments, further), further
    if delays.min() > most:
        wider = f"raise max_delay (up to {limit})" if most < limit else "use a longer record"
        raise DataError(
            f"No input shows any effect on an output within {most} samples, so no delay can be "
            f"found. Check that these are the right channels, excite the plant more, or {wider}."
        )
    found = delays if per_output else delays.min(axis=0)
    return np.where(found > most, 1, found)


def _all_delays(segments: Sequence[Segment], most: int) -> Indices:
    """Return the delays (ny, nu) through the plant; `most + 1` where there is no effect."""
    nu, ny = segments[0].u.shape[1], segments[0].y.shape[1]
    alone = [[Segment(u, y[:, [i]]) for u, y in segments] for i in range(ny)]
    delays = np.array([_delays(one, most, np.zeros(nu, int)) for one in alone])
    # A controller also ties u(t) to y(t), and that is no path through the plant.
    if most and (delays == 0).any() and (controlled := controlled_inputs(segments)).any():
        delays = np.array([_delays(one, most, 1 * controlled) for one in alone])
    return delays


def _delays(segments: Sequence[Segment], most: int, least: Any) -> Indices:
    """Return one output's delays, from `least` on; `most + 1` for an input that does nothing."""
    nu, longest = len(least), max(len(segment.u) for segment in segments)
    for order in (n for n in (16, 8, 4, 2, 1) if 20 * n <= max(longest, 20)):
        depth = most + order
        known = [_with_history(segment, depth) for segment in segments]
        gram, places, count = moments(known, [range(order + 1)] + [range(depth)] * nu)
        if count >= max(10 * order, np.sum([np.isfinite(y).sum() for _, y in segments]) / 4):
            break
    if count < 4:
        check_consecutive(segments, "Finding a delay")
        raise DataError("Too few consecutive samples to find a delay. Use a longer record.")
    price, windows = np.log(count), [place[:0] for place in places[1:]]
    # Each input is first judged beside all lags of the others, if the data can bear that.
    windows = list(places[1:]) if count > 4 * len(gram) else windows
    delays, size, variance = np.full(nu, most + 1), 0, 1.0
    for j in list(range(nu)) * (1 if nu == 1 else 2):
        own = np.concatenate([places[0], places[1 + j]])
        left = given(gram, np.concatenate([own[:0], *windows[:j], *windows[j + 1 :]]))
        left, best = left[np.ix_(own, own)], np.inf
        firsts = np.arange(least[j], most + 1)
        for na in (n for n in (0, 1, 2, 3, 4, 6, 8, 12, 16) if n <= order):
            rest = given(left, np.arange(1, na + 1))
            if (score := count * np.log(rest[0, 0] + _FLOOR * count) + price * na) < best:
                best, delays[j], windows[j] = score, most + 1, own[:0]
            # A row for each delay: its lags in turn, then the output.
            chosen = np.pad(order + 1 + firsts[:, None] + np.arange(order), ((0, 0), (0, 1)))
            blocks = rest[chosen[:, :, None], chosen[:, None]] + _FLOOR * count * np.eye(order + 1)
            last = np.square(np.linalg.cholesky(blocks)[:, -1])
            losses = last[:, ::-1].cumsum(axis=1)[:, -2::-1]
            # Choosing among many delays costs about one more parameter.
            scores = count * np.log(losses) + price * (na + 2 + np.arange(order))
            scores += _PRICE_OF_A_SAMPLE * price * firsts[:, None]
            row, extra = np.unravel_index(np.argmin(scores), scores.shape)
            if scores[row, extra] < best:
                best, delays[j] = scores[row, extra], firsts[row]
                windows[j] = own[chosen[row, : extra + 1]]
                size, variance = na + int(extra) + 1, losses[row, extra] / count
    # Noise on the output shows as a high order.
    if size >= 5 and count <= _LONGEST_REFINED and (acting := delays <= most).any():
        records = [Data(u=u[:, acting], y=y) for u, y in segments]
        delays[acting] = _refined(records, delays[acting], least[acting], variance)
    return delays


def _refined(records: list[Data], delays: Indices, least: Indices, variance: float) -> Indices:
    """Shorten the delays while small OE models gain by it, if those match ARX's `variance`.

    Noise on the output hides the first, small coefficients from ARX, which then answers late.
    """
    count = sum(map(len, records))

    @cache
    def score(*nk: int) -> float:
        scores = [np.inf]
        for nb, nf in ((2, 2), (1, 1), (1, 2), (2, 3)):
            with suppress(DataError):
                fit: Any = oe(records, nb, nf, nk, max_iterations=15).training
                price = fit.parameters * np.log(count) / count
                scores.append(np.log(fit.rmse[0] ** 2 / variance + 1e-3) + price)
            if np.inf > min(scores) > 3:
                break
        return min(scores)

    starts = (np.maximum(delays - back, least) for back in (0, 6, 12, 18))
    if score(*(best := min(starts, key=lambda nk: score(*nk)))) > 3:
        return delays
    for stride, move in product((8, 4, 2, 1), np.eye(len(delays), dtype=np.int64)):
        for sign in (-1, 1):
            while score(*(other := np.clip(best + sign * stride * move, least, delays))) < score(
                *best
            ):
                best = other
    return best if score(*best) < 0.05 + 6 * len(best) * np.log(count) / count else delays


def _with_history(segment: Segment, depth: int) -> Segment:
    """Take the inputs to have stood still before a step test, whose only event comes early."""
    moves = np.square(np.diff(segment.u, axis=0))
    if not (moves[: 2 * depth].sum(axis=0) > 0.9 * moves.sum(axis=0)).any():
        return segment
    before = ((depth, 0), (0, 0))
    return Segment(
        np.pad(segment.u, before, "edge"), np.pad(segment.y, before, constant_values=np.nan)
    )


@dataclass(frozen=True, eq=False)
class OrderSearch:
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
        from sysid_nn.plots.analysis import plot_orders

        rows = {name: int(self.table[name].argmin()) for name in ("FPE", "AIC", "BIC")}
        shown = "{}: na = {na}, nb = {nb}, nk = {nk}".format
        chosen = {shown(name, **_structure(self.table, row)): row for name, row in rows.items()}
        return plot_orders(
            self.table["parameters"].to_numpy(), self.table["loss"].to_numpy(), chosen
        )

    def __repr__(self) -> str:
        return f"{self._title}\n{self.table.head().to_string(index=False)}"

    def _repr_html_(self) -> str:
        return f"<p>{self._title}</p>{self.table.head().to_html(index=False)}"

    @property
    def _title(self) -> str:
        return f"The best of {len(self.table)} ARX structures, by {self.criterion}"


@single_threaded_blas()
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
    spans = [range(max(nas) + 1)] * ny + [*map(range, first, last)]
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
            log_loss = np.log(np.maximum(errors**2, 100 * _FLOOR)).sum() + units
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
    return sorted({whole_number(name, n) for n in (orders if np.iterable(orders) else [orders])})


def _structure(table: pd.DataFrame, row: int) -> dict[str, Any]:
    return {name: table[name].tolist()[row] for name in ("na", "nb", "nk")}
