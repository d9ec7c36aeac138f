"""Finds the tasks of a kernel that may run at the same time, for `qd.stream_parallel`.

The answer follows from the memory that each task uses, and not from the blocks in the source. So blocks that depend on
each other still run in order, and so do those of a derived kernel, whose dependences differ from the original's.
"""

from collections.abc import Hashable, Sequence

from quadrants._devices.programs import Manifest
from quadrants_codegen.abi import HEAD, Variant
from quadrants_codegen.gpu.grid import Grid
from quadrants_codegen.ir.attributes import Word
from quadrants_codegen.module import Module

_SCRATCH = HEAD.index(Word("scratch"))


def independent_branches(
    module: Module, manifest: Manifest, variant: Variant, grids: Sequence[Grid]
) -> list[list[int]]:
    """The tasks' numbers, in lists that share no written memory. It is empty if the schedule must run as it stands."""
    tasks = [step for step in manifest.steps if isinstance(step, int)]
    if len(tasks) < len(manifest.steps):
        return []
    interface, aliased = module.interface, variant.aliased(module.kernel)
    written = {
        interface.words[Word("address", buffer)]: "aliased" if buffer in aliased else buffer
        for buffer in interface.written | aliased
    }
    branches: list[tuple[set[Hashable], list[int]]] = []
    for number in tasks:
        bindings = manifest.tasks[number].bindings
        used: set[Hashable] = {written[word] for word, _ in bindings if word in written}
        used |= {offset for word, offset in bindings if word == _SCRATCH}
        if grids[number].communicates and not grids[number].steps:  # All its blocks must be on the GPU at once.
            used.add("the whole GPU")
        joined = [branch for branch in branches if branch[0] & used]
        branches = [branch for branch in branches if not branch[0] & used]
        members = sorted([number, *(earlier for _, numbers in joined for earlier in numbers)])
        branches.append((used.union(*(memory for memory, _ in joined)), members))
    return sorted(numbers for _, numbers in branches) if len(branches) > 1 else []
