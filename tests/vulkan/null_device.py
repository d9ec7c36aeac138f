"""A pytest plugin that hands the tests' kernels to AMD's compiler, in Mesa's RADV driver, with no GPU.

    QD_TEST_BACKENDS=vulkan python -m pytest -p tests.vulkan.null_device tests/simt

RADV's null device has a real chip's features and limits, and compiles for it, but has no memory and runs nothing. So a
test ends, and passes, when it first needs a result. Until then, every error counts, and so does every message from
`spirv-val` or the validation layer. The compiler checks its own work, and aborts if that is wrong.
"""

import glob
import itertools
import os
import types

import pytest

from quadrants._devices.vulkan import connection
from quadrants._devices.vulkan.queue import VulkanQueue
from tests.vulkan import tools

(os.environ["VK_ICD_FILENAMES"],) = glob.glob("/usr/share/vulkan/icd.d/radeon_icd*.json")
os.environ.setdefault("RADV_FORCE_FAMILY", "navi21")
os.environ |= {"ACO_DEBUG": "validateir,validatera", "MESA_SHADER_CACHE_DISABLE": "true"}


class NeedsResult(BaseException):
    """No test catches this by accident."""


class NullQueue(VulkanQueue):
    compiled = 0

    def __init__(self, adapter):
        assert "RADV" in adapter.driver.upper() and adapter.subgroup_size == 64, str(adapter)
        self._open_device(adapter)
        self._addresses = itertools.count(1 << 36, 1 << 36)

    def compile(self, code, block_dim):
        pipeline = super().compile(code, block_dim)
        tools.assert_no_validation_messages(self.adapter.instance)
        NullQueue.compiled += 1
        return pipeline

    def allocate(self, size):
        if size > self.adapter.max_allocation:
            raise MemoryError
        return types.SimpleNamespace(address=next(self._addresses), size=size)

    def read(self, *arguments):
        raise NeedsResult

    zero = write = copy = dispatch = submit = submit_unless_small = synchronize = lambda *arguments: None


connection.VulkanQueue = NullQueue


def pytest_collection_modifyitems(items):
    """The ranks of MPI are other processes, which do not have this plugin."""
    on_vulkan = [
        item for item in items if hasattr(item, "callspec") and item.callspec.params.get("backend") == "vulkan"
    ]
    items[:] = [item for item in on_vulkan if item.path.name != "test_ranks.py"]


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    try:
        return (yield)
    except NeedsResult:
        if item.get_closest_marker("xfail"):
            pytest.skip("only a result could show the expected failure")


@pytest.fixture(scope="session", autouse=True)
def something_is_compiled():
    yield
    assert NullQueue.compiled


def pytest_terminal_summary(terminalreporter):
    if NullQueue.compiled:
        terminalreporter.write_line(f"RADV compiled {NullQueue.compiled} modules for {os.environ['RADV_FORCE_FAMILY']}")
