"""Fit an OE model, a sigmoid net and a GP impulse response, and compare them on unseen data."""

import argparse
import json
from pathlib import Path

import sysid_nn as sn
from sysid_nn.cli import options

_FILES = ("oe.json", "net.json", "impulse.json")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's arguments."""
    parser.add_argument("file", type=Path, metavar="FILE", help="the log")
    options.add_columns(parser)
    held_out = parser.add_mutually_exclusive_group()
    held_out.add_argument(
        "--split",
        type=float,
        default=0.6,
        help="the fraction, or number, of samples to fit; the rest validates (default: 0.6)",
    )
    held_out.add_argument(
        "--validation", type=Path, metavar="FILE", help="a second log to score on"
    )
    orders = parser.add_argument_group("orders")
    orders.add_argument("--na", type=int, default=2, help="past outputs, and OE's nf (default: 2)")
    orders.add_argument("--nb", type=int, default=4, help="past inputs (default: 4)")
    orders.add_argument(
        "--nk",
        type=int,
        nargs="+",
        help="delay in samples, or one an input (default: 1, or later if the data shows that)",
    )
    parser.add_argument(
        "--loss", choices=("squared", "robust"), default="squared", help="robust sets spikes aside"
    )
    orders.add_argument("--units", type=int, default=10, help="the net's units (default: 10)")
    parser.add_argument("--seed", type=int, default=0, help="for the net's start (default: 0)")
    options.add_warmup(parser)
    options.add_despike(parser)
    options.add_plot(parser)
    options.add_report(parser)
    parser.add_argument(
        "--save", type=Path, metavar="FOLDER", help=f"save {', '.join(_FILES)} there"
    )
    options.add_json(parser)
    options.add_force(parser)


def run(arguments: argparse.Namespace) -> int:
    """Run the command."""
    from sysid_nn.select.identify import input_delays

    paths = [arguments.save / name for name in _FILES] if arguments.save else []
    options.check_writable(arguments, arguments.plot, arguments.report, *paths)
    data = options.read_log(arguments.file, arguments)
    if arguments.validation:
        est, val = data, options.read_log(arguments.validation, arguments)
    else:
        est, val = data.split(
            int(arguments.split) if arguments.split.is_integer() else arguments.split
        )
    # The first of several coefficients is easily missed, so begin a sample early.
    delays = arguments.nk or [max(delay - 1, 1) for delay in input_delays([est])]
    na, nb, nk = arguments.na, arguments.nb, delays if len(delays) > 1 else delays[0]
    models = [
        sn.oe(est, nb, na, nk, loss=arguments.loss),
        sn.nlarx(
            est,
            na,
            nb,
            nk,
            net=sn.SigmoidNet(arguments.units),
            loss=arguments.loss,
            seed=arguments.seed,
        ),
        sn.impulseest(est, loss=arguments.loss),
    ]
    val = val.despike() if arguments.despike else val
    result = sn.compare(val, models, warmup=arguments.warmup)
    scored_on = arguments.validation or f"the other {len(val)}"
    summary = f"{data}\n\nFitted on {len(est)} samples, and validated on {scored_on}.\n{result}"
    print(json.dumps(options.scores(result), indent=1) if arguments.json else summary)
    for model, path in zip(models, paths, strict=False):
        sn.save(model, options.with_folder(path))
    if arguments.plot:
        options.save_figure(result.plot(), arguments.plot)
    if arguments.report:
        path = options.with_folder(arguments.report)
        sn.write_report(path, val, models, estimation=est, warmup=arguments.warmup)
    return 0
