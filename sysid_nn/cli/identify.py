"""Search for the best model of a log, and validate it on data that played no part in the choice."""

import argparse
import json
from pathlib import Path

import sysid_nn as sn
from sysid_nn.cli import options

_FILES = ("best.json", "linear.json")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's arguments."""
    parser.add_argument("file", type=Path, metavar="FILE", help="the log")
    options.add_columns(parser)
    parser.add_argument(
        "--validation",
        type=Path,
        metavar="FILE",
        help="a second log to score on (default: the last fifth)",
    )
    parser.add_argument(
        "--effort",
        choices=("quick", "normal", "thorough"),
        default="normal",
        help="(default: normal)",
    )
    parser.add_argument(
        "--families",
        nargs="+",
        choices=("linear", "nlarx", "nlhw", "nlwh", "nlss", "ensemble"),
        help="try only these, beside the linear models",
    )
    parser.add_argument(
        "--no-feedthrough",
        dest="feedthrough",
        action="store_const",
        const=False,
        help="let no input act within its own sample, as a feedback loop may need",
    )
    options.add_warmup(parser, "20")
    parser.add_argument("--workers", type=int, metavar="N", help="processes (default: every core)")
    parser.add_argument("--seed", type=int, default=0, help="for the nets' starts (default: 0)")
    options.add_report(parser)
    parser.add_argument(
        "--save", type=Path, metavar="FOLDER", help=f"save {' and '.join(_FILES)} there"
    )
    options.add_json(parser)
    options.add_force(parser)


def run(arguments: argparse.Namespace) -> int:
    """Run the command."""
    paths = [arguments.save / name for name in _FILES] if arguments.save else []
    options.check_writable(arguments, arguments.report, *paths)
    data = options.read_log(arguments.file, arguments)
    validation = arguments.validation and options.read_log(arguments.validation, arguments)
    names = ("families", "feedthrough", "warmup", "workers", "seed")
    given = {name: getattr(arguments, name) for name in names}
    study = sn.identify(
        data, validation, arguments.effort, **{k: v for k, v in given.items() if v is not None}
    )
    if arguments.json:
        result = {"best": study.best.name, "linear": study.linear.name, "verdict": study.verdict}
        candidates = json.loads(study.table.reset_index().to_json(orient="records"))
        print(
            json.dumps(
                result
                | options.scores(study.comparison)
                | {"code": study.code, "candidates": candidates},
                indent=1,
            )
        )
    else:
        print(f"{data}\n\n{study}\n\nTo fit the best model again:\n\n{study.code}")
    for model, path in zip((study.best, study.linear), paths, strict=False):
        sn.save(model, options.with_folder(path))
    if arguments.report:
        study.report(options.with_folder(arguments.report))
    return 0
