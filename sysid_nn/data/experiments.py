"""One or several records as the estimators see them: checked, scaled, and cut at gaps."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import repeat
from typing import Any, NamedTuple

import numpy as np

from sysid_nn.base.arrays import Array, Indices, bridged, complete_rows, stretches
from sysid_nn.base.immutable import Immutable
from sysid_nn.data.faults import copied_columns, copy_sentence
from sysid_nn.data.record import Channels, Data
from sysid_nn.errors import DataError

type Records = Data | Sequence[Data]
# Two logs of one rig give slightly different mean sample times.
_SAME_DT = 1e-3
# Missing samples in a row that are bridged in an input.
SHORT_GAP = 3
_CHANNEL_KEYS = ("name", "unit", "centre", "spread", "range")
PART = 4000


class Scale(Immutable):
    """Maps each column to `(value - centre) / spread`."""

    centre: Array
    spread: Array

    @classmethod
    def of(cls, tables: Sequence[Array], centred: bool = True) -> Scale:
        """Return the scale that gives the pooled columns unit mean square about their centre."""
        centres, spreads = [], []
        for k in range(tables[0].shape[1]):
            column = np.concatenate([table[:, k] for table in tables])
            column = column[~np.isnan(column)]
            centres.append(column.mean() if centred else 0.0)
            peak = np.abs(column - centres[-1]).max()
            varies = peak > 1e-14 * abs(centres[-1])
            spreads.append(
                peak * np.sqrt(np.mean(((column - centres[-1]) / peak) ** 2)) if varies else 1.0
            )
        return cls(np.array(centres, dtype=float), np.array(spreads, dtype=float))

    @classmethod
    def identity(cls, n_columns: int) -> Scale:
        """Return the scale that changes nothing."""
        return cls(np.zeros(n_columns), np.ones(n_columns))

    def apply(self, table: Array) -> Array:
        """Return physical values scaled."""
        return (table - self.centre) / self.spread

    def undo(self, table: Array) -> Array:
        """Return scaled values in physical units."""
        return table * self.spread + self.centre


class Signature(Immutable, stored_type="signals"):
    """What a model takes and gives: channels, their scales, and the sample time (0: continuous).

    `seen` has the lowest, then the highest, value in estimation of each input, then each output.
    """

    inputs: Channels
    outputs: Channels
    dt: float
    u_scale: Scale
    y_scale: Scale
    time_unit: str = ""
    seen: Array | None = None

    def _to_stored(self) -> dict[str, Any]:
        stored: dict[str, Any] = {"sample_time": self.dt, "time_unit": self.time_unit}
        ranges = repeat(None) if self.seen is None else iter(self.seen.T.tolist())
        for role, scale in (("inputs", self.u_scale), ("outputs", self.y_scale)):
            own = getattr(self, role)
            rows = zip(own.names, own.units, scale.centre, scale.spread, ranges, strict=False)
            stored[f"{role}_named"] = own.named
            stored[role] = [dict(zip(_CHANNEL_KEYS, row, strict=True)) for row in rows]
        return stored

    @classmethod
    def _from_stored(cls, entries: dict[str, Any]) -> Signature:
        channels, scales, seen = [], [], list[Any]()
        for role in ("inputs", "outputs"):
            columns = (tuple(channel[key] for channel in entries[role]) for key in _CHANNEL_KEYS)
            names, units, centres, spreads, ranges = columns
            channels.append(Channels(names, units, entries[f"{role}_named"]))
            scales.append(Scale(np.array(centres, float), np.array(spreads, float)))
            seen += ranges
        dt = float(entries["sample_time"])
        limits = None if None in seen else np.array(seen, float).T
        return cls(channels[0], channels[1], dt, scales[0], scales[1], entries["time_unit"], limits)

    def centred_on(self, u: Array, y: Array) -> Signature:
        """Return the signature whose scaled signals are zero at this physical point."""
        u_scale, y_scale = Scale(u, self.u_scale.spread), Scale(y, self.y_scale.spread)
        return replace(self, u_scale=u_scale, y_scale=y_scale)

    def scale_of(self, channels: Indices | list[int], n_hidden: int = 0) -> Scale:
        """Return the scale of some channels: unscaled hidden ones, the outputs, then the inputs."""
        scales = (Scale.identity(n_hidden), self.y_scale, self.u_scale)
        return Scale(*np.hstack([[scale.centre, scale.spread] for scale in scales])[:, channels])

    def physical(self, record: Data) -> tuple[Array, Array]:
        """Return a record's u and y, matched to these channels; no outputs gives NaN."""
        return matched(record, self.inputs, self.outputs, self.dt, self.time_unit)

    def scaled(self, record: Data) -> tuple[Array, Array]:
        """Return those scaled."""
        u, y = self.physical(record)
        return self.u_scale.apply(u), self.y_scale.apply(y)


class Segment(NamedTuple):
    """Consecutive samples of one experiment, with no input missing."""

    u: Array
    y: Array


def of_output(segments: Sequence[Segment], output: int) -> list[Segment]:
    """Return the segments with one output alone."""
    return [Segment(u, y[:, [output]]) for u, y in segments]


class Experiments(NamedTuple):
    """Estimation data in scaled units."""

    signature: Signature
    segments: list[Segment]

    @classmethod
    def of(cls, data: Records, centred: bool = True) -> Experiments:
        """Check and scale estimation data; unless `centred`, zero stays zero."""
        records = as_records(data)
        first = records[0]
        if not all(record.outputs for record in records):
            raise DataError("The data has no output, so there is nothing to fit. Give it a y.")
        channels, time_unit = (first.input_channels, first.output_channels), first.time_unit
        segments = [Segment(u[rows], y[rows]) for u, y in aligned(records) for rows in unbroken(u)]
        segments = [segment for segment in segments if not np.isnan(segment.y).all()]
        if not segments:
            raise DataError("No sample has both its inputs and an output. Use another record.")
        inputs, outputs = [segment.u for segment in segments], [segment.y for segment in segments]
        seen = [*_ranges(inputs, first.inputs, "input"), *_ranges(outputs, first.outputs, "output")]
        u_scale, y_scale = Scale.of(inputs, centred), Scale.of(outputs, centred)
        for copy, sources in copied_columns(np.concatenate(inputs)).items():
            raise DataError(
                f"The input {copy_sentence(first.inputs, copy, sources)}, so the data cannot tell "
                "their effects apart. Leave it out, or use a record in which they move separately."
            )
        return cls(
            Signature(*channels, first.dt, u_scale, y_scale, time_unit, np.array(seen).T),
            [Segment(u_scale.apply(u), y_scale.apply(y)) for u, y in segments],
        )

    @property
    def n_inputs(self) -> int:
        """The number of inputs."""
        return len(self.signature.inputs)

    @property
    def n_outputs(self) -> int:
        """The number of outputs."""
        return len(self.signature.outputs)


def unitless(segments: list[Segment], like: Signature | None = None) -> Experiments:
    """Return scaled segments as data in its own right, so that a fit gives a model between them."""
    nu, ny = (table.shape[1] for table in segments[0])
    inputs = like.inputs if like else Channels.of(None, nu, "u", {})
    outputs = like.outputs if like else Channels.of(None, ny, "y", {})
    return Experiments(
        Signature(inputs, outputs, 1.0, Scale.identity(nu), Scale.identity(ny)), segments
    )


def as_records(data: Records) -> list[Data]:
    """Return one record, or several, as a list."""
    records = list(data) if isinstance(data, list | tuple) else [data]
    if not records or not all(isinstance(record, Data) for record in records):
        raise DataError(
            f"Expected a Data or a list of them, but got {type(data).__name__}. Make one with "
            "sn.Data(u=..., y=...) or sn.read(...), and pass it first."
        )
    return records  # type: ignore[return-value]


def matched(
    record: Data, inputs: Channels, outputs: Channels, dt: float, time_unit: str = ""
) -> tuple[Array, Array]:
    """Return a record's u and y in the order of these channels, with short gaps in u bridged.

    A `dt` of 0 takes any.
    """
    if time_unit and record.time_unit not in ("", time_unit):
        raise DataError(
            f"The data's time is in {record.time_unit}, but {time_unit} is needed. Convert it with "
            f"data.replace(dt=..., time_unit={time_unit!r})."
        )
    if dt and abs(record.dt / dt - 1) > _SAME_DT:
        raise DataError(
            f"The data's sample time is {record.dt:g}, but {dt:g} is needed. Give the right dt "
            f"when you make or read the data, or use data.resample({dt:g})."
        )
    u = short_gaps_bridged(record.u.take(inputs.positions_in(record.input_channels, "input"), 1))
    if not record.outputs:
        return u, np.full((len(u), len(outputs)), np.nan)
    return u, record.y.take(outputs.positions_in(record.output_channels, "output"), axis=1)


def short_gaps_bridged(u: Array) -> Array:
    """Return inputs with each short gap between two known values filled by its expected value.

    That is a line for a slow input and the mean for a white one; a line there would bias the gains.
    """
    if not (missing := np.isnan(u)).any():
        return u
    filled = u.copy()
    for column, line, gaps in zip(filled.T, bridged(u).T, missing.T, strict=True):
        mean, moves = line.mean(), np.nan_to_num(np.diff(column)) ** 2
        pairs = max(np.sum(~gaps[1:] & ~gaps[:-1]), 1)
        likeness = max(1 - moves.sum() / pairs / (2 * np.var(line) + 1e-300), 0.0)
        expected = mean + 2 * likeness / (1 + likeness**2) * (line - mean)
        for rows in stretches(gaps):
            if rows.start and rows.stop < len(u) and rows.stop - rows.start <= SHORT_GAP:
                column[rows] = expected[rows]
    return filled


def aligned(records: Sequence[Data], any_dt: bool = False) -> list[tuple[Array, Array]]:
    """Return each record's u and y in the order of the first one's channels."""
    first = records[0]
    clock = (0.0, "") if any_dt else (first.dt, first.time_unit)
    return [matched(r, first.input_channels, first.output_channels, *clock) for r in records]


def unbroken(u: Array) -> list[slice]:
    """Return the rows of each segment: an input that is still missing starts a new one."""
    return stretches(complete_rows(u))


def _ranges(tables: list[Array], names: Sequence[str], role: str) -> Iterator[tuple[float, float]]:
    """Yield each channel's lowest and highest value, or refuse one that does not vary."""
    for k, name in enumerate(names):
        column = np.concatenate([table[:, k] for table in tables])
        column = column[~np.isnan(column)]
        if not len(column):
            raise DataError(f"Every sample of the {role} '{name}' is missing. Leave it out.")
        if len(column) == 1:
            raise DataError(
                "The record has 1 usable sample, too few to fit. Use a longer record, with time "
                "running down the rows."
            )
        low, high = column.min(), column.max()
        if high - low <= 1e-14 * max(-low, high):
            raise DataError(
                f"The {role} '{name}' is constant at {column[0]:g}, so the data cannot tell how "
                f"the plant responds. Leave it out, or use a record in which it changes."
            )
        yield low, high


def with_inputs(data: Records, task: str) -> Experiments:
    """Return checked and scaled data, or refuse a plain time series."""
    if not (experiments := Experiments.of(data)).n_inputs:
        raise DataError(f"{task} needs an input, but the data has none. Give it a u.")
    return experiments


def liveliest(segments: Sequence[Segment], size: int = PART) -> Sequence[Segment]:
    """Return about `size` samples: the stretches in which the signals vary most.

    Data of less than twice that size is returned itself.
    """
    if sum(len(segment.y) for segment in segments) < 2 * size:
        return segments
    pieces = [
        Segment(u[first : first + size], y[first : first + size])
        for u, y in segments
        for first in np.linspace(0, max(len(y) - size, 0), min(-(-len(y) // size), 16), dtype=int)
    ]

    def liveliness(piece: Segment) -> float:
        columns = [column[~np.isnan(column)] for column in (*piece.u.T, *piece.y.T)]
        return min(len(column) * column.var() if len(column) else 0.0 for column in columns)

    pieces.sort(key=liveliness, reverse=True)
    return pieces[: 1 + int(np.searchsorted(np.cumsum([len(y) for _, y in pieces]), size))]
