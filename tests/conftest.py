"""The `backend` fixture, through which language tests run on every backend.

`QD_TEST_BACKENDS=cpu,python` narrows a run. A backend whose driver or tools are missing skips, except in CI.
"""

import functools
import importlib
import itertools
import os
import types
import warnings

import pytest

import quadrants as qd
from quadrants._devices.cache import DiskCache
from quadrants._runtime import loader
from tests.optional import unavailable

BACKENDS = ("cpu", "python", "vulkan", "cuda")
SELECTED = os.environ.get("QD_TEST_BACKENDS", ",".join(BACKENDS)).split(",")

os.environ["QD_VERIFY_IR"] = "1"
# A kernel that came from the disk would not pass through the verifier, `spirv-val` or `ptxas`.
os.environ["QD_OFFLINE_CACHE"] = "0"


def pytest_configure(config):
    config.addinivalue_line("markers", "backends(*names): run only on these backends")
    config.addinivalue_line("markers", "options(**options): give these options to qd.init")


def pytest_generate_tests(metafunc):
    if "backend" in metafunc.fixturenames:
        marker = metafunc.definition.get_closest_marker("backends")
        names = [name for name in (marker.args if marker else BACKENDS) if name in SELECTED]
        metafunc.parametrize("backend", names, indirect=True)


@functools.cache
def obstacle(name):
    """Why a backend cannot be tested here, or None."""
    return importlib.import_module(f"tests.{name}.hooks").install() if name in ("vulkan", "cuda") else None


@pytest.fixture(scope="session", autouse=True)
def native_executor():
    """With it loaded from the start, a kernel's first launch goes through Python, and its later ones are native."""
    loader.load(DiskCache(None, 0))


@pytest.fixture
def backend(request):
    """The name of the backend on which the runtime has been started."""
    name = request.param
    if reason := obstacle(name):
        unavailable(reason)
    if name == "vulkan":
        importlib.import_module("tests.vulkan.hooks").skip_if_the_driver_breaks(request.node)
    marker = request.node.get_closest_marker("options")
    with warnings.catch_warnings():  # Some tests turn warnings into errors, and this one is about the driver.
        warnings.filterwarnings("ignore", ".* silently ends a thread's loops")
        qd.init(arch=getattr(qd, name), enable_fallback=False, **(marker.kwargs if marker else {}))
    yield name
    qd.reset()


@pytest.fixture
def define(tmp_path):
    """Makes a module of source text, below a first line that imports `qd`."""
    numbers = itertools.count()

    def define(source):
        path = tmp_path / f"defined{next(numbers)}.py"
        path.write_text(f"import quadrants as qd\n{source}\n", encoding="utf-8")
        module = types.ModuleType(path.stem)
        module.__file__ = str(path)
        exec(compile(path.read_bytes(), path, "exec"), vars(module))
        return module

    return define
