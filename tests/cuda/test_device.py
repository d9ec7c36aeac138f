"""The device's dealings with the driver."""

import gc
import os
import subprocess
import sys
import threading

import numpy as np
import pytest

import quadrants as qd
from quadrants._devices import cuda
from quadrants._devices.base import DeviceUnavailable

cu = pytest.importorskip("cuda.bindings.driver")

from quadrants._devices.cuda.device import CudaDevice  # noqa: E402
from quadrants._devices.cuda.driver import CudaContext  # noqa: E402

pytestmark = [pytest.mark.backends("cuda"), pytest.mark.usefixtures("backend")]
Floats = qd.types.ndarray(qd.f32, 1)


def new_device():
    return CudaDevice(CudaContext(), cuda.find_libdevice())


def calls_during(simulator, action):
    before = simulator.counters.copy()
    action()
    return simulator.counters - before


def test_a_launch_on_device_arrays_neither_copies_nor_waits(simulator):
    @qd.kernel
    def normalise(x: Floats):
        total = 0.0
        for i in x:
            x[i] = i
            total += x[i]
        for i in x:
            x[i] /= total

    x = qd.ndarray(qd.f32, 5)
    normalise(x)
    normalise(x)  # The first native launch may allocate the stream's scratch memory.
    calls = calls_during(simulator, lambda: normalise(x))
    assert set(calls) == {"cuLaunchKernel", "cuCtxPushCurrent", "cuCtxPopCurrent", "native calls"}
    assert calls["cuLaunchKernel"] == 3
    np.testing.assert_allclose(x.to_numpy(), np.arange(5) / 10)


@pytest.mark.parametrize("block_dim", [128, 48])
def test_a_reduction_makes_one_global_atomic_for_each_block(simulator, block_dim):
    @qd.kernel
    def total(count: int) -> int:
        result = 0
        qd.loop_config(block_dim=block_dim)
        for i in range(count):
            result += i + 1
        return result

    count, results = 10 * block_dim, []
    calls = calls_during(simulator, lambda: results.append(total(count)))
    assert results == [count * (count + 1) // 2]
    assert calls["global atomics"] == 10


@pytest.mark.options(debug=True)
def test_so_does_a_reduction_of_vectors_in_a_func_under_a_branch_and_a_loop(simulator):
    totals = qd.Vector.field(3, qd.f32, 4)

    @qd.func
    def deposit(row, amount):
        totals[row] += qd.Vector([amount, 1, -2])

    @qd.kernel
    def gather(row: int):
        for i in range(320):
            if i % 2:
                for j in range(i % 4):
                    deposit(row, j)

    calls = calls_during(simulator, lambda: gather(2))
    assert totals.to_numpy()[2].tolist() == [240, 320, -640]
    assert calls["global atomics"] == 3 * 3


def test_blocks_may_wait_for_earlier_ones_when_the_host_does_not_know_the_count():
    @qd.kernel
    def relay(count: qd.types.ndarray(qd.i32, 0), baton: qd.types.ndarray(qd.i32, 0)):
        qd.loop_config(block_dim=1024)
        for i in range(count[None]):
            if i % 1024 == 0:
                while qd.volatile_load(baton[None]) != i // 1024:
                    pass
                qd.atomic_add(baton[None], 1)

    baton = np.zeros((), np.int32)
    relay(np.array(140 * 1024, np.int32), baton)
    assert baton == 140


@pytest.mark.parametrize("has_pool", [0, 1])
def test_memory_is_zeroed_and_given_back(simulator, has_pool):
    simulator.attributes["MEMORY_POOLS_SUPPORTED"] = has_pool
    device = new_device()
    memory = device.allocate(13)
    address = memory.address
    memory.write(2, np.array([7, 8], np.uint8))
    assert memory.read(0, 16).tolist() == [0, 0, 7, 8] + [0] * 12
    del memory
    device.sync()
    assert address not in simulator.allocations


def test_the_pool_keeps_its_memory_until_the_session_ends(simulator):
    @qd.kernel
    def double(x: Floats):
        for i in x:
            x[i] *= 2

    x = np.ones(1000, np.float32)
    double(x)
    qd.sync()
    calls = calls_during(simulator, lambda: [(double(x), qd.sync()) for _ in range(3)])
    assert calls["cuMemAllocAsync"] >= 3 and not calls["allocations from the system"]
    assert x.tolist() == [16] * 1000 and simulator.idle_pool_bytes >= x.nbytes
    qd.reset()
    assert simulator.idle_pool_bytes == 0


def test_a_reset_frees_the_scratch_memory_of_launches(simulator):
    @qd.kernel
    def pick(x: Floats):
        for i in range(256):
            row = qd.tile.load(x, (0,), (1024,))
            x[i] = 0
            x[i] = row[1023 - i] + 1

    def held():
        simulator.finish()
        return sum(region.size for region in simulator.allocations.values())

    x = qd.ndarray(qd.f32, 1024)
    for _ in range(2):  # The first launch goes through Python and the second is native, each with its own memory.
        pick(x)
    before = held()
    qd.reset()
    assert before - held() >= 2 * 256 * 4096


def test_the_oldest_driver_reads_our_ptx_and_gives_its_functions(simulator, monkeypatch):
    monkeypatch.setattr(simulator, "version", 12010)
    device = new_device()
    monkeypatch.setattr(cuda, "open_device", lambda config: device)
    qd.init(arch=qd.cuda, enable_fallback=False)

    @qd.kernel
    def wave(x: float) -> float:
        return qd.sin(x)

    assert "CUDA 12.1" in device.description
    np.testing.assert_allclose([wave(x) for x in (0.5, 1.0, 1.5)], np.sin([0.5, 1.0, 1.5]), rtol=1e-6)


def test_a_module_is_unloaded_after_its_last_launch(simulator):
    x = qd.ndarray(qd.f32, 3)

    def use_and_drop():
        @qd.kernel
        def fill(x: Floats):
            for i in x:
                x[i] = 31337

        fill(x)

    use_and_drop()
    assert x.to_numpy().tolist() == [31337] * 3
    qd.sync()
    unloaded = simulator.counters["cuModuleUnload"]
    qd.reset()
    gc.collect()
    cuda.open_device(None).sync()
    assert simulator.counters["cuModuleUnload"] > unloaded


@pytest.mark.parametrize("nbytes", [1 << 50, 1 << 70])
def test_an_impossible_allocation_is_refused_and_the_device_goes_on(nbytes):
    device = cuda.open_device(None)
    with pytest.raises(MemoryError, match=f"cannot allocate {nbytes:,} bytes"):
        device.allocate(nbytes)
    assert not device.allocate(8).read(0, 8).any()


@pytest.mark.parametrize(
    "name", ["cuModuleLoadDataEx", "cuMemAllocAsync", "cuMemcpyHtoDAsync", "cuLaunchKernel", "cuCtxPushCurrent"]
)
def test_a_failed_call_is_named_and_the_next_launch_works(simulator, name):
    step = len(name)

    @qd.kernel
    def add(x: Floats):
        for i in x:
            x[i] += step

    x = np.zeros(2, np.float32)
    gc.collect()
    simulator.failures[name] = cu.CUresult.CUDA_ERROR_UNKNOWN
    with pytest.raises(qd.QuadrantsRuntimeError, match=f"{name} failed with CUDA_ERROR_UNKNOWN"):
        add(x)
    add(x)
    assert x.tolist() == [step, step]


def test_a_fault_on_the_gpu_is_explained(simulator):
    simulator.failures["cuStreamSynchronize"] = cu.CUresult.CUDA_ERROR_ILLEGAL_ADDRESS
    with pytest.raises(qd.QuadrantsRuntimeError, match=r"CUDA_ERROR_ILLEGAL_ADDRESS.*debug=True"):
        qd.sync()


def test_a_missing_or_old_gpu_or_driver_is_explained(simulator, monkeypatch):
    simulator.failures["cuInit"] = cu.CUresult.CUDA_ERROR_NO_DEVICE
    with pytest.raises(DeviceUnavailable, match=r"no usable GPU.*CUDA_ERROR_NO_DEVICE"):
        new_device()
    simulator.attributes |= {"COMPUTE_CAPABILITY_MAJOR": 6, "COMPUTE_CAPABILITY_MINOR": 1}
    with pytest.raises(DeviceUnavailable, match=r"capability 6\.1, and 7\.0 is needed"):
        new_device()
    monkeypatch.setattr(simulator, "version", 12000)
    with pytest.raises(DeviceUnavailable, match=r"is for CUDA 12\.0. Install one for 12\.1"):
        new_device()


def test_any_thread_may_launch():
    @qd.kernel
    def echo(value: int) -> int:
        return value

    results = {}
    threads = [threading.Thread(target=lambda n=n: results.update({n: echo(n)})) for n in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert results == {n: n for n in range(4)}


def test_a_forked_child_is_told_to_spawn(monkeypatch):
    device = cuda.open_device(None)
    monkeypatch.setattr(os, "getpid", lambda: -1)
    with pytest.raises(qd.QuadrantsRuntimeError, match="spawn"):
        device.allocate(8)
    with pytest.raises(DeviceUnavailable, match="spawn"):
        cuda.open_device(None)


def test_nvidias_bindings_accept_the_arguments_of_every_call(simulator, monkeypatch):
    """They convert the arguments before they look for the driver, and a wrong one is a TypeError."""
    try:
        simulator.replaced["cuDriverGetVersion"]()
    except RuntimeError:
        pass
    else:
        pytest.skip("a real driver is installed, and must not be given the simulator's handles")
    seen = set()

    def both(name, simulated):
        def call(*arguments):
            with pytest.raises(RuntimeError):
                simulator.replaced[name](*arguments)
            seen.add(name)
            return simulated(*arguments)

        return call

    for name in simulator.replaced:
        monkeypatch.setattr(cu, name, both(name, getattr(cu, name)))

    @qd.kernel
    def count(x: Floats) -> int:
        result = 0
        for _ in range(int(x[0])):
            result += int(qd.volatile_load(x[0]) > 0)
        return result

    assert count(np.array([5], np.float32)) == 5
    with qd.create_stream() as stream, qd.create_event() as event:
        assert count(np.array([4], np.float32), qd_stream=stream) == 4
        event.record(stream)
        event.wait()
        event.synchronize()
    pooled = new_device()
    pooled.trim()
    assert pooled.context.functions.cuLaunchKernel
    simulator.attributes["MEMORY_POOLS_SUPPORTED"] = 0
    device = new_device()
    interface = {"data": (device.allocate(8).address, False), "shape": (2,), "typestr": "<f4", "stream": 2}
    device.adopt(type("Foreign", (), {"__cuda_array_interface__": interface}))
    device.sync()
    assert {"cuLaunchKernel", "cuStreamWaitEvent", "cuPointerGetAttribute", "cuMemFree", "cuMemFreeAsync"} <= seen
    assert {"cuOccupancyMaxActiveBlocksPerMultiprocessor", "cuGetProcAddress", "cuMemPoolSetAttribute"} <= seen
    assert {"cuMemPoolTrimTo", "cuStreamCreate", "cuStreamDestroy", "cuEventSynchronize"} <= seen


def test_without_nvidias_packages_kernels_still_lower_to_ptx(tmp_path):
    script = tmp_path / "bare.py"
    script.write_text(
        "import sys\n"
        "sys.modules['cuda'] = None\n"
        "import quadrants as qd\n"
        "from quadrants._cli import info\n"
        "@qd.kernel\n"
        "def wave(x: float) -> float:\n"
        "    return qd.sin(x)\n"
        "qd.init(arch=qd.python)\n"
        "print(wave.lower(1.0, arch=qd.cuda).modules[0])\n"
        "info.run(None)\n"
    )
    output = subprocess.run([sys.executable, script], capture_output=True, text=True, check=True).stdout
    assert ".extern .func" in output
    assert "__nv_sinf" in output
    assert "pip install 'quadrants-jit[cuda]'" in output
