"""Runs a program in several ways, and compares each with the interpreter."""

import ast
import contextlib
import functools
import linecache
import warnings
from dataclasses import replace
from unittest import mock

import llvmlite.binding as llvm
import numpy as np

import quadrants as qd
from quadrants import _session
from quadrants._config import HOST, Config
from quadrants._devices import cpu
from quadrants._devices.cache import DiskCache
from quadrants._devices.cpu import jit
from quadrants._devices.cpu.pool import chunks
from quadrants._runtime import variants
from quadrants_codegen.cpu import legality, scalar_parts, slp, stream_compaction, vectorise_inner
from quadrants_codegen.cpu.lanes import cost_model
from quadrants_codegen.cpu.target import CpuTarget
from quadrants_codegen.cuda import ptx
from quadrants_codegen.gpu import frames
from quadrants_codegen.ir.nodes import walk
from quadrants_codegen.passes import inline, outline
from tests.cpu.processors import PROCESSORS
from tests.fuzz import plain
from tests.fuzz.data import Data
from tests.fuzz.plain_syntax import rewritten

# These run here what other processors would be given, with lanes and threads whatever that costs.
PLANNED_FOR = {f"cpu-{name}": replace(processor, always_vectorises=True) for name, processor in PROCESSORS.items()}
RUNNERS = ("plain", "cpu", *PLANNED_FOR, "vulkan", "cuda", "cpu-calls", "cuda-large", "vulkan-large")
_FILE = "<fuzzed program>"


def settings_of(program):
    """A program's first line is a comment that holds a dict."""
    return ast.literal_eval(program.partition("\n")[0].removeprefix("# "))


def backend_of(runner):
    return runner.partition("-")[0]


class _Disguised(cpu.CpuDevice):
    def __init__(self):
        llvm.initialize_all_targets()
        llvm.initialize_all_asmprinters()
        with mock.patch.multiple(chunks, LEAST_SHARE=1, LONG_LOOP=0):
            super().__init__(jit.host(), DiskCache.for_config(Config(HOST, offline_cache=False)))

    def compile(self, code):
        """LLVM must also be able to compile it for that processor, though the result cannot run here."""
        if self.target.processor.vector_bits != self.processor.vector_bits:
            jit.compile(code.text, self.target.processor)
        return super().compile(code)


_disguised = functools.cache(_Disguised)


def _with_a_scalar_end(row, sharing):
    end = list(walk(row.regions[0]))[60:]
    return dict.fromkeys(end, "the fuzzer says so") | scalar_parts.scalar_nodes(row, sharing)


@contextlib.contextmanager
def started(runner, **options):
    with contextlib.ExitStack() as stack:
        if runner in PLANNED_FOR:
            _disguised().target = CpuTarget(PLANNED_FOR[runner])
            stack.enter_context(mock.patch.dict(cpu._devices, {jit.host(): _disguised()}))
            stack.enter_context(mock.patch.object(vectorise_inner, "_TRIPS_PER_BATCH", 5))  # So that queues fill up.
            stack.enter_context(mock.patch.object(stream_compaction, "_LEAST_WORK", -100))
            stack.enter_context(mock.patch.object(variants, "FEWEST_ROWS", 1))  # So that short axes are compiled in.
            stack.enter_context(mock.patch.object(slp._ChainFinder, "saving", lambda *_: 10))
        if runner == "cpu-neon":  # So that parts of ordinary bodies run lane by lane.
            stack.enter_context(mock.patch.object(legality, "scalar_nodes", _with_a_scalar_end))
            stack.enter_context(mock.patch.object(scalar_parts, "_LEAST_FREE_SHARE", 0))
            stack.enter_context(mock.patch.object(cost_model, "_LEAST_LOSS", 0.5))
        if runner == "cpu-calls":  # Only large programs would otherwise have calls.
            stack.enter_context(mock.patch.multiple(inline, LARGE_TASK=0, _LEAST_CALLED=0))
            stack.enter_context(mock.patch.multiple(outline, LARGE_TASK=0, _LEAST_OUTLINED=12, _MOST_PASSED=4))
        qd.init(arch=getattr(qd, backend_of(runner)), enable_fallback=False, **options)
        stack.callback(qd.reset)
        if runner.endswith("-large"):  # Only large programs and arrays would otherwise take these paths.
            stack.enter_context(mock.patch.object(_session.current().device, "filling_blocks", 1))
            stack.enter_context(mock.patch.object(frames, "LARGEST_FRAME", 8))
            stack.enter_context(mock.patch.object(frames, "_KERNEL_BYTES", 0))
            stack.enter_context(mock.patch.object(ptx, "_HUGE_MODULE", 0))
        yield


def run(program, runner, launches=1):
    """For each launch, the arrays and the result by name."""
    settings, tree = settings_of(program), ast.parse(program)
    linecache.cache[_FILE] = (0, None, program.splitlines(keepends=True), _FILE)
    if runner == "plain":
        names, session = dict(plain.GLOBALS), np.errstate(all="ignore")
        tree = ast.parse(ast.unparse(rewritten(tree)))
    else:
        names, session = {"qd": qd}, started(runner, **settings["options"])
    with session, warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")
        if settings["options"].get("cpu_max_num_threads") != 1:  # On one thread, iterations may depend on each other.
            warnings.filterwarnings("error", "A race on")
        data = names["data"] = Data(names["qd"], settings["floats"])
        exec(compile(tree, _FILE, "exec"), names)
        outcomes = []
        for _ in range(launches):
            data.fill()
            result = names["launch"]()
            outcomes.append(data.read())
            if result is not None:
                outcomes[-1]["the result"] = data.comparable(result.tolist() if runner == "plain" else result)
        return outcomes


def differences(expected, outcome):
    for name, cells in expected.items():
        got, wanted = outcome[name].values, cells.values
        with np.errstate(all="ignore"):
            wrong = cells.mismatches(got.astype(wanted.dtype))
        if len(wrong):
            at = tuple(wrong[0].tolist())
            yield f"{name} differs in {len(wrong)} of {got.size} cells: {got[at]!r} at {at}, not {wanted[at]!r}"


class Disagreement(AssertionError):
    def __init__(self, runner, found):
        super().__init__("\n".join([f"{runner} disagrees with the interpreter:", *found]))
        self.runners = [runner]


def check(program, runners):
    """Returns those of `runners` on which the program means the same, and so was run."""
    runners = [runner for runner in runners if backend_of(runner) not in settings_of(program)["not_on"]]
    (expected,) = run(program, "python")
    for runner in runners:
        # A second launch takes the CPU's native path, and meets whatever the first one left behind.
        for outcome in run(program, runner, launches=2 if backend_of(runner) == "cpu" else 1):
            if found := list(differences(expected, outcome)):
                raise Disagreement(runner, found)
    return runners
