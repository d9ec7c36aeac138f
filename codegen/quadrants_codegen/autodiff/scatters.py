"""Two passes that remove atomics from an adjoint, in which every load of the primal has become an `atomic_add`."""

from typing import NamedTuple

from quadrants_codegen.analysis.linear import Linear
from quadrants_codegen.analysis.uniformity import is_known_at_launch, varying_values
from quadrants_codegen.autodiff.rules import zero
from quadrants_codegen.autodiff.structure import Structure
from quadrants_codegen.autodiff.workspaces import InitialContents, Workspace
from quadrants_codegen.ir import ops
from quadrants_codegen.ir.attributes import Buffer, Space
from quadrants_codegen.ir.extents import extents_of
from quadrants_codegen.ir.nodes import Hint, Node, Region, axes, const, extent, walk
from quadrants_codegen.ir.rewriter import Rewriter
from quadrants_codegen.ir.types import i32, i64, u1
from quadrants_codegen.passes.simplify import simplified

# The largest offset in a stencil. The temporaries' borders grow with it.
_FARTHEST_NEIGHBOUR = 8
_MOST_TEMPORARIES = 32  # A loop that would need more than this keeps its atomics.
# The ops by which a stencil clamps or wraps an index at the edges.
_EDGE_RULES = (ops.MIN, ops.MAX, ops.FLOOR_MOD, ops.TRUNC_MOD, ops.SELECT)


class _AtomicDelayer(Rewriter):
    """The base of both passes, which apply an `atomic_add` later than the adjoint would."""

    def __init__(self, body: Region, is_fast: bool) -> None:
        super().__init__()
        self.structure = Structure(body)
        self.fast = True if is_fast else None  # The attribute of the additions that are emitted.

    def can_wait(self, node: Node, loop: Node) -> bool:
        """Returns whether `node` is an `atomic_add` to a global cell that nothing reads before the end of the loop."""
        structure = self.structure
        if node.op is not ops.ATOMIC_ADD or node.attr.space is not Space.GLOBAL:
            return False
        readers = (other for other in structure.accesses[node.attr] if other.op is not ops.ATOMIC_ADD)
        is_read = any(structure.contains(loop, other) and structure.may_follow(node, other) for other in readers)
        return not is_read and structure.parallel(node) not in structure.communicating

    def recomputed(self, value: Node, loop: Node) -> Node:
        """Emits a pure value of a loop again, outside the loop, and returns it."""
        if not self.structure.contains(loop, value):
            return self.values.get(value, value)
        return self.b.emit(value.op, value.type, tuple(self.recomputed(arg, loop) for arg in value.args), value.attr)


def with_sums_in_registers(body: Region, is_fast: bool) -> Region:
    """Sums in a slot what all the trips of a serial loop add to one cell, and adds the sum once after the loop.

    for k: atomic_add g[i], f(k)   ->   total = 0; for k: total += f(k); atomic_add g[i], total
    """
    return _Sums(body, is_fast).region(body)


class _Sums(_AtomicDelayer):
    """The rewriter of `with_sums_in_registers`."""

    def __init__(self, body: Region, is_fast: bool) -> None:
        super().__init__(body, is_fast)
        # For each atomic, the slots for its sum and for whether any trip has reached it.
        self.totals: dict[Node, tuple[Buffer, Buffer]] = {}

    def visit(self, node: Node, args: tuple[Node, ...]) -> Node | None:
        """Replaces a delayed atomic by an update of its slot. Around a loop, emits the slots and the final atomics."""
        b = self.b
        if node in self.totals:
            total, is_reached = self.totals[node]
            b.store(total, b(ops.ADD, b.load(total), args[-1], attr=self.fast))
            b.store(is_reached, True)
            return None
        if node.op not in ops.LOOPS:
            return self.copy(node, args)
        varying = varying_values(node.regions[0], [node])
        cells: dict[object, Node] = {}  # The first atomic on each cell.
        for atomic in walk(node.regions[0]):
            # Outer loops are visited first, so an atomic waits for the outermost loop in which its cell stays the same.
            if atomic not in self.totals and self.can_wait(atomic, node) and varying.isdisjoint(atomic.indices):
                first = cells.setdefault((atomic.attr, atomic.indices), atomic)
                self.totals[atomic] = self.totals.get(first) or (
                    b.variable("total", zero(atomic.type)),
                    b.variable("is_reached", const(u1, False)),
                )
        self.copy(node, args)
        for atomic in cells.values():
            b.position = atomic.position
            total, is_reached = self.totals[atomic]
            with b.when(b.load(is_reached)):  # Otherwise the cell may not exist.
                b.access(ops.ATOMIC_ADD, atomic.attr, [self.recomputed(i, node) for i in atomic.indices], b.load(total))
        return None


def with_gathers(body: Region, is_fast: bool) -> tuple[Region, list[Workspace]]:
    """Turns the scatter in the adjoint of a stencil into a gather. Returns the body and its temporary arrays.

    An iteration stores what it would add to its neighbours in its own cell of a temporary array. A second loop then
    sums, for each cell, what its neighbours have stored. The temporaries have a border of zeros, so the sum needs no
    test.

        parallel i:                       parallel i: t[i] = v
            atomic_add g[i - 1], v   ->   parallel i: atomic_add g[i], t[i + 1] + t[i - 1]
            atomic_add g[i + 1], v

    Each iteration owns the cell of the one atomic that remains, so `relax_atomics` can make it plain.
    """
    body = simplified(body)
    rewriter = _Gathers(body, is_fast)
    return rewriter.region(body), rewriter.workspaces


class _Neighbour(NamedTuple):
    """An `atomic_add` whose cell lies at a constant offset from the iteration's own."""

    atomic: Node
    columns: tuple[int | Linear, ...]  # For each index, the axis of the loop that it follows, or its fixed value.
    offsets: tuple[int, ...]  # Along each axis of the loop.
    # False if an index is clamped or wrapped. The offsets are then wrong at the edges, where the atomic must stay.
    is_certain: bool


class _Gathers(_AtomicDelayer):
    """Splits each parallel loop that has stencils into a loop that fills the temporaries, and loops that gather."""

    def __init__(self, body: Region, is_fast: bool) -> None:
        super().__init__(body, is_fast)
        self.workspaces: list[Workspace] = []
        self.parts: dict[Node, tuple[_Neighbour, Buffer]] = {}  # The slot for what each atomic would add.
        # The indices of the parallel loop that is being emitted.
        self.indices: list[Node] = []

    def follows(self, index: Node) -> tuple[int, int, bool] | None:
        """Returns the axis and the offset of an index such as `i + 1` or `min(i + 1, n)`, or None for any other index.

        The third result is true for the first kind, which is never clamped or wrapped.
        """
        terms, offset = self.structure.linear[index]
        if len(terms) != 1 or abs(offset) > _FARTHEST_NEIGHBOUR:
            return None
        ((term, factor),) = terms
        if factor == 1 and term.op is ops.INDEX:
            return term.attr, offset, True
        if factor != 1 or term.op not in _EDGE_RULES:
            return None
        operands = term.args[1:] if term.op is ops.SELECT else term.args
        for operand in operands:
            if inner := self.follows(operand):
                axis, inner_offset, _ = inner
                return axis, inner_offset + offset, False
        return None

    def neighbour(self, atomic: Node, loop: Node) -> _Neighbour | None:
        """Describes an atomic whose indices follow each axis of the loop once, or else returns None."""
        columns: list[int | Linear] = []
        offsets: dict[int, int] = {}
        is_certain = True
        for index in atomic.indices:
            if is_known_at_launch(index):
                columns.append(self.structure.linear[index])
                continue
            if not (found := self.follows(index)):
                return None
            axis, offset, is_plain = found
            if axis in offsets or index.type is not i32:
                return None
            columns.append(axis)
            offsets[axis] = offset
            is_certain = is_certain and is_plain
        if len(offsets) != len(axes(loop)):
            return None
        return _Neighbour(atomic, tuple(columns), tuple(offsets[axis] for axis in sorted(offsets)), is_certain)

    def stencils(self, loop: Node) -> list[list[_Neighbour]]:
        """Returns the loop's stencils. Each is a list of atomics that may add to the same cells, at several offsets.

        The atomic on the iteration's own cell is left out, and stays as it is, unless an index of the stencil is
        clamped or wrapped.
        """
        if not all(bound.type is i32 and is_known_at_launch(bound) for bound in loop.args):
            return []
        groups: dict[object, list[_Neighbour]] = {}
        for node in walk(loop.regions[0]):
            # An atomic in an inner loop may run several times, but its slot holds only one value.
            if self.can_wait(node, loop) and not self.structure.loops(node):
                if found := self.neighbour(node, loop):
                    groups.setdefault((node.attr, found.columns), []).append(found)
        stencils = []
        for group in groups.values():
            if len({each.offsets for each in group}) == 1:  # No two iterations add to one cell, but for the edges.
                continue
            if all(each.is_certain for each in group):
                stencils.append([each for each in group if any(each.offsets)])
            else:
                stencils.append(group)
        return stencils

    def temporary_key(self, neighbour: _Neighbour) -> object:
        """Returns a key that is equal for neighbours that are certain to get one value, and so share a temporary."""
        atomic = neighbour.atomic
        return (atomic.args[-1], self.structure.paths[atomic]) if neighbour.is_certain else atomic

    def visit(self, node: Node, args: tuple[Node, ...]) -> Node | None:
        """Replaces a stencil's atomic by a store to its slot, and splits a parallel loop that has stencils."""
        if node in self.parts:
            self.hold(node, args)
            return None
        stencils = self.stencils(node) if node.op is ops.PARALLEL else []
        keys = {each: self.temporary_key(each) for stencil in stencils for each in stencil}
        if not 0 < len(set(keys.values())) <= _MOST_TEMPORARIES:
            return self.copy(node, args)
        # The gather runs as far beyond the loop's bounds as the offsets reach, and looks back by an offset from there.
        # So each side of a temporary needs a border as wide as the whole stencil.
        offsets_by_axis = zip(*(each.offsets for each in keys))
        borders = [max(offsets) - min(offsets) for offsets in offsets_by_axis]
        b = self.b
        shape = [b(ops.ADD, length, 2 * border) for length, border in zip(extents_of(b, args), borders)]
        temporaries = {
            key: Workspace.of("parts", each.atomic.type, shape, InitialContents.LEFTOVERS) for each, key in keys.items()
        }
        self.workspaces += temporaries.values()
        # The origin is the iteration that would own a temporary's first cell.
        origins = [b(ops.SUB, begin, border) for begin, border in zip(args[::2], borders)]
        with b.nested(ops.PARALLEL, args, node.attr):
            self.indices = [b.emit(ops.INDEX, i32, attr=axis) for axis in range(len(origins))]
            slots = {key: b.variable("part", const(each.buffer.type, 0)) for key, each in temporaries.items()}
            self.parts = {each.atomic: (each, slots[key]) for each, key in keys.items()}
            self.inline(node.regions[0])
            own = [b(ops.SUB, index, origin) for index, origin in zip(self.indices, origins)]
            for key, temporary in temporaries.items():
                b.store(temporary.buffer, b.load(slots[key]), own)
        # Stencils share a gathering loop if they are on one array, and their indices follow the same axes of the loop.
        by_domain: dict[object, list[list[_Neighbour]]] = {}
        for stencil in stencils:
            followed = tuple(column if isinstance(column, int) else None for column in stencil[0].columns)
            by_domain.setdefault((stencil[0].atomic.attr, followed), []).append(stencil)
        for group in by_domain.values():
            self.gather(node, group, {each: temporaries[key].buffer for each, key in keys.items()}, origins)
        return None

    def hold(self, atomic: Node, args: tuple[Node, ...]) -> None:
        """Stores an atomic's value in its slot, for the gather to add.

        Where clamping or wrapping has moved the atomic's cell, the slot gets zero, and the atomic itself runs.
        """
        b = self.b
        neighbour, slot = self.parts[atomic]
        is_elsewhere = const(u1, False)
        if not neighbour.is_certain:
            for index, axis in zip(args, neighbour.columns):
                if isinstance(axis, int):
                    expected = b(ops.ADD, self.indices[axis], neighbour.offsets[axis])
                    is_elsewhere = b(ops.OR, is_elsewhere, b(ops.NE, index, expected))
        b.store(slot, b(ops.SELECT, is_elsewhere, const(slot.type, 0), args[-1]))
        with b.nested(ops.IF, (is_elsewhere,), hints=(Hint.RARE,)):
            self.copy(atomic, args)

    def gather(
        self, loop: Node, stencils: list[list[_Neighbour]], sources: dict[_Neighbour, Buffer], origins: list[Node]
    ) -> None:
        """Emits a parallel loop over those cells of an array that the stencils reach, which sums the temporaries.

        `sources` has each neighbour's temporary, and `origins` is the iteration that would own a temporary's first
        cell.
        """
        b, first = self.b, stencils[0][0]
        bounds: list[Node] = []
        array = first.atomic.attr
        for axis, (begin, end) in enumerate(axes(loop)):
            offsets = [each.offsets[axis] for stencil in stencils for each in stencil]
            size = b.cast(extent(array, first.columns.index(axis)), i32)
            begin, end = self.values.get(begin, begin), self.values.get(end, end)
            bounds += b(ops.MAX, b(ops.ADD, begin, min(offsets)), 0), b(ops.MIN, b(ops.ADD, end, max(offsets)), size)
        with b.nested(ops.PARALLEL, tuple(bounds), loop.attr):
            cell = [b.emit(ops.INDEX, i32, attr=axis) for axis in range(len(origins))]
            for stencil in stencils:
                total = zero(array.type)
                for each in stencil:
                    # The iteration that would have added to this cell lies at the opposite offset.
                    place = [b(ops.SUB, b(ops.SUB, i, origin), k) for i, origin, k in zip(cell, origins, each.offsets)]
                    total = b(ops.ADD, total, b.load(sources[each], place), attr=self.fast)
                exists, indices = const(u1, True), []
                for axis, (index, column) in enumerate(zip(stencil[0].atomic.indices, stencil[0].columns)):
                    if isinstance(column, int):
                        indices.append(cell[column])
                        continue
                    indices.append(self.recomputed(index, loop))
                    # The cell may not exist, if the primal has tested this index, as in `if t > 0: u[t - 1, i]`.
                    wide = b.cast(indices[-1], i64)
                    is_in_bounds = b(ops.AND, b(ops.LE, 0, wide), b(ops.LT, wide, extent(array, axis)))
                    exists = b(ops.AND, exists, is_in_bounds)
                with b.when(exists):
                    b.access(ops.ATOMIC_ADD, array, indices, total)
