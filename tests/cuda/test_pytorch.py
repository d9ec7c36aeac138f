"""PyTorch's CUDA tensors are ordered with PyTorch's current stream, and the host does not wait.

PyTorch cannot use the simulator, so these tests make its CPU tensors pose as memory on the simulated GPU.
"""

import ctypes
import types

import numpy as np
import pytest

import quadrants as qd
from quadrants._devices import dlpack
from quadrants._devices.cuda import open_device
from quadrants._runtime import native

torch = pytest.importorskip("torch")

pytestmark = [pytest.mark.backends("cuda"), pytest.mark.usefixtures("backend")]
Bytes = qd.types.ndarray(qd.u8, 1)
_NON_BLOCKING = 1
_API_NAME = b"dlpack_exchange_api"
_Reader = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.POINTER(dlpack.DLTensor))
_StreamReader = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_int32, ctypes.c_int32, ctypes.POINTER(ctypes.c_size_t))
_new_capsule = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p)(
    ("PyCapsule_New", ctypes.pythonapi)
)


class PretendedGpu:
    """Its `__dlpack__` orders nothing, so only our own events can."""

    def __init__(self, patch, has_exchange_api):
        self.device, self.stream, self.ordinal, self.memory = open_device(None), 0, 0, {}
        read, export = _Reader(dlpack.tensor_reader(torch.Tensor)), torch.Tensor.__dlpack__

        def read_tensor(tensor, found):
            status = read(tensor, found)
            self.move(found.contents)
            return status

        def read_stream(device_type, ordinal, found):
            found[0] = self.stream if (device_type, ordinal) == (dlpack.CUDA, 0) else 0xBAD
            return 0

        def export_tensor(tensor, stream, max_version):
            self.move(dlpack._contents(capsule := export(tensor, max_version=max_version))[0])
            return capsule

        self.functions = _Reader(read_tensor), _StreamReader(read_stream)
        self.api = dlpack._ExchangeApi(1, 0, None, (), *(ctypes.cast(each, ctypes.c_void_p) for each in self.functions))
        capsule = _new_capsule(ctypes.addressof(self.api), _API_NAME, None) if has_exchange_api else None
        patch.setattr(torch.Tensor, "__dlpack_c_exchange_api__", capsule)
        patch.setattr(torch.Tensor, "__dlpack__", export_tensor)
        patch.setattr(torch.Tensor, "__dlpack_device__", lambda tensor: (dlpack.CUDA, 0))
        patch.setattr(torch.cuda, "current_stream", lambda device: types.SimpleNamespace(cuda_stream=self.stream))

    def move(self, found):
        found.data, found.device_type, found.device_id = self.memory[found.data].address, dlpack.CUDA, self.ordinal

    def tensor(self):
        made = torch.zeros(4, dtype=torch.uint8)
        self.memory[made.data_ptr()] = self.device.allocate(4)
        self.device.sync()
        return made

    def fill(self, tensor, value):
        self.device.context("cuMemsetD8Async", self.memory[tensor.data_ptr()].address, value, 4, self.stream)

    def read(self, tensor):
        out = np.zeros(4, np.uint8)
        self.device.context(
            "cuMemcpyDtoHAsync", out.ctypes.data, self.memory[tensor.data_ptr()].address, 4, self.stream
        )
        self.device.context("cuStreamSynchronize", self.stream)
        return out.tolist()


def _register_pytorch_again():
    native._known.torch_tensor = native._known.torch_parameter = None
    native._register_pytorch.cache_clear()


@pytest.fixture(params=[True, False], ids=["exchange API", "older PyTorch"])
def gpu(request, simulator):
    if not dlpack.tensor_reader(torch.Tensor):
        pytest.skip("this PyTorch has no exchange API")
    with pytest.MonkeyPatch.context() as patch:
        made = PretendedGpu(patch, request.param)
        made.is_native = request.param
        _register_pytorch_again()
        yield made
    _register_pytorch_again()


@qd.kernel
def add(x: Bytes, y: Bytes):
    for i in x:
        x[i] += y[i] + qd.u8(1)


@pytest.mark.parametrize("ours", ["default", "created"])
@pytest.mark.parametrize("theirs", ["default", "created"])
def test_a_launch_is_ordered_with_pytorchs_stream_and_does_not_wait(simulator, gpu, ours, theirs):
    x, y, stream = gpu.tensor(), qd.ndarray(qd.u8, 4), qd.create_stream() if ours == "created" else None
    gpu.stream = int(gpu.device.context("cuStreamCreate", _NON_BLOCKING)) if theirs == "created" else 0
    for value in (10, 20, 30):
        gpu.fill(x, value)
        before, version = simulator.counters.copy(), x._version
        add(x, y, qd_stream=stream)
        calls = simulator.counters - before
        assert gpu.read(x) == [value + 1] * 4 and x._version > version
    assert not calls["cuStreamSynchronize"] + calls["cuEventSynchronize"] + calls["cuCtxSynchronize"]
    assert calls["cuStreamWaitEvent"] == 2 * (theirs == "created")
    assert bool(calls["native calls"]) == gpu.is_native


def test_a_tensor_beside_a_host_array_or_beside_itself(gpu):
    x = gpu.tensor()
    gpu.stream = int(gpu.device.context("cuStreamCreate", _NON_BLOCKING))
    for value in (10, 20, 30):
        gpu.fill(x, value)
        add(x, np.arange(4, dtype=np.uint8))
        add(x, x)
        assert gpu.read(x) == [2 * (value + n + 1) + 1 for n in range(4)]


def test_a_tensor_on_another_gpu_is_refused(gpu, monkeypatch):
    cu, x = pytest.importorskip("cuda.bindings.driver"), gpu.tensor()
    add(x, x)
    add(x, x)
    gpu.ordinal = 1
    answers = {"CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL": 1, "CU_POINTER_ATTRIBUTE_IS_MANAGED": False}
    monkeypatch.setattr(cu, "cuPointerGetAttribute", lambda kind, _: (cu.CUresult.CUDA_SUCCESS, answers[kind.name]))
    with pytest.raises(qd.QuadrantsRuntimeTypeError, match="on GPU 1"):
        add(x, x)
