"""What every estimator does around its own fit."""

from collections.abc import Callable
from functools import wraps
from inspect import signature
from typing import Any, Literal, ParamSpec, TypeAlias, TypeVar

import numpy as np

from sysid_nn.data.experiments import Records, as_records
from sysid_nn.errors import SettingError, one_of, plain_options
from sysid_nn.model import Model
from sysid_nn.robust import fit_robustly
from sysid_nn.threads import single_threaded_blas

Loss: TypeAlias = Literal["squared", "robust"]
Arguments = ParamSpec("Arguments")
Fitted = TypeVar("Fitted", bound=Model)


def estimator(estimate: Callable[Arguments, Fitted]) -> Callable[Arguments, Fitted]:
    """Run `estimate(data, ..., loss="squared")` on one BLAS thread, and give `loss` its meaning.

    The estimator declares that keyword and ignores it.
    """
    fit: Callable[..., Fitted] = estimate
    takes_several_orders = list(signature(estimate).parameters)[1] in ("na", "nb", "front")

    @wraps(estimate)
    @single_threaded_blas()
    @plain_options
    def run(data: Records, *orders: Any, loss: Loss = "squared", **options: Any) -> Fitted:
        one_of("loss", loss, ("squared", "robust"))
        if takes_several_orders and len(orders) == 1:
            _check_not_packed(estimate.__name__, data, orders[0], options)
        if loss == "squared":
            return fit(data, *orders, **options)
        return fit_robustly(lambda kept: fit(kept, *orders, **options), as_records(data))

    return run  # type: ignore[return-value]


def _check_not_packed(name: str, data: Records, first: Any, options: dict[str, Any]) -> None:
    """Refuse all orders in one list, as MATLAB takes them, with the call to write instead."""
    given, record = np.array(first, dtype=object), as_records(data)[0]
    others = options.keys() & {"nb", "nc", "nf", "back", "input_lags"}
    by_output = not record.inputs and given.shape == (len(record.outputs),)
    if given.ndim == 1 and len(given) > 1 and not (others or by_output):
        call = f"{name}(data, {', '.join(map(str, given))})"
        raise SettingError(f"The orders are separate arguments, not one list. Write {call}.")
