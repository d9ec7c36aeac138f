"""What `qd.wrap` shares, when `qd.convert_layout` does nothing, and what both refuse."""

import traceback
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import quadrants as qd
from quadrants.layouts import (
    BlackwellActMXScaleLayout,
    BlackwellMXScaleLayout,
    BlockedLayout,
    HopperMXScaleLayout,
    StorageLayout,
    StridedLayout,
)
from tests.layouts.models import Skewed, numbered

on_one_backend = pytest.mark.backends("python")


class OnlyDLPack:
    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


@qd.kernel
def number(tensor: qd.Tensor):
    for i, j in tensor:
        tensor[i, j] = 10 * i + j


@qd.kernel
def negate(data: qd.types.ndarray(qd.i32, ndim=2)):
    for i, j in data:
        data[i, j] = -data[i, j]


@pytest.mark.parametrize("export", [np.asarray, OnlyDLPack])
def test_a_wrapped_array_is_shared_and_stays_on_the_host(backend, export):
    whole = np.full((3, 8), 99, np.int32)
    view, expected = whole[:, 1:5].T, whole.copy()
    tensor = qd.wrap(export(view))
    assert (tensor.shape, tensor.dtype, tensor.storage.layout) == ((4, 3), qd.i32, StridedLayout(-2))
    assert isinstance(tensor.storage.data, qd.Ndarray)
    number(tensor)
    negate(tensor.storage.data)
    expected[:, 1:5] = -10 * np.arange(4) - np.arange(3)[:, None]
    assert_array_equal(whole, expected)
    view[2, 1] = 7
    assert tensor[2, 1] == tensor.storage.data[1, 2] == 7
    assert np.shares_memory(tensor.storage.data.to_numpy(copy=False), whole)

    new = qd.convert_layout(tensor, StridedLayout(-2), copy=True)
    view[2, 1] = 8
    assert new[2, 1] == 7
    if backend in ("cuda", "vulkan"):
        with pytest.raises(ValueError, match="host"):
            new.storage.data.to_numpy(copy=False)


def test_a_pitched_view_is_kept(backend):
    whole = numbered((64, 256), np.float32)
    tensor = qd.wrap(whole[:, :128])
    assert qd.convert_layout(tensor, StridedLayout(-1)) is qd.convert_layout(tensor, StridedLayout(1)) is tensor
    assert tensor.storage.data.to_numpy(copy=False).strides == (256 * 4, 4)


CUBE = np.arange(24.0).reshape(2, 3, 4)
VIEWS = {
    "rows": (CUBE, -1),
    "columns": (CUBE.T, -3),
    "middle": (CUBE.transpose(0, 2, 1), -2),
    "outer axes swapped": (CUBE.transpose(1, 0, 2), -1),
    "reversed rows": (CUBE[::-1, ::2], -1),
    "broadcast": (np.broadcast_to(CUBE[0, 0], (3, 4)), -1),
    "one column": (np.ones((5, 1)), -1),
    "one column, transposed": (np.ones((1, 5)).T, -2),
    "new axis": (CUBE[0, 0][:, None], -1),
    "empty": (np.ones((0, 5)), -1),
    "scalar": (np.array(2.5), -1),
    "byte-swapped": (CUBE.astype(">f4").T, -3),
}


@pytest.mark.backends("python", "vulkan")
@pytest.mark.parametrize(("view", "dim"), VIEWS.values(), ids=VIEWS)
def test_the_layout_is_inferred(backend, view, dim):
    tensor = qd.wrap(view)
    assert tensor.storage.layout == StridedLayout(dim)
    assert qd.convert_layout(tensor, StridedLayout(dim)) is tensor
    assert_array_equal(tensor.to_numpy(), view)
    assert_array_equal(qd.convert_layout(tensor, StridedLayout(0), copy=True).to_numpy(), view)


@on_one_backend
@pytest.mark.parametrize("storage", qd.Backend)
def test_the_layout_of_allocated_tensors(backend, storage):
    for axes, dim in [(None, -1), ((1, 0, 2), -1), ((2, 0, 1), -2)]:
        tensor = qd.tensor(qd.f32, (2, 3, 4), backend=storage, layout=axes)
        assert tensor.storage.layout == StridedLayout(dim)
        assert tensor.storage.data.shape == tuple((2, 3, 4)[axis] for axis in axes or range(3))
    tensor = qd.Vector.tensor(2, qd.f32, (2, 3), backend=storage, layout=Skewed(), needs_grad=True)
    assert tensor.layout == tensor.grad.storage.layout == Skewed()


SIZES = np.array([2, 3])
PAIRS = [
    (StridedLayout(-2), StridedLayout(0), True),
    (StridedLayout(-1), StridedLayout(0), False),
    (BlockedLayout((2, 4)), BlockedLayout([2, 4]), True),
    (BlockedLayout((2, 4)), BlockedLayout((4, 2)), False),
    (HopperMXScaleLayout(-1, 4), HopperMXScaleLayout(mx_axis=1, num_warps=4), True),
    (HopperMXScaleLayout(-1, 4), HopperMXScaleLayout(-1, 8), False),
    (HopperMXScaleLayout(-1, 4), HopperMXScaleLayout(-2, 4), False),
    (BlackwellMXScaleLayout(), BlackwellMXScaleLayout(), True),
    (BlackwellMXScaleLayout(), BlackwellActMXScaleLayout(None), False),
    (BlackwellActMXScaleLayout(None), BlackwellActMXScaleLayout(None), True),
    (BlackwellActMXScaleLayout(SIZES), BlackwellActMXScaleLayout(ragged_metadata=SIZES), True),
    (BlackwellActMXScaleLayout(SIZES), BlackwellActMXScaleLayout(SIZES.copy()), False),
    (BlackwellActMXScaleLayout(SIZES), BlackwellActMXScaleLayout(SimpleNamespace(slice_sizes=SIZES)), False),
    (BlackwellActMXScaleLayout(SIZES), BlackwellActMXScaleLayout(None), False),
    (Skewed(1), Skewed(1), True),
    (Skewed(1), Skewed(2), False),
]


@on_one_backend
@pytest.mark.parametrize(("first", "second", "is_kept"), PAIRS)
def test_when_storage_is_kept(backend, first, second, is_kept):
    array = numbered((5, 3))
    tensor = qd.convert_layout(array, first, copy=True)
    tensor.storage.data.fill(255)  # Padding too.
    tensor.from_numpy(array)
    before = tensor.storage.data.to_numpy()
    assert first.can_preserve_storage_as(second, 2) is second.can_preserve_storage_as(first, 2) is is_kept
    assert (qd.convert_layout(tensor, second) is tensor) is is_kept
    assert_array_equal(tensor.storage.data.to_numpy(), before)
    new = qd.convert_layout(tensor, second, copy=True)
    tensor.fill(0)
    assert new.storage.layout is second
    assert_array_equal(new.to_numpy(), array)
    assert np.count_nonzero(new.storage.data.to_numpy()) == array.size


@on_one_backend
def test_ragged_metadata_that_changes_is_another_layout(backend):
    sizes, array = qd.ndarray(qd.i32, 2), numbered((5, 3))
    sizes.from_numpy(np.array([2, 3]))
    tensor = qd.convert_layout(array, BlackwellActMXScaleLayout(sizes))
    sizes.from_numpy(np.array([1, 4]))
    assert_array_equal(tensor.to_numpy(), array)
    moved = qd.convert_layout(tensor, BlackwellActMXScaleLayout(sizes))
    assert moved.storage.data[0, 1, 0, 0, 0] == array[1, 0]


@on_one_backend
def test_filling_leaves_padding_zero_and_strides_cannot_show_a_swizzle(backend):
    tensor = qd.tensor(qd.i32, (3, 5), layout=BlackwellMXScaleLayout())
    tensor.fill(2)
    assert tensor.storage.data.to_numpy().sum() == 30
    with pytest.raises(ValueError, match="strided"):
        tensor.to_numpy(copy=False)
    with pytest.raises(IndexError):
        tensor[3, 0]


@pytest.mark.options(debug=True)
def test_bounds_are_logical(backend):
    @qd.kernel
    def read(tensor: qd.Tensor, i: qd.i32) -> qd.i32:
        return tensor[i, 0]

    with pytest.raises(qd.QuadrantsAssertionError, match=r"\(3, 0\) is out of bounds .* \(3, 5\)"):
        read(qd.tensor(qd.i32, (3, 5), layout=BlackwellActMXScaleLayout([1, 2])), 3)


@dataclass(frozen=True)
class Faulty(StorageLayout):
    extents: object
    place: object

    def storage_shape(self, shape):
        return self.extents

    def storage_index(self, index, shape):
        return self.place(*index)


@dataclass
class Unhashable(StorageLayout):
    storage_shape = storage_index = None


def converting(layout, shape=(4, 3)):
    return qd.convert_layout(qd.wrap(np.ones(shape)), layout)


MISTAKES = [
    (lambda: qd.wrap(np.ones((4, 6))[::2, ::2]), ValueError, "unit stride"),
    (lambda: qd.wrap(np.ones((4, 6))[None, :, ::-1]), ValueError, "unit stride"),
    (lambda: qd.wrap(np.ones(3, complex)), TypeError, "complex128"),
    (lambda: qd.wrap([1, 2]), TypeError, "not a list"),
    (lambda: number(qd.wrap(np.broadcast_to(np.ones(2), (2, 2)))), ValueError, "read-only"),
    (lambda: converting((1, 0)), TypeError, "one of qd.layouts"),
    (lambda: converting(BlackwellMXScaleLayout), TypeError, "Call it"),
    (lambda: StridedLayout(1.0), TypeError, "dim must be an integer"),
    (lambda: StridedLayout(True), TypeError, "dim must be an integer"),
    (lambda: converting(StridedLayout(2)), ValueError, "dim is 2, which is out of range"),
    (lambda: converting(StridedLayout(-3)), ValueError, "dim is -3, which is out of range"),
    (lambda: BlockedLayout(8), TypeError, "must be a tuple"),
    (lambda: BlockedLayout((8, 0)), ValueError, "positive"),
    (lambda: converting(BlockedLayout((2, 2, 2))), ValueError, "at least 3 dimensions"),
    (lambda: HopperMXScaleLayout(-1, 6), ValueError, "power of two"),
    (lambda: HopperMXScaleLayout(-3, 4), ValueError, "last two axes"),
    (lambda: converting(HopperMXScaleLayout(0, 4), (2, 2, 2)), ValueError, "last two axes"),
    (lambda: converting(HopperMXScaleLayout(2, 4)), ValueError, "out of range"),
    (lambda: converting(BlackwellMXScaleLayout(), 4), ValueError, "at least 2 dimensions"),
    (lambda: converting(BlackwellActMXScaleLayout(), (1, 1, 1, 1)), ValueError, r"\[B, M, K\]"),
    (lambda: converting(BlackwellActMXScaleLayout([1]), (1, 1, 1)), ValueError, "when it is ragged"),
    (lambda: converting(BlackwellActMXScaleLayout([2, 3])), ValueError, "5 rows in all"),
    (lambda: BlackwellActMXScaleLayout([2, -1]), ValueError, "negative"),
    (lambda: BlackwellActMXScaleLayout(np.ones(2)), TypeError, "must be an integer"),
    (lambda: BlackwellActMXScaleLayout(3), TypeError, "size of each slice"),
    (lambda: converting(Unhashable()), TypeError, "frozen=True"),
    (lambda: converting(Faulty(12, None)), ValueError, "tuple of extents"),
    (lambda: converting(Faulty((12,), lambda i, j: (i, j))), ValueError, "an index for each axis"),
    (lambda: converting(Faulty((12,), lambda i, j: (4 * i + j,))), ValueError, r"not within \(12,\)"),
    (lambda: converting(Faulty((12,), lambda i, j: (i - j,))), ValueError, r"not within \(12,\)"),
    (lambda: converting(Faulty((12,), lambda i, j: (2 * i + j,))), ValueError, "the same place"),
]


@on_one_backend
@pytest.mark.parametrize(("mistake", "error", "message"), MISTAKES, ids=[row[2] for row in MISTAKES])
def test_mistakes(backend, mistake, error, message):
    with pytest.raises(error, match=message):
        mistake()


@pytest.mark.backends("vulkan", "cuda")
def test_a_wrapped_array_is_lent_from_the_host_on_a_gpu(backend):
    tensor = qd.wrap(array := np.zeros((2, 3), np.float32).T)
    for lender in (tensor, tensor.storage.data):
        assert lender.__dlpack_device__() == array.__dlpack_device__()
        assert np.shares_memory(np.from_dlpack(lender), array)


@on_one_backend
def test_storage_is_one_object(backend):
    plain, tensor = qd.ndarray(qd.f32, 3), qd.wrap(np.zeros((2, 3)).T)
    assert qd.wrap(plain).storage.data is plain
    assert tensor.storage is tensor.storage
    qd.reset()
    with pytest.raises(qd.QuadrantsRuntimeError, match="freed"):
        _ = tensor.storage


@on_one_backend
def test_a_subclass_of_a_layout_is_another_layout(backend):
    class Reversed(StridedLayout):
        def storage_shape(self, shape):
            return shape

        def storage_index(self, index, shape):
            return (shape[0] - 1 - index[0],)

    backwards = qd.convert_layout(np.int32([1, 2, 3]), Reversed())
    assert_array_equal(backwards.storage.data, [3, 2, 1])
    assert qd.convert_layout(backwards, Reversed()) is backwards
    assert_array_equal(qd.convert_layout(backwards, StridedLayout()).storage.data, [1, 2, 3])


@pytest.mark.backends("cpu")
def test_asking_for_its_storage_does_not_change_a_member_in_kernels(backend):
    @qd.data_oriented
    class Counter:
        def __init__(self, tensor):
            self.members = {"tensor": tensor}

        @qd.kernel
        def step(self):
            self.members.get("tensor")[0, 1] += 1

    counters = [Counter(qd.tensor(qd.i32, (2, 2), layout=layout)) for layout in (None, None, (1, 0))]
    assert counters[0].members["tensor"].storage.data.shape == (2, 2)
    for counter in counters * 20:
        counter.step()
    assert [counter.members["tensor"][0, 1] for counter in counters] == [20, 20, 20]


@on_one_backend
def test_an_axis_out_of_range_is_refused_under_a_public_name(backend):
    with pytest.raises(IndexError) as caught:
        qd.tensor(qd.f32, (2, 3), layout=StridedLayout(2))
    assert traceback.format_exception_only(caught.value) == [
        "ValueError: dim is 2, which is out of range for a tensor of 2 dimensions.\n"
    ]
