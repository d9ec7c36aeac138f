"""The same few programs in every run, and proof that a search can fail."""

import contextlib
import itertools
import re

import pytest

from quadrants._frontend.signatures import Signature
from quadrants._frontend.statements import Statements
from quadrants_codegen.analysis.effects import effects_of
from quadrants_codegen.cpu import vectorise_inner
from quadrants_codegen.cpu.lanes.divergence import Divergence
from quadrants_codegen.ir.nodes import const
from quadrants_codegen.ir.types import u1
from quadrants_codegen.ir.verifier import InvalidIR
from quadrants_codegen.module import Module
from quadrants_codegen.passes import divisions, recursion, resume
from tests.fuzz.compare import PLANNED_FOR, RUNNERS, Disagreement, backend_of, check, settings_of
from tests.fuzz.generator import FEATURES, fixed_program
from tests.fuzz.search import Search

_SIGNS = {"checkpoints": r"qd\.checkpoint", "recursion": r"qd\.ref", "shared": r"qd\.static\(t"}  # Of each feature.


def fuzz(runner, count):
    programs = (fixed_program(seed, {"threads"}) for seed in itertools.count(1000 * RUNNERS.index(runner)))
    for program in itertools.islice((p for p in programs if backend_of(runner) not in settings_of(p)["not_on"]), count):
        try:
            assert check(program, [runner]) == [runner]
        except Exception as error:
            raise AssertionError(f"This program fails:\n\n{program}") from error


def test_the_interpreter_agrees_with_plain_python():
    fuzz("plain", 20)


@pytest.mark.backends("cpu", "vulkan", "cuda")
def test_a_backend_agrees_with_the_interpreter(backend):
    fuzz(backend, 5)


@pytest.mark.backends("cuda", "vulkan")
def test_the_paths_of_large_gpu_programs_agree_with_the_interpreter(backend):
    fuzz(f"{backend}-large", 3 if backend == "cuda" else 2)


@pytest.mark.parametrize("sign", ["qd.local_array(qd.types.struct", "padding=1"])
def test_arrays_of_structs_agree_with_plain_python(sign):
    without = frozenset(FEATURES) - {"structs", "neighbours", "vectors", "strides"}
    program = min((p for p in (fixed_program(seed, without) for seed in range(60)) if sign in p), key=len)
    assert check(program, ["plain", "cpu"]) == ["plain", "cpu"]


def test_called_functions_agree_with_the_interpreter(monkeypatch):
    called, add_task = [], Module._task

    def note(module, body, properties, earlier):
        called.extend(effects_of(body).calls)
        return add_task(module, body, properties, earlier)

    monkeypatch.setattr(Module, "_task", note)
    programs = (fixed_program(seed, {"threads", "recursion", "atomics", "queues"}) for seed in itertools.count())
    for program in itertools.islice((p for p in programs if "if qd.i32(1):" in p and "def g" in p), 3):
        check(program, ["cpu-calls"])
    assert {function.is_outlined for function in called} == {False, True}


@pytest.mark.parametrize("runner", PLANNED_FOR)
def test_vector_code_agrees_with_the_interpreter(runner):
    fuzz(runner, 7 if runner == "cpu-avx2" else 2)


@pytest.mark.parametrize(
    ("runner", "owner", "method"),
    [("plain", Statements, "AugAssign"), ("cpu-avx2", Divergence, "must_preserve_inactive_lanes")],
)
def test_a_search_finds_a_fault(runner, owner, method, monkeypatch, tmp_path):
    monkeypatch.setattr(owner, method, lambda *arguments: None)
    search = Search([runner], tmp_path / "program.py")
    search.run(seed=0, count=300, without=frozenset(FEATURES) - {"branches", "exits"}, shrinks=False)
    with pytest.raises(AssertionError, match="This program fails") as failure:
        search.raise_failure()
    assert f"{runner} disagrees with the interpreter" in str(failure.value.__cause__)


@pytest.mark.parametrize(
    ("owner", "method", "fault"),
    [
        (vectorise_inner, "identity", lambda op, type: const(type, 3)),
        (divisions._DivisionFolder, "total", lambda self, terms, constant, divisor=1: const(constant.type, 0)),
    ],
)
def test_the_programs_reach_a_pass_that_few_loops_need(owner, method, fault, monkeypatch):
    monkeypatch.setattr(owner, method, fault)
    with pytest.raises(Disagreement):
        for seed in range(300):
            check(fixed_program(seed, frozenset(FEATURES) - {"lists"}), ["cpu-avx2"])


@pytest.mark.parametrize(
    ("feature", "owner", "method", "fault"),
    [
        ("checkpoints", resume._Resumer, "is_skipping", lambda self: const(u1, False)),
        ("recursion", recursion._Merger, "pack", lambda *arguments: None),
        ("shared", Signature, "key_of_reference", lambda self, thing: (self.key_of(thing), None)[1]),
    ],
)
def test_plain_python_finds_a_fault_that_the_interpreter_shares(feature, owner, method, fault, monkeypatch):
    monkeypatch.setattr(owner, method, fault)
    programs = (fixed_program(seed, frozenset(FEATURES) - {feature, "shared"}) for seed in range(300))
    with pytest.raises(Disagreement):
        for program in filter(re.compile(_SIGNS[feature]).search, programs):
            with contextlib.suppress(InvalidIR):  # In some programs the verifier sees the fault first.
                check(program, ["plain"])
