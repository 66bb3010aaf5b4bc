"""Puts logged rows, or records that were logged apart, on an even grid.

No lag may reach across a gap or a restart.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from sysid_nn.base.arrays import Array, Indices
from sysid_nn.data.experiments import SHORT_GAP, as_records
from sysid_nn.data.record import Data
from sysid_nn.errors import DataError, positive_number

# Differences below this part of a step are the arithmetic of whatever wrote the times.
EXACT = 0.02
_PHASE_WINDOW = 31
# Ends the note on a record whose time axis is no longer the log's.
RETIMED = "later times are not the log's"
_GROWTH, _FREE_ROWS = 10, 1_000_000
_LONGEST_BREAK = 1000
_LONG_GAP = 5
_STRAY_ROWS = 2


class Spacing(NamedTuple):
    """The sample time, and the grid point of each row in each piece; None if they are uneven."""

    dt: float
    slots: list[Indices] | None
    note: str = ""


def exact_step(times: Array, steps: Array) -> float | None:
    """Return the step of a flawless clock. Most clocks are, and this is quick to tell."""
    if len(steps) and steps.max() - (least := steps.min()) < EXACT * least:
        rows = np.linspace(0, len(steps), min(len(times), 10_000)).round().astype(np.int64)
        dt, wander = _line([times[rows]], [rows])
        if wander < EXACT * dt:
            return rounded(dt, wander, [times])
    return None


def find_spacing(pieces: list[Array]) -> Spacing:
    """Return the spacing of pieces of rising times, which have no long gap."""
    steps = np.concatenate([np.diff(piece) for piece in pieces])
    rows = [np.arange(len(piece)) for piece in pieces]
    dt, wander = _line(pieces, rows)
    if wander < EXACT * dt:
        return Spacing(rounded(dt, wander, pieces), rows)
    tick = float(steps[steps > 0].min())
    if _is_rounding(steps, tick) and wander < 1.05 * tick + 0.5 * dt * (dt < tick):
        note = f"the time stamps are rounded to {tick:.3g}; took their mean step"
        return Spacing(_finer(pieces, rows, dt, wander, tick), rows, note)
    usual = float(np.median(steps))
    near = steps[np.abs(steps - usual) < 0.5 * usual]
    if usual > 0 and len(near):
        steady = np.mean(np.abs(near / usual - 1) < 0.1) > 0.95 and near.std() < 0.04 * usual
        for slots in (_by_steps(pieces, near.mean()), rows, None):
            slots = slots or _by_phase(pieces, near.mean())
            dt, wander = _line(pieces, slots)
            single = slots is not rows or (wander < 0.9 * dt and len(steps) > 10)
            if single and _fits(pieces, slots, dt, wander, bool(steady)):
                note = f"the clock jitters by {wander / 2:.2g}; took its mean step"
                return Spacing(rounded(dt, wander, pieces), slots, note * (wander > EXACT * dt))
    return Spacing(float(f"{steps.mean():.4g}"), None)


def rounded(dt: float, wander: float, pieces: list[Array]) -> float:
    """Return the shortest decimal that the times cannot tell from `dt`."""
    longest = max(pieces, key=len)
    precision = 4 * np.spacing(max(abs(longest[0]), abs(longest[-1])))
    doubt = (wander + precision) * dt / max(longest[-1] - longest[0], dt)
    # Times that were summed step by step drift by this much.
    if abs(float(f"{dt:.6g}") / dt - 1) < 1e-10:
        return float(f"{dt:.6g}")
    shorter = (float(f"{dt:.{digits}g}") for digits in range(1, 17))
    return next((value for value in shorter if abs(value - dt) <= doubt), dt)


def _finer(
    pieces: list[Array], rows: list[Indices], dt: float, wander: float, tick: float
) -> float:
    """Fit only the rows at which a coarse clock ticks, since their times are nearly right."""
    ticks = [np.flatnonzero(np.diff(piece) > 0) + 1 for piece in pieces]
    if dt < tick and max(map(len, ticks)) > 1:
        pieces = [piece[own] for piece, own in zip(pieces, ticks, strict=True) if len(own)]
        dt, wander = _line(pieces, [own for own in ticks if len(own)])
    return rounded(dt, wander / 2, pieces)


def _line(pieces: list[Array], slots: list[Indices]) -> tuple[float, float]:
    """Return the slope that fits all the pieces best, and the widest range of their residuals."""
    centred = [(t - t.mean(), k - k.mean()) for t, k in zip(pieces, slots, strict=True)]
    leverage = sum((k * k).sum() for _, k in centred)
    dt = float(sum((t * k).sum() for t, k in centred) / leverage) if leverage else 0.0
    return dt, float(max(np.ptp(t - dt * k) for t, k in centred))


def _is_rounding(steps: Array, tick: float) -> bool:
    """Return whether steps of two neighbouring sizes mix too freely to be dropped samples."""
    sizes = np.round(steps / tick)
    decimal = abs(np.log10(tick) - round(np.log10(tick))) < 1e-3
    if not sizes.all():
        return bool(np.mean(sizes == 0) > 0.05)
    return bool(
        decimal
        and sizes.max() == 2
        and min(np.mean(sizes == 2) / 0.12, (sizes == 2).sum() / 3) >= 1
    )


def _by_steps(pieces: list[Array], step: float) -> list[Indices]:
    return [np.append(0, np.round(np.diff(t) / step).cumsum()).astype(np.int64) for t in pieces]


def _phase(beats: Array, window: int) -> Array:
    """Return by how much the beats around each one are late, in steps."""
    nearby = np.convolve(np.exp(2j * np.pi * beats), np.ones(window))
    return np.unwrap(np.angle(nearby[window // 2 :][: len(beats)])) / (2 * np.pi)


def _by_phase(pieces: list[Array], step: float) -> list[Indices]:
    """Place each row against the beat of its neighbours, which one late stamp does not upset."""
    longest = max(pieces, key=len)[:200]
    # The step at which the beats add up most strongly; a rough one would smear the phase.
    trials = step * (1 + np.linspace(-0.08, 0.08, 161))
    strengths = [np.abs(np.exp(2j * np.pi * (longest - longest[0]) / s).sum()) for s in trials]
    step = trials[np.argmax(strengths)]
    slots = []
    for piece in pieces:
        beats = (piece - piece[0]) / step
        own = np.round(beats - _phase(beats, _PHASE_WINDOW)).astype(np.int64)
        # A stamp so late that it meets the next goes back to the free point before it.
        late = np.flatnonzero(np.diff(own) == 0)
        own[late[late > 0]] -= 1
        slots.append(own - own[0])
    return slots


def _fits(
    pieces: list[Array], slots: list[Indices], dt: float, wander: float, steady: bool
) -> bool:
    """Return whether the rows keep to their grid points, or drift from them only slowly."""
    counts = np.concatenate([np.diff(own) for own in slots])
    if counts.min() < 1:
        return False
    errors = np.concatenate([np.diff(piece) for piece in pieces]) / dt - counts
    # Any times lie within half a step of some grid, so loose ones must fill nearly all of it.
    tight = np.mean(np.abs(errors) < 0.15) > 0.9
    return bool(
        (wander < 0.95 * dt and (tight or np.mean(counts > 1) < 0.05)) or (steady and tight)
    )


class Grid(NamedTuple):
    """Evenly spaced values, and what was done to get them."""

    values: Array
    dt: float
    start: float
    notes: list[str]


def _was_retimed(data: Data) -> bool:
    return any(note.endswith(RETIMED) for note in data.notes)


def origin_of(data: Data) -> np.datetime64 | None:
    """Return the date at time zero, unless the record's times are no longer those of its log."""
    return None if _was_retimed(data) else data.origin


def most_rows(rows: int) -> int:
    """Return the size of the largest grid that so many logged rows may be put on."""
    return max(_GROWTH * rows, _FREE_ROWS)


def on_grid(
    times: Array, values: Array, n_inputs: int, dt: float | None, breaks: Sequence[int] = ()
) -> Grid:
    """Return the rows of `values`, whose first `n_inputs` columns are inputs, on an even grid.

    `dt` relabels an even log, and is the step of the grid for an uneven one. The log began anew at
    the rows `breaks`.
    """
    steps = np.diff(times)
    if not breaks and (step := exact_step(times, steps)):
        return Grid(values, dt or step, float(times[0]), _relabelled(step, dt))
    notes: list[str] = []
    anew = np.zeros(len(times), bool)
    anew[list(breaks)] = True
    if not (steps > 0).all():
        kept = _in_order(times, notes)
        times, values, anew = times[kept], values[kept], anew[kept]
        steps = np.diff(times)
    if len(times) == 1:
        return Grid(values, dt or 1.0, times[0], notes)
    long = _longest_step(steps)
    cuts = np.flatnonzero((steps < 0) | (steps > long) | anew[1:]) + 1
    pieces = np.split(times, cuts)
    if not any(piece[-1] > piece[0] for piece in pieces):
        raise _no_clock("never advances")
    spacing = find_spacing(pieces)
    if spacing.slots is None:
        pieces = [_spread(piece) for piece in pieces]
        spacing = spacing._replace(dt=dt or spacing.dt)
    parts = np.split(values, cuts)
    sizes = _sizes(pieces, spacing)
    _check_size(pieces, sizes, spacing.dt)
    firsts = _place(_first_times(pieces, spacing), sizes, spacing.dt, n_inputs, notes)
    if firsts[-1] + sizes[-1] > len(values) or spacing.slots is None or len(cuts):
        values = np.full((firsts[-1] + sizes[-1], values.shape[1]), np.nan)
        for k, (piece, part, first) in enumerate(zip(pieces, parts, firsts, strict=True)):
            if spacing.slots is not None:
                values[first + spacing.slots[k]] = part
            else:
                points = piece[0] + spacing.dt * np.arange(sizes[k])
                values[first : first + sizes[k]] = resampled(piece, part, points, n_inputs)
    notes += _spacing_notes(pieces, spacing, sizes) + _relabelled(spacing.dt, dt)
    return Grid(values, dt or spacing.dt, float(times[0]), notes)


def resampled(times: Array, values: Array, points: Array, n_inputs: int) -> Array:
    """Return the values at other times: inputs are held, and outputs interpolated.

    >>> resampled(np.array([0.0, 2.0]), np.array([[1.0, 1.0], [5.0, 5.0]]), np.ones(1), 1)
    array([[1., 3.]])
    """
    slack = 1e-6 * (times[-1] - times[0]) / len(times)
    before = np.maximum(np.searchsorted(times, points + slack, side="right") - 1, 0)
    result = values[before]
    between = np.flatnonzero((points - times[before] > slack) & (before < len(times) - 1))
    left = before[between]
    share = (points[between] - times[left]) / (times[left + 1] - times[left])
    result[between, n_inputs:] += share[:, None] * (values[left + 1] - values[left])[:, n_inputs:]
    return result


def _relabelled(step: float, dt: float | None) -> list[str]:
    if dt and abs(dt / step - 1) > 1e-3:
        return [f"took dt = {dt:g} as given, though the clock steps by {step:g}"]
    return []


def _no_clock(fact: str) -> DataError:
    return DataError(
        f"The clock {fact}. Choose another column with time= (--time), or count the rows with "
        "time=False and dt= (--no-time --dt)."
    )


def _in_order(times: Array, notes: list[str]) -> Indices:
    """Return the rows that have a usable time, in its order except where the clock restarts."""
    rows = np.flatnonzero(~np.isnan(times))
    if len(rows) < len(times):
        notes.append(f"left out {len(times) - len(rows)} row(s) without a time")
    steps = np.diff(times[rows])
    if not steps.any():
        return rows
    if (steps < 0).sum() > max(2, 4 * int((steps > 0).sum())) or (steps <= 0).all():
        rows, steps = rows[::-1], -steps[::-1]
        notes.append("reversed the rows, which had the newest first")
    usual = np.median(np.abs(steps[steps != 0]))
    across = steps[:-1] + steps[1:]
    away = np.minimum(np.abs(steps[:-1]), np.abs(steps[1:]))
    strays = np.flatnonzero((away > 3 * usual) & (across > 0) & (across < 3 * usual)) + 1
    if len(strays) and np.mean(steps < 0) < 0.2:
        worst = strays[np.argmax(away[strays - 1])]
        if away[worst - 1] / usual > most_rows(len(rows)):
            raise _stray(times[rows[worst]], rows[worst], away[worst - 1] / usual, len(rows))
        notes.append(
            f"left out {len(strays)} row(s) with a stray time, such as {times[rows[worst]]:g}"
        )
        rows = np.delete(rows, strays)
        steps = np.diff(times[rows])
    back = steps < 0
    shuffled = back.sum() > max(2, 0.2 * len(steps))
    if shuffled and len(np.unique(times[rows])) < 0.9 * len(rows):
        raise _no_clock(f"goes back at {back.sum()} of its {len(steps)} steps")
    restarts = back & ((steps < -3 * usual) | (times[rows[1:]] <= times[rows[0]])) & ~shuffled
    if (back & ~restarts).any():
        rows = rows[np.lexsort((times[rows], np.append(0, restarts.cumsum())))]
        notes.append("sorted the rows by time")
    repeats = np.diff(times[rows]) == 0
    # Many repeats are a coarse clock, not rows written twice.
    if 0 < repeats.sum() <= max(1, 0.05 * len(repeats)):
        notes.append(f"left out {repeats.sum()} row(s) whose time the next row repeats")
        rows = rows[~np.append(repeats, False)]
    return rows


def _longest_step(steps: Array) -> float:
    forward = steps[:: len(steps) // 50_000 + 1]
    forward = forward[forward > 0] if (forward > 0).any() else steps[steps > 0]
    if not len(forward):
        return np.inf
    usual, large = np.quantile(forward, [0.5, 0.75], method="lower")
    return float(
        1.5 * usual if np.mean(steps == 0) > 0.5 else max(_LONG_GAP * usual, 3 * large) * 1.1
    )


def _spread(times: Array) -> Array:
    """Spread the rows that share a stamp over the time until the next."""
    ticks = np.flatnonzero(np.diff(times, prepend=-np.inf) > 0)
    if len(ticks) in (1, len(times)):
        return times
    last = times[-1] + (times[-1] - times[0]) / ticks[-1] * (len(times) - ticks[-1])
    return np.interp(np.arange(len(times)), [*ticks, len(times)], [*times[ticks], last])


def _sizes(pieces: list[Array], spacing: Spacing) -> list[int]:
    if spacing.slots is not None:
        return [int(own[-1]) + 1 for own in spacing.slots]
    return [int(min((t[-1] - t[0]) / spacing.dt + 1e-6, 1e18)) + 1 for t in pieces]


def _first_times(pieces: list[Array], spacing: Spacing) -> Array:
    """Return the time of each piece's first grid point, free of that one row's jitter."""
    if spacing.slots is None or len(pieces) == 1:
        return np.array([piece[0] for piece in pieces])
    near = zip(pieces, spacing.slots, strict=True)
    return np.array([np.mean(t[:30] - spacing.dt * slots[:30]) for t, slots in near])


def _stray(time: float, row: int, needed: float, rows: int) -> DataError:
    return DataError(
        f"The time of data row {row + 1} (at {time:.10g}) is far from the others: the grid would "
        f"need {needed:.3g} rows, and the limit for this log is {most_rows(rows):,}. Correct or "
        "delete that row."
    )


def _check_size(pieces: list[Array], sizes: list[int], dt: float) -> None:
    rows = sum(map(len, pieces))
    if sum(sizes) > most_rows(rows):
        raise DataError(
            f"At dt = {dt:g} the grid would need {sum(sizes):.3g} rows, and the limit for this log "
            f"is {most_rows(rows):,}. Give a longer dt."
        )
    row = 0
    for k, piece in enumerate(pieces):
        if len(piece) <= _STRAY_ROWS and len(pieces) > 1:
            sides = pieces[max(k - 1, 0) : k] + pieces[k + 1 : k + 2]
            needed = min(np.abs(side[[0, -1]] - piece[0]).min() for side in sides) / dt
            if needed > most_rows(rows):
                raise _stray(piece[0], row, needed, rows)
        row += len(piece)


def _place(
    firsts: Array, sizes: list[int], dt: float, n_inputs: int, notes: list[str]
) -> list[int]:
    """Return each piece's first row. Gaps keep their length while the grid stays in bounds."""
    if len(firsts) == 1:
        return [0]
    ends, starts = (firsts + dt * np.subtract(sizes, 1))[:-1], firsts[1:]
    gaps = np.maximum(np.round((starts - ends) / dt) - 1, 0)
    restarts = starts <= ends
    room = most_rows(sum(sizes)) - sum(sizes)
    short = max(min(max(sizes), _LONGEST_BREAK, room // len(gaps)), SHORT_GAP + 1)
    # A long gap in an input ends a segment; without inputs, the break must outlast any lag.
    gaps[restarts] = SHORT_GAP + 1 if n_inputs else short
    if restarts.any():
        at = ends[restarts][0]
        notes.append(
            f"the clock restarts {restarts.sum()} time(s), first after time {at:g}; missing "
            f"samples keep the runs apart, and {RETIMED}"
        )
    if (long := ~restarts & (gaps > 0)).any():
        widest = np.argmax(starts - ends)
        note = (
            f"{long.sum()} gap(s) in the clock, the longest from time {ends[widest]:g} to "
            f"{starts[widest]:g}, "
        )
        if gaps.sum() > room:
            gaps = np.minimum(gaps, short)
            notes.append(f"{note}were cut to at most {short} missing samples; {RETIMED}")
        else:
            notes.append(f"{note}became missing samples")
    return [0, *np.cumsum(np.add(sizes[:-1], gaps.astype(np.int64))).tolist()]


def _spacing_notes(pieces: list[Array], spacing: Spacing, sizes: list[int]) -> list[str]:
    rows = sum(map(len, pieces))
    if spacing.slots is None:
        steps = np.concatenate([np.diff(piece) for piece in pieces])
        return [
            f"put {rows} uneven rows (steps of {steps.min():.3g} to {steps.max():.3g}) on a grid, "
            "with inputs held and outputs interpolated"
        ]
    notes = [spacing.note] if spacing.note else []
    for piece, slots in zip(pieces, spacing.slots, strict=True):
        if slots[-1] >= len(slots):
            at = piece[np.argmax(np.diff(slots) > 1)]
            return [
                *notes,
                f"{sum(sizes) - rows} dropped sample(s) are missing, first after time {at:g}",
            ]
    return notes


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
    (inputs, input_units), (outputs, output_units) = (
        _joined_names(parts, "u"),
        _joined_names(parts, "y"),
    )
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
    if any(map(_was_retimed, parts)):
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


def _joined_names(parts: list[Data], letter: str) -> tuple[list[str] | None, dict[str, str]]:
    """Return the inputs' or outputs' names, with unnamed ones numbered anew, and their units."""
    groups = [part.input_channels if letter == "u" else part.output_channels for part in parts]
    listed = [(g.named, *own) for g in groups for own in zip(g.names, g.units, strict=True)]
    names = [name if named else f"{letter}{k + 1}" for k, (named, name, _) in enumerate(listed)]
    units = {name: unit for name, (_, _, unit) in zip(names, listed, strict=True)}
    return names if any(named for named, _, _ in listed) else None, units
