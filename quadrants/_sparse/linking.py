"""The entry point of the sparse lowering: prepares a traced kernel, lowers it, and binds its tree arrays."""

import functools
from dataclasses import replace

from quadrants._devices.cores import usable_cores
from quadrants._sparse.gradients import BareLowerer, TapedLowerer
from quadrants._sparse.host import TreePathMapping
from quadrants._sparse.levels import TreeArray
from quadrants._sparse.lowering import LoweringContext, SparseLowerer
from quadrants._sparse.unrolling import unroll_neighbours
from quadrants._sparse.virtual import VirtualBuffers
from quadrants._storage.forms import form_of
from quadrants_codegen.ir import ops
from quadrants_codegen.ir.attributes import Buffer, ParallelOptions
from quadrants_codegen.ir.nodes import Kernel, Node, Region, walk_with_callees
from quadrants_codegen.ir.types import u64
from quadrants_codegen.passes.inline import inline_calls
from quadrants_codegen.passes.notes import attach_notes
from quadrants_codegen.passes.random import lower_random
from quadrants_codegen.passes.simplify import simplified
from quadrants_codegen.target import Code, Lowering, Target


class _InliningTarget(Target):
    """A stand-in target that has the inliner inline every call but those of composites, which access no array."""

    name = "sparse"
    keeps_composites = True

    def __init__(self, target: Target) -> None:
        self.stack_bytes = target.stack_bytes

    def compile(self, task: Kernel, lowering: Lowering) -> Code:
        raise NotImplementedError


def lower_kernel(virtual: VirtualBuffers) -> None:
    """Rewrites the traced kernel's body in place, so that it uses tree arrays where it used virtual buffers.

    Calls are inlined and variables forwarded first, so that an index is recognised as a loop's own wherever it was
    computed. The trace is also given a function that lowers the same body for reverse mode.
    """
    trace, meanings = virtual.trace, virtual.meanings
    kernel = trace.kernel
    names = {meaning.tree_array: buffer.name for buffer, meaning in meanings.items()}
    whole = replace(kernel, buffers=[*kernel.buffers, *meanings])
    source = simplified(
        Lowering(_InliningTarget(trace.target)).run(whole, inline_calls, attach_notes, lower_random).body
    )
    source = unroll_neighbours(source, meanings)
    buffers: dict[TreeArray, Buffer] = {}

    def capture(tree_array: TreeArray) -> Buffer:
        """Returns the buffer of a tree array, which becomes a hidden parameter of the kernel when it is first used."""
        if tree_array not in buffers:
            if (field := tree_array.field()) is not None:
                name = names.get(tree_array) or trace.storage_names.get(id(field)) or field._name or tree_array.name
                buffers[tree_array] = trace.capture(name, tree_array.array, field._form, field)
            else:
                # A pool's arrays and counters get a sparse mapping too, which tells a tape the slots that are in use.
                counted = (level.slot for level in tree_array.tree.pooled_levels if tree_array is level.counters)
                path = tree_array.path if tree_array.pool else next(counted, None)
                mapping = TreePathMapping(path, ()) if path else None
                form = form_of(tree_array.array, len(tree_array.element_shape), True)._replace(mapping=mapping)
                buffers[tree_array] = trace.capture(tree_array.name, tree_array.array, form, None)
        return buffers[tree_array]

    limit = trace.config.cpu_max_num_threads
    options = ParallelOptions(threads=1 if limit == 1 else None)
    cpu_threads = 0
    if trace.target.name == "cpu":
        cpu_threads = limit if limit > 0 else usable_cores()
    context = LoweringContext(meanings, virtual.no_activate, capture, options, cpu_threads)
    seeding = []
    if any(node.op is ops.RANDOM for node in walk_with_callees(kernel.body)):
        # `source` has no `random` left. This unused one remains so that each launch still brings a new seed.
        seeding.append(Node(ops.RANDOM, u64))
    kernel.body = seeding + simplified(SparseLowerer(context).body(source))
    # The lowerings for reverse mode run later, and test cells that this one only reads, so their arrays are captured
    # now.
    for meaning in meanings.values():
        for level in (*meaning.path.levels, meaning.level):
            for tree_array in level.bookkeeping:
                capture(tree_array)

    trees = list(dict.fromkeys(meaning.level.tree for meaning in meanings.values()))
    context = context._replace(buffer=buffers.__getitem__)
    trace.use_sparse_trees(trees, functools.partial(_for_gradient, seeding, source, context))


def _for_gradient(seeding: Region, source: Region, context: LoweringContext, is_taped: bool) -> Region:
    """Returns the body that reverse mode differentiates, for a launch under a tape or for a bare `kernel.grad`."""
    lowerer = TapedLowerer(context) if is_taped else BareLowerer(context)
    return seeding + simplified(lowerer.body(source))
