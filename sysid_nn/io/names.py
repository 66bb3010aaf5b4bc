"""What a column's heading says: its name, its unit, and whether it speaks of time."""

import re
import unicodedata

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
