"""The rows of a text table, parsed by pandas once their spelling is known."""

import csv
import io
import os
import re
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from sysid_nn.io import cells
from sysid_nn.io.layout import SPACES, Row, cell, decoded, split_line
from sysid_nn.io.names import key
from sysid_nn.io.table import Table

# A line of its own where the log began anew.
BREAK = "\ue000"
_MARKS_FOR_NOTHING = ("-", "--", "---", "?", "*")
_MOST_WORDS_SOUGHT = 200
# pandas parses without the interpreter's lock, and a flaw then slows down only its own block.
_BLOCK_BYTES, _MOST_THREADS = 2**21, 8
# A spreadsheet's #N/A and #DIV/0! are cells, not remarks.
_REMARKS = ((b"#", rb"#(?![A-Z/0]+[!?]|N/A|#)"), (b"%", b"%"), (b"/", b"//"))


class Body(NamedTuple):
    """The rows of `text` from `top` on, with their decimal `mark`, and a `sample` of them."""

    text: bytes
    top: int
    separator: str
    mark: str | None
    width: int
    sample: list[Row]


class _Block(NamedTuple):
    frame: pd.DataFrame
    empty_rows: int
    garbled: list[str]


def _reader(body: Body) -> Callable[[bytes], pd.DataFrame]:
    """Return the call to pandas that reads some rows of this body."""
    text, top, separator, mark, width, sample = body
    numeric = [k for k in range(width) if any(cells.number(cell(row, k)) for row in sample)]
    stamped = [
        k
        for k in range(width)
        if k not in numeric and any(cells.is_stamp(cell(row, k)) for row in sample)
    ]
    thousands = _thousands(text, top, separator, mark, sample)

    def read(rows: bytes) -> pd.DataFrame:
        statuses = [*_MARKS_FOR_NOTHING, *_status_words(rows, separator)]
        absent: Any = {k: [*cells.NO_VALUE, *statuses * (k in numeric)] for k in range(width)}
        return pd.read_csv(
            io.BytesIO(rows),
            encoding_errors="replace",
            sep=r"\s+" if separator == SPACES else separator,
            header=None,
            names=range(width),
            index_col=False,
            skipinitialspace=b" " in rows,
            decimal=mark or ".",
            thousands=thousands,
            dtype=dict.fromkeys(stamped if mark else range(width), object),
            keep_default_na=False,
            na_values=absent,
        )

    return read


def parse_body(body: Body, table: Table) -> pd.DataFrame:
    """Return the columns, as text where pandas cannot be trusted with them; notes go on `table`."""
    text, top, separator, _, width, sample = body
    bare = re.compile(rf"(?m)^{re.escape(separator)}[{re.escape(separator)} ]*\n".encode())
    read = _reader(body)

    def parse(span: slice) -> _Block:
        rows = text[span]
        for sign, remark in _REMARKS:
            rows = re.sub(b"\n" + remark + b"[^\n]*", b"", b"\n" + rows) if sign in rows else rows
        try:
            frame = read(rows)
            # Spaces leave no trace of an empty cell, so a short row's cells may have moved.
            if separator == SPACES:
                doubtful = frame[width - 1].hasnans
            else:
                doubtful = all(frame[k].hasnans for k in frame) and bool(bare.search(rows))
            if not doubtful:
                return _Block(frame, 0, [])
        except (pd.errors.ParserError, pd.errors.ParserWarning):
            pass
        rows, empty = bare.subn(b"", rows) if separator != SPACES else (rows, 0)
        regular, garbled = _regular(decoded(rows), separator, width, sample)
        return _Block(read(regular.encode()), empty, garbled)

    with (
        warnings.catch_warnings(),
        ThreadPoolExecutor(min(os.cpu_count() or 1, _MOST_THREADS)) as pool,
    ):
        warnings.simplefilter("ignore", pd.errors.DtypeWarning)
        warnings.simplefilter("error", pd.errors.ParserWarning)
        blocks = list(pool.map(parse, _spans(text, top)))
    table.empty_rows = sum(block.empty_rows for block in blocks)
    if garbled := [line for block in blocks for line in block.garbled]:
        table.notes.append(
            f"ignored {len(garbled)} line(s) with the wrong number of cells, such as "
            f"'{garbled[0].strip()[:40]}'"
        )
    frames = [block.frame for block in blocks if len(block.frame)]
    return pd.concat(frames or [blocks[0].frame], ignore_index=True)


def _spans(text: bytes, top: int) -> Iterator[slice]:
    """Yield blocks of whole rows. A line end between quotes ends no row."""
    while top < len(text):
        end = text.find(b"\n", top + _BLOCK_BYTES) + 1 or len(text)
        if text.find(b'"', top, end) >= 0 and text.count(b'"', top, end) % 2:
            end = text.find(b"\n", max(text.find(b'"', end), end)) + 1 or len(text)
        yield slice(top, end)
        top = end


def _thousands(
    text: bytes, top: int, separator: str, mark: str | None, sample: list[Row]
) -> str | None:
    """Return the thousands mark if it is nothing else: pandas drops it wherever it stands."""
    other = {".": ",", ",": "."}.get(mark or "", separator)
    used = other != separator and any(other in t and cells.number(t) for row in sample for t in row)
    misplaced = rf"[{other}](?:(?!\d{{3}}(?!\d))|(?<=\D0.))"
    return other if used and not re.compile(misplaced.encode()).search(text, top) else None


def _status_words(content: bytes, separator: str) -> set[str]:
    """Return cells without digits, so that one of them does not make a whole column slow text."""
    codes = np.frombuffer(content, np.uint8)
    if codes.max(initial=0) <= ord("E"):
        return set()
    letters = np.flatnonzero((codes > ord("E")) & (codes != ord("e")))
    found = set()
    for at in letters[:: len(letters) // _MOST_WORDS_SOUGHT + 1].tolist():
        nearby = decoded(content[max(at - 40, 0) : at + 40])
        found.update(re.split(rf"[\n{re.escape(separator)}]", nearby)[1:-1])
    plain = {word.strip('" ') for word in found if not any(map(str.isdigit, word))}
    return {word for word in plain if key(word) not in cells.SWITCHES}


def _regular(body: str, separator: str, width: int, sample: list[Row]) -> tuple[str, list[str]]:
    """Cut remarks from the ends of long rows, and blank the rows whose cells cannot be placed."""
    usual = int(np.median([len(row) for row in sample]))
    written, garbled = io.StringIO(), []
    writer = csv.writer(written, delimiter=separator, lineterminator="\n")
    for line in filter(str.strip, body.split("\n")):
        row = split_line(line.replace('"', "") if line.count('"') % 2 else line, separator)
        short = separator == SPACES and len(row) < usual and line != BREAK
        if short or cells.is_value(cell(row, width)):
            garbled.append(line)
            row = ["NaN"]
        writer.writerow(row[:width])
    return written.getvalue(), garbled
