"""`Data`: the record of one experiment, and the names and units of its channels."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from datetime import timedelta
from fractions import Fraction
from numbers import Integral, Real
from typing import TYPE_CHECKING, Any

import numpy as np

from sysid_nn.base.arrays import Array, as_columns, check_same_index
from sysid_nn.base.formatting import quoted, time_label
from sysid_nn.base.immutable import Immutable
from sysid_nn.data.faults import harmful_spikes
from sysid_nn.errors import (
    MOST_VALUES,
    DataError,
    SettingError,
    one_of,
    plain_options,
    positive_number,
    within_limit,
)

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure

Names = str | Sequence[str] | None
# Under this key a DataFrame's `attrs` hold what its columns cannot.
FRAME_KEY = "sysid_nn"


class Channels(Immutable):
    """Names and units (empty if unknown). Channels that are not `named` match by position."""

    names: tuple[str, ...]
    units: tuple[str, ...]
    named: bool

    @classmethod
    def of(cls, names: Any, count: int, letter: str, units: Mapping[str, str]) -> Channels:
        """Return `count` channels, called u1, u2.. or y1, y2.. if `names` is None."""
        if names is None:
            listed = tuple(f"{letter}{k + 1}" for k in range(count))
        else:
            several = isinstance(names, Iterable) and not isinstance(names, str)
            listed = tuple(map(str, names if several else [names]))
        if len(listed) != count:
            raise DataError(
                f"{letter} has {count} column(s) but {len(listed)} name(s): {quoted(listed)}. "
                "Give one name for each column; time runs down the rows."
            )
        return cls(listed, tuple(units.get(name, "") for name in listed), names is not None)

    def __len__(self) -> int:
        return len(self.names)

    @property
    def labels(self) -> list[str]:
        """Each name with its unit, for an axis."""
        pairs = zip(self.names, self.units, strict=True)
        return [name if _shows(name, unit) else f"{name} [{unit}]" for name, unit in pairs]

    def positions_in(self, other: Channels, role: str) -> list[int]:
        """Return where each of these channels is among `other`, the `role`s of some data."""
        if self.named and other.named:
            if absent := [name for name in self.names if name not in other.names]:
                raise DataError(
                    f"The data has no {role} {quoted(absent)}; its {role}s are "
                    f"{quoted(other.names)}. Choose or rename its columns to match."
                )
            positions = [other.names.index(name) for name in self.names]
        elif len(self) != len(other):
            raise DataError(
                f"The data has {len(other)} {role}(s), but {len(self)} are needed: "
                f"{quoted(self.names)}. Give data with the same channels."
            )
        else:
            positions = list(range(len(self)))
        for name, unit, found in zip(
            self.names, self.units, np.take(other.units, positions), strict=True
        ):
            if unit and found and unit != found:
                raise DataError(
                    f"The {role} '{name}' should be in {unit}, but the data has it in {found}. "
                    "Convert the data."
                )
        return positions


def _shows(name: str, unit: str) -> bool:
    """Return whether there is no unit to add to a name."""
    return not unit or name.endswith((f"[{unit}]", f"({unit})", f" {unit}", f"/{unit}"))


class Data:
    """Evenly sampled inputs `u` (N, nu) and outputs `y` (N, ny) of one experiment; read-only.

    Either may be left out. NaN is a missing sample. A Series or DataFrame brings its own names.
    `dt` is 1 unless it is given, or a pandas index holds dates or durations. A duration as `dt` or
    `start` is taken in seconds.
    `units` maps names to units, `start` is the time of the first sample, and `notes` say what has
    been done to the record. `time_unit` is that of `dt` and `start`, if known, and `origin` the
    date and time at time zero. `source` is the name of the file that it was read from.

    >>> data = Data(u=[0, 1, 1, 1], y=[0, 0, 0.5, 0.75], dt=0.1, inputs="valve", outputs="flow")
    >>> data[1:]
    Data: 3 samples, dt = 0.1
      inputs:  valve
      outputs: flow
    """

    u: Array
    y: Array
    dt: float
    start: float
    time_unit: str
    origin: np.datetime64 | None
    notes: tuple[str, ...]
    source: str
    input_channels: Channels
    output_channels: Channels

    def __init__(
        self,
        *,
        u: Any = None,
        y: Any = None,
        dt: float | None = None,
        inputs: Names = None,
        outputs: Names = None,
        units: Mapping[str, str] | None = None,
        start: float = 0.0,
        notes: Sequence[str] = (),
        time_unit: str = "",
        origin: np.datetime64 | None = None,
        source: str = "",
    ) -> None:
        if u is None and y is None:
            raise DataError("The record is empty. Give inputs as u=, outputs as y=, or both.")
        u_table = None if u is None else as_columns(u, "u")
        y_table = as_columns(y, "y") if y is not None else np.zeros((len(u_table), 0))  # type: ignore[arg-type]
        u_table = np.zeros((len(y_table), 0)) if u_table is None else u_table
        if len(u_table) != len(y_table):
            raise DataError(
                f"u has {len(u_table)} samples (rows) but y has {len(y_table)}. Give records of "
                "equal length, with time running down the rows."
            )
        check_same_index(u, y, "u and y")
        if not isinstance(units := {} if units is None else units, Mapping):
            raise SettingError("Give units as a dict by channel name, such as {'u1': 'V'}.")
        u_table.setflags(write=False)
        y_table.setflags(write=False)
        self.__dict__.update(
            u=u_table,
            y=y_table,
            **_clock(dt, start, str(time_unit), origin, u, y),
            notes=(notes,) if isinstance(notes, str) else tuple(notes),
            source=str(source),
            input_channels=Channels.of(own_names(u, inputs), u_table.shape[1], "u", units),
            output_channels=Channels.of(own_names(y, outputs), y_table.shape[1], "y", units),
        )
        names = self.inputs + self.outputs
        if repeated := sorted({name for name in names if names.count(name) > 1}):
            raise DataError(
                f"More than one channel is called {quoted(repeated)}. Give each input and output "
                "its own column and name."
            )

    @property
    def inputs(self) -> tuple[str, ...]:
        """The inputs' names."""
        return self.input_channels.names

    @property
    def outputs(self) -> tuple[str, ...]:
        """The outputs' names."""
        return self.output_channels.names

    @property
    def units(self) -> dict[str, str]:
        """The unit of each channel that has one."""
        units = self.input_channels.units + self.output_channels.units
        return {n: unit for n, unit in zip(self.inputs + self.outputs, units, strict=True) if unit}

    @property
    def time(self) -> Array:
        """The time of each sample."""
        return self.start + self.dt * np.arange(len(self), dtype=float)

    @property
    def time_label(self) -> str:
        """The word "time" with its unit, for an axis."""
        return time_label(self.time_unit)

    def replace(self, **changes: Any) -> Data:
        """Return a copy with some of the constructor's arguments changed."""
        kept = ("u", "y", "dt", "start", "notes", "units", "time_unit", "origin", "source")
        arguments = {name: getattr(self, name) for name in kept}
        for table, role, channels in (
            ("u", "inputs", self.input_channels),
            ("y", "outputs", self.output_channels),
        ):
            if not len(channels):
                del arguments[table]
            elif channels.named and changes.get(table, ()) is not None:
                arguments[role] = channels.names
        return Data(**(arguments | changes))

    @plain_options
    def split(self, at: int | float) -> tuple[Data, Data]:
        """Return the first `at` samples, or that fraction of them, and the rest."""
        count = 0
        if isinstance(at, Integral):
            count = int(at)
        elif isinstance(at, Real) and 0 < at < 1:
            count = round(at * len(self))
        if not 0 < count < len(self):
            raise SettingError(
                f"Cannot split {len(self)} samples at {at!r}. Give a count from 1 to "
                f"{len(self) - 1}, or a fraction between 0 and 1."
            )
        return self[:count], self[count:]

    def detrend(self, kind: str = "constant") -> Data:
        """Subtract each channel's mean ("constant") or its best straight line ("linear").

        Estimators fit their own offsets, so this is needed only against drift.
        """
        one_of("kind", kind, ("constant", "linear"))
        basis = np.vander(np.linspace(-1, 1, len(self)), 1 + (kind == "linear"))
        table = np.hstack([self.u, self.y])
        for column in table.T:
            seen = ~np.isnan(column)
            column -= basis @ np.linalg.lstsq(basis[seen], column[seen], rcond=None)[0]
        return self._with_table(table, f"removed a {kind} trend from each channel")

    def despike(self) -> Data:
        """Mark as missing the outputs' spikes that would sway a fit or a score.

        A record that has none is returned as it is. Spikes that follow an input's pulses stay.

        >>> Data(y=np.sin(np.arange(99) / 9) + 5 * (np.arange(99) == 40)).despike().notes
        ('1 spike(s) in the outputs are marked as missing',)
        """
        if not self.outputs or not (found := harmful_spikes(self.u, self.y)).any():
            return self
        note = f"{found.sum()} spike(s) in the outputs are marked as missing"
        return self._with_table(np.hstack([self.u, np.where(found, np.nan, self.y)]), note)

    @plain_options
    def resample(self, dt: float) -> Data:
        """Return the record at another sample time, with the plant's dynamics kept.

        Outputs pass a zero-phase filter against aliasing. An input becomes its mean over each new
        sample, since models take it to be held; one that changes faster is filtered too.
        Lasting states coded as digits, such as a mode, keep their values. A new sample is missing
        if an old one that it stands for is.
        """
        from sysid_nn.data.resampling import resampled_input, resampled_output

        wanted = positive_number("dt", dt) / self.dt
        down, up = Fraction(wanted).limit_denominator(1000).as_integer_ratio()
        if not 1e-3 <= wanted < len(self) or abs(down / up / wanted - 1) > 1e-4:
            raise SettingError(
                f"Cannot resample {len(self)} samples from dt = {self.dt:g} to {dt:g}. Choose a "
                "dt within the record's length, at a simple ratio (up to 1000) to the present one."
            )
        size = len(self) * (len(self.inputs) + len(self.outputs)) * up // down
        within_limit(size, max(MOST_VALUES, self.u.size + self.y.size), "values", "Raise dt")
        columns = [resampled_input(column, up, down) for column in self.u.T]
        columns += [resampled_output(column, up, down) for column in self.y.T]
        note = f"resampled from dt = {self.dt:g}, with an anti-aliasing filter"
        return self._with_table(np.column_stack(columns), note, dt=dt)

    def to_pandas(self) -> pd.DataFrame:
        """Return the inputs, then the outputs, indexed by time. `read` takes it back."""
        import pandas as pd

        index = pd.Index(self.time, name="time")
        frame = pd.DataFrame(np.hstack([self.u, self.y]), index, [*self.inputs, *self.outputs])
        frame.attrs[FRAME_KEY] = {
            **{name: list(getattr(self, name)) for name in ("inputs", "outputs", "notes")},
            **{name: getattr(self, name) for name in ("units", "dt", "time_unit")},
            "origin": "" if self.origin is None else str(self.origin),
        }
        return frame

    def plot(self) -> Figure:
        """Plot each output, then each input, against time."""
        from sysid_nn.plots.signals import plot_channels

        labels = self.output_channels.labels + self.input_channels.labels
        table = np.hstack([self.y, self.u])
        return plot_channels(self.time, table, labels, len(self.outputs), self.time_label)

    def _with_table(self, table: Array, note: str, **changes: Any) -> Data:
        u, y = np.hsplit(table, [len(self.inputs)])
        return self.replace(u=u, y=y, notes=(*self.notes, note), **changes)

    # Slicing must not make NumPy take a record for a list.
    __iter__ = None

    def __len__(self) -> int:
        return len(self.u)

    def __getitem__(self, rows: slice) -> Data:
        if not _is_consecutive(rows):
            raise SettingError(
                "A record takes slices of consecutive samples, such as data[100:500]. Use "
                ".resample() to thin it out, and .u, .y or .to_pandas() for its values."
            )
        start = self.start + self.dt * rows.indices(len(self))[0]
        return self.replace(u=self.u[rows], y=self.y[rows], start=start)

    def __setattr__(self, name: str, value: object) -> None:
        raise AttributeError(f"Data is read-only. Use data.replace({name}=...) for a changed copy.")

    def __repr__(self) -> str:
        missing = int(np.isnan(self.u).sum() + np.isnan(self.y).sum())
        gaps = f", {missing} missing value(s)" if missing else ""
        step = f"{self.dt:g} {self.time_unit}".rstrip()
        return "\n".join(
            [
                f"Data: {len(self)} samples, dt = {step}{gaps}",
                f"  inputs:  {', '.join(self.input_channels.labels) or 'none'}",
                f"  outputs: {', '.join(self.output_channels.labels) or 'none'}",
                *(f"  note: {note}" for note in self.notes),
            ]
        )


def own_names(table: Any, given: Names = None) -> Any:
    """Return the given names, or else a pandas object's own; its default numbering is no name."""
    if given is not None or not hasattr(table, "iloc"):
        return given
    own = list(table.columns) if table.ndim == 2 else [table.name]
    return own if any(isinstance(name, str) for name in own) else None


def _clock(dt: Any, start: Any, time_unit: str, origin: Any, *tables: Any) -> dict[str, Any]:
    """Return a record's checked `dt`, `start`, `time_unit` and `origin`."""
    if any(isinstance(time, timedelta | np.timedelta64) for time in (dt, start)):
        if time_unit not in ("", "s"):
            raise SettingError(f"A duration is in seconds. Give numbers for a time in {time_unit}.")
        dt, start, time_unit = _seconds(dt), _seconds(start), "s"
    if not (isinstance(start, Real) and np.isfinite(float(start))):
        raise SettingError(f"start must be a number, but it is {start!r}. A date goes in origin=.")
    try:
        origin = None if origin is None else np.datetime64(origin).astype("datetime64[ns]")
    except TypeError, ValueError:
        raise SettingError(f"origin must be a date and time, but it is {origin!r}.") from None
    dt = _index_step(tables) if dt is None else positive_number("dt", dt)
    return {"dt": dt, "start": float(start), "time_unit": time_unit, "origin": origin}


def _seconds(time: Any) -> Any:
    if isinstance(time, np.timedelta64):
        return float(time / np.timedelta64(1, "s"))
    return time.total_seconds() if isinstance(time, timedelta) else time


def _index_step(tables: Sequence[Any]) -> float:
    """Return the seconds between the rows of whichever table is indexed by time, or else 1."""
    timed = (t for t in tables if hasattr(t, "iloc") and t.index.dtype.kind in "mM")
    table: Any = next(timed, ())
    if len(table) < 2:
        return 1.0
    steps = np.diff((table.index - table.index[0]).total_seconds())
    if not np.ptp(steps) < 1e-3 * steps[0]:
        raise DataError(
            "The index is unevenly spaced in time. Use sn.read(frame, ...), or give dt."
        )
    return float(steps.mean())


def _is_consecutive(rows: object) -> bool:
    if not isinstance(rows, slice) or rows.step not in (None, 1):
        return False
    return all(end is None or isinstance(end, Integral) for end in (rows.start, rows.stop))


def levels_of(name: str, given: Any, channels: Channels) -> Array:
    """Return a value for each channel from a number, a list or a dict; NaN where none is given."""
    if given is None or isinstance(given, Mapping):
        if unknown := [key for key in given or () if key not in channels.names]:
            raise SettingError(
                f"{name} names {quoted(unknown)}, which the model has not. Choose among "
                f"{quoted(channels.names)}."
            )
        return np.array(
            [_vector(name, (given or {}).get(key, np.nan), 1)[0] for key in channels.names]
        )
    return _vector(name, given, len(channels))


def _vector(name: str, given: Any, count: int) -> Array:
    if np.size(given) != count:
        raise SettingError(f"{name} must be {count} number(s), one a channel, or a dict by name.")
    return as_columns(np.ravel(given), name)[:, 0] if count else np.zeros(0)
