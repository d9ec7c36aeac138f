"""Rewrites the accesses to virtual buffers into accesses to the arrays of sparse trees.

Requires: no calls, but those of composite functions; no `random`; slots forwarded. Ensures: no virtual buffer remains,
a parallel loop over a node runs over the node's active blocks, and garbage is collected after the loop that made it.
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
    """What all lowerings of one kernel have in common."""

    meanings: Mapping[Buffer, BufferMeaning]
    no_activate: Collection[SparseLevel]
    buffer: Callable[[TreeArray], Buffer]
    options: ParallelOptions  # For the loops that are added.
    cpu_threads: int  # Unless this is 0, loops and accesses get the forms that the CPU is best at.


class SparseLowerer(Rewriter):
    b: ScopedBuilder

    def __init__(self, context: LoweringContext) -> None:
        super().__init__()
        self.b, self.context, self.meanings = ScopedBuilder(), context, context.meanings
        self.cells = CellEmitter(self.b, context.buffer, self.fail, self.activates, self.observe)
        self.forms, self.elements = self.cells.forms, ElementEmitter(self.cells, context.no_activate, self.loaded)
        self.elements.speculates = bool(context.cpu_threads)
        self.boxes: dict[Node, AccessBox] = {}
        self.garbage: dict[SparseLevel, None] = {}  # The pools to collect before the next parallel loop.
        self.lists: dict[SparseLevel, None] = {}  # Those to collect at the end of the kernel.
        self.listings: dict[
            SparseLevel, tuple[Term, Callable[[Term], Term]]
        ] = {}  # For serial loops: `end` and `listed`.
        # The rest is about the parallel loop that is being rewritten.
        self.failure: Buffer | None = None  # The number of a message in `failures`, from 1.
        self.failures: dict[tuple[str, Position | None], int] = {}
        self.owned: set[Buffer] = set()  # The fields of which no two iterations reach the same cell.
        self.marker: Node | None = None  # The load that says that the loop is one over a node.
        self.indices: list[Node] = []  # If the loop has other axes now, the indices that it had,
        self.iteration: Node | None = None  # and the number of the iteration that it had.

    def body(self, region: Region) -> Region:
        with self.b.into([]) as made:
            self.inline(region)
            self.garbage |= self.lists
            self.collect()
        return made

    def inline(self, region: Region) -> None:
        self.boxes |= find_boxes(region, self.meanings)
        super().inline(region)
        if self.garbage and not self.failure and any(node.op is ops.PARALLEL for node in region):
            self.collect()

    def meaning(self, node: Node) -> BufferMeaning | None:
        return self.meanings.get(node.attr) if node.op.effect in ops.ACCESSES else None

    def deactivates(self, node: Node) -> bool:
        meaning = self.meaning(node)
        return bool(meaning and not meaning.tree_array and node.op is ops.STORE and is_const(node.args[-1], 0))

    def is_append(self, node: Node) -> bool:
        meaning = self.meaning(node)
        return bool(meaning and meaning.role is Role.LENGTH and node.op is ops.ATOMIC_ADD)

    def visit(self, node: Node, args: tuple[Node, ...]) -> Node | None:
        order = self.forms.order
        for arg in args:
            order.setdefault(arg, len(order))
        if node is self.marker:
            return const(u1, True)
        if meaning := self.meaning(node):
            return self.virtual_access(node, args, meaning)
        if node.op is ops.INDEX and self.indices:
            return self.indices[node.attr]  # type: ignore[no-any-return]
        if node.op is ops.ITERATION and self.iteration:
            return self.iteration
        if node.op in (*ops.LOOPS, ops.PARALLEL):  # What an earlier trip has changed is not known at the next.
            self.cells.deactivations += any(map(self.deactivates, walk([node])))
            self.cells.changes += 1
        if node.op is ops.PARALLEL:
            self.parallel(node, args)
        elif node.op is ops.FOR and args[0].op is args[1].op is ops.CONST and args[0].attr < args[1].attr:
            with self.b.nested(ops.FOR, args, node.attr, node.hints) as self.values[node]:
                self.forms.of(self.values[node], range(args[0].attr, args[1].attr))
                self.inline(node.regions[0])
        else:
            return self.copy(node, args)
        return None

    # ------------------------------------------------------------ what differentiation overrides

    def observe(self, level: SparseLevel) -> None:
        """Told that what the kernel does depends on which of a level's cells are active."""

    def activates(self, level: SparseLevel) -> bool:
        """Asked before the code that activates a cell of the level."""
        if level.lengths:
            self.lists[level] = None
        return True

    def deactivate(self, level: SparseLevel, digits: Digits) -> None:
        self.cells.deactivate(level, digits)
        self.garbage |= dict.fromkeys([level] * bool(level.pool and not level.lengths) + level.pooled_levels_below())

    def loaded(self, value: Node, tree_array: TreeArray, digits: Digits) -> Node:
        """What the kernel sees of a value that was loaded from a field."""
        return value

    def listed(self, level: SparseLevel, end: Term) -> Callable[[Term], Term]:
        """Gives what tells `Cells.live_cells` for a slot, as it was before the loop."""
        collection.list_blocks(self.cells, level, end, self.context.options)
        return lambda slot: self.cells.at(ops.LOAD, level.listed, slot)

    # ------------------------------------------------------------ accesses

    def virtual_access(self, node: Node, args: tuple[Node, ...], meaning: BufferMeaning) -> Node | None:
        cells, (role, path, level, tree_array) = self.cells, meaning
        if tree_array and role is Role.CONTENTS:
            # A loop over blocks has no order that a program could rely on, so its races may have lanes.
            hints = (Hint.WAS_ATOMIC,) * (node.op is ops.STORE and self.marker is not None)
            hints += (Hint.OWNED,) * (node.attr in self.owned)
            access = Node(node.op, node.type, args, node.attr, hints=node.hints + hints)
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
        if node.op is ops.STORE:
            self.observe(level)
            self.listings[level] = (end := self.cells.end(level)), self.listed(level, end)
            return None
        (end, listed), slot = self.listings[level], self.cells.find(level.path.levels, digits)
        place = self.forms.emit(digits[-1]) if level.lengths else 0
        return ((slot >= FIRST_SLOT) & (slot < end) & (listed(slot) > place)).node

    def fail(self, condition: Term, text: str) -> None:
        """A lane that left its loop here would cost all the others a mask, so the launch fails after the loop."""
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
        for level in self.garbage if not self.b.has_exited else ():
            collection.collect(self.cells, level, self.context.options)
            self.cells.deactivations += 1
        self.garbage = {}

    def parallel(self, loop: Node, args: tuple[Node, ...]) -> None:
        b, position = self.b, self.b.position
        self.collect()
        start, failure = len(b.region), slot("failure", i32)
        self.failure, self.failures = failure, {}
        self.emit_parallel(loop, args)
        self.failure, self.marker, self.iteration, self.indices = None, None, None, []
        self.owned, self.elements.usual_slots = set(), {}
        if self.failures:
            b.region.insert(start, Node(ops.STORE, void, (const(i32, 0),), failure, (), position))
            number = Term(b, b.load(failure))
            for (text, b.position), code in self.failures.items():
                self.fail(number.eq(code), text)
        b.position = position
        self.collect()

    def emit_parallel(self, loop: Node, args: tuple[Node, ...]) -> None:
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
            # A counter is reserved from for a whole row at once, but not within a serial loop.
            counts = any(node.op.effect is Effect.UPDATE and node in sharing.used for node in nodes)
            path = self.meanings[marker.attr].path
            tiling = loops.tiling_of(path, not may_deactivate) if may_reshape and not counts else loops.Tiling()
            self.marker = marker
            self.over_sparse_blocks(loop, args, tiling, may_deactivate, uses_gpu_blocks)
        elif may_reshape and (length := loops.strip_length(loop, self.meanings)):
            with loops.over_strips(self.cells, args, length, loop.attr) as self.indices:
                self.number_iteration(args)
                self.inline(loop.regions[0])
        else:
            self.copy(loop, args)

    def find_hints(self, sharing: Sharing, may_deactivate: bool) -> None:
        """Later passes cannot see through a look-up, so they are told what the logical indices show."""
        for buffer, accesses in sharing.accesses.items():
            if (
                (meaning := self.meanings.get(buffer))
                and (tree_array := meaning.tree_array)
                and any(map(writes, accesses))
            ):
                if sharing.is_owned(buffer) and not may_deactivate:
                    self.owned.add(buffer)
                elif self.context.cpu_threads and (pooled := tree_array.path.pooled):
                    if all(node.op.combines and node not in sharing.used for node in accesses):
                        self.elements.usual_slots[tree_array] = self.cells.usual_end(pooled)

    def number_iteration(self, bounds: tuple[Node, ...]) -> None:
        """So that random numbers follow from a cell's indices, and not from its slot."""
        b, total = self.b, self.cells.number(0).cast(i64)
        for index, begin, extent in zip(self.indices, bounds[::2], extents_of(b, bounds)):
            total = total * Term(b, extent) + (Term(b, index).cast(i64) - Term(b, begin).cast(i64))
        self.iteration = total.node

    def over_sparse_blocks(
        self, loop: Node, bounds: tuple[Node, ...], tiling: loops.Tiling, may_deactivate: bool, uses_gpu_blocks: bool
    ) -> None:
        assert self.marker
        b, cells, forms, path = self.b, self.cells, self.forms, self.meanings[self.marker.attr].path
        self.observe(path.levels[-1])
        end = cells.end(pooled) if (pooled := path.pooled) else None
        listed = self.listed(pooled, end) if pooled and end else None
        with loops.SparseBlockLoop(cells, path, end, tiling, loop.attr) as blocks:
            index: dict[int, Linear] = {}
            if pooled and listed:
                b.exit_if((count := listed(blocks.slot)).eq(0).node, ops.CONTINUE)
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
            for level in path.levels if not may_deactivate else ():
                cells.note_active(level, digits, blocks.slot if level.path.pooled is pooled else None)
            self.indices = [forms.emit(form).node for form in logical]
            if not uses_gpu_blocks:
                self.number_iteration(bounds)
            self.inline(loop.regions[0])
