"""A fitted static function."""

from typing import TYPE_CHECKING, Any

import numpy as np

from sysid_nn.base.arrays import Array, as_columns, complete_rows
from sysid_nn.base.immutable import Immutable, stored_as
from sysid_nn.core.graph import Graph, Stage, apply_static
from sysid_nn.core.model import signal_names
from sysid_nn.core.training import Training
from sysid_nn.data.channels import Channels
from sysid_nn.data.experiments import Scale, Signature
from sysid_nn.data.record import own_names
from sysid_nn.nets.net import Net

if TYPE_CHECKING:
    import control


class StaticFunction(Immutable, stored_type="static-function"):
    """`y = offset + linear @ x + net(x)`, as `regress` returns it."""

    signature: Signature = stored_as("signals")
    graph: Graph
    training: Training | None
    flat: bool = stored_as("one_output")

    @property
    def net(self) -> Any:
        """The settings of the nonlinearity."""
        return self.graph.stages[0].net

    @property
    def weights(self) -> dict[str, Any]:
        """`offset`, `linear` and the net's own weights, in the units of the data."""
        return physical_weights(
            self.graph.stages[0], self.signature.u_scale, self.signature.y_scale
        )

    def predict(self, X: Any) -> Array:
        """Return the value for each row: (N,) if `y` was a vector, and otherwise (N, ny)."""
        rows = table_for(self.signature.inputs, X, "X")
        y = self.signature.y_scale.undo(
            apply_static(self.graph, self.signature.u_scale.apply(rows))
        )
        y[~complete_rows(rows)] = np.nan
        return y[:, 0] if self.flat else y

    def to_control(self) -> "control.NonlinearIOSystem":
        """Return the function as a python-control system without a state."""
        import control

        return control.nlsys(None, self._output, dt=None, **signal_names(self.signature))

    def _output(self, t: float, x: Array, u: Array, params: object) -> Array:
        return self.predict(np.atleast_2d(u)).ravel()

    def __repr__(self) -> str:
        inputs, outputs = self.signature.inputs.names, self.signature.outputs.names
        lines = (
            []
            if self.net is None
            else self.net.equations(
                self.weights, self.signature.u_scale, inputs, np.arange(len(inputs)), outputs
            )
        )
        lines += self.training.summary(outputs) if self.training else []
        return "\n  ".join(
            [f"{self.net or 'Linear'}: {', '.join(inputs)} -> {', '.join(outputs)}", *lines]
        )


def table_for(channels: Channels, table: Any, name: str) -> Array:
    """Return a table's columns in the order of these channels: by name if both have names."""
    columns = as_columns(table, name)
    given = Channels.of(own_names(table), columns.shape[1], name, {})
    return columns.take(channels.positions_in(given, "column"), axis=1)


def physical_weights(stage: Stage, x: Scale, y: Scale) -> dict[str, Any]:
    """Return a stage's `offset`, `linear` term and net weights for unscaled inputs and outputs."""
    linear = np.zeros((stage.n_outputs, len(x.centre)))
    if stage.linear.size:
        linear = stage.linear * y.spread[:, None] / x.spread
    weights = {"offset": y.undo(stage.offset) - linear @ x.centre, "linear": linear}
    if isinstance(stage.net, Net):
        selected = Scale(x.centre[stage.selected], x.spread[stage.selected])
        own = stage.net.physical(stage.weights, stage.fixed, selected, y.spread)
        weights |= own | {"offset": weights["offset"] + own.get("offset", 0.0)}
    return weights
