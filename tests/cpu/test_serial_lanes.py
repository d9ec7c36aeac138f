"""Serial loops whose iterations are independent run in vector lanes, and still give the serial result."""

import numpy as np
import pytest

import quadrants as qd
from tests.cpu.processors import PROCESSORS, running_as

Table, Row = qd.types.ndarray(qd.i32, 2), qd.types.ndarray(qd.i32, 1)
on_every_processor = pytest.mark.parametrize("processor", PROCESSORS)


def remarks_of(kernel, *arguments):
    return " ".join(kernel.lower(*arguments).remarks)


@qd.kernel
def sum_chains(x: Table, first: Row, count: Row):
    qd.loop_config(serialize=True)
    for env in range(x.shape[1]):
        for k in range(first[env], first[env] + count[env]):
            if x[k, env] < 0:
                break
            x[k + 1, env] += 3 * x[k, env]


def chains_in_python(x, first, count):
    x = x.copy()
    for env in range(x.shape[1]):
        for k in range(first[env], first[env] + count[env]):
            if x[k, env] < 0:
                break
            x[k + 1, env] += 3 * x[k, env]
    return x


@on_every_processor
@pytest.mark.parametrize("distinct", [1, 2, 9], ids=["alike", "in two groups", "all different"])
def test_a_batch_gives_the_serial_result_whether_or_not_its_indices_agree(processor, distinct):
    rng = np.random.default_rng(distinct)
    with running_as(processor):
        for envs in (0, 3, 8, 21, 64):
            x = rng.integers(-1, 9, (16, envs), np.int32)
            first, count = rng.integers(0, distinct, envs, np.int32), rng.integers(0, 6, envs, np.int32)
            expected = chains_in_python(x, first, count)
            sum_chains(x, first, count)
            np.testing.assert_array_equal(x, expected)
        assert "runs in one thread, and is vectorised" in remarks_of(sum_chains, x, first, count)


@qd.kernel
def halve_into(x: Row, y: Row):
    qd.loop_config(serialize=True)
    for i in x:
        if x[i] > 1:
            y[i] = x[i] // 2


def test_overlapping_arguments_keep_the_order():
    with running_as("avx2"):
        cells = np.full(25, 1 << 30, np.int32)
        halve_into(cells[:-1], cells[1:])
        assert cells.tolist() == [1 << 30 - k for k in range(25)]
        assert "overlaps another argument" in remarks_of(halve_into, cells[:-1], cells[1:])
        assert "is vectorised" in remarks_of(halve_into, cells, cells.copy())


def test_an_iteration_sees_what_an_earlier_one_wrote():
    @qd.kernel
    def carry(x: Row):
        qd.loop_config(serialize=True)
        for i in range(1, x.shape[0]):
            if x[i] == 0:
                x[i] = x[i - 1]

    with running_as("avx2"):
        x = np.zeros(40, np.int32)
        x[[0, 17]] = 4, 9
        carry(x)
        assert x.tolist() == [4] * 17 + [9] * 23
        assert "two iterations may use the same cell of `x`" in remarks_of(carry, x)


def test_no_iteration_runs_after_one_has_failed():
    @qd.kernel
    def checked(x: Row, y: Row):
        qd.loop_config(serialize=True)
        for i in x:
            assert x[i] != 3
            y[i] = 1

    with running_as("avx2"):
        y = np.zeros(16, np.int32)
        with pytest.raises(AssertionError):
            checked(np.arange(16, dtype=np.int32), y)
        assert y.tolist() == [1] * 3 + [0] * 13


def test_loop_config_keeps_a_serial_loop_from_lanes():
    @qd.kernel
    def clip(x: Row, wanted: qd.template()):
        qd.loop_config(serialize=True, vectorize=wanted)
        for i in x:
            if x[i] > 5:
                x[i] = 5

    with running_as("avx2"):
        x = np.zeros(16, np.int32)
        assert ["is vectorised" in remarks_of(clip, x, wanted) for wanted in (True, False)] == [True, False]


def test_the_calls_of_a_large_program_run_in_lanes_too():
    @qd.func
    def churn(x: qd.template(), env):
        for k in qd.static(range(30)):
            x[k % 3, env] = (x[(k + 1) % 3, env] * 5 + k) % 1009

    @qd.kernel
    def step(x: Table):
        qd.loop_config(serialize=True)
        for env in range(x.shape[1]):
            x[0, env] += env
            for _ in qd.static(range(6)):
                churn(x, env)

    expected = np.ones((3, 19), np.int32)
    expected[0] += np.arange(19)
    for k in [*range(30)] * 6:
        expected[k % 3] = (expected[(k + 1) % 3] * 5 + k) % 1009
    with running_as("avx2"):
        step(x := np.ones((3, 19), np.int32))
        np.testing.assert_array_equal(x, expected)
        assert "is vectorised" in remarks_of(step, x)


def test_a_loop_that_is_too_short_for_lanes_never_compiles_them(monkeypatch):
    from quadrants_codegen.cpu import pipeline

    proofs, prove = [], pipeline.dependence
    monkeypatch.setattr(pipeline, "dependence", lambda *arguments: proofs.append(prove(*arguments)))

    @qd.kernel
    def fold(x: Row):
        qd.loop_config(serialize=True)
        for i in x:
            if x[i] > 77:
                x[i] -= 77

    with running_as("avx2"):
        fold(np.ones(7, np.int32))
        assert not proofs
        fold(np.ones(8, np.int32))
        assert proofs == [None]


def test_a_row_with_a_recurrence_keeps_the_order_of_its_other_races():
    @qd.kernel
    def sweep(x: qd.types.ndarray(), out: qd.types.ndarray(), sums: qd.types.ndarray(), marks: qd.types.ndarray()):
        for i in range(1, x.shape[0]):
            out[i] = out[i - 1] + qd.sin(x[i]) * qd.exp(x[i]) + qd.tanh(x[i])
            sums[i] += sums[i - 1]
            marks[i - 1] = 1
            marks[i] = 2

    qd.init(arch=qd.cpu, cpu_max_num_threads=1)
    x, out, sums, marks = np.ones((4, 45), np.float32)
    sweep(x, out, sums, marks)
    assert sums.tolist() == list(range(1, 46)) and marks.tolist() == [1] * 44 + [2]


@qd.func
def stir(x: qd.template(), row, env):
    value = x[row, env]
    for k in qd.static(range(30)):
        value = (value ^ (value >> 3)) * 5 + k
    x[row + 1, env] = value


@pytest.mark.parametrize("is_serial", [True, False], ids=["serial", "parallel"])
def test_a_long_body_whose_writes_are_all_in_funcs_has_lanes(is_serial):
    @qd.kernel
    def chain(x: Table):
        qd.loop_config(serialize=is_serial)
        for env in range(x.shape[1]):
            for half in qd.static(range(2)):
                for row in qd.static(range(30)):
                    stir(x, 30 * half + row, env)

    x = np.random.default_rng(0).integers(0, 99, (61, 11), np.int32)
    expected = x.copy()
    for row in range(60):
        expected[row + 1] = expected[row]
        for k in range(30):
            expected[row + 1] = (expected[row + 1] ^ (expected[row + 1] >> 3)) * 5 + k
    with running_as("avx2"):
        chain(x)
        remarks = remarks_of(chain, x)
    np.testing.assert_array_equal(x, expected)
    assert "is vectorised" in remarks
    assert "lane by lane" not in remarks
