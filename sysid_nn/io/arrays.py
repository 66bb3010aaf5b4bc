"""Tables that are in memory: DataFrames, named arrays and MATLAB's variables."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import pandas as pd

from sysid_nn.data.record import FRAME_KEY
from sysid_nn.errors import DataError
from sysid_nn.io.names import seconds_in
from sysid_nn.io.settings import apply_settings
from sysid_nn.io.table import Column, Table, headed_columns

_MOST_COLUMNS = 10_000


def frame_table(frame: pd.DataFrame, title: str = "") -> Table:
    """Return a DataFrame's table. An index that may be a clock comes after the columns."""
    labels = list(frame.columns)
    named = any(not isinstance(label, int | np.integer) for label in labels)
    headings = [
        (" ".join(map(str, label)) if isinstance(label, tuple) else str(label)) if named else ""
        for label in labels
    ]
    cells = [frame.iloc[:, k] for k in range(len(labels))]
    table = Table(headed_columns(cells, headings, {}), title)
    for column, label in zip(table.columns, labels, strict=True):
        column.aliases += (str(label),)
        if column.cells.dtype == "category":
            column.cells = column.cells.astype(object)
    index = frame.index.to_timestamp() if isinstance(frame.index, pd.PeriodIndex) else frame.index
    if index.nlevels == 1 and (index.name is not None or index.dtype.kind in "fmM"):
        table.columns += headed_columns([pd.Series(index)], [str(index.name or "")], {})
        if index.dtype.kind in "mM" or index.name in (None, "time"):
            table.index = table.columns[-1]
    if isinstance(facts := frame.attrs.get(FRAME_KEY), dict):
        _restore(table, facts, labels)
    return table


def _restore(table: Table, facts: dict[str, Any], labels: list[Any]) -> None:
    """Take back what `Data.to_pandas` has left on a frame."""
    columns = dict(zip(labels, table.columns, strict=False))
    if all(name in columns for name in facts["inputs"] + facts["outputs"]):
        table.inputs, table.outputs = (
            [columns[n] for n in facts[r]] for r in ("inputs", "outputs")
        )
        for name in facts["inputs"] + facts["outputs"]:
            columns[name].name, columns[name].unit = name, facts["units"].get(name, "")
    if table.index is not None and table.index.name == "time":
        table.dt, table.time_unit = facts["dt"], facts["time_unit"]
        table.origin = np.datetime64(facts["origin"]) if facts["origin"] else None
    table.notes += facts["notes"]


def array_tables(arrays: Mapping[str, Any], units: Mapping[str, str] | None = None) -> list[Table]:
    """Return a table for each length and sample time among vectors and matrices.

    Scalars are settings. A dotted name, such as "run.speed", also answers to its last part.
    """
    flat: dict[str, Any] = {}
    for name, value in arrays.items():
        fields = value.dtype.names
        flat |= {f"{name}.{field}": value[field] for field in fields} if fields else {name: value}
    scalars = {
        n: f"{a.item():.17e}" for n, a in flat.items() if a.size == 1 and a.dtype.kind in "iuf"
    }
    tables: dict[tuple[int, float | None], Table] = {}
    for name, value in flat.items():
        array = np.squeeze(value)
        if array.size < 2 or array.ndim > 2 or array.dtype.kind not in "biufcmMU":
            continue
        matrix = array.reshape(len(array), -1).astype(array.dtype.newbyteorder("="))
        wide = matrix.shape[1] > len(matrix)
        matrix = matrix.T if wide else matrix
        if matrix.shape[1] > _MOST_COLUMNS:
            continue
        table = Table([], name)
        # A struct's own sample time comes before one elsewhere in the file.
        near = sorted(scalars, key=lambda own: own.rpartition(".")[0] != name.rpartition(".")[0])
        apply_settings(table, [(own.rpartition(".")[2], scalars[own]) for own in near], ".")
        table = tables.setdefault((len(matrix), table.dt), table)
        table.notes += [f"took the rows of '{name}' as channels"] * wide
        for k, values in enumerate(matrix.T):
            full, group = (f"{name}[{k}]", name) if matrix.shape[1] > 1 else (name, "")
            unit, aliases = (units or {}).get(name, ""), (full.rpartition(".")[2], full)
            table.columns.append(Column(pd.Series(values), full, unit, aliases, group=group))
    for table in tables.values():
        _shorten_names(table)
    return sorted(tables.values(), key=len, reverse=True)


def _shorten_names(table: Table) -> None:
    shorts = [column.aliases[0] for column in table.columns]
    lone_matrix = len({column.group or column.name for column in table.columns}) == 1 < len(shorts)
    for column, short in zip(table.columns, shorts, strict=True):
        if lone_matrix:
            column.name = ""
        elif shorts.count(short) == 1:
            column.name = short


def matlab_tables(variables: Mapping[str, Any]) -> list[Table]:
    """Return the tables among variables in the form that `scipy.io.loadmat` gives."""
    tables: list[Table] = []
    arrays: dict[str, Any] = {}
    for name, value in variables.items():
        for path, found in _walk(name, value) if not name.startswith("__") else ():
            if isinstance(found, Table):
                tables.append(found)
            else:
                arrays[path] = found
    return tables + array_tables(arrays)


def _walk(path: str, value: Any) -> Iterator[tuple[str, Any]]:
    """Yield the arrays and whole tables inside a variable."""
    if isinstance(value, pd.DataFrame):
        yield path, frame_table(value, path)
    elif isinstance(properties := getattr(value, "properties", None), dict):
        yield from _walk_struct(path, properties)
    elif not isinstance(value, np.ndarray) or type(value).__name__ == "MatlabOpaque":
        return
    elif value.dtype.names or value.dtype.kind == "O":
        for k, item in enumerate(value.flat):
            own = f"{path}({k + 1})" if value.size > 1 else path
            if value.dtype.names:
                yield from _walk_struct(own, {name: item[name] for name in value.dtype.names})
            elif np.size(item) > 1:
                yield from _walk(own, item)
    elif value.dtype.kind != "U":
        yield path, value


def _walk_struct(path: str, fields: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    if {"OutputData", "InputData", "Ts"} <= fields.keys():
        yield from ((path, table) for table in _iddata(path, fields))
    elif "time" in fields and "values" in (np.asarray(fields.get("signals")).dtype.names or ()):
        yield from _walk(f"{path}.time", fields["time"])
        signals = fields["signals"].ravel()
        labels = [_texts(s["label"]) if "label" in signals.dtype.names else [] for s in signals]
        for k, (signal, label) in enumerate(zip(signals, labels, strict=True)):
            name = path if len(signals) == 1 else f"{path}.signal{k + 1}"
            if any(label) and labels.count(label) == 1:
                name = f"{path}.{label[0].strip('<>')}"
            yield from _walk(name, signal["values"])
    else:
        for name, value in fields.items():
            yield from _walk(f"{path}.{name}", value)


def _iddata(path: str, fields: Mapping[str, Any]) -> Iterator[Table]:
    """Yield a table for each experiment."""
    if _texts(fields.get("Domain")) not in ([], ["Time"]):
        raise DataError(f"'{path}' holds frequency-domain data. Save a time-domain iddata.")
    seconds = seconds_in("".join(_texts(fields.get("TimeUnit"))))
    experiments = _cells(fields["OutputData"]) or _cells(fields["InputData"])
    for k in range(len(experiments)):
        titles = _texts(fields.get("ExperimentName"))[k : k + 1] if len(experiments) > 1 else []
        table = Table([], ".".join([path, *titles]), time_unit="s" if seconds else "")
        table.inputs, table.outputs = (_channels(fields, role, k) for role in ("Input", "Output"))
        table.columns = table.inputs + table.outputs
        step, start, instants = (
            np.ravel(cells[k] if k < len(cells) else []) * (seconds or 1.0)
            for cells in (_cells(fields.get(name)) for name in ("Ts", "Tstart", "SamplingInstants"))
        )
        if instants.size:
            table.index = Column(pd.Series(instants), "time", table.time_unit)
            table.columns.append(table.index)
        elif step.size and step[0] > 0:
            # MATLAB's first sample is at Ts, unless told otherwise.
            table.dt, table.start = float(step[0]), float(start[0] if start.size else step[0])
        yield table


def _channels(fields: Mapping[str, Any], role: str, experiment: int) -> list[Column]:
    matrices = _cells(fields[f"{role}Data"])
    if experiment >= len(matrices) or not np.size(matrices[experiment]):
        return []
    matrix = np.asarray(matrices[experiment])
    blanks = [""] * matrix.shape[1]
    names, units = (_texts(fields.get(role + part)) + blanks for part in ("Name", "Unit"))
    return [Column(pd.Series(values), names[k], units[k]) for k, values in enumerate(matrix.T)]


def _cells(value: Any) -> list[Any]:
    if value is None:
        return []
    return list(value.flat) if np.asarray(value).dtype.kind == "O" else [value]


def _texts(value: Any) -> list[str]:
    return ["".join(map(str, np.ravel(text))) for text in _cells(value)]
