"""Rewrites a kernel with loops over cells, so that its schedule repeats each such loop until no cell can go on.

The body of the loop becomes a coroutine, which is suspended wherever a push or a pop must wait. In one *round*, each
thread has a share of the cells, and keeps resuming those that can go on until none can. A second parallel loop then
looks for cells that another thread has unblocked meanwhile:

    repeat:
        parallel for each thread:
            while any of its cells can go on: resume those cells
        parallel for each cell: check whether it can go on
    until no cell can go on

A *stage* is a loop over cells, together with the code between it and the previous one. A launch ends in the stage whose
cells wait for the host, and the next launch skips ahead to that stage. Scratch memory lasts for only one launch, so the
values that cross between tasks are moved to persistent arrays that belong to this kernel.
"""

from dataclasses import dataclass, field

from quadrants._config import HOST, Config
from quadrants._devices.cores import usable_cores
from quadrants._frontend.binding import KernelTrace
from quadrants._pipe.links import AWAITED, NUMBER, SEEN, SITE, STOP_FIELDS, MirroredArray
from quadrants._pipe.rounds import HAS_BEGUN, STAGE, HostDriver, PipeStage
from quadrants._storage.base import Storage
from quadrants._storage.ndarray import make_ndarray
from quadrants_codegen.ir import ops
from quadrants_codegen.ir.attributes import Buffer, Label, ParallelOptions, Space
from quadrants_codegen.ir.nodes import Node, Region, accesses, const, extent, parallel_loop, walk_with_callees
from quadrants_codegen.ir.ops import Effect, Op
from quadrants_codegen.ir.rewriter import Rewriter
from quadrants_codegen.ir.schedule import Repeat, Step
from quadrants_codegen.ir.types import Type, i32, i64, u1, void
from quadrants_codegen.passes.pipeline import KERNEL_PASSES
from quadrants_codegen.passes.tasks import split_tasks
from quadrants_codegen.passes.yields import FINISHED, RUNNING, YIELD, Frame, resumable, stored_as, with_plain_loops
from quadrants_codegen.target import Lowering

# This op marks a parallel loop as a loop over cells. Its attribute is a `CellLoop`.
CELLS = Op("cells", Effect.ACTION, 0, result=void, attribute=(object,))
_FINISHED, _WAITS, _CAN_GO_ON = range(3)  # The states of a cell after a round.


@dataclass(eq=False)
class CellLoop:
    """A loop over cells in the IR: the number of local cells, the buffer of their table, and the pipes that it uses."""

    cells: int
    table: Buffer
    stage: PipeStage = field(default_factory=PipeStage)
    waits: list[tuple[Buffer, Buffer]] = field(default_factory=list)  # The stops and the counters of each pipe.


def capture(trace: KernelTrace, storage: Storage, name: str) -> Buffer:
    """Passes an ndarray to the kernel as a hidden parameter, and returns its buffer.

    An ndarray's extents come with the launch, so the code is the same for any grid, rank and number of slots.
    """
    storage._name = name
    return trace._capture(storage)._buffer


def make_resumable(trace: KernelTrace) -> HostDriver:
    """Rewrites the traced kernel in place as this module describes, and returns the driver that launches it."""
    kernel, b = trace.kernel, trace.b
    progress = MirroredArray(2)
    is_random = any(node.op is ops.RANDOM for node in walk_with_callees(kernel.body))
    steps = split_tasks(Lowering(trace.target).run(kernel, *KERNEL_PASSES))
    with b.into([]) as body:
        progress_buffer = capture(trace, progress.storage, "pipe.progress")
        stage, has_begun = (b.load(progress_buffer, [const(i32, cell)]) for cell in (STAGE, HAS_BEGUN))
        rewriter = _StageRewriter(trace, b.variable("stage", stage), b.variable("is_first", b(ops.EQ, has_begun, 0)))
        rewriter.emit_steps(steps)
        rewriter.return_results()
        b.store(progress_buffer, b.load(rewriter.stage), [const(i32, STAGE)])
        b.store(progress_buffer, True, [const(i32, HAS_BEGUN)])
    kernel.body = body
    return HostDriver(rewriter.stages, rewriter.has_tail, progress, is_random)


def _max_threads(config: Config) -> int:
    """Returns the most threads that a round may use.

    The CPU gets one for each worker, so that the cells which share a thread take turns within a round. Other backends
    get a thread for each cell.
    """
    if config.arch is not HOST:
        return i32.highest
    return config.cpu_max_num_threads if config.cpu_max_num_threads > 0 else usable_cores()


class _StageRewriter(Rewriter):
    """Copies a kernel's tasks into a new body, in which each task runs only if the launch has reached its stage."""

    def __init__(self, trace: KernelTrace, stage: Buffer, is_first: Buffer) -> None:
        """Takes two slots: `stage` holds the stage that is to run, and `is_first` whether that starts or resumes."""
        super().__init__()
        self.trace, self.b, self.stage, self.is_first = trace, trace.b, stage, is_first
        self.threads = const(i32, _max_threads(trace.config))
        self.stages: list[PipeStage] = []
        self.has_tail = False  # Whether code follows the last stage.
        # The array that replaces each buffer in scratch memory.
        self.persistent: dict[Buffer, Buffer] = {}
        # While a cell's body is copied, this has the replacements for its `index` and `iteration` nodes.
        self.positions: dict[Op, Node] = {}

    def allocate(self, name: str, type: Type, shape: tuple[int, ...]) -> Buffer:
        return capture(self.trace, make_ndarray(stored_as(type), (), shape), name)

    def is_in_stage(self) -> Node:
        """Emits the test of whether the launch has reached the stage that is being rewritten."""
        return self.b(ops.EQ, self.b.load(self.stage), len(self.stages))

    def is_due(self) -> Node:
        """Emits the test of whether this stage's ordinary code should run. That code runs once, before the cells."""
        return self.b(ops.AND, self.is_in_stage(), self.b.load(self.is_first))

    def emit_steps(self, steps: list[Step[Region]]) -> None:
        b = self.b
        for step in steps:
            if not isinstance(step, Repeat):
                self.emit_task(step)
                continue
            end = Label()
            with b.labelled(end), b.loop():
                b.exit_if(b(ops.NOT, self.is_due()), ops.LEAVE, end)
                self.emit_steps(step.steps)
                b.exit_if(b.cast(b.load(self.persistent[step.until]), u1), ops.LEAVE, end)

    def emit_task(self, task: Region) -> None:
        """Copies one task.

        A parallel loop must stay at the top level, so it is skipped by giving it no iterations, and not by an `if`.
        """
        b, loop = self.b, parallel_loop(task)
        self.has_tail = True
        if loop is None:
            with b.when(self.is_due()):
                self.inline(task)
            return
        self.inline(task[: task.index(loop)])
        begin, end, *rest = (self.values.get(arg, arg) for arg in loop.args)
        b.position = loop.position
        if cells := next((node.attr for node in loop.regions[0] if node.op is CELLS), None):
            self.emit_rounds(cells, loop, b(ops.SELECT, self.is_in_stage(), end, begin))
            self.stages.append(cells.stage)
            self.has_tail = False
            return
        with b.nested(ops.PARALLEL, (begin, b(ops.SELECT, self.is_due(), end, begin), *rest), loop.attr):
            self.inline(loop.regions[0])

    def emit_rounds(self, cells: CellLoop, loop: Node, count: Node) -> None:
        """Emits the rounds of a loop over cells. `count` is the number of cells, or 0 if this launch skips them."""
        b, zero = self.b, const(i32, 0)
        is_in_stage = self.is_in_stage()
        found = b.variable("found", zero)  # The highest state of any cell after the round.
        end = Label()
        with b.labelled(end), b.loop():
            with b.nested(ops.PARALLEL, (zero, b(ops.MIN, count, self.threads)), loop.attr):
                self.emit_thread(cells, loop.regions[0])
            b.position = loop.position
            b.store(found, zero)
            with b.nested(ops.PARALLEL, (zero, count), ParallelOptions()):
                cell = b.emit(ops.INDEX, i32, attr=0)
                state = b(ops.SELECT, self.can_go_on(cells, cell, ops.LOAD), const(i32, _CAN_GO_ON), zero)
                for stops, _ in cells.waits:
                    # A cell's site is 0 if it has finished, and at least 1 if it waits, so the minimum is its state.
                    state = b(ops.MAX, state, b(ops.MIN, b.load(stops, [cell, const(i32, SITE)]), _WAITS))
                b.access(ops.ATOMIC_MAX, found, (), state)
            # After this stage's first round, its cells resume. A launch that skips the stage leaves `is_first` alone.
            b.store(self.is_first, b(ops.AND, b.load(self.is_first), b(ops.NOT, is_in_stage)))
            b.exit_if(b(ops.NE, b.load(found), _CAN_GO_ON), ops.LEAVE, end)
        if cells.stage.pipes[0].transport.ranks == 1:  # Otherwise, only the host knows when all ranks have finished.
            with b.when(b(ops.AND, is_in_stage, b(ops.EQ, b.load(found), _FINISHED))):
                b.store(self.stage, len(self.stages) + 1)
                b.store(self.is_first, True)

    def can_go_on(self, loop: CellLoop, cell: Node, load: Op) -> Node:
        """Emits the test of whether the counter that a cell waits for has changed. `load` is the op that reads it."""
        b, has_changed = self.b, const(u1, False)
        for stops, counters in loop.waits:
            awaited, seen = (b.load(stops, [cell, const(i32, column)]) for column in (AWAITED, SEEN))
            has_changed = b(ops.OR, has_changed, b(ops.NE, b.access(load, counters, [awaited]), seen))
        return has_changed

    def return_results(self) -> None:
        """Copies the kernel's results from their persistent arrays back to scratch memory, for the host to read."""
        b = self.b
        if results := [cell for cell in self.trace.kernel.results if cell in self.persistent]:
            self.has_tail = True
            for cell in results:
                b.store(cell, b.cast(b.load(self.persistent[cell]), cell.type))

    def visit(self, node: Node, args: tuple[Node, ...]) -> Node | None:
        """Copies a node, and redirects an access to scratch memory to the persistent array that replaces it."""
        b, buffer = self.b, node.attr
        if node.op is CELLS:
            return None
        if node.op in self.positions:
            return self.positions[node.op]
        if node.op.effect not in ops.ACCESSES or buffer.space is not Space.SCRATCH:
            return self.copy(node, args)
        if buffer not in self.persistent:
            self.persistent[buffer] = self.allocate(buffer.name, buffer.type, buffer.shape)
        array, rank = self.persistent[buffer], len(buffer.shape)
        value = b.access(node.op, array, args[:rank], *(b.cast(value, array.type) for value in args[rank:]))
        return None if node.op is ops.STORE else b.cast(value, node.type)

    def emit_thread(self, loop: CellLoop, body: Region) -> None:
        """Emits one thread's part of a round, which goes over its share of the cells until none of them can go on."""
        b, cells = self.b, extent(loop.table, 0)
        number = b.cast(b.emit(ops.INDEX, i32, attr=0), i64)
        threads = b(ops.MIN, b.cast(self.threads, i64), cells)
        first, end = (b.cast(b(ops.QUOTIENT, b(ops.MUL, b(ops.ADD, number, k), cells), threads), i32) for k in (0, 1))
        starts = b.variable("starts", b.load(self.is_first))
        with b.loop():
            has_moved = b.variable("has_moved", const(u1, False))
            with b.count(first, end) as cell:
                is_fresh = b.load(starts)
                with b.when(b(ops.OR, is_fresh, self.can_go_on(loop, cell, ops.VOLATILE_LOAD))):
                    b.store(has_moved, True)
                    self.emit_cell(loop, body, cell, is_fresh)
            b.exit_if(b(ops.NOT, b.load(has_moved)))
            b.store(starts, False)

    def emit_cell(self, loop: CellLoop, body: Region, cell: Node, is_fresh: Node) -> None:
        """Emits the code that starts or resumes one cell, and saves the cell's variables if it is suspended.

        The variables stay in local memory while the cell runs, so a cell that never waits pays nothing for them.
        """
        b = self.b
        for stops, _ in loop.waits:
            for column in STOP_FIELDS:
                b.store(stops, 0, [cell, const(i32, column)])
        # The cell's number in the whole grid seeds its random numbers, so they do not depend on the ranks.
        number = b.cast(b.load(loop.table, [cell, const(i32, NUMBER)]), i64)
        self.positions = {ops.INDEX: cell, ops.ITERATION: number}
        plain = with_plain_loops(self.region(body), lambda node: node.op is YIELD)
        self.positions = {}
        program = resumable(plain, {buffer for buffer in accesses(plain) if buffer.space is Space.LOCAL})

        frame = Frame(program.state)
        arrays = {type: self.allocate("suspended", type, (loop.cells, size)) for type, size in frame.cells.items()}
        with b.when(is_fresh) as branch:
            b.store(program.point, RUNNING)
        with b.otherwise(branch):
            frame.restore(b, arrays, cell)
        b.region += program.region
        with b.when(b(ops.NE, b.load(program.point), FINISHED)):
            frame.save(b, arrays, cell)
