"""The entry point, and each command's arguments."""

import argparse
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from sysid_nn import __version__
from sysid_nn.cli import commands
from sysid_nn.errors import SysidError

_FILE: dict[str, Any] = {"type": Path, "metavar": "FILE"}
_FLAG: dict[str, Any] = {"action": "store_true"}
_COLUMN: dict[str, Any] = {"action": "append", "metavar": "COLUMN"}
_SHARED: dict[str, dict[str, Any]] = {
    "--despike": _FLAG | {"help": "do not score the outputs' spikes"},
    "--seed": {"type": int, "default": 0, "help": "for the nets' starts (default: 0)"},
    "--plot": _FILE | {"help": "save the plot: .png, .svg or .pdf"},
    "--report": _FILE | {"help": "write the HTML report"},
    "--json": _FLAG | {"help": "print the result as JSON"},
    "--force": _FLAG | {"help": "overwrite files that already exist"},
}


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command, and return the exit status: 2 for bad input."""
    description = "Identify dynamic models from logged data."
    parser = argparse.ArgumentParser(prog="sysid-nn", description=description)
    parser.add_argument("--version", action="version", version=f"sysid-nn {__version__}")
    choice = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(run: Callable[..., int], *shared: str) -> argparse.ArgumentParser:
        own = choice.add_parser(run.__name__, help=run.__doc__, description=run.__doc__)
        own.set_defaults(run=run)
        _add_log(own)
        for flag in (*shared, "--force"):
            own.add_argument(flag, **_SHARED[flag])
        return own

    _add_identify(command(commands.identify, "--seed", "--report", "--json"))
    _add_compare(command(commands.compare, "--despike", "--plot", "--report", "--json"))
    _add_simulate(command(commands.simulate, "--json"))
    _add_forecast(command(commands.forecast, "--plot", "--json"))
    _add_fit(command(commands.fit, "--seed", "--despike", "--plot", "--report", "--json"))
    command(commands.inspect, "--plot")
    arguments = parser.parse_args(argv)
    _announce_compiling()
    try:
        return int(arguments.run(arguments))
    except (SysidError, OSError) as error:
        print(f"sysid-nn: error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130


def _add_log(parser: argparse.ArgumentParser) -> None:
    """Add the log, and the options that say what to read from it."""
    parser.add_argument("file", **_FILE, help="the log")
    add = parser.add_argument_group("columns (by name, or else by position from 0)").add_argument
    add("-u", "--input", **_COLUMN, help="an input; repeat for more")
    add("-y", "--output", **_COLUMN, help="an output; repeat for more")
    group = parser.add_argument_group("reading (only for what the file leaves open)")
    clock, add = group.add_mutually_exclusive_group(), group.add_argument
    clock.add_argument("--time", **_COLUMN, help="the clock; twice for date and time")
    clock.add_argument("--no-time", **_FLAG, help="ignore the clock, and count rows")
    add("--dt", type=float, help="the sample time, if the file has no clock")
    add("--time-unit", metavar="UNIT", help="the clock's: s, ms, us, ns, min, h, d")
    add("--dayfirst", action=argparse.BooleanOptionalAction, help="01/02 is 1 February, or is not")
    add("--decimal", metavar="MARK", help="the decimal mark: . or ,")
    add("--separator", metavar="MARK", help="the character between cells, or 'tab'")
    add("--encoding", metavar="NAME", help="if not Unicode or Western: cp1251, ...")
    add("--sheet", metavar="NAME", help="the sheet, TDMS group or MATLAB variable")


def _add_identify(parser: argparse.ArgumentParser) -> None:
    add, families = parser.add_argument, ("linear", "nlarx", "nlhw", "nlwh", "nlss", "ensemble")
    add("--validation", **_FILE, help="a second log to score on (default: a fifth of the log)")
    parser.epilog = "If the search's status is 'failed', the exit status is 1."
    efforts = ("quick", "normal", "thorough")
    add("--effort", choices=efforts, default="normal", help="(default: normal)")
    add("--horizon", type=int, metavar="K", help="find the best K-step forecaster")
    loop = "a controller made the inputs, or none did (default: ask the data)"
    add("--closed-loop", action=argparse.BooleanOptionalAction, help=loop)
    accepted = "the RMS error that you accept in each output, for the report"
    add("--tolerance", type=float, nargs="+", metavar="ERROR", help=accepted)
    add("--families", nargs="+", choices=families, help="try only these, beside the linear models")
    why = "let no input act within its own sample, as a feedback loop may need"
    add("--no-feedthrough", dest="feedthrough", action="store_const", const=False, help=why)
    add("--workers", type=int, metavar="N", help="processes (default: every core)")
    add("--save", type=Path, metavar="FOLDER", help=f"save {', '.join(commands.IDENTIFIED)} there")
    _add_warmup(parser, "20, and any dead time")


def _add_fit(parser: argparse.ArgumentParser) -> None:
    add = parser.add_mutually_exclusive_group().add_argument
    share = "the fraction, or number, of samples to fit; the rest validates (default: 0.6)"
    add("--split", type=float, default=0.6, help=share)
    add("--validation", **_FILE, help="a second log to score on")
    add = parser.add_argument_group("orders").add_argument
    add("--na", type=int, default=2, help="past outputs, and OE's nf (default: 2)")
    add("--nb", type=int, default=4, help="past inputs (default: 4)")
    delay = "delay in samples, or one an input (default: 1, or later if the data shows that)"
    add("--nk", type=int, nargs="+", help=delay)
    add("--units", type=int, default=10, help="the net's units (default: 10)")
    add = parser.add_argument
    add("--loss", choices=("squared", "robust"), default="squared", help="robust sets spikes aside")
    add("--save", type=Path, metavar="FOLDER", help=f"save {', '.join(commands.FITTED)} there")
    _add_warmup(parser, "from all")


def _add_compare(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Without -u and -y, the columns are those that the first model names."
    _add_models(parser, "+")
    add, gate = parser.add_argument, "exit with status 1 if any model fits any output less well"
    add("--horizon", type=int, metavar="K", help="predict K steps ahead (default: free run)")
    add("--min-fit", type=float, metavar="PERCENT", help=gate)
    _add_warmup(parser, "from all")


def _add_simulate(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "Without -u, the columns are those that the model names. It starts at rest, unless -y or "
        "--warmup lets it read measured outputs. If it diverges, the exit status is 1."
    )
    _add_models(parser, 1)
    parser.add_argument("-o", "--out", **_FILE, help="write there, not to the terminal")
    _add_warmup(parser, "from all, if -y is given")


def _add_forecast(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "By default the rows after the last measured output hold the coming inputs."
    _add_models(parser, 1)
    add = parser.add_mutually_exclusive_group().add_argument
    add("--future", **_FILE, help="a second log, with the inputs that follow the first")
    count = "forecast the log's last N samples; for a time series, N samples past its end"
    add("--steps", type=int, metavar="N", help=count)
    parser.add_argument("--confidence", type=float, default=0.95, help="the band's (default: 0.95)")
    parser.add_argument("-o", "--out", **_FILE, help="write there, not to the terminal")


def _add_models(parser: argparse.ArgumentParser, count: int | str) -> None:
    meaning = "a saved model; one named *.json may also stand before the log"
    parser.add_argument("models", type=Path, nargs=count, metavar="MODEL", help=meaning)


def _add_warmup(parser: argparse.ArgumentParser, default: str) -> None:
    meaning = f"set the initial state from the first N outputs only (default: {default})"
    parser.add_argument("--warmup", type=int, metavar="N", help=meaning)


def _announce_compiling() -> None:
    from numba.core import event

    class Announcer(event.Listener):  # type: ignore[misc]
        announced = False

        def on_start(self, _: object) -> None:
            if not self.announced:
                print(
                    "Compiling for this machine, once; this takes a few seconds.", file=sys.stderr
                )
            self.announced = True

        def on_end(self, _: object) -> None:
            pass

    event.register("numba:compile", Announcer())
