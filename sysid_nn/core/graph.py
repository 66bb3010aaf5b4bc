"""Stages wired through a table of signals: the one form that every nonlinear model takes.

A static net is one stage with no lags. NARX is one stage that taps its own outputs, a state-space
model is one with hidden outputs too, and a block model is several stages in a row.

Two compiled loops over time serve them all. The table has a row a sample. At each row a stage reads
its taps (a channel at a lag), and writes `offset + linear @ taps + net(taps[selected])` into its
own channels. Its parameters are the net's weights, then a row of `linear` for each output, then the
offsets.
"""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from types import MethodType
from typing import Any, NamedTuple, Protocol

import numpy as np
from numba import types, uint64

from sysid_nn.base.arrays import Array, Indices, row_blocks
from sysid_nn.base.compiled import (
    FLAG,
    INDICES,
    INT,
    Compiled,
    UsersFunction,
    compiled,
    reads,
    writes,
)
from sysid_nn.base.immutable import Immutable, stored_as
from sysid_nn.core.structure import Run, Trace
from sysid_nn.data.experiments import Segment
from sysid_nn.errors import SettingError

ROW = types.void(reads(1), reads(1), reads(1), writes(1), writes(1), writes(2), writes(2), FLAG)
_STAGE = (types.FunctionType(ROW), reads(1), INT, reads(1), reads(2), INDICES, INDICES, INDICES)


class Routine(NamedTuple):
    """A net as the loops take it: a row function, its `fixed` numbers, and its scratch space."""

    function: Any
    fixed: Array
    work_size: int


def row_function(function: Callable[..., None]) -> Compiled:
    """Compile a nonlinearity: `f(x, weights, fixed, work, value, d_x, d_weights, derivatives)`.

    It writes `value[i]` for one row `x`. If `derivatives` is true, it also writes
    `d_x[i, j]` and `d_weights[i, k]`; an entry that it never writes stays zero. `fixed` holds
    constants that training leaves alone, and `work` is scratch space.
    """
    return UsersFunction(function, ROW, allocates=True)


def lean_row_function(function: Callable[..., None]) -> Compiled:
    """Compile a `row_function` that creates no array, and so can run twice as fast."""
    return Compiled(function, ROW, allocates=False)


@lean_row_function
def no_net(
    x: Array, w: Array, fixed: Array, work: Array, value: Array, d_x: Array, d_w: Array, _: bool
) -> None:
    """Stand in for the net of a stage that has none."""


@compiled(*_STAGE, INT, writes(2), INT, reads(1))
def advance(
    net: Callable[..., None],
    fixed: Array,
    work_size: int,
    weights: Array,
    linear: Array,
    selected: Indices,
    channels: Indices,
    lags: Indices,
    first_output: int,
    signals: Array,
    first_row: int,
    offset: Array,
) -> None:
    """Fill in a stage's channels from `first_row` to the end of the table.

    This is every nonlinear model's step. Uncompiled, it also runs on a table of symbols.
    """
    n_outputs, n_linear = linear.shape
    width, flat = signals.shape[1], signals.reshape(signals.size)
    x, value = np.zeros(len(selected), signals.dtype), np.zeros(n_outputs, signals.dtype)
    work, unused = np.zeros(work_size), np.zeros((n_outputs, 0))
    taps = np.empty(len(lags), np.int64)
    for tap in range(len(lags)):
        taps[tap] = channels[tap] - lags[tap] * width
    for row in range(first_row, len(signals)):
        now = row * width
        if len(selected):
            for k in range(len(selected)):
                x[k] = flat[uint64(now + taps[uint64(selected[k])])]
            net(x, weights, fixed, work, value, unused, unused, False)
        for i in range(n_outputs):
            total = offset[i]
            for tap in range(n_linear):
                total += linear[i, tap] * flat[uint64(now + taps[tap])]
            flat[uint64(now + first_output + i)] = total + value[i]


@compiled(*_STAGE, INT, reads(2), INT, writes(3), INT, FLAG)
def differentiate(
    net: Callable[..., None],
    fixed: Array,
    work_size: int,
    weights: Array,
    linear: Array,
    selected: Indices,
    channels: Indices,
    lags: Indices,
    first_output: int,
    signals: Array,
    first_row: int,
    slopes: Array,
    first_column: int,
    has_offset: bool,
) -> None:
    """Add a stage's `S[t] = df/dtheta[t] + sum df/dtap S[t - lag]` to zeroed rows of `slopes`.

    `slopes[row, channel, column]` is the derivative of `signals[row, channel]`, for the leading
    channels. The stage's parameters begin at `first_column`; if that is negative they have none.
    """
    n_outputs, n_linear = linear.shape
    n_tracked, n_columns = slopes.shape[1], slopes.shape[2]
    flat = slopes.reshape(slopes.size)
    x, work, value = np.zeros(len(selected)), np.zeros(work_size), np.zeros(n_outputs)
    d_x, d_weights = np.zeros((n_outputs, len(selected))), np.zeros((n_outputs, len(weights)))
    taps, d_taps = np.zeros(len(lags)), np.zeros(len(lags))
    for row in range(first_row, len(signals)):
        for tap in range(len(lags)):
            taps[tap] = signals[uint64(row - lags[tap]), uint64(channels[tap])]
        if len(selected):
            for k in range(len(selected)):
                x[k] = taps[uint64(selected[k])]
            net(x, weights, fixed, work, value, d_x, d_weights, True)
        for i in range(n_outputs):
            target = uint64((row * n_tracked + first_output + i) * n_columns)
            if first_column >= 0:
                at = target + uint64(first_column)
                for k in range(len(weights)):
                    flat[at + uint64(k)] = d_weights[i, k]
                at += uint64(len(weights))
                for tap in range(n_linear):
                    flat[at + uint64(i * n_linear + tap)] = taps[tap]
                if has_offset:
                    flat[at + uint64(n_outputs * n_linear + i)] = 1.0
            for tap in range(len(lags)):
                d_taps[tap] = linear[i, tap] if n_linear else 0.0
            for k in range(len(selected)):
                d_taps[uint64(selected[k])] += d_x[i, k]
            for tap in range(len(lags)):
                if channels[tap] < n_tracked:
                    source = uint64(((row - lags[tap]) * n_tracked + channels[tap]) * n_columns)
                    gain = d_taps[tap]
                    for k in range(n_columns):
                        flat[target + uint64(k)] += gain * flat[source + uint64(k)]
    # Decaying slopes would turn denormal, and so very slow, within a few thousand rows.
    for k in range(max(0, len(signals) - first_row) * n_tracked * n_columns, slopes.size):
        if abs(flat[k]) < 1e-100:
            flat[k] = 0.0


class Nonlinearity(Protocol):
    """What a stage needs of a net."""

    def formula(self, x: Any, weights: Any, fixed: Array) -> Any:
        """Return its values for one row, of numbers or of symbols."""

    def routine(self, n_inputs: int, n_outputs: int, n_weights: int, fixed: Array) -> Routine:
        """Return it in compiled form."""


class Stage(Immutable, stored_type="stage"):
    """Computes `offset + linear @ taps + net(taps[selected])`; a tap is a channel at a lag.

    An empty `linear` (no columns) or `offset` is a term left out. The `routine` is made once, so a
    model does not change when a global that its net reads is given another value.
    """

    channels: Indices
    lags: Indices
    linear: Array
    offset: Array
    net: Nonlinearity | None = None
    selected: Indices = None  # type: ignore[assignment]
    weights: Array = None  # type: ignore[assignment]
    fixed: Array = stored_as("constants", default=None)

    routine: Routine = stored_as(None, default=None)

    def __post_init__(self) -> None:
        for name in ("channels", "lags", "selected", "linear", "offset", "weights", "fixed"):
            kind = np.int64 if name in ("channels", "lags", "selected") else np.float64
            value = getattr(self, name)
            self._set(name, np.ascontiguousarray(() if value is None else value, dtype=kind))
        if self.net is None:
            self._set("routine", Routine(no_net.pointer, self.fixed, 0))
        elif self.routine is None:
            sizes = len(self.selected), self.n_outputs, len(self.weights)
            self._set("routine", self.net.routine(*sizes, self.fixed))
        super().__post_init__()

    def __reduce__(self) -> tuple[Any, ...]:
        return Stage, tuple(self._to_stored().values())

    @property
    def n_outputs(self) -> int:
        """The number of channels that it writes."""
        return len(self.linear)

    @cached_property
    def parameters(self) -> Array:
        """The net's weights, the linear term, then the offsets."""
        return np.concatenate([self.weights, self.linear.ravel(), self.offset])

    def with_parameters(self, parameters: Array) -> Stage:
        """Return the stage with other parameter values."""
        weights, linear, offset = self._unpack(parameters)
        return replace(self, weights=weights, linear=linear, offset=offset)

    def _unpack(self, parameters: Array) -> tuple[Array, Array, Array]:
        first, last = len(self.weights), len(self.weights) + self.linear.size
        linear = parameters[first:last].reshape(self.linear.shape)
        return parameters[:first], linear, parameters[last:]

    def run(self, loop: Compiled, parameters: Array, first: int, table: Array, *more: Any) -> None:
        """Call one of the loops on a table of signals, in which its channels begin at `first`."""
        weights, linear, offset = self._unpack(parameters)
        function, fixed, work_size = self.routine
        if table.dtype == object:
            function, linear = self._on_symbols, linear.astype(object)
        if loop is advance:
            more += (offset if len(offset) else np.zeros(self.n_outputs),)
        # A net that is a Python method needs the loop's own source.
        call = loop.function if isinstance(function, MethodType) else loop
        wiring = self.selected, self.channels, self.lags
        call(function, fixed, work_size, weights, linear, *wiring, first, table, *more)

    def _on_symbols(self, x: Any, weights: Array, *others: Any) -> None:
        from sysid_nn.core.tape import Symbols

        if self.net is not None:
            values = self.net.formula(Symbols.of(x), Symbols.of(weights), self.fixed)
            others[2][:] = Symbols.of(values).ravel()


class Graph(Immutable, stored_type="graph"):
    """Stages run in order. The channels are each stage's outputs in turn, then the inputs.

    The last `n_outputs` computed channels are measured. A stage may tap its own past, but no
    later stage. The state is each tapped channel's past, newest first, channel after channel.
    """

    stages: tuple[Stage, ...]
    n_inputs: int = stored_as("inputs")
    n_outputs: int = stored_as("outputs")

    @cached_property
    def parameters(self) -> Array:
        """Every stage's parameters in turn."""
        return np.concatenate([stage.parameters for stage in self.stages])

    def with_parameters(self, parameters: Array) -> Graph:
        """Return the graph with other parameter values."""
        stages = (stage.with_parameters(parameters[span]) for stage, span, _ in self._layout)
        return replace(self, stages=tuple(stages))

    @cached_property
    def n_computed(self) -> int:
        """The number of channels before the inputs."""
        return sum(stage.n_outputs for stage in self.stages)

    @property
    def observed(self) -> slice:
        """The measured channels."""
        return slice(self.n_computed - self.n_outputs, self.n_computed)

    @cached_property
    def depths(self) -> Indices:
        """The longest lag at which each channel is tapped."""
        depths = np.zeros(self.n_computed + self.n_inputs, dtype=np.int64)
        for stage in self.stages:
            np.maximum.at(depths, stage.channels, stage.lags)
        return depths

    @cached_property
    def depth(self) -> int:
        """The rows of history at the top of a signal table."""
        return int(self.depths.max())

    @cached_property
    def state_channels(self) -> Indices:
        """The channel of each entry of the state."""
        return np.repeat(np.arange(len(self.depths)), self.depths)

    @cached_property
    def state_lags(self) -> Indices:
        """The lag of each entry of the state."""
        return np.concatenate([np.arange(1, depth + 1) for depth in self.depths])

    @cached_property
    def n_free_states(self) -> int:
        """Estimation fits the past of the computed channels; that of the inputs is measured."""
        return int(self.depths[: self.n_computed].sum())

    def states_before(self, signals: Array, rows: Indices | int) -> Array:
        """Read the state before each of these rows off a table of signals."""
        return signals[np.subtract.outer(rows, self.state_lags), self.state_channels]

    def signals(self, parameters: Array, state: Array, u: Array) -> Array:
        """Return every channel's values: `depth` rows of history, then a row a sample."""
        table = np.zeros((self.depth + len(u), len(self.depths)), np.result_type(state, u, float))
        table[self.depth - self.state_lags, self.state_channels] = state
        table[self.depth :, self.n_computed :] = u
        for stage, span, first_output in self._layout:
            stage.run(advance, parameters[span], first_output, table, self.depth)
        return table

    def trace(self, parameters: Array, state: Array, u: Array) -> Trace:
        """Run from `state` through the inputs `u`."""
        table = self.signals(parameters, state, u)
        return Trace(table[self.depth :, self.observed], partial(self._jacobian, parameters, table))

    def run_on(self, segment: Segment) -> Run:
        """Return a segment's run, with the state guessed to be zero."""
        return Run(*segment, np.zeros(len(self.state_lags)))

    def radius(self, parameters: Array, state: Array | None = None) -> float:
        """Return the largest pole's magnitude, linearised at a state or else at zero."""
        state = np.zeros(len(self.state_lags)) if state is None else state
        slopes = self.one_step(parameters, state, np.zeros(self.n_inputs))[1]
        n = self.n_free_states
        transition = self.states_before(slopes, self.depth + 1)[:n, :n]
        if not np.isfinite(transition).all():
            return np.inf
        return float(np.abs(np.linalg.eigvals(transition)).max(initial=0.0))

    def one_step(self, parameters: Array, state: Array, u: Array) -> tuple[Array, Array]:
        """Return the table up to the next sample, and its slopes in the state, then in `u`."""
        table, n_states = self.signals(parameters, state, u[None]), len(state)
        slopes = np.zeros((*table.shape, n_states + len(u)))
        slopes[self.depth - self.state_lags, self.state_channels, np.arange(n_states)] = 1.0
        slopes[-1, self.n_computed :, n_states:] = np.eye(len(u))
        self.slopes(parameters, table, slopes, False)
        return table, slopes

    def step_routine(self) -> Routine:
        """Return `step` as a row function from `[state, u]`, with the parameters as its weights."""
        from sysid_nn.core.tape import taped

        n, p = len(self.state_lags), len(self.parameters)

        def formula(x: Any, weights: Any) -> Any:
            return np.concatenate(self.step(x[:n], x[n:], weights))

        # A user's net may read globals, which need not be what they were.
        if all(
            type(stage.net).__module__.startswith(("sysid_nn.", "builtins"))
            for stage in self.stages
        ):
            with suppress(SettingError):
                return taped(formula, n + self.n_inputs, p, n + self.n_outputs)
        return Routine(self._step_by_stages, np.zeros(0), 0)

    def _step_by_stages(self, x: Array, weights: Array, *others: Any) -> None:
        *_, value, d_x, _, derivatives = others
        tables = self.one_step(weights, x[: len(self.state_lags)], x[len(self.state_lags) :])
        for target, table in zip((value, d_x)[: 1 + derivatives], tables, strict=False):
            target[:] = np.concatenate(
                [self.states_before(table, self.depth + 1), table[-1, self.observed]]
            )

    def step(self, state: Any, u: Any, parameters: Any = None) -> tuple[Any, Any]:
        """Return the next state and this sample's outputs, for numbers or for symbols."""
        parameters = self.parameters if parameters is None else np.asarray(parameters)
        table = self.signals(parameters, state, u[None]).view(type(state))
        return self.states_before(table, self.depth + 1), table[-1, self.observed]

    def slopes(self, parameters: Array, table: Array, slopes: Array, with_parameters: bool) -> None:
        """Carry the derivatives in the history rows of `slopes` through a table of signals."""
        for stage, span, first in self._layout:
            columns = span.start if with_parameters else -1, len(stage.offset) > 0
            stage.run(differentiate, parameters[span], first, table, self.depth, slopes, *columns)

    def _jacobian(
        self, parameters: Array, table: Array, n_states: int, with_parameters: bool
    ) -> Iterator[Array]:
        depth, n_columns = self.depth, n_states + with_parameters * len(parameters)
        n_tracked = len(self.depths) if n_states > self.n_free_states else self.n_computed
        history = np.zeros((depth, n_tracked, n_columns))
        columns = np.arange(n_columns - n_states, n_columns)
        history[depth - self.state_lags[:n_states], self.state_channels[:n_states], columns] = 1.0
        for rows in row_blocks(len(table) - depth, n_tracked * n_columns):
            n_rows = rows.stop - rows.start
            slopes = np.zeros((depth + n_rows, n_tracked, n_columns))
            slopes[:depth] = history
            self.slopes(parameters, table[rows.start : rows.stop + depth], slopes, with_parameters)
            history = slopes[n_rows:].copy()
            yield slopes[depth:, self.observed].reshape(n_rows * self.n_outputs, n_columns)

    @cached_property
    def _layout(self) -> list[tuple[Stage, slice, int]]:
        """Each stage, the span of its parameters, and its first channel."""
        layout, column, channel = [], 0, 0
        for stage in self.stages:
            layout.append((stage, slice(column, column + len(stage.parameters)), channel))
            column, channel = column + len(stage.parameters), channel + stage.n_outputs
        return layout


def static_graph(stage: Stage) -> Graph:
    """Return the graph that applies a stage's function to rows of its taps' values."""
    n_taps, n_outputs = len(stage.lags), stage.n_outputs
    rewired = replace(stage, channels=n_outputs + np.arange(n_taps), lags=np.zeros(n_taps, int))
    return Graph((rewired,), n_taps, n_outputs)


def apply_static(graph: Graph, rows: Array) -> Array:
    """Return the outputs of a graph that has no lags."""
    return graph.trace(graph.parameters, np.zeros(0), rows).outputs
