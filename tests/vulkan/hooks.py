"""Makes every test that uses Vulkan also test that what we hand to the driver is valid.

Outside CI, the tests need only a driver: each check is made if its tool is installed.
"""

import functools
import os

import pytest

from quadrants._devices.vulkan import api, connection
from quadrants._devices.vulkan.queue import VulkanQueue
from quadrants_codegen.spirv.encoder import encode
from quadrants_codegen.spirv.target import SpirvTarget
from tests.optional import IN_CI
from tests.vulkan import tools

# What Debian 12's lavapipe is known to break. CI uses it only on a processor for which conda-forge has none.
_OLD_LAVAPIPE_FAULTS = {
    "folds NaN * 0 to 0": ["test_fast_floats_keep_nan_and_infinity", "test_float_operators_keep_nan_and_infinity"],
    "runs an empty range with a negative step": ["test_ranges"],
    "crashes on it": ["test_load_and_store_are_safe_at_every_edge"],
    "gets the radix sort wrong": [
        "test_a_key_value_sort_from_python",
        "test_sorting_and_summing_by_key_in_one_kernel",
        "test_the_deprecated_names",
    ],
}


def skip_if_the_driver_breaks(test):
    if connection.loop_cap(connection.open_queue()) is not None:
        for fault, names in _OLD_LAVAPIPE_FAULTS.items():
            if test.originalname in names:
                pytest.skip(f"this version of lavapipe {fault}")


def _prefer_a_software_driver():
    """Some tests expect lavapipe's limits and subgroup size. To test a GPU, choose it with QD_VISIBLE_DEVICE."""
    for number, adapter in enumerate(connection.adapters()):
        if adapter.kind == "software" and not adapter.lacks:
            os.environ.setdefault("QD_VISIBLE_DEVICE", str(number))


@functools.cache
def install():
    """Returns why the backend cannot be tested here, or None."""
    missing_tool = tools.missing_tool()
    if missing_tool and IN_CI:
        return missing_tool
    try:
        _prefer_a_software_driver()
        connection.open_queue()
    except api.VulkanError as error:
        return f"{error} (source .ci/install-vulkan)"
    emit, submit = SpirvTarget.emit, VulkanQueue.submit

    def checked_emit(target, *arguments):
        text = emit(target, *arguments)
        if not missing_tool:
            tools.check_module(text, encode(text))
        return text

    def checked_submit(queue):
        ticket = submit(queue)
        tools.assert_no_validation_messages(queue.adapter.instance)
        return ticket

    SpirvTarget.emit, VulkanQueue.submit = checked_emit, checked_submit
    return None
