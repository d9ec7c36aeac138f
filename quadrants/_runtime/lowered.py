"""`kernel.lower`: compiles a kernel without running it, so that a user can read the IR and the generated code."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from quadrants import _progress, _session
from quadrants._devices.base import DeviceUnavailable
from quadrants._errors import QuadrantsUnsupportedError
from quadrants._frontend.inputs import Translation
from quadrants._frontend.kernel_definition import Definition
from quadrants._runtime.compiling import compiling, in_backend, run_in_backend
from quadrants._runtime.lifecycle import backend_module, candidates
from quadrants._runtime.plan import LaunchPlan
from quadrants._runtime.variants import variant_of
from quadrants_codegen.abi import Variant
from quadrants_codegen.ir.nodes import Kernel
from quadrants_codegen.ir.printer import to_text
from quadrants_codegen.module import Module
from quadrants_codegen.target import Stage, Target


@dataclass(frozen=True)
class Lowered:
    """What `kernel.lower` returns. The texts are for people to read, and may change between releases."""

    ir: str
    """The IR, as the frontend gave it."""
    modules: list[str]
    """LLVM IR, PTX or SPIR-V assembly, for each task."""
    remarks: list[str]
    """What became of each loop and atomic, by source line."""
    _record: Callable[[], list[Stage]] = field(default=list, repr=False, compare=False)

    @functools.cached_property
    def stages(self) -> list[Stage]:
        """The IR after each pass, with its `name`, `ir`, `seconds` and `task`. Reading this runs the passes again."""
        return self._record()


def _target(arch: Any) -> Target:
    """Returns the running device's target if `arch` is the running backend, and otherwise a target without a device."""
    session = _session.active
    chosen = _session.config().arch if arch is None else candidates(arch)[0]
    if session and chosen is session.config.arch:
        return session.device.target
    try:
        return backend_module(chosen).offline_target()  # type: ignore[no-any-return]
    except DeviceUnavailable as error:
        raise QuadrantsUnsupportedError(f"Cannot compile for {chosen.name}: {error}") from None


def lower(definition: Definition, arguments: Sequence[Any], arch: Any) -> Lowered:
    """Translates a kernel for `arguments`, and compiles it for `arch`, bypassing every cache."""
    target = _target(arch)
    translation = compiling(_progress.shown)(
        definition.name, definition.translate, arguments, _session.config(), target
    )
    return run_in_backend(lambda: _lower(translation, arguments, target), definition.name)


def _lower(translation: Translation, arguments: Sequence[Any], target: Target) -> Lowered:
    """Compiles each task of a translation for the variant that `arguments` have."""
    kernel = translation.kernel
    bound = LaunchPlan(translation).bind(arguments)
    assert bound
    module = Module(kernel, target)
    written = [buffer in module.interface.written for buffer in kernel.buffers]
    variant = variant_of(kernel.buffers, bound.arrays, written)
    codes = [module.lower(task, variant) for task in module.schedule.tasks]
    lowerings = [module.lowering, *(code.lowering for code in codes)]
    remarks = dict.fromkeys(remark for lowering in lowerings for remark in lowering.remarks if remark.position)
    # The first three fields of a position are its file, function and line.
    ordered = sorted(remarks, key=lambda remark: (remark.position or ())[:3])
    record = functools.partial(_stages, kernel, target, variant)
    return Lowered(to_text(kernel), [code.text for code in codes], list(dict.fromkeys(map(str, ordered))), record)


@in_backend
def _stages(kernel: Kernel, target: Target, variant: Variant) -> list[Stage]:
    """Runs the passes again, and returns the IR after each of them."""
    module = Module(kernel, target)
    stages = module.lowering.stages = []
    for number, task in enumerate(module.schedule.tasks):
        stages += [stage._replace(task=number) for stage in module.lower(task, variant).lowering.stages or ()]
    return stages
