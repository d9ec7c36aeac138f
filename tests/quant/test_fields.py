"""Quantised fields as fields: their shapes, elements, loops, copies, pickles, dumps and gradients."""

import copy
import dataclasses
import pathlib
import pickle
import pickletools

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import quadrants as qd
from quadrants._quant import transfers
from tests.quant.model import Fixed, Float, Int, packed, quant_array, stored_together

pytestmark = pytest.mark.usefixtures("backend")
quant = qd.types.quant
host = pytest.mark.backends("cpu")
SAMPLE = pathlib.Path(__file__).with_name("version_2.pickle")


@pytest.mark.parametrize(
    ("kind", "words", "block", "bits", "offset"),
    [
        (Int(7), (3,), (4,), 32, None),
        (Int(1, False), (2, 2), (1, 8), 8, (-1, -5)),
        (Int(5), (2, 1), (3, 4), 64, (7, 0)),
        (Fixed(5, True, 0.5), (1, 3), (3, 1), 16, None),
        (Int(9), (2,), (1,), 16, None),
    ],
)
def test_a_quant_array_is_indexed_and_looped_over_as_any_field(kind, words, block, bits, offset):
    x, shape = quant_array(kind, words, block, bits, offset), tuple(np.multiply(words, block))
    given, stored = np.random.default_rng(0).integers(-99, 99, shape), np.vectorize(kind.stored)
    seen, first = qd.field(qd.f32, shape, offset=offset), np.array(offset or [0] * len(shape))

    @qd.kernel
    def step():
        for index in qd.grouped(x):
            seen[index] += x[index]
            x[index] += index.sum()

    x.from_numpy(given)
    step()
    assert x.shape == shape
    assert_array_equal(seen.to_numpy(), stored(given))
    assert_array_equal(x.to_numpy(), expected := stored(stored(given) + np.indices(shape).sum(0) + first.sum()))
    assert [x[first + index] for index in np.ndindex(shape)] == expected.ravel().tolist()
    x[first + shape - 1] = 3
    expected.flat[-1] = kind.stored(3)
    assert_array_equal(x.to_numpy(), expected)
    x.fill(-1)
    assert_array_equal(x.to_numpy(), np.full(shape, kind.stored(-1)))


def test_a_quant_array_may_add_an_axis_and_its_serial_loop_may_break():
    x, builder = qd.field(quant.int(4)), qd.FieldsBuilder()
    cells = builder.dense(qd.j, 3).quant_array(qd.i, 8, max_num_bits=32).place(x, offset=(1, 1))

    @qd.kernel
    def count() -> int:
        total = 0
        qd.loop_config(serialize=True)
        for i, j in cells:
            if (i, j) == (2, 1):
                break
            total += x[i + 1, j + 1]
        return total

    x.fill(1)
    assert (x.shape, count()) == ((8, 3), 8 + 2)
    assert (x.parent().shape, x.parent(2).shape, x.parent(3)) == ((8, 3), (3,), qd.root)
    builder.finalize().destroy()
    with pytest.raises(qd.QuadrantsRuntimeError, match="destroyed"):
        x[1, 1]


def test_fill_and_copies_leave_the_other_members_alone():
    a, b, c = packed(Int(5), Fixed(11, True, 0.25), Float(5, 11), shape=(2, 3), offset=(-1, 4))
    plain, values = qd.field(qd.f32, (2, 3)), np.arange(6).reshape(2, 3) * 0.3

    @qd.kernel
    def fill():
        a.fill(-7)

    plain.from_numpy(values)
    b.copy_from(plain)
    c.copy_from(b)
    fill()
    b.fill(1.1)
    plain.copy_from(c)
    assert_array_equal(plain.to_numpy(), [[0, 0.25, 0.5], [1, 1.25, 1.5]])
    assert (a.to_numpy(np.int8) == -7).all() and (np.asarray(b) == 1).all() and c[0, 6] == 1.5
    assert isinstance(a, qd.ScalarField) and isinstance(a, qd.Field) and str(a.dtype) == "qi5"


@pytest.mark.backends("cpu", "vulkan", "cuda")
def test_kernels_move_large_fields_as_numpy_moves_small_ones(monkeypatch):
    monkeypatch.setattr(transfers, "LEAST_FOR_KERNEL", 2)
    kind, pack = Fixed(7, True, 0.25), qd.BitpackedFields(32)
    m, n = qd.Matrix.field(2, 2, kind.dtype()), qd.field(quant.int(4, False))
    pack.place(m, n)
    qd.root.dense(qd.ij, (2, 3)).place(pack, offset=(-1, 5))
    values = np.random.default_rng(0).normal(size=(2, 3, 2, 2)) * 9

    m.from_numpy(values)
    n.fill(-3)
    assert_array_equal(m.to_numpy(), np.vectorize(kind.stored)(values))
    assert (m[0, 5][1, 0], n[-1, 7]) == (kind.stored(values[1, 0, 1, 0]), 13)
    n.from_numpy(values[..., 0, 0])
    m.fill([[1, 2], [3, 4.1]])
    assert_array_equal(n.to_numpy(), values[..., 0, 0].astype(int) % 16)
    assert_array_equal(m.to_numpy(), np.broadcast_to([[1, 2], [3, 4]], values.shape))


def test_a_matrix_may_span_words_and_take_runtime_indices():
    m, n = qd.Matrix.field(2, 2, [[quant.int(5), quant.int(9)], [quant.int(11), quant.int(3)]]), 4
    for row in range(2):
        pack = qd.BitpackedFields(16)
        pack.place(m.get_scalar_field(row, 1), m.get_scalar_field(row, 0))
        qd.root.dense(qd.i, n).place(pack)
    out = qd.Vector.field(2, qd.i32, n)

    @qd.kernel
    def work():
        for i in m:
            m[i] = m[i] @ m[i]
            out[i] = m[i][i // 2, i % 2], qd.atomic_add(m[i][i % 2, 0], 1)
            m[i][0, i % 2] = -i

    m.fill([[1, 2], [3, 0]])
    work()
    assert out.to_numpy().tolist() == [[7, 7], [2, 3], [3, 7], [-2, 3]]
    expected = [[[0, 2], [3, -2]], [[7, -1], [4, -2]], [[-2, 2], [3, -2]], [[7, -3], [4, -2]]]
    assert m.to_numpy().tolist() == expected
    m[0][1, 0] = 1025
    assert m[0].to_list() == [[0, 2], [-1023, -2]] and isinstance(m, qd.MatrixField) and (m.n, m.m) == (2, 2)


@qd.dataclass
class Particle:
    mass: qd.f32
    kind: quant.int(4, False)
    velocity: qd.types.vector(2, quant.fixed(14, scale=0.125))

    @qd.func
    def slow_down(self):
        self.velocity *= 0.5


def test_a_struct_may_mix_quantised_and_plain_members():
    particles, copies = Particle.field(), Particle.field()
    for field in (particles, copies):
        pack = qd.BitpackedFields(32)
        pack.place(field.kind, field.velocity)
        qd.root.dense(qd.i, 3).place(field.mass, pack)

    @qd.kernel
    def step():
        for i in particles:
            particle = particles[i]
            particle.kind += 15 + i  # A variable does not wrap at four bits.
            particle.mass += particle.kind
            particles[i] = particle
            particles[i].slow_down()

    particles.fill(Particle(0.5, 1, [1, -0.4]))
    step()
    particles[1].velocity.x = 9.01
    copies.copy_from(particles)
    assert copies[1].to_dict() == {"mass": 17.5, "kind": 1, "velocity": [9, -0.25]}
    assert copies.to_numpy()["kind"].tolist() == [0, 1, 2]


def test_fields_reach_kernels_as_templates_members_and_references():
    a, b = packed(Int(8), Int(8), shape=4)

    @dataclasses.dataclass
    class State:
        counts: qd.Field

    @qd.func
    def bump(cell: qd.template()):
        cell += 2

    @qd.data_oriented
    class Grid:
        def __init__(self, cells):
            self.cells = cells

        @qd.func
        def __getitem__(self, i):
            return self.cells[i]

        @qd.func
        def __setitem__(self, i, value):
            self.cells[i] = value

    @qd.kernel
    def step(field: qd.template(), state: State, grid: qd.template()):
        for i in field:
            bump(field[i])
            bump(state.counts[i])
        for _ in range(50):
            grid[3] += 1

    step(a, State(a), Grid(b))
    step(a, State(b), Grid(b))
    assert (a.to_numpy().tolist(), b.to_numpy().tolist()) == ([6] * 4, [2, 2, 2, 102])


def test_a_time_integration_rounds_at_each_step():
    kinds, f32 = [Float(6, 13)] * 2, np.float32
    x, pack = qd.Vector.field(2, kinds[0].dtype()), qd.BitpackedFields(32)
    pack.place(x, shared_exponent=True)
    qd.root.place(pack)

    @qd.kernel
    def advance():
        x[None] = x[None] + qd.Vector([-x[None].y, x[None].x]) * 0.125

    x[None] = u, v = 1, 0
    for _ in range(50):
        advance()
        u, v = stored_together(kinds, [f32(u - v / 8), f32(v + u / 8)])
    assert x[None].to_list() == [u, v] and 1.3 < u < 1.6  # Euler's method gains 47% in one turn.


@pytest.mark.options(debug=True)
def test_bounds_are_checked_by_element():
    (_, b), bits = packed(Int(4), Int(4), shape=3, offset=-1), quant_array(Int(1), (2,), (8,))

    @qd.kernel
    def touch(i: int, j: int):
        b[i] = bits[j]

    touch(-1, 15)
    with pytest.raises(
        qd.QuadrantsAssertionError, match=r"Index \(2\) is out of bounds for `b`, of shape \(3\), whose"
    ):
        touch(2, 0)
    with pytest.raises(qd.QuadrantsAssertionError, match=r"Index \(16\) is out of bounds for `bits`, of shape \(16\)"):
        touch(0, 16)
    with pytest.raises(IndexError, match=r"Index \(-1,\) is out of bounds for a field of shape \(16,\)"):
        bits[-1] = 0


@pytest.mark.parametrize("kind", [Fixed(12, True, 0.25), Float(5, 7)])
def test_a_quantised_field_is_a_constant_in_a_derivative(kind):
    (q, count), x = packed(kind, Int(8), shape=3), qd.field(qd.f32, 3, needs_grad=True, needs_dual=True)
    loss = qd.field(qd.f32, (), needs_grad=True, needs_dual=True)

    @qd.kernel
    def step():
        for i in x:
            before = q[i]
            q[i] = x[i]
            count[i] += 1
            loss[None] += x[i] * (before + q[i] * count[i])

    def run():
        step()
        q[0] = 7
        step()

    x.from_numpy(np.array([1, 2, 3]))
    q.fill(0.5)
    with qd.ad.Tape(loss):
        run()
    expected = [0.5 + 1 + 7 + 2, 0.5 + 2 + 2 + 4, 0.5 + 3 + 3 + 6]
    assert x.grad.to_numpy().tolist() == expected and q.to_numpy().tolist() == [1, 2, 3]
    q.fill(0.5)
    count.fill(0)
    with qd.ad.FwdMode(loss, x, seed=[1, 10, 100]):
        run()
    assert loss.dual[None] == np.dot(expected, [1, 10, 100])


def test_a_tape_keeps_the_old_values_that_contending_threads_saw(backend):
    n, (counter, _) = 100_000 if backend == "cpu" else 70, packed(Int(20), Int(8))
    x, y = (qd.field(qd.f32, n, needs_grad=True) for _ in range(2))
    loss = qd.field(qd.f32, (), needs_grad=True)

    @qd.kernel
    def weigh():
        for i in x:
            y[i] = x[i] * qd.atomic_add(counter[None], 1)
        for i in x:
            loss[None] += y[i]

    x.fill(1)
    with qd.ad.Tape(loss):
        weigh()
    assert_array_equal(x.grad.to_numpy(), y.to_numpy())
    assert sorted(y.to_numpy()) == list(range(n)) and counter[None] == n


def samples():
    v, n = qd.Vector.field(2, [quant.float(5, 8), quant.float(5, 7, False)], name="v"), qd.field(quant.int(6, False))
    pack, bits = qd.BitpackedFields(32), quant_array(Fixed(5, True, 0.5), (2, 1), (2, 3), offset=(0, -2))
    pack.place(v, shared_exponent=True)
    pack.place(n)
    qd.root.dense(qd.i, 2).place(pack, offset=5)
    v[6], n[5], bits[3, -1] = [-1.5, 0.25], 41, -7.5
    return {"v": v, "n": n, "bits": bits, "type": qd.types.vector(2, quant.int(3, compute=qd.i8))}


@pytest.mark.parametrize("get", [lambda: pickle.loads(SAMPLE.read_bytes()), lambda: copy.deepcopy(samples())])
def test_pickles_keep_types_offsets_and_values(get):
    v, n, bits, type = get().values()

    @qd.kernel
    def bump():
        for i in n:
            n[i] += 30
        for i, j in bits:
            bits[i, j] += j

    bump()
    assert (v.name, v[6].to_list(), n.to_numpy().tolist()) == ("v", [-1.5, 0.25], [7, 30])
    assert bits.to_numpy().tolist() == [[-2, -1, 0]] * 3 + [[-2, 7.5, 0]]
    assert type == qd.types.vector(2, quant.int(3, compute=qd.i8))


@host
def test_a_pickle_names_nothing_private_but_its_one_entry():
    names = {arg for op, arg, _ in pickletools.genops(pickle.dumps(samples(), 3)) if op.name == "GLOBAL"}
    assert names == {"quadrants _unpickle"}


def test_a_dump_has_the_words_in_the_documented_layout(tmp_path):
    a, b = packed(Int(5), Float(5, 6), bits=16, shape=1)

    @qd.kernel
    def write():
        a[0], b[0] = -2, -1.5

    with qd.dump(tmp_path / "dump"):
        write()
    dump = qd.dumps.load(tmp_path / "dump")
    (words,) = dump.select(name="a.words", stage="after_completion").tensors
    exponent, sign, digits = 15, 1, 0b10000
    assert dump.read(words).tolist() == [0b11110 | (digits | sign << 5 | exponent << 6) << 5]
