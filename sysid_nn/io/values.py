"""A column's cells as numbers."""

from collections import Counter
from typing import NamedTuple

import numpy as np
import pandas as pd

from sysid_nn.base.arrays import Array
from sysid_nn.errors import DataError
from sysid_nn.io.cells import NO_VALUE, SWITCHES, decimal_marks, is_stamp, number
from sysid_nn.io.names import key
from sysid_nn.io.table import Column

# What SCPI instruments write for an overload (9.9e37) and for "not a number" (9.91e37) lies in
# this range, however a parser rounds it.
_OVERLOADS = (9.899e37, 9.911e37)
_MOST_GARBLED = 0.05
_SWAP_MARKS = str.maketrans(".,", ",.")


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
