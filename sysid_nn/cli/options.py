"""The options that several commands share."""

import argparse
import io
import json
from pathlib import Path
from typing import TYPE_CHECKING, Any

import sysid_nn as sn
from sysid_nn.base.files import check_not_protected, write_file
from sysid_nn.errors import SettingError

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from sysid_nn.analysis.compare import Comparison
    from sysid_nn.core.model import Model
    from sysid_nn.data.record import Data


def add_columns(parser: argparse.ArgumentParser) -> None:
    """Add the options that say what to read from a log."""
    group = parser.add_argument_group("columns (by name, or else by position from 0)")
    for flags, role in ((("-u", "--input"), "an input"), (("-y", "--output"), "an output")):
        group.add_argument(
            *flags, action="append", metavar="COLUMN", help=f"{role}; repeat for more"
        )
    group = parser.add_argument_group("reading (only for what the file leaves open)")
    clock = group.add_mutually_exclusive_group()
    clock.add_argument(
        "--time", action="append", metavar="COLUMN", help="the clock; twice for date and time"
    )
    clock.add_argument("--no-time", action="store_true", help="ignore the clock, and count rows")
    group.add_argument("--dt", type=float, help="the sample time, if the file has no clock")
    group.add_argument("--time-unit", metavar="UNIT", help="the clock's: s, ms, us, ns, min, h, d")
    group.add_argument(
        "--dayfirst", action=argparse.BooleanOptionalAction, help="01/02 is 1 February, or is not"
    )
    group.add_argument("--decimal", metavar="MARK", help="the decimal mark: . or ,")
    group.add_argument("--separator", metavar="MARK", help="the character between cells, or 'tab'")
    group.add_argument("--encoding", metavar="NAME", help="if not Unicode or Western: cp1251, ...")
    group.add_argument("--sheet", metavar="NAME", help="the sheet, TDMS group or MATLAB variable")


def reader_options(arguments: argparse.Namespace) -> dict[str, Any]:
    """Return those options as the keywords of `read`."""
    same = ("dt", "time_unit", "dayfirst", "decimal", "encoding", "sheet")
    return {name: getattr(arguments, name) for name in same} | {
        "inputs": arguments.input,
        "outputs": arguments.output,
        "time": False if arguments.no_time else arguments.time,
        "separator": "\t" if arguments.separator in ("tab", r"\t") else arguments.separator,
    }


def read_log(path: Path, arguments: argparse.Namespace) -> "Data":
    """Read a log as those options say."""
    return sn.read(path, **reader_options(arguments))


def read_for(model: "Model", arguments: argparse.Namespace, outputs: bool) -> "Data":
    """Read the log for a saved model; columns that are not given go by the model's own names."""
    given = reader_options(arguments)
    given["inputs"] = given["inputs"] or list(model.inputs)
    given["outputs"] = given["outputs"] or (list(model.outputs) if outputs else [])
    data = sn.read(arguments.file, **given)
    # Columns that the user chose stand for the model's channels in order, unless the names match.
    for role, names in (("inputs", model.inputs), ("outputs", model.outputs)):
        found = getattr(data, role)
        if len(found) == len(names) and not set(found) & set(names):
            data = data.replace(**{role: names})
    return data


def add_log_and_models(parser: argparse.ArgumentParser, count: int | str) -> None:
    """Add the arguments FILE and MODEL."""
    parser.add_argument("file", type=Path, metavar="FILE", help="the log")
    parser.add_argument(
        "models",
        type=Path,
        nargs=count,
        metavar="MODEL",
        help="a saved model; one named *.json may also stand before the log",
    )


def load_models(arguments: argparse.Namespace) -> dict[str, "Model"]:
    """Put the log and the models in their places among the arguments, and open the models."""
    paths = [arguments.file, *arguments.models]
    arguments.file, *arguments.models = sorted(paths, key=lambda p: p.suffix.lower() == ".json")
    models = {str(path): sn.load(path) for path in arguments.models}
    for path, model in models.items():
        if not isinstance(model, sn.Model):
            raise SettingError(f"{path} holds no dynamic model. Give one from an estimator.")
    return models


def add_json(parser: argparse.ArgumentParser) -> None:
    """Add `--json`."""
    parser.add_argument("--json", action="store_true", help="print the result as JSON")


def add_report(parser: argparse.ArgumentParser) -> None:
    """Add `--report`."""
    parser.add_argument("--report", type=Path, metavar="FILE", help="write the HTML report")


def add_plot(parser: argparse.ArgumentParser) -> None:
    """Add `--plot`."""
    parser.add_argument(
        "--plot", type=Path, metavar="FILE", help="save the plot: .png, .svg or .pdf"
    )


def scores(result: "Comparison") -> dict[str, Any]:
    """Return a comparison for JSON, where a fit that is not finite is null."""
    tables = {"fit": result.fit, "rmse": result.rmse}
    plain = {
        k: json.loads(t.to_json(orient="index", double_precision=15)) for k, t in tables.items()
    }
    notes = {"diverged": result.diverged, "cautions": result.cautions}
    return {"method": result.method, **plain, **notes}


def add_warmup(parser: argparse.ArgumentParser, default: str = "from all") -> None:
    """Add `--warmup`."""
    parser.add_argument(
        "--warmup",
        type=int,
        metavar="N",
        help=f"set the initial state from the first N outputs only (default: {default})",
    )


def add_despike(parser: argparse.ArgumentParser) -> None:
    """Add `--despike`."""
    parser.add_argument("--despike", action="store_true", help="do not score the outputs' spikes")


def add_force(parser: argparse.ArgumentParser) -> None:
    """Add `--force`."""
    parser.add_argument("--force", action="store_true", help="overwrite files that already exist")


def check_writable(arguments: argparse.Namespace, *paths: Path | None) -> None:
    """Refuse, before any work is done, to replace a file unasked, or ever one that is read."""
    given, written = vars(arguments), [path for path in paths if path]
    logs = [arguments.file, given.get("validation"), *given.get("models", ())]
    for path in written:
        check_not_protected(path)
        if [other.resolve() for other in written].count(path.resolve()) > 1:
            raise SettingError(f"{path} is named for two results. Give each its own name.")
        if path.exists() and any(log and log.exists() and path.samefile(log) for log in logs):
            raise SettingError(f"{path} is being read. Choose another name.")
        if path.exists() and not (arguments.force or path.is_fifo() or path.is_char_device()):
            raise SettingError(f"{path} already exists. Choose another name, or add --force.")


def with_folder(path: Path) -> Path:
    """Return the path, once its folder exists."""
    path.parent.mkdir(parents=True, exist_ok=True)
    return path


def save_figure(figure: "Figure", path: Path) -> None:
    """Save a figure in the format that the file's ending names."""
    picture = io.BytesIO()
    try:
        figure.savefig(picture, dpi=130, format=path.suffix[1:] or "png")
    except (ValueError, RuntimeError) as error:  # An unknown format, or one that needs LaTeX.
        raise SettingError(f"Cannot write {path}: {error}.") from None
    write_file(with_folder(path), picture.getvalue())
