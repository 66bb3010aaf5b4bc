"""Finds a table's clock, and reads it in seconds where its unit can be known.

pandas parses time stamps; this settles what their spelling leaves open.
"""

import re
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from sysid_nn.base.arrays import Array
from sysid_nn.errors import DataError, SettingError
from sysid_nn.io.cells import (
    DATE,
    TIME_OF_DAY,
    is_stamp,
    is_time_name,
    key,
    says_time,
    seconds_in,
    words,
)
from sysid_nn.io.layout import apply_settings
from sysid_nn.io.table import Column, Options, Table, holds_stamps, unknown_column, values_of

Instants = NDArray[np.datetime64]
Texts = NDArray[np.object_]
HOUR, DAY = 3600.0, 86400.0
_SECOND = np.timedelta64(1, "s")
_EPOCH = np.datetime64("1970-01-01", "ns")
_ISO = re.compile(r"\d{4}-\d\d-\d\d([T ]\d\d:\d\d(:\d\d(\.\d+)?)?(Z|[-+][\d:]+)?)?")
_ZONED = re.compile(r".*:\d\d[.,\d]* ?(Z|UTC|GMT|[-+]\d\d:?\d*)")
_NUMERIC_DATE = re.compile(r"(\d{1,4})([-/.])\d\d?\2(\d{1,4})(?![\d.])")
# Month, first day and last day of the Sundays on which most countries change their clocks.
_CHANGE_DAYS = (
    (3, 8, 14),
    (3, 25, 31),
    (4, 1, 7),
    (9, 24, 30),
    (10, 1, 7),
    (10, 25, 31),
    (11, 1, 7),
)
_COUNTERS = {"", "index", "sample", "samples", "sequence", "n", "no", "nr", "k", "i", "x", "count"}
_AXES = {"t", "ts", "x-axis", "x_value"}
# A spreadsheet's day number for 1 January 1970, and those from 1995 to 2050.
_SERIAL_EPOCH, _SERIAL_DAYS = 25569, (34700, 54789)


class Stamps(NamedTuple):
    """Seconds since `origin`, which is None without a date, and what was done to get them."""

    seconds: Array
    origin: np.datetime64 | None
    notes: list[str]


def parts_of(cells: pd.Series[Any]) -> set[str]:
    """Return which of "date" and "time" a column of stamps holds."""
    if cells.dtype.kind == "M":
        return (
            {"date"}
            if (cells.dropna().dt.normalize() == cells.dropna()).all()
            else {"date", "time"}
        )
    if cells.dtype.kind == "m":
        return {"time"}
    sample = [text for cell in cells.iloc[:: len(cells) // 20 + 1] if is_stamp(text := str(cell))]
    if all(re.fullmatch(rf"(\d+ days? )?{TIME_OF_DAY}", text.strip(), re.I) for text in sample):
        return {"time"}
    dated = all(re.fullmatch(rf"{DATE}( 00:00:00)?", text.strip(), re.I) for text in sample)
    return {"date"} if dated else {"date", "time"}


def read_stamps(columns: list[pd.Series[Any]], options: Options) -> Stamps:
    """Read one column of stamps, or a column of dates and one of times."""
    cells = columns[0]
    if cells.dtype.kind == "m":
        return Stamps(pd.TimedeltaIndex(cells).to_numpy() / _SECOND, None, [])
    if len(columns) == 1 and parts_of(cells) == {"time"}:
        seconds = _times(_texts(cells), options, dated=False)
        seen = ~np.isnan(seconds)
        seconds[seen] += DAY * np.cumsum(np.diff(seconds[seen], prepend=0) < -DAY / 2)
        return Stamps(seconds, None, [])
    zoned = isinstance(cells.dtype, pd.DatetimeTZDtype) or bool(
        _ZONED.fullmatch(_first_stamp(columns[-1]))
    )
    readings = [_instants(cells)] if cells.dtype.kind == "M" else _readings(_texts(cells), options)
    if len(columns) > 1:
        within = _durations(_times(_texts(columns[1]), options, dated=True))
        readings = [days + within for days in readings]
    instants = _settled(readings, _first_stamp(cells))
    if np.isnat(instants).all():
        return Stamps(np.full(len(instants), np.nan), None, [])
    origin = instants[np.argmin(np.isnat(instants))]
    seconds = (instants - origin) / _SECOND
    return Stamps(seconds, origin, [] if zoned else _undo_daylight_saving(seconds, instants))


def _first_stamp(cells: Any) -> str:
    return next((text for cell in cells if is_stamp(text := str(cell).strip())), "")


def _texts(cells: pd.Series[Any]) -> Texts:
    texts = cells.to_numpy(object, na_value="")
    if pd.api.types.infer_dtype(texts) != "string" or any(t != t.strip() for t in texts[:20]):
        texts = np.array([str(text).strip() for text in texts], object)
    return texts


def _instants(cells: Any, spelling: str | None = None) -> Instants:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        parsed = pd.to_datetime(
            pd.Index(cells), format=spelling, utc=True, errors="coerce", cache=False
        )
    instants = parsed.tz_localize(None).to_numpy()
    # Nanoseconds hold these years only.
    years = instants.astype("datetime64[Y]").astype(np.int64) + 1970
    return np.where((years > 1900) & (years < 2190), instants, np.datetime64("NaT", "s")).astype(
        "M8[ns]"
    )


def _durations(seconds: Array) -> Any:
    return np.round(seconds * 1e9).astype("timedelta64[ns]")


def _readings(texts: Texts, options: Options) -> list[Instants]:
    """Return the instants for each order of day and month that the spelling allows."""
    first = _first_stamp(texts)
    if _ISO.fullmatch(first):
        return [_instants(texts, "ISO8601")]
    match = _NUMERIC_DATE.match(first)
    if not match:
        spelling = pd.tseries.api.guess_datetime_format(first)
        instants = _instants(texts, spelling or "mixed")
        if spelling and (failed := np.isnat(instants)).any():
            instants[failed] = _instants(texts[failed], "mixed")
        return [instants]
    after = first[match.end() : match.end() + 1] or " "
    days, times = (np.array([text.partition(after)[k] for text in texts], object) for k in (0, 2))
    within = np.zeros(len(texts))
    if (timed := times != "").any():
        within[timed] = _times(times[timed], options, dated=True)
    codes, days = pd.factorize(days)
    year = "Y" if 4 in (len(match[1]), len(match[3])) else "y"
    orders = [f"dm{year}", f"md{year}"]
    if len(match[1]) == 4:
        orders = ["Ymd"]
    elif options.dayfirst is not None:
        orders = [orders[not options.dayfirst]]
    elif year == "y":
        orders = [*orders[: 1 if match[2] == "." else 2], "ymd"]
    elif match[2] == ".":
        orders = orders[:1]
    spellings = (match[2].join(f"%{part}" for part in order) for order in orders)
    return [_instants(days, spelling)[codes] + _durations(within) for spelling in spellings]


def _times(texts: Texts, options: Options, dated: bool) -> Array:
    """Return the seconds since midnight; a zone's offset is taken off."""
    codes, unique = pd.factorize(texts)
    first = _first_stamp(text.lstrip(" ,-") for text in unique)
    edits = (r"^[ ,-]+", ""), (r"(?<=:\d\d:\d\d)[,:](?=\d)", "."), (r" (?![AP]M)[A-Z]{3,4}$", "")
    for pattern, replacement in edits:
        if any(re.search(pattern, text) for text in unique[:20]):
            unique = np.array([re.sub(pattern, replacement, text) for text in unique], object)
    if not dated and re.fullmatch(r"\d+:\d\d([.,]\d+)?", first):
        unit = options.time_unit or ("s" if not first[-3:].startswith(":") else None)
        if unit not in ("s", "min"):
            raise DataError(
                f"The time '{first}' may be hours and minutes, or minutes and seconds. Give the "
                "unit of its last part, time_unit='min' or time_unit='s' (--time-unit)."
            )
        fields = pd.Series(unique).str.replace(",", ".").str.extract(r"^(\d+):([\d.]+)$")
        return (fields.astype(float).to_numpy() @ [60, 1])[codes] * (60 if unit == "min" else 1)
    seconds = (_instants("1970-01-01 " + unique, "ISO8601") - _EPOCH) / _SECOND
    seconds[unique == ""] = np.nan
    rest = np.isnan(seconds) & np.array([":" in text for text in unique])
    if re.search(r"[ap]m", first, re.I):
        seconds[rest] = (_instants("1970-01-01 " + unique[rest], "mixed") - _EPOCH) / _SECOND
    elif rest.any():
        seconds[rest] = pd.to_timedelta(unique[rest], errors="coerce").total_seconds()
    return seconds[codes]


def _settled(readings: list[Instants], example: str) -> Instants:
    """Return the only reading that makes sense, or any if they all give the same clock."""
    if len(readings) == 1:
        return readings[0]
    failures = [int(np.isnat(reading).sum()) for reading in readings]
    readings = [r for r, count in zip(readings, failures, strict=True) if count == min(failures)]
    steps = [np.diff(reading[~np.isnat(reading)]) / _SECOND for reading in readings]
    unbroken = [k for k, own in enumerate(steps) if np.abs(own).max(initial=0) < DAY / 2]
    possible = unbroken or range(len(readings))
    if not all(np.array_equal(steps[k], steps[possible[0]]) for k in possible):
        # A year in front is rare, so it never stands against the one reading with the year last.
        years = [
            np.ptp(readings[k][~np.isnat(readings[k])].astype("M8[Y]").astype(int))
            for k in possible
        ]
        possible = [k for k, span in zip(possible, years, strict=True) if span <= min(years) + 1]
        if len(possible) > 1:
            raise DataError(
                f"The dates, such as '{example}', may have the day or the month first. Say which "
                "with dayfirst=True or dayfirst=False (--dayfirst or --no-dayfirst)."
            )
    return readings[possible[0]]


def _undo_daylight_saving(seconds: Array, instants: Instants) -> list[str]:
    """Take out jumps of one hour in the small hours of a Sunday on which clocks change."""
    rows = np.flatnonzero(~np.isnan(seconds))
    steps = np.diff(seconds[rows])
    usual = np.median(steps) if len(steps) else DAY
    if not 0 <= usual <= HOUR:
        return []
    notes = []
    slack = max(min(usual / 2, 60), 1)
    for k in np.flatnonzero(np.abs(np.abs(steps - usual) - HOUR) <= slack):
        when = pd.Timestamp(instants[rows[k]])
        changes = any(when.month == m and a <= when.day <= b for m, a, b in _CHANGE_DAYS)
        if changes and when.day_of_week == 6 and when.hour < 4:
            seconds[rows[k + 1] :] -= np.copysign(HOUR, steps[k] - usual)
            notes.append(f"took out the daylight-saving jump of one hour after {when}")
    return notes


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
