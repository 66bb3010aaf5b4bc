"""`order_search`: many ARX fits from one pass over the data."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import islice, product
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from sysid_nn.analysis.delays import delayest
from sysid_nn.base.formatting import Printable
from sysid_nn.base.statistics import information
from sysid_nn.base.threads import public
from sysid_nn.data.excitation import check_consecutive
from sysid_nn.data.experiments import Experiments, Records
from sysid_nn.data.lagged import moments
from sysid_nn.data.regressors import order_matrix
from sysid_nn.errors import DataError, SettingError, one_of, whole_number
from sysid_nn.linear.polynomial.arx import arx
from sysid_nn.linear.polynomial.model import PolynomialModel

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure

# In units of the output's variance: sums of products cannot tell smaller losses apart.
_FLOOR = 2e-9
_MOST_LAGS = 2000
_MOST_STRUCTURES = 100_000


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
