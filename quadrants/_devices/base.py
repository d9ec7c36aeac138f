"""The interface between the runtime and a device, and the functions that encode arguments and decode replies.

A backend is a module `quadrants._devices.<name>` with two functions. `open_device(config)` returns a `Device` or raises
`DeviceUnavailable`. `offline_target()` returns a `Target`, and needs neither hardware nor a driver. Each `qd.init`
calls `open_device`, which may return the same device again, so a device can outlive `qd.reset()`.
"""

import ctypes
import struct
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from quadrants import _hooks
from quadrants._devices.cache import DiskCache
from quadrants._devices.streams import DeviceEvent, DeviceStream
from quadrants._errors import QuadrantsAssertionError, locate
from quadrants_codegen.abi import DETAILS, Contiguity, Variant
from quadrants_codegen.ir.attributes import Buffer
from quadrants_codegen.ir.nodes import Kernel
from quadrants_codegen.ir.types import ALL
from quadrants_codegen.module import Module
from quadrants_codegen.target import Target


class DeviceUnavailable(Exception):
    """A backend cannot run on this machine. The message says why, and what to install."""


class Memory(ABC):
    """A range of bytes on a GPU, which is freed with the last reference. Reads and writes are ordered with launches."""

    address: int
    nbytes: int

    @abstractmethod
    def read(self, offset: int, nbytes: int) -> NDArray[np.uint8]: ...

    @abstractmethod
    def write(self, offset: int, data: NDArray[np.uint8]) -> None: ...


class BorrowedMemory(Memory):
    """GPU memory that belongs to another library. A launch that uses it must be ordered with that library's work."""

    is_writeable: bool


@dataclass(frozen=True)
class DeviceArray:
    """A strided view of GPU memory, described as NumPy would: offset and strides are in bytes."""

    memory: Memory
    offset: int
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    strides: tuple[int, ...]


# Arrays reach a device aligned, in native byte order, and with strides that are whole elements.
Array = NDArray[Any] | DeviceArray


def address_of(array: Array) -> int:
    """Returns the address of an array's first element."""
    if isinstance(array, DeviceArray):
        return array.memory.address + array.offset
    # NumPy's ABI puts the address just after the object's header. Asking NumPy for it takes ten times as long.
    return ctypes.c_size_t.from_address(id(array) + object.__basicsize__).value


def byte_span(array: Array) -> tuple[int, int]:
    """Returns the offsets at which the bytes of an array begin and end, relative to its first element."""
    if isinstance(array, np.ndarray) and array.flags.forc:
        return 0, array.nbytes
    if 0 in array.shape:
        return 0, 0
    reaches = [(extent - 1) * stride for extent, stride in zip(array.shape, array.strides)]
    return sum(r for r in reaches if r < 0), sum(r for r in reaches if r > 0) + array.dtype.itemsize


def contiguity_of(array: Array) -> Contiguity:
    """Returns whether an array is contiguous in row-major order, has only a last stride of one element, or neither.

    The stride of an axis whose extent is 1 does not count, since no index is ever multiplied by it.
    """
    if (isinstance(array, np.ndarray) and array.flags.c_contiguous) or 0 in array.shape:
        return Contiguity.CONTIGUOUS
    expected = array.dtype.itemsize
    for axis, (extent, stride) in enumerate(zip(reversed(array.shape), reversed(array.strides))):
        if extent != 1 and stride != expected:
            # The axes are counted from the last here, so a mismatch after axis 0 means that the last stride was right.
            return Contiguity.UNIT_STRIDE if axis else Contiguity.ANY
        expected *= extent
    return Contiguity.CONTIGUOUS


def may_overlap_itself(array: Array) -> bool:
    """Returns whether two indices may name the same bytes, as in a broadcast array.

    The test is conservative: each stride must step over all that the axes with smaller strides span.
    """
    reach = array.dtype.itemsize
    for stride, extent in sorted((abs(s), e) for s, e in zip(array.strides, array.shape) if e > 1):
        if stride < reach:
            return True
        reach += stride * (extent - 1)
    return False


# A launch stub that is written in Python. It takes the argument pack and the arrays, and returns the reply, as
# `Program.launch` does. Of the words in `abi.HEAD`, it may rely only on the seed.
PythonLaunchStub = Callable[[bytes, list[Array]], bytes]

# A native launch stub returns this if it has done nothing, and leaves the launch to its fallback.
DECLINED = 1


class NativeLaunchStub(NamedTuple):
    """A launch stub in native code, with what the native executor needs in order to call it.

    `function` is the address of `int32 function(uint64 *argument_pack, int64 tensors)`, which runs a program. Any
    thread may call it, with the GIL held, and with `scratch_bytes` of scratch memory on the host whose reply is zeroed.
    The function returns 0, `DECLINED`, or -1 with an exception set. `tensors` counts the arrays that are PyTorch
    tensors on a GPU, so the CPU's function omits that parameter.
    """

    function: int
    scratch_bytes: int
    host: object  # The identity of this object is the argument pack's "host" word.
    program: int  # The argument pack's "program" word.
    # On a GPU, this stub serves a launch that has an array on the host or from a library other than PyTorch. It also
    # serves a launch for which `function` has returned `DECLINED`.
    fallback: PythonLaunchStub | None = None


# The device's part of a native launch. It is given the finished argument pack, and starts the program's tasks.
LaunchStub = NativeLaunchStub | PythonLaunchStub


# A launch whose first arrays are already bound. It takes the scalars, the remaining arrays and the seed.
PartialLaunch = Callable[[Sequence[int], Sequence[Array], int], bytes]


class Program(ABC):
    """Compiled code that is loaded on a device.

    Kernels whose IR is equal may share one program. So a program holds no messages, and each method is given the module
    of the kernel that is being launched.
    """

    @abstractmethod
    def launch(self, module: Module, scalars: Sequence[int], arrays: Sequence[Array], seed: int) -> bytes:
        """Runs the kernel on the bits of its scalars and an array for each buffer. Prints go to `sys.stdout`.

        Returns the reply that the module's interface describes. It may return b"" before the kernel has run, if nothing
        has to come back: no result, failure, print or host array. Any thread may call this.
        """

    def partial(self, module: Module, first: Sequence[Array]) -> PartialLaunch:
        """Returns `launch` with the arrays of the first buffers bound. A device may encode those arrays in advance."""
        return lambda scalars, more, seed: self.launch(module, scalars, [*first, *more], seed)

    def launch_stub(self, module: Module) -> LaunchStub:
        """Returns the launch stub, which is valid for as long as this program lives.

        This is called only if the device has set `has_launch_stubs`.
        """
        raise NotImplementedError


ProgramSource = Callable[[Module, Variant], Program]


class Device(ABC):
    """A processor that owns memory and runs programs. The default methods suit a device that runs on the host."""

    description: str
    target: Target
    uses_host_memory = False  # Whether storage is NumPy arrays, so that `allocate` is never called.
    has_launch_stubs = False  # Whether launches may use the native executor.
    overlaps_streams = False  # Whether launches on two created streams may run at the same time.
    dlpack_device = 0  # DLPack's device type for the memory that native launch stubs can use, or 0.
    clock_hz: float | None = None  # The rate of `ops.CLOCK`, if it is known.

    @abstractmethod
    def programs(self, cache: DiskCache) -> ProgramSource:
        """Returns the function that compiles or loads the program for a module and a variant, during one session."""

    def allocate(self, nbytes: int) -> Memory:
        """Returns zeroed memory, padded to a multiple of 8 bytes, or raises `MemoryError`."""
        raise NotImplementedError

    def adopt(self, foreign: object) -> DeviceArray | None:
        """Returns a view of another library's array on this device, or None if `foreign` is not such an array."""
        return None

    def sync(self) -> None:  # noqa: B027
        """Waits for every launch so far, on every stream."""

    def lend(self, memory: Memory, stream: int | None) -> None:
        """Orders every launch so far before another library's use of `memory`.

        `stream` is that library's stream, as `__dlpack__` takes it.
        """
        self.sync()

    def follow(self, stream: int) -> None:  # noqa: B027
        """Orders every later launch after the work that another library's stream holds now."""

    def create_stream(self, handle: int | None = None) -> DeviceStream:
        """Returns a new stream, or with a `handle`, a wrapper of another library's stream."""
        return DeviceStream(self.sync, handle or 0)

    def create_event(self, handle: int | None = None) -> DeviceEvent:
        """Returns a new event, or with a `handle`, a wrapper of another library's event."""
        return DeviceEvent(self.sync, handle or 0)

    def trim(self) -> None:  # noqa: B027
        """Gives back to the system the memory that has been freed and kept for later allocations."""


def argument_pack(kernel: Kernel, head: Sequence[int], scalars: Sequence[int], arrays: Sequence[Array]) -> list[int]:
    """Returns the argument pack that `abi.Interface` describes. `head` has a word for each entry of `abi.HEAD`."""
    return [*head, *scalars, *buffer_words(kernel.buffers, arrays)]


def buffer_words(buffers: Sequence[Buffer], arrays: Sequence[Array]) -> list[int]:
    """Returns the arrays' words of the argument pack. A buffer whose shape is compiled in has only its address."""
    words: list[int] = []
    for buffer, array in zip(buffers, arrays):
        words += array_words(array) if buffer.is_dynamic else [address_of(array)]
    return words


def array_words(array: Array) -> list[int]:
    """Returns the words that describe an array: its address, its extents, and its strides in elements."""
    itemsize = array.dtype.itemsize
    # Words are unsigned, so a negative stride wraps round.
    return [address_of(array), *array.shape, *[stride // itemsize % 2**64 for stride in array.strides]]


def pack_words(words: Sequence[int]) -> bytes:
    return struct.pack(f"={len(words)}Q", *words)


def give_warnings(module: Module, reply: bytes | bytearray) -> None:
    """Issues each of the kernel's warnings whose flag is set in `reply`, unless it has been issued before."""
    if warnings := module.kernel.warnings:
        flags = np.frombuffer(reply, np.uint32, warnings.flags.cells, module.interface.reply.offsets[warnings.flags])
        for number in flags.nonzero()[0].tolist():
            if number not in warnings.given:
                warnings.given.add(number)
                message = warnings.messages[number]
                _hooks.warn_at(message.position, message.render(()), RuntimeWarning)


def read_reply(module: Module, reply: bytes) -> list[Any]:
    """Returns the kernel's results as Python numbers, or raises the failure that `reply` reports."""
    give_warnings(module, reply)  # Warnings come first, since an overflow may be why an index is out of bounds.
    offsets = module.interface.reply.offsets
    # The reply begins with `abi.STATUS`, which is 0, or the number of the failure's message plus one.
    if module.interface.may_fail and (status := struct.unpack_from("=I", reply)[0]):
        message = module.message(status - 1)
        details = struct.unpack_from(f"={DETAILS.cells}Q", reply, offsets[DETAILS])
        raise QuadrantsAssertionError(locate(message.position, message.render(details)))
    return [_READERS[cell.type](reply, offsets[cell])[0] for cell in module.kernel.results]


# For each type, the function that reads one value from a reply. The letters are `struct`'s, in the order of `ALL`.
_READERS = {type: struct.Struct(f"={letter}").unpack_from for type, letter in zip(ALL, "BbBhHiIqQefd")}
