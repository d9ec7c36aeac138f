"""Other libraries' CUDA arrays as arguments."""

import ctypes

import numpy as np
import pytest

import quadrants as qd
from quadrants._devices.cuda import open_device

pytestmark = [pytest.mark.backends("cuda"), pytest.mark.usefixtures("backend")]

HAS_VERSIONED_CAPSULES = np.lib.NumpyVersion(np.__version__) >= "2.1.0"
VIEWS = {"packed": np.s_[:], "strided": np.s_[1:, ::2], "reversed": np.s_[::-1, ::-1], "empty": np.s_[:0]}
_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class Lent:
    """A copy of `base` on the GPU, described as `view` describes its part of `base`."""

    def __init__(self, base, view):
        self.memory, self.view, self.base = open_device(None).allocate(base.nbytes), view, base
        self.memory.write(0, base.reshape(-1).view(np.uint8))
        self.address = self.memory.address + view.ctypes.data - base.ctypes.data

    def contents(self):
        return self.memory.read(0, self.base.nbytes).view(self.base.dtype).reshape(self.base.shape)


class ByInterface(Lent):
    def __init__(self, base, view, **changes):
        super().__init__(base, view)
        own = {"data": (self.address, not view.flags.writeable), "version": 3}
        self.__cuda_array_interface__ = view.__array_interface__ | own | changes


class ByDlpack(Lent):
    """NumPy makes the capsule, and only its address and device are changed."""

    def __dlpack_device__(self):
        return 2, 0

    def __dlpack__(self, stream, max_version=None):
        assert stream == 1
        if max_version and HAS_VERSIONED_CAPSULES:
            capsule = self.view.__dlpack__(max_version=max_version)
            tensor = _pointer(capsule, b"dltensor_versioned") + 32
        else:
            capsule = self.view.__dlpack__()
            tensor = _pointer(capsule, b"dltensor")
        ctypes.c_uint64.from_address(tensor).value = self.address
        ctypes.c_int32.from_address(tensor + 8).value = 2
        return capsule


class ByOldDlpack(ByDlpack):
    def __dlpack__(self, stream):
        return super().__dlpack__(stream)


@qd.kernel
def number(x: qd.types.ndarray(qd.i16, 2)):
    for i, j in x:
        x[i, j] += qd.i16(100 * i + j)


@pytest.mark.parametrize("kind", [ByInterface, ByDlpack, ByOldDlpack])
def test_a_kernel_writes_in_place_and_has_finished_when_it_returns(simulator, kind):
    for part in VIEWS.values():
        base = np.arange(12, dtype=np.int16).reshape(3, 4)
        lent, before = kind(base, base[part]), simulator.counters.copy()
        number(lent)
        calls = simulator.counters - before
        assert calls["cuStreamSynchronize"]
        assert not calls["cuMemcpyHtoDAsync"] + calls["cuMemcpyDtoHAsync"]
        rows, columns = np.indices(base[part].shape, np.int16)
        base[part] += 100 * rows + columns
        np.testing.assert_array_equal(lent.contents(), base)


def test_a_kernel_waits_for_the_stream_that_is_filling_its_argument():
    context, base = open_device(None).context, np.zeros((1, 2), np.int16)
    stream = context("cuStreamCreate", 1)
    lent = ByInterface(base, base, stream=int(stream))
    context("cuMemsetD8Async", lent.address, 1, 4, stream)
    number(lent)
    assert lent.contents().tolist() == [[257, 258]]
    context("cuStreamDestroy", stream)


@pytest.mark.parametrize("kind", [ByInterface, ByDlpack])
def test_a_read_only_array_is_not_written(kind):
    if kind is ByDlpack and not HAS_VERSIONED_CAPSULES:
        pytest.skip("NumPy 2.0 makes no capsule of a read-only array")
    base = np.zeros((2, 2), np.int16)
    base.flags.writeable = False
    lent = kind(base, base)
    with pytest.raises(qd.QuadrantsRuntimeError, match="read-only"):
        number(lent)
    assert not lent.contents().any()


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"typestr": ">i2"}, "no type of the kernel language"),
        ({"strides": (4, 1)}, "not aligned"),
        ({"mask": object()}, "mask"),
        ({"data": (4096, False)}, "does not know its address"),
    ],
)
def test_an_unusable_array_is_refused(changes, cause):
    base = np.zeros((2, 2), np.int16)
    with pytest.raises(qd.QuadrantsRuntimeTypeError, match=cause):
        number(ByInterface(base, base, **changes))


def test_complex_numbers_are_refused_through_dlpack():
    base = np.zeros((2, 2), np.complex64)
    with pytest.raises(qd.QuadrantsRuntimeTypeError, match="no type of the kernel language"):
        number(ByDlpack(base, base))


def test_a_pytorch_without_cuda_gets_a_copy(monkeypatch):
    torch = pytest.importorskip("torch")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    x = qd.ndarray(qd.i32, (2, 3))
    x.from_numpy(np.arange(6, dtype=np.int32).reshape(2, 3))
    for tensor in x.to_torch(), x.to_torch("cpu"), x.to_torch(copy=None):
        assert tensor.device.type == "cpu" and tensor.tolist() == [[0, 1, 2], [3, 4, 5]]
