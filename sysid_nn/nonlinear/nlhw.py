"""`nlhw`: a curve on each input, a linear model, and a curve on each output."""

from collections.abc import Sequence

import numpy as np

from sysid_nn.base import formatting
from sysid_nn.base.arrays import Array, Indices
from sysid_nn.base.filtering import filtered
from sysid_nn.core.graph import Graph, Stage
from sysid_nn.data.experiments import Experiments, Records, Segment, unitless
from sysid_nn.data.regressors import Orders, order_matrix
from sysid_nn.errors import SettingError
from sysid_nn.fit.disturbed import Allowance
from sysid_nn.fit.estimator import Loss, estimator, separate_orders
from sysid_nn.fit.task import Penalty, Settings
from sysid_nn.linear.pem import fit_oe
from sysid_nn.nets.layered import SigmoidNet
from sysid_nn.nets.net import Net
from sysid_nn.nonlinear.blocks import BlockModel, filter_stage, fit_blocks, static_stage
from sysid_nn.optimize.minimize import Method

Nets = Net | None | Sequence[Net | None]


@estimator
@separate_orders
def nlhw(
    data: Records,
    nb: Orders,
    nf: Orders,
    nk: Orders = 1,
    *,
    input_net: Nets = SigmoidNet(10),
    output_net: Nets = SigmoidNet(10),
    disturbance: Allowance = "auto",
    penalty: Penalty = "auto",
    early_stopping: bool = False,
    method: Method = "lm",
    starts: int = 1,
    max_iterations: int = 300,
    test: Records | None = None,
    loss: Loss = "squared",
    seed: int = 0,
) -> BlockModel:
    """Fit the Hammerstein-Wiener model `y = g((B(q) / F(q)) f(u))` on the simulation error.

    f is `input_net` and g is `output_net`, each beside a linear term; a list gives a net for each
    channel. `output_net=None` is a Hammerstein model and `input_net=None` a Wiener model. The
    orders are those of `oe`, and the other options those of `nlarx`.

    >>> from sysid_nn import Saturation, datasets
    >>> model = nlhw(datasets.mr_damper()[:500], 1, 1, input_net=None, output_net=Saturation())
    >>> list(model.blocks)
    ['input', 'filter', 'output']
    """
    settings = Settings(penalty, early_stopping, method, starts, max_iterations, seed, disturbance)
    experiments = Experiments.of(data)
    signature, nu, ny = experiments.signature, experiments.n_inputs, experiments.n_outputs
    before, after = _each("input_net", input_net, nu), _each("output_net", output_net, ny)
    best = fit_oe(unitless(experiments.segments, experiments.signature), nb, nf, nk)
    orders = np.array(
        [order_matrix(*named, ny, nu) for named in (("nb", nb), ("nf", nf), ("nk", nk))]
    )
    if not orders[0].any(axis=1).all():
        raise SettingError("An output has nb = 0 for every input. Raise one, or leave it out.")
    segments = experiments.segments
    row = _row(segments, orders, best.b, best.f)

    def others(rng: np.random.Generator) -> list[Graph]:
        """Return linear models that forget sooner: a curve can mislead the best one."""
        poles = [np.full(orders[1].max(), 0.5), rng.uniform(0.2, 0.95, orders[1].max())]
        return [_row(segments, orders, *_with_poles(segments, orders, p)) for p in poles]

    inputs, outputs = signature.inputs.names, signature.outputs.names
    labels = [_label("input", nu > 1, name) for name in inputs]
    labels += [
        _label("filter", nu * ny > 1, f"{inputs[j]} -> {outputs[i]}")
        for i, j in np.argwhere(orders[0])
    ]
    labels += [_label("sum", True, name) for name in outputs if nu > 1]
    placed = [*enumerate(before), *enumerate(after, start=len(labels))]
    labels += [_label("output", ny > 1, name) for name in outputs]
    kind = "-".join(["Hammerstein"] * any(before) + ["Wiener"] * any(after)) or "Linear blocks"
    nets = {k: net for k, net in placed if net is not None}
    structure = f"{kind} {formatting.orders(*orders)}"
    return fit_blocks(experiments, row, others, nets, settings, test, structure, labels)


def _label(role: str, several: bool, name: str) -> str:
    return f"{role} {name}" if several else role


def _each(name: str, nets: Nets, count: int) -> list[Net | None]:
    listed = list(nets) if isinstance(nets, list | tuple) else [nets] * count
    if len(listed) != count:
        raise SettingError(f"{name} lists {len(listed)} nets. Give one, or {count}: one a channel.")
    return listed  # type: ignore[return-value]


def _with_poles(segments: Sequence[Segment], orders: Indices, poles: Array) -> tuple[Array, Array]:
    """Return B and F with these poles, and in each path the one gain that fits best."""
    nb, nf, nk = orders
    b, f = np.zeros((*nb.shape, (nb + nk).max())), np.zeros((*nb.shape, len(poles) + 1))
    u, y = max(segments, key=lambda segment: len(segment.u))
    for i, j in np.argwhere(nb):
        f[i, j, : nf[i, j] + 1], b[i, j, nk[i, j]] = np.poly(poles[: nf[i, j]]), 1.0
        response = filtered(u[:, j], f[i, j], b[i, j])
        b[i, j] *= (np.nansum(response * y[:, i]) + 1e-6) / (response @ response + 1e-12)
    return b, f


def _row(segments: Sequence[Segment], orders: Indices, b: Array, f: Array) -> Graph:
    """Return the linear blocks for B / F, with a signal of unit size into each output's curve."""
    nb, nf, nk = orders
    (ny, nu), pairs = nb.shape, np.argwhere(nb)
    n_computed = nu + len(pairs) + ny * (nu > 1) + ny
    u = max(segments, key=lambda segment: len(segment.u)).u[:20_000]
    sizes = [
        np.std(sum(filtered(u[:, j], f[i, j], b[i, j]) for j in range(nu))) + 1e-9
        for i in range(ny)
    ]
    stages: list[Stage] = [static_stage([n_computed + j]) for j in range(nu)]
    for i, j in pairs:
        numerator = b[i, j, nk[i, j] :][: nb[i, j]] / sizes[i]
        stages.append(filter_stage(len(stages), j, numerator, f[i, j, : nf[i, j] + 1], nk[i, j]))
    if nu > 1:
        stages += [
            static_stage((nu + np.flatnonzero(pairs[:, 0] == i)).tolist()) for i in range(ny)
        ]
    stages += [static_stage([len(stages) - ny + i], sizes[i]) for i in range(ny)]
    return Graph(tuple(stages), nu, ny)
