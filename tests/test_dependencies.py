"""Every package that the source imports is one that pyproject.toml declares for users."""

import ast
import re
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
OURS = ("quadrants", "quadrants_codegen")
DISTRIBUTIONS = {"PIL": "pillow", "pygame": "pygame-ce", "imageio_ffmpeg": "imageio-ffmpeg"}


def imported_distributions(source):
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            modules = [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom) and not node.level:
            modules = [f"{node.module}.{alias.name}" for alias in node.names]
        else:
            continue
        for first, *rest in (module.split(".") for module in modules):
            if first not in (*sys.stdlib_module_names, *OURS):
                # Several distributions share the namespace `cuda`.
                yield f"cuda-{rest[0]}" if first == "cuda" else DISTRIBUTIONS.get(first, first)


def test_every_imported_package_is_declared():
    project = pytest.importorskip("tomllib").loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = [names for extra, names in project["optional-dependencies"].items() if extra != "dev"]
    declared = {re.match(r"[\w-]+", name)[0] for names in (project["dependencies"], *extras) for name in names}
    files = [file for folder in ("quadrants", "codegen") for file in (ROOT / folder).rglob("*.py")]
    imported = {name for file in files for name in imported_distributions(file.read_bytes())}
    assert {"numpy", "cuda-bindings"} <= imported
    assert imported - declared == set()
