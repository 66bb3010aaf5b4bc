"""`join`: channels that were logged apart, as one record."""

from collections.abc import Sequence

import numpy as np

from sysid_nn.data.experiments import as_records
from sysid_nn.data.record import Data
from sysid_nn.errors import DataError, positive_number
from sysid_nn.io.grid import most_rows, resampled, was_retimed


def join(*records: Data | Sequence[Data], dt: float | None = None) -> Data:
    """Put the channels of several records side by side, over the time that they all cover.

    The grid is that of the slowest record with outputs, so that no measurement is invented, or has
    the step `dt`. Inputs are held and outputs interpolated; nothing is filled in across a missing
    sample. Records read from time stamps are aligned by date and time.

    >>> valve = Data(u=[0, 1, 1], dt=2.0, inputs="valve")
    >>> join(valve, Data(y=[5, 6, 7, 8], start=1.0, outputs="flow")).u.ravel()
    array([0., 1., 1., 1.])
    """
    parts = as_records([part for given in records for part in as_records(given)])
    starts = _starts(parts)
    ends = [start + part.dt * (len(part) - 1) for start, part in zip(starts, parts, strict=True)]
    lead = max(range(len(parts)), key=lambda k: (bool(parts[k].outputs), parts[k].dt))
    step = parts[lead].dt if dt is None else positive_number("dt", dt)
    first = np.ceil((max(starts) - starts[lead]) / step - 1e-6)
    count = np.floor((min(ends) - starts[lead]) / step + 1e-6) + 1 - first
    if count < 1:
        spans = ", ".join(f"{a:g} to {b:g}" for a, b in zip(starts, ends, strict=True))
        raise DataError(
            f"The records share no time: they cover {spans}. Shift one with "
            "data.replace(start=...), or pass separate experiments to an estimator as a list."
        )
    if count > (limit := most_rows(sum(map(len, parts)))):
        raise DataError(
            f"At dt = {step:g} the grid would need {count:.3g} rows, and the limit for these "
            f"records is {limit:,}. Give a longer dt."
        )
    start = starts[lead] + first * step
    u, y, notes = [], [], [note for part in parts for note in part.notes]
    for own_start, part in zip(starts, parts, strict=True):
        rows = (start - own_start) / part.dt + step / part.dt * np.arange(int(count))
        table = resampled(
            np.arange(float(len(part))), np.hstack([part.u, part.y]), rows, len(part.inputs)
        )
        u.append(table[:, : len(part.inputs)])
        y.append(table[:, len(part.inputs) :])
    steps = ", ".join(f"{part.dt:g}" for part in parts)
    notes.append(
        f"joined records with dt = {steps} on time, with inputs held and outputs interpolated"
    )
    (inputs, input_units), (outputs, output_units) = _names(parts, "u"), _names(parts, "y")
    return Data(
        u=np.hstack(u),
        y=np.hstack(y),
        dt=step,
        inputs=inputs,
        outputs=outputs,
        units=input_units | output_units,
        start=start,
        notes=list(dict.fromkeys(notes)),
        time_unit=max(part.time_unit for part in parts),
        origin=parts[0].origin,
    )


def _starts(parts: list[Data]) -> list[float]:
    """Return each record's first time on the clock of the first record."""
    if any(was_retimed(part.notes) for part in parts):
        raise DataError(
            "A record's clock restarted or had a gap cut short, so its times are not the log's. "
            "Split that file at the break, and join each part."
        )
    origins = [part.origin for part in parts if part.origin is not None]
    if not origins:
        return [part.start for part in parts]
    if len(origins) < len(parts):
        raise DataError(
            "Some records have dates and others only elapsed time. If they began together, drop "
            "the dates with data.replace(origin=None)."
        )
    shifts = [float((origin - origins[0]) / np.timedelta64(1, "s")) for origin in origins]
    return [part.start + shift for part, shift in zip(parts, shifts, strict=True)]


def _names(parts: list[Data], letter: str) -> tuple[list[str] | None, dict[str, str]]:
    """Return the inputs' or outputs' names, with unnamed ones numbered anew, and their units."""
    groups = [part.input_channels if letter == "u" else part.output_channels for part in parts]
    listed = [(g.named, *own) for g in groups for own in zip(g.names, g.units, strict=True)]
    names = [name if named else f"{letter}{k + 1}" for k, (named, name, _) in enumerate(listed)]
    units = {name: unit for name, (_, _, unit) in zip(names, listed, strict=True)}
    return names if any(named for named, _, _ in listed) else None, units
