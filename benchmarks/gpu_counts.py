"""Counts what GPU code does, where there is no GPU to time it: from `ptxas`, and from the stand-in for the driver.

Run it from a checkout with the `dev` extra. The status is 1 if a count is above its limit.
"""

import re
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from cuda.pathfinder import find_nvidia_binary_utility
from suite.gpu_workloads import Array, on_device, returned_dot, workloads

import quadrants as qd
from quadrants._examples import feed_forward

sys.path.append(str(Path(__file__).resolve().parents[1]))
from tests import ptxsim

N = 512
H100_THREADS = 132 * 2048
TERMS = 1200


@qd.kernel
def large(x: Array, out: Array):
    """It loads only eight different cells, which takes an optimiser to see."""
    for i in out:
        value = i
        for k in qd.static(range(TERMS)):
            value = value * 3 + x[(i + k) & 7]
        out[i] = value


def tool(name, *arguments):
    path = find_nvidia_binary_utility(name) or sys.exit(f"NVIDIA's {name} is missing.")
    result = subprocess.run([path, *arguments], capture_output=True, text=True, check=True)
    return result.stdout + result.stderr


def assemble(ptx):
    """Gives the machine code for an H100, and the bytes in a thread's stack frame."""
    with tempfile.TemporaryDirectory() as folder:
        source, binary = Path(folder, "task.ptx"), Path(folder, "task.cubin")
        source.write_text(ptx)
        log = tool("ptxas", "--gpu-name=sm_90", "--verbose", "--output-file", binary, source)
        return tool("nvdisasm", "--print-code", binary), max(map(int, re.findall(r"(\d+) bytes stack frame", log)))


def innermost_storing_loop(code):
    loops = re.findall(r"^(\.L_x_\d+):(?=(.*?BRA `\(\1\) ;))", code, re.MULTILINE | re.DOTALL)
    return min((body for _, body in loops if "STG" in body), key=len)


def counts(driver):
    """Each count, with its limit."""
    chosen = workloads(N)
    stencil = chosen["stencil"]
    loop = innermost_storing_loop(assemble(*stencil.kernel.lower(*stencil.arguments()).modules)[0])
    yield "2-D stencil: instructions in its loop, for each cell", loop.count(";") / loop.count("STG"), 30
    yield "2-D stencil: divisions in its loop", len(re.findall(r"MUFU\.RCP|CALL", loop)), 0

    arrays = list(map(on_device, chosen["dot"].inputs))
    with driver.counting() as done:
        total = returned_dot(*arrays)
    assert chosen["dot"].agrees(np.float32([total]))
    yield "Dot product: launches", done["cuLaunchKernel"], 1
    yield "Dot product: global atomics for each block", done["global atomics"] / (done["barriers"] / 128), 1

    for name, about, unit, limit in (
        ("histogram", "Histogram of 256 bins: global atomics for each element", 1, 0.25),
        ("row_sums", "`o[i] += m[i, j]`: global atomics for each 32 elements", 32, 1),
    ):
        arrays = list(map(on_device, chosen[name].arguments()))
        with driver.counting() as done:
            chosen[name].kernel(*arrays)
        assert chosen[name].agrees(arrays[-1].to_numpy())
        yield about, done["global atomics"] * unit / N**2, limit
    yield "`o[i] += m[i, j]`: shuffles for each element", done["shuffles"] / N**2, 6

    code, _ = assemble(*large.lower(np.zeros(8, np.int32), np.zeros(8, np.int32)).modules)
    yield f"A kernel of {TERMS:,} unrolled terms: instructions for each term", code.count(";") / TERMS, 2

    pipe = qd.GridPipe((2, 2), qd.f32, (feed_forward.T, feed_forward.H))
    inputs = feed_forward.make_inputs(2, 2, 256)
    modules = feed_forward.feed_forward.lower(pipe, *inputs, np.zeros(inputs[0].shape, np.float32)).modules
    frame = max(assemble(ptx)[1] for ptx in modules)
    yield "The feed-forward example: MB of stack frames on an H100", frame * H100_THREADS / 1e6, 600


def main():
    driver = ptxsim.install()
    qd.init(arch=qd.cuda, enable_fallback=False, unrolling_limit=0)
    print("| Count | Found | Limit |\n| --- | --- | --- |")
    is_within = True
    for about, found, limit in counts(driver):
        print(f"| {about} | {found:.3g} | {limit} |", flush=True)
        is_within &= found <= limit
    return int(not is_within)


if __name__ == "__main__":
    sys.exit(main())
