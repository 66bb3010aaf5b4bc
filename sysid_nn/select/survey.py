"""What a search learns of a record before it ranks anything: idle inputs, spikes, delays, loops."""

from collections.abc import Sequence
from contextlib import suppress
from itertools import product

import numpy as np

from sysid_nn.analysis.orders import delayest
from sysid_nn.base.arrays import Array, Mask, complete_rows, stretches
from sysid_nn.base.filtering import filtered
from sysid_nn.base.formatting import quoted
from sysid_nn.core.model import Model
from sysid_nn.data.diagnosis import controlled_inputs
from sysid_nn.data.experiments import Experiments, Segment, aligned, liveliest, of_output
from sysid_nn.data.faults import copied_columns, copy_sentence, harmful_spikes, wild
from sysid_nn.data.lagged import affordable_depth, moments, unexplained_by
from sysid_nn.data.record import Data
from sysid_nn.errors import DataError
from sysid_nn.metrics import significant
from sysid_nn.select.candidates import GLANCE, Plant, recipe

_FEWEST_SAMPLES = 40
_REPEATED = 4
# Of an input's variance. The outputs also help to predict a smooth input that is read with noise.
_UNFORESEEN = 0.03
# Of the response with a direct term: what dropping that may change, and what leaves no likeness.
_HARDLY, _UNLIKE = 0.15, 0.8


def prepared(records: Sequence[Data]) -> tuple[list[Data], list[str]]:
    """Return the records with their channels in one order and no idle input, and notes on that."""
    first, notes = records[0], []
    pairs = aligned(records)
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
    alike = [
        r.replace(u=u[:, kept], y=y, **channels) for r, (u, y) in zip(records, pairs, strict=True)
    ]
    Experiments.of(alike)
    return alike, notes


class Suspects:
    """The outputs that stick out far enough to sway a fit. They are spikes unless `explained`."""

    def __init__(self, records: Sequence[Data]) -> None:
        self.records = list(records)
        self.masks = [_suspect(record) for record in records]
        self.count = int(sum(mask.sum() for mask in self.masks))

    def removed(self) -> list[Data]:
        """Return the records with those outputs missing."""
        pairs = zip(self.records, self.masks, strict=True)
        return [r.replace(y=np.where(mask, np.nan, r.y)) if mask.any() else r for r, mask in pairs]

    @np.errstate(all="ignore")
    def explained_by(self, model: Model) -> bool:
        """Return whether a free run goes over half the way with most of their bursts."""
        shares = []
        for record, mask in zip(self.records, self.masks, strict=True):
            y = model.signature.physical(record)[1]
            order = model.signature.outputs.positions_in(record.output_channels, "output")
            errors = y - model.respond(record, None, 0).outputs
            for own, error, marks in zip(y.T, errors.T, mask.T[order], strict=True):
                excess, error = own - np.nanmedian(own), error - np.nanmedian(error)
                sizes = [np.linalg.norm([error[at], excess[at]], axis=1) for at in stretches(marks)]
                shares += [left / whole for left, whole in sizes]
        return bool(shares and np.median(shares) < 0.5)

    def are_spikes(self) -> bool:
        """Return whether there are some, and no model of the input explains them."""
        if not self.count or not self.records[0].inputs:
            return bool(self.count)
        nk = [max(delay - 1, 0) for delay in input_delays(self.removed())]
        models, bursts = [recipe("oe", 3, 2, nk)], sum(len(stretches(m.any(1))) for m in self.masks)
        # Static curves cannot learn several bursts by heart, as a net on many lags could.
        models += [recipe("nlhw", 3, 2, nk, **GLANCE, disturbance=False)] * (bursts >= _REPEATED)
        for candidate in models:
            with suppress(DataError):
                if self.explained_by(candidate.fit(self.records)):
                    return False
        return True


def _suspect(record: Data) -> Mask:
    codes = wild(record.y)
    return codes | harmful_spikes(record.u, np.where(codes, np.nan, record.y))


def survey(records: list[Data], feedthrough: bool | None, closed_loop: bool | None) -> Plant:
    """Return what the data says of the plant before any fit."""
    first, segments = records[0], Experiments.of(records).segments
    controlled = np.full(len(first.inputs), bool(closed_loop))
    suspect, is_ambiguous = np.zeros_like(controlled), False
    if closed_loop is not False:
        suspect, is_ambiguous = _controllers_terms(liveliest(segments))
        controlled |= suspect | controlled_inputs(segments, _UNFORESEEN)
    return Plant(
        n_inputs=len(first.inputs),
        n_outputs=len(first.outputs),
        n_runs=len(records),
        delays=input_delays(records),
        least_delays=tuple(int(reacts or feedthrough is False) for reacts in controlled),
        controlled=tuple(controlled.tolist()),
        lacks_a_test_signal=bool(suspect.any()),
        may_be_the_controller=is_ambiguous,
        is_step_test=_is_step_test(records),
    )


def input_delays(records: Sequence[Data]) -> tuple[int, ...]:
    """Return each input's delay in samples; 1 if the data cannot tell."""
    try:
        return tuple(np.atleast_1d(delayest(records)).tolist()) if records[0].inputs else ()
    except DataError:
        return (1,) * len(records[0].inputs)


@np.errstate(all="ignore")
def _controllers_terms(segments: Sequence[Segment]) -> tuple[Mask, bool]:
    """Return the inputs whose direct term may be a controller's, and if that explains the log best.

    A set point that is smooth or constant leaves the input no surprise but the output's. An ARX
    model with a direct term is then the controller's inverse, and unlike one without.
    """
    nu, ny = segments[0].u.shape[1], segments[0].y.shape[1]
    suspect, is_ambiguous = np.zeros(nu, dtype=bool), False
    u, y = max(segments, key=lambda segment: len(segment.u))
    depth = affordable_depth(segments, 20, 5)
    for j, i in product(range(nu * (depth > 3)), range(ny)):
        own = of_output(segments, i)
        if np.mean(np.diff(u[:, j]) == 0) > 0.5 or not _share_surprises(own, j, depth):
            continue
        direct = _arx_run(own, u, 4, None)
        runs = (_arx_run(own, u, order, j) for order in (1, 2))
        change, late = min(((_size(run - direct), run) for run in runs), key=lambda pair: pair[0])
        is_better = _size(direct - y[:, i]) < _size(late - y[:, i])
        if not change < (_UNLIKE if is_better else _HARDLY) * min(_size(direct), 1e9):
            suspect[j], is_ambiguous = True, is_ambiguous or is_better
    return suspect, is_ambiguous


def _share_surprises(segments: Sequence[Segment], j: int, depth: int) -> bool:
    """Return whether an input that is not white has most of its surprises with the output."""
    gram, places, count = moments(segments, [range(depth + 1)] * (1 + segments[0].u.shape[1]))
    if count < 3 * len(gram):
        return False
    now = np.array([0, places[1 + j][0]])
    left = unexplained_by(gram, np.setdiff1d(np.arange(len(gram)), now))[np.ix_(now, now)]
    foreseen = gram[now[1], now[1]] / unexplained_by(gram, places[1 + j][1:])[now[1], now[1]]
    is_white = not significant(count * np.log(foreseen), depth, risk=0.01)
    return bool(2 * left[0, 1] ** 2 > left[0, 0] * left[1, 1]) and not is_white


def _arx_run(segments: Sequence[Segment], u: Array, order: int, late: int | None) -> Array:
    """Return the free run of an ARX fit that is never refused; the `late` input acts no sooner."""
    spans = [range(int(j == late), order + 1) for j in range(u.shape[1])]
    gram, places, count = moments(segments, [range(order + 1), *spans])
    ridge = 1e-7 * count * np.eye(len(gram) - 1)
    gains = np.append(-1.0, np.linalg.solve(gram[1:, 1:] + ridge, gram[1:, 0]))
    paths = zip(u.T, places[1:], spans, strict=True)
    parts = [filtered(c, -gains[places[0]], np.pad(gains[at], (s.start, 0))) for c, at, s in paths]
    return np.sum(parts, axis=0)


def _size(signal: Array) -> float:
    return float(np.nan_to_num(np.nanstd(signal), nan=np.inf, posinf=np.inf))


def _is_step_test(records: Sequence[Data]) -> bool:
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
