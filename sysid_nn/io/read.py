"""`read`: from a log file or a DataFrame, and a choice of columns, to a record."""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
import pandas as pd

from sysid_nn.base.arrays import Array
from sysid_nn.base.files import FilePath
from sysid_nn.base.formatting import quoted
from sysid_nn.data.record import Data
from sysid_nn.errors import DataError, SettingError, plain_options
from sysid_nn.io.cells import key, seconds_in
from sysid_nn.io.clock import Clock, find_clock
from sysid_nn.io.formats import frame_table, open_tables
from sysid_nn.io.grid import Grid, on_grid
from sysid_nn.io.table import Choice, Column, Options, Table, unknown_column, values_of

type Columns = Choice | Sequence[Choice] | None


@plain_options
def read(
    source: FilePath | pd.DataFrame,
    inputs: Columns = None,
    outputs: Columns = None,
    time: Columns | Literal[False] = None,
    dt: float | None = None,
    *,
    time_unit: str | None = None,
    dayfirst: bool | None = None,
    decimal: str | None = None,
    separator: str | None = None,
    encoding: str | None = None,
    sheet: Choice | None = None,
) -> Data:
    """Read one experiment from a DataFrame, or a text, Excel, MATLAB, NumPy, Parquet or TDMS file.

    Columns go by name, regardless of case, spaces and unit, or else by 0-based position among all
    the file's columns. A file that knows its own inputs and outputs needs neither. The table, its
    header and its clock are found; the record's `notes` say what was done to get an even grid.

    The options settle what a file leaves open. `time` is the clock's column, a date and a time
    column, or False to count rows. `dt` is the sample time of a log without a clock; it relabels an
    even log, and is the grid's step for an uneven one. `time_unit` is that of a numeric clock,
    `dayfirst` the order in 01/02/2024, and `decimal` the mark in 1,234. `sheet` chooses among
    sheets, TDMS groups or MATLAB variables.

    >>> log = pd.DataFrame({"Time (ms)": [0, 10, 30, 40], "Valve": 1, "Flow [l/s]": [0, 2, 3, 3]})
    >>> read(log, "valve", "flow")
    Data: 5 samples, dt = 0.01 s, 2 missing value(s)
      inputs:  valve
      outputs: flow [l/s]
      note: 1 dropped sample(s) are missing, first after time 0.01
    """
    options = Options(time, dt, time_unit, dayfirst, decimal, separator, encoding, sheet)
    chosen = _labels_first(source, inputs), _labels_first(source, outputs)
    table = open_table(source, chosen[0] + chosen[1], options)
    picks = [pick(table, own) for own in chosen]
    if known := own_picks(table):
        taken = [column for column, _ in picks[0] + picks[1]]
        for k, given in enumerate((inputs, outputs)):
            # Inputs alone ask for a record to simulate, but outputs alone still need the inputs.
            if given is None and (k == 0 or inputs is None):
                picks[k] = [own for own in known[k] if own.column not in taken]
    if not any(picks):
        raise DataError(
            f"Choose inputs and outputs (-u and -y) among the columns {_listed(table)}."
        )
    data = make_log(table, picks[0], picks[1], options).data
    return data if isinstance(source, pd.DataFrame) else data.replace(source=Path(source).name)


def _labels_first(source: object, columns: Columns) -> list[Choice]:
    """Return the choices, with a DataFrame's labels that are not text turned into positions."""
    labels: list[object] = list(source.columns) if isinstance(source, pd.DataFrame) else []
    return [
        labels.index(choice) if not isinstance(choice, str) and choice in labels else choice
        for choice in as_choices(columns)
    ]


def _listed(table: Table) -> str:
    names = [column.name for column in table.columns if column.name]
    return quoted(names) if names else f"0 to {len(table.columns) - 1}"


class Pick(NamedTuple):
    """A column, and its name in the record ("" for none)."""

    column: Column
    name: str


class Log(NamedTuple):
    """A record, and the table and clock that it came from."""

    data: Data
    table: Table
    clock: Clock | None
    picks: list[Pick]


def as_choices(columns: Any) -> list[Choice]:
    """Return none, one or several columns as a list."""
    several = isinstance(columns, Iterable) and not isinstance(columns, str)
    return [] if columns is None else list(columns) if several else [columns]


def open_table(source: Any, choices: list[Choice], options: Options) -> Table:
    """Return the table of a path or a DataFrame that has all the chosen columns."""
    if isinstance(source, pd.DataFrame):
        if source.empty:
            raise DataError("The DataFrame is empty. Give one with a row for each sample.")
        tables = [frame_table(source)]
    elif isinstance(source, str | os.PathLike):
        tables = open_tables(source, options)
    else:
        raise DataError(
            f"Cannot read a {type(source).__name__}. Give a path or a DataFrame; for arrays use "
            "sn.Data(u=..., y=...)."
        )
    if options.sheet is not None:
        tables = _sheets(tables, options.sheet)
    for choice in choices:
        if not any(table.find(choice) for table in tables):
            raise unknown_column(choice, tables)
    fitting = [table for table in tables if all(map(table.find, choices))]
    if not fitting:
        raise DataError(
            f"The columns {quoted(choices)} are in different sheets, or differ in length or rate. "
            "Read them apart, and put them together with sn.join."
        )
    if len(fitting) > 1:
        others = quoted(table.title for table in fitting[1:6])
        fitting[0].notes.append(f"read '{fitting[0].title}'; sheet= (--sheet) chooses {others}")
    return fitting[0]


def _sheets(tables: list[Table], sheet: Choice) -> list[Table]:
    titles = list(dict.fromkeys(table.title for table in tables))
    wanted = [t for t in titles if key(str(sheet)) in map(key, (t, *t.split(".")))]
    wanted = wanted or [title for k, title in enumerate(titles) if str(k) == str(sheet)]
    if not wanted:
        raise SettingError(
            f"There is no sheet {sheet!r} with a table. Choose among {quoted(titles)}."
        )
    return [table for table in tables if table.title in wanted]


def pick(table: Table, choices: list[Choice]) -> list[Pick]:
    """Return the chosen columns. One chosen by name keeps the caller's spelling of it."""
    picks = []
    for choice in choices:
        found = table.find(choice)
        spelled = isinstance(choice, str) and len(found) == 1 and table.named(choice)
        picks += [Pick(column, str(choice).strip() if spelled else column.name) for column in found]
    return picks


def own_picks(table: Table) -> tuple[list[Pick], list[Pick]] | None:
    """Return the inputs and outputs, if the file knows them."""
    if table.inputs is None or table.outputs is None:
        return None
    return [Pick(c, c.name) for c in table.inputs], [Pick(c, c.name) for c in table.outputs]


def make_log(table: Table, inputs: list[Pick], outputs: list[Pick], options: Options) -> Log:
    """Return the record of these columns, on the grid of the table's clock."""
    picks, notes = inputs + outputs, list(table.notes)
    columns = [column for column, _ in picks]
    if repeated := [column for column in columns if columns.count(column) > 1]:
        raise DataError(
            f"{table.label(repeated[0])} is chosen twice. Give each channel its own column."
        )
    read = [values_of(column, table.label(column)) for column in columns]
    values = np.array([own.numbers for own in read]).T
    clock = find_clock(table, columns, options)
    rows = _filled_rows(table, columns, values, clock, notes)
    values = values[:rows]
    if clock is None:
        grid = _counted(table, values, len(inputs), options)
        unit = "s" if options.time_unit else table.time_unit if options.dt is None else ""
    else:
        _check_wide(table, clock)
        breaks = [row for row in table.breaks if row < rows]
        grid, unit = (
            on_grid(clock.times[:rows], values, len(inputs), options.dt, breaks),
            clock.unit,
        )
        if table.dt and options.dt is None and abs(table.dt / grid.dt - 1) < 1e-6:
            grid = grid._replace(dt=table.dt)
        notes += clock.notes
    names = [_names(table, inputs), _names(table, outputs)]
    shown = [
        name
        for own, given, letter in zip((inputs, outputs), names, "uy", strict=True)
        for name in given or [f"{letter}{k + 1}" for k in range(len(own))]
    ]
    data = Data(
        u=grid.values[:, : len(inputs)],
        y=grid.values[:, len(inputs) :],
        dt=grid.dt,
        inputs=names[0],
        outputs=names[1],
        units={name: own.unit for name, own in zip(shown, read, strict=True)},
        start=grid.start,
        notes=list(dict.fromkeys(notes + grid.notes)),
        time_unit=unit,
        origin=clock.origin if clock else table.origin,
    )
    return Log(data, table, clock, picks)


def _check_wide(table: Table, clock: Clock) -> None:
    """Refuse a table in which channels take turns, since its rows would pass for samples."""
    times = clock.times[:200]
    if len(times) < 6 or np.mean(np.diff(times) == 0) < 0.4:
        return
    for column in table.columns:
        tags = column.cells.iloc[:200].to_numpy()
        if tags.dtype.kind == "O" and column not in clock.columns:
            rows = pd.DataFrame({"time": times, "tag": tags})
            if (
                not rows.duplicated().any()
                and 1 < rows.tag.nunique() <= rows.time.value_counts().max()
            ):
                raise DataError(
                    f"Each time has a row for each value of {table.label(column)}, such as "
                    f"'{tags[0]}'. Give each channel a column, as pandas' pivot does."
                )


def _names(table: Table, picks: list[Pick]) -> list[str] | None:
    if not any(name for _, name in picks):
        return None
    twins = [name for _, name in picks]
    return [
        name
        if name and twins.count(name) == 1
        else f"{name or 'column'} {table.columns.index(column)}"
        for column, name in picks
    ]


def _filled_rows(
    table: Table, columns: list[Column], values: Array, clock: Clock | None, notes: list[str]
) -> int:
    """Return the number of rows, which a longer table beside this one does not add to."""
    missing = np.isnan(values)
    if not missing.any():
        return len(values)
    blank = np.atleast_1d(missing.all(axis=1) & (np.isnan(clock.times) if clock else True))
    rows = len(values) - int(np.argmin(blank[::-1]))
    if rows < len(values):
        notes.append(f"left out the last {len(values) - rows} row(s), which have no values")
    timed = ~np.isnan(clock.times[:rows]) if clock else np.ones(rows, bool)
    for column, own in zip(columns, missing[:rows][timed].T, strict=True):
        if own.all():
            raise DataError(f"{table.label(column)} has no values. Choose another column.")
        if own.any() and table.inputs is None:
            notes.append(
                f"{own.sum()} cell(s) of {table.label(column)} hold no number, and are missing"
            )
    return rows


def _counted(table: Table, values: Array, n_inputs: int, options: Options) -> Grid:
    """Return the rows as consecutive samples."""
    dt = (options.dt or 0) * (seconds_in(options.time_unit or "s") or 1) or table.dt or 1.0
    notes = [f"skipped {table.empty_rows} empty row(s)"] if table.empty_rows else []
    if not table.breaks:
        return Grid(values, dt, table.start, notes)
    counts = [np.arange(len(part), dtype=float) for part in np.split(values, table.breaks)]
    grid = on_grid(dt * np.concatenate(counts), values, n_inputs, dt, table.breaks)
    return grid._replace(start=table.start, notes=notes + grid.notes)
