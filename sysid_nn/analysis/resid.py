"""`resid`: whether anything that a model could have explained is left in its errors."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
import pandas as pd

from sysid_nn.analysis.criteria import trained_errors, trained_horizon
from sysid_nn.analysis.error_tests import EXACT, Dependence, ErrorTests, curves_of
from sysid_nn.base.arrays import Array, complete_rows
from sysid_nn.base.formatting import Printable
from sysid_nn.base.statistics import chance_of_squares, deviations, risk_of
from sysid_nn.base.threads import public
from sysid_nn.core.model import Model
from sysid_nn.data.experiments import Records, as_records
from sysid_nn.data.lagged import end_to_end
from sysid_nn.data.record import Data
from sysid_nn.errors import DataError, SettingError, whole_number

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MOST_LAGS = 1000
# Of the errors' variance: tests that would miss an input which explained this much show nothing.
_GROSS = 0.5
# Of the output's variance.
_SMALL = 0.04
_PROBE = 60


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

    def plot(self) -> "Figure":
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
        first_lags = list(map(self._test_input, model.inputs, inputs))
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
