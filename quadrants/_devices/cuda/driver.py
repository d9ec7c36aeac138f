"""Checked calls to the CUDA driver, in the primary context of the first device."""

import contextlib
import functools
import os
import threading
import weakref
from collections import deque
from collections.abc import Callable
from typing import Any, NoReturn

from cuda.bindings import driver as cu

from quadrants._devices.base import DeviceUnavailable
from quadrants._devices.cuda.records import SIGNATURES, Functions
from quadrants._devices.gpu import AFTER_A_FAULT
from quadrants._errors import QuadrantsRuntimeError
from quadrants_codegen.cuda.target import OLDEST_CAPABILITY

# The legacy default stream, which PyTorch and CuPy also use unless told otherwise: our work is ordered with theirs.
STREAM = 1
DEFAULT_STREAMS = (0, STREAM)  # PyTorch knows the default stream as 0.

_OLDEST_DRIVER = 12010  # This is the first driver that reads PTX 8.1, which allows more than 4 KiB of parameters.
# After one of these errors, every call fails until the process ends.
_FAULTS = (
    *("ILLEGAL_ADDRESS", "MISALIGNED_ADDRESS", "INVALID_ADDRESS_SPACE", "LAUNCH_FAILED", "LAUNCH_TIMEOUT"),
    *("ILLEGAL_INSTRUCTION", "HARDWARE_STACK_ERROR", "INVALID_PC"),
)
_FORKED = (
    "CUDA cannot be used in a process that was forked after it had started. "
    "Use `multiprocessing.get_context('spawn')`, or fork before `qd.init`."
)


def checked(name: str, *arguments: Any) -> Any:
    """Calls the driver's function `name`, and returns its result, or None if it has none. Raises if the call fails."""
    status, *results = getattr(cu, name)(*arguments)
    if status == cu.CUresult.CUDA_SUCCESS:
        return results[0] if results else None
    raise _error(name, status)


def _error(name: str, status: Any) -> Exception:
    text = cu.cuGetErrorString(status)[1] or b"unknown error"
    error = MemoryError if status == cu.CUresult.CUDA_ERROR_OUT_OF_MEMORY else QuadrantsRuntimeError
    advice = f". {AFTER_A_FAULT}" if status.name.removeprefix("CUDA_ERROR_") in _FAULTS else ""
    return error(f"{name} failed with {status.name}: {text.decode(errors='replace')}{advice}")


class CudaContext:
    """The primary context of the first GPU. Calling it with a function's name calls that function of the driver.

    The context is current only during a call, so any thread may call, and other libraries find their context unchanged.
    """

    _process: int | None = None  # The id of the process in which CUDA has started.

    def __init__(self) -> None:
        if CudaContext._process not in (None, os.getpid()):
            raise DeviceUnavailable(_FORKED)
        try:
            checked("cuInit", 0)
            version, self.device = checked("cuDriverGetVersion"), checked("cuDeviceGet", 0)
            self.name: str = checked("cuDeviceGetName", 256, self.device).partition(b"\0")[0].decode(errors="replace")
            self.total_bytes: int = checked("cuDeviceTotalMem", self.device)
            self.capability = 10 * self.attribute("COMPUTE_CAPABILITY_MAJOR")
            self.capability += self.attribute("COMPUTE_CAPABILITY_MINOR")
            self.version = f"{version // 1000}.{version % 1000 // 10}"
            if version < _OLDEST_DRIVER:
                raise DeviceUnavailable(f"the NVIDIA driver is for CUDA {self.version}. Install one for 12.1 or later.")
            if self.capability < OLDEST_CAPABILITY:
                raise DeviceUnavailable(
                    f"{self.name} has compute capability {self.capability / 10}, and {OLDEST_CAPABILITY / 10} "
                    "is needed. Try qd.vulkan."
                )
            self._context = checked("cuDevicePrimaryCtxRetain", self.device)
        except (QuadrantsRuntimeError, MemoryError) as error:
            raise DeviceUnavailable(f"the NVIDIA driver found no usable GPU: {error}") from None
        except RuntimeError:  # The bindings raise this if there is no driver library to load.
            raise DeviceUnavailable("there is no NVIDIA driver. Install one for CUDA 12.1 or later.") from None
        CudaContext._process = os.getpid()
        self.handle = int(self._context)
        self._has_streams = False  # Whether any stream besides the default one has been created.
        # The handles that await release, each with the name of the driver's function that releases it.
        self._retired: deque[tuple[str, Any]] = deque()
        self._retired_lock = threading.Lock()

    def attribute(self, name: str) -> int:
        attribute = getattr(cu.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(checked("cuDeviceGetAttribute", attribute, self.device))

    def __call__(self, name: str, *arguments: Any) -> Any:
        if os.getpid() != self._process:
            raise QuadrantsRuntimeError(_FORKED)
        checked("cuCtxPushCurrent", self._context)
        try:
            return checked(name, *arguments)
        finally:
            checked("cuCtxPopCurrent")

    def sync(self) -> None:
        """Waits for all our streams, and then releases the handles that `retire_with` had queued before the wait."""
        with self._retired_lock:
            retired = [self._retired.popleft() for _ in range(len(self._retired))]
        # The driver makes the default stream wait for the others only when it gets work, so it is given an event.
        if self._has_streams:
            self.order(STREAM, STREAM)
        self("cuStreamSynchronize", STREAM)
        for name, handle in retired:
            self(name, handle)

    def collect(self) -> None:
        """Releases the handles that `retire_with` has queued, if there are any. That needs a wait for the GPU."""
        if self._retired:
            self.sync()

    def retire_with(self, owner: object, name: str, handle: Any) -> None:
        """Calls the driver's function `name` on `handle` once `owner` is gone and no queued work can use the handle."""
        weakref.finalize(owner, self._retired.append, (name, handle)).atexit = False

    def release_with(self, owner: object, release: Callable[..., object], *arguments: Any) -> None:
        """Calls `release` as soon as `owner` is gone. This suits resources that the driver keeps while in use."""
        weakref.finalize(owner, _quietly, release, *arguments).atexit = False

    def new_event(self) -> int:
        return int(self("cuEventCreate", int(cu.CUevent_flags.CU_EVENT_DISABLE_TIMING)))

    def new_stream(self, flags: int) -> int:
        self._has_streams = True
        return int(self("cuStreamCreate", flags))

    def destroy_stream(self, stream: int) -> None:
        self.order(stream, STREAM)  # Once the stream is destroyed, nothing could wait for its remaining work.
        self("cuStreamDestroy", stream)

    def order(self, earlier: int, later: int) -> None:
        """Makes all future work of the stream `later` wait for the work that the stream `earlier` holds now."""
        event = self.new_event()
        try:
            self("cuEventRecord", event, earlier)
            self("cuStreamWaitEvent", later, event, 0)
        finally:
            self("cuEventDestroy", event)

    @functools.cached_property
    def functions(self) -> Functions:
        """The addresses of the driver's functions that the native launch stub calls.

        Asking for a fixed version selects the form of each function that `SIGNATURES` describes.
        """
        flags = int(cu.CUdriverProcAddress_flags.CU_GET_PROC_ADDRESS_LEGACY_STREAM)
        found = {name: int(checked("cuGetProcAddress", name.encode(), _OLDEST_DRIVER, flags)) for name in SIGNATURES}
        if missing := [name for name, address in found.items() if not address]:
            raise QuadrantsRuntimeError(f"the NVIDIA driver lacks {', '.join(missing)}")
        return Functions(**found)

    def fail(self, name: str, status: int) -> NoReturn:
        """Raises the error for a call that the native launch stub has made."""
        if os.getpid() != self._process:
            raise QuadrantsRuntimeError(_FORKED)
        raise _error(name, cu.CUresult(status))


def _quietly(release: Callable[..., object], *arguments: Any) -> None:
    # A release fails only if the context is lost, with all that it held. The next call that has a caller reports that.
    with contextlib.suppress(QuadrantsRuntimeError):
        release(*arguments)
