"""`kernel.lower(...).stages`: the IR after each pass."""

import itertools
from types import SimpleNamespace

import numpy as np
import pytest

import quadrants as qd
from quadrants_codegen import module, target
from quadrants_codegen.ir import ops
from quadrants_codegen.ir.interpreter import Interpreter
from quadrants_codegen.ir.nodes import Property, parallel_loop
from quadrants_codegen.ir.parser import parse, parse_all
from quadrants_codegen.passes.pipeline import KERNEL_PASSES

archS = ["cpu", "cuda", "vulkan"]


@qd.func
def square(x):
    return x * x


@qd.kernel
def shift_and_square(x: qd.types.ndarray()):
    x[0] += 1
    for i in x:
        x[i] = square(x[i])


@pytest.fixture(autouse=True)
def session():
    qd.init(qd.python)
    yield
    qd.reset()


def lowered(arch):
    return shift_and_square.lower(np.zeros(3, np.int32), arch=getattr(qd, arch))


@pytest.mark.parametrize("arch", archS)
def test_the_whole_kernel_comes_first_and_then_each_task(arch):
    result = lowered(arch)
    groups = [(task, [*stages]) for task, stages in itertools.groupby(result.stages, lambda stage: stage.task)]
    assert [task for task, _ in groups] == [None, 0, 1] and len(result.modules) == 2
    (_, whole), *tasks = groups
    own = ["accumulate_in_results", "move_large_frames"] * (arch != "cpu")
    assert [stage.name for stage in whole] == [*(step.name for step in KERNEL_PASSES), *own, "split_tasks"]
    assert [bool(parallel_loop(task.body)) for task in parse_all(whole[-1].ir)] == [False, True]
    for _, stages in tasks:
        names = [stage.name for stage in stages]
        assert Property.LEGAL in parse(stages[-1].ir).properties
        is_flat = [Property.LOGICAL not in parse(stage.ir).properties for stage in stages]
        assert is_flat.index(True) == names.index("lower_layouts")  # So each text is from after its pass.


def test_the_stages_of_the_whole_kernel_compute_what_the_source_says():
    kernels = [parse(stage.ir) for stage in lowered("cpu").stages[: len(KERNEL_PASSES)]]
    for kernel in kernels:
        assert all(node.op is not ops.CALL for node in kernel.nodes())
        Interpreter(kernel).run([], [x := np.array([1, 3, 4], np.int32)])
        assert x.tolist() == [4, 9, 16]


def test_each_stage_has_the_time_of_its_own_pass(monkeypatch):
    """The clock advances by one second whenever it is read."""
    result, clock = lowered("cuda"), SimpleNamespace(perf_counter=itertools.count().__next__)
    for owner in (module, target):
        monkeypatch.setattr(owner, "time", clock)
    assert {stage.seconds for stage in result.stages} == {1}


def test_stages_are_worked_out_once_and_need_no_session():
    result, expected = lowered("cpu"), [stage.ir for stage in lowered("cpu").stages]
    qd.reset()
    assert [stage.ir for stage in result.stages] == expected and result.stages is result.stages
