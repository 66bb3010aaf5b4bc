"""Which past outputs and inputs a model looks at, and the matrix of their values."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from sysid_nn.base import formatting
from sysid_nn.base.arrays import Array, Indices, Mask, as_columns, complete_rows
from sysid_nn.base.formatting import quoted
from sysid_nn.data.experiments import Records, Segment, aligned, as_records, unbroken
from sysid_nn.data.record import Channels
from sysid_nn.errors import MOST_VALUES, DataError, SettingError, whole_number, within_limit

if TYPE_CHECKING:
    import pandas as pd

type Orders = int | Sequence[int] | Sequence[Sequence[int]] | Indices
type Lags = Sequence[int] | Sequence[Sequence[int]] | Mapping[str, Sequence[int]]

_LONGEST_LAG = 1_000_000


def order_matrix(name: str, orders: Any, n_rows: int, n_columns: int) -> Indices:
    """Spread a number, or a list with an entry for each column, over a row for each output.

    >>> order_matrix("nb", [2, 3], 1, 2)
    array([[2, 3]])
    """
    given = np.array(orders, dtype=object)
    if given.shape not in ((), (n_columns,), (n_rows, n_columns)):
        raise SettingError(
            f"{name} has shape {given.shape}. Give one number, a list of {n_columns} (one for each "
            f"channel), or a {n_rows} by {n_columns} matrix with a row for each output."
        )
    for order in given.ravel():
        if whole_number(name, order) > _LONGEST_LAG:
            raise SettingError(f"{name} is {order}, but the limit is {_LONGEST_LAG:,}. Lower it.")
    return np.broadcast_to(given.astype(np.int64), (n_rows, n_columns)).copy()


class Taps(NamedTuple):
    """Regressors as (channel, lag) pairs; the channels are the outputs, then the inputs.

    `used[i, k]` says whether output i's own orders include regressor k.
    """

    channels: Indices
    lags: Indices
    used: Mask

    @property
    def depth(self) -> int:
        """The longest lag."""
        return int(self.lags.max(initial=0))

    def of_output(self, output: int) -> Taps:
        """Return the regressors in one output's equation."""
        used = self.used[output]
        return Taps(self.channels[used], self.lags[used], self.used[:, used])

    def labels(self, names: Sequence[str]) -> list[str]:
        """Return a label such as `force(t-1)` for each, given the channels' names."""
        return [
            f"{names[channel]}(t-{lag})" if lag else f"{names[channel]}(t)"
            for channel, lag in zip(self.channels, self.lags, strict=True)
        ]

    def orders(self, n_inputs: int) -> str:
        """Return `[na nb nk]` as text, each wide enough to hold any chosen lags."""
        ny = len(self.used)
        last = np.zeros((ny, ny + n_inputs), dtype=np.int64)
        first = np.full_like(last, self.depth + 1)
        outputs, taps = np.nonzero(self.used)
        np.maximum.at(last, (outputs, self.channels[taps]), self.lags[taps])
        np.minimum.at(first, (outputs, self.channels[taps]), self.lags[taps])
        nb = np.maximum(last - first + 1, 0)[:, ny:]
        return formatting.orders(last[:, :ny], nb, np.where(nb > 0, first[:, ny:], 0))

    def values(self, signals: Array) -> Array:
        """Return a row of regressors for each row of `signals` from `depth` on."""
        depth, count = self.depth, max(len(signals) - self.depth, 0)
        columns = np.empty((len(self.lags), count))
        for column, channel, lag in zip(columns, self.channels, self.lags, strict=True):
            column[:] = signals[depth - lag : depth - lag + count, channel]
        return columns.T

    def rows(self, segments: Sequence[Segment], size: int = 4096) -> Iterator[tuple[Array, Array]]:
        """Yield blocks of complete rows, with the outputs (perhaps NaN) that they predict."""
        for u, y in segments:
            for first in range(0, len(y) - self.depth, size):
                span = slice(first, first + self.depth + size)
                values = self.values(np.hstack([y[span], u[span]]))
                targets, complete = y[span][self.depth :], complete_rows(values)
                yield (values, targets) if complete.all() else (values[complete], targets[complete])

    def check_reach(self, segments: Sequence[Segment], settings: str | None = None) -> None:
        """Refuse data in which no row of regressors fits; `settings` are what to lower."""
        longest = max((len(segment.y) for segment in segments), default=0)
        if longest <= self.depth:
            record = "the record" if len(segments) <= 1 else "the longest unbroken stretch"
            raise DataError(
                f"The regressors reach back {self.depth} samples, but {record} has {longest}. "
                f"Lower {settings or 'the orders or nk'}, or use a longer record."
            )


class Regressors:
    """The lags `y(t-1) .. y(t-na)` of each output, then `u(t-nk) .. u(t-nk-nb+1)` of each input.

    An order is a number, a list with an entry for each channel, or a matrix with a row for each
    output. `output_lags` replaces `na`, and `input_lags` replaces `nb` and `nk`: each is a list of
    lags for all channels, a list of lists, or a dict by channel name.

    >>> from sysid_nn import Data
    >>> data = Data(u=[1, 2, 3, 4], y=[5, 6, 7, 8], inputs="u", outputs="y")
    >>> Regressors(1, 2, 1).matrix(data)
            y(t-1)  u(t-1)  u(t-2)
    sample
    2          6.0     2.0     1.0
    3          7.0     3.0     2.0
    """

    def __init__(
        self,
        na: Orders | None = None,
        nb: Orders | None = None,
        nk: Orders = 1,
        *,
        output_lags: Lags | None = None,
        input_lags: Lags | None = None,
    ) -> None:
        if na is not None and output_lags is not None:
            raise SettingError("Give na or output_lags, not both.")
        if nb is not None and input_lags is not None:
            raise SettingError("Give nb or input_lags, not both.")
        self.na, self.nb, self.nk = na, nb, nk
        self.output_lags, self.input_lags = output_lags, input_lags

    def taps(self, inputs: Channels, outputs: Channels) -> Taps:
        """Resolve the orders for these channels."""
        ny = len(outputs)
        own = _lag_table("output_lags", self.output_lags, ("na", self.na), 1, outputs, ny)
        driving = _lag_table("input_lags", self.input_lags, ("nb", self.nb), self.nk, inputs, ny)
        if any(0 in lags for channel in own for lags in channel):
            raise SettingError("output_lags holds 0, the output that is predicted. Start from 1.")
        found = [
            (channel, lag, [lag in lags for lags in by_output])
            for channel, by_output in enumerate(own + driving)
            for lag in sorted(set().union(*by_output))
        ]
        if not found:
            raise SettingError("These orders leave no regressor. Raise na or nb above 0.")
        channels, lags, used = zip(*found, strict=True)
        return Taps(np.array(channels), np.array(lags), np.array(used).T)

    def labels(self, data: Records) -> list[str]:
        """Return the regressors' labels, such as `force(t-1)`."""
        first = as_records(data)[0]
        taps = self.taps(first.input_channels, first.output_channels)
        return taps.labels(first.outputs + first.inputs)

    def matrix(self, data: Records, outputs: Any = None) -> pd.DataFrame:
        """Return the NARX matrix, or the OE one if simulated `outputs` replace the measured.

        The index is the sample that a row predicts, under the experiment for a list. A row is left
        out if it would reach before a segment's start, or if its output or a regressor is missing.
        """
        import pandas as pd

        records = as_records(data)
        several = isinstance(data, list | tuple)
        first = records[0]
        taps = self.taps(first.input_channels, first.output_channels)
        simulated = [None] * len(records) if outputs is None else outputs if several else [outputs]
        if len(simulated) != len(records):
            raise DataError(f"Give outputs as a list of {len(records)}, one for each experiment.")
        size = len(taps.lags) * sum(map(len, records))
        within_limit(size, 10 * MOST_VALUES, "values", "Lower the orders, or take fewer rows")
        frames, segments = [], []
        for (u, measured), given in zip(aligned(records), simulated, strict=True):
            y = measured if given is None else as_columns(given, "outputs")
            if y.shape != measured.shape:
                raise DataError(f"outputs has shape {y.shape}; give the data's, {measured.shape}.")
            kept = np.zeros(len(y), dtype=bool)
            for rows in unbroken(u):
                kept[rows][taps.depth :] = True
                segments.append(Segment(u[rows], y[rows]))
            values = taps.values(np.hstack([y, u]))
            kept = kept[taps.depth :] & complete_rows(values) & complete_rows(y[taps.depth :])
            index = pd.Index(taps.depth + np.flatnonzero(kept), name="sample")
            frames.append(pd.DataFrame(values[kept], index, self.labels(first)))
        taps.check_reach(segments)
        return pd.concat(dict(enumerate(frames)), names=["experiment"]) if several else frames[0]

    def __repr__(self) -> str:
        given = (f"{name}={value}" for name, value in vars(self).items() if value is not None)
        return f"Regressors({', '.join(given)})"


def _lag_table(
    name: str, chosen: Any, order: tuple[str, Any], delay: Any, channels: Channels, ny: int
) -> list[list[range | set[int]]]:
    """Return each channel's lags in each output's equation."""
    count = len(channels)
    if chosen is None:
        if order[1] is None and count:
            raise SettingError(f"{order[0]} is not given. Give {order[0]} or {name}.")
        sizes = order_matrix(order[0], 0 if order[1] is None else order[1], ny, count)
        firsts = order_matrix("nk", delay, ny, count)
        return [
            [range(first, first + size) for first, size in zip(*pair, strict=True)]
            for pair in zip(firsts.T, sizes.T, strict=True)
        ]
    if isinstance(chosen, Mapping):
        if unknown := set(chosen) - set(channels.names):
            raise SettingError(f"{name} names {quoted(unknown)}; use {quoted(channels.names)}.")
        chosen = [chosen.get(channel, ()) for channel in channels.names]
    elif np.iterable(chosen) and not any(map(np.iterable, chosen)):
        chosen = [chosen] * count
    if not np.iterable(chosen) or len(list(chosen)) != count or not all(map(np.iterable, chosen)):
        raise SettingError(
            f"{name} must be a list of lags, or {count} lists, one for each channel."
        )
    return [[{whole_number(f"A lag in {name}", lag) for lag in lags}] * ny for lags in chosen]
