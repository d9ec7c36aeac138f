"""Dense trees: `qd.root` and `qd.FieldsBuilder`."""

import itertools
import weakref

import numpy as np
import pytest

import quadrants as qd

pytestmark = pytest.mark.usefixtures("backend")
host = pytest.mark.backends("cpu")


def placed(node, dtype=qd.i32, **options):
    node.place(x := qd.field(dtype), **options)
    return x


@qd.kernel
def visit(space: qd.template(), order: qd.types.ndarray()) -> int:
    count = 0
    qd.loop_config(serialize=True)
    for index in qd.grouped(space):
        order[count, 0], order[count, 1] = index
        count += 1
    return count


def visited(space):
    order = np.zeros((24, 2), np.int32)
    return list(map(tuple, order[: visit(space, order)].tolist()))


def test_fields_in_nested_blocks_keep_their_logical_indices():
    x, v, s = qd.field(qd.i8), qd.Vector.field(2, qd.f32), qd.Struct.field({"a": qd.i32, "b": qd.i16})
    qd.root.dense(qd.ij, (2, 3)).dense(qd.ij, 2).place(x, [v, s], offset=(-4, 2))
    values = np.arange(24).reshape(4, 6)
    x.from_numpy(values)
    s.b.fill(5)

    @qd.kernel
    def spread():
        for i, j in x:
            v[i, j] = [i, j]
            s[i, j].a = x[i, j] + s[i, j].b

    spread()
    assert (x[-3, 4], s[-1, 7].a) == (8, 28)
    assert (v.to_numpy() == np.moveaxis(np.indices((4, 6)), 0, -1) + np.array([-4, 2])).all()
    assert (s.a.to_numpy() == values + 5).all() and (x.to_numpy() == values).all()


@pytest.mark.backends("cpu", "python")
def test_loops_go_block_by_block_and_also_run_over_nodes():
    blocks = qd.root.dense(qd.ij, (2, 3))
    x = placed(blocks.dense(qd.ij, 2), offset=(-4, 2))
    cells = [(2 * a + c, 2 * b + d) for a, b, c, d in itertools.product(range(2), range(3), range(2), range(2))]
    assert visited(x) == visited(x.snode) == [(i - 4, j + 2) for i, j in cells]
    assert visited(x.parent()) == cells
    assert visited(blocks) == list(itertools.product(range(2), range(3)))


@host
def test_shapes_and_parents():
    rows = qd.root.dense(qd.i, 3)
    x = placed(cells := rows.dense(qd.j, 4))
    assert (qd.root.shape, rows.shape, cells.shape, x.snode.shape) == ((), (3,), (3, 4), (3, 4))
    assert [x.parent(n) for n in range(5)] == [x.snode, cells, rows, qd.root, None]
    assert qd.field(qd.f32, (2, 3)).parent(2) is qd.root
    assert placed(qd.root).shape == ()
    assert placed(qd.root.dense(qd.l, 3).dense(qd.j, 5)).shape == (5, 3)
    assert placed(qd.root.dense(qd.axes(1, 0), (3, 4))).shape == (4, 3)
    assert placed(qd.root.dense(qd.ijk, 2).dense(qd.jk, (3, 5))).shape == (2, 6, 10)
    assert placed(qd.root.dense(qd.i, 2).dense(qd.i, 3)).to_numpy(copy=False).shape == (6,)
    assert (qd.axes(0, 2, 3), qd.axes(1, 3)) == (qd.ikl, qd.jl)


def test_addresses_show_the_layout():
    x, y = qd.field(qd.f32), qd.field(qd.i16)
    qd.root.dense(qd.ij, 2).dense(qd.ij, 2).place(x, y)
    apart = qd.Vector.field(3, qd.f32, (4, 5), order="ji", layout=qd.Layout.SOA)
    together = qd.Vector.field(3, qd.f32, (4, 5))

    @qd.kernel
    def distances(i: int, out: qd.types.ndarray()):
        out[0] = qd.get_addr(y, [i, i]) - qd.get_addr(x, [i, i])
        out[1] = qd.get_addr(x, [i, 2]) - qd.get_addr(x, [0, 0])
        out[2] = qd.get_addr(apart, [i, 2]) - qd.get_addr(apart, [0, 0])
        out[3] = qd.get_addr(apart.get_scalar_field(1), [i, 2]) - qd.get_addr(apart, [i, 2])
        out[4] = qd.get_addr(together, qd.Vector([i, 2])) - qd.get_addr(together, [0, 0])

    distances(1, out := np.zeros(5, np.uint64))
    assert out.tolist() == [4, 8 * (4 + 2), 4 * (2 * 4 + 1), 4 * 20, 12 * (5 + 2)]


@host
def test_an_address_on_the_host_is_the_one_that_numpy_sees():
    x = qd.field(qd.f64, 4)

    @qd.kernel
    def address(i: int) -> qd.u64:
        return qd.get_addr(x, i)

    assert address(3) == x.to_numpy(copy=False)[3:].ctypes.data


@host
def test_entries_can_be_placed_one_by_one():
    v = qd.Vector.field(2, qd.f32)
    for entry in range(2):
        qd.root.dense(qd.i, 3).place(v.get_scalar_field(entry))
    assert v.to_numpy(copy=False).strides == (4, 12)
    with pytest.raises(qd.QuadrantsRuntimeError, match="same shape"):
        qd.root.dense(qd.i, 4).place(v.get_scalar_field(1))


@host
def test_gradients_are_placed_by_hand_or_lazily():
    x, n, s = qd.field(qd.f32), qd.field(qd.i32), qd.Struct.field({"a": qd.math.vec2, "n": qd.i32})
    (node := qd.root.dense(qd.i, 3)).place(x, n, s, offset=-1)
    elsewhere, by_hand = qd.field(qd.f32, 2), qd.field(qd.f32, needs_grad=True)
    qd.root.dense(qd.i, 4).place(by_hand, by_hand.grad)
    node.lazy_grad()
    assert [field.has_grad() for field in (x, n, s, elsewhere, by_hand)] == [True, False, True, False, True]
    qd.root.lazy_grad()
    s.grad[-1].a = [1, 2]
    assert elsewhere.grad.shape == (2,) and x.grad.parent() is node
    assert s.a.grad.to_numpy().tolist() == [[1, 2], [0, 0], [0, 0]]


def test_destroying_a_tree_frees_it_although_a_kernel_captured_it(backend):
    builder = qd.FieldsBuilder()
    x, other = placed(builder.dense(qd.i, 4)), qd.field(qd.i32, 4)
    tree = builder.finalize()

    @qd.kernel
    def count():
        for i in x:
            x[i] += 1
            other[i] = x[i]

    for _ in range(launches := 20 if backend == "cpu" else 1):
        count()
    memory = weakref.ref(x._array.base if isinstance(x._array, np.ndarray) else x._array.memory)
    qd.sync()
    tree.destroy()
    assert memory() is None and other[3] == launches
    for use in (count, x.to_numpy, tree.destroy):
        with pytest.raises(qd.QuadrantsRuntimeError, match="destroyed"):
            use()
    with pytest.raises(qd.QuadrantsRuntimeError, match="finalized"):
        builder.dense(qd.i, 4)


@pytest.mark.backends("cpu", "python")
def test_rescale_index():
    fine, coarse = qd.field(qd.f32, (8, 6)), qd.root.dense(qd.ij, (4, 12))

    @qd.kernel
    def rescaled(i: int) -> qd.math.ivec2:
        return qd.rescale_index(fine, coarse, qd.Vector([i, 3]))

    assert rescaled(5).to_list() == [2, 6]
    assert qd.rescale_index(coarse, fine, [1, 7]).to_list() == [2, 3]


@host
def test_misuse_is_refused_with_its_cause():
    node, twice = qd.root.dense(qd.ij, 2), qd.field(qd.f32)
    for attempt, error, cause in [
        (lambda: qd.root.dense(qd.ij, (1, 2, 3)), qd.QuadrantsRuntimeError, "3 extents"),
        (lambda: qd.root.dense(qd.i, 0), qd.QuadrantsRuntimeError, "positive"),
        (lambda: qd.root.dense(0, 2), TypeError, "qd.ij"),
        (lambda: qd.axes(-1), RuntimeError, "from 0"),
        (lambda: node.place(qd.field(qd.f32, 2)), RuntimeError, "only once"),
        (lambda: node.place(twice, twice), RuntimeError, "only once"),
        (lambda: node.place(qd.ndarray(qd.f32, 2)), ValueError, "Only a field"),
        (lambda: node.place(twice, offset=1), RuntimeError, "offset has 1"),
        (lambda: qd.rescale_index(node, 2, [0, 0]), qd.QuadrantsTypeError, "fields or nodes"),
    ]:
        with pytest.raises(error, match=cause):
            attempt()
    assert node.place(twice) is node


@pytest.mark.backends("cpu")
def test_a_node_stands_for_its_field_in_get_addr(backend):
    scalars, vectors, second = qd.field(qd.i32, (4, 4)), qd.Vector.field(3, qd.i32, 4), qd.field(qd.i32)
    structs = qd.Struct.field({"a": qd.i32, "b": qd.i32}, shape=4)
    block = qd.root.dense(qd.i, 2).dense(qd.i, 4).place(second)
    entry = vectors.get_scalar_field(2)

    @qd.kernel
    def offset(node: qd.template(), field: qd.template(), index: qd.template()) -> qd.u64:
        return qd.get_addr(node, index) - qd.get_addr(field, [0] * len(index))

    assert offset(scalars.snode, scalars, (1, 2)) == 4 * (4 + 2)
    assert offset(vectors.snode, vectors, (1,)) == 4 * 3
    assert offset(entry.snode, vectors, (1,)) == 4 * (3 + 2)
    assert offset(structs.b.snode, structs, (1,)) == 4 * (2 + 1)
    assert offset(block, second, (5,)) == 4 * 5
    with pytest.raises(qd.QuadrantsTypeError, match="a node in which one is placed"):
        offset(block.parent(), second, (5,))
