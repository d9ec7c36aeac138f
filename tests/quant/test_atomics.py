"""Stores and atomics on quantised fields change their own bits alone, also while other threads change the rest."""

import operator

import numpy as np
import pytest

import quadrants as qd
from tests.quant.model import Fixed, Float, Int, packed, quant_array, wrapped

pytestmark = pytest.mark.usefixtures("backend")

ATOMICS = {
    qd.atomic_add: operator.add,
    qd.atomic_sub: operator.sub,
    qd.atomic_mul: operator.mul,
    qd.atomic_min: min,
    qd.atomic_max: max,
    qd.atomic_exchange: lambda old, new: new,
    qd.atomic_and: operator.and_,
    qd.atomic_or: operator.or_,
    qd.atomic_xor: operator.xor,
}


def iterations(backend):
    return {"cpu": 200_001, "vulkan": 2001}.get(backend, 71)


@pytest.mark.parametrize(
    ("kind", "first", "operand", "count"),
    [(Int(6), -11, 29, 9), (Fixed(10, True, 0.25), -2.75, 3.5, 6), (Float(5, 6), -1.5, 0.3, 6)],
)
def test_each_atomic_gives_the_old_value_and_spares_its_neighbours(kind, first, operand, count):
    below, x, above = packed(Int(3), kind, Int(9), shape=count + 3)
    old, atomics = qd.field(type(first), count + 3), list(ATOMICS)[:count]
    for field, value in ((below, -1), (x, first), (above, 85)):
        field.fill(value)

    @qd.kernel
    def apply():
        for _ in range(1):
            for k in qd.static(range(count)):
                old[k] = atomics[k](x[k], operand)
            old[count] = qd.atomic_cas(x[count], first, operand)
            old[count + 1] = qd.atomic_cas(x[count + 1], operand, 0)
            old[count + 2] = qd.volatile_load(x[count + 2])

    apply()
    expected = [*(ATOMICS[atomic](first, operand) for atomic in atomics), operand, first, first]
    assert x.to_numpy().tolist() == [*map(kind.stored, expected)]
    assert [set(field.to_numpy().tolist()) for field in (below, old, above)] == [{-1}, {first}, {85}]


@pytest.mark.parametrize("bits", [8, 16, 32, 64])
def test_many_threads_update_the_members_of_one_word(bits, backend):
    kinds = Int(bits // 4 + 1), Fixed(bits // 2 - 1, False, 0.5, np.float64), Int(bits // 4, False)
    (a, b, c), n = packed(*kinds, bits=bits), iterations(backend)

    @qd.kernel
    def update():
        for i in range(n):
            a[None] -= 3
            b[None] += 1.25  # Two steps and a half, which rounds to three.
            qd.atomic_max(c[None], i % 3)

    update()
    assert (a[None], b[None], c[None]) == (kinds[0].stored(-3 * n), kinds[1].value_of(3 * n), 2)


def test_tickets_from_a_member_are_all_different(backend):
    n = iterations(backend)
    (noise, counter), taken = packed(Int(7), Int(25)), qd.field(qd.i32, n)

    @qd.kernel
    def draw():
        for i in range(n):
            taken[qd.atomic_add(counter[None], 1)] += 1
            noise[None] = i

    draw()
    assert counter[None] == n and (taken.to_numpy() == 1).all()


def test_many_threads_store_into_each_word_of_a_quant_array(backend):
    words = iterations(backend) // 10
    x = quant_array(Int(3), (words,), (10,))

    @qd.kernel
    def scatter():
        for lane, word in qd.ndrange(10, words):
            x[word * 10 + lane] = word + lane

    scatter()
    assert x.to_numpy().tolist() == [wrapped(word + lane, 3, True) for word in range(words) for lane in range(10)]


def test_many_threads_add_to_floats_that_share_an_exponent():
    x, pack = qd.Vector.field(2, qd.types.quant.float(6, 13)), qd.BitpackedFields(32)
    pack.place(x, shared_exponent=True)
    qd.root.place(pack)

    @qd.kernel
    def add():
        for _ in range(100):
            x[None] += [1, -3]
            x[None].x += 1

    add()
    assert x[None].to_list() == [200, -300]


def test_digits_beyond_the_compute_type_survive():
    (x,) = packed(Fixed(32, True, 1.0))
    x[None] = 2**30

    @qd.kernel
    def count():
        x[None] += 5
        qd.atomic_max(x[None], 7)
        x[None] -= 2**30

    count()
    assert x[None] == 5
