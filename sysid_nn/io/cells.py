"""What a cell of text says: a name with its unit, a number in any usual spelling, or a stamp."""

import re
import unicodedata
from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple

_SECONDS_IN = {
    spelling: seconds
    for spellings, seconds in (
        ("s sec secs second seconds sek sekunden", 1.0),
        ("ms msec msecs millis millisec millisecond milliseconds", 1e-3),
        ("us μs usec μsec micros microsecond microseconds", 1e-6),
        ("ns nsec nanos nanosecond nanoseconds", 1e-9),
        ("ps picoseconds", 1e-12),
        ("min mins minute minutes", 60.0),
        ("h hr hrs hour hours", 3600.0),
        ("d day days", 86400.0),
    )
    for spelling in spellings.split()
}
_SIMPLE_UNIT = (
    r"(?:[pnuμmcdhkg]?(?:m|g|s|a|v|w|n|pa|hz|j|l|bar|ohms?|ω|wh|nm|rad|mol|va)|k|h|min|sec|seconds?"
    r"|volts?|amps?|amperes?|watts?|newtons?|rpm|deg(?:rees?)? ?[cf]?|[°o]?[cf]|°|%|db|psi|ppm|lbf?"
    r"|ft|in|counts?|steps|celsius|kelvin|percent|1)(?:\^?-?\d)?"
)
_UNIT = re.compile(rf"{_SIMPLE_UNIT}(?:[/*·. ]{_SIMPLE_UNIT})*|-+|\[.*\]|\(.*\)")
# The brackets of a formula, such as =SUM(A1), hold no unit.
_BRACKETED = re.compile(r"(?!=)(.*?\S)[\s_]*(?:\[([^\[\]]*)\]|\(([^()]*)\)|\{([^{}]*)\})")
_SEPARATED = re.compile(r"(.*?\S)(?:\s+/\s+(\S+)|(?:\s*/\s*|\s+in\s+|,\s*)(\S+))")
_TITLED = re.compile(r'(?:\w+=)?"([^"]+)"\s+(\S+)')
_TIME_WORD = re.compile(
    r"\w*(?:time|zeit|stamp)s?|tout|elapsed|clock|date|datum|fecha|temps|tiempo|tempo|tijd|czas|tid"
    r"|cas|čas|aika|heure|hora|uhrzeit|zeitstempel|время|時間|时间|epoch|utc"
)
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


def key(text: str) -> str:
    """Return the form in which names are compared.

    >>> key("  Flow  RATE ")
    'flow rate'
    """
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split())


def words(name: str) -> list[str]:
    """Return the words of a name.

    >>> words("elapsedTime_ms")
    ['elapsed', 'time', 'ms']
    """
    return re.findall(r"[^\W\d_]+", key(re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name)))


def is_unit(text: str) -> bool:
    """Return whether a cell looks like a unit."""
    return key(text) != "1" and bool(_UNIT.fullmatch(key(text)))


def bare_unit(text: str) -> str:
    """Return a unit without its brackets; a dash is no unit."""
    inner = text[1:-1] if text[:1] + text[-1:] in ("[]", "()") else text
    return inner.strip() if inner.strip("- ") else ""


def split_heading(heading: str) -> tuple[list[str], str]:
    """Return the names that a heading gives, the main one first, and its unit.

    >>> split_heading("Flow [m3/h]"), split_heading('"Distance" s / m'), split_heading("y(t)")
    ((['Flow'], 'm3/h'), (['Distance', 's'], 'm'), (['y(t)'], ''))
    """
    name, unit = heading, ""
    if match := _BRACKETED.fullmatch(heading):
        inner = match[match.lastindex or 2].strip()
        if not re.fullmatch(r"[tkn]?[-+]?\d*", inner):
            name, unit = match[1], inner
        elif inner == "-":
            name = match[1]
    elif (match := _SEPARATED.fullmatch(heading)) and (match[2] or is_unit(match[3])):
        name, unit = match[1], match[2] or match[3]
    titled = _TITLED.fullmatch(name)
    return list(titled.groups()) if titled else [name], bare_unit(unit)


def seconds_in(unit: str) -> float | None:
    """Return the length of a unit of time, or None for any other unit."""
    return _SECONDS_IN.get(key(unit).rstrip("."))


def says_time(name: str) -> bool:
    """Return whether a name holds a word for time."""
    return any(map(_TIME_WORD.fullmatch, words(name)))


def is_time_name(name: str) -> bool:
    """Return whether a name says time and nothing else, as "time_ms" does and "dead time" not."""
    rest = [word for word in words(name) if not (seconds_in(word) or word == "in")]
    plain = ("time", "timestamp", "stamp", "datetime", "date", "elapsed", "tout", "zeit")
    return bool(rest) and all(word in plain for word in rest)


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
