"""Turns a file, known by what it holds and not by its name, or a DataFrame, into tables."""

import csv
import gzip
import importlib
import io
import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import IO, Any

import numpy as np
import pandas as pd

from sysid_nn.base.files import FilePath
from sysid_nn.data.record import FRAME_KEY
from sysid_nn.errors import DataError, SettingError, SysidError
from sysid_nn.io.cells import seconds_in
from sysid_nn.io.layout import apply_settings
from sysid_nn.io.table import Column, Options, Table, headed_columns
from sysid_nn.io.text import LEAST_BYTES, as_utf8, read_plain, read_text

_MOST_COLUMNS = 10_000
MOST_BYTES = 2**31
# The version marks that end a MAT-file's header.
_MATLAB_5, _MATLAB_HDF = b"\0\1IM", b"\0\2IM"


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


def open_tables(path: FilePath, options: Options) -> list[Table]:
    """Return the tables in a file: one, or one for each sheet, group or length of vector."""
    try:
        tables = [table for table in _open(Path(path), options) if len(table)]
        if not tables:
            raise DataError("it holds no table or vector of numbers. Save the signals as arrays.")
    except SettingError:
        raise
    except SysidError as error:
        raise DataError(f"Cannot read {path}: {error}") from None
    return tables


def _open(path: Path, options: Options) -> list[Table]:
    try:
        file = path.open("rb")
    except OSError as error:
        raise DataError(f"{error.strerror}. Check the path.") from None
    kind = "text"
    try:
        with file:
            _check_size(size := path.stat().st_size)
            if (
                size > LEAST_BYTES
                and _format(file.peek(300))[0] == "text"
                and (table := read_plain(path, size, options))
            ):
                return [table]
            content = file.read(MOST_BYTES + 1)
        if content.startswith(b"\x1f\x8b"):
            kind = "gzip"
            content = _unzipped(gzip.GzipFile(fileobj=io.BytesIO(content)))
        if not content or content.isspace():
            raise DataError("it is empty. Export the log again.")
        kind, reader = _format(content)
        return reader(content, path, options)
    except SysidError, MemoryError:
        raise
    # Each library has exceptions of its own for a damaged file.
    except Exception as error:
        if kind == "text" and not isinstance(error, csv.Error | pd.errors.ParserError | OSError):
            raise
        fact = " ".join(str(error).split())[:200] or type(error).__name__
        raise DataError(
            f"it is a truncated or damaged {kind} file ({fact}). Copy or export it again."
        ) from error


def _check_size(size: int) -> None:
    if size > MOST_BYTES:
        raise DataError(f"it is over the limit of {MOST_BYTES / 2**30:g} GiB. Split it into parts.")


def _unzipped(file: IO[bytes] | gzip.GzipFile) -> bytes:
    parts, size = [], 0
    while part := file.read(2**24):
        _check_size(size := size + len(part))
        parts.append(part)
    return b"".join(parts)


def _format(content: bytes) -> tuple[str, Callable[[bytes, Path, Options], list[Table]]]:
    if content.startswith(b"\x93NUMPY") or (
        content[:4] == b"PK\x03\x04" and b".npy" in content[:300]
    ):
        return "NumPy", _numpy
    if content.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        return "spreadsheet", _spreadsheet
    if content.startswith(b"MATLAB 5.0 MAT") or content[124:128] in (_MATLAB_5, _MATLAB_HDF):
        return "MATLAB", _matlab
    if content.startswith(b"PAR1\x15"):
        return "Parquet", _parquet
    if content.startswith(b"TDSm"):
        return "TDMS", _tdms
    return "text", lambda content, _, options: [
        read_text(as_utf8(content, options.encoding), options)
    ]


def _optional(module: str, extra: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError:
        raise DataError(
            f'its format needs an optional library. Run: pip install "sysid-nn[{extra}]"'
        ) from None


def _numpy(content: bytes, path: Path, _: Options) -> list[Table]:
    loaded = np.load(io.BytesIO(content), allow_pickle=False)
    return array_tables({"array": loaded} if isinstance(loaded, np.ndarray) else dict(loaded))


def _spreadsheet(content: bytes, _: Path, options: Options) -> list[Table]:
    """Read each sheet as text, so that its table is found as in any other file."""
    sheets = pd.read_excel(
        io.BytesIO(content), None, header=None, dtype=object, na_filter=False, engine="calamine"
    )
    tables = []
    for title, sheet in sheets.items():
        text = sheet.to_csv(sep="\t", header=False, index=False).encode(errors="replace")
        try:
            table = read_text(text, replace(options, separator="\t", decimal=None), ".")
        except DataError:
            if len(sheets) == 1:
                raise
            continue
        for column in table.columns:
            # What is still text was typed as text, with whatever mark.
            column.decimal = options.decimal or (None if _has_commas(column.cells) else ".")
        tables.append(replace(table, title=str(title)))
    return tables


def _has_commas(cells: pd.Series[Any]) -> bool:
    return cells.dtype.kind == "O" and any("," in str(cell) for cell in cells)


def _matlab(content: bytes, path: Path, _: Options) -> list[Table]:
    with warnings.catch_warnings():
        # They warn of each object that they leave undecoded.
        warnings.simplefilter("ignore")
        if content[124:128] != _MATLAB_HDF:
            from scipy.io import loadmat

            variables = loadmat(io.BytesIO(content))
            # SciPy leaves the contents of tables and other newer objects in this variable.
            if (tables := matlab_tables(variables)) or "__function_workspace__" not in variables:
                return tables
        # Importing mat-io sets this option for good; leaving the context puts the user's back.
        with pd.option_context("future.infer_string", True):
            variables = _optional("matio", "mat73").load_from_mat(path)
        return matlab_tables(variables)


def _parquet(content: bytes, path: Path, _: Options) -> list[Table]:
    _optional("pyarrow", "parquet")
    return [frame_table(pd.read_parquet(io.BytesIO(content)))]


def _tdms(content: bytes, path: Path, _: Options) -> list[Table]:
    file = _optional("nptdms", "tdms").TdmsFile.read(io.BytesIO(content))
    if file.file_status.incomplete_final_segment:
        raise EOFError("its last segment is incomplete")
    tables = []
    for group in file.groups():
        clocks: dict[tuple[Any, ...], list[Any]] = {}
        for channel in group.channels():
            facts = channel.properties
            clock = (facts.get("wf_increment"), facts.get("wf_start_offset", 0.0))
            clocks.setdefault(clock, []).append(channel)
        for (dt, start), channels in clocks.items():
            units = {c.name: str(c.properties.get("unit_string", "")) for c in channels}
            for table in array_tables({c.name: c[:] for c in channels}, units):
                table.title = group.name
                for column in table.columns:
                    column.name = column.aliases[-1]
                    column.aliases = (f"{group.name}/{column.name}",)
                if dt:
                    table.dt, table.start, table.time_unit = float(dt), float(start), "s"
                    table.origin = channels[0].properties.get("wf_start_time")
                tables.append(table)
    return tables
