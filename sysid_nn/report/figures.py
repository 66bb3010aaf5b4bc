"""The report's own figures, and how any figure gets into the page."""

from __future__ import annotations

import base64
import io
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from sysid_nn.analysis.compare import Comparison
from sysid_nn.base.arrays import Array, stretches
from sysid_nn.core.model import Model
from sysid_nn.data.record import Data
from sysid_nn.io.grid import origin_of

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_CLOSE_UP = 150
# Quantiles of a logged input, to which a nonlinear model is stepped.
_STEPS = (0.02, 0.25, 0.75, 0.98)


def picture(draw: Callable[[], Figure]) -> str:
    """Return a figure as a data URL: a picture can run no script, whatever its labels say."""
    import matplotlib.pyplot as plt

    with plt.ioff():
        figure, file = draw(), io.BytesIO()
    figure.savefig(file, format="png", dpi=120, pil_kwargs={"compress_level": 3})
    plt.close(figure)
    return "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()


def dated(draw: Callable[[], Figure], records: Sequence[Data]) -> Callable[[], Figure]:
    """Return a plot against time that shows dates, if it is of one log with time stamps."""
    if len(records) > 1 or (origin := origin_of(records[0])) is None:
        return draw

    def with_dates() -> Figure:
        from sysid_nn.plots import show_dates

        return show_dates(draw(), origin)

    return with_dates


def worst_stretch(result: Comparison, name: str) -> Comparison | None:
    """Return the part in which a model's error is largest; None if the whole is as short."""
    if len(result.time) < 2 * _CLOSE_UP:
        return None
    errors = (result.responses[name] - result.measured) / np.nanstd(result.measured, axis=0)
    squares = pd.Series(np.nansum(errors**2, axis=1) * result.scored)
    end = max(int(squares.rolling(_CLOSE_UP // 3, 1).sum().argmax()) + _CLOSE_UP // 3, _CLOSE_UP)
    rows = slice(end - _CLOSE_UP, end)
    return replace(
        result,
        time=result.time[rows],
        measured=result.measured[rows],
        scored=result.scored[rows],
        responses={name: result.responses[name][rows]},
        method="The legend's fit is that of the whole record",
    )


def logged_steps(model: Model, records: Sequence[Data]) -> Figure:
    """Plot steps from rest to levels that each input had, for about as long as it had them."""
    from sysid_nn.plots.signals import plot_steps

    signature, dt = model.signature, records[0].dt
    u = np.concatenate([signature.physical(record)[0] for record in records])
    spells = [
        rows.stop - rows.start
        for side in (u > model.u0, u < model.u0)
        for column in side.T
        for rows in stretches(column)
    ]
    length = max(int(np.quantile(spells or [0], 0.9)), 10)
    responses: list[dict[str, Array]] = [{} for _ in model.inputs]
    for k, own in enumerate(responses):
        for level in np.unique(np.nanquantile(u[:, k], _STEPS, method="nearest"))[::-1]:
            held = np.tile(model.u0, (length + 2, 1))
            held[2:, k] = level
            own[f"to {level:.3g}"] = model.respond(Data(u=held, dt=dt), None, 0).outputs
    titles = [
        f"{label}, from {rest:.3g}"
        for label, rest in zip(signature.inputs.labels, model.u0, strict=True)
    ]
    time = dt * np.arange(-2.0, length)
    return plot_steps(time, responses, titles, signature.outputs.labels, records[0].time_label)
