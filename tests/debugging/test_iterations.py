"""A run-time error gives the values of the loops' variables, as the program names them."""

import re

import numpy as np
import pytest

import quadrants as qd

Array = qd.types.ndarray()


def iteration_of(kernel, *args):
    with pytest.raises(qd.QuadrantsAssertionError) as raised:
        kernel(*args)
    return re.search(r"\nThis happened in the iteration with (.*)\.$", str(raised.value), re.MULTILINE)[1]


def all_but(shape, index):
    x = np.ones(shape, np.int32)
    x[index] = 0
    return x


@qd.func
def check_row(x: qd.template(), i):
    for k in range(x.shape[1]):
        assert x[i, k]


@qd.kernel
def rows(x: Array):
    for i in range(x.shape[0] - 1, 0, -3):
        check_row(x, i)


@qd.kernel
def cells(x: Array):
    for cell in qd.grouped(x):
        assert x[cell], "empty"


def test_an_assertion_in_a_func_under_a_range_with_steps(backend):
    assert iteration_of(rows, all_but((41, 3), (34, 2))) == "i = 34, k = 2 in `check_row`"


@pytest.mark.parametrize("is_packed", [True, False])
def test_axes_that_the_cpu_merges_are_told_apart(backend, is_packed):
    x = all_but((4, 6, 7), (2, 5, 3))
    assert iteration_of(cells, x if is_packed else x[..., :5]) == "cell = [2, 5, 3]"


@pytest.mark.options(check_out_of_bound=True)
def test_bounds_under_an_offset_and_a_layout(backend):
    grid, out = qd.field(qd.i32, (4, 6), offset=(-2, 10), order="ji"), qd.field(qd.i32, 3)
    grid[-1, 14] = 3

    @qd.kernel
    def look_up():
        for i, j in grid:
            out[grid[i, j]] += 1

    assert iteration_of(look_up) == "i = -1, j = 14"


@pytest.mark.backends("python", "cpu")
def test_a_sparse_loop_and_a_recursion_that_is_too_deep(backend, monkeypatch):
    monkeypatch.setattr("quadrants_codegen.passes.recursion._DEEPEST", 20)
    depths = qd.field(qd.i32)
    qd.root.pointer(qd.i, 8).dense(qd.i, 8).place(depths)
    depths[3], depths[42] = 5, -1

    @qd.real_func
    def descend(n: int) -> int:
        return 0 if n == 0 else descend(n - 1) + 1

    @qd.kernel
    def run():
        for i in depths:
            depths[i] = descend(depths[i])

    assert iteration_of(run) == "i = 42"


@pytest.mark.backends("python")
def test_the_interpreters_own_check_of_bounds(backend):
    @qd.kernel
    def shift(x: Array):
        for i in x:
            for k in range(2):
                x[i + k] += 1

    assert iteration_of(shift, np.zeros(5, np.int32)) == "i = 4, k = 1"


@pytest.mark.backends("python", "cpu")
def test_a_loop_that_has_ended_is_not_named_and_a_full_message_stays_whole(backend):
    @qd.kernel
    def run(n: int):
        for i in range(3):
            assert i < n, f"{qd.Vector.one(int, 64) * i}"
        assert n < 3, "after"

    for n, ending in ((2, "2, 2]"), (3, "after")):
        with pytest.raises(qd.QuadrantsAssertionError, match=re.escape(ending) + "($|\nThis happened .* i = 2)"):
            run(n)


@pytest.mark.backends("cpu")
def test_the_indices_cost_a_loop_nothing(backend, define):
    source = "@qd.kernel\ndef run(x: qd.types.ndarray()):\n    for i, j in x:\n        {}\n        x[i, j] *= 2"
    plain, checked = (define(source.format(line)).run for line in ("pass", "assert x[i, j]"))
    x = np.ones((300, 7), np.int32)
    assert "note" not in plain.lower(x).ir
    lowered = checked.lower(x)
    assert "is vectorised" in lowered.remarks[0]
    assert re.search(r"parallel i32\(0\), %\d+, i32\(0\), %\d+", stage := _stage(lowered, "collapse_axes"))
    assert stage.count("select") == 2, "the axes are no longer merged"
    # The divisions that tell the axes apart stand only in loops over the lanes that have failed.
    loops = []
    for line in _stage(lowered, "widen_rows").splitlines():
        depth = len(line) - len(line.lstrip())
        loops = [each for each in loops if each[0] < depth] + [(depth, line)]
        assert "quotient" not in line or depth < 10 or any("!over_lanes" in text for _, text in loops), line


def _stage(lowered, name):
    return next(stage.ir for stage in lowered.stages if stage.name == name)
