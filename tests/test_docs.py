"""Every Python block of the README and the docs runs, each page in one namespace."""

import re
from pathlib import Path

import pytest

import sysid_nn as sn

ROOT = Path(__file__).parents[1]
BLOCK = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
PAGES = [
    page
    for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))
    if BLOCK.search(page.read_text("utf-8"))
]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_snippets(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec("\n".join(BLOCK.findall(page.read_text("utf-8"))), {"__name__": "snippet"})


@pytest.mark.parametrize(
    "program",
    sorted(ROOT.glob("tests/released/*/*.txt")),
    ids=lambda path: f"{path.parent.name}-{path.stem}",
)
def test_a_released_manuals_snippets_keep_running(program, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(program.read_text("utf-8"), {"__name__": "snippet"})


def test_the_reference_lists_every_public_name():
    listed = re.findall(
        r"^::: sysid_nn\.(\w+)$", (ROOT / "docs" / "api.md").read_text("utf-8"), re.MULTILINE
    )
    assert sorted(listed) == sorted(sn.__all__)
