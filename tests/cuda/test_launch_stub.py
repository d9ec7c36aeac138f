"""The native launch stub, against the Python one."""

import ctypes
import os
import re
import threading
from pathlib import Path

import numpy as np
import pytest

import quadrants as qd
from quadrants._devices.cuda import open_device
from quadrants._devices.cuda.records import ESTIMATES, SIGNATURES
from quadrants_codegen.gpu import grid
from tests.optional import unavailable

cu = pytest.importorskip("cuda.bindings.driver")

pytestmark = [pytest.mark.backends("cuda"), pytest.mark.usefixtures("backend")]
Integers = qd.types.ndarray(qd.i32, 1)


def native_calls(simulator, action):
    before = simulator.counters["native calls"]
    action()
    return simulator.counters["native calls"] - before


def test_the_signatures_are_those_of_nvidias_header():
    from cuda.pathfinder import find_nvidia_header_directory

    from tests.ptxsim.entry_points import PARAMETERS

    folder = find_nvidia_header_directory("cudart") or unavailable("cuda.h is missing: install nvidia-cuda-runtime")
    header = Path(folder, "cuda.h").read_text()
    sizes = {"unsigned int": 4, "unsigned char": 1, "size_t": 8, "CUdeviceptr": 8}
    sizes |= dict.fromkeys(("CUcontext", "CUfunction", "CUstream", "CUevent"), 8)
    for name, signature in SIGNATURES.items():
        declared = re.search(rf"^CUresult CUDAAPI {name}\(([^)]*)\)", header, re.MULTILINE)[1].split(",")
        assert signature == tuple(8 if "*" in each else sizes[" ".join(each.split()[:-1])] for each in declared)
        assert signature == tuple(map(ctypes.sizeof, PARAMETERS[name]))


def test_every_estimate_of_a_grid_has_a_native_form():
    assert set(ESTIMATES) == {"const", "argument", *grid._ESTIMATES}


@pytest.mark.parametrize(
    "loop",
    [
        "range(m, n)",
        "range(-n, abs(m) * 3 + 1)",
        "range(min(n, 9000) // 3, max(m, n << 1) >> 1)",
        "range(qd.raw_div(n, max(m, 1)))",
        "range(n if m < n else m if m != 7 else 300 * (n == 5) + 200 * (n <= m))",
        "range(qd.i64(n) + small)",
        "qd.ndrange(n // 100, (m, m + 40))",
        "range(x[1])",
        "x",
    ],
)
def test_both_launch_stubs_give_the_driver_the_same_launches(simulator, launches, define, monkeypatch, loop):
    source = (
        f"def walk(x: qd.types.ndarray(), m: int, n: int, small: qd.i8):\n  for _ in qd.grouped({loop}):\n    x[0] = m"
    )
    walk = define("@qd.kernel\n" + source.replace("qd.grouped(range", "(range")).walk
    x, stream = qd.ndarray(qd.i32, 700), qd.create_stream()
    monkeypatch.setattr("tests.ptxsim.driver.launch", lambda *arguments: None)
    walk(x, 0, 0, 0)
    for arguments in [(0, 0, 0), (-300, 1000, -128), (7, 5, 127), (900, 129, -1), (1, 128, 1), (3, 10**8, 0)]:
        launches.clear()
        assert native_calls(simulator, lambda: walk(x, *arguments, qd_stream=stream))  # noqa: B023
        native = launches.copy()
        launches.clear()
        stream._inner.workspace = stream._inner._scratch
        stream._inner._state.is_busy = 1
        assert not native_calls(simulator, lambda: walk(x, *arguments, qd_stream=stream))  # noqa: B023
        stream._inner._state.is_busy = 0
        assert launches == native
    qd.sync()


@pytest.mark.options(debug=True)
def test_results_failures_and_graph_loops_are_native(simulator):
    @qd.kernel(graph=True)
    def halve(x: Integers, more: qd.types.ndarray(qd.i32, 0)) -> int:
        rounds = 0
        while qd.graph.do_while(more):
            for i in x:
                assert x[i] != 5, "five"
                x[i] //= 2
            rounds += 1
            more[None] = x[0] > 0
        return rounds

    x, more, results = qd.ndarray(qd.i32, 2), qd.ndarray(qd.i32, ()), []
    halve(x, more)
    for start in (8, 100):
        x.fill(start)
        assert native_calls(simulator, lambda: results.append(halve(x, more)))
    assert results == [4, 7]
    x.fill(20)
    with pytest.raises(qd.QuadrantsAssertionError, match="five"):
        halve(x, more)


def test_what_the_native_stub_leaves_to_python(simulator, capsys):
    @qd.kernel
    def add(x: Integers, y: Integers, is_loud: qd.template()):
        x[0] += y[0] + 1
        if qd.static(is_loud):
            print(x[0])

    x, y, host = qd.ndarray(qd.i32, 1), qd.ndarray(qd.i32, 1), np.zeros(1, np.int32)
    cases = (x, y, False), (x, host, False), (x, y, True)
    assert [bool(native_calls(simulator, lambda: add(*case))) for case in cases * 2][3:] == [True, False, False]  # noqa: B023
    assert x[0] == 6 and capsys.readouterr().out == "3\n6\n"


@pytest.mark.parametrize("name", sorted(set(SIGNATURES) - {"cuEventRecord", "cuStreamWaitEvent", "cuCtxPopCurrent"}))
def test_a_failed_call_is_named_and_leaves_no_context_behind(simulator, monkeypatch, name):
    @qd.kernel
    def echo(value: int) -> int:
        return value

    assert [echo(1), echo(2)] == [1, 2]
    if name == "cuStreamSynchronize":  # After a real failure, no copy is left queued to write to the host later.
        monkeypatch.setattr(simulator, "cuMemcpyDtoHAsync", lambda *arguments: (cu.CUresult.CUDA_SUCCESS,))
    simulator.failures[name] = cu.CUresult.CUDA_ERROR_ILLEGAL_ADDRESS
    with pytest.raises(qd.QuadrantsRuntimeError, match=f"{name} failed with CUDA_ERROR_ILLEGAL_ADDRESS.*debug=True"):
        echo(3)
    monkeypatch.undo()
    assert not simulator._context_stack()
    assert native_calls(simulator, lambda: echo(4)) and echo(5) == 5


def test_a_forked_child_is_told_to_spawn(monkeypatch, simulator):
    @qd.kernel
    def echo(value: int) -> int:
        return value

    assert [echo(1), echo(2)] == [1, 2]
    with monkeypatch.context() as patch, pytest.raises(qd.QuadrantsRuntimeError, match="spawn"):
        patch.setattr(os, "getpid", lambda: -1)
        echo(3)


def test_threads_that_share_a_stream_get_their_own_results():
    @qd.kernel
    def total(count: int) -> int:
        result = 0
        for i in range(count):
            result += i
        return result

    def work(count):
        results[count] = {total(count) for _ in range(15)}

    results = {}
    total(1)
    threads = [threading.Thread(target=work, args=(count,)) for count in (3, 4, 5)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert results == {3: {3}, 4: {6}, 5: {10}}
    assert not open_device(None).default_stream._state.is_busy
