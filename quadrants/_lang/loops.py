"""Emits the loop over an index space: a parallel loop if it is outermost, and otherwise a nest of serial loops."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

from quadrants._lang.iteration import IndexSpace
from quadrants._lang.ranges import axis
from quadrants._lang.trace import LoopOptions, ParallelLoopState, Trace, tracing
from quadrants._lang.values import Scalar
from quadrants_codegen.ir import ops
from quadrants_codegen.ir.attributes import ParallelOptions
from quadrants_codegen.ir.extents import MOST_ITERATIONS, count_iterations, extents_of, may_saturate
from quadrants_codegen.ir.nodes import Hint, Node, walk_with_callees

_Bounds = list[tuple[Node, Node]]


@contextmanager
def open_loop(space: IndexSpace) -> Iterator[Sequence[Any]]:
    """Opens a loop, and yields its indices. The nodes that are emitted inside the `with` statement form its body."""
    if space.opener:
        with space.opener() as indices:
            yield indices
        return
    trace = tracing()
    options, trace.loop_options = trace.loop_options, LoopOptions()
    # A loop over an array of shape () has one iteration, and no indices.
    bounds = space.bounds or [axis(0, 1)]
    loop: AbstractContextManager[list[Node]]
    loop = _serial(trace, bounds, options) if trace.depth or options.serial else _parallel(trace, bounds, options)
    with loop as counters:
        yield space.indices([Scalar(counter) for counter in counters[: len(space.bounds)]])
    if space.is_ndrange and trace.b.region[-1].op is ops.PARALLEL:
        _check_size(trace)


def _check_size(trace: Trace) -> None:
    """Inserts a check of the number of iterations before the parallel loop that was just emitted, if the check is free.

    On a GPU, the host must wait for a kernel that can fail. So a loop that could not fail otherwise gets no check. If
    it has too many iterations it runs without end, as it would in practice with a few less.
    """
    b, loop = trace.b, trace.b.region[-1]
    if not may_saturate(loop.args):
        return
    is_certain = all(bound.op is ops.CONST for bound in loop.args)
    if is_certain or trace.config.debug or any(node.op is ops.FAIL for node in walk_with_callees([loop])):
        b.region.pop()
        b.position = loop.position
        fits = b(ops.LT, count_iterations(b, loop.args, extents_of(b, loop.args)), MOST_ITERATIONS)
        trace.check(fits, "This ndrange has 2**62 iterations or more, and would never end.")
        b.region.append(loop)


@contextmanager
def _serial(trace: Trace, bounds: _Bounds, options: LoopOptions) -> Iterator[list[Node]]:
    hints = (Hint.AS_WRITTEN,) if options.vectorise is False else ()
    with ExitStack() as stack:
        loops = [stack.enter_context(trace.b.nested(ops.FOR, pair, hints=hints)) for pair in bounds]
        with trace.inside(trace.b.region):
            yield loops


@contextmanager
def _parallel(trace: Trace, bounds: _Bounds, options: LoopOptions) -> Iterator[list[Node]]:
    b, config = trace.b, trace.config
    runs_once = all(begin.op is end.op is ops.CONST and int(end.attr) - int(begin.attr) <= 1 for begin, end in bounds)
    loop = trace.parallel = ParallelLoopState(options.block_dim or config.default_gpu_block_dim, runs_once)
    with b.nested(ops.PARALLEL, tuple(bound for pair in bounds for bound in pair)) as node, trace.inside(b.region):
        yield [b.emit(ops.INDEX, begin.type, attr=number) for number, (begin, _) in enumerate(bounds)]
    # The options are set last, since only the body shows whether the loop uses blocks.
    block_dim = loop.block_dim if loop.uses_blocks else options.block_dim
    threads = 1 if config.cpu_max_num_threads == 1 else options.threads
    node.attr = ParallelOptions(
        block_dim, threads, config.debug and loop.uses_blocks, config.fast_math, options.vectorise
    )
    trace.parallel = None
