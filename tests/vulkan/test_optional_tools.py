"""An ordinary desktop has a driver, but neither the validation layer nor Khronos's tools. The tests must run there."""

import os
import subprocess
import sys
from pathlib import Path

TESTS = [
    "test_queue.py::test_the_validation_layer_would_notice_a_missing_barrier",
    "test_device.py::test_a_local_array_that_would_crash_the_driver_is_refused_where_it_cannot_move",
    "test_device.py::test_without_a_driver_there_is_a_reason_and_still_a_compiler",
]


def run_with_only_a_driver(empty_folder, **variables):
    environment = {name: value for name, value in os.environ.items() if name not in ("CI", "QD_VULKAN_VALIDATE")}
    environment |= {"VK_LAYER_PATH": str(empty_folder), "QD_TEST_SPIRV_TOOLS": str(empty_folder), **variables}
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", *TESTS]
    return subprocess.run(command, cwd=Path(__file__).parent, env=environment, capture_output=True, text=True).stdout


def test_a_driver_is_enough_outside_ci(device, tmp_path):
    assert "\n2 passed, 1 skipped" in run_with_only_a_driver(tmp_path)


def test_ci_insists_on_every_tool(device, tmp_path):
    assert "\n1 passed, 2 errors" in run_with_only_a_driver(tmp_path, CI="true")
