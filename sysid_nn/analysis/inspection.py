"""`inspect`: a log as it was understood, and what in it would harm a fit."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, overload

import numpy as np
import pandas as pd

from sysid_nn.base.arrays import Array, Mask, stretches
from sysid_nn.base.files import FilePath
from sysid_nn.data import faults
from sysid_nn.data.diagnosis import excitation_order
from sysid_nn.data.experiments import Records, as_records, unbroken
from sysid_nn.data.faults import copied_columns, copy_sentence
from sysid_nn.data.record import Data
from sysid_nn.errors import DataError, SettingError, plain_options
from sysid_nn.io.clock import find_clock
from sysid_nn.io.read import Columns, Log, Pick, as_choices, make_log, open_table, own_picks, pick
from sysid_nn.io.table import Column, DoubtfulNumberError, Options, Table, holds_stamps, values_of

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_WANTED_EXCITATION = 10
_FEW_CHANGES = 3
_SENTENCES = {
    "missing": "has {count} missing sample(s) in {runs} gap(s), {where}; {effect}.",
    "spikes": "has {runs} spike(s), one at {at}; if they are faults, fit with loss='robust'.",
    "clipped": "is clipped at {levels} in {runs} stretch(es), {where}; that biases a linear fit.",
    "frozen": "is frozen in {runs} stretch(es), {where}; if the sensor stuck, mark it as missing.",
}


@dataclass(frozen=True, eq=False)
class Inspection:
    """A record, its `columns` as understood, and `findings`: sentences on what would harm a fit.

    `marks` gives, for each channel and kind of fault, the samples that have it.
    """

    data: Data
    columns: pd.DataFrame
    summary: str
    findings: tuple[str, ...]
    marks: dict[str, dict[str, Mask]]

    def plot(self) -> Figure:
        """Plot each channel, with the samples that the findings speak of marked."""
        from sysid_nn.plots.signals import plot_faults

        data = self.data
        return plot_faults(
            data.plot(),
            data.time,
            np.hstack([data.y, data.u]),
            [self.marks[name] for name in data.outputs + data.inputs],
        )

    def __repr__(self) -> str:
        notes = [f"Note: {note}." for note in self.data.notes]
        findings = [f"- {finding}" for finding in self.findings]
        verdict = ["Findings:", *findings] if findings else ["Nothing found that would harm a fit."]
        table = self.columns.to_string(float_format="{:.6g}".format, na_rep="")
        return "\n".join([self.summary, *notes, "", table, "", *verdict])


@overload
def inspect(
    source: Data | FilePath | pd.DataFrame,
    inputs: Columns = ...,
    outputs: Columns = ...,
    time: Any = ...,
    dt: float | None = ...,
    **options: Any,
) -> Inspection: ...


@overload
def inspect(source: list[Data]) -> list[Inspection]: ...


@plain_options
def inspect(
    source: Records | FilePath | pd.DataFrame,
    inputs: Columns = None,
    outputs: Columns = None,
    time: Any = None,
    dt: float | None = None,
    **options: Any,
) -> Inspection | list[Inspection]:
    """Check a record, or a log with the arguments of `read`; without columns, all are checked.

    It looks for missing samples, spikes, clipped and frozen stretches, constant channels, inputs
    that excite too little or copy each other, and a clock among the channels. A list of records
    gives a list of inspections.

    >>> inspect(Data(u=np.ones(50), y=np.sin(np.arange(50)), inputs="valve")).findings
    ("'valve' is constant at 1, so it cannot be used in a fit.",)
    """
    if isinstance(source, Sequence) and not isinstance(source, str):
        return [inspect(r, inputs, outputs, time, dt, **options) for r in as_records(source)]
    if isinstance(source, Data):
        if options or any(given is not None for given in (inputs, outputs, time, dt)):
            raise SettingError(
                "A Data is inspected as it is. Give columns and options with a file."
            )
        data, summary = source, _sampling(source)
        roles = ["input"] * len(data.inputs) + ["output"] * len(data.outputs)
        rows = [
            _row(name, data.units.get(name, ""), role, signal)
            for (name, signal), role in zip(_signals(data).items(), roles, strict=True)
        ]
        clocks: list[str] = []
    else:
        log, assigned = _open(source, inputs, outputs, Options(time, dt, **options))
        data, rows = log.data, list(_file_rows(log, assigned))
        summary = f"{len(log.table)} rows, read as {_sampling(data)}; {_clock_source(log, dt)}"
        own = zip(data.inputs + data.outputs, log.picks, strict=True)
        clocks = [name for name, p in own if log.clock and p.column in log.clock.columns]
    marks: dict[str, dict[str, Mask]] = {}
    findings: list[str] = []
    for name, signal in _signals(data).items():
        marks[name] = _marks(signal, name in data.inputs)
        findings += _findings(data, name, signal, marks[name], name in clocks)
    findings += [
        f"{copy_sentence(data.inputs, *copy)}, so no fit can tell them apart; leave it out."
        for copy in copied_columns(data.u).items()
    ]
    return Inspection(data, pd.DataFrame(rows), summary + ".", tuple(findings), marks)


def _open(source: Any, inputs: Columns, outputs: Columns, options: Options) -> tuple[Log, bool]:
    """Return the log, and whether its channels have been given roles."""
    chosen = as_choices(inputs), as_choices(outputs)
    table = open_table(source, chosen[0] + chosen[1], options)
    if (
        picks := (pick(table, chosen[0]), pick(table, chosen[1]))
        if any(chosen)
        else own_picks(table)
    ):
        return make_log(table, *picks, options), True
    clock = find_clock(table, [], options)
    channels = [
        Pick(column, column.name or f"column {k}")
        for k, column in enumerate(table.columns)
        if not (clock and column in clock.columns)
        # A few numbers in a column are settings beside the table.
        and 50 * (np.sum(~np.isnan(_numbers(table, column))) - 1) >= len(table) - 1
    ]
    if not channels:
        raise DataError("The table has no column of numbers besides its clock. Check the file.")
    return make_log(table, [], channels, options), False


def _numbers(table: Table, column: Column) -> Array:
    """Return a column's numbers; none if it holds text. A doubtful number is still refused."""
    try:
        return (
            np.zeros(0) if holds_stamps(column) else values_of(column, table.label(column)).numbers
        )
    except DoubtfulNumberError:
        raise
    except DataError:
        return np.zeros(0)


def _file_rows(log: Log, assigned: bool) -> Iterator[dict[str, Any]]:
    roles = {
        own.column: "input" if k < len(log.data.inputs) else "output" if assigned else ""
        for k, own in enumerate(log.picks)
    }
    for column in log.table.columns:
        timing = log.clock is not None and column in log.clock.columns
        try:
            numbers = _numbers(log.table, column)
        except DataError:
            numbers = np.zeros(0)
        other = "clock" if timing else "" if len(numbers) else "text"
        yield _row(column.name, column.unit, roles.get(column, other), numbers)


def _row(name: str, unit: str, role: str, signal: Array) -> dict[str, Any]:
    seen = signal[~np.isnan(signal)]
    low, high = (seen.min(), seen.max()) if len(seen) else (np.nan, np.nan)
    return {
        "name": name,
        "unit": unit,
        "role": role,
        "min": low,
        "max": high,
        "missing": len(signal) - len(seen),
    }


def _sampling(data: Data) -> str:
    return f"{len(data)} samples at dt = {data.dt:g} {data.time_unit}".rstrip()


def _clock_source(log: Log, dt: float | None) -> str:
    if log.clock:
        return "the clock is " + " with ".join(map(log.table.label, log.clock.columns))
    if dt or log.table.dt:
        return "dt is as given" if dt else "the file states dt"
    return "the file has no clock, so give dt= (--dt)"


def _signals(data: Data) -> dict[str, Array]:
    return dict(zip(data.inputs + data.outputs, np.hstack([data.u, data.y]).T, strict=True))


def _marks(signal: Array, is_input: bool) -> dict[str, Mask]:
    marks = {"missing": np.isnan(signal)}
    # Pulses, limits and plateaus are what commanded signals are made of.
    levels = len(np.unique(signal[~marks["missing"]]))
    if not is_input and levels > 2:
        marks["spikes"] = faults.spikes(signal)
        marks["clipped"] = faults.clipped(np.where(marks["spikes"], np.nan, signal))
        marks["frozen"] = faults.frozen(signal) & ~marks["clipped"] & (levels >= 10)
    return {kind: mask for kind, mask in marks.items() if mask.any()}


def _findings(
    data: Data, name: str, signal: Array, marks: dict[str, Mask], is_clock: bool
) -> Iterator[str]:
    seen, is_input = signal[~np.isnan(signal)], name in data.inputs
    if not len(seen):
        yield f"Every sample of '{name}' is missing, so it cannot be used in a fit."
        return
    for kind, mask in marks.items():
        runs = stretches(mask)
        longest = max(runs, key=lambda run: run.stop - run.start)
        at = f"time {data.start + data.dt * longest.start:g} {data.time_unit}".rstrip()
        where = f"{longest.stop - longest.start} sample(s) from {at}"
        where = f"the longest {where}" if len(runs) > 1 else where
        levels = " and ".join(f"{level:g}" for level in np.unique(signal[mask])[:2])
        effect = "a long gap starts a new segment" if is_input else "fits leave them out"
        facts = {"count": mask.sum(), "runs": len(runs), "at": at, "where": where}
        yield f"'{name}' " + _SENTENCES[kind].format(**facts, levels=levels, effect=effect)
    steps = np.diff(seen)
    if not steps.any():
        yield f"'{name}' is constant at {seen[0]:g}, so it cannot be used in a fit."
    elif is_clock or (
        is_input
        and len(steps) > 5
        and np.mean(np.abs(steps / np.abs(steps).mean() - 1) < 0.2) > 0.95
    ):
        role = "an input" if is_input else "an output"
        yield f"'{name}' is {role}, but it rises steadily like a time column; leave it out."
    elif is_input:
        yield from _excitation(name, signal, int(np.count_nonzero(steps)))


def _excitation(name: str, signal: Array, changes: int) -> Iterator[str]:
    column = signal[:, None]
    order, tested = excitation_order([column[r] for r in unbroken(column)], _WANTED_EXCITATION)
    if order < tested:
        yield (
            f"'{name}' gives poor excitation: it can determine only {order} coefficient(s). Use a "
            "richer input, such as a PRBS."
        )
    elif changes <= _FEW_CHANGES:
        yield (
            f"'{name}' gives poor excitation: it changes only {changes} time(s), which is enough "
            "for a simple linear model at most."
        )
