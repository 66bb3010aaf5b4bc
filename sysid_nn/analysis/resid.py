"""`resid`: whether anything that a model could have explained is left in its errors.

Each test allows for the errors' colour, and for gaps.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, combinations
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import numpy as np
import pandas as pd
from scipy.fft import irfft, next_fast_len, rfft
from scipy.linalg import toeplitz
from scipy.special import chdtrc, stdtr

from sysid_nn.analysis.compare import trained_errors, trained_horizon
from sysid_nn.base.arrays import Array, complete_rows
from sysid_nn.base.formatting import Printable
from sysid_nn.base.process import public
from sysid_nn.core.model import Model
from sysid_nn.data.experiments import Records, as_records
from sysid_nn.data.lagged import autoregression, end_to_end, lagged_products
from sysid_nn.data.record import Data
from sysid_nn.errors import DataError, SettingError, whole_number
from sysid_nn.metrics import chance_of_squares, correlation_time, deviations, risk_of

if TYPE_CHECKING:
    from matplotlib.figure import Figure

# In units of the output's spread: errors below it are those of arithmetic, not of the model.
EXACT = 1e-6
# Samples over which the errors may be correlated.
_LONGEST_COLOUR = 30_000
# Errors that stay above the output's own variation count as at least this many independent ones.
_FEWEST_INDEPENDENT = 15
_MOST_LAGS = 1000
# Of the errors' variance: tests that would miss an input which explained this much show nothing.
_GROSS = 0.5
# Of the output's variance.
_SMALL = 0.04
_PROBE = 60


class Dependence(NamedTuple):
    """The `cross` correlation of e(t) with a signal at t - lag, from -L to L, and how to judge it.

    `own` is the signal's autocorrelation, and `by_chance` the autocovariance that `cross` has over
    its lags by chance. `growth` is how far the errors' square grows with the signal's.
    """

    cross: Array
    own: Array
    by_chance: Array
    growth: float


def curves_of(signals: Array) -> Iterator[tuple[set[int], Array]]:
    """Yield nonlinear functions of the columns, each with the columns that it depends on.

    They are an odd and an even curve of each, its product with its previous value, and the product
    of each pair; all less what straight lines in those columns explain.
    """
    lines = np.column_stack([_normalised(column, 1e-12) for column in signals.T] or [signals])
    known = ~np.isnan(signals)
    # Bounded, so that a few extreme samples cannot carry a test.
    squashed = np.where(known, np.tanh(lines * np.sqrt(known.sum(axis=0))), np.nan).T
    curves = (
        ({j}, curve)
        for j, own in enumerate(squashed)
        for curve in (own, own**2, own * np.roll(own, 1))
    )
    pairs = (({j, k}, squashed[j] * squashed[k]) for j, k in combinations(range(len(squashed)), 2))
    for columns, curve in chain(curves, pairs):
        for j in columns:
            curve = curve - lines[:, j] * np.nansum(lines[:, j] * curve)
        # A signal of two values has no curve.
        if not np.isnan(curve).all() and np.nanstd(curve) > EXACT:
            yield columns, curve


class ErrorTests:
    """Errors with gaps, of a model that had `parameters` fitted to `samples` for each output."""

    def __init__(self, errors: Array, lags: int, parameters: int, samples: float) -> None:
        self._seen = errors[~np.isnan(errors)]
        self.count, self.mean = len(self._seen), float(self._seen.mean())
        self._errors, self._lags = _normalised(errors, EXACT), lags
        self._lasting = correlation_time((self._seen - self.mean)[:, None])
        self.correlation = lagged_products(self._errors[:, None], lags)[:, 0, 0]
        self._colour = _colour(self.correlation, self.count, len(errors)) / self.count
        # Estimation error adds to at most one direction for each parameter: take the worst.
        self._doubt = 1 + self.count / samples * (np.arange(lags + 1) < parameters)

    def whiteness(self) -> float:
        """Return the p-value of Box and Pierce's sum, each lag scaled by its own products' spread.

        That scale allows for gaps, outliers and noise whose size varies.
        """
        variances = lagged_products(np.square(self._errors)[:, None], self._lags)[1:, 0, 0]
        usable = variances > 1e-9 * variances.max()
        total = np.sum(self.correlation[1:][usable] ** 2 / variances[usable])
        return chance_of_squares(total, self._doubt[: usable.sum()])

    def zero_mean(self) -> float:
        """Return the p-value of Student's t, on as many errors as are independent."""
        independent = self.count / self._lasting
        # Taking the mean off hides part of the colour, the more so the fewer errors there are.
        freedom = max(independent / 3 - 1, 1.0)
        variance = self._doubt[0] * self._seen.var() / max(independent - 3, 1.0)
        return float(2 * stdtr(freedom, -abs(self.mean) / np.sqrt(variance + EXACT**2)))

    def size(self, variance: float) -> float:
        """Return the p-value of errors that exceed this `variance` of the output itself."""
        independent = max(self.count / self._lasting / self._doubt[0], _FEWEST_INDEPENDENT)
        excess = np.log((np.mean(self._seen**2) + EXACT**2) / (variance + 2 * EXACT**2))
        return float(chdtrc(1, excess * independent) / 2) if excess > 0 else 1.0

    def against(self, signal: Array) -> Dependence:
        """Return how the errors depend on a signal with gaps."""
        values, lags, reach = _normalised(signal, 1e-12), self._lags, len(self._colour) - 1
        products = lagged_products(np.array([self._errors, values]).T, lags + reach)
        own, colour = products[:, 1, 1], np.append(self._colour[:0:-1], self._colour)
        return Dependence(
            np.concatenate([products[lags:0:-1, 1, 0], products[: lags + 1, 0, 1]]),
            own[: lags + 1],
            np.convolve(np.append(own[reach:0:-1], own), colour, "valid"),
            self.count * np.sum(np.square(self._errors * values)) - 1,
        )

    def explained(self, found: Dependence, first: int, last: int) -> tuple[float, Array]:
        """Return the share of the errors that the lags from `first` to `last` explain.

        Also the weights of the squared normal variables that this share is the sum of, by chance.
        """
        cross = found.cross[self._lags + first : self._lags + last + 1]
        strengths, axes = np.linalg.eigh(toeplitz(found.own[: len(cross)]))
        excited = strengths > max(1e-9 * strengths.max(), 1e-100)
        basis = axes[:, excited] / np.sqrt(strengths[excited])
        expected = toeplitz(found.by_chance[: len(cross)])
        weights = np.linalg.eigvalsh(basis.T @ expected @ basis)[::-1]
        share = float(np.square(cross @ basis).sum())
        # Noise that grows with the signal is no misfit; only the unexplained part can be noise.
        growth = 1 + max(found.growth * (1 - share), 0.0)
        return share, weights * self._doubt[: len(weights)] * growth


def _colour(correlation: Array, count: int, length: int) -> Array:
    """Return the autocorrelation of an autoregression with these first lags, until it has died."""
    white, left = autoregression(correlation, count)
    reach = min(length, _LONGEST_COLOUR)
    size = next_fast_len(2 * reach, real=True)
    lasting = irfft(left / np.abs(rfft(white, size)) ** 2, size)[:reach]
    # A sharp cut would give the errors' spectrum negative parts.
    lasting *= np.exp(-np.square(4 * np.arange(reach) / _LONGEST_COLOUR))
    return lasting[: np.flatnonzero(np.abs(lasting) >= 1e-10 * lasting[0])[-1] + 1]


def _normalised(signal: Array, least: float) -> Array:
    """Return the deviations from the mean at unit norm; zero in gaps, or if they are too small."""
    seen = ~np.isnan(signal)
    deviations = np.where(seen, signal - np.mean(signal, where=seen), 0.0)
    norm = np.linalg.norm(deviations)
    return deviations / norm if norm > least * np.sqrt(len(signal)) else 0 * deviations


@dataclass(frozen=True, eq=False, repr=False)
class ResidualTests(Printable):
    """Correlations at `lags`, from -L to L, with their pointwise bands, and the joint `tests`.

    `autocorrelation` is (2L + 1, ny). `cross_correlation` is (2L + 1, ny, nu), of e(t) with
    u(t - lag). `residuals` is (N, ny), experiments end to end. `findings` are sentences. The tests
    share `1 - confidence` equally, and `tests` shows the p-value that each "fails below". They
    are `conclusive` if one fails, or if the record is long enough for them to find a gross misfit.
    """

    name: str
    method: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    confidence: float
    residuals: Array
    lags: Any
    autocorrelation: Array
    autocorrelation_band: Array
    cross_correlation: Array
    cross_correlation_band: Array
    tests: pd.DataFrame
    findings: list[str]
    conclusive: bool

    @property
    def passed(self) -> bool:
        """Whether no test failed. A right model fails at most `1 - confidence` of the time."""
        return not (self.tests["result"] == "fails").any()

    @property
    def verdict(self) -> str:
        """The outcome, and what to try, in words."""
        outcome = "passes" if self.passed else "fails"
        outcome = outcome if self.conclusive else "cannot be judged by"
        level = f"{100 * self.confidence:g}% confidence"
        return "\n".join([f"{self.name} {outcome} the residual tests at {level}.", *self.findings])

    def plot(self) -> Figure:
        """Plot each output's autocorrelation, then its cross-correlation with each input."""
        from sysid_nn.plots.diagnostics import plot_correlations

        values = np.dstack([self.autocorrelation, self.cross_correlation])
        bands = np.column_stack([self.autocorrelation_band, self.cross_correlation_band])
        unclaimed = " Its errors need not be white." * (
            "not claimed" in self.tests["result"].values
        )
        # Correlations do not show all of the tests.
        failed = ", ".join(self.tests["test"][self.tests["result"] == "fails"].unique())
        lines = [self.verdict.splitlines()[0] + unclaimed, failed and f"Tests that fail: {failed}"]
        title = "\n".join(filter(None, [*lines, self.method]))
        return plot_correlations(self.lags, values, bands, self.inputs, self.outputs, title)

    _table_style: ClassVar[dict[str, Any]] = {"index": False, "float_format": "{:.2g}".format}

    def _parts(self) -> list[Any]:
        return [*self.verdict.splitlines(), self.method, self.tests]


@public
def resid(
    data: Records, model: Model, *, lags: int = 25, confidence: float = 0.99
) -> ResidualTests:
    """Test whether a model's errors are white, unbiased, and independent of the last `lags` inputs.

    Dependence is looked for along straight lines and along curves. The errors are those that the
    model was trained on; whiteness is not asked of simulation errors. Each test is joint over its
    lags, and allows for coloured signals and for the parameters' own estimation error, so it serves
    on estimation and validation data alike.

    >>> from sysid_nn import arx, datasets
    >>> est, val = datasets.mr_damper().split(2000)
    >>> resid(val, arx(est, 1, 1)).passed
    False
    """
    records, risk = as_records(data), risk_of(confidence)
    if not isinstance(model, Model):
        raise SettingError("resid takes one model, after the data. Call it once for each model.")
    if whole_number("lags", lags, 1) > _MOST_LAGS:
        raise SettingError(f"lags is {lags}, but the limit is {_MOST_LAGS}. Lower it.")
    # A few spikes would swamp the errors, and let any model pass.
    despiked = [record.despike() for record in records]
    run = _Run(despiked, model, lags, risk)
    outcomes = [_Output(run, output) for output in range(len(model.outputs))]
    findings = [finding for own in outcomes for finding in own.findings]
    if not run.claims_white:
        findings.append("The model was not fitted to predict, so its errors need not be white.")
    if despiked != records:
        findings.append("The outputs have spikes, which were left out.")
    counts, z = np.array([own.tests.count for own in outcomes]), deviations(confidence)
    own_lags = np.abs(np.arange(-run.lags, run.lags + 1))
    cross = np.reshape([own.cross for own in outcomes], (len(counts), -1, len(own_lags)))
    rows = [row for own in outcomes for row in own.rows]
    return ResidualTests(
        name=model.name,
        method=f"{'One-step prediction' if run.reach else 'Simulation'} errors on {counts.max()} "
        f"samples, to lag {run.lags}; the bands hold for each lag alone",
        inputs=model.inputs,
        outputs=model.outputs,
        confidence=confidence,
        residuals=run.residuals,
        lags=np.arange(-run.lags, run.lags + 1),
        autocorrelation=np.transpose([own.tests.correlation[own_lags] for own in outcomes]),
        autocorrelation_band=z / np.sqrt(counts),
        cross_correlation=cross.transpose(2, 0, 1),
        cross_correlation_band=z * np.array([own.spreads for own in outcomes]),
        tests=pd.DataFrame(rows, columns=["output", "test", "p", "fails below", "result"]),
        findings=findings,
        conclusive=any(own.fails for own in outcomes) or all(own.has_power for own in outcomes),
    )


class _Run:
    """A model's scaled errors on some records, end to end, and the signals to test them against."""

    def __init__(self, records: list[Data], model: Model, lags: int, risk: float) -> None:
        inputs, errors, diverged = trained_errors(records, model)
        if diverged:
            raise DataError(
                f"{model.name} diverges on this data, so it has no residuals to test. If the plant "
                "is unstable, fit a model that predicts, such as arx or armax."
            )
        self.model, self.reach = model, feedback_reach(model, records[0].dt)
        self.residuals = np.concatenate(errors) * model.signature.y_scale.spread
        errors = [without_aftermath(table, self.reach) for table in errors if len(table)]
        count = int(np.sum(~np.isnan(np.concatenate([self.residuals[:0], *errors])), axis=0).min())
        if count < 8:
            raise DataError(f"{count} residual(s) are too few to test. Use a longer record.")
        self.has_all_lags = 4 * lags <= count
        self.lags = lags = min(lags, count // 4)
        self.errors, u = end_to_end(errors, lags), end_to_end([u for u in inputs if len(u)], lags)
        self.measured = end_to_end([model.signature.scaled(r)[1] for r in records if len(r)], lags)
        self.u = u
        training = model.training
        self.claims_white = self.reach > 0 and not (training and "instrument" in training.method)
        self.risk = risk / (len(model.outputs) * (len(model.inputs) + self.claims_white + 3))


class _Output:
    """The tests of one output: their `rows` of the table, and their `findings`."""

    def __init__(self, run: _Run, output: int) -> None:
        model, errors, training = run.model, run.errors[:, output], run.model.training
        size = -(-training.parameters // len(model.outputs)) if training else 0
        self.tests = ErrorTests(errors, run.lags, size, training.samples if training else np.inf)
        self._run, self._name = run, model.outputs[output]
        self.rows: list[tuple[str, str, float, float, str]] = []
        self.findings: list[str] = []
        inputs = [self.tests.against(column) for column in run.u.T]
        self.cross = [found.cross for found in inputs]
        self.spreads = [np.sqrt(abs(found.by_chance[0])) for found in inputs]
        # Without an input that moves, only whiteness can show anything.
        whiteness = chance_of_squares(_GROSS * self.tests.count, np.ones(run.lags))
        self.has_power = run.claims_white and not inputs and whiteness < run.risk
        self._add(
            "whiteness",
            self.tests.whiteness(),
            "are not white, so they could be predicted better: raise the orders, or use a richer "
            "noise model",
            claimed=run.claims_white,
        )
        first_lags = list(map(self._test_input, model.inputs, inputs, strict=True))
        measured = np.where(np.isnan(errors), np.nan, run.measured[:, output])
        self._test_curves(first_lags, measured - errors)
        self._test_level(float(np.nanvar(measured)), model.signature.y_scale.spread[output])
        # Over all the lags asked for, errors this small leave no room for a gross misfit.
        small = _SMALL * np.nanvar(measured) if run.has_all_lags else EXACT**2
        self.has_power |= bool(np.nanmean(errors**2) <= small)
        if not (self.has_power or self.fails):
            self.findings.append(
                f"The record is too short, or its inputs too still, to show even a gross misfit in "
                f"errors like those of '{self._name}'. Use a longer record, with livelier inputs."
            )

    @property
    def fails(self) -> bool:
        return any(row[-1] == "fails" for row in self.rows)

    def _add(self, test: str, chance: float, finding: str, claimed: bool = True) -> None:
        result = "not claimed" if not claimed else "fails" if chance < self._run.risk else "passes"
        self.rows.append((self._name, test, chance, self._run.risk, result))
        self.findings += [f"The errors of '{self._name}' {finding}."] * (result == "fails")

    def _test_input(self, name: str, found: Dependence) -> int:
        """Test for linear dependence, and return the first lag that counts."""
        run, cross = self._run, found.cross
        ahead = chance_of_squares(*self.tests.explained(found, -run.lags, -1)) < run.risk
        # A controller makes u(t) depend on e(t), which is no fault of a predictor.
        first = int(ahead and run.reach > 0)
        share, weights = self.tests.explained(found, first, run.lags)
        self.has_power |= chance_of_squares(_GROSS, weights) < run.risk
        self._add(
            f"independence of {name}",
            chance := chance_of_squares(share, weights),
            f"follow the input '{name}', most at lag {np.argmax(np.abs(cross[run.lags :]))}: check "
            "its delay, or raise the orders",
        )
        if ahead and chance >= run.risk:
            self.findings.append(
                f"The input '{name}' follows earlier errors of '{self._name}'. That suggests "
                "feedback, or else a direct term (nk = 0) that the model lacks."
            )
        return first

    def _test_curves(self, first_lags: list[int], modelled: Array) -> None:
        """Test curves of the inputs, and of the model's output, which joins the inputs' pasts."""
        run, tests, chances = self._run, self.tests, []
        for signals, names, firsts in (
            (run.u, [f"the input '{name}'" for name in run.model.inputs], first_lags),
            (modelled[:, None], ["the modelled output"], [0]),
        ):
            for columns, curve in curves_of(signals):
                first = max(firsts[j] for j in columns)
                explained = tests.explained(tests.against(curve), first, run.lags)
                named = " and ".join(names[j] for j in sorted(columns))
                chances.append((chance_of_squares(*explained), named))
        least, name = min(chances, default=(1.0, ""))
        self._add(
            "no nonlinear dependence",
            min(least * max(len(chances), 1), 1.0),
            f"depend nonlinearly on {name}: try a nonlinear model, or a larger one",
        )

    def _test_level(self, variance: float, unit: float) -> None:
        self._add(
            "zero mean",
            self.tests.zero_mean(),
            f"have a mean of {self.tests.mean * unit:+.3g}: the sensor or the plant has shifted, "
            "or the model's gain is wrong",
        )
        self._add(
            "smaller than the output",
            self.tests.size(variance),
            "are larger than the output's own variation, so its mean would be a better model",
        )


def feedback_reach(model: Model, dt: float) -> int:
    """Return for how many samples one measured output sways the errors; 0 for a free run."""
    signature, nudge = model.signature, np.zeros((2 * _PROBE, len(model.outputs)))
    nudge[_PROBE] = 1e-3
    u = np.tile(model.u0, (len(nudge), 1))
    still, nudged = (
        model.respond(Data(u=u, y=model.y0 + y, dt=dt), trained_horizon(model), 0).outputs
        for y in (0 * nudge, nudge * signature.y_scale.spread)
    )
    sway = np.abs((nudged - still) / signature.y_scale.spread)[_PROBE:].max(axis=1) / 1e-3
    return int(np.flatnonzero(sway > min(0.1, 0.5 * sway.max())).max(initial=0))


def without_aftermath(errors: Array, samples: int) -> Array:
    """Blank the `samples` errors after each gap, as they are not one-step errors.

    Fewer are blanked if that would leave less than a quarter.
    """
    rows = np.arange(len(errors))
    since = rows - np.maximum.accumulate(
        np.where(complete_rows(errors), -len(errors) - samples, rows)
    )
    samples = min(samples, int(np.quantile(since, 0.75)) - 1)
    return np.where((since <= samples)[:, None], np.nan, errors) if samples > 0 else errors
