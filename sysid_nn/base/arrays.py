"""Array types, and the conversion of what users pass into them."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sysid_nn.errors import DataError

type Array = NDArray[np.float64]
type Indices = NDArray[np.int64]
type Mask = NDArray[np.bool_]
# A block of the Jacobian should stay in the processor's cache until J'J has read it.
_BLOCK_NUMBERS = 80_000


def as_columns(values: Any, name: str) -> Array:
    """Copy `values` into an (N, channels) float array; a vector is one channel, NaN is missing.

    >>> as_columns([1, 2, 3], "u").shape
    (3, 1)
    """
    try:
        if hasattr(values, "iloc"):
            values = values.to_numpy(na_value=np.nan) if values.isna().any(axis=None) else values
        given = np.asanyarray(values)
        if given.dtype.kind in "cmM":
            raise TypeError(f"it holds {given.dtype} values")
        columns = np.array(np.ma.filled(given.astype(np.float64, copy=False), np.nan), order="C")
    except (TypeError, ValueError) as error:
        raise DataError(f"{name} must be a table of real numbers: {error}.") from None
    if columns.ndim == 1:
        columns = columns[:, None]
    if columns.ndim != 2:
        raise DataError(
            f"{name} has shape {columns.shape}. Give a vector, or a row for each sample and a "
            "column for each channel."
        )
    if np.isinf(columns).any():
        row, column = np.argwhere(np.isinf(columns))[0]
        raise DataError(
            f"{name} is infinite at sample {row} of column {column}. Correct it, or set it to NaN "
            "to mark it as missing."
        )
    return columns


def check_same_index(first: Any, second: Any, names: str) -> None:
    """Refuse two pandas objects whose rows go by different labels."""
    if hasattr(first, "iloc") and hasattr(second, "iloc") and not first.index.equals(second.index):
        raise DataError(
            f"{names} have different pandas indexes, so their rows may not belong together. Align "
            "them, or pass .to_numpy() to pair the rows by position."
        )


def stretches(mask: Mask) -> list[slice]:
    """Return the unbroken stretches in which `mask` is true.

    >>> stretches(np.array([True, True, False, True]))
    [slice(0, 2, None), slice(3, 4, None)]
    """
    edges = np.flatnonzero(np.diff(mask, prepend=False, append=False)).tolist()
    return [slice(start, stop) for start, stop in zip(edges[::2], edges[1::2], strict=True)]


def rows_between(lengths: Sequence[int], start: int, stop: int) -> list[slice]:
    """Return each part's rows from `start` to `stop` of parts that are laid end to end.

    >>> rows_between([3, 3, 3], 1, 5)
    [slice(1, 3, None), slice(0, 2, None), slice(0, 0, None)]
    """
    ends = np.clip(np.subtract.outer([start, stop], np.cumsum([0, *lengths[:-1]])), 0, lengths)
    return [slice(*pair) for pair in ends.T.tolist()]


def spread_out(lengths: Sequence[int], count: int, total: int) -> list[list[slice]]:
    """Return each part's share of `count` evenly spread stretches, of `total` rows in all."""
    size = total // count
    firsts = np.linspace(0, sum(lengths) - size, count).astype(int).tolist()
    by_part = zip(*(rows_between(lengths, first, first + size) for first in firsts), strict=True)
    return [[rows for rows in own if rows.stop > rows.start] for own in by_part]


def bridged(table: Array) -> Array:
    """Return the columns with straight lines across missing values; an empty column is zero."""
    if not np.isnan(table).any():
        return table
    filled, rows = np.zeros_like(table), np.arange(len(table))
    for target, column in zip(filled.T, table.T, strict=True):
        if (seen := ~np.isnan(column)).any():
            target[:] = np.interp(rows, rows[seen], column[seen])
    return filled


def delayed(signal: Array, lag: int, before: Any = np.nan) -> Array:
    """Return a signal `lag` samples later, with the value `before` until it begins.

    >>> delayed(np.array([1.0, 2.0, 3.0]), 1)
    array([nan,  1.,  2.])
    """
    late = np.empty_like(signal)
    late[:lag], late[lag:] = before, signal[: max(len(signal) - lag, 0)]
    return late


def triangle(matrix: Array) -> Array:
    """Return the upper triangular R of a QR factorisation, so that `R'R = matrix'matrix`."""
    return np.asarray(np.linalg.qr(matrix, mode="r"))


def complete_rows(table: Array) -> Mask:
    """Return which rows of `table` have no missing value."""
    complete = np.ones(len(table), dtype=bool)
    # Column by column: NumPy reduces slowly along a short last axis.
    for column in table.T:
        complete &= ~np.isnan(column)
    return complete


def row_blocks(n_rows: int, numbers_per_row: int, least: int = 256) -> Iterator[slice]:
    """Cut a matrix's rows into blocks, so that memory does not grow with the record."""
    size = max(least, _BLOCK_NUMBERS // max(numbers_per_row, 1))
    return (slice(start, min(start + size, n_rows)) for start in range(0, n_rows, size))


def held(table: Array) -> Array:
    """Return the columns with each gap filled by the value before it, or by zero."""
    rows = np.where(np.isnan(table), 0, np.arange(len(table))[:, None])
    return np.nan_to_num(np.take_along_axis(table, np.maximum.accumulate(rows), axis=0))


def mean_of_known(table: Array) -> Array:
    """Return each column's mean without its missing values; zero if it has no others."""
    return np.nansum(table, axis=0) / np.maximum(np.sum(~np.isnan(table), axis=0), 1)
