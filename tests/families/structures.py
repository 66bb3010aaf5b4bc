import sysid_nn as sn
from families.nets import QUICK

SMALL = sn.SigmoidNet(3)

FAMILIES = {
    "hammerstein-wiener": lambda data: sn.nlhw(
        data, 2, 1, input_net=SMALL, output_net=SMALL, **QUICK
    ),
    "limits": lambda data: sn.nlhw(
        data, 2, 1, input_net=[sn.Saturation(), sn.DeadZone()], output_net=None, **QUICK
    ),
    "wiener-hammerstein": lambda data: sn.nlwh(data, 0, 1, 1, net=SMALL, **QUICK),
    "neural-state-space": lambda data: sn.nlss(data, 2, net=SMALL, **QUICK),
    "ensemble": lambda data: sn.ensemble(
        [sn.nlarx(data, 1, 1, net=SMALL, seed=s, **QUICK) for s in (0, 1)]
    ),
    "ensemble-trimmed": lambda data: sn.ensemble(
        [sn.nlarx(data, 1, 1, net=SMALL, seed=s, **QUICK) for s in (0, 1, 2, 3)], trim=1
    ),
}
