"""The sample time, where a header or a variable states it."""

import re
from collections.abc import Iterable, Iterator, Sequence

from sysid_nn.errors import DataError
from sysid_nn.io.cells import is_word, number
from sysid_nn.io.layout import Row, cell
from sysid_nn.io.names import key, seconds_in, split_heading, words
from sysid_nn.io.table import Table

_INTERVAL = re.compile(
    r"ts|dt|delta[xt]|(?:x|time|wf)?(?:increment|incr)|timestep|hresolution|interval"
    r"|(?:sampl(?:e|ing)|time|log(?:ging)?|scan)(?:interval|period)|sampl(?:e|ing)time|abtastzeit"
)
_RATE = re.compile(r"fs|(?:sampl(?:e|ing)|scan|data)(?:rate|freq|frequency)|rate|abtastrate")
_START = re.compile(r"start|tstart|x|xorigin|xzero|wfstartoffset")
_PER_SECOND = re.compile(r"([kMG]?)(?:[hH][zZ]|Sa?/s|[sS][pP][sS]|samples/s\w*)")
_PREFIXES = {"": 1.0, "k": 1e3, "M": 1e6, "G": 1e9}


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
