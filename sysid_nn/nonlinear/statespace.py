"""The neural state-space model."""

from typing import Any

import numpy as np

from sysid_nn.data.experiments import Signature
from sysid_nn.nonlinear.function import physical_weights
from sysid_nn.nonlinear.model import GraphModel


class NeuralStateSpaceModel(GraphModel, kw_only=True, stored_type="neural-state-space"):
    """`[x(t+1), y(t)] = offset + linear @ z + net(z[nonlinear])`, with z = [x(t), u(t - nk)]."""

    @property
    def name(self) -> str:
        return f"Neural state space, order {self.order}, {self.net}"

    @property
    def order(self) -> int:
        """The number of states."""
        return self.graph.n_free_states

    @property
    def nk(self) -> list[int]:
        """Each input's delay in samples."""
        return self.graph.stages[0].lags[self.order :].tolist()

    @property
    def net(self) -> Any:
        """The settings of the nonlinearity."""
        return self.graph.stages[0].net

    @property
    def nonlinear(self) -> list[str]:
        """The states and inputs that enter the net."""
        labels = state_labels(self.order, self.signature)
        return [labels[k] for k in self.graph.stages[0].selected]

    @property
    def weights(self) -> dict[str, Any]:
        """`offset`, `linear` and the net's own weights, with u and y in physical units."""
        stage, scale_of = self.graph.stages[0], self.signature.scale_of
        scales = (scale_of(own, self.order) for own in (stage.channels, np.arange(stage.n_outputs)))
        return physical_weights(stage, *scales)

    def _describe(self) -> list[str]:
        return [
            "[x(t+1), y(t)] = offset + linear @ [x(t), u(t - nk)] + net(z)",
            f"z = {', '.join(self.nonlinear)}",
            f"nk = {', '.join(map(str, self.nk))}",
        ]


def state_labels(order: int, signature: Signature) -> list[str]:
    """Return the names of the states, then of the inputs."""
    return [*(f"x{k + 1}" for k in range(order)), *signature.inputs.names]
