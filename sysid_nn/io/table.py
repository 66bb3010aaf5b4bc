"""A table as a file holds it, whatever its format, and its columns' cells as numbers."""

import difflib
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from sysid_nn.base.arrays import Array
from sysid_nn.base.formatting import quoted
from sysid_nn.errors import DataError, SettingError, one_of, positive_number
from sysid_nn.io.cells import (
    NO_VALUE,
    SWITCHES,
    decimal_marks,
    is_stamp,
    key,
    number,
    split_heading,
)

type Choice = str | int
_MOST_LISTED = 40
# What SCPI instruments write for an overload (9.9e37) and for "not a number" (9.91e37) lies in
# this range, however a parser rounds it.
_OVERLOADS = (9.899e37, 9.911e37)
_MOST_GARBLED = 0.05
_SWAP_MARKS = str.maketrans(".,", ",.")


@dataclass(frozen=True)
class Options:
    """What the caller has settled; `read` describes each."""

    time: Any = None
    dt: float | None = None
    time_unit: str | None = None
    dayfirst: bool | None = None
    decimal: str | None = None
    separator: str | None = None
    encoding: str | None = None
    sheet: Choice | None = None

    def __post_init__(self) -> None:
        if self.dt is not None:
            positive_number("dt", self.dt)
        one_of("time_unit", self.time_unit, (None, "s", "ms", "us", "ns", "min", "h", "d"))
        one_of("dayfirst", self.dayfirst, (None, True, False))
        one_of("decimal", self.decimal, (None, ".", ","))
        mark = self.separator
        if mark is not None and not (
            isinstance(mark, str) and len(mark) == 1 and mark not in '"\r\n'
        ):
            raise SettingError(f"separator must be one character, but it is {mark!r}.")


@dataclass(eq=False)
class Column:
    """Cells under a `name` ("" if there is none), which also answer to the `aliases`.

    `decimal` is the mark that the rest of the file uses, if that is known. Columns that come from
    one matrix share its name as their `group`.
    """

    cells: pd.Series[Any]
    name: str = ""
    unit: str = ""
    aliases: tuple[str, ...] = ()
    decimal: str | None = None
    group: str = ""


@dataclass(eq=False)
class Table:
    """Columns of equal length, and what the file says about them.

    `dt` and `start` are those of a header, in `time_unit`. `breaks` are the rows at which the log
    began anew. `index` is a clock that the format itself names.
    """

    columns: list[Column]
    title: str = ""
    dt: float | None = None
    start: float = 0.0
    time_unit: str = ""
    origin: np.datetime64 | None = None
    index: Column | None = None
    inputs: list[Column] | None = None
    outputs: list[Column] | None = None
    breaks: list[int] = field(default_factory=list)
    empty_rows: int = 0
    notes: list[str] = field(default_factory=list)

    def __len__(self) -> int:
        return len(self.columns[0].cells) if self.columns else 0

    def label(self, column: Column) -> str:
        """Return a column's name, or else its position, for a message."""
        return f"'{column.name}'" if column.name else f"column {self.columns.index(column)}"

    def named(self, name: str) -> list[Column]:
        """Return the columns that match a name best."""
        bare, unit = split_heading(name.strip())
        for matches in (
            lambda c: c.name == name,
            lambda c: name in c.aliases,
            lambda c: key(name) in map(key, (c.name, *c.aliases)),
            lambda c: key(name) == key(c.group),
            lambda c: key(bare[0]) == key(c.name) and key(c.unit) in ("", key(unit)),
            lambda c: _letters(name) in map(_letters, (c.name, *c.aliases)),
        ):
            if name.strip() and (found := list(filter(matches, self.columns))):
                return found
        return []

    def find(self, choice: Choice) -> list[Column]:
        """Return the column of this name or else at this position, or all those of a matrix."""
        if isinstance(choice, bool) or not isinstance(choice, str | Integral):
            raise SettingError(f"A column is chosen by name or by position, not by {choice!r}.")
        found = self.named(choice) if isinstance(choice, str) else []
        if len(found) > 1 and not all(key(c.group) == key(str(choice)) for c in found):
            positions = " and ".join(str(self.columns.index(column)) for column in found)
            raise DataError(f"Columns {positions} are all called '{choice}'. Choose by position.")
        text = str(choice).strip()
        if not found and text.isdecimal() and len(text) < 10 and int(text) < len(self.columns):
            return [self.columns[int(text)]]
        return found


def unknown_column(choice: Choice, tables: Sequence[Table]) -> DataError:
    """Return the error that lists the columns that do exist, and the nearest."""
    names = list(dict.fromkeys(c.name for table in tables for c in table.columns if c.name))
    positions = f"a position from 0 to {max(len(table.columns) for table in tables) - 1}"
    if not names:
        why = "; ".join(tables[0].notes) or "the table has no header"
        return DataError(f"There is no column '{choice}': {why}. Give {positions}.")
    spelled = {key(name): name for name in names}
    near = difflib.get_close_matches(key(str(choice)), spelled, 1, 0.4)
    hint = f" Did you mean '{spelled[near[0]]}'?" if near else ""
    more = f" and {len(names) - _MOST_LISTED} more" if len(names) > _MOST_LISTED else ""
    return DataError(
        f"There is no column '{choice}'.{hint} The columns are {quoted(names[:_MOST_LISTED])}"
        f"{more}; give one of them, or {positions}."
    )


def headed_columns(
    cells: Iterable[pd.Series[Any]], headings: Sequence[str], units: Mapping[int, str]
) -> list[Column]:
    """Return columns with the units taken out of their headings, unless `units` has them."""
    headings = [" ".join(heading.split()) for heading in headings]
    parts = [split_heading(heading) for heading in headings]
    mains = [key(names[0]) for names, _ in parts]
    columns = []
    for k, (own, heading, (names, unit)) in enumerate(zip(cells, headings, parts, strict=True)):
        # In "T(in)" and "T(out)" the brackets tell the columns apart.
        whole = mains.count(mains[k]) > 1 or units.get(k, unit) != unit
        unit = units.get(k, "" if whole and heading.endswith(")") else unit)
        columns.append(Column(own, heading if whole else names[0], unit, (heading, *names)))
    return columns


def _letters(name: str) -> str:
    return key(name).replace(" ", "").replace("_", "")


class DoubtfulNumberError(DataError):
    """A number's value depends on a decimal mark that the file does not settle."""


class Values(NamedTuple):
    """Numbers, NaN where there is none, and the unit that the heading or the cells give."""

    numbers: Array
    unit: str


def values_of(column: Column, label: str) -> Values:
    """Return a column's numbers. Empty cells, status words and overloads are NaN."""
    cells, unit = column.cells, column.unit
    if cells.dtype.kind in "cmM":
        kind = "complex numbers" if cells.dtype.kind == "c" else "time stamps"
        raise DataError(f"{label} holds {kind}, not measured values. Choose another column.")
    if cells.dtype.kind in "biuf":
        numbers = cells.to_numpy(float, na_value=np.nan)
    else:
        numbers, own_unit = _from_text(column, label)
        unit = unit or own_unit
    if len(numbers) and max(np.fmax.reduce(numbers), -np.fmin.reduce(numbers)) >= _OVERLOADS[0]:
        size = np.abs(numbers)
        overloaded = (size >= _OVERLOADS[0]) & (size <= _OVERLOADS[1])
        numbers = np.where(overloaded | np.isinf(size), np.nan, numbers)
    return Values(numbers, unit)


def holds_stamps(column: Column) -> bool:
    """Return whether a column holds dates, times of day or durations."""
    cells = column.cells
    if cells.dtype.kind != "O":
        return cells.dtype.kind in "mM"
    sample = cells.iloc[:: len(cells) // 20 + 1].dropna()
    return 2 * sum(is_stamp(str(cell)) for cell in sample) > len(sample)


def _from_text(column: Column, label: str) -> tuple[Array, str]:
    cells = column.cells.to_numpy(object, na_value=np.nan)
    numbers = np.full(len(cells), np.nan)
    textual = np.fromiter((isinstance(cell, str) for cell in cells), bool, len(cells))
    numbers[~textual] = pd.to_numeric(cells[~textual], errors="coerce")
    codes, texts = pd.factorize(cells[textual])
    read, unit = _read_texts(texts.tolist(), column.decimal, label, len(cells))
    numbers[textual] = read[codes]
    if np.isnan(numbers).all() and (words := [t for t in texts if t.strip() not in NO_VALUE]):
        if not all(key(word) in SWITCHES for word in words):
            kind = "time stamps" if is_stamp(words[0]) else "text"
            raise DataError(
                f"{label} holds {kind}, such as '{words[0][:40]}', not numbers. Choose another "
                "column."
            )
        numbers[textual] = np.array([SWITCHES.get(key(text), np.nan) for text in texts])[codes]
    return numbers, unit


def _read_texts(texts: list[str], mark: str | None, label: str, rows: int) -> tuple[Array, str]:
    """Read the plain numbers in bulk, and spell out only the rest."""
    numbers = np.full(len(texts), np.nan)
    if mark:
        plain = [text.translate(_SWAP_MARKS) for text in texts] if mark == "," else texts
        numbers[:] = pd.to_numeric(np.array(plain, object), errors="coerce")
    rest = {int(k): number(texts[k]) for k in np.flatnonzero(np.isnan(numbers))}
    marks = decimal_marks(rest.values())
    if mark and marks - {mark}:
        # This column's mark is not the file's, so the bulk reading cannot be trusted.
        return _read_texts(texts, None, label, rows)
    mark = mark or (marks.pop() if len(marks) == 1 else None)
    for k, cell in rest.items():
        if cell and cell.ambiguous and not mark:
            raise DoubtfulNumberError(
                f"'{texts[k]}' in {label} is {cell.readings['.']:g} with a decimal point, and "
                f"{cell.readings[',']:g} with a decimal comma. Say which with decimal='.' or "
                "decimal=',' (--decimal)."
            )
        if cell:
            numbers[k] = cell.readings.get(mark or "", next(iter(cell.readings.values())))
    garbled = [texts[k] for k, cell in rest.items() if not cell and any(map(str.isdigit, texts[k]))]
    if len(garbled) > max(2, _MOST_GARBLED * rows) and not np.isnan(numbers).all():
        raise DataError(
            f"Many cells of {label} are not plain numbers, such as '{garbled[0][:40]}'. Correct "
            "them, or give the right separator= (--separator)."
        )
    units = Counter(cell.unit for cell in rest.values() if cell and cell.unit)
    if len(units) > 1:
        raise DataError(f"{label} mixes the units {', '.join(units)}. Convert it to one of them.")
    return numbers, next(iter(units), "")
