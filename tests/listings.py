"""Keeps the compiler's output in the walk-throughs true. `python -m tests.listings` rewrites it.

A fenced block that follows a line `<!-- listing: EXPRESSION -->` holds the value of that expression. The expression
sees the variables of the page's own Python blocks, and the functions in `_HELPERS`.
"""

import re
import runpy
import tempfile
from pathlib import Path

import llvmlite.binding as llvm

from quadrants._devices.cpu import jit
from tests.cpu.processors import PROCESSORS, running_as
from tests.test_docs import ROOT, code_of

PAGES = sorted((ROOT / "docs/source").glob("walkthrough_*.md"))
_LISTING = re.compile(r"^(<!-- listing: (.*) -->\n```\w+\n)(?s:.*?)^```", re.MULTILINE)


def stage(lowered, name):
    """The IR after the first run of a pass."""
    return next(each.ir for each in lowered.stages if each.name == name)


def assembly(lowered):
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    return re.sub(r"\t\.p2align.*\n", "", jit.assembly(lowered.modules[0], PROCESSORS["avx2"]))


def excerpt(text, first, last):
    """The lines from the first that matches one pattern to the next that matches another."""
    return re.search(rf"^.*{first}(?s:.*?){last}.*$", text, re.MULTILINE)[0]


_HELPERS = {"stage": stage, "assembly": assembly, "excerpt": excerpt}


def _tidied(text):
    """Removes the notes of source lines, which count the lines of a temporary script."""
    text = re.sub(r"^ *; \w+:\d+\n| +# \w+:\d+$", "", text, flags=re.MULTILINE)
    return "\n".join(line.expandtabs(8).rstrip() for line in text.splitlines() if line.strip())


def evaluate(page):
    """The page's text with its listings made afresh, and the variables of its Python blocks."""
    text = page.read_text("utf-8")
    with tempfile.TemporaryDirectory() as folder, running_as("avx2", always_vectorises=False):
        script = Path(folder, "page.py")
        script.write_text(code_of(page), "utf-8")
        names = runpy.run_path(str(script))
        return _LISTING.sub(lambda found: f"{found[1]}{_tidied(eval(found[2], _HELPERS | names))}\n```", text), names


if __name__ == "__main__":
    for path in PAGES:
        path.write_text(evaluate(path)[0], "utf-8")
