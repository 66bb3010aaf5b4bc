"""`write_report`: one HTML file that shows how far some models can be trusted."""

from __future__ import annotations

import base64
import io
from collections.abc import Callable, Iterator, Mapping, Sequence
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
from sysid_nn.data.record import Data
from sysid_nn.errors import SysidError, plain_options
from sysid_nn.linear.model import LinearModel

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_HORIZONS = (1, 5, 20)
_MOST_RECORDS_SHOWN = 3


class SearchSummary(NamedTuple):
    """What a search adds to a report."""

    verdict: Sequence[str]
    final: Mapping[str, Model]
    table: pd.DataFrame
    code: str


@plain_options
def write_report(
    path: FilePath,
    data: Records,
    models: Models,
    *,
    estimation: Records | None = None,
    horizon: int | None = None,
    warmup: int | None = None,
) -> None:
    """Write the validation report of any models on `data`, scored as `compare` does.

    Given the `estimation` data too, it shows that as well.
    """
    trained_on = [] if estimation is None else as_records(estimation)
    write_page(path, as_records(data), named_models(models), trained_on, horizon, warmup, None)


def write_page(
    path: FilePath,
    validation: list[Data],
    models: dict[str, Model],
    estimation: list[Data],
    horizon: int | None,
    warmup: int | None,
    search: SearchSummary | None,
) -> None:
    """Write the page. Every piece of text is escaped by the template."""
    result = compare(validation, models, horizon, warmup)
    final = dict(search.final) if search else models
    leader = next(iter(models)) if search else result.ranking[0]
    templates = jinja2.Environment(loader=jinja2.PackageLoader(__package__, "."), autoescape=True)
    templates.filters["picture"] = _picture
    page = templates.get_template("report.html").render(
        version=__version__,
        signature=models[leader].signature,
        verdict=search.verdict if search else _verdict(result),
        result=result,
        comparison_plot=lambda: result.plot(errors=True),
        records=_records(estimation, validation),
        horizons=_horizons(validation, models, warmup),
        residuals=_residuals(validation, models, leader),
        responses=_responses(final),
        final=final,
        coverage=_coverage(models[leader], validation),
        search=search,
    )
    write_file(path, page)


def _picture(draw: Callable[[], Figure]) -> str:
    """Return a figure as a data URL: a picture can run no script, whatever its labels say."""
    import matplotlib.pyplot as plt

    with plt.ioff():
        figure, file = draw(), io.BytesIO()
    figure.savefig(file, format="png", dpi=120, pil_kwargs={"compress_level": 3})
    plt.close(figure)
    return "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()


def _verdict(result: Comparison) -> list[str]:
    """Return the opening sentences for models that the user fitted."""
    best = result.ranking[0]
    fits = ", ".join(f"{output} {fit}" for output, fit in result.table().loc[best].items())
    diverged = [f"{name} diverged at sample {at}." for name, at in result.diverged.items()]
    return [f"The best fit on this data is that of {best}: {fits}.", *diverged]


def _records(
    estimation: list[Data], validation: list[Data]
) -> Iterator[tuple[str, list[str], Any]]:
    """Yield a title, the notes and the inspection of each record, or of the first few of many."""
    # Parts of one log all carry its notes.
    told: set[str] = set()
    for role, listed in (("Estimation", estimation), ("Validation", validation)):
        for k, record in enumerate(listed[:_MOST_RECORDS_SHOWN], start=1):
            yield (
                f"{role} data" + f", experiment {k} of {len(listed)}" * (len(listed) > 1),
                [note for note in record.notes if note not in told],
                inspect(record),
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
    plots = {"Step response": step(linear).plot, "Bode plot": bode(linear).plot}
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
