"""`GP`: the settings of a Gaussian process, and the fitted one that `regress` returns."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import KW_ONLY
from numbers import Real
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from sysid_nn.base.arrays import Array, Indices, as_columns, complete_rows
from sysid_nn.base.immutable import Immutable, stored_as
from sysid_nn.core.training import Training
from sysid_nn.data.experiments import Experiments, Signature
from sysid_nn.data.regressors import Taps
from sysid_nn.errors import DataError, SettingError, one_of, whole_number
from sysid_nn.gp.catalogue import called
from sysid_nn.gp.kernel import Kernel, check_kernel, checked, gaussian_draws, shown
from sysid_nn.gp.posterior import Posterior, noise_of
from sysid_nn.nets.net import SelfFitting, Start
from sysid_nn.nonlinear.regress import table_for

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MOST_POINTS = 5000
_MOST_JOINT_ROWS = 10_000


class GP(SelfFitting, stored_type="gp"):
    """A Gaussian process: `y = mean(x) + f(x) + noise`, where f has the covariance `kernel`.

    The default kernel is squared exponential with a length for each input. One that you give is
    in the data's units, and its values are where tuning starts. `mean` is "constant" (the default)
    or "linear", which are fitted, or a number, or a function of the rows. `noise` is the noise's
    variance, held fixed if it is a number; by default it is tuned, unless the kernel has a `White`.

    `tune` is "likelihood" (marginal), "loo" (leave-one-out cross-validation) or None. `inducing`
    is the number of points of a sparse GP, None for an exact one, or "auto" to go by size.

    >>> from sysid_nn import kernels
    >>> GP(kernels.Matern(), mean="linear")
    GP(Matern(length=1, variance=1, nu=2.5), mean='linear')
    """

    kernel: Kernel | None = None
    mean: Any = None
    _: KW_ONLY
    noise: Any = None
    tune: Literal["likelihood", "loo"] | None = "likelihood"
    inducing: int | Literal["auto"] | None = "auto"

    def __post_init__(self) -> None:
        if self.kernel is not None:
            check_kernel(self.kernel)
        if isinstance(self.mean, Real) and np.isfinite(float(self.mean)):
            self._set("mean", float(self.mean))
        elif not (callable(self.mean) or self.mean is None or _is_fitted_mean(self.mean)):
            raise SettingError(
                f"mean is {self.mean!r}. Give 'constant', 'linear', a number or a function."
            )
        if self.noise is not None:
            self._set("noise", checked("noise", self.noise))
        one_of("tune", self.tune, ("likelihood", "loo", None))
        if isinstance(self.inducing, str):
            one_of("inducing, if it is no number,", self.inducing, ("auto", None))
        elif self.inducing is not None:
            self._set("inducing", whole_number("inducing", self.inducing, 1))
            if self.inducing > _MOST_POINTS:
                raise SettingError(f"inducing is {self.inducing}. Lower it to {_MOST_POINTS}.")

    @classmethod
    def ridge(cls, kernel: Kernel, penalty: float | None = None) -> GP:
        """Return kernel ridge regression, `k(x, X) (K + penalty I)^-1 y`.

        The kernel is used as it is. Without a `penalty`, leave-one-out chooses one.

        >>> from sysid_nn import kernels, regress
        >>> regress([1.0], [2.0], GP.ridge(kernels.Linear(), 1.0)).predict([3.0]).round(6)
        array([3.])
        """
        check_kernel(kernel)
        return cls(kernel.frozen(), 0.0, noise=penalty, tune="loo" if penalty is None else None)

    @property
    def name(self) -> str:
        given = [
            shown(value) if key == "kernel" else f"{key}={shown(value)}"
            for key, value in self.fields().items()
            if value != getattr(GP, key)
        ]
        return f"GP({', '.join(given)})"

    def start(self, x: Array, y: Array, rng: np.random.Generator) -> Start:
        raise SettingError(
            "A GP needs measured inputs and outputs, so it serves in regress and nlarx only. "
            "Choose another net here, such as SigmoidNet."
        )

    def fit_rows(self, signature: Signature, x: Array, y: Array, flat: bool, **options: Any) -> Any:
        from sysid_nn.gp.regress import fit_gp

        return fit_gp(self, signature, x, y, flat=flat, **_starts_and_seed(**options))

    def fit_narx(
        self, experiments: Experiments, taps: Taps, selected: Indices, focus: str, **options: Any
    ) -> Any:
        from sysid_nn.gp.nlarx import fit_gp_narx

        return fit_gp_narx(self, experiments, taps, selected, focus, **_starts_and_seed(**options))


def _starts_and_seed(starts: int = 1, seed: int = 0, **unused: object) -> dict[str, Any]:
    """Refuse by name the options of weight training."""
    if unused:
        raise SettingError(
            f"A GP has no use for {', '.join(unused)}: its hyperparameters are tuned as GP(...) "
            "says, and its mean is set there. Leave that out."
        )
    return {"starts": starts, "seed": seed}


def _is_fitted_mean(mean: object) -> bool:
    return isinstance(mean, str) and mean in ("constant", "linear")


class GPFunction(Immutable, stored_type="gp-function"):
    """An independent Gaussian process for each output, in the units of the data.

    Results lose their output axis, the last, if `y` was a vector.

    >>> from sysid_nn import kernels, regress
    >>> gp = regress([0], [1], GP(kernels.SquaredExponential(), 0, noise=0.25, tune=None))
    >>> gp.predict([0]), gp.std([0]) ** 2, gp.std([0], noise=True) ** 2
    (array([0.8]), array([0.2]), array([0.45]))
    """

    signature: Signature = stored_as("signals")
    net: GP
    posteriors: tuple[Posterior, ...]
    training: Training | None
    flat: bool = stored_as("one_output")

    @property
    def kernels(self) -> tuple[Kernel, ...]:
        """Each output's tuned kernel, with its noise."""
        return tuple(posterior.kernel for posterior in self.posteriors)

    @property
    def kernel(self) -> Kernel:
        """The only output's tuned kernel."""
        if len(self.posteriors) > 1:
            raise SettingError("Each output has a kernel of its own. Use .kernels.")
        return self.kernels[0]

    @property
    def log_marginal_likelihood(self) -> float:
        """The log density of y in its own units, over all outputs; a lower bound if `sparse`."""
        return sum(posterior.log_likelihood for posterior in self.posteriors)

    @property
    def sparse(self) -> bool:
        """Whether it is an approximation on inducing points."""
        return any(posterior.inner is not None for posterior in self.posteriors)

    def predict(self, X: Any) -> Array:
        """Return the posterior mean (N, ny); NaN for a row with a missing input."""
        return self._shaped(self._by_row(X, self._means))

    def std(self, X: Any, *, noise: bool = False) -> Array:
        """Return the standard deviation (N, ny) of the function, or with `noise` of a new y."""

        def spread(x: Array) -> Array:
            return np.sqrt([p.variance(x, self.basis(x), noise) for p in self.posteriors]).T

        return self._shaped(self._by_row(X, spread))

    def covariance(self, X: Any, *, noise: bool = False) -> Array:
        """Return the covariance (N, N, ny) of the function, or with `noise` of new y's."""
        return self._shaped(np.stack(self._covariances(self._joint_rows(X), noise), axis=-1))

    def sample(
        self, X: Any, count: int = 1, *, prior: bool = False, noise: bool = False, seed: int = 0
    ) -> Array:
        """Return `count` functions (N, count, ny) from the posterior, or from the tuned prior."""
        x, rng = self._joint_rows(X), np.random.default_rng(whole_number("seed", seed))
        if prior:
            fitted = np.array([self.basis(x) @ p.coefficients for p in self.posteriors]).T
            means = self.level(x) + fitted
            covariances = [kernel(x) if noise else kernel(x, x) for kernel in self.kernels]
        else:
            means, covariances = self._means(x), self._covariances(x, noise)
        draws = np.stack([gaussian_draws(c, count, rng) for c in covariances], axis=-1)
        return self._shaped(means[:, None] + draws)

    def plot(self, X: Any, data: tuple[Any, Any] | None = None) -> Figure:
        """Plot a function of one input along `X` with its 95% bands, and `data=(X, y)` as dots."""
        from sysid_nn.plots.signals import plot_bands

        inputs, outputs = self.signature.inputs, self.signature.outputs
        if len(inputs) != 1:
            raise SettingError(f"plot draws a function of one input, and this has {len(inputs)}.")
        x = np.sort(table_for(inputs, X, "X"), axis=0)
        mean, own, measured = (
            as_columns(values, "y")
            for values in (self.predict(x), self.std(x), self.std(x, noise=True))
        )
        dots = data and (table_for(inputs, data[0], "X")[:, 0], table_for(outputs, data[1], "y"))
        spreads = {
            "95% band of a new measurement": 1.96 * measured,
            "95% band of the function": 1.96 * own,
        }
        return plot_bands(x[:, 0], mean, spreads, dots, inputs.labels[0], outputs.labels)

    def basis(self, x: Array) -> Array:
        """Return the columns whose coefficients are fitted: a constant, then the scaled rows."""
        mean = "constant" if self.net.mean is None else self.net.mean
        slopes = self.signature.u_scale.apply(x) if mean == "linear" else x[:, :0]
        return np.column_stack([np.ones((len(x), int(isinstance(mean, str)))), slopes])

    def level(self, x: Array) -> Array:
        """Return the part (N, ny) of the mean function that is not fitted."""
        mean, shape = self.net.mean, (len(x), len(self.signature.outputs))
        if callable(mean):
            return called(mean, x, shape[1])
        return np.full(shape, mean if isinstance(mean, float) else self.signature.y_scale.centre)

    def describe(self) -> list[str]:
        """Return the lines that show each output's kernel and the kind of posterior."""
        lines = []
        for name, p in zip(self.signature.outputs.names, self.posteriors, strict=True):
            kind = f"exact GP on {len(p.centres)} rows; log marginal likelihood"
            if p.inner is not None:
                kind = f"sparse GP on {len(p.centres)} inducing points; log marginal likelihood >="
            lines += [f"{name}: {kind} {p.log_likelihood:.4f}", f"  {p.kernel}"]
        return lines

    def _means(self, x: Array) -> Array:
        return self.level(x) + np.array([p.mean(x, self.basis(x)) for p in self.posteriors]).T

    def _covariances(self, x: Array, noise: bool) -> list[Array]:
        basis = self.basis(x)
        return [
            p.covariance(x, basis, x, basis) + np.diag(noise * noise_of(p.kernel, x))
            for p in self.posteriors
        ]

    def _by_row(self, X: Any, function: Callable[[Array], Array]) -> Array:
        x = table_for(self.signature.inputs, X, "X")
        values, complete = np.full((len(x), len(self.posteriors)), np.nan), complete_rows(x)
        with np.errstate(all="ignore"):
            values[complete] = function(x[complete])
        if not np.isfinite(values[complete]).all():
            raise DataError("The kernel overflows at some rows of X. Stay nearer to the data.")
        return values

    def _joint_rows(self, X: Any) -> Array:
        x = table_for(self.signature.inputs, X, "X")
        if len(x) > _MOST_JOINT_ROWS or np.isnan(x).any():
            raise DataError(
                f"A joint distribution takes up to {_MOST_JOINT_ROWS:,} rows with no missing "
                f"value, and X has {len(x):,} with {np.isnan(x).sum()}. Give fewer, or use .std."
            )
        return x

    def _shaped(self, values: Array) -> Array:
        return values[..., 0] if self.flat else values

    def __repr__(self) -> str:
        inputs, outputs = self.signature.inputs.names, self.signature.outputs.names
        lines = self.describe() + (self.training.summary(outputs) if self.training else [])
        return "\n  ".join([f"GP: {', '.join(inputs)} -> {', '.join(outputs)}", *lines])
