"""The errors that a model was trained on, on any data."""

import numpy as np

from sysid_nn.arrays import Array, complete_rows
from sysid_nn.data.record import Data
from sysid_nn.errors import DataError
from sysid_nn.model import Model

_PROBE = 60


def trained_errors(records: list[Data], model: Model) -> tuple[list[Array], list[Array], bool]:
    """Return each record's scaled inputs and errors, and whether the model diverged."""
    if not all(record.outputs for record in records):
        raise DataError("The data has no output, so the model has no errors on it. Give it a y.")
    errors: list[Array] = []
    inputs, diverged = [], False
    for record in records:
        u, y = model.signature.scaled(record)
        response = model.respond(record, _horizon(model), None)
        inputs.append(u)
        errors.append(y - model.signature.y_scale.apply(response.outputs))
        diverged |= response.diverged_at is not None
    return inputs, errors, diverged


def memory(model: Model, dt: float) -> int:
    """Return for how many samples one measured output sways the errors; 0 for a free run."""
    signature, nudge = model.signature, np.zeros((2 * _PROBE, len(model.outputs)))
    nudge[_PROBE] = 1e-3
    u = np.tile(model.u0, (len(nudge), 1))
    still, nudged = (
        model.respond(Data(u=u, y=model.y0 + y, dt=dt), _horizon(model), 0).outputs
        for y in (0 * nudge, nudge * signature.y_scale.spread)
    )
    sway = np.abs((nudged - still) / signature.y_scale.spread)[_PROBE:].max(axis=1) / 1e-3
    return int(np.flatnonzero(sway > min(0.1, 0.5 * sway.max())).max(initial=0))


def without_aftermath(errors: Array, samples: int) -> Array:
    """Blank the `samples` errors after each gap, as they are not one-step errors.

    Fewer are blanked if that would leave less than a quarter.
    """
    rows = np.arange(len(errors))
    since = rows - np.maximum.accumulate(
        np.where(complete_rows(errors), -len(errors) - samples, rows)
    )
    samples = min(samples, int(np.quantile(since, 0.75)) - 1)
    return np.where((since <= samples)[:, None], np.nan, errors) if samples > 0 else errors


def _horizon(model: Model) -> int | None:
    return None if model.focus == "simulation" else 1
