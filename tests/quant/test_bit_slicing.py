"""A loop under `bit_vectorize=True` gives the plain loop's results. One that is not sliced warns, and so fails."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import quadrants as qd
from quadrants._runtime import observers
from quadrants_codegen.ir import ops
from quadrants_codegen.ir.nodes import walk
from tests.quant.model import Int, quant_array

pytestmark = [pytest.mark.usefixtures("backend"), pytest.mark.filterwarnings("error")]
BIT = Int(1, False)


def grids(count, words=(6, 3), block=(1, 32), bits=32, offset=None):
    fields = [quant_array(BIT, words, block, bits, offset) for _ in range(count)]
    fields[0].from_numpy(cells := np.random.default_rng(0).integers(0, 2, fields[0].shape))
    return cells, *fields


@qd.func
def next_state(alive, neighbours):
    if neighbours == 2:
        return alive != 0
    return neighbours == 3


@pytest.mark.parametrize(
    ("words", "block", "bits"), [((6, 3), (1, 32), 32), ((2, 5), (64, 1), 64), ((5, 3), (1, 7), 8)]
)
def test_life(words, block, bits):
    cells, x, y = grids(2, words, block, bits, offset=(-1, -1))
    population, (rows, columns) = qd.field(qd.i32, ()), x.shape

    @qd.kernel
    def life():
        qd.loop_config(bit_vectorize=True)
        for i, j in x:
            if not (0 <= i < rows - 2 and 0 <= j < columns - 2):
                continue
            neighbours = 0
            for di, dj in qd.ndrange((-1, 2), (-1, 2)):
                if di or dj:
                    neighbours += x[i + di, j + dj]
            y[i, j] = next_state(x[i, j], neighbours)
            population[None] += y[i, j]

    y.fill(1)
    life()
    counts = sum(np.roll(cells, (i, j), (0, 1)) for i in (-1, 0, 1) for j in (-1, 0, 1)) - cells
    expected = ((counts == 3) | (counts == 2) & (cells == 1))[1:-1, 1:-1]
    assert_array_equal(y.to_numpy(), np.pad(expected, 1, constant_values=1))
    assert population[None] == expected.sum()


def test_loads_and_stores_at_any_distance():
    cells, x, y, z = grids(3)

    @qd.kernel
    def shift(distance: int):
        qd.loop_config(bit_vectorize=True)
        for index in qd.grouped(x):
            if 0 <= index.y + distance < 96:
                y[index] = x[index.x, index.y + distance]
                z[index + qd.Vector([0, distance])] = x[index]

    for distance in (0, 1, -1, 32, -45, 95, 1000):
        y.fill(0)
        z.fill(0)
        shift(distance)
        padded = np.pad(cells, ((0, 0), (1000, 1000)))
        assert_array_equal(y.to_numpy(), padded[:, 1000 + distance :][:, :96])
        assert_array_equal(z.to_numpy(), padded[:, 1000 - distance :][:, :96])


def test_the_index_is_compared_rightly_where_a_sum_wraps_within_a_word():
    _, x, y = grids(2, (2,), (32,))
    sums = np.arange(64, dtype=np.int32) + np.int32(2**31 - 40)

    @qd.kernel
    def compare(limit: int):
        qd.loop_config(bit_vectorize=True)
        for i in x:
            x[i], y[i] = i + (2**31 - 40) < limit, limit < i + (2**31 - 40)

    for limit in (0, 2**31 - 5, 2**31 - 8, 7 - 2**31):
        compare(limit)
        assert_array_equal([x.to_numpy(), y.to_numpy()], [sums < limit, limit < sums])


@pytest.mark.backends("cpu")
def test_a_sliced_copy_has_no_loop_over_bits_and_no_atomic():
    cells, x, y = grids(2)

    @qd.kernel
    def copy(is_sliced: qd.template()):
        qd.loop_config(bit_vectorize=is_sliced)
        for i, j in x:
            y[i, j] = x[i, j]

    class Spy(observers.Observer):
        def launching(self, launch):
            found.append({node.op for node in walk(launch.translation.kernel.body)} & {ops.FOR, ops.ATOMIC_CAS})
            return super().launching(launch)

    found = []
    observers.add(spy := Spy())
    try:
        copy(True)
        assert_array_equal(y.to_numpy(), cells)
        copy(False)
    finally:
        observers.remove(spy)
    assert found == [set(), {ops.FOR, ops.ATOMIC_CAS}]


@pytest.mark.backends("cpu")
@pytest.mark.parametrize(
    ("statement", "expected", "cause"),
    [
        ("y[i, j] = x[i, 95 - j]", lambda cells: cells[:, ::-1], "not at a fixed distance"),
        ("y[i, j] = x[i, j] * 0.7 > 0.5", lambda cells: cells, "`cast` to f32"),
        ("y[i, j] = plain[i, j]", lambda cells: 1 - cells, "`plain` is not a quant array"),
    ],
)
def test_any_other_loop_runs_bit_by_bit_and_says_why(statement, expected, cause, define):
    (cells, x, y), plain = grids(2), qd.field(qd.i32, (6, 96))
    plain.from_numpy(1 - cells)
    head = "@qd.kernel\ndef k(x: qd.template(), y: qd.template(), plain: qd.template()):"
    module = define(f"{head}\n    qd.loop_config(bit_vectorize=True)\n    for i, j in x:\n        {statement}")
    with pytest.warns(UserWarning, match=f"bit_vectorize has no effect on this loop: .*{cause}") as caught:
        module.k(x, y, plain)
    assert [warning.lineno for warning in caught] == [6]
    assert_array_equal(y.to_numpy(), expected(cells))


def test_a_serial_loop_keeps_its_order():
    cells, x = grids(1, (2,), (32,))

    @qd.kernel
    def parity():
        qd.loop_config(bit_vectorize=True, serialize=True)
        for i in x:
            if i:
                x[i] = x[i] ^ x[i - 1]

    parity()
    assert_array_equal(x.to_numpy(), cells.cumsum() % 2)


@pytest.mark.options(debug=True)
def test_bounds_are_still_checked():
    _, x, y = grids(2, (2,), (32,))

    @qd.kernel
    def shift():
        qd.loop_config(bit_vectorize=True)
        for i in x:
            y[i] = x[i + 1]

    with pytest.raises(qd.QuadrantsAssertionError, match=r"Index \(64\) is out of bounds for `x`"):
        shift()
