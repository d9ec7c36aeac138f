"""Compiles LLVM IR to PTX, and links in the maths routines that it calls from NVIDIA's libdevice."""

import functools
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

import llvmlite.binding as llvm

from quadrants_codegen.cuda.rules import LIBDEVICE
from quadrants_codegen.llvm.emitter import llvm_type

_TRIPLE = "nvptx64-nvidia-cuda"
_ROUTINES = {rule.instruction: key for key, rule in LIBDEVICE.items()}

# LLVM's full pipeline takes more than quadratic time, so a module with more lines than this gets only the quick passes.
_HUGE_MODULE = 6000
_QUICK_PASSES = (
    "sroa",
    "simplify_cfg",
    "instruction_combine",
    "dead_store_elimination",
    "aggressive_dce",
    "global_dead_code_eliminate",
)

# These passes of the code generator take quadratic or cubic time in a long body: straight-line strength reduction,
# reassociation, and the merging of accesses. Only GPU targets have them, so it does no harm that LLVM's options hold
# for the whole process.
_SLOW_PASSES = ("slsr", "nary-reassociate", "load-store-vectorizer")

# Compute capability -> the version of PTX to write for it. LLVM ends the process if that is too low for the
# architecture; 8.1 is the first that allows more than 4 KiB of parameters.
PTX_VERSIONS = {70: 81, 75: 81, 80: 81, 86: 81, 87: 81, 89: 81, 90: 81, 100: 86, 103: 88, 110: 90, 120: 87, 121: 88}


def to_ptx(text: str, names: Collection[str], capability: int, libdevice: Path | None) -> str:
    """Returns the PTX for the text of an LLVM module, which declares the functions in `names`.

    If `libdevice` is None, its routines stay external functions.
    """
    machine = _machine(capability)
    routines = sorted(_ROUTINES.keys() & names)
    # Each module gets a context of its own, since the global context never frees a constant or a type.
    with llvm.create_context() as context, _parse(text, machine, context) as module:
        if routines and libdevice:
            module.link_in(_linkable(_extract(libdevice), module, context))
        module.verify()
        _optimise(module, machine, is_huge=text.count("\n") > _HUGE_MODULE)
        ptx: str = machine.emit_assembly(module)
    # LLVM numbers the calls in comments, and counts across modules, so the text would depend on earlier kernels.
    ptx = re.sub(r" // callseq .*", "", ptx)
    return f"// From libdevice: {' '.join(routines)}\n{ptx}" if routines else ptx


def _optimise(module: Any, machine: Any, is_huge: bool) -> None:
    options = llvm.create_pipeline_tuning_options(speed_level=0 if is_huge else 2)
    options.loop_vectorization = False
    builder = llvm.create_pass_builder(machine, options)
    passes = builder.getModulePassManager()
    if is_huge:
        for name in _QUICK_PASSES:
            getattr(passes, f"add_{name}_pass")()
    passes.run(module, builder)
    # llvmlite's pass manager inherits a `_dispose` that does nothing before this one, and so would leak 45 KB.
    llvm.NewPassManager._dispose(passes)
    passes.detach()


@functools.cache
def _target() -> Any:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    llvm.set_option("", f"-opt-disable={','.join(_SLOW_PASSES)}")
    return llvm.Target.from_triple(_TRIPLE)


@functools.cache
def _machine(capability: int) -> Any:
    return _target().create_target_machine(f"sm_{capability}", f"+ptx{PTX_VERSIONS[capability]}", opt=2)


def _parse(text: str, machine: Any, context: Any) -> Any:
    return llvm.parse_assembly(
        f'target triple = "{_TRIPLE}"\ntarget datalayout = "{machine.target_data}"\n{text}', context
    )


def _linkable(bitcode: bytes, into: Any, context: Any) -> Any:
    """Parses a library, and prepares it to be linked into the module `into`.

    With `linkonce_odr`, the linker takes only the functions that are in use, and LLVM drops those that it has inlined.
    """
    library = llvm.parse_bitcode(bitcode, context)
    library.triple, library.data_layout = into.triple, into.data_layout
    for function in library.functions:
        if not function.is_declaration:
            function.linkage = "linkonce_odr"
    return library


@functools.cache
def _extract(libdevice: Path) -> bytes:
    """Returns the bitcode of only those routines of libdevice that our rules call.

    Reading all of libdevice takes longer than compiling most kernels.
    """
    declarations = []
    for name, (op, type, _) in _ROUTINES.items():
        float_type = llvm_type(type)
        declarations.append(f"declare {float_type} @{name}({', '.join([float_type] * (op.arity or 1))})")
    with llvm.create_context() as context, _parse("\n".join(declarations), _machine(75), context) as module:
        module.link_in(_linkable(libdevice.read_bytes(), module, context))
        return bytes(module.as_bitcode())
