"""Text tables. The top of the file and a sample of it settle the layout; pandas reads the rest."""

import codecs
import csv
import io
import os
import re
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import chardet
import numpy as np
import pandas as pd

from sysid_nn.errors import DataError, SettingError
from sysid_nn.io import cells
from sysid_nn.io.cells import key
from sysid_nn.io.layout import (
    MOST_HEADER_ROWS,
    SPACES,
    Layout,
    Row,
    Shape,
    apply_settings,
    cell,
    decoded,
    find_layout,
    find_separator,
    rejoined_heading,
    sample_lines,
    settings_in,
    split,
    split_line,
)
from sysid_nn.io.table import Options, Table, headed_columns

# A line of its own where the log began anew.
BREAK = "\ue000"
_MARKS_FOR_NOTHING = ("-", "--", "---", "?", "*")
_MOST_WORDS_SOUGHT = 200
# pandas parses without the interpreter's lock, and a flaw then slows down only its own block.
_BLOCK_BYTES, _MOST_THREADS = 2**21, 8
# A spreadsheet's #N/A and #DIV/0! are cells, not remarks.
_REMARKS = ((b"#", rb"#(?![A-Z/0]+[!?]|N/A|#)"), (b"%", b"%"), (b"/", b"//"))
# A log has too few words to tell one 8-bit code page from another.
_ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")
LEAST_BYTES = 2**22
_PROBES, _PROBE_BYTES = 16, 2**13
_NUMBERS_ONLY = re.compile(rb"[-+.,;\t\deE\r\n]*")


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
        except pd.errors.ParserError, pd.errors.ParserWarning:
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


def as_utf8(content: bytes, encoding: str | None) -> bytes:
    """Return a file's text as UTF-8, which pandas reads without a copy."""
    encoding = encoding or chardet.detect(content, include_encodings=_ENCODINGS)["encoding"]
    if not encoding:
        raise DataError(
            "it is binary, and not Excel, MATLAB, Parquet, NumPy or TDMS. Export it as one of "
            "those, or as text."
        )
    try:
        if encoding != "utf-8":
            content = content.decode(encoding, errors="replace").encode(errors="replace")
        return content.removeprefix(codecs.BOM_UTF8)
    except LookupError:
        raise SettingError(
            f"There is no encoding {encoding!r}. Give one such as 'cp1251'."
        ) from None


def read_text(text: bytes, options: Options, usual_mark: str | None = None) -> Table:
    """Return the table in UTF-8 text. `usual_mark` is the decimal mark, if the format has one."""
    body, layout, shape, table = survey(text, options, usual_mark)
    frame = parse_body(body, table)
    if frame[0].dtype.kind == "O" and BREAK.encode() in body.text:
        marked = (frame[0] == BREAK).to_numpy()
        table.breaks = (np.flatnonzero(marked) - np.arange(marked.sum())).tolist()
        frame = frame[~marked].reset_index(drop=True)
    return filled(table, frame, layout, shape, body.mark)


def survey(
    text: bytes, options: Options, usual_mark: str | None = None
) -> tuple[Body, Layout, Shape, Table]:
    """Return all that is known before the rows are parsed; the table has only its notes."""
    # Empty lines mean nothing, so every kind of line end can be mapped letter by letter.
    for old, new in ((b"\r", b"\n"), (b"\0", b"")):
        text = text.replace(old, new) if old in text else text
    lines = sample_lines(text)
    # A serial monitor puts its own stamp and an arrow before each line.
    arrows = 2 * sum(bool(re.match(r"[\d:.]+ -> ", line)) for line in lines) > len(lines)
    bare = [line.partition(" -> ")[2] for line in lines] if arrows else lines
    separator = options.separator or _separator(decoded(text[:10_000]), bare)
    if arrows:
        text = text.replace(b" -> ", separator.encode())
        lines = sample_lines(text)
    shape = Shape.of([split_line(line, separator) for line in lines])
    starts: list[int] = []
    layout = shape and find_layout(_rows(text, separator, shape, starts), shape)
    if not shape or not layout:
        raise DataError(
            f"no table of numbers starts in its first {MOST_HEADER_ROWS} lines. Check that it has "
            "data rows, or give their separator= (--separator)."
        )
    top, table = starts[layout.first], Table([])
    layout = _aligned(layout, shape, separator, text.startswith(b'"', top), table.notes)
    if text[(end := _table_end(text, separator, shape, table.notes)) :].strip():
        text = text[:end]
    if layout.names_at is not None:
        heading = text[starts[layout.names_at] : starts[layout.names_at + 1]].strip(b"\n")
        if text.find(heading[:1], top) > 0 and text.find(b"\n" + heading + b"\n", top) > 0:
            text, top = _without_repeats(decoded(text[top:]), decoded(heading), separator, shape), 0
    sample = [split_line(line, separator) for line in sample_lines(text, top)]
    sample += layout.rows[layout.first :]
    mark = options.decimal or usual_mark or _decimal_mark(sample, shape, separator)
    width = max(shape.width, len(layout.names))
    return Body(text, top, separator, mark, width, sample), layout, shape, table


def _separator(text: str, lines: list[str]) -> str:
    if stated := re.match(r'"?sep=([^\n"])"?\n', text):
        return stated[1]
    separator = find_separator(lines)
    if separator == "," and all(
        re.fullmatch(r"-?\d+(,\d+)?\s*", line) for line in lines[len(lines) // 2 :]
    ):
        # Either two columns of whole numbers, or one with decimal commas.
        top = re.split(r"(?m)^-?\d+(?:,\d+)?\s*$", text, maxsplit=1)[0].split("\n")
        heading = next((line for line in reversed(top) if line.strip()), ",")
        if "," not in heading or any(re.search(r",0\d", line) for line in lines):
            return ";"
    return separator


def _rows(text: bytes, separator: str, shape: Shape, starts: list[int]) -> Iterator[Row]:
    """Yield the rows that are not empty, and note in `starts` where each begins."""
    end = 0

    def lines() -> Iterator[str]:
        nonlocal end
        for match in re.finditer(rb"[^\n]+\n*", text):
            end, line = match.end(), decoded(match[0])
            # A quote may run on, as in a name of two lines, but not through the whole file.
            runs_on = line.count('"') % 2 and text.count(b'"', max(end - 300, 0), end + 300) < 2
            yield line.replace('"', "") if runs_on else line

    start = 0
    for row in split(lines(), separator):
        if any(row) and not (row[0].startswith("sep=") and not start):
            starts.append(start)
            if separator == SPACES and not shape.count_values(row) and len(row) > 1:
                joined = rejoined_heading(decoded(text[start:end]), shape.width)
                row = joined if len(row) >= shape.width else row
            elif separator != SPACES and re.search(
                r'"[^"\t;,]+" \w', line := decoded(text[start:end])
            ):
                # In `"Distance" s / m` the quotes set a title apart, and do not enclose the cell.
                row = [heading.strip() for heading in line.split(separator)]
            yield row
        start = end


def _aligned(
    layout: Layout, shape: Shape, separator: str, quoted_first: bool, notes: list[str]
) -> Layout:
    """Deal with a header that has fewer cells than the rows below it."""
    above, row = layout.rows[layout.first - 1] if layout.first else [], layout.rows[layout.first]
    if not 1 < len(above) <= shape.valued[-1] or not all(map(cells.is_word, above)):
        return layout
    if len(above) == shape.width - 1:
        # R writes no heading above its row names, and one name may cover a date and a time.
        if quoted_first or all(map(cells.is_stamp, row[:2])):
            above.insert(0, "")
            return layout._replace(names_at=layout.first - 1)
        counts = [cell(below, 0) for below in layout.rows[layout.first :][:5]]
        if counts in ([str(k + first) for k in range(5)] for first in (0, 1)):
            notes.append(
                f"the header has {len(above)} names for {shape.width} columns, and was not used"
            )
            return layout._replace(names_at=None, units={}, other_headings=[])
    if separator == "," and all(re.fullmatch(r"-?\d*", text) for text in row):
        raise DataError(
            f"its header has {len(above)} names but its rows have {shape.width} cells, so commas "
            "seem to mark both columns and decimals. Export it with another separator."
        )
    return layout


def _table_end(text: bytes, separator: str, shape: Shape, notes: list[str]) -> int:
    """Return where the table's last row ends, above any remarks and totals."""
    end = len(text)
    while end > 0:
        start = text.rfind(b"\n", 0, end) + 1
        line = decoded(text[start:end])
        row = split_line(line, separator)
        if any(row) and not shape.is_footer(row):
            if end == len(text) and len(row) <= shape.valued[-1]:
                raise DataError(
                    f"it is truncated: its last line, '{line[:60]}', stops part way. Delete that "
                    "line, or copy the file again."
                )
            break
        if shape.count_values(row):
            notes.append(f"left out the line '{line.strip()[:40]}' below the table")
        end = start - 1
    return max(end, 0)


def _without_repeats(body: str, heading: str, separator: str, shape: Shape) -> bytes:
    """Replace each repeat of the header, with the settings around it, by a mark."""
    kept = []
    for part in body.split(f"\n{heading}\n"):
        lines = part.split("\n")
        for side in (-1, 0):
            while lines and not shape.is_data(split_line(lines[side], separator)):
                lines.pop(side)
        kept.append("\n".join(lines))
    return f"\n{BREAK}\n".join(filter(None, kept)).encode()


def _decimal_mark(sample: list[Row], shape: Shape, separator: str) -> str | None:
    numbers = [cells.number(text) for row in sample if shape.count_values(row) for text in row]
    if marks := cells.decimal_marks(numbers):
        return marks.pop() if len(marks) == 1 else None
    doubtful = [n.readings for n in numbers if n and n.ambiguous]
    # 1,234 is open to doubt anywhere, but 1.234 only among semicolons, which go with commas.
    has_comma = any(
        readings["."] > readings[","] > 0 or readings["."] < readings[","] < 0
        for readings in doubtful
    )
    return None if has_comma or (doubtful and separator == ";") else "."


def filled(
    table: Table, frame: pd.DataFrame, layout: Layout, shape: Shape, mark: str | None
) -> Table:
    """Give the table its columns, without the empty ones at the right, and its settings."""
    names = [cell(layout.names, k) for k in range(frame.shape[1])]
    names[0] = re.sub(r"^(#+|%|//)\s*(?=\S)", "", names[0])
    while len(names) > 1 and not names[-1] and frame[len(names) - 1].isna().all():
        names.pop()
    table.columns = headed_columns((frame[k] for k in range(len(names))), names, layout.units)
    for k, column in enumerate(table.columns):
        column.decimal = mark
        column.aliases += tuple(filter(None, (cell(row, k) for row in layout.other_headings)))
    beside = [
        ["" if k in shape.valued else text for k, text in enumerate(row)]
        for row in layout.rows[layout.first :]
    ]
    settings = settings_in(layout.rows[: layout.first] + beside, layout.first)
    apply_settings(table, settings, mark)
    return table


def read_plain(path: Path, size: int, options: Options) -> Table | None:
    """Return the table if a skim of the file says how to read it, and every cell bears that out."""
    skim = _skim(path, size)
    try:
        body, layout, shape, table = survey(as_utf8(skim, options.encoding), options)
    except DataError:
        return None
    head = skim[: body.top]
    # The lines above the table must count the same for pandas.
    countable = not re.search(rb"\r(?!\n)", skim) and not any(
        line.count(b'"') % 2 for line in head.split(b"\n")
    )
    unchanged = body.text == skim.replace(b"\r", b"\n") and body.top < _PROBE_BYTES / 2
    if not (countable and unchanged and body.mark and _NUMBERS_ONLY.fullmatch(skim, body.top)):
        return None
    if body.separator == SPACES:
        return None
    try:
        with warnings.catch_warnings(action="error", category=pd.errors.ParserWarning):
            frame = pd.read_csv(
                path,
                sep=body.separator,
                decimal=body.mark,
                skiprows=head.count(b"\n"),
                header=None,
                names=range(body.width),
                index_col=False,
                dtype=float,
                compression=None,
            )
    except ValueError, pd.errors.ParserWarning:
        return None
    # Only the text can tell an empty row from one of missing samples.
    if all(frame[k].hasnans for k in frame):
        return None
    return filled(table, frame, layout, shape, body.mark)


def _skim(path: Path, size: int) -> bytes:
    """Return whole lines from the top, from places spread over the file, and from its end."""
    parts = []
    with path.open("rb") as file:
        for k in range(_PROBES + 1):
            file.seek((size - _PROBE_BYTES) * k // _PROBES)
            part = file.read(_PROBE_BYTES)
            start = part.find(b"\n") + 1 if k else 0
            parts.append(part[start : part.rfind(b"\n") + 1 if k < _PROBES else None])
    return b"".join(parts)
