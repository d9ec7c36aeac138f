"""Lowers a whole kernel, and gives it the arrays of the sparse trees that it uses."""

import functools
from dataclasses import replace

from quadrants._devices.cores import usable_cores
from quadrants._sparse.gradients import BareLowerer, TapedLowerer
from quadrants._sparse.host import Placement
from quadrants._sparse.levels import Store
from quadrants._sparse.lowering import Lowerer, Setting
from quadrants._sparse.unrolling import unroll_neighbours
from quadrants._sparse.virtual import Virtual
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


class _Inlining(Target):
    """Tells the inliner to leave only composite functions, which reach no array."""

    name = "sparse"
    keeps_composites = True

    def __init__(self, target: Target) -> None:
        self.stack_bytes = target.stack_bytes

    def compile(self, task: Kernel, lowering: Lowering) -> Code:
        raise NotImplementedError


def lower_kernel(virtual: Virtual) -> None:
    trace, meanings = virtual.trace, virtual.meanings
    kernel, names = trace.kernel, {meaning.store: buffer.name for buffer, meaning in meanings.items()}
    whole = replace(kernel, buffers=[*kernel.buffers, *meanings])
    source = simplified(Lowering(_Inlining(trace.target)).run(whole, inline_calls, attach_notes, lower_random).body)
    source = unroll_neighbours(source, meanings)
    buffers: dict[Store, Buffer] = {}

    def capture(store: Store) -> Buffer:
        if store not in buffers:
            if (field := store.field()) is not None:
                name = names.get(store) or trace.storage_names.get(id(field)) or field._name or store.name
                buffers[store] = trace.capture(name, store.array, field._form, field)
            else:
                counted = (level.slot for level in store.tree.owners if store is level.counters)
                lineage = store.lineage if store.pool else next(counted, None)
                mapping = Placement(lineage, ()) if lineage else None
                form = form_of(store.array, len(store.element_shape), True)._replace(mapping=mapping)
                buffers[store] = trace.capture(store.name, store.array, form, None)
        return buffers[store]

    limit = trace.config.cpu_max_num_threads
    options, threads = ParallelOptions(threads=1 if limit == 1 else None), limit if limit > 0 else usable_cores()
    setting = Setting(meanings, virtual.unactivated, capture, options, threads * (trace.target.name == "cpu"))
    # The numbers are drawn in `source` already. This one goes unused, and has each launch bring a new seed.
    seeding = [Node(ops.RANDOM, u64)] * any(node.op is ops.RANDOM for node in walk_with_callees(kernel.body))
    kernel.body = seeding + simplified(Lowerer(setting).body(source))
    for meaning in meanings.values():  # Gradients ask whether a cell is active, where the kernel only reads it.
        for level in (*meaning.lineage.levels, meaning.level):
            for store in level.bookkeeping:
                capture(store)

    trees = list(dict.fromkeys(meaning.level.tree for meaning in meanings.values()))
    setting = setting._replace(buffer=buffers.__getitem__)
    trace.use_sparse_trees(trees, functools.partial(_for_gradient, seeding, source, setting))


def _for_gradient(seeding: Region, source: Region, setting: Setting, is_taped: bool) -> Region:
    return seeding + simplified((TapedLowerer if is_taped else BareLowerer)(setting).body(source))
