"""What a search finds out about the data before it fits anything."""

from collections.abc import Sequence

import numpy as np

from sysid_nn.arrays import complete_rows
from sysid_nn.data.channels import quoted
from sysid_nn.data.copies import copied_columns, copy_sentence
from sysid_nn.data.experiments import Experiments, matched
from sysid_nn.data.record import Data
from sysid_nn.errors import DataError
from sysid_nn.linear.delays import delayest
from sysid_nn.linear.feedback import controlled_inputs

_FEWEST_SAMPLES = 40
# Of an input's variance. The outputs also help to predict a smooth input that is read with noise.
_UNFORESEEN = 0.03


def prepared(records: Sequence[Data]) -> tuple[list[Data], list[str]]:
    """Return the records with their channels in one order and no idle input, and notes on that."""
    first, notes = records[0], []
    pairs = [matched(r, first.input_channels, first.output_channels, first.dt) for r in records]
    u = np.concatenate([u for u, _ in pairs])
    if len(u) < _FEWEST_SAMPLES:
        raise DataError(
            f"The data has {len(u)} samples, but a search needs {_FEWEST_SAMPLES}. "
            "Use a longer record, or call an estimator such as arx."
        )
    kept = np.array([len(np.unique(column[~np.isnan(column)])) > 1 for column in u.T], dtype=bool)
    # Unnamed channels match by position, so none of those can be left out.
    if not (kept.any() and first.input_channels.named):
        kept[:] = True
    names = np.array(first.inputs, dtype=object)
    if not kept.all():
        notes.append(f"The input {quoted(names[~kept])} never changes, and was left out.")
    for copy, sources in copied_columns(u).items() if first.input_channels.named else ():
        notes.append(f"The input {copy_sentence(first.inputs, copy, sources)}, and was left out.")
        kept[copy] = False
    channels = {"inputs": names[kept].tolist()} if first.input_channels.named else {}
    channels |= {"outputs": list(first.outputs)} if first.output_channels.named else {}
    aligned = [
        r.replace(u=u[:, kept], y=y, **channels) for r, (u, y) in zip(records, pairs, strict=True)
    ]
    Experiments.of(aligned)
    return aligned, notes


def input_delays(records: Sequence[Data]) -> tuple[int, ...]:
    """Return each input's delay in samples; 1 if the data cannot tell."""
    try:
        return tuple(np.atleast_1d(delayest(records)).tolist()) if records[0].inputs else ()
    except DataError:
        return (1,) * len(records[0].inputs)


def fed_back(records: Sequence[Data]) -> tuple[bool, ...]:
    """Return for each input whether a controller passes the outputs' noise on to it."""
    return tuple(controlled_inputs(Experiments.of(records).segments, _UNFORESEEN).tolist())


def is_step_test(records: Sequence[Data]) -> bool:
    """Return whether the inputs of one or two records switch at most twice, between two levels."""
    for record in records:
        u = record.u[complete_rows(record.u)]
        if not u.size:
            return False
        from_middle = u - (u.min(axis=0) + u.max(axis=0)) / 2
        between = np.abs(from_middle) < 0.3 * np.ptp(u, axis=0)
        switches = np.diff(from_middle > 0, axis=0).sum(axis=0)
        if (between.mean(axis=0) > 0.02).any() or (switches > 2).any():
            return False
    return len(records) <= 2
