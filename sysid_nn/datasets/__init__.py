"""The example record that comes with the package."""

from importlib.resources import as_file, files

from sysid_nn.data.record import Data
from sysid_nn.io.read import read


def mr_damper() -> Data:
    """Return a simulated test of a magneto-rheological damper: a Bouc-Wen model with noise.

    >>> mr_damper()
    Data: 3500 samples, dt = 0.005
      inputs:  velocity [cm/s]
      outputs: force [N]
    """
    with as_file(files(__name__) / "mr_damper.csv") as path:
        return read(path, "velocity", "force").replace(units={"velocity": "cm/s", "force": "N"})
