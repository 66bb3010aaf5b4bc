"""`GP`: the settings of a Gaussian process. The machinery is imported only when one is fitted."""

from dataclasses import KW_ONLY
from numbers import Real
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from sysid_nn.arrays import Array
from sysid_nn.errors import SettingError, one_of, whole_number
from sysid_nn.nets.net import Net, Start

if TYPE_CHECKING:
    from sysid_nn.gp.kernel import Kernel
    from sysid_nn.nets.task import Settings

_MOST_POINTS = 5000


class GP(Net, stored_type="gp"):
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
        from sysid_nn.gp.hyper import checked
        from sysid_nn.gp.kernel import check_kernel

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
        from sysid_nn.gp.hyper import shown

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

    def refuse(self, settings: "Settings", usual_iterations: int, **unused: object) -> None:
        """Refuse by name the options of weight training that are not at their defaults."""
        changed = {
            "penalty": settings.penalty != "auto",
            "early_stopping": settings.early_stopping,
            "method": settings.method != "lm",
            "max_iterations": settings.max_iterations != usual_iterations,
        } | {name: value is not None for name, value in unused.items()}
        if names := [name for name, is_changed in changed.items() if is_changed]:
            raise SettingError(
                f"A GP has no use for {', '.join(names)}: its hyperparameters are tuned as "
                "GP(...) says, and its mean is set there. Leave that out."
            )


def _is_fitted_mean(mean: object) -> bool:
    return isinstance(mean, str) and mean in ("constant", "linear")
