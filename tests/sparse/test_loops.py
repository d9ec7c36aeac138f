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
    assert "window" in "".join(stage.ir for stage in scatter.lower(1).stages)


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
