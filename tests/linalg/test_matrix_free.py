"""The matrix-free solvers give NumPy's solutions, on every backend."""

import gc
import weakref

import numpy as np
import pytest

import quadrants as qd
from quadrants.linalg import LinearOperator, MatrixFreeBICGSTAB, MatrixFreeCG
from tests.linalg.matrices import stored

pytestmark = pytest.mark.usefixtures("backend")
on_the_cpu = pytest.mark.backends("cpu")
each_solver = pytest.mark.parametrize("solver", [MatrixFreeCG, MatrixFreeBICGSTAB])


@qd.kernel
def multiply(a: qd.types.ndarray(), v: qd.Tensor, out: qd.Tensor):
    for i in v:
        total = qd.cast(0, v.dtype)
        for j in range(a.shape[1]):
            total += qd.cast(a[i, j], v.dtype) * v[j]
        out[i] = total


@qd.kernel
def double(v: qd.template(), out: qd.template()):
    for index in qd.grouped(v):
        out[index] = 2 * v[index]


def operator_of(a):
    return LinearOperator(lambda v, out: multiply(np.float32(a), v, out))


def tridiagonal(size, solver):
    return 4 * np.eye(size) - np.eye(size, k=1) - np.eye(size, k=-1) * (1 if solver is MatrixFreeCG else 2)


@each_solver
@pytest.mark.parametrize(("make", "dtype", "tol"), [(qd.field, qd.f32, 1e-5), (qd.ndarray, qd.f64, 1e-12)])
def test_solutions(solver, make, dtype, tol):
    a, values = tridiagonal(6, solver), np.arange(6.0) - 2
    b, x = stored(make, values, dtype), stored(make, np.ones(6), dtype)
    assert solver(operator_of(a), b, x, tol=tol) is True
    assert np.abs(x.to_numpy() - np.linalg.solve(a, values)).max() < tol
    assert (b.to_numpy() == values).all()


@on_the_cpu
@each_solver
def test_a_grid_on_many_threads(solver):
    side, drift = 150, 0 if solver is MatrixFreeCG else 0.5

    @qd.kernel
    def stencil(v: qd.template(), out: qd.template()):
        for i, j in qd.ndrange((1, side - 1), (1, side - 1)):  # It leaves the boundary alone.
            out[i, j] = 5 * v[i, j] - (1 + drift) * v[i - 1, j] - v[i + 1, j] - v[i, j - 1] - v[i, j + 1]

    u = np.pad(np.random.default_rng(0).random((side - 2, side - 2)), 1)
    right = np.pad(5 * u[1:-1, 1:-1] - (1 + drift) * u[:-2, 1:-1] - u[2:, 1:-1] - u[1:-1, :-2] - u[1:-1, 2:], 1)
    x = qd.field(qd.f64, u.shape)
    # A failed solve must leave nothing behind in the workspace.
    assert not solver(LinearOperator(lambda v, out: out.fill(np.nan if v is not x else 1)), x, x)
    x.fill(0)
    assert solver(LinearOperator(stencil), stored(qd.field, right, qd.f64), x, tol=1e-10)
    assert np.abs(x.to_numpy() - u).max() < 1e-9


@on_the_cpu
@each_solver
@pytest.mark.parametrize(
    "make",
    [
        lambda: qd.field(qd.f32, ()),
        lambda: qd.field(qd.f32, (2, 3, 2, 2), order="ljki"),
        lambda: qd.Vector.field(3, qd.f32, (2, 3), offset=(-1, 4)),
        lambda: qd.tensor(qd.types.matrix(2, 2, qd.f32), (3, 2), layout=(1, 0)),
    ],
    ids=["0-D", "4-D", "vectors with an offset", "a tensor of matrices"],
)
def test_shapes_and_elements(solver, make):
    b, x = make(), make()
    shape = b.to_numpy().shape
    b.from_numpy(values := np.asarray(np.random.default_rng(0).random(shape)))
    assert solver(LinearOperator(double), b, x)
    assert np.allclose(x.to_numpy(), values / 2)


@on_the_cpu
@each_solver
def test_later_solves_compile_nothing_and_the_workspace_dies_with_x(solver):
    translations, vectors = [], weakref.WeakSet()

    @qd.kernel
    def counted(v: qd.template(), out: qd.template()):
        translations.append(None)
        for i in v:
            out[i] = (i + 1) * v[i]

    def matvec(v, out):
        vectors.update([v, out])
        counted(v, out)

    b, x, counts = stored(qd.field, np.ones(4), qd.f32), qd.field(qd.f32, 4), set()
    for _ in range(3):
        x.fill(0)
        assert solver(LinearOperator(matvec), b, x) and np.allclose(x.to_numpy(), 1 / np.arange(1, 5))
        counts.add((len(translations), len(vectors)))
    assert len(counts) == 1
    del x
    gc.collect()
    assert not vectors


@on_the_cpu
def test_an_operator_that_solves():
    a, inner = tridiagonal(5, MatrixFreeCG), qd.ndarray(qd.f64, 5)

    def inverse(v, out):
        assert MatrixFreeCG(operator_of(a), v, inner, tol=1e-14)
        out.copy_from(inner)

    b, x = stored(qd.ndarray, np.arange(5), qd.f64), qd.ndarray(qd.f64, 5)
    assert MatrixFreeCG(LinearOperator(inverse), b, x, tol=1e-10)
    assert np.allclose(x.to_numpy(), a @ np.arange(5))


@on_the_cpu
@each_solver
def test_when_they_stop(solver):
    a, b, x = tridiagonal(6, solver), stored(qd.field, np.ones(6), qd.f32), qd.field(qd.f32, 6)
    assert solver(operator_of(a), b, x, maxiter=0) is False and not x.to_numpy().any()
    assert solver(operator_of(a), b, x, tol=2.5) is True and not x.to_numpy().any()  # The norm of b is 2.45.
    assert solver(operator_of(0 * a), b, x) is False and not x.to_numpy().any()
    assert solver(operator_of(a), b, x, maxiter=1) is False
    solver(operator_of(a), b, x, tol=0, maxiter=500)  # Going on until the residual underflows does no harm.
    assert np.allclose(x.to_numpy(), np.linalg.solve(a, np.ones(6)))


@on_the_cpu
def test_bicgstab_restarts_after_a_breakdown():
    """From the second iteration on, the residual of this system is orthogonal to the first one."""
    a, values = 2 * np.eye(5) + np.eye(5, k=-1), np.eye(5)[0]
    b, x = stored(qd.field, values, qd.f64), qd.field(qd.f64, 5)
    assert MatrixFreeBICGSTAB(operator_of(a), b, x, tol=1e-12)
    assert np.allclose(x.to_numpy(), np.linalg.solve(a, values))


@on_the_cpu
def test_what_is_printed(capsys):
    b, x = stored(qd.field, [3, 4], qd.f32), qd.field(qd.f32, 2)
    MatrixFreeCG(LinearOperator(double), b, x, maxiter=0, quiet=False)
    MatrixFreeCG(LinearOperator(double), b, x, quiet=False)
    MatrixFreeCG(LinearOperator(double), b, x)
    assert capsys.readouterr().out.splitlines() == [
        ">>> Initial residual = 5.000000e+00",
        ">>> Conjugate Gradient method failed to converge in 0 iterations: Residual = 5.000000e+00",
        ">>> Initial residual = 5.000000e+00",
        ">>> Iter =    1, Residual = 0.000000e+00",
        ">>> Conjugate Gradient method converged.",
        ">>> #iterations 1",
    ]


@on_the_cpu
@each_solver
def test_wrong_arguments(solver):
    A, b, whole = LinearOperator(double), qd.field(qd.f32, 3), qd.field(qd.i32, 3)
    for error, message, arguments in [
        (qd.QuadrantsRuntimeError, r"b.shape\(3,\) != x.shape\(4,\)", (A, b, qd.field(qd.f32, 4))),
        (qd.QuadrantsTypeError, r"b.dtype\(f32\) != x.dtype\(f64\)", (A, b, qd.field(qd.f64, 3))),
        (qd.QuadrantsTypeError, "f32 or f64, not i32", (A, whole, whole)),
        (ValueError, "elements of b", (A, b, qd.Vector.field(2, qd.f32, 3))),
        (ValueError, "offset", (A, b, qd.field(qd.f32, 3, offset=1))),
        (TypeError, "`x` must be a plain field or a qd.ndarray", (A, b, np.zeros(3))),
        (TypeError, "must be a LinearOperator", (double, b, b)),
    ]:
        with pytest.raises(error, match=message):
            solver(*arguments)
    with pytest.raises(qd.QuadrantsRuntimeError, match="Dimension mismatch"):
        A.matvec(b, qd.field(qd.f32, 4))


@on_the_cpu
def test_a_gradient_must_be_given():
    b, x, loss = (qd.field(qd.f32, shape, needs_grad=True) for shape in (2, 2, ()))
    A = LinearOperator(double)

    @qd.kernel
    def total():
        for i in x:
            loss[None] += (i + 1) * x[i]

    @qd.ad.grad_replaced
    def solve():
        MatrixFreeCG(A, b, x)

    @qd.ad.grad_for(solve)
    def solve_transposed():
        MatrixFreeCG(A, x.grad, b.grad)

    b.fill(4)
    with pytest.raises(qd.QuadrantsUnsupportedError, match="no derivative"), qd.ad.Tape(loss):
        MatrixFreeCG(A, b, x)
    with qd.ad.Tape(loss):
        solve()
        total()
    assert loss[None] == 6 and b.grad.to_numpy().tolist() == [0.5, 1]


@on_the_cpu
def test_forward_mode_is_refused():
    b, x = (qd.field(qd.f32, 1, needs_dual=True) for _ in range(2))
    with pytest.raises(qd.QuadrantsUnsupportedError, match="no derivative"), qd.ad.FwdMode(loss=x, param=b):
        MatrixFreeCG(LinearOperator(double), b, x)
