"""Measures what vector lanes gain in the parallel loops of real programs, and fits the cost model to that.

    python benchmarks/cost_model.py record LOOPS SCRIPT [ARGUMENT ...]
    python benchmarks/cost_model.py fit LOOPS

`record` runs any script on one thread. It compiles each parallel loop both with and without lanes, runs one of the two
at random in each launch, and appends the loop's IR and its two times to the file LOOPS. `fit` prints how much time the
model's wrong choices cost, searches for better `Weights`, and judges those on programs that the search has not seen.
"""

import argparse
import contextlib
import ctypes
import dataclasses
import json
import math
import os
import random
import runpy
import statistics
import sys
import time
from unittest import mock

import numpy as np

from quadrants._devices.cpu import jit
from quadrants._devices.programs import Build, LoadedTask
from quadrants_codegen.abi import DETAILS, STATUS
from quadrants_codegen.cpu import vectorise
from quadrants_codegen.cpu.lanes import cost_model
from quadrants_codegen.ir.nodes import parallel_loop
from quadrants_codegen.ir.parser import parse

FEWEST_LAUNCHES, SHORTEST_SECONDS = 3, 15e-6  # Less than this says more about the timer than about the loop.
FOLDS = 4
PRIOR = 0.02  # What it costs the search to move a weight by a factor of e, so that few loops cannot move it far.
Entry = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_void_p)


class Loop:
    """Both versions of one task, behind one function that times them."""

    def __init__(self, name, text, versions):
        self.name, self.text, self.versions, self.times = name, text, versions, ([], [])
        self.entry = Entry(self.run)

    def run(self, *arguments):
        has_lanes = random.getrandbits(1)
        function = Entry(self.versions[has_lanes].function)
        start = time.thread_time()
        function(*arguments)
        self.times[has_lanes].append(time.thread_time() - start)


def both_versions(build, module, task):
    """None for a loop about which the model is not asked."""
    versions, text = [], ""
    for least_gain in (math.inf, 0):
        lowering = module.lowering_of(task, build.variant)
        lowering.stages = []
        with mock.patch.object(vectorise, "LEAST_GAIN", least_gain):
            code = module.target.compile(task.kernel, lowering)
        if least_gain and not any("lanes would have" in remark.text for remark in lowering.remarks):
            return None
        text = lowering.stages[[stage.name for stage in lowering.stages].index("vectorise") - 1].ir
        versions.append(build.device.load(build.device.compile(code)))
    return Loop(f"{module.kernel.name}:{parallel_loop(task.kernel.body).position.line}", text, versions)


@contextlib.contextmanager
def recording(path, program):
    loops, load = {}, Build.load

    def load_timed(build, module, numbers):
        tasks = load(build, module, numbers)
        for place, number in enumerate(numbers):
            entry, task = build.manifest.tasks[number], module.schedule.tasks[number]
            if entry.key not in loops and not entry.is_called and parallel_loop(task.kernel.body):
                loops[entry.key] = both_versions(build, module, task)
            if loop := loops.get(entry.key):
                address = ctypes.cast(loop.entry, ctypes.c_void_p).value
                tasks[place] = LoadedTask(tasks[place].code._replace(function=address))
        return tasks

    with mock.patch.object(Build, "load", load_timed), mock.patch.dict(os.environ, QD_CPU_MAX_NUM_THREADS="1"):
        yield
    with open(path, "a", encoding="utf-8") as file:
        for loop in filter(None, loops.values()):
            if min(map(len, loop.times)) >= FEWEST_LAUNCHES:
                scalar, vector = map(statistics.median, loop.times)
                found = {"program": program, "name": loop.name, "scalar": scalar, "vector": vector, "ir": loop.text}
                print(json.dumps(found), file=file)


def estimated(loops, weights):
    with mock.patch.object(cost_model, "WEIGHTS", weights):
        for model in (loop["model"] for loop in loops):  # Its analyses do not depend on the weights.
            model.addresses.clear()
            model.estimate = model.of(model.row.regions[0])
    return np.array([loop["model"].gain for loop in loops])


def measured(loops):
    return np.array([loop["scalar"] / loop["vector"] for loop in loops])


def losses(loops, gains):
    """For each loop, the logarithm of its time over that of its faster version."""
    return np.maximum(0, np.log(measured(loops)) * np.where(gains >= cost_model.LEAST_GAIN, -1, 1))


def fit(loops, start):
    """Coordinate descent on a logistic loss, which is a smooth form of `losses`."""
    actual = np.log(measured(loops))

    def objective(weights):
        margins = np.sign(actual) * np.log(estimated(loops, weights) / cost_model.LEAST_GAIN)
        moved = np.log(np.divide(dataclasses.astuple(weights), dataclasses.astuple(start)))
        return np.abs(actual) @ np.logaddexp(0, -4 * margins) / 4 + PRIOR * len(loops) ** 0.5 * moved @ moved

    best, least = start, objective(start)
    for step in (2, 1.4, 1.15):
        for name, factor in (
            (field.name, factor) for field in dataclasses.fields(start) for factor in (step, 1 / step)
        ):
            weights = dataclasses.replace(best, **{name: round(getattr(best, name) * factor, 2)})
            if (value := objective(weights)) < least:
                best, least = weights, value
    return best


def summary(lost):
    slow = f"{(lost > math.log(1.2)).sum()} of {len(lost)} loops lose more than 1.2x"
    return f"{slow}; the worst loses {math.exp(lost.max()):.2f}x, and the geometric mean {math.exp(lost.mean()):.3f}x"


def report(path):
    with open(path, encoding="utf-8") as file:
        loops = [loop for loop in map(json.loads, file) if loop["scalar"] >= SHORTEST_SECONDS]
    for loop in loops:
        loop["model"] = vectorise.model_of(parse(loop["ir"], (STATUS, DETAILS)).body, jit.host())
    gains = estimated(loops, cost_model.WEIGHTS)
    for lost, gain, actual, loop in sorted(
        zip(losses(loops, gains), gains, measured(loops), loops), key=lambda x: -x[0]
    ):
        if lost > math.log(1.1):
            print(f"{loop['program']}, {loop['name']}: estimated {gain:.2f}, measured {actual:.2f}")
    print(f"As it is, {summary(losses(loops, gains))}.", flush=True)
    programs, held_out = sorted({loop["program"] for loop in loops}), []
    for fold in range(FOLDS):
        unseen = [loop for loop in loops if loop["program"] in programs[fold::FOLDS]]
        weights = fit([loop for loop in loops if loop["program"] not in programs[fold::FOLDS]], cost_model.WEIGHTS)
        held_out += list(losses(unseen, estimated(unseen, weights)))
    print(f"Fitted to other programs, {summary(np.array(held_out))}.")
    weights = fit(loops, cost_model.WEIGHTS)
    print(f"Fitted to all, {summary(losses(loops, estimated(loops, weights)))}.\n{weights}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("action", choices=["record", "fit"])
    parser.add_argument("loops")
    parser.add_argument("command", nargs=argparse.REMAINDER)
    options = parser.parse_args()
    if options.action == "fit":
        report(options.loops)
    else:
        sys.argv, sys.path[0] = options.command, os.path.dirname(os.path.abspath(options.command[0]))
        with recording(options.loops, " ".join(options.command)), contextlib.suppress(SystemExit):
            runpy.run_path(options.command[0], run_name="__main__")
