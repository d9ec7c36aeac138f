"""Dynamic nodes."""

import numpy as np
import pytest

import quadrants as qd


def test_append_casts_and_returns_the_index(backend):
    x = qd.field({"cpu": qd.f16, "python": qd.i64, "vulkan": qd.u8, "cuda": qd.f64}[backend])
    qd.root.dynamic(qd.i, 50, chunk_size=4).place(x)

    @qd.kernel
    def fill() -> int:
        total = 0
        for i in range(20):
            total += x.append(i)
        return total * 100 + x.length()

    assert fill() == sum(range(20)) * 100 + 20
    assert sorted(x.to_numpy()[:20]) == list(range(20)) and not x.to_numpy()[20:].any()


@pytest.mark.backends("cpu", "python")
def test_structs_are_appended_whole(backend):
    pair = qd.types.struct(length=qd.i32, place=qd.math.vec2)
    pairs = pair.field()
    node = qd.root.dense(qd.j, 2).dynamic(qd.i, 4).place(pairs, offset=(10, -1))

    @qd.kernel
    def fill() -> int:
        pairs[0].append(pair(1, [2, 3]))
        qd.append(node, 1, pair(4, [5, 6]))
        return pairs[0].length() * 10 + pairs[11, 0].length

    assert fill() == 24
    assert pairs.place.to_numpy()[:, 1].tolist() == [[2, 3], [5, 6], [0, 0], [0, 0]]


def test_a_full_list_raises_and_keeps_its_elements(backend):
    x = qd.field(qd.i32)
    node = qd.root.dense(qd.i, 2).dynamic(qd.j, 10, chunk_size=4).place(x)

    @qd.kernel
    def fill(count: int):
        for i in range(count):
            x[0].append(i + 1)

    @qd.kernel
    def lengths() -> int:
        return qd.length(node, 0) * 100 + qd.length(node, [1, 0])

    @qd.kernel
    def store(j: int):
        x[1, j] = 7

    store(0)
    with pytest.raises(qd.QuadrantsAssertionError, match=r"(?s)append.*shape \(2, 10\) is full.*at most 10 elements"):
        fill(300)
    with pytest.raises(qd.QuadrantsAssertionError, match="out of bounds for the dynamic node"):
        store(10)
    assert lengths() == 1001 and len(set(x.to_numpy()[0]) - {0}) == 10
    assert x.to_numpy()[1].tolist() == [7] + [0] * 9


@pytest.mark.backends("cpu", "python")
def test_a_list_can_be_emptied_and_filled_again_within_an_iteration(backend):
    x = qd.field(qd.i32)
    node = qd.root.dense(qd.i, 3).dynamic(qd.j, 16, chunk_size=4).place(x)

    @qd.kernel
    def churn():
        for i in range(3):
            for count in reversed(range(2, 17)):
                x[i].deactivate()
                for _ in range(count):
                    x[i].append(count + i)

    churn()
    assert x.to_numpy().tolist() == [[2 + i] * 2 + [0] * 14 for i in range(3)]
    assert node._num_dynamically_allocated == 12


@pytest.mark.backends("cpu")
def test_the_chunks_of_one_list_serve_another(backend):
    x = qd.field(qd.i32)
    node = qd.root.dense(qd.i, 100).dynamic(qd.j, 64, chunk_size=8).place(x)

    @qd.kernel
    def fill(i: int):
        for _ in range(64):
            x[i].append(i)

    for i in range(100):
        node.deactivate_all()
        fill(i)
    assert node._num_dynamically_allocated <= 16
    assert np.array_equal(x.to_numpy(), np.outer(np.arange(100) == 99, [99] * 64))


@pytest.mark.backends("python")
def test_mistakes_are_named(backend):
    x, y = qd.field(qd.i32), qd.field(qd.i32)
    node = qd.root.dense(qd.i, 2).dynamic(qd.j, 4).place(x, y)

    @qd.kernel
    def read_a_list() -> int:
        return x[0]

    @qd.kernel
    def append_one_of_two():
        qd.append(node, 0, 1)

    @qd.kernel
    def lack_an_index() -> int:
        return qd.length(node, [])

    @qd.kernel
    def append_both():
        qd.append(node, 1, [1, 2])

    append_both()
    assert (x[1, 0], y[1, 0]) == (1, 2)
    with pytest.raises(qd.QuadrantsIndexError, match="names a list"):
        read_a_list()
    with pytest.raises(qd.QuadrantsTypeError, match="holds 2 fields"):
        append_one_of_two()
    with pytest.raises(qd.QuadrantsIndexError, match="1 indices, but got 0"):
        lack_an_index()
