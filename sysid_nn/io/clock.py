"""Finds a table's clock, and reads it in seconds where its unit can be known."""

import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from sysid_nn.base.arrays import Array
from sysid_nn.errors import DataError, SettingError
from sysid_nn.io.names import is_time_name, key, says_time, seconds_in, words
from sysid_nn.io.settings import apply_settings
from sysid_nn.io.stamps import DAY, HOUR, parts_of, read_stamps
from sysid_nn.io.table import Column, Options, Table, unknown_column
from sysid_nn.io.values import holds_stamps, values_of

_COUNTERS = {"", "index", "sample", "samples", "sequence", "n", "no", "nr", "k", "i", "x", "count"}
_AXES = {"t", "ts", "x-axis", "x_value"}
# A spreadsheet's day number for 1 January 1970, and those from 1995 to 2050.
_SERIAL_EPOCH, _SERIAL_DAYS = 25569, (34700, 54789)


class Clock(NamedTuple):
    """The time of each row, in `unit` ("s" or unknown) since `origin`, and where it came from."""

    times: Array
    unit: str
    origin: np.datetime64 | None
    columns: list[Column]
    notes: list[str]


def find_clock(table: Table, chosen: Sequence[Column], options: Options) -> Clock | None:
    """Return the clock of the chosen columns, or None if no column is one."""
    _take_setting_columns(table, chosen)
    if options.time is False:
        return None
    if options.time is not None:
        return _read(table, _given(table, options.time), options)
    if table.index is not None:
        return _read(table, [table.index], options)
    stamped = [column for column in table.columns if holds_stamps(column)]
    named = [c for c in table.columns if c not in stamped and _is_named_clock(table, c, chosen)]
    # Elapsed time is usually finer than the stamps beside it.
    if candidates := [c for c in named if _unit_of(c)] or ([] if stamped else named):
        plain = [c for c in candidates if is_time_name(c.name) or key(c.name) == "t"]
        return _read(table, [_owner(table, plain or candidates, chosen)], options)
    if stamped:
        return _read(table, _stamp_columns(table, stamped, chosen), options)
    return _unnamed_clock(table, chosen, options)


def _given(table: Table, time: object) -> list[Column]:
    columns = []
    for choice in time if isinstance(time, list | tuple) else [time]:
        if not (found := table.find(choice)):  # type: ignore[arg-type]
            raise unknown_column(choice, [table])  # type: ignore[arg-type]
        columns += found
    if len(columns) == 1:
        before = table.columns[: table.columns.index(columns[0])][-1:]
        pair = [*before, *columns]
        return pair if _are_date_and_time(pair) else columns
    if not _are_date_and_time(columns):
        raise SettingError("time must be one column, or a column of dates and one of times.")
    return columns


def _are_date_and_time(columns: list[Column]) -> bool:
    stamps = all(map(holds_stamps, columns))
    return stamps and [parts_of(column.cells) for column in columns] == [{"date"}, {"time"}]


def _take_setting_columns(table: Table, chosen: Sequence[Column]) -> None:
    """Read a column such as "Ts", with one value throughout or in its first row, as a setting."""
    for column in table.columns:
        trial = Table([])
        apply_settings(trial, [(column.name, "1")], ".")
        if trial.dt and table.dt is None and column not in chosen and key(column.name) != "rate":
            values = _numbers(table, column)
            # A constant "Ts" may as well be a set temperature.
            if len(values) == 1 or (
                len(values) and not np.ptp(values) and key(column.name) != "ts"
            ):
                apply_settings(table, [(column.name, f"{values[0]:.17e} {column.unit}")], ".")


def _numbers(table: Table, column: Column, most: int | None = None) -> Array:
    """Return a column's values without the missing ones; none if it holds something else."""
    part = Column(column.cells.iloc[:most], decimal=column.decimal)
    try:
        numbers = values_of(part, table.label(column)).numbers
    except DataError:
        return np.zeros(0)
    return numbers[~np.isnan(numbers)]


def _is_named_clock(table: Table, column: Column, chosen: Sequence[Column]) -> bool:
    names = (column.name, *column.aliases)
    if any(map(is_time_name, names)):
        # One that cannot be read is refused later, not passed over.
        return bool(column.cells.iloc[:2000].count() > min(1, len(table) - 1))
    timed = seconds_in(column.unit) is not None
    parts = words(column.name)
    hinted = key(column.name).rpartition(".")[2] in _AXES or says_time(column.name)
    hinted |= bool(parts) and parts[0] in ("t", parts[-1]) and bool(_unit_of(column))
    if column in chosen or not (timed or hinted) or (column.unit and not timed):
        return False
    steps = np.diff(_numbers(table, column, 2000))
    if not len(steps) or not (steps > 0).any():
        return False
    # "T" is as likely a temperature that rises.
    if column.name == "T" and not timed:
        return _is_regular(steps)
    return bool(np.mean(steps < 0) < 0.05 or (steps < 0).sum() == 1 < len(steps) - 2)


def _is_regular(steps: Array) -> bool:
    usual = np.median(steps) if len(steps) > 1 else 0
    return bool(
        usual > 0 and np.mean(np.abs(steps / usual - 1) < 0.5) >= 0.85 and np.mean(steps > 0) > 0.9
    )


def _unit_of(column: Column) -> float | None:
    if column.unit:
        return seconds_in(column.unit)
    parts = words(column.name)
    # A lone "s" or "h" is more often a distance or a height.
    return seconds_in(parts[-1]) if parts and (len(parts) > 1 or len(parts[-1]) > 1) else None


def _owner(table: Table, clocks: list[Column], chosen: Sequence[Column]) -> Column:
    """Return the clock of the chosen columns, where tables with a clock each stand side by side."""

    def kind(clock: Column) -> str:
        return re.sub(r"^.*\.|[\W\d_]+$", "", key(clock.name))

    def own(column: Column) -> Column:
        struct = column.aliases[-1].rpartition(".")[0] if column.aliases else ""
        inside = [c for c in clocks if struct and c.aliases[-1].rpartition(".")[0] == struct]
        left = [c for c in clocks if table.columns.index(c) <= table.columns.index(column)]
        return (inside or left or clocks[:1])[-1]

    clocks = [clock for clock in clocks if kind(clock) == kind(clocks[0])]
    first, *others = [own(column) for column in chosen] or clocks[:1]
    for other in others:
        if other is not first and not other.cells.equals(first.cells):
            raise DataError(
                f"The chosen columns have different clocks, columns {table.columns.index(first)} "
                f"and {table.columns.index(other)}. Read them apart and use sn.join, or choose one "
                "clock with time= (--time)."
            )
    return first


def _stamp_columns(table: Table, stamped: list[Column], chosen: Sequence[Column]) -> list[Column]:
    parts = [parts_of(column.cells) for column in stamped]
    dates, times, both = (
        [column for column, own in zip(stamped, parts, strict=True) if own == wanted]
        for wanted in ({"date"}, {"time"}, {"date", "time"})
    )
    moving = [column for column in both if column.cells.iloc[0] != column.cells.iloc[-1]]
    if both and (moving or not times):
        return [_owner(table, moving or both, chosen)]
    return [_owner(table, own, chosen) for own in (dates, times) if own]


def _unnamed_clock(table: Table, chosen: Sequence[Column], options: Options) -> Clock | None:
    """Take a leading column that rises steadily; one that only counts rows is the last choice."""
    counter = None
    filled = [column for column in table.columns if 2 * column.cells.count() > len(table)]
    for column in filled[:2]:
        steps = np.diff(numbers := _numbers(table, column, 2000))
        if (
            column in chosen
            or column.unit.lower() not in ("", "sequence")
            or not _is_regular(steps)
        ):
            break
        if np.median(steps) == 1 and not (numbers % 1).any():
            counter = counter or column
        elif (
            abs(np.mean(steps) / table.dt - 1) < 0.2 if table.dt else not (column.name and counter)
        ):
            clock = _read(table, [column], options)
            clock.notes.extend([f"took {table.label(column)} as the clock"] * bool(column.name))
            return clock
    if counter is None or key(counter.name) not in _COUNTERS:
        return None
    counts = values_of(counter, table.label(counter)).numbers
    if table.dt is None:
        return Clock(counts * (options.dt or 1), "", None, [counter], [])
    times = table.start + table.dt * (counts - np.nanmin(counts))
    return Clock(times, table.time_unit, table.origin, [counter], [])


def _read(table: Table, columns: list[Column], options: Options) -> Clock:
    column, label = columns[0], table.label(columns[0])
    if holds_stamps(column):
        seconds, origin, notes = read_stamps([c.cells for c in columns], options)
        clock = Clock(seconds, "s", origin, columns, notes)
    elif spelling := _digit_spelling(table, column):
        digits = pd.Series(values_of(column, label).numbers).map("{:.0f}".format)
        stamps = pd.to_datetime(digits, format=spelling, errors="coerce")
        seconds, origin, notes = read_stamps([stamps], options)
        clock = Clock(seconds, "s", origin, columns, notes)
    else:
        try:
            times, unit = values_of(column, label)
        except DataError as error:
            raise DataError(
                f"The clock cannot be read: {error} Or give time=False and dt=."
            ) from None
        scale = seconds_in(options.time_unit or unit) or _unit_of(column)
        clock = _numeric(table, column, times, scale)
    readable = len(clock.times) - np.isnan(clock.times).sum()
    if not readable or (readable < len(table) and 2 * readable < column.cells.count()):
        raise DataError(
            f"Most cells of the clock, {label}, cannot be read as times. Check dayfirst=, choose "
            "another clock with time= (--time), or give time=False and dt= (--no-time --dt)."
        )
    return clock


def _digit_spelling(table: Table, column: Column) -> str | None:
    """Return the spelling of stamps that are written as one number, such as 20240131235959."""
    day = r"(19|20)\d\d(0[1-9]|1[0-2])[0-3]\d"
    texts = [f"{value:.15g}" for value in _numbers(table, column, 50)]
    if texts and all(re.fullmatch(rf"{day}[0-2]\d([0-5]\d){{2}}", text) for text in texts):
        return "%Y%m%d%H%M%S"
    dated = "date" in key(column.name) and all(re.fullmatch(day, text) for text in texts)
    return "%Y%m%d" if texts and dated else None


def _numeric(table: Table, column: Column, times: Array, scale: float | None) -> Clock:
    """Read numbers as elapsed time, as time since 1970, or as a spreadsheet's day numbers."""
    seen = times[:2000][~np.isnan(times[:2000])]
    level = float(np.median(seen)) if len(seen) else 0.0
    unix = next((unit for unit in (1, 1e-3, 1e-6, 1e-9) if 1e9 < level * unit < 2.6e9), None)
    notes, since = [], None
    if unix and scale in (None, unix):
        scale, since = unix, 0.0
        notes += [f"read {table.label(column)} as time since 1970"] * (unix != 1)
    elif scale in (None, DAY) and _SERIAL_DAYS[0] < level < _SERIAL_DAYS[1] and len(seen) > 1:
        step = float(np.median(np.diff(seen)))
        seconds = round(step * DAY, 1)
        round_in_days = abs(step - float(f"{step:.3g}")) < 1e-6 * step
        divides_hour = 0 < seconds <= HOUR and abs(HOUR / seconds % 1) < 1e-9
        if scale or "date" in key(column.name) or (divides_hour and not round_in_days):
            scale, since = DAY, _SERIAL_EPOCH
            notes.append(f"read {table.label(column)} as a spreadsheet's day numbers")
    if scale and since is not None:
        origin = np.datetime64(round((seen[0] - since) * scale * 1e6), "us")
        return Clock(np.round((times - seen[0]) * scale, 9), "s", origin, [column], notes)
    if (
        scale is None
        and table.dt
        and table.time_unit
        and column is not table.index
        and len(seen) > 1
    ):
        # The header's sample time shows the column's unit.
        step = float(np.ptp(seen)) / (len(seen) - 1)
        scale = next(
            (u for u in (1, 1e-3, 1e-6, table.dt) if abs(step * u / table.dt - 1) < 0.2), None
        )
    if scale is None:
        return Clock(
            times, table.time_unit if column is table.index else "", table.origin, [column], []
        )
    return Clock(times if scale == 1 else times * scale, "s", table.origin, [column], [])
