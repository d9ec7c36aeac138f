"""The sparse lowering: rewrites the accesses to virtual buffers into accesses to the arrays of sparse trees.

    for i in x:                for slot, k in (slots in use, range(8)):
        y[i + 1] = x[i]   =>       i = 8 * origin[slot] + k
                                   y_contents[activate((i + 1) // 8), (i + 1) % 8] = x_contents[slot, k]

Requires: no calls but those of composite functions, no `random`, and the IR's slots forwarded.
Ensures: no virtual buffer remains, a parallel loop over a node runs over the node's active sparse blocks, and garbage
is collected after the loop that made it.
"""

from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from typing import NamedTuple

from quadrants._sparse import collection, loops
from quadrants._sparse.arrays import Digits
from quadrants._sparse.boxes import AccessBox, find_boxes
from quadrants._sparse.cells import CellEmitter
from quadrants._sparse.elements import ElementEmitter
from quadrants._sparse.index_forms import ScopedBuilder, combined
from quadrants._sparse.levels import SparseLevel, TreeArray
from quadrants._sparse.pools import FIRST_SLOT
from quadrants._sparse.virtual import BufferMeaning, Role
from quadrants_codegen.analysis.linear import Linear
from quadrants_codegen.analysis.sharing import Sharing
from quadrants_codegen.ir import ops
from quadrants_codegen.ir.attributes import Buffer, Message, ParallelOptions, Position, Space
from quadrants_codegen.ir.extents import extents_of
from quadrants_codegen.ir.nodes import Hint, Node, Region, const, is_const, slot, walk, writes
from quadrants_codegen.ir.ops import Effect
from quadrants_codegen.ir.rewriter import Rewriter
from quadrants_codegen.ir.term import Term
from quadrants_codegen.ir.types import i32, i64, u1, void


class LoweringContext(NamedTuple):
    """The inputs that the ordinary lowering of a kernel shares with its lowerings for reverse mode."""

    meanings: Mapping[Buffer, BufferMeaning]
    # The levels that `qd.no_activate` has named.
    no_activate: Collection[SparseLevel]
    buffer: Callable[[TreeArray], Buffer]
    options: ParallelOptions  # The options of the parallel loops that the lowering adds.
    cpu_threads: int  # The number of workers. If it is 0, loops and accesses are not reshaped to suit the CPU.


class SparseLowerer(Rewriter):
    """The rewriter that lowers one kernel. It handles the loops itself, and leaves cells and elements to emitters."""

    b: ScopedBuilder

    def __init__(self, context: LoweringContext) -> None:
        super().__init__()
        self.b, self.context, self.meanings = ScopedBuilder(), context, context.meanings
        self.cells = CellEmitter(self.b, context.buffer, self.fail, self.activates, self.observe)
        self.forms, self.elements = self.cells.forms, ElementEmitter(self.cells, context.no_activate, self.loaded)
        self.elements.speculates = bool(context.cpu_threads)
        self.boxes: dict[Node, AccessBox] = {}
        self.garbage: dict[SparseLevel, None] = {}  # The pools to collect before the next parallel loop.
        self.lists: dict[SparseLevel, None] = {}  # The pools of lists, which are collected at the end of the kernel.
        # For a serial loop over a node: the pool's `end` before the loop, and the function that `listed` returned.
        self.listings: dict[SparseLevel, tuple[Term, Callable[[Term], Term]]] = {}

        # The rest is about the parallel loop that is being rewritten.
        # The variable in which a thread records a failure, as its number in `failures`.
        self.failure: Buffer | None = None
        self.failures: dict[tuple[str, Position | None], int] = {}
        self.owned: set[Buffer] = set()  # The fields of which no two iterations reach the same cell.
        self.marker: Node | None = None  # The load from a VISITS buffer, which marks a loop over a node.
        self.indices: list[Node] = []  # The values of the original loop's indices, if the new loop has other axes.
        self.iteration: Node | None = None  # The number of the original loop's iteration, in that case.

    def body(self, region: Region) -> Region:
        """Returns the lowered body of a kernel."""
        with self.b.into([]) as made:
            self.inline(region)
            self.garbage |= self.lists
            self.collect()
        return made

    def inline(self, region: Region) -> None:
        self.boxes |= find_boxes(region, self.meanings)
        super().inline(region)
        # `failure` is set only inside a parallel loop, where a collection cannot start its own parallel loops.
        if self.garbage and not self.failure and any(node.op is ops.PARALLEL for node in region):
            self.collect()

    def meaning(self, node: Node) -> BufferMeaning | None:
        """Returns the meaning of the virtual buffer that a node accesses, or None for any other node."""
        return self.meanings.get(node.attr) if node.op.effect in ops.ACCESSES else None

    def deactivates(self, node: Node) -> bool:
        """Returns whether a node deactivates a cell or empties a list."""
        meaning = self.meaning(node)
        return bool(meaning and not meaning.tree_array and node.op is ops.STORE and is_const(node.args[-1], 0))

    def is_append(self, node: Node) -> bool:
        meaning = self.meaning(node)
        return bool(meaning and meaning.role is Role.LENGTH and node.op is ops.ATOMIC_ADD)

    def visit(self, node: Node, args: tuple[Node, ...]) -> Node | None:
        """Lowers one node, and returns the value that replaces it, if it has one."""
        # Values are numbered as they are met, which fixes the order in which `IndexForms` adds up terms.
        order = self.forms.order
        for arg in args:
            order.setdefault(arg, len(order))
        # The new loop visits only active cells, so the test of that is always true.
        if node is self.marker:
            return const(u1, True)
        if meaning := self.meaning(node):
            return self.virtual_access(node, args, meaning)
        if node.op is ops.INDEX and self.indices:
            return self.indices[node.attr]  # type: ignore[no-any-return]
        if node.op is ops.ITERATION and self.iteration:
            return self.iteration
        # An earlier trip may have changed cells, so what is known of them before the loop may not hold inside it.
        if node.op in (*ops.LOOPS, ops.PARALLEL):
            if any(map(self.deactivates, walk([node]))):
                self.cells.deactivations += 1
            self.cells.changes += 1
        if node.op is ops.PARALLEL:
            self.parallel(node, args)
        elif node.op is ops.FOR and args[0].op is args[1].op is ops.CONST and args[0].attr < args[1].attr:
            with self.b.nested(ops.FOR, args, node.attr, node.hints) as index:
                self.values[node] = index
                # A known range often saves the division that finds a digit.
                self.forms.of(index, range(args[0].attr, args[1].attr))
                self.inline(node.regions[0])
        else:
            return self.copy(node, args)
        return None

    # ------------------------------------------------------------ what differentiation overrides

    def observe(self, level: SparseLevel) -> None:
        """Is called when what the kernel does depends on which of a level's cells are active."""

    def activates(self, level: SparseLevel) -> bool:
        """Is called before code that would activate a cell of the level, and returns whether to emit that code."""
        if level.lengths:
            self.lists[level] = None
        return True

    def deactivate(self, level: SparseLevel, digits: Digits) -> None:
        """Emits the deactivation of a cell, and notes the pools in which that may leave garbage."""
        self.cells.deactivate(level, digits)
        if level.pool and not level.lengths:  # An emptied list keeps its chunks.
            self.garbage[level] = None
        self.garbage |= dict.fromkeys(level.pooled_levels_below())

    def loaded(self, value: Node, tree_array: TreeArray, digits: Digits) -> Node:
        """Returns what the kernel sees of a value that was loaded from a field."""
        return value

    def listed(self, level: SparseLevel, end: Term) -> Callable[[Term], Term]:
        """Saves each pool slot's `live_cells` before a loop, and returns a function that loads that for a slot."""
        collection.list_blocks(self.cells, level, end, self.context.options)
        return lambda slot: self.cells.at(ops.LOAD, level.listed, slot)

    # ------------------------------------------------------------ accesses

    def virtual_access(self, node: Node, args: tuple[Node, ...], meaning: BufferMeaning) -> Node | None:
        """Emits what an access to a virtual buffer stands for, as the buffer's `Role` defines it."""
        cells = self.cells
        role, path, level, tree_array = meaning
        if tree_array and role is Role.CONTENTS:
            hints = node.hints
            if node.op is ops.STORE and self.marker is not None:
                # A loop over a node has no order that a program could rely on, so racing stores may be vectorised.
                hints += (Hint.WAS_ATOMIC,)
            if node.attr in self.owned:
                hints += (Hint.OWNED,)
            access = Node(node.op, node.type, args, node.attr, hints=hints)
            return self.elements.access(access, tree_array, self.boxes.get(node))
        digits = path.split([self.forms.of(index) for index in args[: len(path.axes)]], self.forms.divide)
        if tree_array:
            return cells.address(tree_array, digits).node
        if role is Role.LISTING:
            return self.listing(node, level, digits)
        if self.deactivates(node):
            self.deactivate(level, digits)
        elif node.op is ops.STORE:
            cells.activate(path.levels, digits)
        elif self.is_append(node):
            above = level.above.levels
            return self.elements.if_allowed(above, digits, lambda: cells.reserve(level, digits).node, const(i32, 0))
        else:
            return (cells.length(level, digits) if role is Role.LENGTH else cells.test(path.levels, digits)).node
        return None

    def listing(self, node: Node, level: SparseLevel, digits: Digits) -> Node | None:
        """Lowers an access to a LISTING buffer: a store lists the pool slots, and a load tests a cell's slot."""
        if node.op is ops.STORE:
            self.observe(level)
            end = self.cells.end(level)
            self.listings[level] = end, self.listed(level, end)
            return None
        end, listed = self.listings[level]
        slot = self.cells.find(level.path.levels, digits)
        # `listed` gives the number of live cells from the slot's first on, so a list's element must lie below that.
        place = self.forms.emit(digits[-1]) if level.lengths else 0
        return ((slot >= FIRST_SLOT) & (slot < end) & (listed(slot) > place)).node

    def fail(self, condition: Term, text: str) -> None:
        """Emits a failure of the launch, with the message `text`, if `condition` holds.

        Inside a parallel loop, the thread only records the failure, and the launch fails after the loop. A lane that
        left the loop here would force a mask on all the other lanes.
        """
        b = self.b
        if is_const(condition.node, 0):
            return
        with b.when(condition.node):
            if self.failure:
                number = self.failures.setdefault((text, b.position), len(self.failures) + 1)
                b.access(ops.ATOMIC_CAS, self.failure, (), 0, number)
            else:
                b.emit(ops.FAIL, attr=Message((text,), b.position))

    # ------------------------------------------------------------ parallel loops

    def collect(self) -> None:
        """Emits a garbage collection for each pool that may have garbage by now."""
        if not self.b.has_exited:
            for level in self.garbage:
                collection.collect(self.cells, level, self.context.options)
                self.cells.deactivations += 1
        self.garbage = {}

    def parallel(self, loop: Node, args: tuple[Node, ...]) -> None:
        """Emits a parallel loop, followed by the test for a failure inside it and by the collection of its garbage."""
        b, position = self.b, self.b.position
        self.collect()
        start = len(b.region)
        failure = self.failure = slot("failure", i32)
        self.failures = {}
        self.emit_parallel(loop, args)
        self.failure = self.marker = self.iteration = None
        self.indices = []
        self.owned = set()
        self.elements.usual_slots = {}
        if self.failures:
            # Only now is it known that the loop can fail, so the variable is cleared back at the loop's start.
            b.region.insert(start, Node(ops.STORE, void, (const(i32, 0),), failure, (), position))
            number = Term(b, b.load(failure))
            for (text, failed_at), code in self.failures.items():
                b.position = failed_at
                self.fail(number.eq(code), text)
        b.position = position
        self.collect()

    def emit_parallel(self, loop: Node, args: tuple[Node, ...]) -> None:
        """Emits the parallel loop itself: over sparse blocks if it is over a node, else in strips or as it is."""
        sharing, threads = Sharing(loop, set(), False), self.context.cpu_threads
        nodes = list(walk(loop.regions[0]))
        may_deactivate = any(map(self.deactivates, nodes))
        self.find_hints(sharing, may_deactivate)
        uses_gpu_blocks = sharing.communicates or any(each.space is Space.SHARED for each in sharing.accesses)
        may_reshape = threads and not uses_gpu_blocks and not any(node.op is ops.PRINT for node in nodes)
        appends = sum(self.is_append(node) and not sharing.has_invariant_cell(node) for node in nodes)
        if may_reshape and loops.is_faster_on_one_thread(nodes, appends, threads):
            loop = Node(loop.op, void, loop.args, replace(loop.attr, threads=1), loop.regions, loop.position)
        visits = (node for node in loop.regions[0] if (meaning := self.meaning(node)) and meaning.role is Role.VISITS)
        if marker := next(visits, None):
            # An atomic whose result is used is done once for a whole row, but not inside a serial loop. Tiling would
            # put it inside one.
            uses_result = any(node.op.effect is Effect.UPDATE and node in sharing.used for node in nodes)
            path = self.meanings[marker.attr].path
            tiling = loops.tiling_of(path, not may_deactivate) if may_reshape and not uses_result else loops.Tiling()
            self.marker = marker
            self.over_sparse_blocks(loop, args, tiling, may_deactivate, uses_gpu_blocks)
        elif may_reshape and (length := loops.strip_length(loop, self.meanings)):
            with loops.over_strips(self.cells, args, length, loop.attr) as indices:
                self.indices = indices
                self.number_iteration(args)
                self.inline(loop.regions[0])
        else:
            self.copy(loop, args)

    def find_hints(self, sharing: Sharing, may_deactivate: bool) -> None:
        """Finds the fields whose cells each iteration owns, and those into which the loop only accumulates.

        Later passes cannot see through a look-up, so the accesses get hints that say what the logical indices show.
        """
        for buffer, accesses in sharing.accesses.items():
            tree_array = self.meanings[buffer].tree_array if buffer in self.meanings else None
            if not tree_array or not any(map(writes, accesses)):
                continue
            if sharing.is_owned(buffer) and not may_deactivate:
                self.owned.add(buffer)
            elif self.context.cpu_threads and (pooled := tree_array.path.pooled):
                if all(node.op.combines and node not in sharing.used for node in accesses):
                    self.elements.usual_slots[tree_array] = self.cells.usual_end(pooled)

    def number_iteration(self, bounds: tuple[Node, ...]) -> None:
        """Emits the iteration's original number, so that random numbers depend on a cell and not on its slot."""
        b, total = self.b, self.cells.number(0).cast(i64)
        for index, begin, extent in zip(self.indices, bounds[::2], extents_of(b, bounds)):
            total = total * Term(b, extent) + (Term(b, index).cast(i64) - Term(b, begin).cast(i64))
        self.iteration = total.node

    def over_sparse_blocks(
        self, loop: Node, bounds: tuple[Node, ...], tiling: loops.Tiling, may_deactivate: bool, uses_gpu_blocks: bool
    ) -> None:
        """Emits a loop over a node as a loop over the pool slots in use, and over the cells of their sparse blocks.

        A cell's indices follow from the origin of its slot, so the loop's own cell needs no look-up.
        """
        assert self.marker
        b, cells, forms, path = self.b, self.cells, self.forms, self.meanings[self.marker.attr].path
        self.observe(path.levels[-1])
        pooled = path.pooled
        end = cells.end(pooled) if pooled else None
        listed = self.listed(pooled, end) if pooled and end else None
        with loops.SparseBlockLoop(cells, path, end, tiling, loop.attr) as blocks:
            index: dict[int, Linear] = {}
            if pooled and listed:
                count = listed(blocks.slot)
                b.exit_if(count.eq(0).node, ops.CONTINUE)
                index = dict(zip(pooled.cell.axes, cells.origin(pooled, blocks.slot)))
            inner = blocks.enter_block()
            if pooled and pooled.lengths:
                b.exit_if((forms.emit(inner[0]) >= count).node, ops.CONTINUE)
            for (axis, extent), digit in zip(path.digits[path.slot_rank :], inner):
                index[axis] = combined([(index[axis], extent), (digit, 1)]) if axis in index else digit
            logical = [index[axis] for axis in path.axes]
            digits = path.split(logical, forms.divide)
            if flags := path.levels[-1].flags:
                b.exit_if(cells.at(ops.LOAD, flags, blocks.slot, digits).eq(0).node, ops.CONTINUE)
            if not may_deactivate:
                for level in path.levels:
                    cells.note_active(level, digits, blocks.slot if level.path.pooled is pooled else None)
            self.indices = [forms.emit(form).node for form in logical]
            if not uses_gpu_blocks:
                self.number_iteration(bounds)
            self.inline(loop.regions[0])
