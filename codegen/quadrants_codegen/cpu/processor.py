"""Describes the processor that code is compiled for. No other file of the compiler tells architectures apart."""

import functools
from dataclasses import dataclass

from quadrants_codegen.target import Lowering


@dataclass(frozen=True)
class Processor:
    """A processor, given by LLVM's target triple, CPU name and features, with the facts that passes need about it."""

    triple: str
    name: str
    features: str  # An example is "+avx2,-avx512f".
    most_lanes: int = 64  # A cap on `lanes`. The cost model lowers it for a loop that is too short to fill a register.
    always_vectorises: bool = False  # Overrides the cost model, so that tests reach all of the vectoriser.

    @functools.cached_property
    def _enabled(self) -> frozenset[str]:
        return frozenset(feature[1:] for feature in self.features.split(",") if feature.startswith("+"))

    @property
    def _is_arm(self) -> bool:
        return self.triple.startswith(("aarch64", "arm64"))

    @property
    def vector_bits(self) -> int:
        return 512 if self.has_mask_registers else 256 if "avx2" in self._enabled else 128

    @property
    def has_mask_registers(self) -> bool:
        """Whether nearly any instruction can be masked at no cost, as with AVX-512."""
        return "avx512bw" in self._enabled

    @property
    def lanes(self) -> int:
        """The number of 32-bit lanes in one vector register, up to `most_lanes`."""
        return min(self.vector_bits // 32, self.most_lanes)

    @property
    def registers(self) -> int:
        """The number of vector registers."""
        return 32 if self.has_mask_registers or self._is_arm else 16

    def masks_accesses_of(self, size: int) -> bool:
        """Returns whether the processor has masked loads and stores for cells of `size` bytes."""
        return self.has_mask_registers or ("avx2" in self._enabled and size >= 4)

    @property
    def ignores_nans_at_no_cost(self) -> bool:
        """Whether one instruction gives the minimum of two floats, and gives the other operand if one is NaN."""
        return self._is_arm

    @property
    def converts_f16(self) -> bool:
        """Whether the processor has instructions that convert between f16 and f32."""
        return self._is_arm or "f16c" in self._enabled

    @property
    def keeping_vectors(self) -> str:
        """The LLVM attributes that a `preserve_allcc` function needs in order to preserve whole vector registers.

        On x86, LLVM would otherwise end the function with `vzeroupper`, which clears half of each restored register.
        """
        features = ",".join(filter(None, [self.features, "-vzeroupper"]))
        return f'"target-features"="{features}"' if self.triple.startswith("x86_64") else ""

    @property
    def pause(self) -> str:
        """The LLVM instruction by which a spinning worker gives way to the other threads on its core."""
        if self._is_arm:
            return "call void @llvm.aarch64.hint(i32 1)"
        return "call void @llvm.x86.sse2.pause()" if self.triple.startswith("x86_64") else ""


def processor_of(lowering: Lowering) -> Processor:
    """Returns the processor that one of the CPU's passes is compiling for."""
    # The target is a `CpuTarget`. That class imports the passes, so they cannot import it.
    return lowering.target.processor  # type: ignore[attr-defined, no-any-return]
