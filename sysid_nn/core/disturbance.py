"""What a log holds beside the plant's response: `y = plant(u) + level + colour + white`.

The level starts at a zero of its own in each experiment, and wanders as a random walk. The colour
is an autoregression of order two at most. Each output has its own three parts.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import product

import numpy as np

from sysid_nn.base.arrays import Array
from sysid_nn.base.compiled import FLOAT, compiled, reads, writes
from sysid_nn.base.immutable import Immutable
from sysid_nn.metrics import significant
from sysid_nn.optimize.minimize import NormalEquations, Point, minimize

# Samples that can tell the parts apart, and that are enough for it.
_FEWEST, _MOST_SAMPLES = 20, 10_000
_STEP = 1e-5
# A law is one output's row of `Disturbance.laws`. It is searched in the logarithms of the sizes
# over the white noise's, and in the inverse tanh of the partial correlations.
_WANDER, _ZERO, _COLOUR, _FIRST, _SECOND = range(5)
_BOUNDS = np.array([[-14.0, -8.0, -8.0, -5.0, -5.0], [10.0, 14.0, 12.0, 5.0, 5.0]])


@compiled(reads(1), reads(1), writes(2), writes(1), writes(2), returns=FLOAT)
def _surprises(law: Array, marks: Array, columns: Array, p: Array, means: Array) -> float:
    """Replace each column by its Kalman innovations over their size; return the sizes' summed log.

    Rows where `marks` is NaN become zero. The state is the level, the colour and its last value:
    `p` holds the upper triangle of its covariance, and `means` a row for each of the three.
    """
    white, wander, _, colour, first, second = law[0], law[1], law[2], law[3], law[4], law[5]
    a, drive = first * (1 - second), colour**2 * (1 - first**2) * (1 - second**2)
    ll, lc, lb, cc, cb, bb = p[0], p[1], p[2], p[3], p[4], p[5]
    total, product = 0.0, 1.0
    for t in range(len(columns)):
        on_l, on_c, on_b, seen = ll + lc, lc + cc, lb + cb, not np.isnan(marks[t])
        inverse = 1 / max(on_l + on_c + white**2, white**2) if seen else 0.0
        weight, k_l, k_c, k_b = np.sqrt(inverse), on_l * inverse, on_c * inverse, on_b * inverse
        for k in range(columns.shape[1]):
            surprise = columns[t, k] - means[0, k] - means[1, k] if seen else 0.0
            now = means[1, k] + k_c * surprise
            means[0, k] += k_l * surprise
            means[1, k], means[2, k] = a * now + second * (means[2, k] + k_b * surprise), now
            columns[t, k] = surprise * weight
        ll, lc, lb = ll - k_l * on_l + wander**2, lc - k_l * on_c, lb - k_l * on_b
        cc, cb, bb = cc - k_c * on_c, cb - k_c * on_b, bb - k_b * on_b
        lc, lb = a * lc + second * lb, lc
        cc, cb, bb = (
            a * a * cc + 2 * a * second * cb + second**2 * bb + drive,
            a * cc + second * cb,
            cc,
        )
        product *= weight if seen else 1.0
        if not 1e-100 < product < 1e100:  # A logarithm for each sample would double the time.
            total, product = total - np.log(product), 1.0
    p[0], p[1], p[2], p[3], p[4], p[5] = ll, lc, lb, cc, cb, bb
    return total - np.log(product)


class Whitener:
    """Filters one output's errors, or their derivatives, through one run, block after block."""

    def __init__(self, law: Array, n_columns: int) -> None:
        zero, colour, first = law[2] ** 2, law[3] ** 2, law[4]
        self._law, self._means = law, np.zeros((3, n_columns))
        self._covariance = np.array([zero, 0.0, 0.0, colour, first * colour, colour])

    def __call__(self, marks: Array, columns: Array) -> float:
        """Do what `_surprises` does."""
        marks = np.ascontiguousarray(marks)
        return float(_surprises(self._law, marks, columns, self._covariance, self._means))


class Disturbance(Immutable, stored_type="disturbance"):
    """Standard deviations, one for each output, in its unit.

    They are those of the `white` noise, of the level's step in one sample (`wander`), of each
    experiment's `zero`, and of the `colour`, whose partial `correlations` are (ny, 2).
    """

    white: Array
    wander: Array
    zero: Array
    colour: Array
    correlations: Array

    @classmethod
    def of(cls, laws: Array) -> Disturbance:
        """Undo `laws`."""
        return cls(laws[:, 0], laws[:, 1], laws[:, 2], laws[:, 3], laws[:, 4:])

    @cached_property
    def laws(self) -> Array:
        """The fields side by side, a row for each output."""
        return np.column_stack(list(self.fields().values()))

    @classmethod
    @np.errstate(all="ignore")
    def fitted_to(cls, errors: Sequence[Array], like: Disturbance | None = None) -> Disturbance:
        """Return the likeliest for each run's errors (N, ny), with only the parts that BIC keeps.

        Given one `like` it, that one's parts are kept, and a few steps will do.
        """
        kept = excerpt(errors)
        likelihoods = (_Likelihood([e[:, i] for e in kept]) for i in range(kept[0].shape[1]))
        starts = [None] * kept[0].shape[1] if like is None else like.laws
        return cls.of(
            np.array([own.best(law) for own, law in zip(likelihoods, starts, strict=True)])
        )

    @np.errstate(all="ignore")
    def revised_by(self, errors: Array) -> Disturbance:
        """Return this one, but with the errors' own law for each output where they refute it."""
        laws, (errors,) = self.laws.copy(), excerpt([errors])
        for law, column in zip(laws, errors.T, strict=True):
            likelihood = _Likelihood([column])
            if likelihood.count >= _FEWEST:
                own = likelihood.best(None)
                gain = np.nan_to_num(likelihood.badness(law) - likelihood.badness(own), nan=1e9)
                if significant(gain, len(law), risk=0.01):
                    law[:], law[2] = own, max(own[2], own[0])
        return self.of(laws)

    def scaled(self, factors: Array) -> Disturbance:
        """Return the disturbance of the outputs times these factors."""
        return self.of(np.column_stack([self.laws[:, :4] * factors[:, None], self.correlations]))

    def resampled(self, ratio: float) -> Disturbance:
        """Return roughly the same disturbance at `ratio` times the sample time."""
        if abs(ratio - 1) < 1e-3:
            return self
        first = np.maximum(self.correlations[:, 0], 0.0) ** ratio
        return replace(self, wander=self.wander * ratio**0.5, correlations=np.outer(first, [1, 0]))

    def describe(self, outputs: Sequence[str]) -> str:
        """Return the line that a printed model shows."""
        return "Disturbance: " + "; ".join(
            f"{name} has {', '.join(_parts(*law))}"
            for name, law in zip(outputs, self.laws, strict=True)
        )


def _parts(
    white: float, wander: float, zero: float, colour: float, *partial: float
) -> Iterator[str]:
    if colour < 1e3 * white or not white:
        yield f"white noise of {white:.3g}"
    if colour:
        radius = np.abs(np.roots([1.0, -partial[0] * (1 - partial[1]), -partial[1]])).max()
        yield f"coloured noise of {colour:.3g} over {1 / (1 - radius):.3g} samples"
    if wander or zero:
        yield f"a level that wanders by {wander:.2g} a sample" if wander else f"zeros of {zero:.3g}"


def excerpt(errors: Sequence[Array]) -> tuple[Array, ...]:
    """Return a copy of as much of each run's errors as a fit needs; what is infinite is missing."""
    lengths = np.array([len(own) for own in errors])
    firsts = (
        np.cumsum(shares := np.minimum(lengths, max(_MOST_SAMPLES // len(errors), 200))) - shares
    )
    parts = (
        own[:n] for own, n, at in zip(errors, shares, firsts, strict=True) if at < _MOST_SAMPLES
    )
    return tuple(np.where(np.abs(part) < 1e100, part, np.nan) for part in parts)


class _Likelihood:
    """That of one output's errors, as a sum of squares: their overall size is solved for."""

    def __init__(self, runs: list[Array]) -> None:
        self.runs, self.errors = runs, np.concatenate(runs)
        self.count = int(np.sum(~np.isnan(self.errors)))
        self.size = float(np.sqrt(np.nansum(self.errors**2) / max(self.count, 1)))

    def best(self, like: Array | None) -> Array:
        """Return the likeliest law."""
        if self.count < _FEWEST or not self.size > 0:
            return np.append(self.size, np.zeros(5))
        if like is not None and like[0] > 0:
            start = np.append(np.log(like[1:4] / like[0]), np.arctanh(like[4:]))
            return self._climbed(start, np.flatnonzero(like[1:]).tolist(), 2)[1]
        colours: list[list[int]] = [[], [_COLOUR, _FIRST], [_COLOUR, _FIRST, _SECOND]]
        levels: list[list[int]] = [[], [_WANDER], [_ZERO]][: 2 + (len(self.runs) > 1)]
        fits = [self._climbed(self._start(), a + b, 12) for a, b in product(levels, colours)]
        return min(fits, key=lambda fit: fit[0])[1]

    def badness(self, law: Array) -> float:
        """Return -2 log likelihood, up to a constant."""
        surprises, size = self._surprises(law)
        return float(np.sum((surprises / size) ** 2) + 2 * self.count * np.log(size))

    def _start(self) -> Array:
        """Guess the white noise from the increments, and share the rest out."""
        quick = np.sqrt(np.nan_to_num(np.nanmean(np.append(np.diff(self.errors), 0) ** 2)) / 3)
        slow = np.log(self.size / max(quick, 1e-4 * self.size))
        return np.array([slow - 0.5 * np.log(self.count) + 0.5, slow, slow, 0.7 + slow, 0.0])

    def _law(self, x: Array, parts: list[int]) -> Array:
        law = np.zeros(6)
        law[0], law[1:][parts] = 1.0, np.append(np.exp(x[:3]), np.tanh(x[3:]))[parts]
        # A level that wanders is about this far from its mean when a record begins.
        law[2] = max(law[2], law[1] * np.sqrt(len(self.errors) / 3))
        return law

    def _surprises(self, law: Array) -> tuple[Array, float]:
        """Return the innovations at a common size, and that size for white noise of 1."""
        runs = [run[:, None].copy() for run in self.runs]
        total = sum(Whitener(law, 1)(*pair) for pair in zip(self.runs, runs, strict=True))
        size = np.exp(total / self.count)
        return np.concatenate(runs)[:, 0] * size, size

    def _climbed(self, start: Array, parts: list[int], steps: int) -> tuple[float, Array]:
        """Return the BIC of these parts, and their law."""
        x, moves = np.clip(start, *_BOUNDS), np.eye(5)[parts]

        def problem(at: Array) -> Point[NormalEquations]:
            errors = self._surprises(self._law(at, parts))[0]

            def quadratic() -> NormalEquations:
                slopes = np.zeros((5, len(errors)))
                for k, move in zip(parts, moves, strict=True):
                    slopes[k] = self._surprises(self._law(at + _STEP * move, parts))[0] - errors
                return NormalEquations.dense(slopes @ slopes.T / _STEP**2, slopes @ errors / _STEP)

            return Point(0.5 * float(errors @ errors), quadratic)

        options = {"tolerance": 0.2 / self.count, "scale": np.ones(5), "bounds": tuple(_BOUNDS)}
        found = minimize(problem, x, max_iterations=steps * bool(parts), **options)  # type: ignore[arg-type]
        law = self._law(found.x, parts)
        law[:4] *= np.sqrt(2 * found.cost / self.count) / self._surprises(law)[1]
        return self.count * np.log(found.cost) + len(parts) * np.log(self.count), law
