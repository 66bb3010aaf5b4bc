"""`nlwh`: a filter, a curve, and a second filter."""

from collections.abc import Iterator
from itertools import islice, product
from typing import Any, NamedTuple

import numpy as np

from sysid_nn.base.arrays import Array, delayed
from sysid_nn.base.filtering import filtered
from sysid_nn.core.graph import Graph, Stage
from sysid_nn.data.experiments import Experiments, Records, unitless
from sysid_nn.errors import whole_number
from sysid_nn.fit.disturbed import Allowance
from sysid_nn.fit.estimator import Loss, estimator, separate_orders
from sysid_nn.fit.task import Penalty, Settings
from sysid_nn.linear.pem import fit_oe
from sysid_nn.nets.layered import SigmoidNet
from sysid_nn.nets.net import Net
from sysid_nn.nonlinear.blocks import BlockModel, filter_stage, fit_blocks, static_stage
from sysid_nn.optimize.minimize import Method

_MOST_SHARES = 16
_RIVALS = 4
_SAMPLES_TO_RANK = 8000


class _Split(NamedTuple):
    """The numerators and denominators of one path's two filters."""

    front: tuple[Array, Array]
    back: tuple[Array, Array]


@estimator
@separate_orders
def nlwh(
    data: Records,
    front: int,
    back: int,
    nk: int = 0,
    *,
    net: Net = SigmoidNet(10),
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
    """Fit the Wiener-Hammerstein model `y = G2(q) f(G1(q) u(t - nk))` on the simulation error.

    `front` and `back` are the orders of G1 and G2: order n has n poles and n + 1 numerator
    coefficients. f is `net` beside a linear term. Training starts from the best ways to share the
    poles and zeros of a linear model between the filters. With several channels, each input has
    such a path to each output. The other options are those of `nlarx`.

    >>> from sysid_nn import datasets
    >>> list(nlwh(datasets.mr_damper()[:500], 1, 1, max_iterations=10).blocks)
    ['front filter', 'curve', 'back filter', 'output']
    """
    settings = Settings(penalty, early_stopping, method, starts, max_iterations, seed, disturbance)
    order, nk = whole_number("front", front) + whole_number("back", back), whole_number("nk", nk)
    experiments = Experiments.of(data)
    best = fit_oe(unitless(experiments.segments, experiments.signature), order + 1, order, nk)
    signature, nu, ny = experiments.signature, experiments.n_inputs, experiments.n_outputs
    u, y = (part[:_SAMPLES_TO_RANK] for part in max(experiments.segments, key=lambda s: len(s.u)))
    b, ranked = best.b, []
    for i, j in np.ndindex(ny, nu):
        left = y[:, i] - sum(filtered(u[:, k], best.f[i, k], b[i, k]) for k in range(nu) if k != j)
        late = delayed(u[:, j], nk, 0.0)
        splits = [_normalised(s, late) for s in _splits(b[i, j, nk:], best.f[i, j], front, back)]
        ranked.append(sorted(splits, key=lambda split: _misfit(split, late, left)))
    best_row, *others = [
        _row([path[k % len(path)] for path in ranked], nu, ny, nk)
        for k in range(min(_RIVALS, max(map(len, ranked))))
    ]
    several = nu * ny > 1
    paths = [
        f" {source} -> {target}" * several
        for target in signature.outputs.names
        for source in signature.inputs.names
    ]
    labels = [role + path for path in paths for role in ("front filter", "curve", "back filter")]
    labels += ["output" + f" {name}" * several for name in signature.outputs.names]
    nets = dict.fromkeys(range(1, 3 * len(paths), 3), net)
    structure = f"Wiener-Hammerstein [{front} {back} {nk}] {net}"
    return fit_blocks(
        experiments, best_row, lambda _: others, nets, settings, test, structure, labels
    )


def _splits(numerator: Array, denominator: Array, front: int, back: int) -> Iterator[_Split]:
    """Yield ways to write a filter as two in a row, of these orders."""
    zeros = np.roots(numerator)
    # A leading zero is a delay, which is a zero at infinity.
    zeros = np.append(zeros, np.full(front + back - len(zeros), 1e12))
    for tops, bottoms in product(_shares(zeros, front), _shares(np.roots(denominator), front)):
        whole = np.convolve(*tops)
        gain = whole @ numerator / (whole @ whole)
        yield _Split((tops[0], bottoms[0]), (gain * tops[1], bottoms[1]))


def _shares(roots: Any, count: int) -> list[tuple[Array, Array]]:
    """Return pairs of real monic polynomials that share the roots, the first taking `count`."""
    real, pairs = roots[roots.imag == 0], roots[roots.imag > 0]
    if count % 2 and not len(real):
        # No pair can be divided, so the one that is nearest to being real is made so.
        flattest = np.argmin(pairs.imag / np.abs(pairs))
        real, pairs = np.repeat(pairs[flattest].real, 2), np.delete(pairs, flattest)
    groups = [[root] for root in real] + [[root, root.conjugate()] for root in pairs]
    choices = _choices([len(group) for group in groups], count)

    def polynomial(choice: tuple[bool, ...], side: bool) -> Array:
        taken = [
            root for group, on in zip(groups, choice, strict=True) if on == side for root in group
        ]
        return np.atleast_1d(np.poly(taken).real)

    return [(polynomial(c, True), polynomial(c, False)) for c in islice(choices, _MOST_SHARES)]


def _choices(sizes: list[int], count: int) -> Iterator[tuple[bool, ...]]:
    """Yield each way to take groups of one or two roots, `count` roots in all."""
    if not 0 <= count <= sum(sizes) or (count % 2 and 1 not in sizes):
        return
    if not sizes:
        yield ()
    for taken in (True, False) if sizes else ():
        yield from ((taken, *rest) for rest in _choices(sizes[1:], count - taken * sizes[0]))


def _normalised(split: _Split, u: Array) -> _Split:
    """Move gain between the filters so that the curve sees a signal of unit size."""
    (top, bottom), (back_top, back_bottom) = split
    size = np.std(filtered(u, bottom, top)) + 1e-300
    return _Split((top / size, bottom), (back_top * size, back_bottom))


def _misfit(split: _Split, u: Array, y: Array) -> float:
    """Return the error that is left with the best simple curve between the filters."""
    x = filtered(u, *split.front[::-1])
    shapes = [np.ones(len(x)), x, *(np.maximum(x - knot, 0) for knot in (-1.2, -0.4, 0.4, 1.2))]
    basis = np.column_stack([filtered(shape, *split.back[::-1]) for shape in shapes] + shapes[:1])
    counted = ~np.isnan(y) & (np.arange(len(y)) >= min(len(y) // 10, 200))
    basis, y = basis[counted], y[counted]
    if not np.isfinite(basis).all():
        return np.inf
    return float(np.sum(np.square(y - basis @ np.linalg.lstsq(basis, y, rcond=1e-10)[0])))


def _row(paths: list[_Split], nu: int, ny: int, nk: int) -> Graph:
    stages: list[Stage] = []
    for k, path in enumerate(paths):
        stages.append(filter_stage(3 * k, 3 * len(paths) + ny + k % nu, *path.front, nk))
        stages += [static_stage([3 * k]), filter_stage(3 * k + 2, 3 * k + 1, *path.back, 0)]
    stages += [static_stage([3 * (i * nu + j) + 2 for j in range(nu)]) for i in range(ny)]
    return Graph(tuple(stages), nu, ny)
