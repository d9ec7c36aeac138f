"""The command for a machine with a GPU runs at small sizes, and would notice a wrong result."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.cuda import hooks

_SCRIPT = Path(__file__).parents[2] / "benchmarks" / "gpu.py"


@pytest.fixture
def run(simulator, tmp_path):
    from cuda.bindings import nvrtc

    try:
        nvrtc.nvrtcVersion()
    except RuntimeError:
        pytest.skip("the hand-written CUDA needs NVRTC, which PyTorch's CUDA build installs")

    def run(preparation):
        code = f"import runpy, sys; sys.path.insert(0, {str(_SCRIPT.parent)!r}); {preparation}"
        code += f"; runpy.run_path({str(_SCRIPT)!r}, run_name='__main__')"
        command = [sys.executable, "-c", code, "--small", "--types", "u32", "--output", tmp_path / "table.md"]
        result = subprocess.run(command, env=hooks.child_environment(), capture_output=True, text=True, check=False)
        assert "Traceback" not in result.stderr, result.stderr
        return result.returncode, (tmp_path / "table.md").read_text("utf-8")

    return run


def test_every_row_is_right_except_one_whose_reference_is_spoilt(run):
    status, table = run("import numpy; from suite import gpu_checks; gpu_checks._BITWISE['xor'] = numpy.bitwise_or")
    wrong = [line for line in table.splitlines() if "WRONG" in line or "ERROR" in line or "not run" in line]
    assert status == 1 and wrong == ["| atomic_xor, global | WRONG |", "| atomic_xor, shared | WRONG |"]
    assert table.count("| right |") == 31 and "| stencil | right | - | - | - | - |" in table
    assert "nothing is timed" in table
