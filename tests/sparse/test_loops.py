"""What the CPU makes of loops over sparse fields, with the results that they must still give."""

import numpy as np
import pytest

import quadrants as qd


def grid(block, dtype=qd.i32, size=32):
    field = qd.field(dtype)
    qd.root.pointer(qd.ij, size // block).dense(qd.ij, block).place(field)
    return field


def remarks(kernel):
    return "\n".join(kernel.lower().remarks)


@pytest.mark.backends("cpu")
@pytest.mark.parametrize("block", [4, 8])
def test_a_stencil_across_two_trees_has_lanes_and_no_atomics(backend, block):
    source, target = grid(block), grid(block)

    @qd.kernel
    def start():
        for i, j in qd.ndrange(32, (3, 29)):
            if (i // 8 + j // 8) % 3:
                source[i, j] = 1 + i * 32 + j

    @qd.kernel
    def smooth():
        for i, j in source:
            target[i, j] += source[i - 1, j + 1] + 2 * source[i, j - 1] + 3 * source[i + 1, j]

    start()
    smooth()
    i, j = np.indices((32, 32))
    values = np.pad(((i // 8 + j // 8) % 3 > 0) * (j >= 3) * (j < 29) * (1 + i * 32 + j), 1)
    active = np.kron(values[1:-1, 1:-1].reshape(32 // block, block, -1, block).any((1, 3)), np.ones((block, block)))
    assert np.array_equal(target.to_numpy(), active * (values[:-2, 2:] + 2 * values[1:-1, :-2] + 3 * values[2:, 1:-1]))
    assert "`target` is a plain update: one iteration owns the cell" in remarks(smooth)
    assert "not vectorised" not in remarks(smooth)


@pytest.mark.backends("cpu")
@pytest.mark.options(cpu_max_num_threads=4)
@pytest.mark.parametrize("has_lanes", [False, True])
def test_a_scatter_that_outgrows_the_threads_copies_loses_nothing(backend, has_lanes):
    counts = grid(8, size=512)

    @qd.kernel
    def scatter(reach: int):
        qd.loop_config(vectorize=has_lanes)
        for n in range(400_000):
            for i, j in qd.static(qd.ndrange(2, 2)):
                counts[n * 7 % reach + i, n // 5 % reach + j] += 1 + j

    n = np.arange(400_000)
    for reach in (40, 40, 90, 200, 200, 30):
        counts.parent(2).deactivate_all()
        scatter(reach)
        wanted = np.zeros((512, 512), int)
        for i, j in np.ndindex(2, 2):
            np.add.at(wanted, (n * 7 % reach + i, n // 5 % reach + j), 1 + j)
        assert np.array_equal(counts.to_numpy(), wanted)
    assert "accumulation_range" in "".join(stage.ir for stage in scatter.lower(1).stages)


@pytest.mark.backends("cpu")
def test_random_numbers_follow_from_the_indices_and_reach_the_gradient(backend):
    drawn = []
    for order in ([0, 9, 20], [20, 0, 9]):
        qd.init(arch=getattr(qd, backend))
        x, y = grid(8, qd.f32), qd.field(qd.f32)
        x.parent().place(y)
        x.parent().lazy_grad()

        @qd.kernel
        def scale(x: qd.template(), y: qd.template()):
            for i, j in x:
                y[i, j] = x[i, j] * qd.random()

        for i in order:
            x[i, 3] = 0
        x.fill(1)
        scale(x, y)
        y.grad.fill(1)
        drawn.append(y.to_numpy())
        scale.grad(x, y)
        assert np.array_equal(x.grad.to_numpy(), drawn[-1]) and len(np.unique(drawn[-1])) == 3 * 64 + 1
        scale(x, y)
        assert not np.array_equal(y.to_numpy(), drawn[-1])
    assert np.array_equal(*drawn)


@pytest.mark.backends("cpu")
def test_a_serial_loop_skips_inactive_blocks_as_a_whole(backend):
    """Testing each of these cells would outlast the suite's timeout."""
    x = qd.field(qd.i32)
    qd.root.pointer(qd.ijk, 32).pointer(qd.ijk, 32).dense(qd.ijk, 8).place(x)
    x[5, 5, 5], x[8000, 3, 4000] = 1, 2

    @qd.kernel
    def visit() -> tuple[int, int]:
        cells, total = 0, 0
        qd.loop_config(serialize=True)
        for i, j, k in x:
            cells += 1
            total += x[i, j, k] * (i + j + k)
        return cells, total

    assert visit() == (2 * 8**3, 15 + 2 * 12003)


def test_break_leaves_a_serial_loop_over_a_list(backend):
    x = qd.field(qd.i32)
    qd.root.dynamic(qd.i, 1000, chunk_size=32).place(x)
    x[69] = 1

    @qd.kernel
    def count(last: int) -> int:
        visits = 0
        qd.loop_config(serialize=True)
        for i in x:
            visits += 1
            if i == last:
                break
        return visits

    assert [count(last) for last in (3, 40, 500)] == [4, 41, 70]


@pytest.mark.backends("cpu")
def test_a_copy_between_huge_fields_follows_their_active_cells(backend):
    x, y = qd.field(qd.f32), qd.field(qd.i32)
    qd.root.pointer(qd.ijk, 32).pointer(qd.ijk, 32).dense(qd.ijk, 8).place(x, offset=(-8, 0, 0))
    qd.root.pointer(qd.ijk, 64).pointer(qd.ijk, 32).bitmasked(qd.ijk, 4).place(y)
    x[-3, 5, 8000], y[7000, 1, 1] = 2.5, 9
    y.copy_from(x)
    assert (y[5, 5, 8000], y[7000, 1, 1]) == (2, 0)


def test_no_activate_drops_an_append(backend):
    x, outer = qd.field(qd.i32), qd.root.pointer(qd.i, 4)
    outer.dynamic(qd.j, 8).place(x)
    x[2, 0] = 5

    @qd.kernel
    def append():
        qd.no_activate(outer)
        for i in range(4):
            x[i].append(7)

    append()
    assert x.to_numpy().tolist() == [[0] * 8, [0] * 8, [5, 7] + [0] * 6, [0] * 8]


def test_a_serial_loop_does_not_visit_what_it_adds(backend):
    x, items = grid(4), qd.field(qd.i32)
    qd.root.dynamic(qd.i, 64).place(items)
    x[0, 0] = items[0] = 1

    @qd.kernel
    def spread():
        qd.loop_config(serialize=True)
        for i, j in x:
            x[i + 4, j] = 2
        qd.loop_config(serialize=True)
        for i in items:
            qd.append(items.parent(), [], items[i] + 1)

    spread()
    assert x.to_numpy().sum() == 1 + 2 * 16 and items.to_numpy().tolist() == [1, 2] + [0] * 62
