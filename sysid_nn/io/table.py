"""A table as a file holds it: what every format, DataFrame and array is turned into."""

import difflib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Integral
from typing import Any, TypeAlias

import numpy as np
import pandas as pd

from sysid_nn.data.channels import quoted
from sysid_nn.errors import DataError, SettingError, one_of, positive_number
from sysid_nn.io.names import key, split_heading

Choice: TypeAlias = str | int
_MOST_LISTED = 40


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

    cells: "pd.Series[Any]"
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
    cells: Iterable["pd.Series[Any]"], headings: Sequence[str], units: Mapping[int, str]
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
