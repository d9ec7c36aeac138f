"""Finds the tasks of a kernel that may run at the same time, for `qd.stream_parallel`.

The answer follows from the memory that each task uses, and not from the `with` statements in the source. So sections
that depend on each other still run in order. So do those of a derived kernel, such as an adjoint, whose dependences
differ from the original's.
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
    """Returns the tasks' numbers in *branches*, which are lists that share no written memory with each other.

    The result is empty if the schedule must run as it stands, because it has a loop or only one branch.
    """
    tasks = [step for step in manifest.steps if isinstance(step, int)]
    if len(tasks) < len(manifest.steps):
        return []
    interface, aliased = module.interface, variant.aliased(module.kernel)
    # The memory that orders tasks, by the position of its address in the argument pack. All aliased buffers count as
    # one.
    written = {
        interface.words[Word("address", buffer)]: "aliased" if buffer in aliased else buffer
        for buffer in interface.written | aliased
    }
    # Each branch so far is a pair of the memory that it uses and its tasks' numbers. A task merges all the branches
    # with which it shares any memory.
    branches: list[tuple[set[Hashable], list[int]]] = []
    for number in tasks:
        word_sources = manifest.tasks[number].word_sources
        used: set[Hashable] = {written[word] for word, _ in word_sources if word in written}
        # A buffer in scratch memory is known by its offset.
        used |= {offset for word, offset in word_sources if word == _SCRATCH}
        # If blocks wait for each other and the host cannot count the iterations, all blocks must be resident on the GPU
        # at once, so two such tasks must not run together.
        if grids[number].communicates and not grids[number].steps:
            used.add("the whole GPU")
        joined = [branch for branch in branches if branch[0] & used]
        branches = [branch for branch in branches if not branch[0] & used]
        members = [number]
        for memory, numbers in joined:
            used |= memory
            members += numbers
        branches.append((used, sorted(members)))
    return sorted(numbers for _, numbers in branches) if len(branches) > 1 else []
