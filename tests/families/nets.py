import sysid_nn as sn

QUICK = {"penalty": 0.1, "max_iterations": 25}

FAMILIES = {
    "narx-default": lambda data: sn.nlarx(data, 1, 1, 1, net=sn.SigmoidNet(3)),
    "narx-sigmoid": lambda data: sn.nlarx(data, 1, 2, 1, net=sn.SigmoidNet(4), **QUICK),
    "narx-prediction": lambda data: sn.nlarx(
        data, 1, 2, 0, net=sn.SigmoidNet(4, "logistic"), focus="prediction", **QUICK
    ),
    "narx-rbf": lambda data: sn.nlarx(data, 1, 1, 1, net=sn.RBF(4), **QUICK),
    "narx-nrbf": lambda data: sn.nlarx(data, 1, 1, 1, net=sn.NRBF(4), **QUICK),
    "narx-polynomial": lambda data: sn.nlarx(data, 1, 1, 1, net=sn.Polynomial(3, terms=4), **QUICK),
    "narx-piecewise": lambda data: sn.nlarx(data, 1, 1, 1, net=sn.PiecewiseLinear(2), **QUICK),
    "narx-mlp": lambda data: sn.nlarx(data, 1, 1, 1, net=sn.MLP([4, 3]), **QUICK),
}
