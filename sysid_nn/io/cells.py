"""What a cell of text holds: a number in any usual spelling, a time stamp, a word, or nothing."""

import re
import unicodedata
from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple

from sysid_nn.io.names import is_unit

NO_VALUE = (
    *("", "NaN", "nan", "NAN", "-nan", "NA", "N/A", "n/a", "null", "NULL", "None", "NaT", "<NA>"),
    *("#N/A", "#DIV/0!", "#VALUE!", "#NUM!", "#REF!", "inf", "-inf", "Inf", "-Inf", "ovf"),
)
SWITCHES = {"true": 1.0, "false": 0.0, "on": 1.0, "off": 0.0, "yes": 1.0, "no": 0.0}
_PARTS = re.compile(r"([-+]?) ?([\d.,]+(?:[ '\u2019]\d{3}[\d.,]*)*)([eEdD][-+]?\d+)?(-?) ?(.*)")
_SPELLINGS = {
    mark: re.compile(
        rf"(?:\d+|[1-9]\d{{0,2}}(?:[{other} '\u2019]\d{{3}})+)(?:[{mark}]\d*)?|[{mark}]\d+"
    )
    for mark, other in (".,", ",.")
}
_MONTH = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
DATE = (
    rf"(?:[a-z]{{3,9}},? )?(?:\d{{1,4}}(?P<mark>[-/.])\d\d?(?P=mark)\d{{1,4}}"
    rf"|\d\d?\.?[- /]?{_MONTH}[- /]?\d{{2,4}}|{_MONTH} +\d\d?,? \d{{4}})"
)
TIME_OF_DAY = r"\d+:\d\d(?::\d\d)?(?:[.,:]\d+)?(?: ?[ap]m)?(?: ?[a-z]{1,4})?(?: ?[-+]\d\d:?\d*)?"
_STAMP = re.compile(
    rf"{DATE}(?:[ t_,-]+{TIME_OF_DAY})?|(?:\d+ days? )?{TIME_OF_DAY}|\d{{8}}t\d{{6}}[.\d]*z?"
    rf"|[a-z]{{3}} {_MONTH} +\d\d? {TIME_OF_DAY} \d{{4}}",
    re.IGNORECASE,
)


class Number(NamedTuple):
    """A cell's value for each decimal mark under which it is well formed, and its unit."""

    readings: dict[str, float]
    unit: str

    @property
    def ambiguous(self) -> bool:
        """Whether the value depends on the mark, as that of 1,234 does."""
        return len(set(self.readings.values())) > 1


@lru_cache(maxsize=4096)
def number(cell: str) -> Number | None:
    """Return the number in a cell, if it is one.

    >>> number("1.234,5 V"), number("1,234").readings
    (Number(readings={',': 1234.5}, unit='V'), {'.': 1234.0, ',': 1.234})
    """
    text = unicodedata.normalize("NFKC", cell).strip().replace("\u2212", "-")
    if text[:1] + text[-1:] == "()":
        text = "-" + text[1:-1]
    if not (match := _PARTS.fullmatch(text)):
        return None
    sign, digits, exponent, minus, unit = match.groups("")
    if (unit and not is_unit(unit)) or (minus and (sign or unit)) or unit[:1] in tuple("-(1"):
        return None
    readings = {}
    for mark, spelling in _SPELLINGS.items():
        # Nobody groups the thousands of a mantissa.
        if spelling.fullmatch(digits) and not (
            exponent and digits.replace(mark, "").strip("0123456789")
        ):
            plain = re.sub(rf"[^\d{mark}]", "", digits).replace(",", ".")
            readings[mark] = float(f"{sign}{minus}{plain}e{exponent[1:] or 0}")
    return Number(readings, unit) if readings else None


def is_stamp(cell: str) -> bool:
    """Return whether a cell is a date, a time of day, or both."""
    return bool(_STAMP.fullmatch(cell.strip())) and not number(cell)


def is_value(cell: str) -> bool:
    """Return whether a cell is a number or a time stamp."""
    return bool(cell) and bool(number(cell) or is_stamp(cell))


def is_word(cell: str) -> bool:
    """Return whether a cell is neither a value nor a usual mark for the lack of one."""
    return cell not in NO_VALUE and not is_value(cell)


def decimal_marks(numbers: Iterable[Number | None]) -> set[str]:
    """Return the decimal marks that these numbers prove to be in use."""
    return {mark for n in numbers if n and len(n.readings) == 1 for mark in n.readings}
