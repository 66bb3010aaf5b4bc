"""The public interface is consistent with itself."""

import inspect

import numpy as np
import plants
import pytest

import sysid_nn as sn

ORDERS = {
    "arx": (1, 1),
    "armax": (1, 1, 1),
    "bj": (1, 1, 1, 1),
    "iv": (1, 1),
    "oe": (1, 1),
    "n4sid": (1,),
    "ssest": (1,),
    "tfest": (1,),
    "procest": ("P1",),
    "impulseest": (),
    "nlarx": (1, 1),
    "nlhw": (1, 1),
    "nlwh": (0, 1, 1),
    "nlss": (1,),
}


@pytest.mark.parametrize("name", ORDERS)
def test_every_estimator_takes_data_first_and_shrugs_off_spikes_when_asked(name):
    estimate = getattr(sn, name)
    assert next(iter(inspect.signature(estimate).parameters)) == "data"
    data = plants.linear([0, 0.3], [1, -0.7], noise=0.01)
    spiky = data.replace(y=data.y + 10 * (np.arange(400) % 50 == 25)[:, None])
    model = estimate(spiky, *ORDERS[name], loss="robust")
    assert model.training.outliers >= 8
    assert sn.compare(data, model).fit.iloc[0, 0] > 96


def test_nets_estimators_share_their_training_options():
    shared = ["penalty", "early_stopping", "method", "starts", "max_iterations", "test"]
    for estimate in (sn.regress, sn.nlarx, sn.nlhw, sn.nlwh, sn.nlss):
        assert [p for p in inspect.signature(estimate).parameters if p in shared] == shared


@pytest.mark.parametrize("name", sn.__all__)
def test_every_public_name_is_documented(name):
    # A dataclass without a docstring is given its signature as one, and a subclass inherits none.
    doc = getattr(sn, name).__doc__
    assert doc and not doc.startswith(f"{name}(")


@pytest.mark.parametrize("name", [name for name, orders in ORDERS.items() if len(orders) > 1])
def test_orders_in_one_list_are_refused_with_the_call_to_write(name):
    orders = list(ORDERS[name])
    with pytest.raises(sn.SettingError, match=rf"Write {name}\(data, {str(orders)[1:-1]}\)"):
        getattr(sn, name)(plants.linear([0, 0.3], [1, -0.7]), orders)


@pytest.mark.parametrize("name", ORDERS)
def test_one_signal_in_two_units_is_refused_as_two_inputs(name):
    data = plants.linear([0, 0.3], [1, -0.7])
    twice = data.replace(u=np.hstack([data.u, 32 + 1.8 * data.u]), inputs=["°C", "°F"])
    with pytest.raises(sn.DataError, match="'°F' follows exactly from '°C'"):
        getattr(sn, name)(twice, *ORDERS[name])


def test_inspect_names_an_input_that_is_the_sum_of_others_in_each_experiment():
    a, b, c = np.random.default_rng(0).normal(size=(3, 200))
    summed, apart = (
        sn.Data(u=np.column_stack([a, c, b, a + b + own * c**2]), y=c, inputs=list("acbs"))
        for own in (0, 1e-3)
    )
    first, second = sn.inspect([summed, apart])
    assert first.findings[0].startswith("'s' follows exactly from 'a', 'b',")
    assert not second.findings
