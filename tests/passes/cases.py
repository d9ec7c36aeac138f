"""Finds the passes and their `.ir` files, and runs a pass on the first half of its file.

The file of a pass is `<folder>/<pass>.ir`, or `<folder>/<pass>.<topic>.ir`. The folder is named after the pass's
package, with `common` for `passes`. Comments of the form `#: name value` are options:

    target      cpu, cuda or vulkan; by default the folder's target, and cuda for `common` and `gpu`
    lacks       a feature that the Vulkan device lacks
    contiguity  contiguous, unit_stride or any, for every array; by default contiguous
    short       the extent that the variant knows for the last axis of the first array
    set         `NAME=number`, a threshold in the pass's module, so that a small input can cross it
    grid        `blocks, threads`, for running a GPU's task that has no parallel loop any more
    run         Python for the arguments, in the order of the header, on which both halves are interpreted
    expect      Python that must be true of the arrays after a run; `given` holds them as they were before it
"""

import ast
import contextlib
import importlib
import inspect
import pkgutil
import re
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import quadrants_codegen
from quadrants_codegen.abi import DETAILS, STATUS, Contiguity, Variant, task_words
from quadrants_codegen.analysis.effects import effects_of
from quadrants_codegen.cpu.target import CpuTarget
from quadrants_codegen.cuda.target import CudaTarget
from quadrants_codegen.gpu.target import GpuTarget
from quadrants_codegen.ir.attributes import Space
from quadrants_codegen.ir.builder import Builder
from quadrants_codegen.ir.nodes import Kernel, Property
from quadrants_codegen.ir.parser import parse
from quadrants_codegen.ir.printer import to_text
from quadrants_codegen.ir.schedule import Repeat
from quadrants_codegen.ir.verifier import verify
from quadrants_codegen.passes.outline import outline_large_regions
from quadrants_codegen.passes.tasks import split_tasks
from quadrants_codegen.passes.versioning import version_serial_loops
from quadrants_codegen.spirv.target import ALL_FEATURES, SpirvTarget
from quadrants_codegen.target import Lowering, Pass, Unsupported, key_of
from tests.cpu.processors import PROCESSORS

HERE = Path(__file__).parent
SEPARATOR = f"\n# {'=' * 20} After the pass {'=' * 20}\n\n"
KNOWN_BUFFERS = (STATUS, DETAILS, *GpuTarget.print_buffers)
_MAKE_FUNCTIONS = outline_large_regions, version_serial_loops
_DEFAULT_TARGETS = {"cpu": "cpu", "spirv": "vulkan"}


def _find_passes():
    """By folder and name. A few rewrites are no `Pass`, since they take or give something other than a kernel."""
    modules = [each.name for each in pkgutil.walk_packages(quadrants_codegen.__path__, "quadrants_codegen.")]
    values = [value for name in modules for value in vars(importlib.import_module(name)).values()]
    found = [value for value in (*values, *SpirvTarget().legalizing_passes) if isinstance(value, Pass)]
    functions = {each: each.rewrite for each in found} | {each: each for each in (split_tasks, *_MAKE_FUNCTIONS)}
    return {
        (function.__module__.split(".")[1].replace("passes", "common"), function.__name__): each
        for each, function in functions.items()
    }


PASSES = _find_passes()


class Result(NamedTuple):
    before: Kernel
    after: Kernel | None  # None if the pass refused the kernel.
    text: str


class Case:
    def __init__(self, path):
        self.path, self.name = path, f"{path.parent.name}/{path.name}"
        self.key = path.parent.name, path.name.partition(".")[0]
        self.source, _, self.expected = path.read_text("utf-8").partition(SEPARATOR)
        self._options = re.findall(r"^#: (\w+) +(.*)", self.source, re.MULTILINE)
        unknown = {name for name, _ in self._options} - {*re.findall(r"^    (\w+)  ", __doc__, re.MULTILINE)}
        assert not unknown, f"{self.name} has the unknown options {unknown}"

    def options(self, name):
        return [value for each, value in self._options if each == name]

    def option(self, name, default):
        return (self.options(name) or [default])[0]

    def target(self):
        name = self.option("target", _DEFAULT_TARGETS.get(self.key[0], "cuda"))
        features = ALL_FEATURES.difference(self.options("lacks"))
        return {"cpu": CpuTarget(PROCESSORS["avx2"]), "cuda": CudaTarget(), "vulkan": SpirvTarget(features)}[name]

    def run(self):
        before, target, step = parse(self.source, KNOWN_BUFFERS), self.target(), PASSES[self.key]
        verify(before, "parsing")
        if isinstance(step, Pass):  # A pass that is a target's method must be that of this target.
            step = next((own for own in getattr(target, "legalizing_passes", ()) if own.name == step.name), step)
        with contextlib.ExitStack() as patches:
            for name, value in (setting.split("=") for setting in self.options("set")):
                module = inspect.getmodule(step.rewrite if isinstance(step, Pass) else step)
                patches.enter_context(mock.patch.object(module, name, ast.literal_eval(value)))
            if step is split_tasks:
                return _split(before)
            if step in _MAKE_FUNCTIONS:
                return _make_functions(step, before, target)
            return self._apply(step, before, target)

    def _apply(self, step, before, target):
        variant = Variant((Contiguity[self.option("contiguity", "contiguous").upper()],) * len(before.buffers))
        variant = replace(variant, short_extents=frozenset((0, int(extent)) for extent in self.options("short")))
        numbers = {message: number for number, message in enumerate(effects_of(before.body).messages)}
        lowering = Lowering(target, variant, task_words(before, variant), numbers)
        try:
            after = step(before, lowering)
        except Unsupported as error:
            return Result(before, None, f"# Unsupported: {error}\n")
        verify(after, step.name, lambda node: key_of(node) in target.rules)
        remarks = "".join(f"# Remark: {remark}.\n" for remark in dict.fromkeys(lowering.remarks))
        return Result(before, after, remarks + to_text(after))


def _make_functions(step, before, target):
    """The pass changes its input, so it gets a copy. Without `TASK`, the text shows the bodies of the functions."""
    copy = parse(to_text(before))
    after = replace(copy, body=step(copy.body, Lowering(target)), properties=copy.properties - {Property.TASK})
    verify(after, step.__name__)
    return Result(before, after, to_text(after))


def _split(before):
    """To be interpreted, the tasks are joined again, in a kernel that does what the schedule says."""
    b, texts = Builder(), []

    def add(steps):
        for step in steps:
            if isinstance(step, Repeat):
                texts.append("# Repeat:\n")
                with b.loop():
                    add(step.steps)
                    b.exit_if(b.load(step.until))
                texts.append(f"# Until `{step.until.name}` is set.\n")
            else:
                effects = effects_of(step)
                buffers = [buffer for buffer in effects.buffers if buffer.space in (Space.GLOBAL, Space.SCRATCH)]
                task = Kernel("task", step, before.scalars, buffers, [], before.properties | {Property.TASK})
                verify(task, "split_tasks")
                texts.append(to_text(task))
                b.region += step

    add(split_tasks(before))
    return Result(before, replace(before, body=b.region), "\n".join(texts))


CASES = [Case(path) for path in sorted(HERE.glob("*/*.ir"))]
