"""The CPU's pass pipelines, and `compile_task`, which runs the right one on a task and emits an LLVM module.

There is one pipeline for each kind of task: ordinary serial code, a part of a large serial program, a parallel loop,
and the vector version of a serial loop. docs/source/architecture_cpu.md gives an overview of the passes.
"""

from quadrants_codegen.cpu.accumulation_ranges import find_accumulation_ranges
from quadrants_codegen.cpu.backoff import insert_waits
from quadrants_codegen.cpu.blocks.lowering import lower_blocks
from quadrants_codegen.cpu.calls import CallEmitter, is_large
from quadrants_codegen.cpu.chunking import plan_chunks
from quadrants_codegen.cpu.comparisons import compare_squares, order_min_max
from quadrants_codegen.cpu.conventions import FEW_PASSES, SCALAR_PASSES
from quadrants_codegen.cpu.emitter import METADATA, TaskEmitter
from quadrants_codegen.cpu.if_conversion import if_convert
from quadrants_codegen.cpu.inner_reductions import reduce_inner_loops
from quadrants_codegen.cpu.interchange import interchange_axes
from quadrants_codegen.cpu.jump_threading import nest_conjunctions
from quadrants_codegen.cpu.lanes.divergence import Divergence
from quadrants_codegen.cpu.lanes.emitter import VectorEmitter
from quadrants_codegen.cpu.lanes.widen import widen_rows
from quadrants_codegen.cpu.legality import check_legality
from quadrants_codegen.cpu.loop_collapsing import collapse_axes
from quadrants_codegen.cpu.loop_invariants import hoist_invariants
from quadrants_codegen.cpu.loop_tiling import tile_transpositions
from quadrants_codegen.cpu.narrowing import narrow_integers
from quadrants_codegen.cpu.ops import is_row
from quadrants_codegen.cpu.padding import end_padded_loops
from quadrants_codegen.cpu.parallel import lower_parallel
from quadrants_codegen.cpu.privatisation import privatise_arrays
from quadrants_codegen.cpu.processor import Processor
from quadrants_codegen.cpu.range_coalescing import coalesce_ranges
from quadrants_codegen.cpu.redundant_loads import eliminate_redundant_loads
from quadrants_codegen.cpu.register_promotion import promote_elements
from quadrants_codegen.cpu.reservations import batch_reservations
from quadrants_codegen.cpu.rows import form_rows, reduce_rows
from quadrants_codegen.cpu.scalar_parts import isolate_slow_loops
from quadrants_codegen.cpu.short_extents import fold_short_extents
from quadrants_codegen.cpu.slp import vectorise_slp
from quadrants_codegen.cpu.unroll import unroll_loops
from quadrants_codegen.cpu.vectorise import remark_on_serial_loops, vectorise
from quadrants_codegen.cpu.vectorise_inner import vectorise_inner_loop
from quadrants_codegen.cpu.vectorise_serial import declined, dependence, vectorise_serial_loop
from quadrants_codegen.cpu.waterfalls import insert_waterfalls
from quadrants_codegen.ir import ops
from quadrants_codegen.ir.nodes import Hint, Kernel, Node, Property, Region, is_source_loop, parallel_loop, walk
from quadrants_codegen.passes.atomics import relax_atomics
from quadrants_codegen.passes.divisions import fold_divisions
from quadrants_codegen.passes.exits import lower_exits
from quadrants_codegen.passes.failures import lower_failures, lower_reports
from quadrants_codegen.passes.layouts import lower_layouts, split_constants
from quadrants_codegen.passes.legalize import legalize
from quadrants_codegen.passes.simplify import simplify
from quadrants_codegen.target import Code, Lowering

_TINY_BODY = 16  # In a loop of at most this many nodes, counting and branching are much of the work, so unrolling pays.
_LONGEST_STRIDE = 8  # LLVM would use gathers to vectorise an access whose stride is longer than this many cells.
# The emitter cuts a long region into several basic blocks. For a region of more nodes than this, LLVM's full pipeline
# would join those again, and then take more than linear time over the result.
_LONGEST_REGION = 3000

_SERIAL_PASSES = (
    insert_waits,
    relax_atomics,
    lower_failures,
    lower_reports,
    legalize,
    lower_layouts,
    split_constants,
    simplify,
)
# These are for the parts of a large serial program. The extra passes do most of what LLVM's would, in a fraction of the
# time.
_LARGE_SERIAL_PASSES = (
    insert_waits,
    relax_atomics,
    lower_failures,
    lower_reports,
    end_padded_loops,
    eliminate_redundant_loads,
    legalize,
    lower_layouts,
    split_constants,
    hoist_invariants,
    simplify,
)
_PARALLEL_PASSES = (
    # Reshape the loop.
    fold_short_extents,
    insert_waits,
    lower_blocks,
    nest_conjunctions,
    fold_divisions,
    interchange_axes,
    tile_transpositions,
    collapse_axes,
    unroll_loops,
    # Remove atomics, form the row, and decide whether it may be vectorised.
    reduce_inner_loops,
    relax_atomics,
    lower_failures,
    lower_exits,
    form_rows,
    reduce_rows,
    batch_reservations,
    check_legality,
    # Optimise the row's body while its indices are still logical.
    promote_elements,
    coalesce_ranges,
    hoist_invariants,
    eliminate_redundant_loads,
    compare_squares,
    if_convert,
    find_accumulation_ranges,
    # Turn indices into offsets.
    lower_layouts,
    fold_short_extents,
    split_constants,
    narrow_integers,
    simplify,
    # Decide how the loop runs on workers and in lanes.
    plan_chunks,
    privatise_arrays,
    isolate_slow_loops,
    vectorise,
    vectorise_inner_loop,
    order_min_max,
    # Lower what the emitter cannot take.
    lower_parallel,
    lower_reports,
    legalize,
    hoist_invariants,
    simplify,
)
# These are for the vector version of a serial loop, once its iterations have been proved independent.
_SERIAL_VECTOR_PASSES = (
    nest_conjunctions,
    unroll_loops,
    relax_atomics,
    lower_failures,
    lower_exits,
    form_rows,
    check_legality,
    hoist_invariants,
    eliminate_redundant_loads,
    if_convert,
    simplify,
    insert_waterfalls,
    lower_layouts,
    split_constants,
    simplify,
    isolate_slow_loops,
    vectorise_serial_loop,
    legalize,
    hoist_invariants,
    simplify,
)


class _VectorFunctionEmitter(VectorEmitter, CallEmitter):
    """Emits a task that has both vectors and calls, such as the vector version of a serial loop."""


# The key says whether the task has vectors, and whether it has calls.
_EMITTERS = {
    (False, False): TaskEmitter,
    (False, True): CallEmitter,
    (True, False): VectorEmitter,
    (True, True): _VectorFunctionEmitter,
}


def compile_task(task: Kernel, lowering: Lowering, processor: Processor) -> Code:
    """Lowers one task, and returns the LLVM module that defines it.

    The module's first line tells the device how many of LLVM's passes to run (see `conventions.py`).
    """
    task = _run_pipeline(task, lowering)
    if not _needs_all_passes(task.body):
        heading = FEW_PASSES
    elif is_large(task, lowering):
        heading = SCALAR_PASSES
    else:
        heading = ""
    gets_full_pipeline = not heading
    if any(is_row(node) and node.attr.widths for node in task.nodes()):
        task = lowering.run(task, widen_rows)
    if gets_full_pipeline:
        task = lowering.run(task, vectorise_slp)
    has_vectors = any(value.type.lanes for node in task.nodes() for value in node.args)
    emitter = _EMITTERS[has_vectors, _has_calls(task, lowering)](task, lowering, processor)
    if gets_full_pipeline:
        for loop, cost in emitter.costs.long_loops.items():
            if not (cost.is_bounded and _is_worth_llvm_vectorising(loop)):
                # If LLVM tried to vectorise the loop, it would take twice as long to compile it.
                loop.hints += (Hint.AS_WRITTEN,)
    attributes = f'attributes #0 = {{ nounwind "prefer-vector-width"="{processor.vector_bits}" }}'
    parts = [emitter.function(), "\n".join(emitter.declarations.values()), attributes, METADATA]
    return Code(heading + "\n\n".join(parts), lowering)


def _run_pipeline(task: Kernel, lowering: Lowering) -> Kernel:
    """Runs the pipeline for the task's kind, and returns legal IR that is still scalar."""
    if not parallel_loop(task.body):
        passes = _LARGE_SERIAL_PASSES if is_large(task, lowering) else _SERIAL_PASSES
        task = lowering.run(task, *passes)
        remark_on_serial_loops(task.body, lowering)
        return task
    if Property.FUNCTION not in task.properties:
        return lowering.run(task, *_PARALLEL_PASSES)
    # A function that holds a parallel loop is the vector version of a serial loop.
    task = lowering.run(task, simplify, fold_divisions)
    if cause := dependence(task, lowering):
        return declined(task, lowering, cause)
    return lowering.run(task, *_SERIAL_VECTOR_PASSES)


def _has_calls(task: Kernel, lowering: Lowering) -> bool:
    """Returns whether a task calls other tasks, or is itself a function that others call."""
    return bool(lowering.callees) or Property.FUNCTION in task.properties


def _is_worth_llvm_vectorising(loop: Node) -> bool:
    """Returns whether a loop is counted, and either is tiny or walks through each array in short, constant strides."""
    if loop.op is not ops.FOR:
        return False
    nodes = list(walk(loop.regions[0]))
    if len(nodes) <= _TINY_BODY:
        return True
    divergence = Divergence([loop], loop)
    in_arrays = (node for node in nodes if node.op.effect in ops.ACCESSES and node.indices)
    strides = [divergence.stride(node.args[0]) for node in in_arrays]
    return all(stride is not None and abs(stride) <= _LONGEST_STRIDE for stride in strides)


def _needs_all_passes(task: Region) -> bool:
    """Returns whether LLVM's optimiser would repay its time: the task has a scalar loop, and no huge region."""
    return _has_scalar_loop(task) and all(len(part) <= _LONGEST_REGION for node in walk(task) for part in node.regions)


def _has_scalar_loop(region: Region) -> bool:
    """Returns whether a region has a counted loop, or any loop of the user's, outside the rows that are vectorised."""
    return any(
        node.op is ops.FOR or is_source_loop(node) or any(map(_has_scalar_loop, node.regions))
        for node in region
        if not (is_row(node) and node.attr.widths)
    )
