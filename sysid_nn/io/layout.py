"""Finds the table in a text file: its separator, where it starts, its header and its settings."""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice, takewhile
from typing import NamedTuple

from sysid_nn.errors import DataError
from sysid_nn.io.cells import (
    bare_unit,
    is_time_name,
    is_unit,
    is_value,
    is_word,
    key,
    number,
    seconds_in,
    split_heading,
    words,
)
from sysid_nn.io.table import Table

type Row = list[str]
MOST_HEADER_ROWS = 5000
_LOOK_AHEAD = 24
_FAILURES = {"bad", "bad input", "err", "error", "fault", "invalid", "timeout"}
_SUMMARIES = {"total", "totals", "sum", "summe", "mean", "average", "avg", "min", "max", "std"}
SPACES = " "
# The likelier a mark is to stand inside a cell, the later it comes.
_SEPARATORS = ("\t", ";", "|", ",", SPACES)
_SPLITS_NUMBERS = re.compile(r'[\d"][.]?\s*[\t;|, ]\s*["+\-.]*\d|\d\s*[\t;|,]|[\t;|,]\s*[-+]?\d')
_SAMPLED = 80
_INTERVAL = re.compile(
    r"ts|dt|delta[xt]|(?:x|time|wf)?(?:increment|incr)|timestep|hresolution|interval"
    r"|(?:sampl(?:e|ing)|time|log(?:ging)?|scan)(?:interval|period)|sampl(?:e|ing)time|abtastzeit"
)
_RATE = re.compile(r"fs|(?:sampl(?:e|ing)|scan|data)(?:rate|freq|frequency)|rate|abtastrate")
_START = re.compile(r"start|tstart|x|xorigin|xzero|wfstartoffset")
_PER_SECOND = re.compile(r"([kMG]?)(?:[hH][zZ]|Sa?/s|[sS][pP][sS]|samples/s\w*)")
_PREFIXES = {"": 1.0, "k": 1e3, "M": 1e6, "G": 1e9}


def cell(row: Row, position: int) -> str:
    """Return a cell, which is empty beyond the row's end."""
    return row[position] if position < len(row) else ""


class Shape(NamedTuple):
    """What the table's rows are like: which cells hold values, and how many cells there are."""

    valued: tuple[int, ...]
    width: int
    first_is_text: bool

    @classmethod
    def of(cls, sample: Sequence[Row]) -> Shape | None:
        """Return the shape that holds most of the values in rows from all over a file."""
        patterns = [tuple(k for k, text in enumerate(row) if is_value(text)) for row in sample]
        weights: Counter[tuple[int, ...]] = Counter()
        for at, (row, pattern) in enumerate(zip(sample, patterns, strict=True)):
            # Settings come first and have labels; they may outnumber the rows of a short table.
            labelled = bool(row) and is_word(row[0])
            weights[pattern] += len(pattern) * (at + len(sample)) * (1 if labelled else 20)
        if not weights.total():
            return None
        valued = weights.most_common(1)[0][0]
        rows = [row for row, pattern in zip(sample, patterns, strict=True) if pattern == valued]
        width = Counter(map(len, rows)).most_common(1)[0][0]
        return cls(valued, width, 2 * sum(is_word(row[0]) for row in rows) > len(rows))

    def count_values(self, row: Row) -> int:
        """Return how many of the cells that should hold a value do."""
        return sum(is_value(cell(row, k)) for k in self.valued)

    def is_labelled(self, row: Row) -> bool:
        """Return whether a row starts with a word where the table's rows do not."""
        return not self.first_is_text and is_word(cell(row, 0))

    def is_data(self, row: Row) -> bool:
        """Return whether a row is surely one of the table's."""
        return 2 * self.count_values(row) > len(self.valued) and not self.is_labelled(row)

    def is_heading(self, row: Row) -> bool:
        """Return whether a row has words, or numbers after a word, above nearly all the values."""
        cells = [cell(row, k) for k in self.valued]
        filled = sum(map(bool, cells)) + (not cells[0] and len(cells) > 1)
        return 4 * filled >= 3 * len(cells) and any(map(is_word, cells))

    def is_wordy(self, row: Row) -> bool:
        """Return whether a row is a heading of distinct words alone."""
        distinct = len({cell(row, k) for k in self.valued}) > (len(self.valued) > 1)
        return distinct and self.is_heading(row) and not self.count_values(row)

    def continues_up(self, row: Row) -> bool:
        """Return whether a row just above a table without a header is one of its own."""
        if not any(map(is_word, row)):
            return len(row) > self.valued[-1]
        # Settings may stand beside the first rows.
        return self.valued[0] > 0 and self.count_values(row) == len(self.valued)

    def is_footer(self, row: Row) -> bool:
        """Return whether a row at the end of the file is a remark or a summary."""
        summary = any(key(text).rstrip(":") in _SUMMARIES for text in row)
        if summary and not is_value(cell(row, 0)):
            return True
        if self.is_labelled(row) and self.valued[0] == 0:
            return True
        return not self.count_values(row) and any(map(is_word, row))


class Layout(NamedTuple):
    """`rows` from the top of the file, of which `first` is the table's first."""

    rows: list[Row]
    first: int
    names_at: int | None
    units: dict[int, str]
    other_headings: list[Row]

    @property
    def names(self) -> Row:
        """The row of names; empty if there is none."""
        return [] if self.names_at is None else self.rows[self.names_at]


def find_layout(source: Iterable[Row], shape: Shape) -> Layout | None:
    """Return the layout of rows that are not empty, or None if there is no table near the top."""
    remaining = iter(source)
    rows: list[Row] = []
    for first in range(MOST_HEADER_ROWS):
        rows += islice(remaining, first + _LOOK_AHEAD - len(rows))
        if first == len(rows):
            return None
        if shape.is_data(rows[first]) and not _is_preamble(rows, first, shape):
            break
    else:
        return None
    numbered = _numbers_the_columns(rows[first:])
    first += numbered
    top = first
    while top and _may_be_data(rows[top - 1], shape):
        top -= 1
    if not any(map(shape.is_wordy, rows[max(top - 2, 0) : top])):
        # With no header to mark the top, only rows as wide as the table belong to it.
        top = first - len(list(takewhile(shape.continues_up, reversed(rows[top:first]))))
    return _with_header(rows, first if numbered else top, shape)


def _may_be_data(row: Row, shape: Shape) -> bool:
    cells = [cell(row, k) for k in shape.valued]
    if not any(map(is_word, row)) or (len(cells) > 1 and {*map(key, cells)} <= _FAILURES):
        return True
    # A label right beside the values names a setting of each channel, such as its gain.
    setting = shape.valued[0] == 1 and shape.is_labelled(row)
    return any(map(is_value, cells)) and len(row) > shape.valued[-1] and not setting


def _is_preamble(rows: list[Row], at: int, shape: Shape) -> bool:
    """Return whether numbers at the top, with no names of their own, precede the real header."""
    before, ahead = rows[max(at - 3, 0) : at], rows[at + 1 : at + _LOOK_AHEAD]
    for k, row in enumerate(ahead[:-1]):
        if shape.is_wordy(row) and row not in rows[:at] and len(shape.valued) > 1:
            named = any(map(shape.is_wordy, before))
            return _names_a_clock(row) > any(map(_names_a_clock, before)) or (k < 8 and not named)
    return False


def _numbers_the_columns(rows: list[Row]) -> bool:
    """Return whether the first row is 0, 1, 2.. above decimals, as pandas heads unnamed columns."""
    numbering = rows[0][1:] if not rows[0][0] else rows[0]
    if len(numbering) < 2 or numbering != [str(k) for k in range(len(numbering))]:
        return False
    below = [text for row in rows[1:] for text in row[len(rows[0]) - len(numbering) :]]
    return bool(below) and (not rows[0][0] or not any(map(str.isdigit, below)))


def _names_a_clock(row: Row) -> bool:
    names = [split_heading(text)[0][0] for text in row]
    return any(is_time_name(name) or name == "t" for name in names)


def _is_units(row: Row, shape: Shape) -> bool:
    cells = [text for k in shape.valued if (text := cell(row, k))]
    return bool(cells) and 2 * sum(map(is_unit, cells)) > len(cells) and not _names_a_clock(row)


def _with_header(rows: list[Row], first: int, shape: Shape) -> Layout:
    near = range(max(first - 12, 0), first)
    headings = [at for at in near if shape.is_heading(rows[at])]

    def merit(at: int) -> tuple[bool | int, ...]:
        row = rows[at]
        cells = [cell(row, k) for k in shape.valued]
        # "Time, 09:51" is a setting, though it names a clock.
        all_words = not shape.count_values(row)
        close = first - at <= 3
        return (
            close and not _is_units(row, shape),
            all_words and _names_a_clock(row) and len(row) >= shape.valued[-1] + 1,
            close,
            len(set(cells) - {""}),
            all_words,
            not cell(row, 0).endswith(":"),
            at,
        )

    names_at = max(headings, key=merit, default=None)
    if names_at is None:
        return Layout(rows, first, None, {}, [])
    below = rows[names_at + 1 : first]
    labelled = [row for row in rows[:first] if {"unit", "units"} & set(words(cell(row, 0)))]
    beside = [row for row in labelled if shape.valued[0] or row in below or len(row) > 2]
    with_units = [row for row in below if any(map(is_unit, row)) and not shape.count_values(row)]
    unit_row = max(with_units, key=lambda row: sum(map(is_unit, row)), default=[])
    unit_row = unit_row or (beside[-1] if beside else [])
    units = {
        k: bare_unit(text)
        for k, text in enumerate(unit_row)
        if key(bare_unit(text)) not in ("", "value")
        and not number(text)
        and (k or unit_row not in labelled)
    }
    others = [rows[at] for at in headings if first - at <= 3 and at != names_at]
    if not shape.count_values(rows[names_at]):
        # Below a row with numbers, "V, A" may be the names after all.
        others = [row for row in others if row != unit_row]
    return Layout(rows, first, names_at, units, others)


def split(lines: Iterable[str], separator: str) -> Iterator[Row]:
    """Yield the rows of these lines, without the spaces around each cell."""
    if separator == SPACES:
        lines = (line.replace("\t", " ").strip() for line in lines)
    for row in csv.reader(lines, delimiter=separator, skipinitialspace=True):
        yield [text.strip() for text in row]


def split_line(line: str, separator: str) -> Row:
    """Return one line's cells."""
    return next(split([line], separator), [])


def decoded(content: bytes) -> str:
    """Return a part of a table, which is held as UTF-8, as text."""
    return content.decode(errors="replace")


def sample_lines(content: bytes, top: int = 0) -> list[str]:
    """Return lines from all over the content below `top`, in order."""
    marks = (top + (len(content) - top) * k // _SAMPLED for k in range(1, _SAMPLED))
    starts = dict.fromkeys(content.rfind(b"\n", 0, mark) + 1 for mark in marks)
    lines = (content[s : end if (end := content.find(b"\n", s)) >= 0 else None] for s in starts)
    return [decoded(line) for line in lines if line.strip()]


def find_separator(lines: list[str]) -> str:
    """Return the separator that frees the values without cutting through any.

    >>> find_separator(["0,5;1,25", "1,0;2,5"]), find_separator(["0.5, 1", "1.0, 2"])
    (';', ',')
    """
    # The table is what a file ends with.
    lines = [line for line in lines if any(map(str.isdigit, line))]
    lines = lines[len(lines) // 2 :]

    def merit(separator: str) -> tuple[float, bool]:
        rows = [split_line(line, separator) for line in lines]
        valued = [row for row in rows if any(map(is_value, row))]
        whole = sum(
            not any(_SPLITS_NUMBERS.search(text) and not is_value(text) for text in row)
            for row in valued
        )
        divides = 2 * sum(len(row) > 1 for row in valued) > len(valued)
        return (whole + 0.5 * len(valued)) / max(len(rows), 1), divides

    merits = {separator: merit(separator) for separator in _SEPARATORS}
    best = max(score for score, _ in merits.values())
    good = [separator for separator in _SEPARATORS if merits[separator][0] >= 0.6 * best]
    return next((separator for separator in good if merits[separator][1]), good[0])


def rejoined_heading(line: str, width: int) -> Row:
    """Split a heading whose names hold spaces, in a file that spaces separate."""
    line = line.strip().lstrip("#%/").strip()
    ways = (
        re.findall(r'"[^"]*"|\S+(?:\s+[\[(][^\])]*[\])])?', line),
        re.split(r"\s{2,}|\t", line),
        line.split(),
    )
    return [name.strip('"') for name in next((way for way in ways if len(way) == width), [line])]


def settings_in(rows: Sequence[Row], first: int) -> Iterator[tuple[str, str]]:
    """Yield each label in the rows with the text after it, and in the header also that below it."""
    for at, row in enumerate(rows):
        for k, text in enumerate(row):
            if not is_word(text):
                continue
            if match := re.fullmatch(r"(.+?)\s*[:=]\s*(\S.*)", text):
                yield match[1], match[2]
            elif cell(row, k + 1)[:1].isdigit() or cell(row, k + 1)[:1] in tuple("-+."):
                unit = cell(row, k + 2)
                yield (
                    text,
                    row[k + 1] + (unit if seconds_in(unit) or _PER_SECOND.fullmatch(unit) else ""),
                )
            elif at + 1 < first:
                yield text, cell(rows[at + 1], k)


def apply_settings(table: Table, settings: Iterable[tuple[str, str]], mark: str | None) -> None:
    """Give the table the first sample time and start among these labels and texts."""
    starts = []
    for label, text in settings:
        names, unit = split_heading(label.strip("#%/*;: =\t"))
        parts = words(names[0])
        if len(parts) > 1 and (seconds_in(parts[-1]) or parts[-1] == "hz"):
            unit = parts.pop()
        name = "".join(parts)
        match = re.fullmatch(r"([-+]?[\d.,]*\d(?:[eE][-+]?\d+)?)\s*(\S*)", text.strip())
        if not match or not (value := number(match[1])):
            continue
        unit = match[2] or unit
        rate = _PER_SECOND.fullmatch(unit or "Hz") if _RATE.fullmatch(name) else None
        interval = _INTERVAL.fullmatch(name) and seconds_in(unit or "s")
        amount = value.readings.get(mark or ".", next(iter(value.readings.values())))
        if _START.fullmatch(name) and key(label) != "x":
            starts.append(amount)
        elif table.dt is None and (rate or interval) and 0 < amount < float("inf"):
            if value.ambiguous and not mark:
                raise DataError(
                    f"The setting '{label}' is '{text}', which depends on the decimal mark. Give "
                    "decimal='.' or decimal=',' (--decimal)."
                )
            table.dt = 1 / (amount * _PREFIXES[rate[1]]) if rate else amount * (interval or 1)
            table.dt, table.time_unit = float(f"{table.dt:.15g}"), "s"
    if table.dt and starts:
        table.start = starts[0]
