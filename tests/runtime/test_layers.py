"""What `lint-imports` cannot check: references to the package's modules by a string, and the upward services."""

import re
from pathlib import Path

import quadrants as qd
from quadrants._services import Services

PACKAGE = Path(qd.__file__).parent
BY_STRING = re.compile(r"""(import_module\(|__import__\(|sys\.modules(\[|\.get\())\s*f?["'](quadrants\b|\.)""")


def test_a_module_is_named_by_a_string_only_from_above():
    found = {
        path.relative_to(PACKAGE).as_posix()
        for path in PACKAGE.rglob("*.py")
        if BY_STRING.search(path.read_text(encoding="utf-8"))
    }
    assert found == {
        "__init__.py",  # It imports the libraries on first use.
        "_cli/__init__.py",  # It imports its own commands.
        "_cli/example.py",  # It imports the examples.
        "_runtime/lifecycle.py",  # It imports the chosen backend from `_devices`.
        "_wiring.py",  # It supplies `Services.package`.
    }


def test_every_declared_service_is_supplied_and_no_other():
    assert {name for name in vars(Services) if not name.startswith("_")} == set(Services.__annotations__)
