"""The one-step predictor of one output of a polynomial model, its derivatives and its starts.

The prediction is `y - e` with `e = (D / C) (A y - sum (B u + constant) / F)`. OE, ARMAX and Box-
Jenkins models are this predictor with some polynomials left at 1.

Steiglitz and McBride's iteration gives starting values. It repeats a least-squares ARX fit on
signals that are filtered by the previous denominator, which removes most of the bias that output
noise gives a plain ARX fit.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from sysid_nn.base.arrays import Array, Indices, Mask, bridged
from sysid_nn.base.filtering import delayed_columns, filtered, pulse, reflected_inside, root_radius
from sysid_nn.core.structure import Run, Trace
from sysid_nn.data.experiments import Segment
from sysid_nn.fit.error import normal_equations

_ONE = np.ones(1)
# The first filter's repeated pole, and the number of fits. The first of these is plain ARX.
_SCHEDULES = ((0.0, 1), (0.5, 6), (0.9, 6))


class Path(NamedTuple):
    """`(numerator u + constant) / denominator` from one input."""

    numerator: Array
    denominator: Array
    constant: float


class Equation(NamedTuple):
    """One output's polynomials. `a` holds, for each output, the coefficients from q^-1 on."""

    paths: list[Path]
    a: list[Array]
    c: Array
    d: Array
    constant: float


class Predictor:
    """The structure of one output's equation. It is run on the inputs, then the measured outputs.

    The parameters are each path's B, F and constant in turn, then A, C and D. If no path has a
    denominator, there is one constant, and it comes last. The state is a few pulses into each F,
    then into C.
    """

    def __init__(
        self,
        nb: Indices,
        nf: Indices,
        nk: Indices,
        offset: bool,
        na: Indices | tuple[int, ...] = (),
        nc: int = 0,
        nd: int = 0,
        output: int = 0,
    ) -> None:
        self.nb, self.nf, self.nk = nb, np.where(nb > 0, nf, 0), nk
        self.na, self.nc, self.nd, self.output = [int(n) for n in na], int(nc), int(nd), output
        self.offset, self.path_offset = offset, offset and bool(self.nf.any())
        self.feeds_back = bool(sum(self.na) + nc + nd)
        self.n_free_states = int(self.nf.sum()) + self.nc
        self.n_coefficients = int(nb.sum() + self.nf.sum()) + sum(self.na) + self.nc + self.nd
        self.size = self.n_coefficients + (len(nb) if self.path_offset else offset)
        # Earlier samples depend on the unknown past in more ways than the state can absorb.
        self._path_start = int(np.max((nk + nb - 1 - self.nf)[nb > 0], initial=0))
        self.skipped = max(max([self._path_start, *self.na]) + self.nd - self.nc, 0)
        self._orders = list(zip(nb.tolist(), self.nf.tolist(), nk.tolist(), strict=True))

    def equation(self, parameters: Array) -> Equation:
        """Unpack the parameters."""
        paths, a, at = [], [], 0
        for nb, nf, nk in self._orders:
            numerator = np.concatenate([np.zeros(nk if nb else 1), parameters[at : at + nb]])
            denominator = np.concatenate([_ONE, parameters[at + nb : at + nb + nf]])
            at += nb + nf + self.path_offset
            paths.append(Path(numerator, denominator, parameters[at - 1] * self.path_offset))
        for na in self.na:
            a.append(parameters[at : at + na])
            at += na
        c = np.concatenate([_ONE, parameters[at : at + self.nc]])
        d = np.concatenate([_ONE, parameters[at + self.nc : at + self.nc + self.nd]])
        constant = parameters[-1] if self.offset and not self.path_offset else 0.0
        return Equation(paths, a, c, d, float(constant))

    def pack(self, equation: Equation) -> Array:
        """Undo `equation`."""
        parts: list[Array | list[float]] = []
        for (nb, _, nk), path in zip(self._orders, equation.paths, strict=True):
            parts += [path.numerator[nk : nk + nb], path.denominator[1:]]
            parts += [[path.constant]] * self.path_offset
        parts += [*equation.a, equation.c[1:], equation.d[1:]]
        return np.concatenate(parts + [[equation.constant]] * (self.offset - self.path_offset))

    def run_on(self, segment: Segment) -> Run:
        """Return the run of its own output on a segment."""
        u, y = segment
        target = y[:, [self.output]]
        target[: self.skipped] = np.nan
        signals = np.hstack([u, bridged(y)]) if self.feeds_back else u
        return Run(signals, target, np.zeros(self.n_free_states))

    def radius(self, parameters: Array) -> float:
        """Return the magnitude of the slowest root of any F."""
        paths = self.equation(parameters).paths
        return max((root_radius(path.denominator) for path in paths), default=0.0)

    def transition(self, parameters: Array) -> tuple[Array, Callable[[Array], Array]]:
        """Return C's companion matrix, and what turns a gradient in it into the parameters'."""
        first = self.size - (self.offset - self.path_offset) - self.nd - self.nc
        matrix = np.eye(self.nc, k=-1)
        matrix[:1] = -parameters[first : first + self.nc]
        return matrix, lambda slopes: np.pad(-slopes[0], (first, self.size - first - self.nc))

    def trace(self, parameters: Array, state: Array, u: Array) -> Trace:
        """Run from `state`. The outputs are NaN if a predictor that feeds back is unstable."""
        equation, responses, at = self.equation(parameters), [], 0
        modelled = np.full(len(u), equation.constant)
        for j, path in enumerate(equation.paths):
            drive = np.convolve(u[:, j], path.numerator)[: len(u)]
            drive += path.constant
            own = state[at : (at := at + len(path.denominator) - 1)]
            responses.append(_started(drive, path.denominator, own, self._path_start))
            modelled += responses[-1]
        noise = errors = modelled
        if self.feeds_back:
            y = u[:, len(responses) :]
            noise = y[:, self.output] - modelled
            for k, a in enumerate(equation.a):
                noise += np.convolve(y[:, k], np.append(0.0, a))[: len(u)]
            drive = np.convolve(noise, equation.d)[: len(u)]
            errors = _started(drive, equation.c, state[at:], self.skipped)
            # F may integrate, but not grow by more than a little over the run.
            stable = root_radius(equation.c) < 1 and self.radius(parameters) < 1 + 1 / len(u)
            modelled = y[:, self.output] - (errors if stable else np.nan)
        slopes = partial(self._jacobian, equation, responses, noise, errors, u)
        return Trace(modelled[:, None], slopes)

    def _jacobian(
        self,
        equation: Equation,
        responses: list[Array],
        noise: Array,
        errors: Array,
        u: Array,
        *_: int,
    ) -> Iterator[Array]:
        def whitened(signal: Array, denominator: Array = _ONE) -> Array:
            signal = filtered(signal, denominator, equation.d if self.nd else None)
            return filtered(signal, equation.c) if self.nc else signal

        columns, transients, kick = [], [], pulse(len(u))
        for j, ((nb, nf, nk), path) in enumerate(zip(self._orders, equation.paths, strict=True)):
            driving = whitened(u[:, j], path.denominator)
            columns += [(driving, nk + lag) for lag in range(nb)]
            if nf or self.path_offset:
                fed_back, transient = (whitened(s, path.denominator) for s in (-responses[j], kick))
                columns += [(fed_back, 1 + lag) for lag in range(nf)]
                columns += [(np.cumsum(transient), 0)] * self.path_offset
                transients += [(transient, self._path_start + lag) for lag in range(nf)]
        for k, na in enumerate(self.na if self.feeds_back else ()):
            past = whitened(-u[:, len(responses) + k])
            columns += [(past, 1 + lag) for lag in range(na)]
        for signal, count, first, target in (
            (errors, self.nc, 1, columns),
            (noise, self.nd, 1, columns),
            (kick, self.nc, self.skipped, transients),
        ):
            if count:
                through = filtered(signal if signal is errors else -signal, equation.c)
                target += [(through, first + lag) for lag in range(count)]
        if self.offset and not self.path_offset:
            columns.append((np.cumsum(whitened(kick)), 0))
        return delayed_columns(columns + transients, len(u))


def _started(drive: Array, denominator: Array, pulses: Array, first: int) -> Array:
    start = drive[first : first + len(pulses)]
    start += pulses[: len(start)]
    return filtered(drive, denominator)


class Guess(NamedTuple):
    """`denominator y = gains @ input regressors + constant`, with a stable denominator."""

    denominator: Array
    gains: Array
    constant: float


def steiglitz_mcbride(
    segments: Sequence[Segment], order: int, inputs: Indices, lags: Indices, offset: bool
) -> Iterator[Guess]:
    """Yield a guess from each of several first filters, for segments with one output.

    The input regressors are column `inputs[k]` of u at `lags[k]`.
    """
    filled = [Segment(u, bridged(y)[:, 0]) for u, y in segments if not np.isnan(y).all()]
    for pole, iterations in _SCHEDULES if order else _SCHEDULES[:1]:
        denominator = np.atleast_1d(np.poly([pole] * order))
        for _ in range(iterations):
            previous, solution = denominator, _refit(filled, denominator, inputs, lags, offset)
            denominator = reflected_inside(np.append(1.0, -solution[:order]))
            if np.abs(denominator - previous).max() < 1e-4:
                break
        gains = solution[order:]
        yield Guess(denominator, gains[: len(lags)], float(gains[len(lags) :].sum()))


@np.errstate(all="ignore")
def _refit(
    segments: Sequence[Segment], denominator: Array, inputs: Indices, lags: Indices, offset: bool
) -> Array:
    """Return the ARX coefficients of the filtered signals; each segment has a free transient."""
    order = len(denominator) - 1
    skipped = max(int(lags.max(initial=0)) - order, 0)

    def rows(u: Array, y: Array) -> tuple[Iterator[Array], Array, Mask]:
        output, transient = filtered(y, denominator), filtered(pulse(len(y)), denominator)
        driving = {j: filtered(u[:, j], denominator) for j in set(inputs)}
        columns = [(output, lag) for lag in range(1, order + 1)]
        columns += [(driving[j], lag) for j, lag in zip(inputs, lags, strict=True)]
        columns += [(np.cumsum(transient), 0)] * offset
        columns += [(transient, skipped + lag) for lag in range(order)]
        return delayed_columns(columns, len(y)), -output, np.arange(len(y)) < skipped

    n_shared = order + len(lags) + offset
    normal = normal_equations((rows(*segment) for segment in segments), n_shared, order)
    for ridge in (1e-13, 1e-9, 1e-3):
        solution = normal.step(ridge * normal.diagonal + 1e-30)
        if np.isfinite(solution).all():
            break
    return np.nan_to_num(solution[:n_shared])
