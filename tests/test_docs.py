"""The Python blocks of each page run, in order, as one script. What the pages list is what the code has."""

import importlib.util
import re
import runpy
from pathlib import Path

import pytest

import quadrants as qd
from quadrants._cli import main
from quadrants._lang import trace
from tests.optional import IN_CI

ROOT = Path(__file__).parent.parent
GUIDE = ROOT / "docs/source/user_guide"
BLOCK = re.compile(r"^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)
PAGES = [
    page for page in (*ROOT.glob("*.md"), *sorted(GUIDE.parent.rglob("*.md"))) if BLOCK.search(page.read_text("utf-8"))
]


def code_of(page):
    """A page's Python blocks as one script. PyTorch is too large for the `dev` extra, so only CI requires it."""
    blocks = BLOCK.findall(page.read_text("utf-8"))
    if not IN_CI and not importlib.util.find_spec("torch"):
        blocks = [block for block in blocks if "import torch" not in block]
    return "\n".join(blocks)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_the_code_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("QD_GUI_DISPLAY", "none")
    monkeypatch.setenv("QD_GUI_FRAMES", "10")
    script = tmp_path / "page.py"
    script.write_text(code_of(page), "utf-8")
    try:
        runpy.run_path(str(script), run_name="__main__")
    finally:
        qd.reset()


@pytest.mark.parametrize("name", ["README.md", "CONTRIBUTING.md"])
def test_links_lead_somewhere(name):
    links = re.findall(r"\]\(([^)#]+)", (ROOT / name).read_text("utf-8"))
    assert links and [link for link in links if not (ROOT / link).exists()] == []


def test_the_readme_lists_every_page_of_the_guide():
    text = (ROOT / "README.md").read_text("utf-8")
    assert [page.name for page in GUIDE.glob("*.md") if f"user_guide/{page.name})" not in text] == []


def test_every_option_is_listed():
    text = (GUIDE / "options.md").read_text("utf-8")
    assert [name for name in dir(qd.cfg) if name[0] != "_" and f"`{name}`" not in text] == []


def test_every_limit_is_listed():
    text = (GUIDE / "errors.md").read_text("utf-8")
    limits = {name: value for name, value in vars(trace).items() if name.startswith("MAX_")}
    shown = [f"{value >> 10} KiB" if name.endswith("BYTES") else f"{value:,}" for name, value in limits.items()]
    assert shown and [limit for limit in shown if f"| {limit} |" not in text] == []


def test_the_first_example(backend, capsys):
    assert main(["example", "histogram", "--arch", backend, "--samples", "500"]) == 0
    assert "match NumPy's" in capsys.readouterr().out
