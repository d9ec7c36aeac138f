"""The SPIR-V target, which adds its rules, its checks of types and its emitter to the shared GPU pipeline."""

from collections.abc import Iterator
from dataclasses import dataclass

from quadrants_codegen.gpu.frames import move_large_frames
from quadrants_codegen.gpu.grid import Grid
from quadrants_codegen.gpu.target import GpuTarget
from quadrants_codegen.ir import ops
from quadrants_codegen.ir.attributes import Space
from quadrants_codegen.ir.nodes import Kernel, Node
from quadrants_codegen.ir.types import Type
from quadrants_codegen.passes.legalize import legalize
from quadrants_codegen.spirv.emitter import SpirvEmitter, stored_type
from quadrants_codegen.spirv.rules import DECOMPOSITIONS, RULES, STORAGE_FEATURES, TYPE_FEATURES
from quadrants_codegen.spirv.shader import FLOAT_MODES
from quadrants_codegen.spirv.words import share_as_words
from quadrants_codegen.target import Lowering, Unsupported, compiler_pass

ALL_FEATURES = frozenset(
    {rule.needs for rule in RULES.values() if rule.needs}
    | {*STORAGE_FEATURES.values(), "computeFullSubgroups"}
    | {f"shader{mode}Float{bits}" for mode in FLOAT_MODES for bits in (16, 32, 64)}
)
# A ballot gives a u64, so a device with larger subgroups gets no rule for it.
_BALLOT_BITS = 64


@dataclass
class SpirvTarget(GpuTarget):
    """Compiles tasks to SPIR-V for one kind of Vulkan device. The default limits are those of most desktop GPUs."""

    name = "vulkan"
    decompositions = DECOMPOSITIONS
    # This limit matters where large arrays cannot move to global memory. Vulkan names no limit, and lavapipe crashes
    # at 256 KiB.
    local_bytes = 64 << 10

    features: frozenset[str] = ALL_FEATURES  # They are named as in Vulkan's structs.
    subgroup_size: int = 32
    max_block_dim: int = 1024
    shared_bytes: int = 48 << 10
    # How many 8-byte words fit in the push constants.
    pushed_words: int = 32
    # Whether the constant operands of some 64-bit ops are disguised. At 16 lanes, lavapipe aborts when it joins two
    # halves into a 64-bit integer.
    hides_wide_constants: bool = False
    is_mesa: bool = False  # See `SpirvEmitter.compare`.
    is_lavapipe: bool = False  # See `SpirvEmitter.needing_opaque_branches`.
    # Whether the driver turns SPIR-V into another language. See `SpirvEmitter.through_variable`.
    is_translated: bool = False

    def __post_init__(self) -> None:
        self.rules = {
            key: rule
            for key, rule in RULES.items()
            if (not rule.needs or rule.needs in self.features)
            and (key[0] is not ops.BALLOT or self.subgroup_size <= _BALLOT_BITS)
        }
        if self.features >= {"shaderInt8", *STORAGE_FEATURES.values()}:  # Global memory can then hold any local array.
            self.kernel_passes = (*GpuTarget.kernel_passes, move_large_frames)
        check_types = compiler_pass()(self.check_types)
        # The types are checked twice, since legalisation can bring in types that the user's code does not have.
        self.legalizing_passes = (check_types, share_as_words, legalize, check_types)

    def check_types(self, kernel: Kernel, lowering: Lowering) -> Kernel:
        """Raises `Unsupported` if the kernel uses a type that the device lacks, which could abort the process."""
        if missing := {*TYPE_FEATURES.values(), *STORAGE_FEATURES.values()} - self.features:
            for node in kernel.nodes():
                for type, feature in type_features(node):
                    if feature in missing:
                        cause = f"this needs {type}, but the Vulkan device lacks the feature {feature}."
                        raise Unsupported(cause, node.position)
        return kernel

    def emit(self, task: Kernel, grid: Grid, lowering: Lowering) -> str:
        return SpirvEmitter(self, task, grid.block_dim, lowering).text(task.name)


def type_features(node: Node) -> Iterator[tuple[Type, str | None]]:
    """Yields each type that a node computes with or stores, with the device feature that this needs, or None."""
    for value in (node, *node.args):
        yield value.type, TYPE_FEATURES.get(value.type)
    if node.op.effect in ops.ACCESSES:
        stored = stored_type(node.attr)
        yield stored, TYPE_FEATURES.get(stored)
        if node.attr.space in (Space.GLOBAL, Space.SCRATCH):
            yield stored, STORAGE_FEATURES.get(stored.bits)
