"""Faults that the gradient fuzzer and reviews have found. The expected values come from calculus."""

import numpy as np
import pytest

import quadrants as qd

X = np.array([0.5, -1.5, 2.0, 0.25])


def field(values):
    made = qd.field(qd.f32, np.shape(values), needs_grad=True, needs_dual=True)
    made.from_numpy(np.array(values, np.float32))
    return made


def check_gradient(loss, x, launch, expected):
    with qd.ad.Tape(loss):
        launch()
    np.testing.assert_allclose(x.grad.to_numpy(), expected, rtol=1e-5, atol=1e-6)


def test_a_loop_that_is_given_an_order_keeps_its_other_reductions(backend):
    x, loss = field(X), field(0)

    @qd.kernel
    def reduce():
        total, highest, product = 0.0, -9.0, 1.0
        for i in x:
            total += x[i]
            qd.atomic_max(highest, x[i])
            product *= x[i]
        loss[None] = total * total + highest * highest + product

    check_gradient(loss, x, reduce, 2 * X.sum() + 2 * X * (X.max() == X) + X.prod() / X)


def test_an_inner_loop_begins_with_a_load_from_a_copy_and_also_has_a_log(backend):
    x, scale, loss = field(X), field(3), field(0)

    @qd.kernel
    def accumulate(n: qd.i32):
        for i in x:
            for _ in range(n):
                factor = scale[None]
                x[i] = x[i] * factor
        scale[None] = 0
        for i in x:
            loss[None] += x[i]

    check_gradient(loss, scale, lambda: accumulate(2), 6 * X.sum())


def test_a_row_of_its_own_is_no_race(backend):
    x, loss = field(np.diag(X)), field(0)

    @qd.kernel
    def square_the_diagonal():
        for i in range(1, 4):
            x[i, i - 1] = x[i, i] ** 2
        loss[None] = x[1, 0] + x[2, 1] + x[3, 2]

    check_gradient(loss, x, square_the_diagonal, np.diag([0, *2 * X[1:]]))


@pytest.mark.backends("python")
def test_a_diagonal_that_feeds_itself_is_a_race(backend):
    x, loss = field(np.diag(X)), field(0)

    @qd.kernel
    def shift_the_diagonal():
        for i in range(1, 4):
            x[i - 1, i - 1] = x[i, i] ** 2

    with pytest.raises(RuntimeError, match="another iteration of the parallel loop writes"), qd.ad.Tape(loss):
        shift_the_diagonal()


def test_a_running_maximum_in_a_cell_that_cannot_be_proved_private(backend):
    x, y, loss = field(X), field(np.zeros(4)), field(0)

    @qd.kernel
    def rise():
        for i in x:
            for j in range(2):
                qd.atomic_max(y[(i + 1) % 4], x[i] * (j + 1))
                loss[None] += y[(i + 1) % 4]

    check_gradient(loss, x, rise, 3 * (X > 0))


@pytest.mark.parametrize("numbered_by", ["thread_idx", "remainder"])
def test_a_thread_multiplies_its_own_cell_of_a_shared_array(backend, numbered_by):
    values = np.linspace(-1, 1, 64)
    x, loss = field(values), field(0)

    @qd.kernel
    def neighbours():
        qd.loop_config(block_dim=32)
        for i in range(64):
            thread = qd.simt.block.thread_idx() if qd.static(numbered_by == "thread_idx") else i % 32
            shared = qd.simt.block.SharedArray(32, qd.f32)
            shared[thread] = x[i]
            shared[thread] *= x[i]
            qd.simt.block.sync()
            loss[None] += shared[thread ^ 1] * i

    check_gradient(loss, x, neighbours, 2 * values * (np.arange(64) ^ 1))


@pytest.mark.backends("python")
@pytest.mark.parametrize("cell", [lambda i: i % 16, lambda i: i % 50 % 32], ids=["small modulus", "two moduli"])
def test_threads_that_multiply_one_cell_of_a_shared_array_are_refused(backend, cell):
    x, loss = field(np.ones(64)), field(0)

    @qd.kernel
    def pairs():
        qd.loop_config(block_dim=32)
        for i in range(64):
            shared = qd.simt.block.SharedArray(32, qd.f32)
            shared[i % 32] = 1.0
            qd.simt.block.sync()
            shared[cell(i)] *= x[i]
            qd.simt.block.sync()
            loss[None] += shared[i % 32]

    with pytest.raises(RuntimeError, match="cannot be given an order"), qd.ad.Tape(loss):
        pairs()


def test_a_hessian_through_shared_memory(backend):
    values, direction = np.linspace(-1, 1, 32), np.arange(32.0)
    x, loss = field(values), field(0)

    @qd.kernel
    def neighbours():
        qd.loop_config(block_dim=32)
        for i in range(32):
            shared = qd.simt.block.SharedArray(32, qd.f32)
            shared[i] = x[i]
            qd.simt.block.sync()
            loss[None] += shared[i] * shared[i ^ 1]

    with qd.ad.FwdMode(loss, x, direction), qd.ad.Tape(loss):
        neighbours()
    np.testing.assert_allclose(x.grad.dual.to_numpy(), 2 * direction[np.arange(32) ^ 1], rtol=1e-5)


def _same_cell_by_another_index(x, y, flags):
    if x[flags[0]] > 0:
        x[flags[1]] = -1.0
        y[0] = 2 * y[1]


def _index_that_erases_itself(x, y, flags):
    j = flags[0]
    flags[j] = 1
    y[0] = x[j]


def _writes_that_hide_each_other(x, y, flags):
    is_positive, is_clear = x[0] > 0, flags[0] == 0
    if is_positive:
        flags[0] = 1
    if is_clear:
        x[0] = -1.0
    if is_positive and is_clear:
        y[0] *= 2.0


@pytest.mark.backends("python")
@pytest.mark.parametrize("body", [_same_cell_by_another_index, _index_that_erases_itself, _writes_that_hide_each_other])
def test_a_bare_gradient_is_refused_if_a_write_has_erased_its_own_reason(backend, body):
    x, y, flags, func = field(X), field(X), qd.field(qd.i32, 2), qd.func(body)

    @qd.kernel
    def erase():
        func(x, y, flags)

    erase()
    with pytest.raises(RuntimeError, match="This overwrites a value"):
        erase.grad()


@pytest.mark.parametrize("first", [0, 1])
def test_a_bare_gradient_needs_a_threshold_s_input_to_have_been_stored_by_the_kernel(backend, first):
    x, y = field(X), field(X)

    @qd.kernel
    def clip(first: qd.i32):
        for i in range(first, 4):
            y[i] = x[i]
        for i in y:
            if y[i] > 0:
                y[i] = -2 * x[i]

    clip(first)
    y.grad.fill(1)
    if first:
        with pytest.raises((RuntimeError, AssertionError), match="This overwrites a value of `y`"):
            clip.grad(first)
    else:
        clip.grad(first)
        np.testing.assert_array_equal(x.grad.to_numpy(), np.where(X > 0, -2, 1))


def test_a_bare_gradient_goes_to_the_first_value_of_a_variable_that_no_candidate_beats(backend):
    x, loss = field(X), field(0)

    @qd.kernel
    def highest():
        best = 5 * x[0]
        for i in range(1, 4):
            qd.atomic_max(best, x[i])
        loss[None] = best

    highest()
    loss.grad[None] = 1
    highest.grad()
    np.testing.assert_array_equal(x.grad.to_numpy(), [5, 0, 0, 0])


def _lost_index(x, y, links, i):
    return x[links[i]]


def _lost_index_of_a_local(x, y, links, i):
    v = qd.Vector([x[0], x[1]])
    v[links[i]] = y[i]
    return x[int(v.sum() > 0)]


def _lost_guard(x, y, links, i):
    value = 0.0
    if links[i]:
        value = x[i + (1 << 30)]
    return value


def _lost_end_of_a_list(x, y, links, i):
    j = i
    while links[j]:
        j = links[j] % 4
    return x[j]


@pytest.mark.parametrize("read", [_lost_index, _lost_index_of_a_local, _lost_guard, _lost_end_of_a_list])
def test_a_lost_value_does_not_lead_a_bare_gradient_astray_before_it_is_refused(backend, read):
    x, y, links, func = field(X), field(X), qd.field(qd.i32, 4), qd.func(read)

    @qd.kernel
    def gather():
        for i in y:
            y[i] += func(x, x, links, i) ** 2
        for i in y:
            x[i], links[i] = 0, 1 << 30

    gather()
    with pytest.raises((RuntimeError, AssertionError), match=r"overwrites .* Launch the kernel under a qd\.ad\.Tape"):
        gather.grad()


@pytest.mark.options(debug=True)
def test_a_bare_gradient_repeats_only_the_assertions_whose_values_remain(backend):
    x, y, steps = field(X), field(X), qd.field(qd.i32, 4)

    @qd.kernel
    def advance():
        for i in x:
            assert x[i] < 9, "too far"
            assert steps[i] == 0 and y[i] < 9
            steps[i] += 1
            y[i] += x[i] ** 2

    advance()
    y.grad.fill(1)
    advance.grad()
    np.testing.assert_array_equal(x.grad.to_numpy(), 2 * X)
    x[0] = 10
    with pytest.raises(AssertionError, match="too far"):
        advance.grad()


@pytest.mark.parametrize(
    ("function", "at", "seed", "slope"),
    [
        (lambda a: qd.atan2(a, qd.f16(400)), 300, 1, 400 / 500**2),
        (qd.log, 2**-17, 2**-10, 2**17),
        (qd.rsqrt, 2**-14, 2**-10, -(2**20)),
        (lambda a: qd.f16(2**-6) / a, 2**-12, 2**-10, -(2**18)),
    ],
)
def test_a_slope_beyond_the_range_of_f16_whose_product_fits(backend, function, at, seed, slope):
    x, y = (qd.field(qd.f16, (), needs_grad=True, needs_dual=True) for _ in range(2))

    @qd.kernel
    def apply():
        y[None] = function(x[None])

    x[None], y.grad[None] = at, seed
    with qd.ad.FwdMode(y, x, seed):
        apply()
    apply.grad()
    np.testing.assert_allclose([x.grad[None], y.dual[None]], seed * slope, rtol=2e-3)


@pytest.mark.options(debug=True)
def test_a_nan_tangent_counts_only_in_the_arm_that_is_chosen(backend):
    x, y = field(X), field(X)

    @qd.kernel
    def roots(least: float):
        for i in x:
            value = x[i]  # An arm without a load is computed whether or not it is chosen.
            y[i] = 3 * qd.sqrt(value) if value > least else value

    with qd.ad.FwdMode(y, x, np.ones(4)):
        roots(0)
    np.testing.assert_allclose(y.dual.to_numpy(), np.where(X > 0, 1.5 / np.sqrt(abs(X)), 1), rtol=1e-5)
    with pytest.raises(AssertionError, match="this `sqrt` is NaN"), qd.ad.FwdMode(y, x, np.ones(4)):
        roots(-9)


def test_a_hessian_ignores_the_curvature_of_an_arm_that_is_not_chosen(backend):
    x, loss = field([0, 4]), field(0)

    @qd.kernel
    def contact():
        for i in x:
            loss[None] += qd.select(x[i] > 0, x[i] ** 1.5, 0)

    with qd.ad.FwdMode(loss, x, [1, 1]), qd.ad.Tape(loss):
        contact()
    np.testing.assert_allclose(x.grad.dual.to_numpy(), [0, 0.375], rtol=1e-5)
