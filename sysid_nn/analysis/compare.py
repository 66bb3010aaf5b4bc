"""`compare` and `criteria`: models against measured outputs, by percent fit or by likelihood."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pandas as pd

from sysid_nn.base.arrays import Array, Mask, complete_rows, delayed
from sysid_nn.base.formatting import Printable, by_name
from sysid_nn.core.model import Model, Response
from sysid_nn.data.experiments import Records, aligned, as_records, unbroken
from sysid_nn.data.faults import harmful_spikes
from sysid_nn.data.record import Channels, Data
from sysid_nn.errors import DataError, SettingError, plain_options, whole_number
from sysid_nn.fit.score import Score
from sysid_nn.metrics import fit_percent, information, rmse, significant

if TYPE_CHECKING:
    from matplotlib.figure import Figure

type Models = Model | Sequence[Model] | Mapping[str, Model]
# By how much rounding can move a triple integrator's poles.
_ROUNDING = 2e-5


@dataclass(frozen=True, eq=False, repr=False)
class Comparison(Printable):
    """Scores with a row a model and a column an output, and the signals behind them.

    `measured` and each of `responses` are (N, ny), experiments end to end, and `scored` marks the
    rows that count. `diverged` gives the sample at which a model blew up. For a k-step comparison,
    `baseline` is the fit of repeating the output measured k samples before. `cautions` say which
    models are unstable, or were run beyond the range that they were fitted to.
    """

    fit: pd.DataFrame
    rmse: pd.DataFrame
    time: Array
    measured: Array
    scored: Mask
    responses: dict[str, Array]
    diverged: dict[str, int]
    baseline: pd.Series[float] | None
    channels: Channels
    method: str
    time_label: str
    cautions: tuple[str, ...]

    @property
    def ranking(self) -> list[str]:
        """The models' names, best mean fit first."""
        return list(self.fit.mean(axis=1).sort_values(ascending=False, kind="stable").index)

    def plot(self, *, errors: bool = False) -> Figure:
        """Plot the measured outputs with each model's, and the `errors` below them if asked."""
        from sysid_nn.plots.signals import Curve, plot_comparison

        curves = [
            Curve(outputs, [f"{name}: {self._shown(name, fit)}" for fit in self._fits(name)])
            for name, outputs in self.responses.items()
        ]
        title = self.method.replace("; ", "\n")
        return plot_comparison(
            self.time,
            self.measured,
            curves,
            self.channels.labels,
            title,
            errors,
            self.time_label,
            self.scored,
        )

    def table(self) -> pd.DataFrame:
        """Return the fits as text, best first."""
        rows = {name: [self._shown(name, fit) for fit in self._fits(name)] for name in self.ranking}
        if self.baseline is not None:
            rows["(repeat the last output)"] = [self._shown("", fit) for fit in self.baseline]
        return pd.DataFrame(list(rows.values()), list(rows), self.fit.columns)

    def _notes(self) -> list[str]:
        """Return the cautions, and point out spikes that the best model does not have too."""
        best = self.responses[self.ranking[0]]
        count = harmful_spikes(np.nan_to_num(best), self.measured)[self.scored].sum()
        remedy = "If they are faults, use data.despike(), or --despike in a command."
        spikes = [f"{count} spike(s) in the outputs lower the fits. {remedy}"] if count else []
        return [*self.cautions, *spikes]

    def _fits(self, name: str) -> Array:
        return np.asarray(self.fit.loc[name])

    def _shown(self, name: str, fit: float) -> str:
        if name in self.diverged:
            return f"diverged at sample {self.diverged[name]}"
        return "undefined" if np.isnan(fit) else f"{fit:.2f}%" if fit > -1e5 else f"{fit:.2g}%"

    def _parts(self) -> list[Any]:
        return [self.method, self.table(), *self._notes()]


@plain_options
def compare(
    data: Records, models: Models, horizon: int | None = None, warmup: int | None = None
) -> Comparison:
    """Score models by `100 (1 - |y - y_hat| / |y - mean(y)|)` on each output.

    They run free, or predict `horizon` samples ahead. With `warmup=n` only the first n outputs of
    each segment set the initial state, and they are not scored. Experiments are pooled.

    >>> from sysid_nn import datasets, oe
    >>> est, val = datasets.mr_damper().split(2000)
    >>> compare(val, {"linear": oe(est, 4, 2)}).fit.shape
    (1, 1)
    """
    records, named = as_records(data), named_models(models)
    first = records[0]
    if not all(record.outputs for record in records):
        raise DataError("The data has no output to compare with. Give it a y, or use simulate.")
    if isinstance(horizon, Model):
        raise SettingError("Give several models as one list: compare(data, [first, second]).")
    if horizon is not None:
        whole_number("horizon", horizon, 1)
    pairs = aligned(records, any_dt=True)
    scored = np.concatenate([_scored_rows(u, warmup) for u, _ in pairs])
    measured = np.concatenate([y for _, y in pairs])
    if np.isnan(measured[scored]).all():
        raise DataError(
            f"None of the {len(measured)} samples is left to score after the warm-up and the "
            "missing ones. Shorten the warm-up, or use a longer record."
        )
    runs = {name: _run(model, records, horizon, warmup) for name, model in named.items()}
    responses = {name: run.outputs for name, run in runs.items()}
    diverged = {name: run.diverged_at for name, run in runs.items() if run.diverged_at is not None}
    covered = np.array([run.covered for run in runs.values()])
    kept = np.asarray(covered.any(axis=0))
    channels = _subset(first.output_channels, kept)
    target = measured[scored]

    def frame(scores: list[Array], if_diverged: float) -> pd.DataFrame:
        table = np.array(scores)
        table[[name in diverged for name in named]] = if_diverged
        return pd.DataFrame(np.where(covered, table, np.nan)[:, kept], list(named), channels.names)

    baseline = None
    if horizon is not None:
        repeated = np.concatenate([delayed(y, horizon) for _, y in pairs])[scored]
        fits = fit_percent(np.where(np.isnan(repeated), np.nan, target), repeated)
        baseline = pd.Series(fits[kept], channels.names)
    steps = np.repeat([record.dt for record in records], list(map(len, records)))
    return Comparison(
        fit=frame([fit_percent(target, y[scored]) for y in responses.values()], -np.inf),
        rmse=frame([rmse(target, y[scored]) for y in responses.values()], np.inf),
        time=first.start + steps.cumsum() - first.dt,
        measured=measured[:, kept],
        scored=scored,
        responses={name: y[:, kept] for name, y in responses.items()},
        diverged=diverged,
        baseline=baseline,
        channels=channels,
        time_label=first.time_label,
        cautions=tuple(_cautions(named, records, runs)),
        method=_method(int(scored.sum()), len(records), horizon, warmup),
    )


def named_models(models: Models) -> dict[str, Model]:
    """Return one model, a list or a dict as a dict; twins in a list are numbered."""
    return by_name(
        models,
        Model,
        "Give a model, a list of models or a dict of them, after the data. A python-control "
        "system needs sn.from_control first.",
    )


def _cautions(
    models: Mapping[str, Model], records: list[Data], runs: Mapping[str, _Run]
) -> Iterator[str]:
    for name, model in models.items():
        if runs[name].is_held_at_rest:
            yield (
                f"{name} was started at rest: its fitted initial states would only have traced a "
                "disturbance, and the model explains no more than the outputs' own past does."
            )
        if guessing := model._guessing_on(records):
            yield f"{name}: {guessing}"
        if (radius := model._radius(records[0].dt)) > 1 + _ROUNDING:
            yield (
                f"{name} is unstable at its operating point: a deviation doubles every "
                f"{np.log(2) / np.log(radius):.3g} samples, which a fitted initial state can hide."
            )


class _Run(NamedTuple):
    """A model's response to all records, in the data's columns, and which of those it `covered`."""

    outputs: Array
    covered: Mask
    diverged_at: int | None
    is_held_at_rest: bool


def _run(model: Model, records: list[Data], horizon: int | None, warmup: int | None) -> _Run:
    columns = model.signature.outputs.positions_in(records[0].output_channels, "output")
    responses = [model.respond(record, horizon, warmup) for record in records]
    is_held = horizon is None and warmup is None and _buys_fit(model, records, responses)
    if is_held:
        responses = [model.respond(record, None, 0) for record in records]
    firsts, width = np.cumsum([0, *map(len, records)]), len(records[0].outputs)
    blow_ups = (
        int(first + response.diverged_at)
        for first, response in zip(firsts, responses, strict=False)
        if response.diverged_at is not None
    )
    outputs = np.full((firsts[-1], width), np.nan)
    outputs[:, columns] = np.concatenate([response.outputs for response in responses])
    return _Run(outputs, np.isin(np.arange(width), columns), next(blow_ups, None), is_held)


@np.errstate(all="ignore")
def _buys_fit(model: Model, records: list[Data], responses: list[Response]) -> bool:
    """Return whether many initial states stand in for a disturbance.

    They then do more than the inputs do, and the outputs' own past would have told as much.
    """
    scaled, scale = list(map(model.signature.scaled, records)), model.signature.y_scale
    spans = [(k, rows) for k, (u, _) in enumerate(scaled) for rows in unbroken(u)]
    if len(spans) < 2 or not model.inputs:
        return False
    fitted = scale.apply(np.concatenate([own.outputs for own in responses]))
    rested = scale.apply(np.concatenate([model.respond(r, None, 0).outputs for r in records]))
    if not np.nansum((fitted - rested) ** 2) > np.nansum((rested - np.nanmean(rested, 0)) ** 2):
        return False
    targets = [scaled[k][1][rows] for k, rows in spans]
    outputs = [scale.apply(responses[k].outputs[rows]) for k, rows in spans]

    def surprises(errors: Iterable[Array]) -> Score:
        # A disturbance is as free at the start as a state is.
        return Score(np.concatenate([own[2:] for own in Score(*errors).whitened().blocks]))

    gain = surprises(map(np.subtract, outputs, targets, strict=True)).gain_over(
        surprises(targets), 1.0
    )
    # Against errors that last, a free state gains a few times what it does against white ones.
    freedom = 3 * len(spans) * model._order(records[0].dt)
    return bool(np.isfinite(gain)) and not significant(gain, freedom)


def _scored_rows(u: Array, warmup: int | None) -> Mask:
    scored = np.zeros(len(u), dtype=bool)
    for rows in unbroken(u):
        scored[rows][0 if warmup is None else whole_number("warmup", warmup) :] = True
    return scored


def _subset(channels: Channels, kept: Mask) -> Channels:
    names, units = (
        tuple(np.array(texts)[kept].tolist()) for texts in (channels.names, channels.units)
    )
    return Channels(names, units, channels.named)


def _method(n_scored: int, n_records: int, horizon: int | None, warmup: int | None) -> str:
    run = "free-run simulation" if horizon is None else f"{horizon}-step prediction"
    records = f" in {n_records} experiments" if n_records > 1 else ""
    start = "initial state fitted on the whole record"
    if warmup is not None:
        start = f"initial state from {warmup} warm-up sample(s)" if warmup else "started at rest"
    return f"Percent fit of {run} on {n_scored} samples{records}; {start}"


class _WholeTable(pd.DataFrame):
    """A data frame that prints all its columns, however narrow the terminal."""

    @property
    def _constructor(self) -> type[_WholeTable]:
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
        order = model._order(records[0].dt)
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
