"""What a NARX model's regressors and states were in the data itself."""

from collections.abc import Sequence

import numpy as np

from sysid_nn.arrays import Array
from sysid_nn.data.experiments import Segment
from sysid_nn.data.regressors import Taps
from sysid_nn.engine.dynamics import Run
from sysid_nn.engine.graph import Graph
from sysid_nn.errors import DataError
from sysid_nn.nonlinear.model import states_about_rest

# Enough to show where the data lies.
SAMPLED_ROWS = 20_000


def measured_states(graph: Graph, segments: Sequence[Segment]) -> dict[str, Array]:
    """Return a model's `rest` and `spread` from the lags that were measured."""
    history = Taps(
        graph.state_channels, graph.state_lags, np.ones((1, len(graph.state_lags)), bool)
    )
    return states_about_rest(graph, one_step_rows(segments, history, SAMPLED_ROWS).u)


def one_step_rows(segments: Sequence[Segment], taps: Taps, most: int | None = None) -> Run:
    """Return the measured regressors and their targets, thinned to about `most` rows if given."""
    stride = 1 if most is None else 1 + sum(len(y) for _, y in segments) // most
    blocks = [(x[::stride].copy(), y[::stride]) for x, y in taps.rows(segments)]
    if not any((~np.isnan(y)).any() for _, y in blocks):
        raise DataError(
            "No sample has an output and all its lags. Lower the orders, or use a record with "
            "fewer gaps."
        )
    x, y = map(np.concatenate, zip(*blocks, strict=True))
    return Run(x, y, np.zeros(0))
