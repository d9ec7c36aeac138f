"""The processor that code is compiled for."""

import functools
from dataclasses import dataclass


@dataclass(frozen=True)
class Processor:
    """As LLVM names it. This is the one place that knows one architecture from another."""

    triple: str
    name: str
    features: str  # Such as "+avx2,-avx512f".
    most_lanes: int = 64  # For a loop that is too short to fill a register.
    always_vectorises: bool = False  # Whatever the cost model says, so that tests reach all of the vectoriser.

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
        """Whether nearly any instruction can leave some lanes out at no cost."""
        return "avx512bw" in self._enabled

    @property
    def lanes(self) -> int:
        """Of 32 bits, in one vector register."""
        return min(self.vector_bits // 32, self.most_lanes)

    @property
    def registers(self) -> int:
        return 32 if self.has_mask_registers or self._is_arm else 16

    def masks_accesses_of(self, size: int) -> bool:
        """Whether one instruction loads or stores some lanes of a vector of cells of so many bytes."""
        return self.has_mask_registers or ("avx2" in self._enabled and size >= 4)

    @property
    def ignores_nans_at_no_cost(self) -> bool:
        """Whether one instruction gives the lesser of two floats, or the other if one is NaN."""
        return self._is_arm

    @property
    def converts_f16(self) -> bool:
        return self._is_arm or "f16c" in self._enabled

    @property
    def keeping_vectors(self) -> str:
        """Attributes for a `preserve_allcc` function. On x86, LLVM would clear half of what it restores."""
        features = ",".join(filter(None, [self.features, "-vzeroupper"]))
        return f'"target-features"="{features}"' if self.triple.startswith("x86_64") else ""

    @property
    def pause(self) -> str:
        """The LLVM instruction by which a spinning thread gives way to others on its core."""
        if self._is_arm:
            return "call void @llvm.aarch64.hint(i32 1)"
        return "call void @llvm.x86.sse2.pause()" if self.triple.startswith("x86_64") else ""
