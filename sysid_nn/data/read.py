"""`read`: a record from a log file or a DataFrame."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal, TypeAlias

import pandas as pd

from sysid_nn.data.channels import quoted
from sysid_nn.data.reading.log import as_choices, make_log, open_table, own_picks, pick
from sysid_nn.data.reading.table import Choice, Options, Table
from sysid_nn.data.record import Data
from sysid_nn.errors import DataError, plain_options
from sysid_nn.files import FilePath

Columns: TypeAlias = Choice | Sequence[Choice] | None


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
    return make_log(table, picks[0], picks[1], options).data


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
