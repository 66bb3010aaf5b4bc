"""The least-squares problem of every estimator, its solution, and that solution's covariance.

The covariance is `H^-1 J' S J H^-1`, where `H = J'J` and S is the covariance of the errors over
time and outputs. S comes from an autoregression of each output's errors.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy.linalg import lapack

from sysid_nn.base.arrays import Array, Mask
from sysid_nn.base.filtering import filtered
from sysid_nn.base.process import made_ahead
from sysid_nn.core.structure import Run, Structure, Trace
from sysid_nn.data.experiments import Segment
from sysid_nn.data.lagged import whitener
from sysid_nn.fit.score import FOLDS, Score, held_out
from sysid_nn.metrics import significant
from sysid_nn.optimize.minimize import NormalEquations, Point, Solution

# Numbers in a Jacobian from which a second core pays.
_LARGE = 1_000_000
# Correlation between one chunk of the Jacobian and the next is neglected, so chunks are long.
_CHUNK_NUMBERS = 2_000_000


def normal_equations(
    runs: Iterable[tuple[Iterable[Array], Array, Mask | None]], n_shared: int, n_own: int
) -> NormalEquations:
    """Add up J'J and J'r over runs, each given as blocks of J, then r, then the rows to skip.

    The last `n_own` columns of each run's J are for unknowns that are its alone.
    """
    shared, gradient = np.zeros((n_shared, n_shared)), np.zeros(n_shared)
    own_rows, own_gradients = [], []
    for blocks, residual, skipped in runs:
        gram, pull = _products(blocks, residual, skipped, n_shared + n_own)
        shared += gram[:n_shared, :n_shared]
        gradient += pull[:n_shared]
        own_rows.append(gram[n_shared:].copy())
        own_gradients.append(pull[n_shared:].copy())
    own = np.array(own_rows)
    gradient = np.concatenate([gradient, *own_gradients])
    return NormalEquations(shared, own[..., :n_shared], own[..., n_shared:], gradient)


def _products(
    blocks: Iterable[Array], residual: Array, skipped: Mask | None, n_columns: int
) -> tuple[Array, Array]:
    gram, pull, done = np.zeros((n_columns, n_columns)), np.zeros(n_columns), 0
    for block in made_ahead(iter(blocks)) if len(residual) * n_columns > _LARGE else blocks:
        rows = slice(done, done + len(block))
        if skipped is not None:
            block[skipped.ravel()[rows]] = 0.0
        gram += block.T @ block
        pull += residual[rows] @ block
        done = rows.stop
    return gram, pull


class OutputError[Form: Structure]:
    """Half the summed squared error of some runs, in the parameters and their initial states."""

    def __init__(self, dynamics: Form, runs: Sequence[Run]) -> None:
        self.dynamics, self.runs = dynamics, runs
        self._missing = [mask if (mask := np.isnan(run.y)).any() else None for run in runs]
        self._n_states = dynamics.n_free_states
        self.n_counted = sum(run.y.size for run in runs) - sum(
            int(mask.sum()) for mask in self._missing if mask is not None
        )

    @classmethod
    def on(cls, structure: Form, segments: Sequence[Segment]) -> OutputError[Form]:
        """Return the problem of fitting a structure to these segments."""
        return cls(structure, [structure.run_on(segment) for segment in segments])

    def with_runs(self, runs: Sequence[Run], structure: Form | None = None) -> OutputError[Form]:
        """Return the same kind of problem on other runs, and perhaps of another structure."""
        return OutputError(structure or self.dynamics, runs)

    def hidden(self, fold: int, stretches: int | None, folds: int = FOLDS) -> list[Mask]:
        """Return the rows that are `held_out`, but for each run's first, which tell its state."""
        masks = held_out([run.y for run in self.runs], fold, stretches, folds)
        for run, mask in zip(self.runs, masks, strict=True):
            mask[: min(4 * len(run.state), len(mask) // 4)] = False
        return masks

    def split(
        self, fold: int, stretches: int | None, folds: int = FOLDS
    ) -> tuple[OutputError[Form], OutputError[Form]]:
        """Return problems, in the same unknowns, for the kept targets and for those `hidden`."""
        pairs = list(zip(self.runs, self.hidden(fold, stretches, folds), strict=True))
        kept = [run._replace(y=np.where(mask, np.nan, run.y)) for run, mask in pairs]
        aside = [run._replace(y=np.where(mask, run.y, np.nan)) for run, mask in pairs]
        return self.with_runs(kept), self.with_runs(aside)

    def rms(self, x: Array) -> float:
        """Return the root mean square error; a very large number if the model diverges."""
        value = np.sqrt(2 * self(x).cost / max(self.n_counted, 1))
        return float(value) if np.isfinite(value) else 1e150

    def score(self, x: Array) -> Score:
        """Return the errors on its targets."""
        errors = np.nan_to_num(self.errors(x), nan=1e100).clip(-1e100, 1e100)
        return Score(np.where(np.isnan(self.targets), np.nan, errors))

    def run_errors(self, x: Array) -> list[Array]:
        """Return output minus target for each run, as the model leaves them."""
        pairs = zip(OutputError.traces(self, x), self.runs, strict=True)
        with np.errstate(all="ignore"):
            return [trace.outputs - run.y for trace, run in pairs]

    def retuned(self, x: Array) -> OutputError[Form]:
        """Return the problem to go on with from `x`."""
        return self

    def unknowns(self, parameters: Array) -> Array:
        """Return the parameters followed by each run's guessed state."""
        return np.concatenate([parameters, *(run.state[: self._n_states] for run in self.runs)])

    def parameters(self, x: Array) -> Array:
        """Return the parameters among the unknowns."""
        return x[: len(x) - self._n_states * len(self.runs)]

    def states(self, x: Array) -> list[Array]:
        """Return each run's whole initial state."""
        fitted = x[len(self.parameters(x)) :].reshape(len(self.runs), self._n_states)
        return [
            np.concatenate([free, run.state[self._n_states :]])
            for free, run in zip(fitted, self.runs, strict=True)
        ]

    def started_runs(self, x: Array) -> list[Run]:
        """Return the runs with the states in `x` as their guesses."""
        return [
            run._replace(state=state) for run, state in zip(self.runs, self.states(x), strict=True)
        ]

    @property
    def targets(self) -> Array:
        """All runs' targets, end to end."""
        return np.concatenate([run.y for run in self.runs])

    def traces(self, x: Array) -> list[Trace]:
        """Run the model through each run."""
        parameters = self.parameters(x)
        return [
            self.dynamics.trace(parameters, state, run.u)
            for state, run in zip(self.states(x), self.runs, strict=True)
        ]

    @np.errstate(all="ignore")
    def errors(self, x: Array) -> Array:
        """Return output minus target for all runs, end to end; NaN where there is no target."""
        pairs = zip(self.traces(x), self.runs, strict=True)
        return np.concatenate([trace.outputs - run.y for trace, run in pairs])

    def solved(self, x: Array, strength: Array, anchor: Array) -> Array:
        """Return the minimum of a problem without states that is linear in its parameters.

        The cost includes `sum(strength (x - anchor)²) / 2`. QR keeps digits that J'J would lose.
        """
        root = np.sqrt(strength)
        factor = np.zeros((len(x) + 1, len(x) + 1), order="F")
        factor[:-1] = np.column_stack([np.diag(root), root * (anchor - x)])
        for trace, run in zip(self.traces(x), self.runs, strict=True):
            left, done = (run.y - trace.outputs).ravel(), 0
            for block in trace.jacobian(0, True):
                rows = np.column_stack([block, left[done : (done := done + len(block))]])
                rows[np.isnan(rows[:, -1])] = 0.0
                factor = lapack.dtpqrt(0, min(len(factor), 32), factor, rows, overwrite_a=True)[0]
        norms = np.linalg.norm(factor[:, :-1], axis=0) + 1e-300
        return x + np.linalg.lstsq(factor[:, :-1] / norms, factor[:, -1], rcond=1e-12)[0] / norms

    @np.errstate(all="ignore")
    def __call__(self, x: Array) -> Point[NormalEquations]:
        traces = self.traces(x)
        errors = [trace.outputs - run.y for trace, run in zip(traces, self.runs, strict=True)]
        for error, missing in zip(errors, self._missing, strict=True):
            if missing is not None:
                error[missing] = 0.0

        def quadratic() -> NormalEquations:
            runs = (
                (trace.jacobian(self._n_states, True), error.ravel(), missing)
                for trace, error, missing in zip(traces, errors, self._missing, strict=True)
            )
            return normal_equations(runs, len(self.parameters(x)), self._n_states)

        return Point(0.5 * sum(float(np.vdot(error, error)) for error in errors), quadratic)


class Fit[Form: Structure](NamedTuple):
    """A problem, and where the optimiser ended on it."""

    problem: OutputError[Form]
    solution: Solution

    @property
    def structure(self) -> Form:
        """What was fitted."""
        return self.problem.dynamics

    @property
    def parameters(self) -> Array:
        """The parameters that were found."""
        return self.problem.parameters(self.solution.x)

    @property
    def mean_square(self) -> float:
        """That of the errors."""
        return 2 * self.solution.cost / max(self.problem.n_counted, 1)

    @property
    def score(self) -> Score:
        """The errors on the targets that it was fitted to."""
        return self.problem.score(self.solution.x)

    def covariance(self, directions: Array | None = None) -> Array:
        """Return that of the parameters."""
        return covariance_of(self.problem, self.solution.x, directions)


def inverse(information: Array) -> Array:
    """Invert J'J. A direction that the data does not see gets a huge variance, not zero."""
    norms = np.sqrt(np.abs(information.diagonal())) + 1e-100
    values, vectors = np.linalg.eigh(information / np.outer(norms, norms))
    vectors /= norms[:, None]
    return (vectors / np.maximum(values, 1e-14)) @ vectors.T


@np.errstate(all="ignore")
def covariance_of(
    problem: OutputError[Any],
    x: Array,
    directions: Array | None = None,
    strength: Array | float = 0.0,
) -> Array:
    """Return the parameters' covariance at a minimum, under a prior of this `strength`.

    They can move only along `directions`.
    """
    normal, size = problem(x).quadratic(), len(problem.parameters(x))
    if not np.isfinite(normal.diagonal).all():
        return np.full((size, size), np.nan)
    information = normal.marginal()
    # What the initial states can stand in for is left with mere rounding, which must not spread.
    own = information.diagonal() > 1e-10 * normal.shared.diagonal()
    information *= np.outer(own, own)
    information += np.diag(1e-14 * normal.shared.diagonal() * ~own + strength)
    if directions is None:
        bread = inverse(information)
    else:
        bread = directions @ inverse(directions.T @ information @ directions) @ directions.T
    errors = problem.errors(x)
    errors[np.isnan(errors)] = 0.0
    colours = [_colour(column) for column in errors.T]
    white = np.array(
        [filtered(e, np.ones(1), colour) for e, colour in zip(errors.T, colours, strict=True)]
    )
    freedom = max(problem.n_counted - len(x), 1) / len(white)
    noise = white @ white.T / freedom
    sizes = _sizes(white)
    if len(colours) == len(colours[0]) == 1 and sizes is None:
        return bread * noise[0, 0]
    values, vectors = np.linalg.eigh(noise)
    mixing = (vectors * np.sqrt(np.abs(values))).T
    meat, done = np.diag(np.zeros(size) + strength * values.mean()), 0
    following = np.linalg.pinv(normal.own, hermitian=True) @ normal.cross
    for slopes in _followed_slopes(problem, x, following):
        for own, colour in zip(slopes, colours, strict=True):
            for column in own if len(colour) > 1 else ():
                column[::-1] = filtered(column[::-1], colour)
        if sizes is not None:
            slopes *= sizes[:, None, done : (done := done + slopes.shape[2])]
        for mixed in np.tensordot(mixing, slopes, 1):
            meat += mixed @ mixed.T
    return bread @ meat @ bread


def _colour(errors: Array) -> Array:
    """Return the errors' whitener; with a root at 1 unless Dickey and Fuller's test rules that out.

    A fit takes the slowest part of a drift out of its errors, which then seem to forget too soon.
    """
    white = whitener(errors)
    if len(errors) * white.sum() > -14 * (np.arange(len(white)) @ white):
        return white
    return np.convolve(whitener(np.diff(errors)), [1.0, -1.0])


def _sizes(white: Array) -> Array | None:
    """Return each innovation's size (ny, N) over the usual one; None if they may all be alike.

    Noise that grows and shrinks shows as heavy tails, which is Jarque and Bera's test.
    """
    squares, count = white**2, np.count_nonzero(white, axis=1) + 1e-9
    usual = squares.sum(axis=1) / count + 1e-300
    excess = np.maximum(np.sum((squares / usual[:, None]) ** 2, axis=1) / count - 3, 0.0)
    if not significant(float(count @ excess**2) / 24, len(white), risk=1e-3):
        return None
    return np.sqrt(squares / usual[:, None])


def _followed_slopes(problem: OutputError[Any], x: Array, following: Array) -> Iterator[Array]:
    """Yield chunks (ny, parameters, samples) of J, with each run's initial state following."""
    n_states, size = following.shape[1:]
    for run, trace, follows in zip(problem.runs, problem.traces(x), following, strict=True):
        done, ny = 0, run.y.shape[1]
        for chunk in _chunks(trace.jacobian(n_states, True)):
            slopes = (chunk[:, :size] - chunk[:, size:] @ follows).reshape(-1, ny, size)
            slopes[np.isnan(run.y[done : done + len(slopes)])] = 0.0
            done += len(slopes)
            yield np.ascontiguousarray(slopes.transpose(1, 2, 0))


def _chunks(blocks: Iterable[Array]) -> Iterator[Array]:
    held: list[Array] = []
    for block in blocks:
        held.append(block)
        if len(held) * block.size >= _CHUNK_NUMBERS:
            yield np.concatenate(held)
            held = []
    if held:
        yield np.concatenate(held)
