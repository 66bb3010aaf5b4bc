"""One candidate on one fold: fitted, checked on new input, and scored. Runs in a worker."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from sysid_nn.arrays import Array
from sysid_nn.data.record import Data
from sysid_nn.model import Model
from sysid_nn.progress import no_progress_bars
from sysid_nn.search.folds import Fold
from sysid_nn.search.probe import Probe
from sysid_nn.search.recipe import Recipe
from sysid_nn.validation.compare import compare


@dataclass(frozen=True, eq=False)
class Scoring:
    """How data is run: free (`horizon` None) or k steps ahead, after a warm-up.

    Errors are in units of each output's `spread`.
    """

    horizon: int | None
    warmup: int | None
    spread: Array

    def __str__(self) -> str:
        return "free-run simulation" if self.horizon is None else f"{self.horizon}-step prediction"

    def errors(self, model: Model, records: Sequence[Data]) -> Array:
        """Return model minus measurement: NaN where nothing is scored, inf if it diverged."""
        result = compare(records, model, self.horizon, self.warmup)
        (response,) = result.responses.values()
        errors = np.where(np.isnan(response), np.inf, response) - result.measured
        return np.where(result.scored[:, None], errors / self.spread, np.nan)


def size_of(errors: Array) -> float:
    """Return the mean over outputs of the RMS error."""
    counts = np.maximum(np.sum(~np.isnan(errors), axis=0), 1)
    return float(np.mean(np.sqrt(np.nansum(errors**2, axis=0) / counts)))


class Trial(NamedTuple):
    """A fitted candidate: its held-out `errors`, the size of those that it was fitted to, and its
    scaled `response` to the probe. The last two are taken for a net only.
    """

    model: Model
    errors: Array
    misfit: float
    response: Array


def run_trial(recipe: Recipe, fold: Fold, scoring: Scoring, probe: Probe | None) -> Trial | str:
    """Fit a candidate, and score it on what the fold holds out; or return why it is out."""
    nothing: Array = np.zeros((0, len(scoring.spread)))
    misfit, response = np.nan, nothing
    try:
        with no_progress_bars():
            model = recipe.fit(fold.training)
        if recipe.is_nonlinear:
            misfit = _misfit(recipe, model, fold.training, scoring)
        if recipe.complexity == 1 and probe is not None and growth(model, fold.training) > 1:
            return "is unstable"
        if recipe.is_nonlinear and probe is not None:
            if not probe.allows(response := probe.response(model)):
                return "blew up on new input"
            response = response / scoring.spread
        errors = scoring.errors(model, fold.held_out) if fold.held_out else nothing
    except Exception as error:  # One candidate's fault must not end the search.
        return f"failed: {error}"
    if np.isinf(errors).any() or np.isinf(misfit):
        return "diverged"
    return Trial(model, errors, misfit, response)


def growth(linear: Model, records: Sequence[Data]) -> float:
    """Return the logarithm of what a linear model's slowest mode grows by over a record."""
    radius = linear._radius(records[0].dt)
    return float(max(map(len, records)) * np.log(radius + 1e-9))


def _misfit(recipe: Recipe, model: Model, records: Sequence[Data], scoring: Scoring) -> float:
    """Return a net's free-run error on its own data; all are level where that says nothing."""
    if scoring.horizon is not None or model.training is None:
        return 1.0
    if recipe.options.get("integrating"):  # Its training error is that of the increments.
        return size_of(replace(scoring, warmup=None).errors(model, records))
    return float(np.mean(model.training.rmse / scoring.spread))
