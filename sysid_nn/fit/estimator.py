"""What every estimator does around its own fit: its checks, and the robust loss."""

from collections.abc import Callable
from dataclasses import replace
from functools import wraps
from typing import Any, Literal

import numpy as np

from sysid_nn.base.arrays import Array, Mask
from sysid_nn.base.process import public
from sysid_nn.core.model import Model
from sysid_nn.data.experiments import Records, as_records
from sysid_nn.data.faults import error_codes, from_running_median, output_spikes, usual_size, wild
from sysid_nn.data.record import Data
from sysid_nn.errors import SettingError, one_of

_MOST_FITS = 5
# Bursts of up to half this many samples count as spikes; a longer error is the model's.
_WINDOW = 11
# In usual sizes of the residual: what is suspect, and what is wrong whatever its neighbours do.
_SUSPECT, _WILD = 5.0, 12.0
# Of the output's spread: on noise-free data, smaller errors are not worth a refit.
_NEGLIGIBLE = 1e-3
type Loss = Literal["squared", "robust"]


def fit_robustly[Fitted: Model](fit: Callable[[list[Data]], Fitted], records: list[Data]) -> Fitted:
    """Minimise the sum of `min(e², c²)`, with c taken from the residuals e.

    It refits without the samples beyond c, `training.outliers`, until they stay the same.
    """
    aside = [output_spikes(record.u, record.y) | error_codes(record.y) for record in records]
    for remaining in reversed(range(_MOST_FITS)):
        kept = [r.replace(y=np.where(m, np.nan, r.y)) for r, m in zip(records, aside, strict=True)]
        model = fit(kept)
        found = [_outliers(model, *own) for own in zip(records, kept, strict=True)]
        changed = sum(int((old != new).sum()) for old, new in zip(aside, found, strict=True))
        if not changed or not remaining:
            break
        aside = found
    if model.training is None:
        return model
    count = sum(int(mask.sum()) for mask in aside)
    return replace(model, training=replace(model.training, outliers=count))


def _outliers(model: Model, record: Data, kept: Data) -> Mask:
    """Return the outputs that the model, which is shown only those `kept`, is far from."""
    one_step = model.training is not None and model.training.focus == "prediction"
    response = model.respond(kept, 1 if one_step else None, None).outputs
    modelled = np.full(record.y.shape, np.nan)
    modelled[:, model.signature.outputs.positions_in(record.output_channels, "output")] = response
    found = np.isnan(kept.y) & ~np.isnan(record.y)
    for own, measured, fitted in zip(found.T, record.y.T, modelled.T, strict=True):
        # Where the model says nothing, as after a divergence, the last verdict stands.
        judged = ~np.isnan(measured - fitted)
        if judged.sum() > _WINDOW:
            own[judged] = _far(measured[judged], fitted[judged], own[judged])
    return found


def _far(measured: Array, fitted: Array, before: Mask) -> Mask:
    error = np.abs(from_running_median(measured - fitted, _WINDOW))
    spread = usual_size(measured - np.median(measured)) or float(np.std(fitted))
    size = max(usual_size(error[~before]), _NEGLIGIBLE * spread)
    # A sharp edge that the model misses has a large error too, but lies between its neighbours.
    sticks_out = np.abs(from_running_median(measured, _WINDOW)) > 0.5 * error
    # The lower bar for staying aside keeps a borderline sample from going in and out for ever.
    suspect = error > np.where(before, 0.8, 1.0) * _SUSPECT * size
    # A long burst is its own running median. One that is wild as a signal too is no slow misfit.
    is_code = wild(np.column_stack([measured, measured - fitted])).all(axis=1)
    return (suspect & sticks_out) | (error > _WILD * size) | is_code


def estimator[**Arguments, Fitted: Model](
    estimate: Callable[Arguments, Fitted],
) -> Callable[Arguments, Fitted]:
    """Run `estimate(data, ..., loss="squared")` on one BLAS thread, and give `loss` its meaning.

    The estimator declares that keyword and ignores it.
    """
    fit: Callable[..., Fitted] = estimate

    @wraps(estimate)
    @public
    def run(data: Records, *orders: Any, loss: Loss = "squared", **options: Any) -> Fitted:
        one_of("loss", loss, ("squared", "robust"))
        if loss == "squared":
            return fit(data, *orders, **options)
        return fit_robustly(lambda kept: fit(kept, *orders, **options), as_records(data))

    return run  # type: ignore[return-value]


def separate_orders[**Arguments, Fitted: Model](
    estimate: Callable[Arguments, Fitted],
) -> Callable[Arguments, Fitted]:
    """Refuse all orders in one list, as MATLAB takes them, with the call to write instead."""

    @wraps(estimate)
    def run(data: Records, *orders: Any, **options: Any) -> Fitted:
        given, record = np.array(orders[0] if len(orders) == 1 else (), object), as_records(data)[0]
        others = options.keys() & {"nb", "nc", "nf", "back", "input_lags"}
        by_output = not record.inputs and given.shape == (len(record.outputs),)
        if given.ndim == 1 and len(given) > 1 and not (others or by_output):
            call = f"{estimate.__name__}(data, {', '.join(map(str, given))})"
            raise SettingError(f"The orders are separate arguments, not one list. Write {call}.")
        return estimate(data, *orders, **options)  # type: ignore[arg-type]

    return run  # type: ignore[return-value]
