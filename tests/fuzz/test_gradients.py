"""The same few programs in every run of the gradient fuzzer, and proof that it can fail."""

import collections
import itertools

import numpy as np
import pytest

from quadrants_codegen.autodiff import forward, scatters, to_be_recorded
from quadrants_codegen.autodiff.checkpoints import Checkpoints
from tests.fuzz import gradients
from tests.fuzz.gradients.compare import WrongDerivative
from tests.fuzz.gradients.differences import derivative
from tests.fuzz.search import Search

_COSTLY = {"long", "blocks", "maths"}


def shortest(seeds, count, without=_COSTLY):
    """The time to compile a program grows with its length."""
    return sorted((gradients.fixed_program(seed, without) for seed in seeds), key=len)[:count]


def tally(programs, runner):
    counts = collections.Counter()
    for program in programs:
        try:
            counts.update(gradients.check(program, [runner]))
        except Exception as error:
            raise AssertionError(f"This program fails:\n\n{program}") from error
    return counts


def test_every_mode_agrees_with_differences():
    counts = tally(shortest(range(30), 10, {"long"}), "python")
    assert counts["FwdMode checked"] == counts["Tape checked"] == counts["Tape with checkpoints checked"] == 10
    assert counts["FwdMode around Tape checked"] >= 2 and counts["kernel.grad checked"] >= 2


@pytest.mark.backends("cpu", "vulkan", "cuda")
def test_a_backend_agrees_with_differences(backend):
    first = 100 * gradients.RUNNERS.index(backend)
    counts = tally(shortest(range(first, first + 16), 2), "cpu-avx2" if backend == "cpu" else backend)
    assert counts["FwdMode checked"] == counts["Tape checked"] == 2


def test_differences_follow_a_smooth_function():
    assert derivative(lambda h: np.sin([1 + h, 2 * h]), 1e-6) == pytest.approx([np.cos(1), 2], rel=1e-8)


@pytest.mark.parametrize("at", [0, 4e-7, -1.5e-6])
@pytest.mark.parametrize("function", [np.abs, np.sign])
def test_differences_notice_a_kink_or_a_jump(function, at):
    assert derivative(lambda h: function([h - at]), 1e-6) is None


@pytest.mark.parametrize(
    ("features", "owner", "method", "fault"),
    [
        ({"loops"}, Checkpoints, "_restore", lambda self, row: None),
        ({"in_place"}, to_be_recorded.ToBeRecorded, "overwriters", lambda self, load: []),
        ({"stencils"}, scatters._Gathers, "gather", lambda *arguments: None),
    ],
)
def test_a_planted_fault_is_found(features, owner, method, fault, monkeypatch):
    monkeypatch.setattr(owner, method, fault)
    without = frozenset(gradients.FEATURES) - features
    with pytest.raises(WrongDerivative):
        for program in map(gradients.fixed_program, range(40), itertools.repeat(without)):
            gradients.check(program, ["python"])


def test_a_search_finds_a_fault(monkeypatch, tmp_path):
    monkeypatch.setattr(forward._Tangents, "access", lambda *arguments: None)
    search = Search(["python"], tmp_path / "program.py", gradients.programs, gradients.check)
    search.run(seed=0, count=50, without=frozenset(gradients.FEATURES), shrinks=False)
    with pytest.raises(AssertionError, match="This program fails") as failure:
        search.raise_failure()
    assert "forward mode and differences differ" in str(failure.value.__cause__)
