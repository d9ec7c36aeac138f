"""Gradients through sparse fields, against calculus."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import quadrants as qd


def placed(kind, count=2):
    """Fields of 16 cells in one node, with their gradients."""
    fields = [qd.field(qd.f32) for _ in range(count)]
    top = qd.root.dynamic(qd.i, 16, 4) if kind == "dynamic" else qd.root.pointer(qd.i, 4)
    (top if kind == "dynamic" else getattr(top, kind)(qd.i, 4)).place(fields)
    top.lazy_grad()
    return top, *fields


@pytest.mark.backends("python")
@pytest.mark.parametrize("kind", ["dense", "bitmasked", "dynamic"])
@pytest.mark.parametrize("is_taped", [True, False])
def test_a_stencil_gives_no_gradient_to_inactive_cells(backend, kind, is_taped):
    _, x, y = placed(kind)
    loss = qd.field(qd.f32, (), needs_grad=True)

    @qd.kernel
    def smooth():
        for i in x:
            y[i] = x[i] * x[i + 1] + 3 * x[i + 1]
        for i in y:
            loss[None] += y[i]

    values = np.zeros(17)
    for i in (3, 4, 5):
        x[i] = values[i] = i
    active = np.isin(range(17), {"dense": range(8), "bitmasked": (3, 4, 5), "dynamic": range(6)}[kind])
    if is_taped:
        with qd.ad.Tape(loss):
            smooth()
    else:
        smooth()
        loss.grad[None] = 1
        smooth.grad()
    wanted = active * (np.roll(values, -1) + np.roll(active * (values + 3), 1))
    assert loss[None] == 12 + 20 + 3 * (9 + 3 * active[2])
    assert_allclose([x.grad[i] for i in range(16)], wanted[:16])


def test_a_tape_through_a_grid_that_is_cleared_at_every_step(backend):
    for checkpoint_every in (None, 2) if backend == "python" else (None,):
        check_cleared_grid(checkpoint_every)


def check_cleared_grid(checkpoint_every):
    blocks, grid = placed("dense", 1)
    mass, loss = qd.field(qd.f32, 3, needs_grad=True), qd.field(qd.f32, (), needs_grad=True)

    @qd.kernel
    def scatter(step: int):
        for p in mass:
            for k in qd.static(range(2)):
                grid[(5 * step + 3 * p) % 15 + k] += mass[p] * (k + 1)

    @qd.kernel
    def gather():
        for i in grid:
            loss[None] += i * grid[i] ** 2

    mass.from_numpy(masses := np.array([1.0, 2.0, 3.0]))
    wanted = np.zeros(3)
    with qd.ad.Tape(loss, checkpoint_every=checkpoint_every):
        for step in range(3):
            blocks.deactivate_all()
            scatter(step)
            gather()
            weights = np.zeros((16, 3))
            for p in range(3):
                weights[(5 * step + 3 * p) % 15 + np.arange(2), p] = 1, 2
            wanted += 2 * (np.arange(16) * (weights @ masses)) @ weights
    assert_allclose(mass.grad.to_numpy(), wanted, rtol=1e-5)
    assert_allclose(grid.to_numpy(), weights @ masses)
    blocks.deactivate_all()
    grid[0] = grid[4] = grid[8] = grid[12] = 0
    assert not grid.grad.to_numpy().any()


def test_a_bare_gradient_of_a_scatter(backend):
    _, grid = placed("dense", 1)
    mass = qd.field(qd.f32, 3, needs_grad=True)

    @qd.kernel
    def scatter():
        for p in mass:
            for k in qd.static(range(2)):
                grid[3 * p + k] += mass[p] ** 2 * (k + 1)

    mass.fill(3)
    scatter()
    grid.grad.from_numpy(np.arange(16.0))
    scatter.grad()
    assert mass.grad.to_numpy().tolist() == [6 * (3 * p + 2 * (3 * p + 1)) for p in range(3)]


@pytest.mark.backends("cpu", "python")
def test_a_tape_through_appends_and_through_deactivation_in_a_kernel(backend):
    _, items = placed("dynamic", 1)
    x, loss = qd.field(qd.f32, 6, needs_grad=True), qd.field(qd.f32, (), needs_grad=True)

    @qd.kernel
    def collect(least: float):
        items.deactivate()
        for i in x:
            if x[i] > least:
                items.append(x[i] ** 2)
        for k in items:
            loss[None] += items[k] ** 2

    x.from_numpy(values := np.arange(6.0))
    with qd.ad.Tape(loss):
        collect(0.5)
        collect(3.5)
    assert_allclose(x.grad.to_numpy(), 4 * values**3 * (1 + (values > 3.5)))
    with pytest.raises(qd.QuadrantsUnsupportedError, match=r"(?s)items.deactivate\(\).*qd.ad.Tape"):
        collect.grad(0.5)


@pytest.mark.backends("cpu", "python")
def test_a_loop_that_activates_its_own_node_needs_a_tape(backend):
    _, x, y = placed("dense")
    loss = qd.field(qd.f32, (), needs_grad=True)

    @qd.kernel
    def spread():
        for i in x:
            y[i + 4] += x[i] + 1
        for i in y:
            loss[None] += y[i] ** 2

    x[1] = 2
    with qd.ad.Tape(loss):
        spread()
    assert x.grad.to_numpy().tolist() == [2, 6, 2, 2] + [0] * 12
    with pytest.raises(qd.QuadrantsUnsupportedError, match=r"(?s)y\[i \+ 4\].*qd.ad.Tape"):
        spread.grad()


@pytest.mark.backends("python")
def test_python_gives_inputs_under_a_tape(backend):
    _, x = placed("dense", 1)
    loss = qd.field(qd.f32, (), needs_grad=True)

    @qd.kernel
    def square():
        for i in x:
            loss[None] += x[i] ** 2

    with qd.ad.Tape(loss):
        x[9] = 3
        square()
    assert x.grad[9] == 6
    with pytest.raises(qd.QuadrantsRuntimeError, match="reads this element and then writes it"), qd.ad.Tape(loss):
        square()
        x[9] += 1


@pytest.mark.backends("cpu")
def test_a_tape_on_a_huge_field_saves_only_its_blocks(backend):
    x, loss = qd.field(qd.f32), qd.field(qd.f32, (), needs_grad=True)
    qd.root.pointer(qd.ijk, 32).pointer(qd.ijk, 32).dense(qd.ijk, 8).place(x, x.grad)

    @qd.kernel
    def square():
        for index in qd.grouped(x):
            x[index] = x[index] ** 2
        for index in qd.grouped(x):
            loss[None] += x[index]

    x[8000, 1, 2] = 2
    with qd.ad.Tape(loss) as tape:
        square()
        square()
    assert x.grad[8000, 1, 2] == 2 * 2 + 4 * 2**3 and tape.peak_bytes < 1 << 20


@pytest.mark.backends("python")
@pytest.mark.options(default_fp=qd.f64)
def test_grad_check_varies_only_active_cells(backend, capsys):
    x, loss = qd.field(float), qd.field(float, (), needs_grad=True)
    qd.root.pointer(qd.i, 4).bitmasked(qd.i, 2).place(x, x.grad)

    @qd.kernel
    def total():
        for i in range(8):
            loss[None] += qd.exp(x[i])

    x[3] = 1
    with qd.ad.Tape(loss, grad_check=[x]):
        total()
    assert "agrees" in capsys.readouterr().out and x.to_numpy().tolist() == [0, 0, 0, 1, 0, 0, 0, 0]
    assert_allclose(x.grad.to_numpy(), np.e * x.to_numpy())


@pytest.mark.backends("cpu", "python")
def test_forward_mode(backend):
    blocks, grid = placed("dense", 1)
    blocks.lazy_dual()
    x, loss = qd.field(qd.f32, 2, needs_dual=True), qd.field(qd.f32, (), needs_dual=True)

    @qd.kernel
    def run():
        for p in x:
            grid[5 * p] += x[p] ** 2
        for i in grid:
            loss[None] += grid[i] ** 2

    x.fill(2)
    with qd.ad.FwdMode(loss, x, seed=[1, 10]):
        run()
        blocks.deactivate_all()
        run()
    assert loss.dual[None] == 2 * 11 * 4 * 2**3


@pytest.mark.backends("python")
def test_a_gradient_in_another_tree_is_refused(backend):
    x = qd.field(qd.f32)
    for field in (x, x.grad):
        qd.root.pointer(qd.i, 2).dense(qd.i, 2).place(field)

    @qd.kernel
    def double():
        x[0] = 2 * x[1]

    with pytest.raises(qd.QuadrantsUnsupportedError, match=r"`x\.grad` must be placed"):
        double.grad()
