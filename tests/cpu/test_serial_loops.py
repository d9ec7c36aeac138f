"""Which loops are left to LLVM's vectoriser."""

import numpy as np
import pytest

import quadrants as qd
from quadrants._devices.cpu import jit
from quadrants_codegen.abi import Variant
from quadrants_codegen.cpu.target import CpuTarget
from quadrants_codegen.ir.parser import parse
from quadrants_codegen.module import Module


@pytest.mark.parametrize(("index", "is_vectorised"), [("%i, i32(0)", False), ("i32(0), %i", True)])
def test_llvm_vectorises_a_serial_loop_only_along_the_last_axis(index, is_vectorised):
    powers = "".join(f"    %{k + 1}: f32 = mul %{k}, %old\n" for k in range(20))
    kernel = parse(f"""
global @x: f32[?, ?]
kernel k($n: i32, @x) -> () [logical]
  %i: i32 = for i32(0), $n
    %old: f32 = load @x[{index}]
    %0: f32 = mul %old, %old
{powers}    store @x[{index}], %20
""")
    module = Module(kernel, CpuTarget(jit.host()))
    (task,) = module.schedule.tasks
    assembly = jit.assembly(module.lower(task, Variant.plain(kernel)).text)
    assert ("mulps" in assembly or ".4s" in assembly) == is_vectorised


def test_a_large_serial_kernel_sees_its_own_writes_through_overlapping_arguments():
    @qd.kernel
    def accumulate(total: qd.types.ndarray(), step: qd.types.ndarray(), n: qd.i32):
        if n > 0:
            for _ in qd.static(range(30)):
                for _ in range(n):
                    for _ in qd.static(range(12)):
                        total[0] = (total[0] + step[0]) % 1009

    qd.init(arch=qd.cpu)
    x, apart = np.ones(1, np.int32), np.ones(1, np.int32)
    accumulate(x, x, 3)
    accumulate(apart, np.full(1, 5, np.int32), 3)
    assert [x[0], apart[0]] == [pow(2, 30 * 3 * 12, 1009), (1 + 5 * 30 * 3 * 12) % 1009]
    assert any(stage.name == "eliminate_redundant_loads" for stage in accumulate.lower(x, x, 3).stages)
