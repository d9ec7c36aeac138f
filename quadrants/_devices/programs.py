"""Turns a module into a program: compiles those of its tasks that no cache has, and loads them.

The disk cache has two kinds of entry. A task's code is stored under the task's own IR and the variant of its own
arrays, so it survives changes to the rest of the kernel. A kernel's *manifest* lists its tasks and its schedule, so
that a warm start runs no pass.
"""

import hashlib
import marshal
import threading
import weakref
from abc import abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

from quadrants._devices.base import Device, Program, ProgramSource
from quadrants._devices.cache import DiskCache
from quadrants._devices.cores import usable_cores
from quadrants._devices.signals import uninterrupted
from quadrants._untracking import untrack
from quadrants_codegen.abi import Variant
from quadrants_codegen.ir.nodes import Property
from quadrants_codegen.ir.printer import to_text
from quadrants_codegen.ir.schedule import Repeat, Step
from quadrants_codegen.module import Module, Task
from quadrants_codegen.target import Code

_T = TypeVar("_T")

MARSHAL_VERSION = 4  # This is the newest format that every supported Python reads.
# A task gets a thread if its text has this many characters, which LLVM takes some tens of milliseconds to compile.
_LEAST_FOR_A_THREAD = 30_000
_KEPT_PROGRAMS = 1024  # A session keeps this many recent programs, besides those that its kernels hold.

# A step of a stored schedule is a task's number, or a loop. A loop is a pair of its steps and the offset in scratch
# memory of the flag that ends it.
StoredStep = int | tuple[list[Any], int]


class TaskEntry(NamedTuple):
    """What a manifest says about one task."""

    key: str  # The key of the task's code in the cache.
    word_sources: list[tuple[int, int]]  # See `Module.word_sources`.
    is_called: bool  # Whether other tasks call this task. Otherwise the schedule runs it.
    updated: list[int]  # The numbers of the kernel's buffers on which the task does atomics.


class Manifest(NamedTuple):
    """The schedule and the tasks of one variant of a kernel, as plain data that can be stored on disk."""

    steps: list[StoredStep]
    tasks: list[TaskEntry]
    scratch_bytes: int


@dataclass(eq=False, repr=False)
class LoadedTask:
    """A task's code on a device. This wrapper lets the session refer to the code weakly."""

    code: Any  # The result of `CompilingDevice.load`.


class CompilingDevice(Device):
    """A device that runs compiled tasks."""

    @property
    @abstractmethod
    def identity(self) -> str:
        """A text that names every property of the device and its tools on which the result of `compile` depends."""

    @abstractmethod
    def compile(self, code: Code) -> bytes:
        """Compiles a task's text to the bytes that are cached and given to `load`. Threads may call this at once."""

    @abstractmethod
    def load(self, compiled: bytes) -> Any:
        """Loads a task from the bytes that `compile` has returned, and returns the object that the device runs."""

    @abstractmethod
    def link(self, module: Module, build: "Build") -> Program:
        """Returns the program that runs the tasks of `build`. The device chooses when to have each task loaded."""

    def programs(self, cache: DiskCache) -> ProgramSource:
        return Programs(self, cache).program


class Programs:
    """The programs of one session. Kernels and tasks with equal IR share their code, also through the disk cache."""

    def __init__(self, device: CompilingDevice, cache: DiskCache) -> None:
        self.device, self.cache = device, cache
        self.tasks: weakref.WeakValueDictionary[str, LoadedTask] = weakref.WeakValueDictionary()
        self._programs: dict[tuple[str, str], Program] = {}

    def key(self, kind: str, variant: Variant, text: str) -> str:
        """Returns the cache's key for the "manifest" or the "task" whose IR is `text`."""
        whole = f"{kind} for {self.device.identity}\n{variant}\n{text}"
        return hashlib.sha256(whole.encode(errors="surrogatepass")).hexdigest()

    def program(self, module: Module, variant: Variant) -> Program:
        """Returns the program for a variant of a kernel: from memory, from the disk cache, or by compiling it."""
        key = self.key("manifest", variant, to_text(module.kernel, canonical=True))
        # The program is removed and inserted again, so that the least recently used one stays first.
        program = self._programs.pop((key, module.kernel.name), None)
        if program is None:
            steps, tasks, scratch_bytes = marshal.loads(self.cache.fetch(key, lambda: self._manifest(module, variant)))
            manifest = Manifest(steps, [TaskEntry(*task) for task in tasks], scratch_bytes)
            program = self.device.link(module, Build(self.device, self.cache, self.tasks, manifest, variant))
        self._programs[key, module.kernel.name] = program
        if len(self._programs) > _KEPT_PROGRAMS:
            del self._programs[next(iter(self._programs))]
        return program

    def _manifest(self, module: Module, variant: Variant) -> bytes:
        """Splits the kernel into tasks, and returns its manifest in the form that is stored on disk."""
        schedule = module.schedule
        untrack([task.kernel.body for task in schedule.tasks], owner=schedule)

        def stored(step: Step[int]) -> StoredStep:
            if isinstance(step, Repeat):
                return list(map(stored, step.steps)), schedule.scratch.offsets[step.until]
            return step

        def entry(task: Task) -> tuple[Any, ...]:
            key = self.key("task", module.variant_of(task, variant), task.text)
            updated = [number for number, buffer in enumerate(module.kernel.buffers) if buffer in task.effects.updated]
            return key, module.word_sources(task, variant), Property.FUNCTION in task.kernel.properties, updated

        manifest = list(map(stored, schedule.steps)), list(map(entry, schedule.tasks)), schedule.scratch.size
        return marshal.dumps(manifest, MARSHAL_VERSION)


@dataclass(eq=False, repr=False)
class Build:
    """The tasks of one variant of a kernel, which are compiled or loaded when a device asks for them.

    A build keeps no IR, so each method is given a module whose IR equals the one that the build was made for.
    """

    device: CompilingDevice
    cache: DiskCache
    loaded: weakref.WeakValueDictionary[str, LoadedTask]  # The loaded tasks of the whole session, by key.
    manifest: Manifest
    variant: Variant

    def load(self, module: Module, numbers: Sequence[int]) -> list[LoadedTask]:
        """Returns the tasks with these numbers. Each is already loaded, is read from the disk cache, or is compiled."""
        keys = [self.manifest.tasks[number].key for number in numbers]
        found = {key: task for key in keys if (task := self.loaded.get(key))}
        stored = {key: self.cache.read(key) for key in keys if key not in found}
        missing = {key: number for key, number in zip(keys, numbers) if key in stored and stored[key] is None}
        compiled = dict(zip(missing, self._compile(module, list(missing.values()))))
        for key, data in compiled.items():
            self.cache.write(key, data)
        for key, old in stored.items():
            found[key] = self.loaded[key] = LoadedTask(self.device.load(old or compiled[key]))
        return [found[key] for key in keys]

    def _compile(self, module: Module, numbers: list[int]) -> list[bytes]:
        """Compiles tasks. While this thread runs the passes on one task, other threads compile the earlier ones."""
        # This is a generator, so the passes run on a task only when the earlier ones have been handed out.
        codes = (module.lower(module.schedule.tasks[number], self.variant) for number in numbers)
        if len(numbers) <= 1:
            return list(map(self.device.compile, codes))
        return compile_on_threads(self.device.compile, codes, lambda code: len(code.text))


def compile_on_threads(compile: Callable[[_T], bytes], codes: Iterable[_T], size: Callable[[_T], int]) -> list[bytes]:
    """Returns `compile(code)` for each of `codes`, in order. Each large one is compiled on a thread of its own.

    `concurrent.futures` cannot serve, because a `fork` takes that module's lock before ours, which would deadlock.
    """
    if usable_cores() == 1 or not threading.main_thread().is_alive():
        return list(map(compile, codes))
    cores = threading.Semaphore(usable_cores())
    threads: list[threading.Thread] = []
    results: dict[int, bytes] = {}
    errors: list[Exception] = []

    def work(number: int, code: _T) -> None:
        try:
            results[number] = compile(code)
        except Exception as error:
            errors.append(error)
        finally:
            cores.release()

    try:
        for number, code in enumerate(codes):
            if size(code) < _LEAST_FOR_A_THREAD:
                results[number] = compile(code)
                continue
            cores.acquire()
            thread = threading.Thread(target=work, args=(number, code), name="quadrants-compiler")
            thread.start()
            threads.append(thread)
    finally:
        _join(threads)
    if errors:
        raise errors[0]
    return [results[number] for number in range(len(results))]


@uninterrupted
def _join(threads: list[threading.Thread]) -> None:
    """Waits for the threads, even after Ctrl-C.

    No thread may still be in LLVM once the caller has released the lock that a `fork` waits for.
    """
    for thread in threads:
        thread.join()
