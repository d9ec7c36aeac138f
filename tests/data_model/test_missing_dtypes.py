"""A dtype that kernels lack is refused with a way out, and that way out works."""

import ml_dtypes
import numpy as np
import pytest

import quadrants as qd

torch = pytest.importorskip("torch")
pytestmark = [pytest.mark.backends("python"), pytest.mark.usefixtures("backend")]
VALUES = [1.0, 2.0]


@qd.kernel
def first(x: qd.types.ndarray()) -> float:
    return x[(0,) * len(x.shape)]


@qd.kernel
def length(scale: float, v: qd.math.vec2) -> float:
    return scale * v.sum()


def tensor(name):
    if name == "qint8":
        return torch.quantize_per_tensor(torch.tensor(VALUES), 1.0, 0, torch.qint8)
    return torch.tensor(VALUES).to(getattr(torch, name))


@pytest.mark.filterwarnings("ignore:.*(experimental|deprecated)")
@pytest.mark.parametrize(
    ("dtype", "way_out", "is_copied"),
    [
        ("bfloat16", "t.float()", True),
        ("float8_e4m3fn", "t.float()", True),
        ("complex64", "torch.view_as_real(t)", False),
        ("complex32", "torch.view_as_real(t)", False),
        ("qint8", "t.dequantize()", True),
        (ml_dtypes.bfloat16, "a.astype(np.float32)", True),
        (ml_dtypes.float8_e5m2, "a.astype(np.float32)", True),
        (ml_dtypes.int4, "a.astype(np.int8)", True),
        (np.complex128, "a.real", False),
        (np.dtype("m8[s]"), "a.view(np.int64)", False),
        (object, "a.astype(np.float32)", False),
    ],
    ids=str,
)
def test_an_array(dtype, way_out, is_copied):
    array = tensor(dtype) if isinstance(dtype, str) else np.array([1, 2]).astype(dtype)
    assert first(eval(way_out, {"t": array, "a": array, "np": np, "torch": torch})) == 1
    with pytest.raises(qd.QuadrantsRuntimeTypeError, match="For `x`") as raised:
        first(array)
    assert way_out in str(raised.value)
    x, s = qd.ndarray(qd.f64, 2), qd.ndarray(qd.types.struct(m=float), 2)
    method = "from_torch" if isinstance(dtype, str) else "from_numpy"
    refused = [lambda: qd.wrap(array), lambda: qd.algorithms.reduce_add(array)]
    copies = [lambda: getattr(x, method)(array), lambda: getattr(s, method)({"m": array})]
    for action in refused + copies * (not is_copied):
        with pytest.raises(TypeError) as raised:
            action()
        assert way_out in str(raised.value)
    if is_copied:
        for copy in copies:
            copy()
        assert x.to_numpy().tolist() == s.m.to_numpy().tolist() == VALUES


@pytest.mark.parametrize("dtype", [torch.bfloat16, ml_dtypes.bfloat16, np.dtype(ml_dtypes.bfloat16)], ids=str)
def test_as_a_type(dtype):
    for action in (
        lambda: qd.field(dtype, 2),
        lambda: qd.ndarray(dtype, 2),
        lambda: qd.types.vector(2, dtype),
        lambda: qd.types.struct(a=dtype),
        lambda: qd.bfloat16,
        lambda: first(np.zeros(2, [("a", ml_dtypes.bfloat16)])),
    ):
        with pytest.raises(Exception, match=r"Kernels have no bfloat16\. Use qd\.f32"):
            action()


def test_autograd_and_single_values():
    t, x = tensor("bfloat16"), qd.ndarray(qd.f32, 2)
    with pytest.raises(TypeError, match=r"t\.float\(\)"):
        qd.ad.to_torch(first)(t.clone().requires_grad_())
    for action in (lambda: length(t[0], VALUES), lambda: length(1, t), lambda: x.fill(ml_dtypes.bfloat16(1))):
        with pytest.raises(TypeError, match=r"tolist\(\)"):
            action()
    assert length(t[1].tolist(), t.tolist()) == 6
