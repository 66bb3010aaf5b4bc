"""The record of how a model was estimated."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from sysid_nn.base.arrays import Array
from sysid_nn.base.immutable import Immutable, stored_as
from sysid_nn.core.disturbance import Disturbance, excerpt
from sysid_nn.errors import SettingError
from sysid_nn.metrics import fit_percent, rmse

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure

_SCORED_BY = {
    "simulation": "simulation from a fitted start",
    "prediction": "one-step prediction",
    "static": "static regression",
}


class Training(Immutable, kw_only=True, stored_type="training"):
    """How estimation went. `fit` and `rmse` are per output, for the error named by `focus`.

    `curve` has a row an iteration: the training error and the held-out or test error (or NaN),
    each as a root mean square in units of the outputs' spread. `outliers` counts the output
    samples that a robust loss set aside. `dt` is the data's, for a continuous-time model.
    """

    method: str
    focus: str
    stop: str
    samples: int
    parameters: int
    fit: Array
    rmse: Array
    iterations: int = 0
    penalty: float | None = None
    curve: Array | None = None
    outliers: int = 0
    dt: float | None = stored_as("sample_time", default=None)
    # Each run's errors in physical units, until a disturbance is asked for; or else that one.
    left: tuple[Array, ...] | Disturbance | None = stored_as("disturbance", default=None)

    @classmethod
    def scored(cls, targets: Array, runs: Sequence[Array], spread: Array, **facts: Any) -> Training:
        """Return the record for these scaled targets (NaN: not counted) and each run's errors."""
        errors = np.concatenate(runs)
        modelled = np.where(np.isfinite(errors), targets + errors, np.nan)
        return cls(
            samples=int(np.max(np.sum(~np.isnan(targets), axis=0))),
            fit=fit_percent(targets, modelled),
            rmse=rmse(targets, modelled) * spread,
            left=None if facts["focus"] == "static" else tuple(e * spread for e in excerpt(runs)),
            **facts,
        )

    @cached_property
    def disturbance(self) -> Disturbance | None:
        """The model of the errors. It is fitted when first used, as it may outlast a whole fit."""
        return Disturbance.fitted_to(self.left) if isinstance(self.left, tuple) else self.left

    def _to_stored(self) -> dict[str, Any]:
        return super()._to_stored() | {"disturbance": self.disturbance}

    @property
    def history(self) -> pd.DataFrame:
        """The training and the held-out or test error at each iteration."""
        import pandas as pd

        return pd.DataFrame(self.curve, columns=["train", "test"]).rename_axis("iteration")

    def plot(self) -> Figure:
        """Plot the errors against the iteration."""
        from sysid_nn.plots.diagnostics import plot_errors

        if self.curve is None:
            raise SettingError(f"There are no iterations to plot ({self.method}; {self.stop}).")
        return plot_errors(*self.curve.T)

    def summary(self, outputs: Sequence[str]) -> list[str]:
        """Return the lines that end a printed model."""
        fits = ", ".join(f"{name} {fit:.2f}%" for name, fit in zip(outputs, self.fit, strict=True))
        facts = [self.method, f"{self.parameters} parameters"]
        facts += [f"penalty {self.penalty:.3g}"] if self.penalty else []
        facts += [f"{self.iterations} iterations"] if self.iterations else []
        facts += [f"{self.outliers} outliers set aside"] if self.outliers else []
        return [
            f"Fit to {self.samples} estimation samples, by {_SCORED_BY[self.focus]}: {fits}",
            f"Training: {', '.join(facts)}; {self.stop}",
            *([self.disturbance.describe(outputs)] if self.disturbance else []),
        ]
