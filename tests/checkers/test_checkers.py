"""What pyright and mypy make of programs, and that the stubs describe the names that exist.

Each checker runs once, on all programs together.
"""

import ast
import functools
import importlib
import inspect
import json
import os
import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import quadrants as qd
from quadrants._config import IGNORED
from quadrants._lang.arrays import ArrayView
from quadrants._runtime.kernel import Kernel
from quadrants._unsupported import UnsupportedName
from tests.test_docs import PAGES, ROOT, code_of

HERE = Path(__file__).parent
STUBS = sorted((ROOT / "quadrants").rglob("*.pyi"))
MYPY_SETTINGS = """
[mypy]
# The guide recommends these two.
check_untyped_defs = True
allow_redefinition = True
# These two are the parts of --strict that our own declarations could offend.
implicit_reexport = False
strict_equality = True
# Reading PyTorch would take longer than all the rest.
[mypy-torch.*]
follow_imports = skip
"""


def pyright(folder):
    (folder / "pyrightconfig.json").write_text('{"typeCheckingMode": "standard"}')
    report = json.loads(run(folder, "pyright", "--outputjson", "--pythonpath", sys.executable))
    return [
        (each["file"], each["range"]["start"]["line"] + 1, each["message"]) for each in report["generalDiagnostics"]
    ]


def mypy(folder):
    (folder / "mypy.ini").write_text(MYPY_SETTINGS)
    report = map(json.loads, run(folder, "mypy", "--output=json", f"--cache-dir={os.devnull}", ".").splitlines())
    return [(each["file"], each["line"], each["message"]) for each in report if each["severity"] == "error"]


def run(folder, *command):
    # Without the second variable, pyright's launcher would ask the network for a newer release.
    variables = {"PYTHONPATH": f"{ROOT}{os.pathsep}{ROOT / 'codegen'}", "PYRIGHT_PYTHON_IGNORE_WARNINGS": "1"}
    done = subprocess.run(
        [sys.executable, "-m", *command], cwd=folder, env=os.environ | variables, capture_output=True, text=True
    )
    assert done.returncode == 1 and done.stdout, done.stdout + done.stderr  # The planted mistakes make it 1.
    return done.stdout


def resolve(name):
    return functools.reduce(lambda owner, part: getattr(owner, part, None), name.split(".")[1:], qd)


def use_of(name):
    """A statement that reads the name. If it is a function, the statement gives it each parameter by keyword."""
    path, _, member = name.rpartition(".")
    owner, thing = resolve(path), resolve(name)
    is_on_instance = inspect.isclass(owner) and not isinstance(thing, owner)
    expression = f"cast({path}, value).{member}" if is_on_instance else name
    if not (inspect.isfunction(thing) or inspect.ismethod(thing)):
        return f"print({expression})"
    parameters = inspect.signature(thing).parameters.values()
    keywords = [p.name for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY) and p.name != "self"]
    if any(p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD, p.POSITIONAL_ONLY) for p in parameters):
        return f"print({expression})"
    return f"{expression}({', '.join(f'{keyword}=value' for keyword in keywords)})"


def public_names_in_use():
    names = (ROOT / "tests/public_names.txt").read_text().split()
    # To a checker, an `NDArray` is the array. The members of the annotation itself are also listed under `ndarray`.
    uses = [
        use_of(name) for name in names if not isinstance(resolve(name), UnsupportedName) and ".NDArray." not in name
    ]
    uses += [f"qd.init({name}=qd.cfg.{name})" for name in dir(qd.cfg) if name[0] != "_"]
    header = "from typing import Any, cast\nimport quadrants as qd\n"
    return header + "".join(f"def use_{number}(value: Any): {use}\n" for number, use in enumerate(uses))


@pytest.fixture(scope="module")
def programs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("programs")
    for page in PAGES:
        name = re.sub(r"\W", "_", str(page.relative_to(ROOT)))
        (folder / f"{name}.py").write_text(code_of(page), "utf-8")
    for program in (HERE / "correct.py", HERE / "mistakes.py"):
        shutil.copy(program, folder)
    for example in (ROOT / "quadrants/_examples").glob("*.py"):
        if "@qd.kernel" in example.read_text("utf-8"):
            shutil.copy(example, folder / f"example_{example.name}")
    (folder / "public_names.py").write_text(public_names_in_use())
    return folder


@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # Deprecated names are public too.
@pytest.mark.timeout(300)
@pytest.mark.parametrize("checker", [pyright, mypy])
def test_a_checker_reports_the_planted_mistakes_and_nothing_else(checker, programs):
    lines = {path.name: path.read_text("utf-8").splitlines() for path in programs.glob("*.py")}
    planted = {("mistakes.py", n) for n, line in enumerate(lines["mistakes.py"], 1) if line.endswith("# wrong")}
    reported = {(Path(file).name, line): message for file, line, message in checker(programs)}
    problems = [
        f"{file}:{line}: {lines[file][line - 1].strip()}\n    {reported.get((file, line), 'It is not reported.')}"
        for file, line in sorted(planted ^ reported.keys())
    ]
    assert planted and not problems, "\n".join(problems)


def test_the_correct_program_runs():
    try:
        runpy.run_path(str(HERE / "correct.py"))
    finally:
        qd.reset()


@pytest.mark.parametrize("stub", [stub for stub in STUBS if stub.with_suffix(".py").exists()], ids=lambda s: s.stem)
def test_a_stub_exports_what_its_module_exports(stub):
    module = importlib.import_module(".".join(stub.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"))
    (listed,) = [node.value for node in ast.parse(stub.read_text()).body if "__all__" in declared(node)]
    assert ast.literal_eval(listed) == module.__all__


def members_in_stubs(*classes):
    found = [node for stub in STUBS for node in ast.parse(stub.read_text()).body if isinstance(node, ast.ClassDef)]
    return public(name for node in found if node.name in classes for member in node.body for name in declared(member))


def public(names):
    return {name for name in names if name[0] != "_"}


def test_classes_that_do_not_extend_the_real_ones_have_their_members():
    assert members_in_stubs("Matrix") == public(dir(qd.Matrix))
    assert members_in_stubs("Vector") <= public(dir(qd.Vector))
    assert members_in_stubs("StructField") <= public(dir(qd.StructField))
    assert members_in_stubs("_Launcher") == public(dir(Kernel))
    assert members_in_stubs("_Elements", "_InKernel") == public(dir(ArrayView)) | {"itemsize", "element_shape"}
    assert members_in_stubs("_Ignored") == public(IGNORED)


def declared(node):
    if isinstance(node, ast.FunctionDef):
        return [node.name]
    targets = [node.target] if isinstance(node, ast.AnnAssign) else getattr(node, "targets", [])
    return [target.id for target in targets]


def test_each_declared_swizzle_has_its_declared_size():
    *_, swizzles = ast.parse((ROOT / "quadrants/_api/swizzles.pyi").read_text()).body
    sizes = {name: re.findall(r"\d", ast.unparse(node.value)) for node in swizzles.body for name in declared(node)}
    vector = qd.Vector([1, 2, 3, 4])
    assert sizes == {name: [str(len(getattr(vector, name)))] if name[1:] else [] for name in sizes}
    assert all(hasattr(vector, name) for name in sizes)
    assert sum(set(name) <= set("xyzw") for name in sizes) == 4 + 4**2 + 4**3 + 4**4
