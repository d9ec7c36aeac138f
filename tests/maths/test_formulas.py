"""The formulas with `mul_add` unfused, which no backend on a recent processor would show."""

import numpy as np
import pytest

from quadrants_codegen.ir.nodes import walk
from quadrants_codegen.ir.types import f32, f64
from tests.maths.samples import BINARY, HALF_PI, REFERENCES, inputs, ulp_errors
from tests.maths.unfused import evaluate, expand

FLOATS = [np.float32, np.float64]


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("name", REFERENCES)
def test_within_four_ulp(name, dtype):
    args = inputs(name, dtype, 20_000)
    errors = ulp_errors(name, evaluate(name, *args), *args)
    assert errors.max() <= 4, [arg[errors.argmax()] for arg in args]


@pytest.mark.parametrize("name", ["sin", "cos", "tan"])
def test_f32_beside_every_small_multiple_of_half_pi(name):
    nearest = (np.arange(1, 20_000) * HALF_PI).astype(np.float32)
    x = np.concatenate([nearest, np.nextafter(nearest, np.float32(0)), np.nextafter(nearest, np.float32(np.inf))])
    assert ulp_errors(name, evaluate(name, x), x).max() <= 4


@pytest.mark.parametrize("dtype", FLOATS)
def test_powers_that_can_be_exact_are(dtype):
    limit = 2 ** (np.finfo(dtype).nmant + 1)
    cases = [(x, y, x**y) for x in range(-4096, 4097) for y in range(54) if abs(x) ** y <= limit]
    cases += [(x * x, 0.5, x) for x in range(4096)] + [(2, y, 2.0**y) for y in range(-149, 128)]
    x, y, expected = np.array(cases, dtype).T
    np.testing.assert_array_equal(evaluate("pow", x, y), expected)


@pytest.mark.parametrize("dtype", FLOATS)
def test_landmarks_are_exact_and_bounds_hold(dtype):
    for name, x in [("exp", 0), ("log", 1), ("cos", 0), ("cos", np.pi), ("sin", np.pi / 2), ("tanh", 30)]:
        assert evaluate(name, np.array([x], dtype)) == round(REFERENCES[name](x))
    assert evaluate("asin", np.array([1], dtype)) == dtype(np.pi / 2)
    assert evaluate("acos", np.array([1, 0, -1], dtype)).tolist() == np.array([0, np.pi / 2, np.pi], dtype).tolist()
    for name in ("sin", "cos", "tanh"):
        assert np.nanmax(abs(evaluate(name, *inputs(name, dtype, 20_000)))) == 1


@pytest.mark.parametrize("dtype", FLOATS)
def test_logarithms_and_roots_that_are_whole_are_exact(dtype):
    whole = np.arange(1, 256, dtype=dtype)
    np.testing.assert_array_equal(evaluate("log10", np.array([10**k for k in range(11)], dtype)), range(11))
    np.testing.assert_array_equal(evaluate("exp2", whole - 140), np.ldexp(dtype(1), np.arange(1, 256) - 140))
    np.testing.assert_array_equal(evaluate("hypot", 5 * whole, -12 * whole), 13 * whole)
    np.testing.assert_array_equal(evaluate("cbrt", -(whole**3)), -whole)


@pytest.mark.parametrize("name", REFERENCES)
def test_f32_needs_no_f64(name):
    region, _, _ = expand(name, f32, 1 + (name in BINARY))
    assert f64 not in {node.type for node in walk(region)}
