"""Bit counts and maths, on every dtype."""

import math

import numpy as np
import pytest

import quadrants as qd
from tests.matrix.cells import BIT_COUNTS, MATHS, edges, pairs
from tests.matrix.guide import with_fallback

EXACT = {
    "abs": np.abs,
    "min": np.fmin,
    "max": np.fmax,
    "floor": np.floor,
    "ceil": np.ceil,
    "round": lambda x: np.trunc(x + np.copysign(0.5, x)),  # Halves go away from zero.
}
ROUNDED = {
    **{name: getattr(np, name) for name in ("sqrt", "exp", "log", "sin", "cos", "tan", "tanh")},
    **{name: getattr(np, name) for name in ("exp2", "expm1", "log10", "log1p", "sinh", "cosh", "cbrt", "hypot")},
    "erf": np.vectorize(math.erf),
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "asin": np.arcsin,
    "acos": np.arccos,
    "atan2": np.arctan2,
    "pow": np.power,
}
BINARY = ("min", "max", "atan2", "pow", "hypot")
ULPS = 4


@pytest.mark.parametrize("cell", BIT_COUNTS, ids=str)
def test_bit_count(backend, cell, check_code):
    count, array, width = getattr(qd.math, cell.op), cell.array, 8 * cell.numpy.itemsize

    @qd.kernel
    def kernel(values: array, counts: qd.types.ndarray(qd.i32, 1)):
        for i in values:
            counts[i] = count(values[i])

    values = np.concatenate([edges(cell.numpy), cell.numpy.type(1) << np.arange(width, dtype=cell.numpy)])
    counts = np.full(len(values), -1, np.int32)
    kernel(values, counts)
    patterns = [value % 2**width for value in values.tolist()]
    assert counts.tolist() == [x.bit_count() if cell.op == "popcnt" else width - x.bit_length() for x in patterns]
    check_code()


@pytest.mark.parametrize("cell", MATHS, ids=str)
def test_maths(backend, cell, check_code):
    function, array, is_binary = getattr(qd, cell.op), cell.array, cell.op in BINARY

    @qd.kernel
    def kernel(x: array, y: array, results: array):
        for i in x:
            if qd.static(is_binary):
                results[i] = function(x[i], y[i])
            else:
                results[i] = function(x[i])

    ordinary = np.random.default_rng(0).uniform(-1, 1, (2, 24)) * np.resize([1, 1, 6], 24)
    special = pairs(cell.numpy) if is_binary else [edges(cell.numpy)] * 2
    x, y = np.concatenate([special, ordinary.astype(cell.numpy)], axis=1)
    results = np.zeros_like(x)
    kernel(x, y, results)
    with np.errstate(all="ignore"):
        wanted = (EXACT | ROUNDED)[cell.op](*np.array([x, y][: 1 + is_binary], np.float64)).astype(cell.numpy)
    limits = np.finfo(cell.numpy)
    tolerances = {"rtol": 0} if cell.op in EXACT else {"rtol": ULPS * float(limits.eps), "atol": float(limits.tiny)}
    np.testing.assert_allclose(results.astype(np.float64), wanted.astype(np.float64), **tolerances)
    check_code()


@pytest.mark.backends("cuda")
@pytest.mark.parametrize("cell", with_fallback("cuda", MATHS), ids=str)
def test_maths_on_a_poorer_device(backend, cell, check_code, poorer_device):
    test_maths(backend, cell, check_code)
