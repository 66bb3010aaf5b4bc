"""Score saved models on a log."""

import argparse
import json

import sysid_nn as sn
from sysid_nn.cli import options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's arguments."""
    parser.epilog = "Without -u and -y, the columns are those that the first model names."
    options.add_log_and_models(parser, "+")
    options.add_columns(parser)
    parser.add_argument(
        "--horizon", type=int, metavar="K", help="predict K steps ahead (default: free run)"
    )
    options.add_warmup(parser)
    options.add_despike(parser)
    parser.add_argument(
        "--min-fit",
        type=float,
        metavar="PERCENT",
        help="exit with status 1 if any model fits any output less well",
    )
    options.add_plot(parser)
    options.add_report(parser)
    options.add_json(parser)
    options.add_force(parser)


def run(arguments: argparse.Namespace) -> int:
    """Run the command."""
    models = options.load_models(arguments)
    options.check_writable(arguments, arguments.plot, arguments.report)
    data = options.read_for(next(iter(models.values())), arguments, outputs=True)
    data = data.despike() if arguments.despike else data
    result = sn.compare(data, models, arguments.horizon, arguments.warmup)
    print(json.dumps(options.scores(result), indent=1) if arguments.json else result)
    if arguments.plot:
        options.save_figure(result.plot(), arguments.plot)
    if arguments.report:
        path = options.with_folder(arguments.report)
        sn.write_report(path, data, models, horizon=arguments.horizon, warmup=arguments.warmup)
    own = (
        result.fit.loc[name].filter(
            model.outputs if model.signature.outputs.named else data.outputs
        )
        for name, model in models.items()
    )
    return int(
        arguments.min_fit is not None and not all((fits >= arguments.min_fit).all() for fits in own)
    )
