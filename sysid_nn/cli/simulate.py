"""Run a saved model through the inputs of a log, and write its outputs as CSV."""

import argparse
import json
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from sysid_nn.base.files import write_file
from sysid_nn.cli import options

if TYPE_CHECKING:
    from sysid_nn.data.record import Data


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's arguments."""
    parser.epilog = (
        "Without -u, the columns are those that the model names. It starts at rest, unless -y or "
        "--warmup lets it read measured outputs. If it diverges, the exit status is 1."
    )
    options.add_log_and_models(parser, 1)
    options.add_columns(parser)
    options.add_warmup(parser, "from all, if -y is given")
    parser.add_argument(
        "-o", "--out", type=Path, metavar="FILE", help="write there, not to the terminal"
    )
    options.add_json(parser)
    options.add_force(parser)


def run(arguments: argparse.Namespace) -> int:
    """Run the command."""
    import pandas as pd

    (model,) = options.load_models(arguments).values()
    options.check_writable(arguments, arguments.out)
    data = options.read_for(model, arguments, outputs=bool(arguments.warmup))
    outputs, diverged_at = model.respond(data, None, arguments.warmup)
    table = pd.DataFrame(outputs, columns=list(model.outputs))
    if arguments.json:
        columns = {
            name: json.loads(column.to_json(orient="records", double_precision=15))
            for name, column in table.items()
        }
        text = json.dumps({"time": _times(data), "outputs": columns}) + "\n"
    else:
        table.insert(0, "time", _times(data), allow_duplicates=True)
        header = [_as_text(name) for name in table.columns]
        text = table.to_csv(index=False, header=header, float_format="%.12g", lineterminator="\n")
    if arguments.out:
        write_file(options.with_folder(arguments.out), text)
    else:
        sys.stdout.write(text)
    if guessing := model._guessing_on([data]):
        print(f"sysid-nn: {guessing}", file=sys.stderr)
    if diverged_at is not None:
        print(f"sysid-nn: the model diverged at sample {diverged_at}.", file=sys.stderr)
    return int(diverged_at is not None)


def _times(data: "Data") -> list[float] | list[str]:
    """Return the time of each sample; as a date and time, if the log gives those."""
    import pandas as pd

    from sysid_nn.io.grid import was_retimed

    if data.origin is None or was_retimed(data.notes):
        return data.time.tolist()
    stamps = pd.Timestamp(data.origin) + pd.to_timedelta(data.time, "s").round("us")
    return stamps.astype(str).tolist()


def _as_text(name: str) -> str:
    """Keep a spreadsheet from taking a name for a formula."""
    return f"'{name}" if name.lstrip().startswith(("=", "+", "-", "@")) else name
