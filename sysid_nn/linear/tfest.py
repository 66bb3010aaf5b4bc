"""`tfest`: a continuous-time transfer function."""

from __future__ import annotations

from typing import Any

from sysid_nn.data.experiments import Records
from sysid_nn.errors import whole_number
from sysid_nn.estimator import Loss, estimator
from sysid_nn.linear.continuous import TransferFunctionModel
from sysid_nn.linear.forms import Coefficients
from sysid_nn.linear.paths import Bounds, checked_bounds, fit_paths


@estimator
def tfest(
    data: Records,
    poles: int,
    zeros: int | None = None,
    *,
    delay: Any = 0.0,
    bounds: Bounds | None = None,
    before: Any = None,
    offset: bool = True,
    max_iterations: int = 100,
    loss: Loss = "squared",
) -> TransferFunctionModel:
    """Fit `exp(-delay s) (.. + b1 s + b0) / (s^poles + .. + a1 s + a0)` by simulation error.

    `zeros` is one less than `poles` by default. `delay` is the known dead time, or None to estimate
    it. `bounds` and `before` are as in `procest`; the names are "b0", "a0".. and "delay". A plant
    that the data shows to be unstable is fitted by its prediction error instead.

    >>> from sysid_nn import Data, idproc
    >>> data = idproc("P1", Kp=2, Tp1=4).simulate_noisy(Data(u=[0] + [1] * 30), 0.0)
    >>> tfest(data, 1).denominator.round(4)
    array([1.  , 0.25])
    """
    form = Coefficients(poles, max(whole_number("poles", poles) - 1, 0) if zeros is None else zeros)
    known = {} if delay is None else {"delay": (delay, delay)}
    fields = fit_paths(data, form, known | checked_bounds(bounds), before, offset, max_iterations)
    return TransferFunctionModel(n_poles=form.n_poles, n_zeros=form.n_zeros, **fields)
