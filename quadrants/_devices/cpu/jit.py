"""Drives LLVM: compiles its text to an object file, and loads an object file into this process."""

import ctypes
import functools
import itertools
import threading
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import llvmlite
import llvmlite.binding as llvm

from quadrants._devices.cpu import mappings
from quadrants._devices.signals import uninterrupted
from quadrants_codegen.cpu.conventions import FEW_PASSES, SCALAR_PASSES
from quadrants_codegen.cpu.processor import Processor

# LLVM takes more than linear time over a large function. Beyond the first size it runs few of its passes, and beyond
# the second it also generates code the quick way. Each is a number of lines and a number of basic blocks.
_LARGE, _HUGE = (20_000, 1500), (100_000, 4000)

_SHORT_PIPELINE = ("sroa", "simplify_cfg", "loop_rotate")
_SCALAR_PIPELINE = ("sroa", "simplify_cfg", "instruction_combine", "loop_rotate", "simplify_cfg")

_MARKER = "qd_constant"  # Every object file defines it, and so tells where its constants were loaded.

_library_numbers = itertools.count()
_idle_machines: dict[tuple[Processor, int], list[Any]] = {}
_starting = threading.Lock()


@functools.cache
@uninterrupted
def host() -> Processor:
    """Returns the processor of this machine."""
    try:
        features = llvm.get_host_cpu_features().flatten()
    except RuntimeError:  # Some systems do not say, and then the processor's name implies them.
        features = ""
    return Processor(llvm.get_process_triple(), llvm.get_host_cpu_name(), features)


def identity(processor: Processor | None = None) -> str:
    """Returns a text that names all that an object file depends on, apart from its source."""
    return f"{processor or host()}, llvmlite {llvmlite.__version__}"


@functools.cache
def _initialise() -> None:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    # CodeGenPrepare otherwise starts a function again after each change, which takes quadratic time.
    llvm.set_option("", "-cgpp-huge-func=1")
    # From the bottom up, the scheduler makes wide loops spill the values that they carry.
    llvm.set_option("", "-misched-prera-direction=topdown")
    if host().triple.startswith("x86_64"):  # LLVM would turn a `min` or a select of unpredictable data into a branch.
        llvm.set_option("", "-x86-cmov-converter=false")


def _new_machine(processor: Processor, level: int = 2) -> Any:
    _initialise()
    target = llvm.Target.from_triple(processor.triple)
    # Windows has only LLVM's older linker, which may load sections and imports more than 2 GiB apart.
    reloc, codemodel = ("default", "jitdefault") if "windows" in processor.triple else ("pic", "small")
    return target.create_target_machine(processor.name, processor.features, level, reloc=reloc, codemodel=codemodel)


@contextmanager
def _machine(processor: Processor, level: int) -> Iterator[Any]:
    """Lends a target machine to this thread. Machines are reused, since each is slow to make and to warm up."""
    idle = _idle_machines.setdefault((processor, level), [])
    try:
        machine = idle.pop()
    except IndexError:
        machine = _new_machine(processor, level)
    yield machine
    idle.append(machine)


def _unlocked(name: str) -> Any:
    """Returns one of llvmlite's C functions, without the lock that lets only one thread into LLVM.

    That is safe while each thread has a context and a target machine of its own.
    """
    return getattr(llvm.ffi.lib, f"LLVMPY_{name}")._cfn


@functools.cache
def _linker() -> Any:
    linker = llvm.create_lljit_compiler(_new_machine(host()), use_jit_link="windows" not in host().triple)
    linker._dispose = lambda: None  # Threads may be running its code when the interpreter ends.
    return linker


def _exceeds(text: str, size: tuple[int, int]) -> bool:
    """Returns whether any function of a module has more lines or more basic blocks than `size` allows."""
    return any(part.count("\n") > size[0] or part.count(":\n") > size[1] for part in text.split("\ndefine "))


def _parse(text: str, machine: Any, context: Any) -> Any:
    module = llvm.parse_assembly(text, context)
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    return module


def _pipeline(text: str) -> Sequence[str] | None:
    """Returns the names of the passes to run on a module, or None for LLVM's own `-O2`."""
    if _exceeds(text, _HUGE):
        return ("simplify_cfg",)
    if text.startswith(FEW_PASSES) or _exceeds(text, _LARGE):
        return _SHORT_PIPELINE
    return _SCALAR_PIPELINE if text.startswith(SCALAR_PASSES) else None


def _optimise(module: Any, text: str, machine: Any) -> None:
    module.verify()
    options = llvm.create_pipeline_tuning_options(speed_level=2)
    options.loop_vectorization = options.slp_vectorization = options.loop_unrolling = True
    with llvm.create_pass_builder(machine, options) as builder:
        if names := _pipeline(text):
            passes = llvm.create_new_module_pass_manager()
            for name in names:
                getattr(passes, f"add_{name}_pass")()
        else:
            passes = builder.getModulePassManager()
        try:
            _unlocked("RunNewModulePassManager")(passes, module, builder)
        finally:  # llvmlite's own `close` does not free a pass manager.
            llvm.NewPassManager._dispose(passes)
            passes.detach()


def _emit(module: Any, machine: Any, is_object: bool) -> bytes:
    with llvm.ffi.OutputString() as error:
        buffer = _unlocked("TargetMachineEmitToMemory")(machine, module, is_object, error)
        if not buffer:
            raise RuntimeError(str(error))
    try:
        return ctypes.string_at(llvm.ffi.lib.LLVMPY_GetBufferStart(buffer), llvm.ffi.lib.LLVMPY_GetBufferSize(buffer))
    finally:
        llvm.ffi.lib.LLVMPY_DisposeMemoryBuffer(buffer)


@uninterrupted
def _generate(text: str, processor: Processor, is_object: bool) -> bytes:
    text += f"\n@{_MARKER} = constant i8 0\n"
    # Types and constants stay in their context for ever, so each compilation has its own.
    with (
        _machine(processor, 0 if _exceeds(text, _HUGE) else 2) as machine,
        llvm.create_context() as context,
        _parse(text, machine, context) as module,
    ):
        _optimise(module, text, machine)
        return _emit(module, machine, is_object)


def compile(text: str, processor: Processor | None = None) -> bytes:
    """Returns an object file, for this machine unless another is named. Its cache key is `identity()` and the text."""
    return _generate(text, processor or host(), is_object=True)


def assembly(text: str, processor: Processor | None = None) -> str:
    """Returns the code that `compile` would give, as assembly for people to read."""
    return _generate(text, processor or host(), is_object=False).decode()


class Library:
    """Loaded code, which is freed with this object. Indexing it by the name of an export gives the address."""

    def __init__(self, tracker: Any) -> None:
        self._tracker = tracker
        self._unload = weakref.finalize(self, uninterrupted(tracker.close))
        self._unload.atexit = False  # Threads may be running the code when the interpreter ends.

    def __getitem__(self, name: str) -> int:
        return int(self._tracker[name])

    def detach(self) -> None:
        """Keeps the code for as long as the process lasts."""
        self._tracker.detach()


@uninterrupted
def link(
    code: bytes, exports: Iterable[str], imports: Mapping[str, int] | None = None, has_variables: bool = True
) -> Library:
    """Loads an object file, which may use `imports`, CPython's API and the C library.

    Code without `has_variables` must never write to a global of its own. It then uses up no memory mappings.
    """
    mappings.check_room()
    names = [*exports, _MARKER]
    builder = llvm.JITLibraryBuilder().add_object_img(code).add_current_process()
    for name, address in (imports or {}).items():
        if name.encode() in code:
            builder.import_symbol(name, address)
    for name in names:
        builder.export_symbol(name)
    with _starting:
        linker = _linker()
    library = Library(builder.link(linker, f"library{next(_library_numbers)}"))
    if not has_variables:
        mappings.merge([library[name] for name in names])
    return library
