"""The host's time for one CUDA launch, over a driver that does nothing, and the driver calls that the launch makes.

It needs no GPU. The tests' stand-in for the driver counts the calls of one launch. Then each function that the native
stub calls is replaced by a C function that only returns success, and the launch is timed. A real driver adds its own
time for each call. The last column is the same kernel's whole launch on the CPU backend, from the same run.
"""

import ctypes
import sys
import timeit
from collections.abc import Callable
from pathlib import Path

from suite.gpu_workloads import returned_dot

import quadrants as qd
from quadrants._devices.cpu import jit
from quadrants._devices.cuda.records import SIGNATURES

sys.path.insert(0, str(Path(__file__).parent.parent))
from tests import ptxsim

WAITS = ("cuStreamSynchronize", "cuEventSynchronize", "cuCtxSynchronize")
Floats = qd.types.ndarray(qd.f32, 1)


def cases() -> dict[str, Callable[[], object]]:
    a, b = qd.field(qd.f32, 8), qd.field(qd.f32, 8)
    x, y, stream = qd.ndarray(qd.f32, 8), qd.ndarray(qd.f32, 8), qd.create_stream()

    @qd.kernel
    def on_fields(scale: float):
        for i in a:
            a[i] += scale * b[i]

    @qd.kernel
    def on_ndarrays(x: Floats, y: Floats, scale: float):
        for i in x:
            x[i] += scale * y[i]

    @qd.kernel
    def in_blocks(x: Floats, y: Floats):
        with qd.stream_parallel():
            for i in x:
                x[i] = 1
        with qd.stream_parallel():
            for i in y:
                y[i] = 2

    return {
        "Two fields": lambda: on_fields(2.0),
        "Two ndarrays": lambda: on_ndarrays(x, y, 2.0),
        "Two ndarrays, with `qd_stream`": lambda: on_ndarrays(x, y, 2.0, qd_stream=stream),
        "Two blocks of `stream_parallel`": lambda: in_blocks(x, y),
        "A dot product that is returned": lambda: returned_dot(x, y),
    }


def warm_up(launch: Callable[[], object]) -> None:
    for _ in range(8):
        launch()


def microseconds(launch: Callable[[], object]) -> float:
    return min(timeit.repeat(launch, number=1000, repeat=30)) * 1e3


def main() -> None:
    qd.init(arch=qd.cpu, offline_cache=False)
    on_the_cpu = {}
    for name, launch in cases().items():
        warm_up(launch)
        on_the_cpu[name] = microseconds(launch)

    driver = ptxsim.install()
    qd.init(arch=qd.cuda, enable_fallback=False, offline_cache=False)
    library = jit.link(jit.compile("define i32 @succeed() { ret i32 0 }"), ["succeed"])
    functions = qd._session.current().device.context.functions
    simulated, idle = bytes(functions), bytes(type(functions)(*[library["succeed"]] * len(SIGNATURES)))
    print("| Launch | Driver calls | Waits | Host time, us | On the CPU backend, us |\n|---|---|---|---|---|")
    for name, launch in cases().items():
        warm_up(launch)
        with driver.counting() as calls:
            launch()
        ctypes.memmove(ctypes.addressof(functions), idle, len(idle))
        with driver.counting() as stray_calls:
            time = microseconds(launch)
        assert not stray_calls, "the launch has called the driver through Python"
        ctypes.memmove(ctypes.addressof(functions), simulated, len(simulated))
        count, waits = sum(n for call, n in calls.items() if call.startswith("cu")), sum(calls[call] for call in WAITS)
        print(f"| {name} | {count} | {waits} | {time:.2f} | {on_the_cpu[name]:.2f} |")


if __name__ == "__main__":
    main()
