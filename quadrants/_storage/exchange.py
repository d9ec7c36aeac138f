"""Sharing storage with NumPy, PyTorch and other users of DLPack, and copying PyTorch's tensors in."""

import contextlib
from typing import Any

import numpy as np
from numpy.typing import NDArray

from quadrants import _missing_dtypes, _session
from quadrants._config import Arch
from quadrants._devices import dlpack
from quadrants._devices.aliasing import as_if_on_host
from quadrants._devices.base import Array, DeviceArray
from quadrants._errors import QuadrantsRuntimeError, also
from quadrants._lang.values import describe
from quadrants._storage import copying, pytorch

_HOST = (dlpack.CPU, 0)  # A DLPack device: its type and its number.
_GPUS = {Arch.cuda: (dlpack.CUDA, 0), Arch.vulkan: (dlpack.VULKAN, 0)}

_CannotShare = also(QuadrantsRuntimeError, BufferError, ValueError)


class InteropMethods:
    """A mixin that gives storage and tensors their methods for other libraries. A subclass defines the first three."""

    def _logical_view(self) -> Array | None:
        """Returns a view of the contents in logical order, or None if strides cannot express one."""
        raise NotImplementedError

    def _values(self, dtype: Any, copy: bool | None) -> NDArray[Any]:
        """Returns the contents in logical order, on the host. `copy` has the meaning that it has in `np.asarray`."""
        raise NotImplementedError

    def from_numpy(self, arr: NDArray[Any]) -> None:
        raise NotImplementedError

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        return self._values(dtype, copy)

    def __dlpack_device__(self) -> tuple[int, int]:
        # A wrapped NumPy array stays on the host, whatever the backend.
        if isinstance(self._logical_view(), np.ndarray):
            return _HOST
        return _GPUS.get(_session.current().config.arch, _HOST)

    def __dlpack__(
        self, *, stream: Any = None, max_version: Any = None, dl_device: Any = None, copy: bool | None = None
    ) -> Any:
        view, device = self._logical_view(), self.__dlpack_device__()
        wanted = tuple(dl_device or device)
        if wanted == _HOST:
            if copy is False and not isinstance(view, np.ndarray):
                raise _CannotShare(f"Only a copy can be given on the host: {_why_no_view(view) or 'it is on the GPU'}.")
            if view is None and copy is None and dl_device is None:
                raise _CannotShare(f"DLPack cannot describe this: {_why_no_view(view)}. Use to_numpy().")
            return dlpack.make_capsule(self._values(None, copy), _HOST, max_version)
        reason = _why_no_view(view)
        if not reason and (copy or wanted != device):
            reason = "it cannot be copied to a GPU"
        if reason:
            raise _CannotShare(f"DLPack cannot describe this: {reason}. Use to_numpy().")
        assert isinstance(view, DeviceArray)
        _session.current().device.lend(view.memory, stream)
        return dlpack.make_capsule(as_if_on_host(view), device, max_version)

    def to_dlpack(self, versioned: bool = False) -> Any:
        """Returns a DLPack capsule that shares the memory and keeps it alive. `versioned` asks for DLPack 1.0."""
        return self.__dlpack__(max_version=(1, 0) if versioned else None)

    def to_torch(self, device: Any = None, *, copy: bool | None = True) -> Any:
        """Returns the contents as a PyTorch tensor: a copy on `device`, which is by default the CPU.

        `copy=False` asks for a view of the memory, and `copy=None` gives a view where there can be one.
        """
        import torch

        array = self._logical_view()
        if reason := _why_no_view(array):
            if copy is False:
                raise _CannotShare(f"to_torch(copy=False) cannot give a view: {reason}.")
            return torch.from_numpy(self._values(None, True)).to(device or "cpu")
        if isinstance(array, DeviceArray) and copy is not False and not torch.cuda.is_available():
            # A PyTorch without CUDA cannot view the memory.
            return torch.from_numpy(self._values(None, True)).to(device or "cpu")
        view = torch.from_dlpack(self)
        target = torch.device(device or ("cpu" if copy else view.device))
        if not copy and target.type == view.device.type and target.index in (None, view.device.index or 0):
            return view
        if copy is False:
            raise _CannotShare(f"to_torch(copy=False) cannot move the data from {view.device} to {target}.")
        if isinstance(array, np.ndarray) and array.size >= copying.LEAST_REARRANGED and target.type == "cpu":
            # PyTorch is as slow as NumPy along a short axis. Its `numpy()` would keep the tensor from being resized.
            made = torch.empty(view.shape, dtype=view.dtype, device=target)
            copying.copy(dlpack.borrow_on_host(made), array)
            return made
        made = view.to(target, copy=True, memory_format=torch.contiguous_format)
        if isinstance(array, DeviceArray):  # The copy is only queued, and a later launch must not overtake it.
            _session.current().device.follow(torch.cuda.current_stream(0).cuda_stream)
        return made

    def from_torch(self, arr: Any) -> None:
        """Copies in a PyTorch tensor of the same shape, converting its dtype."""
        self.from_numpy(numpy_of_tensor(arr))


def numpy_of_tensor(tensor: Any) -> NDArray[Any]:
    """Checks the argument of `from_torch`, and returns its values as a NumPy array."""
    if not pytorch.is_tensor(tensor):
        raise TypeError(f"from_torch needs a PyTorch tensor, not {describe(tensor)}.")
    advice = _missing_dtypes.for_array(tensor.dtype)
    if advice and not tensor.is_complex():  # NumPy lacks these dtypes too, but an f32 holds their values.
        with contextlib.suppress(NotImplementedError, RuntimeError):
            tensor, advice = tensor.dequantize() if tensor.is_quantized else tensor.float(), ""
    if advice:
        raise TypeError(f"from_torch needs bools, integers or floats, not {tensor.dtype}.{advice}")
    return tensor.numpy(force=True)  # type: ignore[no-any-return]


def _why_no_view(view: Array | None) -> str | None:
    """Returns the reason why another library cannot share a `_logical_view`, or None if it can."""
    if view is None:
        return "strides cannot express its layout"
    if isinstance(view, DeviceArray) and _session.current().config.arch is not Arch.cuda:
        return "other libraries cannot reach Vulkan's memory"
    return None
