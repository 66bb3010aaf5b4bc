"""`criteria`: FPE, AIC and BIC of the errors that a model was trained on."""

import numpy as np
import pandas as pd

from sysid_nn.analysis.compare import Models, named_models
from sysid_nn.base.arrays import Array, complete_rows
from sysid_nn.base.statistics import information
from sysid_nn.core.model import Model
from sysid_nn.data.experiments import Records, as_records, unbroken
from sysid_nn.data.record import Data
from sysid_nn.errors import DataError, SettingError


class _WholeTable(pd.DataFrame):
    """A data frame that prints all its columns, however narrow the terminal."""

    @property
    def _constructor(self) -> type["_WholeTable"]:
        return _WholeTable

    def __repr__(self) -> str:
        return self.to_string()


def criteria(data: Records, models: Models) -> pd.DataFrame:
    """Return a row of criteria for each model, on its estimation data; lower is better.

    With `V = det(E'E / N)` for the errors that a model was trained on, and d its parameters and
    initial states, `FPE = V (1 + d/N) / (1 - d/N)`, `AIC = N ln V + 2d + N (ny ln 2pi + 1)` and
    `BIC = AIC - 2d + d ln N`. A model that diverges gets infinity. Simulation errors are larger
    than prediction errors, so mind each row's "focus".

    >>> from sysid_nn import arx, datasets
    >>> data = datasets.mr_damper()
    >>> criteria(data, [arx(data, 1, 1), arx(data, 2, 4)])["BIC"].idxmin()
    'ARX [2 4 1]'
    """
    records, named, rows = as_records(data), named_models(models), {}
    if len({frozenset(model.outputs) for model in named.values()}) > 1:
        raise SettingError("These models have different outputs. Rate each kind separately.")
    for name, model in named.items():
        if model.training is None:
            raise SettingError(f"{name} was not estimated, so it has no criteria. Use compare.")
        inputs, tables, diverged = trained_errors(records, model)
        errors = np.concatenate(tables)
        errors = errors[complete_rows(errors)]
        if not (len(errors) or diverged):
            raise DataError("No sample has all its inputs and outputs. Use another record.")
        order = len(model._system(records[0].dt).rest)
        states = sum(min(order, part.stop - part.start) for u in inputs for part in unbroken(u))
        count, size = max(len(errors), 1), model.training.parameters
        log_loss = np.inf if diverged else np.linalg.slogdet(errors.T @ errors / count)[1]
        log_loss += 2 * np.log(model.signature.y_scale.spread).sum()
        rated = information(log_loss, count, size + states, len(model.outputs))
        counts = {"samples": count, "parameters": size, "states": states}
        rows[name] = {"focus": model.training.focus} | counts | rated
    return _WholeTable(pd.DataFrame.from_dict(rows, orient="index"))


def trained_errors(records: list[Data], model: Model) -> tuple[list[Array], list[Array], bool]:
    """Return each record's scaled inputs and errors, and whether the model diverged."""
    if not all(record.outputs for record in records):
        raise DataError("The data has no output, so the model has no errors on it. Give it a y.")
    errors: list[Array] = []
    inputs, diverged = [], False
    for record in records:
        u, y = model.signature.scaled(record)
        response = model.respond(record, trained_horizon(model), None)
        inputs.append(u)
        errors.append(y - model.signature.y_scale.apply(response.outputs))
        diverged |= response.diverged_at is not None
    return inputs, errors, diverged


def trained_horizon(model: Model) -> int | None:
    return None if model.focus == "simulation" else 1
