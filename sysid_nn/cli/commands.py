"""What each command does. The library is imported only when one runs, so `--help` is quick."""

from __future__ import annotations

import io
import json
import sys
from argparse import Namespace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import sysid_nn as sn
from sysid_nn.base.files import check_not_protected, write_file
from sysid_nn.errors import SettingError

if TYPE_CHECKING:
    from matplotlib.figure import Figure

FITTED = ("oe.json", "net.json", "impulse.json")
IDENTIFIED = ("best.json", "single.json", "linear.json")


def identify(arguments: Namespace) -> int:
    """Search for the best model of a log, and validate it on data that had no say in the choice."""
    paths = [arguments.save / name for name in IDENTIFIED] if arguments.save else []
    _check_writable(arguments, *paths)
    data = _read_log(arguments.file, arguments)
    validation = arguments.validation and _read_log(arguments.validation, arguments)
    names = (
        "effort",
        "horizon",
        "closed_loop",
        "families",
        "feedthrough",
        "warmup",
        "workers",
        "seed",
    )
    tolerance = arguments.tolerance
    if tolerance and (len(tolerance) != len(data.outputs) or not min(tolerance) > 0):
        raise SettingError("--tolerance takes one number above zero for each output.")
    study = sn.identify(data, validation, **{name: getattr(arguments, name) for name in names})
    if arguments.json:
        result = {name: getattr(study, name) for name in ("status", "doubts", "verdict")}
        result |= {name: getattr(study, name).name for name in ("best", "single", "linear")}
        candidates = json.loads(study.table.reset_index().to_json(orient="records"))
        result |= _scores(study.comparison) | {"code": study.code, "candidates": candidates}
        print(json.dumps(result, indent=1))
    else:
        print(f"{data}\n\n{study}\n\nTo fit the best model again:\n\n{study.code}")
    for model, path in zip((study.best, study.single, study.linear), paths, strict=False):
        sn.save(model, _with_folder(path))
    if arguments.report:
        study.report(_with_folder(arguments.report), tolerance=tolerance)
    return int(study.status == "failed")


def fit(arguments: Namespace) -> int:
    """Fit an OE model, a sigmoid net and a GP impulse response, and compare them on unseen data."""
    from sysid_nn.select.survey import input_delays

    paths = [arguments.save / name for name in FITTED] if arguments.save else []
    _check_writable(arguments, *paths)
    data, split, loss = _read_log(arguments.file, arguments), arguments.split, arguments.loss
    if arguments.validation:
        est, val = data, _read_log(arguments.validation, arguments)
    else:
        est, val = data.split(int(split) if split.is_integer() else split)
    # The first of several coefficients is easily missed, so begin a sample early.
    delays = arguments.nk or [max(delay - 1, 1) for delay in input_delays([est])]
    na, nb, nk = arguments.na, arguments.nb, delays if len(delays) > 1 else delays[0]
    net = sn.SigmoidNet(arguments.units)
    models = [
        sn.oe(est, nb, na, nk, loss=loss),
        sn.nlarx(est, na, nb, nk, net=net, loss=loss, seed=arguments.seed),
        sn.impulseest(est, loss=loss),
    ]
    for model, path in zip(models, paths, strict=False):
        sn.save(model, _with_folder(path))
    scored_on = arguments.validation or f"the other {len(val)}"
    heading = f"{data}\n\nFitted on {len(est)} samples, and validated on {scored_on}.\n"
    _show_comparison(arguments, val, models, None, heading, est)
    return 0


def compare(arguments: Namespace) -> int:
    """Score saved models on a log."""
    models = _load_models(arguments)
    _check_writable(arguments)
    data = _read_for(next(iter(models.values())), arguments, outputs=True)
    fits = _show_comparison(arguments, data, models, arguments.horizon).fit
    own = (
        fits.loc[name].filter(model.outputs if model.signature.outputs.named else data.outputs)
        for name, model in models.items()
    )
    least = arguments.min_fit
    return int(least is not None and not all((each >= least).all() for each in own))


def simulate(arguments: Namespace) -> int:
    """Run a saved model through the inputs of a log, and write its outputs as CSV."""
    (model,) = _load_models(arguments).values()
    _check_writable(arguments)
    data = _read_for(model, arguments, outputs=bool(arguments.warmup))
    outputs, diverged_at = model.respond(data, None, arguments.warmup)
    _write_table(arguments, data, dict(zip(model.outputs, outputs.T, strict=True)))
    if guessing := model._guessing_on([data]):
        print(f"sysid-nn: {guessing}", file=sys.stderr)
    if diverged_at is not None:
        print(f"sysid-nn: the model diverged at sample {diverged_at}.", file=sys.stderr)
    return int(diverged_at is not None)


def forecast(arguments: Namespace) -> int:
    """Forecast a log's outputs, with a band, from its last measurement to its end."""
    import numpy as np

    (model,) = _load_models(arguments).values()
    _check_writable(arguments)
    data = _read_for(model, arguments, outputs=True)
    steps = arguments.steps
    if arguments.future:
        history, future = data, _read_for(model, arguments, False, arguments.future)
    elif steps and not model.inputs:
        history, future = data, steps
    else:
        measured = 1 + np.flatnonzero(~np.isnan(data.y).all(axis=1)).max(initial=0)
        if not 0 < (now := len(data) - steps if steps else measured) < len(data):
            raise SettingError(
                "There is nothing to forecast. Add rows with the coming inputs and no outputs, "
                "give those as --future, or hold back part of the log with --steps."
            )
        history, future = data[:now], data[now:]
    result = model.forecast(history, future, arguments.confidence)
    columns = {
        name + suffix: table[:, k]
        for k, name in enumerate(model.outputs)
        for suffix, table in (("", result.mean), (" low", result.low), (" high", result.high))
    }
    if arguments.out or not arguments.plot:
        _write_table(arguments, data.replace(u=None, y=result.mean, start=result.time[0]), columns)
    if arguments.plot:
        _save_figure(result.plot(), arguments.plot)
    return int(np.isnan(result.mean).any())


def inspect(arguments: Namespace) -> int:
    """Show how a log is understood, and what in it would harm a fit."""
    _check_writable(arguments)
    print(inspection := sn.inspect(arguments.file, **_reader_options(arguments)))
    if arguments.plot:
        _save_figure(inspection.plot(), arguments.plot)
    return 0


def _show_comparison(
    arguments: Namespace,
    data: sn.Data,
    models: Any,
    horizon: int | None,
    heading: str = "",
    estimation: sn.Data | None = None,
) -> sn.Comparison:
    """Print a comparison, and write its plot and report if they are asked for."""
    data, warmup = data.despike() if arguments.despike else data, arguments.warmup
    result = sn.compare(data, models, horizon, warmup)
    print(json.dumps(_scores(result), indent=1) if arguments.json else f"{heading}{result}")
    if arguments.plot:
        _save_figure(result.plot(), arguments.plot)
    if arguments.report:
        path = _with_folder(arguments.report)
        sn.write_report(path, data, models, estimation=estimation, horizon=horizon, warmup=warmup)
    return result


def _write_table(arguments: Namespace, data: sn.Data, columns: dict[str, Any]) -> None:
    """Write columns beside the data's time, as CSV or JSON."""
    import pandas as pd

    table = pd.DataFrame(columns)
    if arguments.json:
        lists = (own.to_json(orient="records", double_precision=15) for _, own in table.items())
        outputs = dict(zip(columns, map(json.loads, lists), strict=True))
        text = json.dumps({"time": _times(data), "outputs": outputs}) + "\n"
    else:
        table.insert(0, "time", _times(data), allow_duplicates=True)
        header = [_as_text(name) for name in table.columns]
        text = table.to_csv(index=False, header=header, float_format="%.12g", lineterminator="\n")
    if arguments.out:
        write_file(_with_folder(arguments.out), text)
    else:
        sys.stdout.write(text)


def _times(data: sn.Data) -> list[float] | list[str]:
    """Return the time of each sample; as a date and time, if the log gives those."""
    import pandas as pd

    from sysid_nn.io.grid import origin_of

    if (origin := origin_of(data)) is None:
        return data.time.tolist()
    stamps = pd.Timestamp(origin) + pd.to_timedelta(data.time, "s").round("us")
    return stamps.astype(str).tolist()


def _as_text(name: str) -> str:
    """Keep a spreadsheet from taking a name for a formula."""
    return f"'{name}" if name.lstrip().startswith(("=", "+", "-", "@")) else name


def _reader_options(arguments: Namespace) -> dict[str, Any]:
    """Return those options as the keywords of `read`."""
    same = ("dt", "time_unit", "dayfirst", "decimal", "encoding", "sheet")
    return {name: getattr(arguments, name) for name in same} | {
        "inputs": arguments.input,
        "outputs": arguments.output,
        "time": False if arguments.no_time else arguments.time,
        "separator": "\t" if arguments.separator in ("tab", r"\t") else arguments.separator,
    }


def _read_log(path: Path, arguments: Namespace) -> sn.Data:
    """Read a log as those options say."""
    return sn.read(path, **_reader_options(arguments))


def _read_for(
    model: sn.Model, arguments: Namespace, outputs: bool, path: Path | None = None
) -> sn.Data:
    """Read the log for a saved model; columns that are not given go by the model's own names."""
    given = _reader_options(arguments)
    given["inputs"] = given["inputs"] or list(model.inputs)
    given["outputs"] = given["outputs"] or (list(model.outputs) if outputs else [])
    if path:
        given["outputs"] = []
    data = sn.read(path or arguments.file, **given)
    # Columns that the user chose stand for the model's channels in order, unless the names match.
    for role, names in (("inputs", model.inputs), ("outputs", model.outputs)):
        found = getattr(data, role)
        if len(found) == len(names) and not set(found) & set(names):
            data = data.replace(**{role: names})
    return data


def _load_models(arguments: Namespace) -> dict[str, sn.Model]:
    """Put the log and the models in their places among the arguments, and open the models."""
    paths = [arguments.file, *arguments.models]
    arguments.file, *arguments.models = sorted(paths, key=lambda p: p.suffix.lower() == ".json")
    models = {str(path): sn.load(path) for path in arguments.models}
    for path, model in models.items():
        if not isinstance(model, sn.Model):
            raise SettingError(f"{path} holds no dynamic model. Give one from an estimator.")
    return models


def _scores(result: sn.Comparison) -> dict[str, Any]:
    """Return a comparison for JSON, where a fit that is not finite is null."""
    tables = {"fit": result.fit, "rmse": result.rmse}
    plain = {
        k: json.loads(t.to_json(orient="index", double_precision=15)) for k, t in tables.items()
    }
    notes = {"diverged": result.diverged, "cautions": result.cautions}
    return {"method": result.method, **plain, **notes}


def _check_writable(arguments: Namespace, *paths: Path) -> None:
    """Refuse, before any work is done, to replace a file unasked, or ever one that is read."""
    given = vars(arguments)
    written = [path for path in (*map(given.get, ("plot", "report", "out")), *paths) if path]
    logs = [arguments.file, given.get("validation"), given.get("future"), *given.get("models", ())]
    for path in written:
        check_not_protected(path)
        if [other.resolve() for other in written].count(path.resolve()) > 1:
            raise SettingError(f"{path} is named for two results. Give each its own name.")
        if path.exists() and any(log and log.exists() and path.samefile(log) for log in logs):
            raise SettingError(f"{path} is being read. Choose another name.")
        if path.exists() and not (arguments.force or path.is_fifo() or path.is_char_device()):
            raise SettingError(f"{path} already exists. Choose another name, or add --force.")


def _with_folder(path: Path) -> Path:
    """Return the path, once its folder exists."""
    path.parent.mkdir(parents=True, exist_ok=True)
    return path


def _save_figure(figure: Figure, path: Path) -> None:
    """Save a figure in the format that the file's ending names."""
    picture = io.BytesIO()
    try:
        figure.savefig(picture, dpi=130, format=path.suffix[1:] or "png")
    except (ValueError, RuntimeError) as error:  # An unknown format, or one that needs LaTeX.
        raise SettingError(f"Cannot write {path}: {error}.") from None
    write_file(_with_folder(path), picture.getvalue())
