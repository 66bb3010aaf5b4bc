"""`procest`: a gain, time constants and a dead time."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from sysid_nn.data.experiments import Records
from sysid_nn.errors import SettingError
from sysid_nn.estimator import Loss, estimator
from sysid_nn.linear.continuous import ProcessModel
from sysid_nn.linear.forms import Process
from sysid_nn.linear.paths import Bounds, checked_bounds, fit_paths


@estimator
def procest(
    data: Records,
    structure: str = "P1D",
    *,
    bounds: Bounds | None = None,
    before: Any = None,
    offset: bool = True,
    max_iterations: int = 100,
    loss: Loss = "squared",
) -> ProcessModel:
    """Fit a process model, such as `Kp exp(-Td s) / (1 + Tp1 s)`, by simulation error.

    `structure` is P, the number of poles (0 to 3), then any of D (dead time, not limited to whole
    samples), I (integrator), U (underdamped) and Z (zero). `bounds` maps names to (lower, upper),
    with None for no limit; equal bounds fix a value.

    The plant is taken to start at rest, unless the data shows otherwise. `before` is the inputs'
    level before the record. By default it is the first sample's, or 0 if the inputs never change.

    >>> from sysid_nn import Data, idproc
    >>> plant = idproc("P1D", Kp=2, Tp1=8, Td=2.5)
    >>> model = procest(plant.simulate_noisy(Data(u=[0] + [1] * 50), 0.0), "P1D")
    >>> model.parameters.round(4)
    array([2. , 8. , 2.5])
    """
    form, limits = Process(structure), checked_bounds(bounds)
    if not form.has_delay:
        if "Td" in limits:
            raise SettingError(f"bounds names 'Td', but {form.kind} has no dead time. Add a D.")
        limits["Td"] = (0.0, 0.0)
    fields = fit_paths(data, form, limits, before, offset, max_iterations)
    model = ProcessModel(structure=form.kind, **fields)
    bounded = any(name.startswith("Tp") for name in limits)
    return model if bounded or form.underdamped else _slowest_first(model)


def _slowest_first(model: ProcessModel) -> ProcessModel:
    """Sort each path's time constants, which the fit may leave in any order."""
    lags = slice(1, 1 + model.form.n_poles)
    order = np.broadcast_to(np.arange(model.values.shape[2]), model.values.shape).copy()
    order[..., lags] = 1 + np.argsort(-model.values[..., lags], axis=2)
    numbers = np.cumsum(model.free).reshape(order.shape) - 1
    source = np.take_along_axis(numbers, order, axis=2)[model.free]
    covariance = np.asarray(model.covariance)[np.ix_(source, source)]
    return replace(model, values=np.take_along_axis(model.values, order, 2), covariance=covariance)
