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
    "miscompiles the fences with which a pipe's cells hand over their data": [
        "test_results_do_not_depend_on_the_number_of_slots",
        "test_each_fault_is_reported_and_leaves_the_pipe_as_new",
        "test_code_around_the_cells_runs_once",
        "test_one_launch_runs_every_round_of_every_loop",
        "test_rings_in_device_memory",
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
