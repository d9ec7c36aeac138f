"""What each quantised type stores, in kernels and on the host, against the plain model."""

import math

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import quadrants as qd
from tests.quant.model import Fixed, Float, Int, packed, stored_together

pytestmark = pytest.mark.usefixtures("backend")
quant = qd.types.quant


@qd.kernel
def store(fields: qd.template(), values: qd.types.ndarray()):
    for i in fields[0]:
        for k in qd.static(range(len(fields))):
            fields[k][i] = values[k, i]


@qd.kernel
def load(fields: qd.template(), out: qd.types.ndarray()):
    for i in fields[0]:
        for k in qd.static(range(len(fields))):
            out[k, i] = fields[k][i]


def assert_stores(fields, values, expected):
    """Each side decodes what the other has encoded, so the two must agree on the bits too."""
    store(tuple(fields), values)
    assert [field.to_numpy().tolist() for field in fields] == expected
    for field in fields:
        field.fill(0)
    for field, row in zip(fields, values):
        field.from_numpy(row)
    load(tuple(fields), out := np.zeros_like(values))
    assert out.tolist() == expected


def assert_rounds(kinds, values, bits):
    expected = [[kind.stored(value) for value in values.tolist()] for kind in kinds]
    assert_stores(packed(*kinds, bits=bits, shape=len(values)), np.tile(values, (len(kinds), 1)), expected)


@pytest.mark.parametrize("bits", [8, 16, 32, 64])
def test_integers_of_every_width_wrap(bits, backend):
    values = np.array([0, 1, -1, 100, -17, 2**31, -(2**63), 0x1234_5678_9ABC_DEF1])
    for width in range(1, bits) if backend == "python" else (1, bits // 2 + 1, bits - 1):
        assert_rounds([Int(width, True, qd.i64), Int(bits - width, False, qd.i64)], values, bits)
    assert_rounds([Int(bits, True, qd.i64)], values, bits)


def test_an_integer_is_read_as_its_compute_type():
    fields = packed(Int(5), Int(5, False), Int(12, True, qd.i8), Int(7, False, qd.u16), Int(35), bits=64)

    @qd.kernel
    def halves() -> tuple[qd.i64, qd.i64]:
        for field in qd.static(fields):
            field[None] = qd.i32(-212)
        return fields[0][None] - 13, fields[1][None] - 13

    assert halves() == (-1, 2**32 - 1)
    assert [field[None] for field in fields] == [12, 12, 44, 44, -212]
    assert [field.to_numpy().dtype for field in fields] == [np.int32, np.uint32, np.int8, np.uint16, np.int32]


@pytest.mark.filterwarnings("ignore:Assigning f32")
def test_a_float_is_truncated_to_an_integer():
    assert_rounds([Int(5), Int(5, False)], np.array([2.7, -2.7, -0.5, 33.9], np.float32), 16)


@pytest.mark.parametrize("real", [np.float32, np.float64])
def test_fixed_point_rounds_halves_away_and_wraps(real):
    edges = [0, 0.125, -0.125, 0.375, 0.12499999, 0.65, 2, -2, 2.5, -7.3, 1e6, -1e20]
    values = np.array([*edges, *np.random.default_rng(0).uniform(-2, 2, 20)], real)
    assert_rounds([Fixed(4, True, 0.25, real), Fixed(8, False, 0.1, real), Fixed(20, True, 1e-3, real)], values, 32)
    assert_rounds([Fixed(32, True, 2.0**-30, real), Fixed(32, False, 2.0**-31, real)], values, 64)
    assert_rounds([Fixed(53, True, 2.0**-50, real)], values, 64)


@pytest.mark.backends("python")
def test_max_value_gives_the_step():
    a, b, c = packed(quant.fixed(8, max_value=2), quant.fixed(8, False, 2), quant.fixed(8, compute=qd.f16))
    for field in (a, b, c):
        field[None] = 0.3
    assert (a[None], b[None], c[None], c.to_numpy().dtype) == (19 / 64, 38 / 128, 38 / 128, np.float16)
    a[None] = b[None] = 2
    assert (a[None], b[None]) == (-2, 0)


@pytest.mark.parametrize(
    "kinds",
    [
        [Float(5, 6), Float(5, 6, False), Float(1, 4), Float(4, 1)],
        [Float(8, 24), Float(8, 23, False)],
        [Float(8, 5), Float(6, 13), Float(2, 1, False), Float(7, 22)],
    ],
)
def test_floats_round_flush_and_saturate(kinds):
    edges = [0, 1, 1 + 1 / 64, -1 - 1 / 64, 1.999, 2**-14, 2**-15, 1.999 * 2**-15, 2**16, 2**18, -1e30, 1e-30]
    random = np.random.default_rng(0)
    assert_rounds(kinds, np.array([*edges, *random.normal(size=20) * 4.0 ** random.integers(-9, 9, 20)], "f"), 64)


def test_infinity_and_nan():
    fields = packed(Float(8, 6), Float(5, 6), Fixed(8, True, 0.5), bits=64, shape=3)
    values = np.tile(np.array([math.inf, -math.inf, math.nan], np.float32), (3, 1))
    expected = [values[0], [2**17 - 2**11, 2**11 - 2**17, 2**17 - 2**11], [0, 0, 0]]
    store(tuple(fields), values)
    assert_array_equal([field.to_numpy() for field in fields], expected)
    for field, row in zip(fields, values):
        field.from_numpy(row)
    load(tuple(fields), values)
    assert_array_equal(values, expected)


@pytest.mark.parametrize(
    "kinds",
    [[Float(5, 8), Float(5, 8)], [Float(8, 24), Float(8, 12)], [Float(3, 8, False), Float(3, 2), Float(3, 1, False)]],
)
def test_a_shared_exponent_follows_the_largest(kinds):
    pairs = [
        (1, 0.013),
        (1, -1 / 128),
        (-1.999, 0.5),
        (0, 0),
        (0, -1e-3),
        (100, 0.013),
        (2**-15, 2**-16),
        (1e30, -1e28),
    ]
    rows = [(*pair, 0.7 * pair[1])[: len(kinds)] for pair in pairs]
    rows += (np.random.default_rng(0).normal(size=(20, len(kinds))) * 3).tolist()
    x, pack = qd.Vector.field(len(kinds), [kind.dtype() for kind in kinds]), qd.BitpackedFields(64)
    pack.place(x, shared_exponent=True)
    qd.root.dense(qd.i, len(rows)).place(pack)
    expected, values = [stored_together(kinds, row) for row in rows], np.array(rows, np.float32)
    entries = tuple(map(x.get_scalar_field, range(x.n)))

    x.fill(1e4)  # The old values must not round the new ones.
    store(entries, values.T)
    assert x.to_numpy().tolist() == expected
    x.fill(1e4)
    x.from_numpy(values)
    load(entries, values.T)
    assert values.tolist() == expected


def test_each_store_rounds_the_others_that_share_its_exponent():
    a, b = packed(Float(5, 8), Float(5, 8), shape=2, shared_exponent=True)
    flag = qd.field(qd.i32, ())

    @qd.kernel
    def apart():
        a[0] = 0.013
        flag[None] = 1
        b[0] = 0.02

    @qd.kernel
    def elsewhere():
        i = 0
        a[i] = 3.0
        i += 1
        b[i] = 0.5

    b[0] = 100
    apart()
    assert (a[0], b[0]) == (0, 82 / 4096)
    elsewhere()
    assert (a.to_numpy().tolist(), b.to_numpy().tolist()) == ([3, 0], [1 / 32, 0.5])
    a[1] = 100
    a[1] = 0
    assert (a[1], b[1]) == (0, 1)


@pytest.mark.options(default_fp=qd.f64, default_ip=qd.i64)
def test_the_compute_types_follow_the_defaults():
    a, b, c = packed(quant.int(40), quant.fixed(13, scale=0.1), quant.float(5, 6), bits=64)

    @qd.kernel
    def fill():
        a[None], b[None], c[None] = 2**35 + 1, 0.7, 0.7

    fill()
    assert (a[None], b[None], c[None]) == (2**35 + 1, 7 * 0.1, 45 / 64)
