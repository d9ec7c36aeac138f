"""Pointer and bitmasked nodes. The fuzzer covers their nestings, and these tests what it does not reach."""

import ctypes
import gc
import weakref

import numpy as np
import pytest

import quadrants as qd

Array = qd.types.ndarray()


@qd.kernel
def mark(cells: qd.template(), seen: Array):
    for index in qd.grouped(cells):
        seen[index] += 1


def visits(cells):
    mark(cells, seen := np.zeros(cells.shape, np.int32))
    return seen


def blocked(dtype=qd.i32, blocks=4, size=2):
    x = qd.field(dtype)
    node = qd.root.pointer(qd.i, blocks)
    node.dense(qd.i, size).place(x)
    return x, node


def test_any_write_activates_and_no_read_does(backend):
    x, blocks = blocked(blocks=6)

    @qd.kernel
    def touch() -> int:
        x[0] = 0
        x[2] += 0
        qd.atomic_max(x[4], -5)
        x[6] = x[6]
        return x[8] + x[0 - 1] + x[100_000]

    assert touch() == 0 and x[10] == 0
    assert visits(blocks).tolist() == [1, 1, 1, 1, 0, 0]


@pytest.mark.backends("cpu", "python")
def test_a_loop_does_not_visit_the_blocks_that_it_activates(backend):
    x, blocks = blocked(blocks=8)

    @qd.kernel
    def spread():
        for i in x:
            x[i + 2] += 1

    x[15] = x[13] = x[0] = 0
    qd.deactivate_all_snodes()  # The next blocks then come from slots that have been in use.
    x[0] = 0
    spread()
    spread()
    assert x.to_numpy().tolist() == [0, 0, 2, 2, 1, 1] + [0] * 10
    assert visits(blocks).sum() == 3


@pytest.mark.backends("cpu", "python")
def test_loops_over_nodes_have_no_offset_but_that_of_a_place(backend):
    x = qd.field(qd.i32)
    qd.root.pointer(qd.i, 4).dense(qd.i, 2).place(x, offset=-4)
    x[-1] = 1

    @qd.kernel
    def least(cells: qd.template()) -> int:
        found = 99
        for i in cells:
            qd.atomic_min(found, i)
        return found

    assert [least(each) for each in (x, x.snode, x.parent(), x.parent(2))] == [-2, -2, 2, 1]


@pytest.mark.backends("cpu", "python")
def test_funcs_and_containers_reach_sparse_fields(backend):
    x, _ = blocked(qd.f32, size=8)

    @qd.func
    def bump(field: qd.template(), i):
        field[i] += 1
        return field[i]

    @qd.real_func
    def fill_down(i: int):
        bump(x, i)
        if i > 6:
            fill_down(i - 1)

    @qd.kernel
    def run(field: qd.Tensor):
        fill_down(9)
        for i in field:
            bump(field, i)

    run(x)
    assert x.to_numpy().tolist() == [1] * 6 + [2] * 4 + [1] * 6 + [0] * 16


@pytest.mark.backends("python", "vulkan")
def test_struct_and_vector_fields_from_python(backend):
    cells = qd.Struct.field({"mass": qd.f32, "speed": qd.math.vec2})
    qd.root.pointer(qd.ij, 2).bitmasked(qd.ij, 2).place(cells)
    held = cells.speed[3, 3]
    cells[0, 1].mass = 2
    held.y = 5
    cells.speed.get_scalar_field(0)[2, 0] = 7
    assert np.argwhere(visits(cells)).tolist() == [[0, 1], [2, 0], [3, 3]]
    assert cells[3, 3].speed.to_list() == [0, 5] and cells.speed.get_scalar_field(0).to_numpy().sum() == 7
    cells.fill(1)
    assert cells.to_numpy()["speed"].sum() == 6
    with pytest.raises(TypeError):
        cells.mass[1, 1] = "text"
    assert visits(cells).sum() == 3


@pytest.mark.backends("python")
def test_copy_from_activates_what_the_source_has(backend):
    (x, _), (y, blocks), dense = blocked(), blocked(blocks=2, size=4), qd.field(qd.i32, 8)
    x[1], y[7] = 3, 4
    y.copy_from(x)
    assert y.to_numpy().tolist() == [0, 3, 0, 0, 0, 0, 0, 0] and visits(blocks).all()
    dense.fill(9)
    dense.copy_from(x)
    x.copy_from(dense)
    assert visits(x).all() and x.to_numpy().tolist() == [0, 3, 0, 0, 0, 0, 0, 0]


@pytest.mark.backends("cpu", "python")
def test_no_activate_drops_writes_to_inactive_cells(backend):
    x, blocks = blocked()

    @qd.kernel
    def add():
        qd.no_activate(blocks)
        for i in range(8):
            x[i] += 2

    x[2] = 1
    add()
    assert x.to_numpy().tolist() == [0, 0, 3, 2, 0, 0, 0, 0] and x[7] == 0


@pytest.mark.backends("python")
def test_a_field_that_is_placed_later_is_cleared_by_an_earlier_kernel(backend):
    x, blocks = blocked()
    x[0] = 1
    blocks.deactivate_all()
    x[2] = 1
    blocks.dense(qd.i, 3).place(y := qd.field(qd.i32))
    y[4] = 5
    assert x[2] == 1
    blocks.deactivate_all()
    x[2] = 0
    assert not y.to_numpy().any()


@pytest.mark.backends("cpu", "python")
def test_garbage_that_a_failed_launch_left_is_not_visited(backend):
    x = qd.field(qd.i32)
    top = qd.root.pointer(qd.i, 2)
    top.pointer(qd.i, 2).dense(qd.i, 2).place(x)

    @qd.kernel
    def drop_and_fail():
        qd.deactivate(top, 0)
        assert x[7] == 0

    x[1] = x[7] = 1
    with pytest.raises(qd.QuadrantsAssertionError):
        drop_and_fail()
    x[2] = 2
    assert visits(x).tolist() == [0, 0, 1, 1, 0, 0, 1, 1] and x.to_numpy().tolist() == [0, 0, 2, 0, 0, 0, 0, 1]


@pytest.mark.backends("cpu", "python")
def test_a_graph_loop_uses_its_blocks_again(backend):
    x, blocks = blocked()

    @qd.kernel(graph=True)
    def rounds(left: qd.types.ndarray(qd.i32, 0)):
        while qd.graph.do_while(left):
            for block in blocks:
                qd.deactivate(blocks, block)
            for i in range(4):
                x[i] += left[None]
            left[None] -= 1

    left = qd.ndarray(qd.i32, ())
    left[None] = 20
    rounds(left)
    assert x.to_numpy().tolist() == [1] * 4 + [0] * 4 and blocks._num_dynamically_allocated == 2


@pytest.mark.backends("cpu", "python")
def test_quantised_fields_in_sparse_nodes(backend):
    small, bits = qd.field(qd.types.quant.int(5)), qd.field(qd.types.quant.int(1, False))
    word = qd.BitpackedFields(32)
    word.place(small)
    blocks = qd.root.pointer(qd.i, 4)
    blocks.dense(qd.i, 32).place(word)
    blocks.quant_array(qd.i, 32, 32).place(bits)

    @qd.kernel
    def spread():
        for i in bits:
            small[i] += 2 + bits[i]

    bits[33] = 1
    spread()
    assert small.to_numpy().tolist() == [0] * 32 + [2, 3] + [2] * 30 + [0] * 64


@pytest.mark.backends("cpu")
def test_grid_and_usage(backend):
    grid = qd.sparse.grid({"a": qd.f32, "b": qd.math.vec2}, shape=(4, 5))
    grid[1, 2].a = 3
    assert grid.shape == (4, 5) and qd.sparse.usage(grid) == qd.sparse.usage(grid.b) == np.float32(1 / 20)
    with pytest.raises(RuntimeError, match="2D and 3D"):
        qd.sparse.grid({"a": qd.f32}, (4,))


@pytest.mark.backends("cpu")
def test_a_builder_has_a_tree_of_its_own(backend):
    (x, _), y, builder = blocked(), qd.field(qd.i32), qd.FieldsBuilder()
    node = builder.bitmasked(qd.i, 4).place(y)
    tree = builder.finalize()
    x[0] = y[0] = 1
    builder.deactivate_all()
    assert (x[0], y[0]) == (1, 0)
    y[0] = 1
    qd.root.deactivate_all()
    assert (x[0], y[0]) == (0, 1)
    visits(node)
    tree.destroy()
    for use in (lambda: y[0], lambda: visits(node)):
        with pytest.raises(Exception, match="tree was destroyed"):
            use()
    qd.deactivate_all_snodes()


@pytest.mark.backends("cpu")
def test_a_tree_dies_with_its_fields(backend):
    x, blocks = blocked()
    x[0] = 1
    visits(x)
    blocks.deactivate_all()
    memory = weakref.ref(x._array)
    del x, blocks
    for _ in range(3):
        gc.collect()
    assert memory() is None


@pytest.mark.backends("python")
def test_mistakes_are_named(backend):
    x, blocks = blocked()

    def in_kernel(call):
        @qd.kernel
        def run():
            call()

        return run

    for mistake, error, text in [
        (lambda: qd.root.pointer(qd.i, 0), qd.QuadrantsRuntimeError, "positive"),
        (lambda: qd.root.bitmasked(qd.ij, (1, 2, 3)), qd.QuadrantsRuntimeError, "bitmasked has 2 axes"),
        (lambda: qd.root.pointer(qd.i, 2**20).dense(qd.i, 2**11), qd.QuadrantsRuntimeError, "at most"),
        (lambda: qd.root.dynamic(qd.ij, 4), AssertionError, "one axis"),
        (lambda: blocks.dynamic(qd.i, 4), qd.QuadrantsRuntimeError, "same axis"),
        (lambda: qd.root.dynamic(qd.i, 4, 0), ValueError, "chunk_size"),
        (lambda: qd.is_active(blocks, 0), qd.QuadrantsRuntimeError, "inside a kernel"),
        (lambda: x[8], IndexError, "out of bounds"),
        (lambda: x.to_numpy(copy=False), ValueError, "copy=False"),
        (lambda: qd.convert_layout(x, qd.layouts.StridedLayout()), TypeError, "has no layout"),
        (lambda: mark(x, qd.wrap(x)), qd.QuadrantsRuntimeTypeError, "is a sparse field"),
        (x.to_dlpack, BufferError, "DLPack"),
        (in_kernel(lambda: qd.is_active(x, 0)), qd.QuadrantsTypeError, "only works on pointer"),
        (in_kernel(lambda: qd.is_active(x.parent(), 0)), qd.QuadrantsTypeError, "only works on pointer"),
        (in_kernel(lambda: qd.activate(blocks, [0, 0])), qd.QuadrantsIndexError, "1 axes, but got 2"),
        (in_kernel(lambda: qd.activate(3, 0)), qd.QuadrantsTypeError, "needs a node"),
        (in_kernel(lambda: qd.length(blocks, [])), qd.QuadrantsTypeError, "dynamic nodes"),
        (in_kernel(lambda: qd.deactivate(x, 0)), qd.QuadrantsTypeError, "not a field"),
    ]:
        with pytest.raises(error, match=text):
            mistake()


@pytest.mark.backends("cpu")
def test_the_address_of_an_element(backend):
    x, _ = blocked(qd.i64)

    @qd.kernel
    def address(i: int) -> qd.u64:
        return qd.get_addr(x, i)

    x[0], x[7] = 3, 4
    assert [ctypes.c_int64.from_address(address(i)).value for i in (0, 7, 3)] == [3, 4, 0]


def test_a_write_outside_a_pointer_fails_and_harms_nothing(backend):
    x, _ = blocked()

    @qd.kernel
    def write(n: int):
        for i in range(-n, 8 + n):
            x[i] = 1

    with pytest.raises(qd.QuadrantsAssertionError, match=r"(?s)x\[i\] = 1.*out of bounds for the pointer node"):
        write(3)
    assert x.to_numpy().all()


@pytest.mark.backends("python", "vulkan")
@pytest.mark.options(debug=True)
def test_debug_mode_checks_indices(backend):
    x, blocks = blocked()

    @qd.kernel
    def read(i: int, block: int) -> int:
        return x[i] + qd.is_active(blocks, block)

    with pytest.raises(qd.QuadrantsAssertionError, match=r"Index \(8\) is out of bounds for `x`, of shape \(8\)"):
        read(8, 0)
    with pytest.raises(qd.QuadrantsAssertionError, match=r"Index \(4\) is out of bounds for `pointer node"):
        read(0, 4)
