"""Each misuse of a quantised type or field gets an error that names its cause, and loses nothing."""

import numpy as np
import pytest

import quadrants as qd
from tests.quant.model import Float, Int, packed, quant_array

pytestmark = [pytest.mark.backends("cpu"), pytest.mark.usefixtures("backend")]
quant = qd.types.quant
FIVE = quant.int(5)


def one():
    return packed(FIVE, shape=4)[0]


def array():
    return qd.root.quant_array(qd.i, 4, 32)


def place_late():
    qd.root.place(pack := qd.BitpackedFields(8))
    pack.place(qd.field(FIVE))


def place_entries_unlike():
    v = qd.Vector.field(2, FIVE)
    for k in range(2):
        qd.root.quant_array(qd.i, 2 + k, 32).place(v.get_scalar_field(k))
    v.to_numpy()


MISTAKES = [
    (lambda: quant.int(0), RuntimeError, "`bits` must be from 1 to 64, not 0"),
    (lambda: quant.int(2.5), TypeError, "`bits` must be an integer"),
    (lambda: quant.int(5, compute=qd.f32), RuntimeError, "in an integer type, not in f32"),
    (lambda: quant.fixed(5, compute=qd.i32), RuntimeError, "in a float type, not in i32"),
    (lambda: quant.fixed(5, scale=0), ValueError, "`scale` must be positive"),
    (lambda: quant.fixed(5, max_value=1e-60), ValueError, "beyond the range of f32"),
    (lambda: quant.float(9, 5), RuntimeError, "`exp` must be from 1 to 8"),
    (lambda: quant.float(5, 24, False), RuntimeError, "`frac` must be from 1 to 23"),
    (lambda: quant.float(5, 5, compute=qd.f64), RuntimeError, "computed in f32"),
    (lambda: qd.field(FIVE, 3), RuntimeError, "takes no `shape`"),
    (lambda: qd.field(quant.fixed(5), needs_grad=True), RuntimeError, "needs_grad needs a plain float"),
    (lambda: qd.ndarray(FIVE, 3), RuntimeError, "only a field can hold"),
    (lambda: qd.Vector.ndarray(2, FIVE, 3), RuntimeError, "only a field can hold"),
    (lambda: qd.tensor(FIVE, 3, layout=qd.layouts.StridedLayout()), TypeError, "only a field can hold"),
    (lambda: qd.Vector.field(2, [FIVE, quant.fixed(5)]), RuntimeError, "same compute type"),
    (lambda: qd.Vector.field(2, [FIVE, qd.i32]), RuntimeError, "each must be a quantised scalar"),
    (lambda: qd.Vector.field(3, [FIVE, FIVE]), RuntimeError, r"lists of that shape, not \(2,\)"),
    (lambda: qd.root.place(qd.field(FIVE)), RuntimeError, "cannot hold a field of qi5 directly"),
    (lambda: qd.root.place(qd.Struct.field({"a": FIVE})), RuntimeError, "cannot hold a field of qi5 directly"),
    (lambda: qd.field(FIVE)[None], RuntimeError, "has no shape yet"),
    (lambda: qd.BitpackedFields(24), RuntimeError, "8, 16, 32 or 64, not 24"),
    (lambda: packed(Int(20), Int(13)), RuntimeError, "need 33 bits, but max_num_bits is 32"),
    (lambda: packed(qd.i32), RuntimeError, "Only a quantised field can be packed, not <field of i32"),
    (lambda: qd.BitpackedFields(8).place(one()), RuntimeError, "only once"),
    (place_late, RuntimeError, "takes no more fields"),
    (place_entries_unlike, RuntimeError, "same shape and offset"),
    (lambda: packed(Float(5, 5), shared_exponent=True), qd.QuadrantsSyntaxError, "at least 2"),
    (lambda: packed(Float(5, 5), Float(6, 5), shared_exponent=True), RuntimeError, "the same `exp`"),
    (lambda: packed(Float(5, 5), Float(5, 1), shared_exponent=True), RuntimeError, "beside its sign"),
    (lambda: quant_array(Int(5), (1,), (8,)), RuntimeError, "need 40 bits"),
    (lambda: quant_array(Float(4, 4), (1,), (4,)), RuntimeError, "cannot hold floats"),
    (lambda: array().place(qd.Vector.field(2, FIVE)), RuntimeError, "one field of scalars"),
    (lambda: array().place(qd.field(FIVE), offset=(1, 2)), RuntimeError, "the offset has 2"),
    (lambda: one()[0, 0], IndexError, "1 dimension, but got 2"),
    (lambda: one()[1:], TypeError, "indexed with integers"),
    (lambda: one().fill("1"), TypeError, "holds qi5, and cannot be given '1'"),
    (lambda: one().from_numpy(np.zeros(5)), ValueError, r"shape \(4,\), not \(5,\)"),
    (lambda: one().to_numpy(copy=False), ValueError, "cannot give a view"),
    (lambda: one().copy_from(qd.ndarray(qd.i32, 4)), TypeError, "copies from a field"),
    (lambda: qd.ndarray(qd.i32, 4).copy_from(one()), TypeError, "not from a quantised field"),
]


@pytest.mark.parametrize(("mistake", "error", "cause"), MISTAKES)
def test_in_python(mistake, error, cause):
    with pytest.raises(error, match=cause):
        mistake()


@pytest.mark.parametrize(
    ("statement", "error", "cause"),
    [
        ("x[0] = qd.cast(1, x.dtype)", qd.QuadrantsTypeError, "qi5 is a quantised type"),
        ("x[0] = qd.Vector([1, 2])", qd.QuadrantsTypeError, "`x` holds qi5, and cannot be given a vector"),
        ("x[0, 1] = 1", qd.QuadrantsIndexError, "`x` has 1 dimension, but"),
        ("x[0.5] = 1", qd.QuadrantsTypeError, "An index must be an integer"),
        ("y[0] |= 1", qd.QuadrantsTypeError, "atomic_or needs an integer as its target, but `y` holds f32"),
        ("x.to_numpy()", qd.QuadrantsTypeError, "cannot be called inside a kernel"),
        ("qd.get_addr(x, 0)", qd.QuadrantsTypeError, "not a quantised field"),
    ],
)
def test_in_a_kernel(statement, error, cause, define):
    module = define(f"@qd.kernel\ndef k(x: qd.template(), y: qd.template()):\n    {statement}")
    with pytest.raises(error, match=rf"(?s)defined0.py:4.*{cause}"):
        module.k(*packed(FIVE, Float(5, 5), shape=4))


def test_a_refused_field_can_be_placed_elsewhere():
    a, b, pack = qd.field(FIVE), qd.field(FIVE), qd.BitpackedFields(8)
    with pytest.raises(RuntimeError, match="need 10 bits"):
        pack.place(a, b)
    pack.place(b)
    qd.root.place(pack)
    array().place(a)
    a[3], b[None] = 7, -7
    assert (a[3], b[None]) == (7, -7)
