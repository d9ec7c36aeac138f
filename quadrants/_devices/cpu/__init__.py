"""`qd.cpu`: kernels compiled by LLVM for this machine, and run on a pool of native threads."""

import ctypes
import functools
import marshal
import sys
import threading
from collections.abc import Callable, Sequence
from typing import NamedTuple

from quadrants._config import Config
from quadrants._devices import dlpack
from quadrants._devices.base import Array, Device, NativeLaunchStub, PartialLaunch, Program, buffer_words, pack_words
from quadrants._devices.cache import DiskCache
from quadrants._devices.cpu import jit
from quadrants._devices.cpu.pool import Pool
from quadrants._devices.cpu.pool.tables import ProgramTables
from quadrants._devices.programs import MARSHAL_VERSION, Build, CompilingDevice
from quadrants_codegen.cpu.conventions import ENTRY
from quadrants_codegen.cpu.processor import Processor
from quadrants_codegen.cpu.target import CpuTarget
from quadrants_codegen.ir.attributes import Word
from quadrants_codegen.module import Module
from quadrants_codegen.target import Code, Target

_Launch = ctypes.PYFUNCTYPE(ctypes.c_int32, ctypes.c_char_p)


class _LoadedCode(NamedTuple):
    """The machine code of one task, in this process."""

    library: jit.Library
    function: int
    plainly_updated: list[int]  # The numbers of the task's words that hold the addresses of those arrays.


class CpuProgram(Program):
    """A kernel's loaded tasks. The pool's `qd_launch` runs them, and releases the GIL meanwhile."""

    def __init__(self, module: Module, build: Build, pool: Pool) -> None:
        self._entry, self._build = pool.symbols["qd_launch"], build
        self._launch = _Launch(self._entry)
        entries, words = build.manifest.tasks, module.interface.words
        scheduled = [number for number, entry in enumerate(entries) if not entry.is_called]
        self._tasks = dict(zip(scheduled, build.load(module, scheduled)))
        plain = {
            entries[n].word_sources[word][0] for n, task in self._tasks.items() for word in task.code.plainly_updated
        }
        # A task that is called runs in one thread, so all its atomics will be plain updates.
        updated = (module.kernel.buffers[number] for entry in entries if entry.is_called for number in entry.updated)
        plain.update(words[Word("address", buffer)] for buffer in updated)
        self.tables = ProgramTables(module, build, plain)
        self._scratch = ctypes.c_uint64 * (self.tables.scratch_bytes // 8)
        for number, task in self._tasks.items():
            self.tables.set_function(number, task.code.function)

    def _host(self, module: Module) -> Callable[[bytes], None]:
        """Returns the function that a running launch calls with a record of 64-bit words.

        The first word is either the number of a `print`'s message, which its fields follow, or the complement of the
        number of a task that must be loaded.
        """

        def serve(record: bytes) -> None:
            number, *fields = memoryview(record).cast("Q")
            if number >> 63:
                module.run(lambda: self._load(module, ~number % 2**64))
            else:
                sys.stdout.write(module.message(number).render(fields))

        return serve

    def _load(self, module: Module, number: int) -> None:
        """Compiles and loads a task that is being called for the first time."""
        if number not in self._tasks:  # Another thread may have been first.
            (self._tasks[number],) = self._build.load(module, [number])
        self.tables.set_function(number, self._tasks[number].code.function)

    def launch(self, module: Module, scalars: Sequence[int], arrays: Sequence[Array], seed: int) -> bytes:
        return self.partial(module, ())(scalars, arrays, seed)

    def partial(self, module: Module, first: Sequence[Array]) -> PartialLaunch:
        buffers, host, reply_bytes = module.kernel.buffers, self._host(module), module.interface.reply.size
        given, later = pack_words(buffer_words(buffers, first)), buffers[len(first) :]
        has_reply = module.interface.may_fail or bool(module.kernel.results)

        def launch(scalars: Sequence[int], more: Sequence[Array], seed: int) -> bytes:
            scratch = self._scratch()
            block = pack_words((ctypes.addressof(scratch), id(host), seed, self.tables.address, *scalars)) + given
            self._launch(block + pack_words(buffer_words(later, more)) if more else block)
            return ctypes.string_at(scratch, reply_bytes) if has_reply else b""

        return launch

    def launch_stub(self, module: Module) -> NativeLaunchStub:
        return NativeLaunchStub(self._entry, self.tables.scratch_bytes, self._host(module), self.tables.address)


class CpuDevice(CompilingDevice):
    """This machine's processor. There is one device, with one pool, for the life of the process."""

    uses_host_memory = has_launch_stubs = True
    dlpack_device = dlpack.CPU

    def __init__(self, processor: Processor, cache: DiskCache) -> None:
        self.processor, self.target, self.pool = processor, CpuTarget(processor), Pool(processor, cache)
        self.description = f"{processor.name}, with vectors of {processor.vector_bits} bits"

    @functools.cached_property
    def identity(self) -> str:
        return jit.identity(self.processor)

    def compile(self, code: Code) -> bytes:
        """Returns a task's object file, and the words that hold the addresses of its plainly updated arrays."""
        plain = sorted(code.lowering.words[Word("address", buffer)] for buffer in code.lowering.plainly_updated)
        return marshal.dumps((jit.compile(code.text, self.processor), plain), MARSHAL_VERSION)

    def load(self, compiled: bytes) -> _LoadedCode:
        return _load(compiled, self.pool)

    def link(self, module: Module, build: Build) -> CpuProgram:
        return CpuProgram(module, build, self.pool)


# LLVM never gives back all the memory of a library, so one that returns after `qd.init` is not linked again.
@functools.lru_cache(maxsize=128)
def _load(compiled: bytes, pool: Pool) -> _LoadedCode:
    binary, plainly_updated = marshal.loads(compiled)
    library = jit.link(binary, [ENTRY], pool.symbols, has_variables=False)
    return _LoadedCode(library, library[ENTRY], plainly_updated)


_devices: dict[Processor, CpuDevice] = {}
_opening = threading.Lock()


def open_device(config: Config) -> Device:
    with _opening:
        if (processor := jit.host()) not in _devices:
            _devices[processor] = CpuDevice(processor, DiskCache.for_config(config))
    _devices[processor].pool.limit_threads(config.cpu_max_num_threads)
    return _devices[processor]


def offline_target() -> Target:
    return CpuTarget(jit.host())
