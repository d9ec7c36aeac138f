"""Fields, ndarrays and tensors: their elements from Python and from kernels, and their lifetime."""

import dataclasses
import gc
import weakref

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import quadrants as qd
from quadrants._storage import memory

pytestmark = pytest.mark.usefixtures("backend")
host = pytest.mark.backends("cpu")

VEC2, MAT23 = qd.types.vector(2, qd.i32), qd.types.matrix(2, 3, qd.f32)
FIELD, NDARRAY = qd.Backend.FIELD, qd.Backend.NDARRAY
MAKERS = {
    "field": lambda dtype, shape: qd.field(dtype, shape),
    "field ji": lambda dtype, shape: qd.field(dtype, shape, order="ji", layout=qd.Layout.SOA),
    "ndarray": qd.ndarray,
    "tensor": lambda dtype, shape: qd.tensor(dtype, shape, layout=(1, 0)),
    "field tensor": lambda dtype, shape: qd.tensor(dtype, shape, backend=FIELD, layout=(1, 0)),
}
DTYPES = {name: getattr(qd, name) for name in "int8 uint8 int16 uint16 int32 uint32 int64 uint64".split()}  # noqa: SIM905
DTYPES |= {"bool": qd.u1, "float16": qd.f16, "float32": qd.f32, "float64": qd.f64}


@qd.kernel
def number(x: qd.Tensor):
    for i, j in x:
        x[i, j] += 10 * i + j


@pytest.mark.parametrize("make", MAKERS.values(), ids=MAKERS)
def test_python_and_kernels_see_the_same_elements(make):
    x, expected = make(MAT23, (2, 3)), np.arange(36, dtype=np.float32).reshape(2, 3, 2, 3)
    assert (x.shape, x.dtype, x.n, x.m) == ((2, 3), qd.f32, 2, 3)
    assert not x.to_numpy().any()
    x.from_numpy(expected.astype(np.int64))
    x[1, 0] = expected[1, 0] = [[1, 2, 3], [4, 5, 6]]
    x[0, 2][1, 1] = expected[0, 2, 1, 1] = -7
    number(x)
    expected += np.array([[0, 1, 2], [10, 11, 12]])[..., None, None]
    assert_array_equal(x.to_numpy(), expected, strict=True)
    assert x[1, 2].to_list() == expected[1, 2].tolist()
    other = make(qd.types.matrix(2, 3, qd.i32), (2, 3))
    other.copy_from(x)
    x.fill(qd.Matrix([[1, 2, 3], [4, 5, 6]]))
    assert_array_equal(other.to_numpy(), expected.astype(np.int32), strict=True)
    assert (x.to_numpy() == [[1, 2, 3], [4, 5, 6]]).all()


@pytest.mark.backends("vulkan", "cuda")
def test_large_fills_and_copies_stay_on_the_gpu(monkeypatch):
    monkeypatch.setattr(memory, "LEAST_ON_DEVICE", 2)
    x, neighbour, y = qd.Vector.field(2, qd.f32), qd.field(qd.i32), qd.field(VEC2, (2, 3), order="ji")
    qd.root.dense(qd.ij, (2, 3)).place(x, neighbour)
    with monkeypatch.context() as patch:
        patch.delattr(memory, "_mirror")
        neighbour.fill(7)
        x.fill([1.5, -2.5])
        number(x)
        y.copy_from(x)
    expected = np.array([[0, 1, 2], [10, 11, 12]])[..., None] + np.array([1.5, -2.5])
    assert_array_equal(y.to_numpy(), expected.astype(np.int32))
    assert (neighbour.to_numpy() == 7).all()


def test_every_dtype_keeps_its_extremes():
    for name, dtype in DTYPES.items():
        limits = np.finfo(name) if name[0] == "f" else np.iinfo(name) if name != "bool" else None
        low, high = np.array([limits.min, limits.max] if limits else [False, True], name).tolist()
        for x in (qd.field(dtype, 3), qd.ndarray(dtype, 3)):
            x.fill(high)
            x[1] = low
            assert_array_equal(x.to_numpy(), np.array([high, low, high], name), strict=True)
            assert (x[0], x[1]) == (high, low)


def test_an_offset_moves_the_indices_but_not_the_contents():
    x = qd.field(qd.i32, (2, 3), offset=(-1, 10), order="ji")
    x[0, 12] = 100
    number(x)
    assert (x.shape, x.layout) == ((2, 3), (1, 0))
    assert x.to_numpy().tolist() == [[0, 1, 2], [10, 11, 112]]
    with pytest.raises(IndexError, match="first index"):
        x[0, 0]


def test_one_entry_of_a_matrix_field_is_a_field_in_the_same_memory():
    v = qd.Vector.field(2, qd.i32, 5)
    second = v.get_scalar_field(1)

    @qd.kernel
    def through_both():
        second.fill(3)
        for i in second:
            v[i].y += i
            second[i] *= 2
            v[i].x = v[i].y + 1

    through_both()
    second[0] = -1
    assert isinstance(second, qd.ScalarField)
    assert v.to_numpy().tolist() == [[7, -1], [9, 8], [11, 10], [13, 12], [15, 14]]
    assert second.to_numpy().tolist() == [-1, 8, 10, 12, 14]


def test_gradients_are_storage_of_their_own():
    @qd.kernel
    def scale(x: qd.Tensor):
        for i in x:
            x.grad[i] = 2 * x[i] + i

    for kind in qd.Backend:
        x = qd.Vector.tensor(2, qd.f32, 3, backend=kind, needs_grad=True)
        x.fill(1)
        scale(x)
        assert x.has_grad() and not x.has_dual() and x.grad.grad is None
        assert x.grad.to_numpy().tolist() == [[2, 2], [3, 3], [4, 4]]
        plain = qd.Vector.tensor(2, qd.f32, 3, backend=kind)
        assert not plain.has_grad()
        with pytest.raises(qd.QuadrantsRuntimeError, match="needs_grad"):
            scale(plain)


@host
def test_the_classes_and_their_attributes():
    made = {
        qd.ScalarField: qd.field(float, ()),
        qd.MatrixField: qd.Matrix.field(2, 1, [[qd.f32], [qd.f32]], 3),
        qd.StructField: qd.Struct.field({"a": int}, shape=2),
        qd.ScalarNdarray: qd.ScalarNdarray(qd.u8, (2, 3)),
        qd.VectorNdarray: VEC2.ndarray(shape=3),
        qd.MatrixNdarray: qd.MatrixNdarray(2, 3, qd.f32, (4,)),
        qd.Tensor: qd.wrap(qd.field(int, 2)),
        qd.VectorTensor: qd.wrap(qd.VectorNdarray(2, qd.i32, (3,))),
        qd.MatrixTensor: qd.Matrix.tensor(2, 1, qd.f32, 3, backend=FIELD),
    }
    assert list(map(type, made.values())) == list(made)
    assert [isinstance(x, qd.Field) for x in made.values()] == [True] * 3 + [False] * 6
    assert [x.shape for x in made.values()] == [(), (3,), (2,), (2, 3), (3,), (4,), (2,), (3,), (3,)]
    assert made[qd.MatrixField].to_numpy().shape == made[qd.MatrixTensor].to_numpy().shape == (3, 2)
    assert made[qd.MatrixField].to_numpy(keep_dims=True).shape == (3, 2, 1)
    assert (made[qd.MatrixNdarray].element_type, made[qd.MatrixNdarray].element_shape) == (MAT23, (2, 3))
    assert str(made[qd.ScalarField]) == "0.0"


def unplaced():
    return qd.field(qd.f32)


REFUSALS = [
    (lambda: qd.field(qd.f32, (2, 0)), qd.QuadrantsRuntimeError, "positive"),
    (lambda: qd.ndarray(qd.f32, 2.5), qd.QuadrantsRuntimeError, "integer"),
    (lambda: qd.field("f32", 2), ValueError, "not a scalar type"),
    (lambda: qd.ndarray("f32", 2), qd.QuadrantsRuntimeError, "not a scalar type"),
    (lambda: qd.tensor(qd.types.struct(a=int), 2), qd.QuadrantsRuntimeError, "structs"),
    (lambda: qd.ndarray(qd.types.vector(2), 2), ValueError, "dtype"),
    (lambda: qd.ndarray(qd.f64, (2**31, 2**31)), MemoryError, "Not enough memory"),
    (lambda: qd.field(qd.f32, (2, 3), order="ii"), qd.QuadrantsSyntaxError, "each letter"),
    (lambda: qd.field(qd.f32, (2, 3), offset=1), qd.QuadrantsSyntaxError, "offset has 1"),
    (lambda: qd.field(qd.f32, offset=1), qd.QuadrantsSyntaxError, "needs a `shape`"),
    (lambda: qd.field(qd.i32, 2, needs_grad=True), qd.QuadrantsRuntimeError, "float"),
    (lambda: qd.ndarray(VEC2, 2, needs_grad=True), qd.QuadrantsRuntimeError, "float"),
    (lambda: qd.Struct.field({"a": bool, "n": int}, shape=2, needs_grad=True), qd.QuadrantsRuntimeError, "float"),
    (lambda: qd.field(qd.i32, 2, needs_dual=True), qd.QuadrantsRuntimeError, "needs_dual needs a float"),
    (lambda: qd.ndarray(VEC2, 2, needs_dual=True), qd.QuadrantsRuntimeError, "needs_dual needs a float"),
    (lambda: qd.field(qd.f32, 2).dual.fill(0), qd.QuadrantsRuntimeError, "lazy_dual"),
    (lambda: qd.Vector.field(2, [qd.i32, qd.f32], 2), qd.QuadrantsRuntimeError, "one type"),
    (lambda: qd.tensor(qd.f32, (2, 3), layout=(0, 0)), ValueError, "permutation"),
    (lambda: qd.tensor(qd.f32, 2, backend="field"), ValueError, "Backend"),
    (lambda: qd.tensor(qd.f32, 2, order="i"), TypeError, "order"),
    (lambda: qd.Tensor(qd.tensor(qd.f32, 2)), TypeError, "wraps a field"),
    (lambda: qd.VectorTensor(qd.ndarray(MAT23, 2)), TypeError, "cannot wrap"),
    (lambda: qd.ScalarField(qd.f32, 2), TypeError, "qd.field"),
    (lambda: unplaced()[0], qd.QuadrantsRuntimeError, "no shape"),
    (lambda: qd.field(qd.f32, 2).grad.fill(0), qd.QuadrantsRuntimeError, "needs_grad"),
    (lambda: qd.field(qd.f32, 2)[2], IndexError, "out of bounds"),
    (lambda: qd.field(qd.f32, 2)[-1], IndexError, "out of bounds"),
    (lambda: qd.field(qd.f32, 2)[0, 0], AssertionError, "1 dimension, but"),
    (lambda: qd.ndarray(qd.f32, 2)[0, 0], qd.QuadrantsIndexError, "1 dimension, but"),
    (lambda: qd.field(qd.f32, 2)[0:1], TypeError, "integers"),
    (lambda: qd.field(VEC2, 2).fill([1, 2, 3]), qd.QuadrantsTypeError, "vector of 2"),
    (lambda: qd.field(VEC2, 2).get_scalar_field(2), IndexError, "out of bounds"),
    (lambda: qd.field(VEC2, 2).from_numpy(np.zeros((2, 3))), ValueError, r"\(2, 2\)"),
    (lambda: qd.Vector.field(0, qd.f32, 2), qd.QuadrantsTypeError, "at least one"),
    (lambda: qd.ndarray(qd.f32, 2).from_numpy(np.ones(2, complex)), TypeError, "complex"),
    (lambda: qd.ndarray(qd.f32, 2).from_numpy([1, 2]), TypeError, "NumPy"),
    (lambda: qd.field(qd.f32, 2).copy_from(qd.field(qd.f32, 3)), ValueError, "shape"),
    (lambda: qd.ndarray(qd.f32, 2).copy_from(qd.ndarray(qd.f32, 3)), AssertionError, "shape"),
    (lambda: qd.field(qd.f32, 2).copy_from(qd.ndarray(qd.f32, 2)), TypeError, "from_numpy"),
    (lambda: qd.field(qd.i32, 2).copy_from(qd.field(VEC2, 2)), qd.QuadrantsTypeError, "elements"),
    (lambda: list(qd.field(qd.f32, 2)), NotImplementedError, "to_numpy"),
]


@host
def test_misuse_is_refused_with_its_cause():
    for attempt, error, cause in REFUSALS:
        with pytest.raises(error, match=cause):
            attempt()


def memory_of(storage):
    array = storage._array
    return weakref.ref(array.base if isinstance(array, np.ndarray) else array.memory)


@pytest.fixture
def no_collector():
    gc.collect()
    gc.disable()
    yield
    gc.enable()


@dataclasses.dataclass
class Holder:
    x: qd.Tensor


@qd.data_oriented
class Owner:
    def __init__(self, x):
        self.x = x

    @qd.kernel
    def clear(self):
        self.x.fill(0)


@qd.kernel
def clear_template(x: qd.template()):
    x.fill(0)


@qd.kernel
def clear_member(holder: Holder):
    holder.x.fill(0)


@pytest.mark.usefixtures("no_collector")
def test_memory_is_freed_with_the_last_reference(backend):
    uses = [number, lambda x: clear_member(Holder(x)), lambda x: Owner(x).clear()]
    for make, use in [(qd.field, clear_template)] + [(make, use) for make in (qd.field, qd.ndarray) for use in uses]:
        x = make(qd.f32, (2, 2))
        block = memory_of(x)
        for _ in range(20 if backend == "cpu" else 1):  # Enough for the native launcher to take over.
            use(x)
        qd.sync()
        del x
        assert block() is None, (make, use)


@host
def test_storage_from_before_a_reset_is_refused_but_its_views_stay_valid():
    x, a = qd.field(qd.f32, (2, 2)), qd.ndarray(qd.f32, (2, 2))
    number(a)
    view = a.to_numpy(copy=False)
    qd.init()
    for use in (lambda: x[0, 0], a.to_numpy, lambda: number(a), lambda: clear_template(x)):
        with pytest.raises(qd.QuadrantsRuntimeError, match="freed"):
            use()
    assert view.tolist() == [[0, 1], [10, 11]]


@pytest.mark.parametrize(
    ("dtype", "given", "expected"),
    [
        (qd.f16, [65504, 1e5, -70000], [65504, np.inf, -np.inf]),
        (qd.u8, [255, 256, -1], [255, 0, 255]),
        (qd.i32, [2**31, -2.9, True], [-(2**31), -2, 1]),
        (qd.u1, [0, 1, 2], [False, True, True]),
    ],
)
@host
def test_python_writes_an_element_as_a_kernel_would(dtype, given, expected):
    scalars, vector = qd.field(dtype, 3), qd.Vector.field(3, dtype, 1)
    vector[0] = given
    for k, value in enumerate(given):
        scalars[k] = value
    assert [scalars[k] for k in range(3)] == vector[0].to_list() == expected


@pytest.mark.backends("cpu")
@pytest.mark.parametrize("make", [qd.field, qd.ndarray])
def test_vectors_take_an_array_with_extra_axes_of_length_one(backend, make):
    vectors, values = make(qd.types.vector(3, qd.i32), 4), np.arange(12).reshape(4, 3)
    for number, shape in enumerate([(4, 3, 1), (4, 1, 3), (1, 4, 3)], 1):
        vectors.from_numpy(number * values.reshape(shape))
        assert vectors.to_numpy().tolist() == (number * values).tolist()
    for shape in ((3, 4), (12, 1), (1, 3)):
        with pytest.raises(ValueError, match=r"needs an array of shape \(4, 3\)"):
            vectors.from_numpy(np.zeros(shape))


@pytest.mark.backends("cpu")
@pytest.mark.parametrize(
    ("element", "shape"), [(qd.i16, []), (qd.types.vector(3, qd.i16), [3]), (qd.types.matrix(2, 4, qd.i16), [2, 4])]
)
def test_the_type_of_an_element_tells_its_dtype_and_shape(backend, element, shape):
    @qd.kernel
    def in_kernel(a: qd.types.ndarray()) -> int:
        return qd.cast(70_000, a.element_type.element_type()) + sum(a.element_type.shape())

    a = qd.ndarray(element, 5)
    assert (a.element_type.element_type(), a.element_type.shape()) == (qd.i16, shape)
    assert in_kernel(a) == 70_000 % 2**16 + sum(shape)
