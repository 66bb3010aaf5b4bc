"""`write_report`: one HTML file that shows how far some models can be trusted."""

from __future__ import annotations

import datetime
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

import jinja2
import numpy as np
import pandas as pd

from sysid_nn import __version__
from sysid_nn.analysis.compare import Comparison, Models, compare, named_models
from sysid_nn.analysis.inspection import inspect
from sysid_nn.analysis.resid import resid
from sysid_nn.analysis.responses import bode, pzmap, step
from sysid_nn.base.files import FilePath, write_file
from sysid_nn.core.model import Model
from sysid_nn.data.experiments import Records, as_records, matched
from sysid_nn.data.record import Data, levels_of
from sysid_nn.errors import SettingError, SysidError, plain_options
from sysid_nn.linear.model import LinearModel
from sysid_nn.report.figures import dated, logged_steps, picture, worst_stretch

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_HORIZONS = (1, 5, 20)
_MOST_RECORDS_SHOWN = 3
_FORECAST = 50


class SearchSummary(NamedTuple):
    """What a search adds to a report."""

    status: str
    doubts: Sequence[str]
    verdict: Sequence[str]
    final: Mapping[str, Model]
    table: pd.DataFrame
    code: str


class Subject(NamedTuple):
    """What a report is about: models, their data, and how they are scored."""

    validation: list[Data]
    models: dict[str, Model]
    estimation: list[Data]
    horizon: int | None
    warmup: int | None


@plain_options
def write_report(
    path: FilePath,
    data: Records,
    models: Models,
    *,
    estimation: Records | None = None,
    horizon: int | None = None,
    warmup: int | None = None,
    tolerance: Any = None,
) -> None:
    """Write the validation report of any models on `data`, scored as `compare` does.

    Given the `estimation` data too, it shows that as well. `tolerance` is the RMS error that you
    can accept: a number, a list, or a dict by output.
    """
    trained_on = [] if estimation is None else as_records(estimation)
    subject = Subject(as_records(data), named_models(models), trained_on, horizon, warmup)
    write_page(path, subject, tolerance, None)


def write_page(
    path: FilePath, subject: Subject, tolerance: Any, search: SearchSummary | None
) -> None:
    """Write the page. Every piece of text is escaped by the template."""
    validation, models, estimation, horizon, warmup = subject
    result = compare(validation, models, horizon, warmup)
    leader = next(iter(models)) if search else result.ranking[0]
    result = replace(result, responses={leader: result.responses[leader]} | result.responses)
    final, worst = dict(search.final) if search else models, worst_stretch(result, leader)
    is_nonlinear = not isinstance(final[leader], LinearModel) and final[leader].inputs
    templates = jinja2.Environment(loader=jinja2.PackageLoader(__package__, "."), autoescape=True)
    templates.filters["picture"] = picture
    page = templates.get_template("page.html").render(
        version=__version__,
        today=datetime.date.today().isoformat(),
        sources=[s for s in dict.fromkeys(r.source for r in (*estimation, *validation)) if s],
        signature=models[leader].signature,
        leader=leader,
        verdict=search.verdict if search else _verdict(result),
        errors=list(_errors(result, leader, tolerance)),
        result=result,
        comparison_plot=dated(lambda: result.plot(errors=True), validation),
        close_up=worst and dated(lambda: worst.plot(errors=True), validation),
        forecast=_forecast(models[leader], validation[-1], horizon),
        records=_records(estimation, validation),
        horizons=_horizons(validation, models, warmup),
        residuals=_residuals(validation, models, leader),
        steps=is_nonlinear and (lambda: logged_steps(final[leader], estimation or validation)),
        responses=_responses(final),
        final=final,
        coverage=_coverage(models[leader], validation),
        search=search,
    )
    write_file(path, page)


def _errors(result: Comparison, name: str, tolerance: Any) -> Iterator[tuple[str, bool]]:
    """Yield a sentence on each output's RMS error, and whether that is over its tolerance."""
    channels = result.channels
    is_one = isinstance(tolerance, int | float)
    limits = levels_of("tolerance", [tolerance] * len(channels) if is_one else tolerance, channels)
    if (limits <= 0).any():
        raise SettingError("tolerance must be above zero. Give it in the outputs' units.")
    rows = zip(
        channels.names, channels.units, np.asarray(result.rmse.loc[name]), limits, strict=True
    )
    for output, unit, error, limit in rows:
        if not np.isnan(error):
            side = "over" if error > limit else "within"
            beside = f", {side} your tolerance of {limit:g} {unit}".rstrip() * bool(limit > 0)
            yield (
                f"The RMS error of {output} is {error:.3g} {unit}".rstrip() + f"{beside}.",
                error > limit,
            )


def _forecast(
    model: Model, record: Data, horizon: int | None
) -> tuple[str, Callable[[], Figure]] | None:
    """Return the summary and the plot of a forecast of a record's end, if one can be made."""
    with suppress(SysidError), warnings.catch_warnings(action="ignore"):
        now = len(record) - min(max(horizon or 0, _FORECAST), len(record) // 4)
        made = model.forecast(record[:now], record[now:])
        return str(made).replace("\n", "; "), dated(made.plot, [record])
    return None


def _verdict(result: Comparison) -> list[str]:
    """Return the opening sentences for models that the user fitted."""
    best = result.ranking[0]
    fits = ", ".join(f"{output} {fit}" for output, fit in result.table().loc[best].items())
    diverged = [f"{name} diverged at sample {at}." for name, at in result.diverged.items()]
    return [f"The best fit on this data is that of {best}: {fits}.", *diverged]


def _records(
    estimation: list[Data], validation: list[Data]
) -> Iterator[tuple[str, list[str], Any, Callable[[], Figure]]]:
    """Yield a title, the notes, the inspection and the plot of each record, or of the first few."""
    # Parts of one log all carry its notes.
    told: set[str] = set()
    for role, listed in (("Estimation", estimation), ("Validation", validation)):
        for k, record in enumerate(listed[:_MOST_RECORDS_SHOWN], start=1):
            yield (
                f"{role} data" + f", experiment {k} of {len(listed)}" * (len(listed) > 1),
                [note for note in record.notes if note not in told],
                inspection := inspect(record),
                dated(inspection.plot, [record]),
            )
            told.update(record.notes)


def _horizons(data: list[Data], models: Mapping[str, Model], warmup: int | None) -> pd.DataFrame:
    """Return the fits as text, with a column for each horizon and then the free run."""
    longest = max(map(len, data))
    columns: dict[str, Any] = {}
    for horizon in (*(k for k in _HORIZONS if 2 * k < longest), None):
        table = compare(data, models, horizon, warmup).table()
        title = "free run" if horizon is None else f"{horizon}-step"
        columns |= {
            f"{output}, " * (table.shape[1] > 1) + title: fits for output, fits in table.items()
        }
    return pd.DataFrame(columns).reindex([*models, "(repeat the last output)"]).fillna("")


def _residuals(
    data: list[Data], models: Mapping[str, Model], leader: str
) -> Iterator[tuple[str, str, Any]]:
    """Yield each model's name, the verdict of its residual tests, and the leader's plot."""
    for name, model in models.items():
        try:
            tests = resid(data, model)
        except SysidError as error:
            yield name, f"Not tested. {error}", None
        else:
            yield name, tests.verdict, tests.plot if name == leader else None


def _responses(models: Mapping[str, Model]) -> dict[str, Any]:
    """Return the plots of the linear models, and of nonlinear ones about their operating point."""
    linear: dict[str, Model] = {}
    for name, model in models.items():
        try:
            linear[name if isinstance(model, LinearModel) else f"{name}, linearised"] = (
                model.linearize()
            )
        except SysidError:  # It has no equilibrium, and so no linear response to show.
            continue
    linear = {name: model for name, model in linear.items() if model.inputs}
    if not linear:
        return {}
    first = next(iter(linear.values()))
    linear = {
        n: m for n, m in linear.items() if (m.inputs, m.outputs) == (first.inputs, first.outputs)
    }
    # A linearised step is of unit size, which may be far beyond what the plant ever does.
    stepped = {name: model for name, model in linear.items() if name in models}
    plots = {"Step response": step(stepped).plot} if stepped else {}
    plots["Bode plot"] = bode(linear).plot
    # The dozens of poles or zeros of an ensemble or a FIR model would hide the few that matter.
    small = {n: m for n, m in linear.items() if m.dt == first.dt and m.to_control().nstates <= 24}
    return plots | ({"Poles and zeros": pzmap(small).plot} if small else {})


def _coverage(model: Model, validation: list[Data]) -> pd.DataFrame | None:
    """Return each channel's range in estimation, and where the validation data leaves it."""
    signature, rows = model.signature, {}
    if signature.seen is None:
        return None
    tables = (matched(record, signature.inputs, signature.outputs, 0) for record in validation)
    new = np.concatenate(list(map(np.hstack, tables)))
    labels = signature.inputs.labels + signature.outputs.labels
    for label, low, high, tried in zip(labels, *signature.seen, new.T, strict=True):
        outside = np.flatnonzero((tried < low) | (tried > high))
        rows[label] = {
            "estimation": f"{low:.4g} to {high:.4g}",
            "validation": f"{np.fmin.reduce(tried):.4g} to {np.fmax.reduce(tried):.4g}",
            "outside": f"{len(outside)} of {len(tried)} samples, from sample {outside[0]}"
            if len(outside)
            else "never",
        }
    return pd.DataFrame.from_dict(rows, orient="index")
