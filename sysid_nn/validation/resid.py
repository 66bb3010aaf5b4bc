"""`resid`: whether anything that a model could have explained is left in its errors."""

from dataclasses import dataclass
from html import escape
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from scipy.fft import next_fast_len
from scipy.linalg import toeplitz

from sysid_nn.arrays import Array
from sysid_nn.data.covariances import autoregression, joined, lagged_products
from sysid_nn.data.experiments import Records, as_records
from sysid_nn.data.significance import chance_of_squares, deviations, risk_of
from sysid_nn.errors import DataError, SettingError, whole_number
from sysid_nn.model import Model
from sysid_nn.threads import single_threaded_blas
from sysid_nn.validation.errors import memory, trained_errors, without_aftermath

if TYPE_CHECKING:
    from matplotlib.figure import Figure

# In units of the output's spread: errors below it are those of arithmetic, not of the model.
_EXACT = 1e-6
_MOST_LAGS = 1000
# Samples over which the errors may be correlated.
_LONGEST_COLOUR = 30_000


@dataclass(frozen=True, eq=False)
class ResidualTests:
    """Correlations at `lags`, from -L to L, with their pointwise bands, and the joint `tests`.

    `autocorrelation` is (2L + 1, ny). `cross_correlation` is (2L + 1, ny, nu), of e(t) with
    u(t - lag). `residuals` is (N, ny), experiments end to end. `findings` are sentences. The tests
    share `1 - confidence` equally, and `tests` shows the p-value that each "fails below".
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

    @property
    def passed(self) -> bool:
        """Whether no test failed. A right model fails at most `1 - confidence` of the time."""
        return not (self.tests["result"] == "fails").any()

    @property
    def verdict(self) -> str:
        """The outcome, and what to try, in words."""
        outcome = "passes" if self.passed else "fails"
        level = f"{100 * self.confidence:g}% confidence"
        return "\n".join([f"{self.name} {outcome} the residual tests at {level}.", *self.findings])

    def plot(self) -> "Figure":
        """Plot each output's autocorrelation, then its cross-correlation with each input."""
        from sysid_nn.plots.analysis import plot_correlations

        values = np.dstack([self.autocorrelation, self.cross_correlation])
        bands = np.column_stack([self.autocorrelation_band, self.cross_correlation_band])
        unclaimed = " Its errors need not be white." * (
            "not claimed" in self.tests["result"].values
        )
        title = f"{self.verdict.splitlines()[0]}{unclaimed}\n{self.method}"
        return plot_correlations(self.lags, values, bands, self.inputs, self.outputs, title)

    def __repr__(self) -> str:
        table = self.tests.to_string(index=False, float_format="{:.2g}".format)
        return f"{self.verdict}\n{self.method}\n{table}"

    def _repr_html_(self) -> str:
        lines = "".join(f"<p>{escape(s)}</p>" for s in [*self.verdict.splitlines(), self.method])
        return lines + self.tests.to_html(index=False, float_format="{:.2g}".format)


@single_threaded_blas()
def resid(
    data: Records, model: Model, *, lags: int = 25, confidence: float = 0.99
) -> ResidualTests:
    """Test whether a model's errors are white, and independent of each input's last `lags` values.

    The errors are those that the model was trained on; whiteness is not asked of simulation
    errors. Each test is joint over its lags, and allows for coloured signals and for the
    parameters' own estimation error, so it serves on estimation and validation data alike.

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
    inputs, errors, diverged = trained_errors(despiked, model)
    if diverged:
        raise DataError(
            f"{model.name} diverges on this data, so it has no residuals to test. If the plant is "
            "unstable, fit a model that predicts, such as arx or armax."
        )
    residuals = np.concatenate(errors) * model.signature.y_scale.spread
    reach, ny, nu = memory(model, records[0].dt), len(model.outputs), len(model.inputs)
    errors = [without_aftermath(table, reach) for table in errors if len(table)]
    counts = sum((np.sum(~np.isnan(table), axis=0) for table in errors), np.zeros(ny, int))
    if counts.min() < 8:
        raise DataError(f"{counts.min()} residual(s) are too few to test. Use a longer record.")
    lags = min(lags, int(counts.min()) // 4)
    e, u = joined(errors, lags), joined([table for table in inputs if len(table)], lags)
    bias, noise = np.nanmean(e, axis=0), np.nanstd(e, axis=0)
    both = np.hstack([(e - bias) * (noise > _EXACT), u - np.nanmean(u, axis=0)])
    # A constant input leaves only the rounding of its mean.
    both = np.nan_to_num(both * (np.nanstd(both, axis=0) > 1e-12))
    products = lagged_products(both, lags)
    sizes = np.sqrt(np.diag(products[0])) + 1e-150
    products, both = products / np.outer(sizes, sizes), both / sizes
    doubt = np.ones(lags + 1)
    if (training := model.training) is not None:
        doubt[: -(-training.parameters // ny)] += counts.max() / training.samples
    two_sided = np.concatenate([products[:0:-1].swapaxes(1, 2), products])
    size = next_fast_len(len(e) + min(len(e), _LONGEST_COLOUR), real=True)
    spectra = np.square(np.abs(np.fft.rfft(both[:, ny:], size, axis=0)))
    band, rows, findings = np.zeros((ny, nu)), [], []
    claims_white = reach > 0 and not (training and "instrument" in training.method)
    risk /= max(ny * (nu + claims_white), 1)
    for i, output in enumerate(model.outputs):
        chance = _whiteness(both[:, i], products[1:, i, i], doubt[:-1])
        result = "not claimed" if not claims_white else "fails" if chance < risk else "passes"
        rows.append((output, "whiteness", chance, risk, result))
        if result == "fails":
            findings.append(
                f"The errors of '{output}' are not white, so they could be predicted better: raise "
                "the orders, or use a richer noise model."
            )
        white, left = autoregression(products[:, i, i], int(counts[i]))
        colour = left / counts[i] / np.square(np.abs(np.fft.rfft(white, size)))
        for j, source in enumerate(model.inputs):
            expected = np.fft.irfft(colour * spectra[:, j], size)[: lags + 1]
            band[i, j] = np.sqrt(max(expected[0], 0.0))
            own, cross = products[:, ny + j, ny + j], two_sided[:, i, ny + j]
            ahead = _independence(cross[:lags], own, expected, doubt) < risk
            # A controller makes u(t) depend on e(t), which is no fault of a predictor.
            chance = _independence(cross[lags + (ahead and reach > 0) :], own, expected, doubt)
            result = "fails" if chance < risk else "passes"
            rows.append((output, f"independence of {source}", chance, risk, result))
            if chance < risk:
                findings.append(
                    f"The errors of '{output}' follow the input '{source}', most at lag "
                    f"{np.argmax(np.abs(cross[lags:]))}: check its delay, or raise the orders."
                )
            elif ahead:
                findings.append(
                    f"The input '{source}' follows earlier errors of '{output}'. That suggests "
                    "feedback, or else a direct term (nk = 0) that the model lacks."
                )
        if abs(bias[i]) > max(noise[i], _EXACT):
            offset = bias[i] * model.signature.y_scale.spread[i]
            findings.append(f"'{output}' lies {offset:+.3g} from the model; the tests ignore that.")
    if not claims_white:
        findings.append("The model was not fitted to predict, so its errors need not be white.")
    if despiked != records:
        findings.append("The outputs have spikes, which were left out.")
    return ResidualTests(
        name=model.name,
        method=f"{'One-step prediction' if reach else 'Simulation'} errors on {counts.max()} "
        f"samples, to lag {lags}; the bands hold for each lag alone",
        inputs=model.inputs,
        outputs=model.outputs,
        confidence=confidence,
        residuals=residuals,
        lags=np.arange(-lags, lags + 1),
        autocorrelation=np.einsum("kii->ki", two_sided[:, :ny, :ny]),
        autocorrelation_band=deviations(confidence) / np.sqrt(counts),
        cross_correlation=two_sided[:, :ny, ny:],
        cross_correlation_band=deviations(confidence) * band,
        tests=pd.DataFrame(rows, columns=["output", "test", "p", "fails below", "result"]),
        findings=findings,
    )


def _whiteness(errors: Array, correlations: Array, doubt: Array) -> float:
    """Return the p-value of Box and Pierce's sum, each lag scaled by its own products' spread.

    That scale allows for gaps, outliers and noise whose size varies.
    """
    variances = lagged_products(np.square(errors)[:, None], len(correlations))[1:, 0, 0]
    usable = variances > 1e-9 * variances.max()
    total = np.sum(correlations[usable] ** 2 / variances[usable])
    return chance_of_squares(total, doubt[: usable.sum()])


def _independence(cross: Array, own: Array, expected: Array, doubt: Array) -> float:
    """Return the p-value of the share of the errors that these lags of an input explain.

    `own` is the input's autocorrelation, and `expected` the covariance of `cross` by chance.
    Estimation error adds to at most one direction for each parameter: `doubt` takes the worst.
    """
    strengths, axes = np.linalg.eigh(toeplitz(own[: len(cross)]))
    excited = strengths > max(1e-9 * strengths.max(), 1e-100)
    basis = axes[:, excited] / np.sqrt(strengths[excited])
    weights = np.linalg.eigvalsh(basis.T @ toeplitz(expected[: len(cross)]) @ basis)[::-1]
    return chance_of_squares(np.sum(np.square(cross @ basis)), weights * doubt[: len(weights)])
