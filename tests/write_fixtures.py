"""Writes the saved models that are missing, and what they give. Never rewrite one of either."""

import json

import families
import saved_models
from families import FIXTURES
from saved_models import GIVES, OTHERS, behaviour

import sysid_nn as sn
from sysid_nn.io.model_file import VERSION

if __name__ == "__main__":
    for folder, source, names in (
        (FIXTURES, families, families.FAMILIES),
        (OTHERS, saved_models, saved_models.MAKERS),
    ):
        for name in names:
            if not (path := folder / f"{name}.json").exists():
                sn.save(source.fitted(name), path)
            if json.loads(path.read_text("utf-8"))["version"] < VERSION:
                newest = FIXTURES / f"version-{VERSION}" / path.name
                newest.parent.mkdir(exist_ok=True)
                if not newest.exists():
                    sn.save(sn.load(path), newest)
            if not (gives := GIVES / path.name).exists():
                entries = behaviour(sn.load(path)).items()
                lines = (f"{json.dumps(key)}: {json.dumps(value)}" for key, value in entries)
                gives.write_text("{\n" + ",\n".join(lines) + "\n}\n", "utf-8")
