"""Quantised fields under pointer, bitmasked and dynamic nodes."""

import copy

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import quadrants as qd

pytestmark = pytest.mark.usefixtures("backend")
quant = qd.types.quant

# Each has 24 cells. The number is that of the cells which a store activates.
NODES = {
    "pointer": (lambda: qd.root.pointer(qd.i, 24), 1),
    "pointer of dense": (lambda: qd.root.pointer(qd.i, 6).dense(qd.i, 4), 4),
    "bitmasked": (lambda: qd.root.pointer(qd.i, 2).bitmasked(qd.i, 12), 1),
}


def active(field):
    seen = qd.field(qd.i32, field.shape)

    @qd.kernel
    def look():
        for index in qd.grouped(field):
            seen[index] += 1

    look()
    return seen.to_numpy()


def pair_in(node, offset=None):
    a, b, pack = qd.field(quant.int(9)), qd.field(quant.fixed(7, scale=0.5)), qd.BitpackedFields(16)
    pack.place(a, b)
    node.place(pack, offset=offset)
    return a, b


@pytest.mark.parametrize(("make", "together"), NODES.values(), ids=NODES)
@pytest.mark.parametrize("lanes", [0, 3], ids=["bitpacked", "quant array"])
def test_stores_activate_whole_words_and_loops_visit_them(make, together, lanes):
    if lanes:
        make().quant_array(qd.i, lanes, max_num_bits=32).place(x := qd.field(quant.int(9)))
    else:
        x, _ = pair_in(make())

    @qd.kernel
    def touch():
        for _ in range(40):
            x[5] += x[13] + 1
        x[17] = 0

    @qd.kernel
    def lower():
        for i in x:
            x[i] -= i

    touch()
    x[22] = 300
    lower()
    cells, size = np.arange(x.shape[0]), together * (lanes or 1)
    is_active = np.isin(cells // size, [5 // size, 17 // size, 22 // size])
    expected = (40 * (cells == 5) + (300 - 512) * (cells == 22) - cells) * is_active
    assert_array_equal(active(x), is_active)
    assert_array_equal(x.to_numpy(), expected)
    assert_array_equal(copy.deepcopy(x).to_numpy(), expected)
    x.from_numpy(cells)
    assert_array_equal(x.to_numpy(), cells * is_active)
    x.fill(-2)
    assert_array_equal(x.to_numpy(), -2 * is_active)
    qd.deactivate_all_snodes()
    assert x[5] == 0 and not active(x).any()


def test_a_huge_field_is_filled_and_copied_by_its_active_blocks():
    (a, b), (c, _) = (pair_in(qd.root.pointer(qd.ij, 32).pointer(qd.ij, 32768 // 32).dense(qd.ij, 4)) for _ in range(2))
    b[99_999, 7] = 1.5
    c[0, 0] = 3
    a.fill(-4)
    c.copy_from(a)
    assert (a[99_998, 6], b[99_999, 7], a[0, 0], c[99_998, 6], c[0, 0]) == (-4, 1.5, 0, -4, 0)


def test_a_copy_activates_what_its_source_has():
    (a, b), plain, dense = pair_in(qd.root.pointer(qd.i, 4), offset=-2), qd.field(qd.f32), qd.field(qd.f32, 4)
    qd.root.bitmasked(qd.i, 4).place(plain)
    b[0] = -2.5
    plain.copy_from(b)
    assert (plain.to_numpy().tolist(), active(plain).tolist()) == ([0, 0, -2.5, 0], [0, 0, 1, 0])
    dense.from_numpy(np.array([1.9, -1.9, 0, 257]))
    a.copy_from(dense)
    a.copy_from(a)
    assert (a.to_numpy().tolist(), b[0]) == ([1, -1, 0, -255], -2.5)


def test_lists_of_quantised_elements():
    lists = qd.root.dense(qd.i, 2).dynamic(qd.j, 16)
    a, b = pair_in(lists)

    @qd.kernel
    def grow() -> int:
        for k in range(5):
            b[1, a[1].append(k + 254)] = 0.4
        return a[1].length() + 10 * qd.length(a.parent(2), 0)

    @qd.kernel
    def append_to_the_node():
        qd.append(lists, 0, 1)

    assert grow() == 5
    assert sorted(a.to_numpy()[1, :5]) == [-256, -255, -254, 254, 255]
    assert b.to_numpy()[1].tolist() == [0.5] * 5 + [0] * 11
    with pytest.raises(qd.QuadrantsTypeError, match="holds quantised fields"):
        append_to_the_node()


def test_a_quant_array_in_a_list():
    x = qd.field(quant.int(4))
    qd.root.dynamic(qd.i, 8).quant_array(qd.i, 4, max_num_bits=16).place(x)
    x[9] = -3
    assert active(x).tolist() == [1] * 12 + [0] * 20 and x.to_numpy()[8:11].tolist() == [0, -3, 0]


@pytest.mark.filterwarnings("error")
def test_a_sliced_loop_reads_across_blocks_and_activates_only_what_it_stores_to():
    x, y = qd.field(quant.int(1, False)), qd.field(quant.int(1, False))
    for field in (x, y):
        qd.root.pointer(qd.ij, (2, 4)).dense(qd.i, 2).quant_array(qd.j, 8, max_num_bits=8).place(field)

    @qd.kernel
    def spread():
        qd.loop_config(bit_vectorize=True)
        for i, j in x:
            if x[i, j] and not x[i, j - 1]:
                y[i + 1, j + 2] = 1

    for index in ((1, 15), (1, 16), (0, 9)):
        x[index] = 1
    spread()
    assert np.argwhere(y.to_numpy()).tolist() == [[1, 11], [2, 17]]
    assert np.argwhere(active(y)[::2, ::8]).tolist() == [[0, 1], [1, 2]]
