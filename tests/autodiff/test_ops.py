"""The derivative of each function, in each type and both modes, and where there is none."""

import math

import numpy as np
import pytest

import quadrants as qd
from quadrants_codegen.autodiff.formulas import derivatives_as_text
from quadrants_codegen.autodiff.rules import PARTIALS
from quadrants_codegen.ir import ops
from tests.autodiff.arrays import assert_near, differences, field, on_cpu

# A function in the language and in NumPy, of two operands between 0 and 1.
FUNCTIONS = {
    "add": (lambda a, b: a + b, np.add),
    "sub": (lambda a, b: a - b, np.subtract),
    "mul": (lambda a, b: a * b, np.multiply),
    "div": (lambda a, b: a / b, np.divide),
    "neg": (lambda a, b: -a, lambda a, b: -a),
    "abs": (lambda a, b: abs(a - b), lambda a, b: abs(a - b)),
    "min": (qd.min, np.minimum),
    "max": (qd.max, np.maximum),
    "mul_add": (lambda a, b: a * b + a, lambda a, b: a * b + a),
    "select": (lambda a, b: qd.select(a < b, a * a, b), lambda a, b: a * a if a < b else b),
    "cast": (lambda a, b: qd.cast(a, qd.f32) * qd.cast(3 * b, qd.i32), lambda a, b: a * int(3 * b)),
    "floor": (lambda a, b: qd.floor(3 * a) * b, lambda a, b: np.floor(3 * a) * b),
    "ceil": (lambda a, b: qd.ceil(3 * a) * b, lambda a, b: np.ceil(3 * a) * b),
    "round": (lambda a, b: qd.round(3 * a) * b, lambda a, b: np.round(3 * a) * b),
    "trunc": (lambda a, b: qd.raw_mod(a, b), np.fmod),
    "mod": (lambda a, b: a % b, np.mod),
    "sqrt": (lambda a, b: qd.sqrt(a), lambda a, b: a**0.5),
    "rsqrt": (lambda a, b: qd.rsqrt(a), lambda a, b: a**-0.5),
    "exp": (lambda a, b: qd.exp(a), lambda a, b: np.exp(a)),
    "log": (lambda a, b: qd.log(a), lambda a, b: np.log(a)),
    "log2": (lambda a, b: qd.math.log2(a), lambda a, b: np.log2(a)),
    "sin": (lambda a, b: qd.sin(a), lambda a, b: np.sin(a)),
    "cos": (lambda a, b: qd.cos(a), lambda a, b: np.cos(a)),
    "tan": (lambda a, b: qd.tan(a), lambda a, b: np.tan(a)),
    "tanh": (lambda a, b: qd.tanh(a), lambda a, b: np.tanh(a)),
    "asin": (lambda a, b: qd.asin(a), lambda a, b: np.arcsin(a)),
    "acos": (lambda a, b: qd.acos(a), lambda a, b: np.arccos(a)),
    "atan": (lambda a, b: qd.atan(a), lambda a, b: np.arctan(a)),
    "atan2": (qd.atan2, np.arctan2),
    "sinh": (lambda a, b: qd.sinh(a), lambda a, b: np.sinh(a)),
    "cosh": (lambda a, b: qd.cosh(a), lambda a, b: np.cosh(a)),
    "exp2": (lambda a, b: qd.exp2(a), lambda a, b: 2**a),
    "expm1": (lambda a, b: qd.expm1(a), lambda a, b: np.expm1(a)),
    "log10": (lambda a, b: qd.log10(a), lambda a, b: np.log10(a)),
    "log1p": (lambda a, b: qd.log1p(a), lambda a, b: np.log1p(a)),
    "cbrt": (lambda a, b: qd.cbrt(a - b), lambda a, b: np.cbrt(a - b)),
    "erf": (lambda a, b: qd.erf(a), lambda a, b: math.erf(a)),
    "hypot": (qd.hypot, np.hypot),
    "pow": (lambda a, b: a**b + (-a) ** 3, lambda a, b: a**b - a**3),
}
POINTS = np.array([[0.25, 0.625], [0.75, 0.4375]])  # Exact in f16.


def float_ops():
    pure = (op for op in vars(ops).values() if isinstance(op, ops.Op) and op.effect is ops.Effect.PURE)
    return {op for op in pure if op.result is None and any(type.is_float for type in op.types)} - {ops.BITCAST}


def test_each_float_op_has_a_derivative_for_each_operand_and_a_case():
    assert {op: len(partials) for op, partials in PARTIALS.items()} == {op: op.arity for op in float_ops()}
    assert {op.name for op in float_ops()} <= set(FUNCTIONS)


@pytest.mark.parametrize("op", [*ops.TRANSCENDENTALS, ops.SQRT, ops.RSQRT, ops.ABS, ops.MIN, ops.FLOOR], ids=str)
def test_the_formulas_of_the_support_matrix_are_right(op):
    for point in POINTS[:, : op.arity]:
        names = dict(zip("ab", point), x=point[0], y=op.evaluate(*point))
        found = [eval(text, vars(math) | names) for text in derivatives_as_text(op)]
        assert_near(found, differences(lambda operands: op.evaluate(*operands), point))


def derivatives(functions, points, dtype=qd.f32):
    """By each mode: for each function and point, the derivatives by the two operands."""
    values = np.tile(np.asarray(points, float), (len(functions), 1, 1))
    x, y = field(values, dtype), field(values[..., 0], dtype)

    @qd.kernel
    def apply():
        for i in range(len(points)):
            for k in qd.static(range(len(functions))):
                y[k, i] = functions[k](x[k, i, 0], x[k, i, 1])

    y.grad.fill(1)
    apply.grad()
    tangents = []
    for seed in np.eye(2):
        with qd.ad.FwdMode(y, x, np.broadcast_to(seed, values.shape)):
            apply()
        tangents.append(y.dual.to_numpy())
    return x.grad.to_numpy(), np.stack(tangents, -1)


@pytest.mark.parametrize(("dtype", "tolerance"), [(qd.f16, 6e-3), (qd.f32, 1e-5), (qd.f64, 1e-7)], ids=str)
@pytest.mark.options(unrolling_limit=0)
def test_each_function(backend, dtype, tolerance):
    ours, numpys = zip(*FUNCTIONS.values())
    for found in derivatives(ours, POINTS, dtype):
        for name, function, slopes in zip(FUNCTIONS, numpys, found):
            expected = [differences(lambda operands, f=function: f(*operands), point) for point in POINTS]
            np.testing.assert_allclose(slopes, expected, tolerance, tolerance, err_msg=name)


KINKS = [  # A function, and its slopes at (0, 0).
    (qd.min, [0, 1]),
    (qd.max, [0, 1]),
    (lambda a, b: qd.max(a, 0) + qd.max(0, b), [0, 1]),
    (lambda a, b: qd.math.clamp(a, 0, 1) + qd.math.clamp(b, -1, 0), [1, 1]),
    (lambda a, b: abs(a) + qd.math.sign(b), [0, 0]),
    (lambda a, b: qd.Vector([a, b]).norm() ** 2, [0, 0]),
    (lambda a, b: qd.select(a > 1, qd.sqrt(a - 1), b), [0, 1]),
    (lambda a, b: a**2.0 + b**1, [0, 1]),
    (lambda a, b: a ** (b + 2), [0, 0]),
    (lambda a, b: (a + 5) // 2 + (b + 5) % 2, [0, 1]),
    (lambda a, b: qd.sqrt(a) + b, [np.inf, 1]),
]


def test_kinks(backend):
    functions, slopes = zip(*KINKS)
    for found in derivatives(functions, [[0, 0]]):
        np.testing.assert_array_equal(found[:, 0], slopes)


@on_cpu
def test_frexp_and_the_functions_of_vectors(backend):
    def vector(a, b):
        return qd.Vector([a, b, a * b])

    cases = [
        (lambda a, b: qd.frexp(10 * a)[0], lambda a, b: np.frexp(10 * a)[0]),
        (lambda a, b: vector(a, b).normalized()[0], lambda a, b: a / np.linalg.norm([a, b, a * b])),
        (lambda a, b: vector(a, b).cross(vector(b, a))[2], lambda a, b: a * a - b * b),
        (lambda a, b: qd.math.mix(a, b, a), lambda a, b: a * (1 - a) + b * a),
    ]
    expected = [[differences(lambda at, f=plain: f(*at), point) for point in POINTS] for _, plain in cases]
    for found in derivatives([ours for ours, _ in cases], POINTS):
        assert_near(found, expected)
