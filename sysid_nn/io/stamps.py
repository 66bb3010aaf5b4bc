"""Time stamps as seconds. pandas parses them; this settles what their spelling leaves open."""

import re
import warnings
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from sysid_nn.base.arrays import Array
from sysid_nn.errors import DataError
from sysid_nn.io.cells import DATE, TIME_OF_DAY, is_stamp
from sysid_nn.io.table import Options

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


class Stamps(NamedTuple):
    """Seconds since `origin`, which is None without a date, and what was done to get them."""

    seconds: Array
    origin: np.datetime64 | None
    notes: list[str]


def parts_of(cells: "pd.Series[Any]") -> set[str]:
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


def read_stamps(columns: list["pd.Series[Any]"], options: Options) -> Stamps:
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
        _ZONED.fullmatch(_first(columns[-1]))
    )
    readings = [_instants(cells)] if cells.dtype.kind == "M" else _readings(_texts(cells), options)
    if len(columns) > 1:
        within = _durations(_times(_texts(columns[1]), options, dated=True))
        readings = [days + within for days in readings]
    instants = _settled(readings, _first(cells))
    if np.isnat(instants).all():
        return Stamps(np.full(len(instants), np.nan), None, [])
    origin = instants[np.argmin(np.isnat(instants))]
    seconds = (instants - origin) / _SECOND
    return Stamps(seconds, origin, [] if zoned else _undo_daylight_saving(seconds, instants))


def _first(cells: Any) -> str:
    return next((text for cell in cells if is_stamp(text := str(cell).strip())), "")


def _texts(cells: "pd.Series[Any]") -> Texts:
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
    return np.where((years > 1900) & (years < 2190), instants, np.datetime64("NaT")).astype(
        "M8[ns]"
    )


def _durations(seconds: Array) -> Any:
    return np.round(seconds * 1e9).astype("timedelta64[ns]")


def _readings(texts: Texts, options: Options) -> list[Instants]:
    """Return the instants for each order of day and month that the spelling allows."""
    first = _first(texts)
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
    first = _first(text.lstrip(" ,-") for text in unique)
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
