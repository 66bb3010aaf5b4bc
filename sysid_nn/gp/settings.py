"""`GP`: the settings of a Gaussian process. The machinery is imported only when one is fitted."""

from dataclasses import KW_ONLY
from numbers import Real
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from sysid_nn.base.arrays import Array, Indices
from sysid_nn.data.experiments import Experiments, Signature
from sysid_nn.data.regressors import Taps
from sysid_nn.errors import SettingError, one_of, whole_number
from sysid_nn.nets.net import SelfFitting, Start

if TYPE_CHECKING:
    from sysid_nn.gp.kernel import Kernel

_MOST_POINTS = 5000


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

    kernel: "Kernel | None" = None
    mean: Any = None
    _: KW_ONLY
    noise: Any = None
    tune: Literal["likelihood", "loo"] | None = "likelihood"
    inducing: int | Literal["auto"] | None = "auto"

    def __post_init__(self) -> None:
        from sysid_nn.gp.kernel import check_kernel, checked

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
    def ridge(cls, kernel: "Kernel", penalty: float | None = None) -> "GP":
        """Return kernel ridge regression, `k(x, X) (K + penalty I)^-1 y`.

        The kernel is used as it is. Without a `penalty`, leave-one-out chooses one.

        >>> from sysid_nn import kernels, regress
        >>> regress([1.0], [2.0], GP.ridge(kernels.Linear(), 1.0)).predict([3.0]).round(6)
        array([3.])
        """
        from sysid_nn.gp.kernel import check_kernel

        check_kernel(kernel)
        return cls(kernel.frozen(), 0.0, noise=penalty, tune="loo" if penalty is None else None)

    @property
    def name(self) -> str:
        from sysid_nn.gp.kernel import shown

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
