"""Opens a file by what it holds, whatever its name ends in."""

import csv
import gzip
import importlib
import io
import warnings
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import IO, Any

import numpy as np
import pandas as pd

from sysid_nn.base.files import FilePath
from sysid_nn.errors import DataError, SettingError, SysidError
from sysid_nn.io.arrays import array_tables, frame_table, matlab_tables
from sysid_nn.io.table import Options, Table
from sysid_nn.io.text import LEAST_BYTES, as_utf8, read_plain, read_text

MOST_BYTES = 2**31
# The version marks that end a MAT-file's header.
_MATLAB_5, _MATLAB_HDF = b"\0\1IM", b"\0\2IM"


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
    except (SysidError, MemoryError):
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


def _has_commas(cells: "pd.Series[Any]") -> bool:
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
