"""`write_report`: one HTML file that shows how far some models can be trusted."""

from __future__ import annotations

import base64
import io
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

import jinja2
import pandas as pd

from sysid_nn import __version__
from sysid_nn.analysis.compare import Models, compare, named_models
from sysid_nn.base.files import FilePath, write_file
from sysid_nn.core.model import Model
from sysid_nn.data.experiments import Records, as_records
from sysid_nn.data.record import Data
from sysid_nn.errors import plain_options
from sysid_nn.report import sections

if TYPE_CHECKING:
    from matplotlib.figure import Figure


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
    page = templates.get_template("page.html").render(
        version=__version__,
        signature=models[leader].signature,
        verdict=search.verdict if search else sections.verdict(result),
        result=result,
        comparison_plot=lambda: result.plot(errors=True),
        records=sections.records(estimation, validation),
        horizons=sections.horizons(validation, models, warmup),
        residuals=sections.residuals(validation, models, leader),
        responses=sections.responses(final),
        final=final,
        coverage=sections.coverage(models[leader], validation),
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
