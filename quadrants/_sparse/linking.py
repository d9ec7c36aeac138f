"""Lowers a whole kernel, and gives it the arrays of the sparse trees that it uses."""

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
    """Tells the inliner to leave only composite functions, which reach no array."""

    name = "sparse"
    keeps_composites = True

    def __init__(self, target: Target) -> None:
        self.stack_bytes = target.stack_bytes

    def compile(self, task: Kernel, lowering: Lowering) -> Code:
        raise NotImplementedError


def lower_kernel(virtual: VirtualBuffers) -> None:
    trace, meanings = virtual.trace, virtual.meanings
    kernel, names = trace.kernel, {meaning.tree_array: buffer.name for buffer, meaning in meanings.items()}
    whole = replace(kernel, buffers=[*kernel.buffers, *meanings])
    source = simplified(
        Lowering(_InliningTarget(trace.target)).run(whole, inline_calls, attach_notes, lower_random).body
    )
    source = unroll_neighbours(source, meanings)
    buffers: dict[TreeArray, Buffer] = {}

    def capture(tree_array: TreeArray) -> Buffer:
        if tree_array not in buffers:
            if (field := tree_array.field()) is not None:
                name = names.get(tree_array) or trace.storage_names.get(id(field)) or field._name or tree_array.name
                buffers[tree_array] = trace.capture(name, tree_array.array, field._form, field)
            else:
                counted = (level.slot for level in tree_array.tree.pooled_levels if tree_array is level.counters)
                path = tree_array.path if tree_array.pool else next(counted, None)
                mapping = TreePathMapping(path, ()) if path else None
                form = form_of(tree_array.array, len(tree_array.element_shape), True)._replace(mapping=mapping)
                buffers[tree_array] = trace.capture(tree_array.name, tree_array.array, form, None)
        return buffers[tree_array]

    limit = trace.config.cpu_max_num_threads
    options, threads = ParallelOptions(threads=1 if limit == 1 else None), limit if limit > 0 else usable_cores()
    context = LoweringContext(meanings, virtual.no_activate, capture, options, threads * (trace.target.name == "cpu"))
    # The numbers are drawn in `source` already. This one goes unused, and has each launch bring a new seed.
    seeding = [Node(ops.RANDOM, u64)] * any(node.op is ops.RANDOM for node in walk_with_callees(kernel.body))
    kernel.body = seeding + simplified(SparseLowerer(context).body(source))
    for meaning in meanings.values():  # Gradients ask whether a cell is active, where the kernel only reads it.
        for level in (*meaning.path.levels, meaning.level):
            for tree_array in level.bookkeeping:
                capture(tree_array)

    trees = list(dict.fromkeys(meaning.level.tree for meaning in meanings.values()))
    context = context._replace(buffer=buffers.__getitem__)
    trace.use_sparse_trees(trees, functools.partial(_for_gradient, seeding, source, context))


def _for_gradient(seeding: Region, source: Region, context: LoweringContext, is_taped: bool) -> Region:
    return seeding + simplified((TapedLowerer if is_taped else BareLowerer)(context).body(source))
