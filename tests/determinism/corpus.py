"""Compiles a broad set of programs for every target, and writes down all that the compiler made of them.

Usage: python -m tests.determinism.corpus SEED OUTPUT.json

The seed varies what PYTHONHASHSEED does not: the addresses of new objects, and the order of the programs.
Nothing is launched, so the examples complain of their results.
"""

import functools
import json
import random
import sys
from pathlib import Path
from unittest import mock

import numpy as np

import quadrants as qd
from quadrants import _session
from quadrants._cli import _libraries, main
from quadrants._devices import python
from quadrants._devices.base import Program
from quadrants._devices.programs import CompilingDevice
from quadrants._runtime.lifecycle import backend_module
from quadrants_codegen.ir.printer import to_text
from quadrants_codegen.ir.types import f32, i32
from tests.fuzz import compare
from tests.fuzz.generator import fixed_program

EXAMPLES = {
    "binning": "--particles 60 --steps 1",
    "feed_forward": "--tokens 16",
    "fractal": "--width 12 --limit 10",
    "heat": "--size 16 --steps 1",
    "histogram": "--samples 100",
    "mpm": "--particles 12 --cells 12 --steps 1",
    "routing": "--tokens 8",
}
FUZZED_SEEDS = range(8)
Array = qd.types.ndarray()


@qd.kernel
def cooperate(x: Array, y: Array):
    qd.loop_config(block_dim=64)
    for i in range(128):
        first, second = qd.simt.block.SharedArray((64,), qd.f32), qd.simt.block.SharedArray((64,), qd.f16)
        first[i % 64], second[i % 64] = x[i], qd.f16(y[i])
        qd.simt.block.sync()
        first[0] += qd.simt.subgroup.reduce_add(x[i])
        second[0] += qd.f16(1)
        y[i] = qd.simt.block.reduce_add(first[63 - i % 64], 64, qd.f32) + qd.simt.block.exclusive_add(x[i], 64, qd.f32)


@qd.kernel
def fold_variables(x: Array):
    """`qd.static` loads each variable that it names, and each of those loads is in the IR."""
    north, east, south, west = x[0], x[1], x[2], x[3]
    if qd.static(len([north, east, south, west]) == 4):
        x[0] = north + east * south - west


@qd.kernel
def decompose(x: Array):
    for i in x:
        matrix = qd.Matrix([[x[i], 1], [2, qd.random()]])
        u, sigma, v = qd.svd(matrix)
        assert sigma[0, 0] >= 0, f"{sigma} at {i}"
        x[i] = (u @ v.inverse()).trace() + qd.math.smoothstep(0, 1, qd.sin(x[i]))


def use_the_language_and_simt():
    x, y = np.zeros((2, 128), np.float32)
    cooperate(x, y)
    fold_variables(x)
    decompose(x)


def use_the_algorithms():
    keys, flags, keys_out = np.zeros((3, 8), np.int32)
    values, values_out = np.zeros((2, 8), np.float32)
    qd.algorithms.reduce_min(values)
    qd.algorithms.select(values, flags, values_out)
    qd.algorithms.sort(keys, values)
    qd.algorithms.reduce_by_key_add(keys, values, keys_out, values_out)


def started(use, *arguments):
    qd.init(qd.python)
    use(*arguments)


def programs(arch):
    """Each program starts `qd.python` by itself."""
    for name, flags in EXAMPLES.items():
        yield f"example {name}", functools.partial(main, ["example", name, "--arch", "python", *flags.split()])
    for use in (use_the_language_and_simt, use_the_algorithms):
        yield use.__name__, functools.partial(started, use)
    for name, (types, use) in _libraries._USES.items():
        yield name, functools.partial(started, use, np.zeros((2, 2), (f32 if f32 in types else i32).dtype))
    for seed in FUZZED_SEEDS:
        program = fixed_program(seed, {"threads"})
        if arch not in compare.settings_of(program)["not_on"]:
            yield f"fuzzed program {seed}", functools.partial(compare.run, program, "python")


class Recorder(CompilingDevice, Program):
    """A device that compiles for any target, and launches nothing. It is also the cache, so that it sees the keys."""

    description = identity = "a recorder"
    uses_host_memory = True
    compile = load = None

    def __init__(self, target):
        self.target, self.records = target, []

    def fetch(self, key, make):
        self.records.append({"cache key": key})
        return make()

    def link(self, module, build):
        codes = [module.lower(task, build.variant) for task in module.schedule.tasks]
        self.records[-1] |= {
            "IR": to_text(module.kernel),
            "manifest": repr(build.manifest),
            "code": "\n".join(code.text for code in codes),
            "remarks": "\n".join(str(remark) for code in codes for remark in code.lowering.remarks),
        }
        return self

    def launch(self, module, scalars, arrays, seed):
        return bytes(module.interface.reply.size)


def record(target, program):
    recorder = Recorder(target)
    with (
        mock.patch.object(python, "open_device", lambda config: recorder),
        mock.patch.object(_session.DiskCache, "for_config", lambda config: recorder),
    ):
        program()
    return recorder.records


def scatter_the_heap(rng):
    """Leaves holes, which later objects fill. A set of nodes is ordered by their addresses."""
    blocks = [bytes(rng.randrange(2, 128)) for _ in range(100_000)]
    return rng.sample(blocks, len(blocks) // 2)


def write_records(seed, path):
    rng, records = random.Random(seed), {}
    _kept = scatter_the_heap(rng)
    for arch in ("cpu", "cuda", "vulkan"):
        target = backend_module(getattr(qd, arch)).offline_target()
        listed = list(programs(arch))
        records[arch] = {name: record(target, program) for name, program in rng.sample(listed, len(listed))}
    Path(path).write_text(json.dumps(records))


if __name__ == "__main__":
    sys.modules["matplotlib.figure"] = None  # So that the examples draw nothing.
    write_records(*sys.argv[1:])
