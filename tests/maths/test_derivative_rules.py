"""The closed forms for the derivatives of composite functions, against differences of NumPy's functions."""

import numpy as np
import pytest

import quadrants as qd
from quadrants_codegen.ir import ops
from quadrants_codegen.ir.builder import Builder
from quadrants_codegen.ir.nodes import walk
from quadrants_codegen.ir.ops import Effect
from quadrants_codegen.ir.parser import parse
from quadrants_codegen.ir.printer import to_text
from quadrants_codegen.ir.term import Term
from quadrants_codegen.ir.types import f32
from quadrants_codegen.ir.verifier import verify
from quadrants_codegen.maths.composites import eigen, frexp, inverses, singular
from tests.maths.matrices import hard_matrices, orthogonal
from tests.maths.tangents import derivatives, differences, joined

ORDERS = pytest.mark.parametrize("order", [1, 2])


@pytest.fixture(autouse=True)
def session():
    qd.init(qd.cpu, default_fp=qd.f64)


def check(function, reference, points, order=1, dtype=np.float64):
    points = np.array(points, float)
    directions = np.random.default_rng(0).normal(size=(order, *points.shape))
    found = derivatives(function, points.astype(dtype), *directions.astype(dtype))
    tolerance = 2e-5 if order == 2 or dtype is np.float32 else 1e-7
    wanted = differences(reference, points, *directions)
    np.testing.assert_allclose(found, wanted, rtol=tolerance, atol=tolerance * max(1, abs(wanted).max()))


def with_values(*spectra, symmetric=False):
    """For each spectrum, the diagonal matrix and some that are turned."""
    rng, found = np.random.default_rng(1), []
    for values in spectra:
        left = orthogonal(rng, 4, len(values))
        right = left if symmetric else orthogonal(rng, 4, len(values))
        right = right * np.linalg.det(left @ right)[:, None, None] ** (np.arange(len(values)) == 0)
        found += [np.diag(values), *(left * values @ right.mT)]
    return found


DISTINCT = {2: [(2, 0.7), (2, -0.7)], 3: [(3, 1.5, 0.6), (3, 1.5, -0.6), (3, 1.5, 0)]}
REPEATED = {
    2: [(1, 1), (1, -1), (1 + 1e-9, 1)],
    3: [(1, 1, 1), (2, 2, 1), (2, 1, 1), (2, 2, -1), (1, 1, 0), (1 + 1e-9, 1, 1 - 1e-12)],
}


def numpy_svd(A):
    """With our signs, but for those that U and V share."""
    U, s, Vt = np.linalg.svd(A)
    if len(A) == 3:
        signs = np.linalg.det(U), np.linalg.det(Vt)
        U[:, 2], Vt[2], s[2] = U[:, 2] * signs[0], Vt[2] * signs[1], s[2] * signs[0] * signs[1]
    return U, np.diag(s), Vt.T


@ORDERS
@pytest.mark.parametrize("size", [2, 3])
def test_svd_at_distinct_values(size, order):
    def sign_free(U, S, V):
        return joined(S, U * U, U * V)

    check(lambda A: sign_free(*qd.svd(A)), lambda A: sign_free(*numpy_svd(A)), with_values(*DISTINCT[size]), order)


def invariants(U, S, V):
    return joined(U @ V.transpose(), U @ S @ V.transpose(), V @ S @ S @ S @ V.transpose(), S.trace(), (S * S).sum())


@ORDERS
@pytest.mark.parametrize("size", [2, 3])
def test_svd_at_repeated_values(size, order):
    check(lambda A: invariants(*qd.svd(A)), lambda A: invariants(*numpy_svd(A)), with_values(*REPEATED[size]), order)


@pytest.mark.parametrize("size", [2, 3])
def test_svd_and_polar_in_single_precision_near_the_identity(size):
    points = (
        np.eye(size) + np.random.default_rng(2).normal(size=(40, size, size)) * np.logspace(-9, -1, 40)[:, None, None]
    )

    def ours(A):
        (U, _, V), (R, _) = qd.svd(A, qd.f32), qd.polar_decompose(A, qd.f32)
        return joined(U @ V.transpose(), R)

    directions = np.random.default_rng(3).normal(size=points.shape)
    found = derivatives(ours, points.astype(np.float32), directions.astype(np.float32))
    wanted = differences(lambda A: joined(*[numpy_polar(A)[0]] * 2), points, directions)
    # Just above the threshold, a gap of sqrt(eps) leaves half the digits.
    np.testing.assert_allclose(found, wanted, atol=8 * np.finfo(np.float32).eps ** 0.5)
    np.testing.assert_allclose(found[:, size * size :], wanted[:, size * size :], atol=2e-6)


@pytest.mark.parametrize("spectra", [[(0, 0), (1, 0)], [(0, 0, 0), (1, 0, 0), (1, 1, -1), (2, 1, -1)]])
def test_the_factors_add_up_even_where_they_have_no_derivative(spectra):
    def products(A):
        (U, S, V), (R, P) = qd.svd(A), qd.polar_decompose(A)
        return joined(U @ S @ V.transpose(), R @ P)

    check(products, lambda A: joined(A, A), with_values(*spectra * 50))


def numpy_polar(A):
    U, S, V = numpy_svd(A)
    return U @ V.T, V @ S @ V.T


@ORDERS
@pytest.mark.parametrize("size", [2, 3])
def test_polar_decompose(size, order):
    points = with_values(*DISTINCT[size], *REPEATED[size])
    check(lambda A: joined(*qd.polar_decompose(A)), lambda A: joined(*numpy_polar(A)), points, order)


def numpy_eigh(A):
    return np.linalg.eigh(A, "U")


def below_is_noise(points):
    return points + np.tril(np.random.default_rng(4).normal(size=np.shape(points)), -1)


@pytest.mark.parametrize(("size", "order"), [(2, 1), (2, 2), (3, 1), (3, 2), (6, 1)])
def test_sym_eig(size, order):
    def sign_free(values, vectors):
        return joined(
            values, *(vectors[i, k] * vectors[i - 1 if i else size - 1, k] for i, k in np.ndindex(size, size))
        )

    points = below_is_noise(with_values(np.arange(size) - 1.0, symmetric=True))
    check(lambda A: sign_free(*qd.sym_eig(A)), lambda A: sign_free(*numpy_eigh(A)), points, order)


def test_sym_eig_at_repeated_values():
    def symmetric_functions(values, vectors):
        return joined(values.sum(), (values * values * values).sum(), vectors.transpose() @ vectors)

    points = with_values((1, 1, 1), (0, 0, 0), (-1, 2, 2), symmetric=True)
    check(lambda A: symmetric_functions(*qd.sym_eig(A)), lambda A: symmetric_functions(*numpy_eigh(A)), points)


def numpy_spd(A):
    values, vectors = numpy_eigh(A)
    return vectors * np.maximum(values, 0) @ vectors.T


@ORDERS
@pytest.mark.parametrize(
    "spectra",
    [
        [(1, 1), (-1, -1), (-1, 2)],
        [(1, 1, 1), (-1, 2, 2), (-1, -1, 3), (-2, 1, 3)],
        [(-2, -2, -1, 1, 1), (-2, -1, 1, 2, 3)],
    ],
)
def test_make_spd(spectra, order):
    check(qd.make_spd, numpy_spd, below_is_noise(with_values(*spectra, symmetric=True)), order)


def numpy_eig(A):
    """Each vector is given as x / y, and y squared."""
    values, vectors = np.linalg.eig(A)
    order = np.argsort(-values.real - values.imag)
    values, (x, y) = values[order], vectors[:, order]
    return joined(np.stack([values.real, values.imag], 1), (x / y).real, (x / y).imag, abs(y) ** 2, np.zeros(2))


@ORDERS
def test_eig(order):
    def ours(A):
        values, vectors = qd.eig(A)
        x, x_imaginary, y, y_imaginary = (vectors[k, :] for k in range(4))
        return joined(values, x / y, x_imaginary / y, y * y, y_imaginary)

    real = [[[2, 1], [1, 2]], [[1, 2], [3, 4]], [[4, -1], [-2, -1]], [[1, 0], [2, 3]]]
    check(ours, numpy_eig, [*real, [[0, -1], [1, 0]], [[1, 2], [-3, 2]], [[3, -2], [4, -1]]], order)


def test_eig_at_repeated_values():
    def ours(A):
        values, _ = qd.eig(A)
        return joined(values[0, 0] + values[1, 0], values[0, 0] * values[1, 0] - values[0, 1] * values[1, 1])

    check(ours, lambda A: joined(A.trace(), np.linalg.det(A)), [np.eye(2), np.zeros((2, 2)), -3 * np.eye(2)])


def regular(size):
    return [np.eye(size), np.eye(size)[::-1], *with_values(np.linspace(-2, -0.8, size))]


@ORDERS
@pytest.mark.parametrize("size", [1, 2, 3, 4, 5])
def test_inverse(size, order):
    check(lambda A: A.inverse(), np.linalg.inv, regular(size), order)


@ORDERS
@pytest.mark.parametrize("size", [2, 3, 5])
def test_cholesky(size, order):
    points = np.array(with_values(np.linspace(0.5, 2, size), np.ones(size), symmetric=True))
    check(qd.cholesky, np.linalg.cholesky, below_is_noise(points).mT, order)


@ORDERS
@pytest.mark.parametrize("size", [2, 3, 6])
def test_solve(size, order):
    def ours(A):
        return qd.solve(A, A[0, :] * A[1, :] + 1)

    check(ours, lambda A: np.linalg.solve(A, A[0] * A[1] + 1), regular(size), order)


@pytest.mark.parametrize(("size", "order"), [(5, 1), (5, 2), (8, 1)])
def test_determinant(size, order):
    points = [*regular(size), np.zeros((size, size))]
    if order == 1:
        points += [*with_values(np.arange(size) / 2, np.arange(size) // 2), np.eye(size, k=1), np.ones((size, size))]
    check(lambda A: joined(A.determinant()), lambda A: joined(np.linalg.det(A)), points, order)


@ORDERS
def test_frexp_and_log2(order):
    def ours(x):
        return joined(qd.frexp(x[0])[0], qd.math.log2(x[1]))

    points = [[0.3, 1], [-7, 0.5], [0.7, 1000], [100, 0.75]]
    check(ours, lambda x: joined(np.frexp(x[0])[0], np.log2(x[1])), points, order)


def test_frexp_passes_on_the_tangent_of_what_it_leaves_alone():
    points = np.array([[0.0], [np.inf], [np.nan]])
    assert derivatives(lambda x: joined(qd.frexp(x[0])[0]), points, np.full((3, 1), 2.0)).tolist() == [[2]] * 3


@pytest.mark.parametrize("size", [2, 3])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_tangents_are_finite_on_hard_matrices(size, dtype):
    type = qd.f32 if dtype is np.float32 else qd.f64

    def everything(A):
        parts = [*qd.svd(A, type), *qd.polar_decompose(A, type), *qd.sym_eig(A, type), qd.make_spd(A, type)]
        return joined(*parts, *(qd.eig(A, type) if size == 2 else ()))

    points = hard_matrices(size, dtype, 200)
    scales = abs(points).max((1, 2), keepdims=True)
    directions = np.random.default_rng(5).normal(size=points.shape).astype(dtype) * np.where(scales, scales / 8, 1)
    assert np.isfinite(derivatives(everything, points, directions)).all()


SHAPES = {
    singular.SVD: [[(2, 2)], [(3, 3)]],
    singular.POLAR: [[(2, 2)], [(3, 3)]],
    eigen.SYM_EIG: [[(2, 2)], [(12, 12)]],
    eigen.MAKE_SPD: [[(2, 2)], [(12, 12)]],
    eigen.EIG: [[(2, 2)]],
    inverses.INVERSE: [[(1, 1)], [(12, 12)]],
    inverses.DETERMINANT: [[(12, 12)]],
    inverses._ADJUGATE: [[(12, 12)]],
    inverses.SOLVE: [[(3, 3), (3, 1)], [(12, 12), (12, 1)]],
    inverses.CHOLESKY: [[(2, 2)], [(12, 12)]],
    frexp.FREXP: [[()]],
}
# Which operands of an op may depend on tangents, for its result to be linear in them with no constant term.
LINEAR = {
    ops.ADD: [(1, 1)],
    ops.SUB: [(1, 1)],
    ops.NEG: [(1,)],
    ops.MUL: [(1, 0), (0, 1)],
    ops.MUL_ADD: [(1, 0, 1), (0, 1, 1)],
}


@pytest.mark.parametrize("composite", SHAPES, ids=lambda composite: composite.name)
def test_a_rule_is_short_straight_and_linear(composite):
    b = Builder()

    def unknown(shape=(), type=f32):
        return [unknown(shape[1:]) for _ in range(shape[0])] if shape else Term(b, b.emit(ops.PARAMETER, type, attr=0))

    for shapes in SHAPES[composite]:
        function = composite.instance(*map(unknown, shapes)).function
        assert function is composite.instance(*map(unknown, shapes)).function
        assert not any(node.op in (ops.FAIL, ops.PRINT) for node in walk(function.body))
        types = function.parameters, function.results, function.parameters
        parameters, results, tangents = ([unknown(type=type) for type in listed] for listed in types)
        with b.into([]) as rule:
            found = function.derivative(parameters, results, tangents)
        linear = {tangent.node for tangent in tangents}
        for node in rule:
            assert node.op.effect is Effect.PURE or node.op is ops.RESULT or node.attr.function.derivative
            if any(pattern := tuple(arg in linear for arg in node.args)):
                assert pattern in LINEAR[node.op]
                linear.add(node)
        assert len(found) == len(results) and all(term is None or term.node in linear for term in found)
        assert len(rule) <= 400 + 6 * len(parameters) ** 1.5


def test_calls_stay_whole_in_the_text_and_constants_still_fold():
    @qd.kernel
    def kernel(x: qd.types.ndarray()):
        for i in qd.static(range(qd.frexp(qd.f32(2.5))[1])):
            A = qd.Matrix([[x[0], x[1]], [x[2], i]])
            x[i] = qd.svd(A)[1][0, 0] + qd.svd(A, qd.f32)[1][0, 0] + A.inverse()[0, 0]

    parsed = parse(kernel.lower(np.zeros(3)).ir)
    verify(parsed, "parsing")
    calls = [node.attr.function for node in parsed.nodes() if node.op is ops.CALL]
    assert len(calls) == 6 and len(set(calls)) == 3
    assert to_text(parse(to_text(parsed))) == to_text(parsed)
