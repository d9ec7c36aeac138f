"""What the runtime needs from a device.

A backend is a module `quadrants._devices.<name>` with two functions: `open_device(config) -> Device`, which raises
`DeviceUnavailable`, and `offline_target() -> Target`, which needs neither hardware nor a driver. Devices outlive
`qd.reset()`: the runtime opens each once for a process, unless `open_device` wants otherwise.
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
    """Says why a backend cannot run here, and what to install."""


class Memory(ABC):
    """Bytes on a GPU, freed with the last reference. Reads and writes are ordered with launches."""

    address: int
    nbytes: int

    @abstractmethod
    def read(self, offset: int, nbytes: int) -> NDArray[np.uint8]: ...

    @abstractmethod
    def write(self, offset: int, data: NDArray[np.uint8]) -> None: ...


class BorrowedMemory(Memory):
    """Another library's memory. A launch that uses it must be ordered with that library's work."""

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
    if isinstance(array, DeviceArray):
        return array.memory.address + array.offset
    # NumPy's ABI puts it just after the object's header. Asking NumPy takes ten times as long.
    return ctypes.c_size_t.from_address(id(array) + object.__basicsize__).value


def byte_span(array: Array) -> tuple[int, int]:
    """Where the bytes of an array begin and end, relative to its first element."""
    if isinstance(array, np.ndarray) and array.flags.forc:
        return 0, array.nbytes
    if 0 in array.shape:
        return 0, 0
    reaches = [(extent - 1) * stride for extent, stride in zip(array.shape, array.strides)]
    return sum(r for r in reaches if r < 0), sum(r for r in reaches if r > 0) + array.dtype.itemsize


def contiguity_of(array: Array) -> Contiguity:
    if (isinstance(array, np.ndarray) and array.flags.c_contiguous) or 0 in array.shape:
        return Contiguity.CONTIGUOUS
    expected = array.dtype.itemsize
    for axis, (extent, stride) in enumerate(zip(reversed(array.shape), reversed(array.strides))):
        if extent != 1 and stride != expected:
            return Contiguity.UNIT_STRIDE if axis else Contiguity.ANY
        expected *= extent
    return Contiguity.CONTIGUOUS


def may_overlap_itself(array: Array) -> bool:
    reach = array.dtype.itemsize
    for stride, extent in sorted((abs(s), e) for s, e in zip(array.strides, array.shape) if e > 1):
        if stride < reach:
            return True
        reach += stride * (extent - 1)
    return False


# Takes the argument pack and the arrays, and returns what `Program.launch` does. Of the block's head, it is given the
# seed only.
PythonLaunchStub = Callable[[bytes, list[Array]], bytes]

DECLINED = 1


class NativeLaunchStub(NamedTuple):
    """`function` is the address of `int32 function(uint64 *argument_pack, int64 tensors)`, which runs a program.

    Any thread may call it, with the GIL held, and with scratch memory on the host whose reply is zeroed. It returns 0,
    or -1 with an exception set. `tensors` counts the arrays that are PyTorch's and on a GPU, so the CPU omits it.
    """

    function: int
    scratch_bytes: int
    host: object  # Its identity is the block's "host" word.
    program: int  # The block's "program" word.
    # On a GPU, this serves a launch that has an array on the host or one from a library other than PyTorch, and a
    # launch for which `function` has done nothing and returned `DECLINED`.
    fallback: PythonLaunchStub | None = None


# The device's part of a native launch. It is given the finished argument pack, and starts the program's tasks.
LaunchStub = NativeLaunchStub | PythonLaunchStub


PartialLaunch = Callable[[Sequence[int], Sequence[Array], int], bytes]  # Takes the scalars, more arrays and the seed.


class Program(ABC):
    """Compiled code, loaded on a device. It is shared by all kernels whose IR is equal, so it holds no messages."""

    @abstractmethod
    def launch(self, module: Module, scalars: Sequence[int], arrays: Sequence[Array], seed: int) -> bytes:
        """Runs the kernel on its scalars' bits and an array for each buffer, and writes its prints to `sys.stdout`.

        Returns the reply that the module's interface describes. It may return b"" before the kernel has run, if
        nothing has to come back: no result, failure, print or host array. Any thread may call this.
        """

    def partial(self, module: Module, first: Sequence[Array]) -> PartialLaunch:
        """`launch`, with the arrays of the first buffers given once. A device may prepare their words."""
        return lambda scalars, more, seed: self.launch(module, scalars, [*first, *more], seed)

    def launch_stub(self, module: Module) -> LaunchStub:
        """It is valid for as long as this program lives. Only a device that `has_launch_stubs` is asked for it."""
        raise NotImplementedError


ProgramSource = Callable[[Module, Variant], Program]


class Device(ABC):
    description: str
    target: Target
    uses_host_memory = False  # If so, storage is NumPy arrays, and `allocate` is never called.
    has_launch_stubs = False  # If so, launches may take the native executor.
    overlaps_streams = False  # If so, launches on two created streams may run at the same time.
    dlpack_device = 0  # If it has native stubs, DLPack's number for the memory that they can use.
    clock_hz: float | None = None  # The rate of `ops.CLOCK`, if it is known.

    @abstractmethod
    def programs(self, cache: DiskCache) -> ProgramSource:
        """What makes the programs of one session."""

    def allocate(self, nbytes: int) -> Memory:
        """Zeroed, and padded to a multiple of 8 bytes. Raises `MemoryError`."""
        raise NotImplementedError

    def adopt(self, foreign: object) -> DeviceArray | None:
        """Another library's array on this device, without a copy; None if `foreign` is no such thing."""
        return None

    def sync(self) -> None:  # noqa: B027
        """Waits for every launch so far, on every stream."""

    def lend(self, memory: Memory, stream: int | None) -> None:
        """Orders every launch so far before another library's use of `memory`. `stream` is as `__dlpack__` takes it."""
        self.sync()

    def follow(self, stream: int) -> None:  # noqa: B027
        """Orders every later launch after the work that another library's stream holds now."""

    def create_stream(self, handle: int | None = None) -> DeviceStream:
        """With a `handle`, it stands for that stream of another library. The same goes for an event."""
        return DeviceStream(self.sync, handle or 0)

    def create_event(self, handle: int | None = None) -> DeviceEvent:
        return DeviceEvent(self.sync, handle or 0)

    def trim(self) -> None:  # noqa: B027
        """Gives back to the system the memory that has been freed and kept for later allocations."""


def argument_pack(kernel: Kernel, head: Sequence[int], scalars: Sequence[int], arrays: Sequence[Array]) -> list[int]:
    """The words that `Layout` describes. `head` has one for each of `abi.HEAD`."""
    return [*head, *scalars, *buffer_words(kernel.buffers, arrays)]


def buffer_words(buffers: Sequence[Buffer], arrays: Sequence[Array]) -> list[int]:
    words: list[int] = []
    for buffer, array in zip(buffers, arrays):
        words += array_words(array) if buffer.is_dynamic else [address_of(array)]
    return words


def array_words(array: Array) -> list[int]:
    """Its address, its extents, and its strides in elements."""
    itemsize = array.dtype.itemsize
    return [address_of(array), *array.shape, *[stride // itemsize % 2**64 for stride in array.strides]]


def pack_words(words: Sequence[int]) -> bytes:
    return struct.pack(f"={len(words)}Q", *words)


def give_warnings(module: Module, reply: bytes | bytearray) -> None:
    """Gives each warning whose flag is set for the first time."""
    if warnings := module.kernel.warnings:
        flags = np.frombuffer(reply, np.uint32, warnings.flags.cells, module.interface.reply.offsets[warnings.flags])
        for number in flags.nonzero()[0].tolist():
            if number not in warnings.given:
                warnings.given.add(number)
                message = warnings.messages[number]
                _hooks.warn_at(message.position, message.render(()), RuntimeWarning)


def read_reply(module: Module, reply: bytes) -> list[Any]:
    """The results as Python numbers, or the kernel's failure as an exception."""
    give_warnings(module, reply)  # They come first, since an overflow may be why an index is out of bounds.
    offsets = module.interface.reply.offsets
    if module.interface.may_fail and (status := struct.unpack_from("=I", reply)[0]):
        message = module.message(status - 1)
        details = struct.unpack_from(f"={DETAILS.cells}Q", reply, offsets[DETAILS])
        raise QuadrantsAssertionError(locate(message.position, message.render(details)))
    return [_READERS[cell.type](reply, offsets[cell])[0] for cell in module.kernel.results]


_READERS = {type: struct.Struct(f"={letter}").unpack_from for type, letter in zip(ALL, "BbBhHiIqQefd")}
