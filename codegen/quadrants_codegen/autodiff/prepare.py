"""The rewrites that simplify a kernel before it is differentiated. None changes what the kernel computes."""

from collections.abc import Callable, Collection, Container, Mapping
from contextlib import ExitStack
from dataclasses import replace

from quadrants_codegen.analysis.linear import LinearForms
from quadrants_codegen.analysis.sharing import Sharing
from quadrants_codegen.autodiff.activity import active_values
from quadrants_codegen.autodiff.structure import Structure
from quadrants_codegen.ir import ops
from quadrants_codegen.ir.attributes import Buffer, Space
from quadrants_codegen.ir.extents import extents_of
from quadrants_codegen.ir.nodes import Hint, Kernel, Node, Region, accesses, axes, const, used_values, walk, writes
from quadrants_codegen.ir.ops import Effect
from quadrants_codegen.ir.rewriter import Rewriter
from quadrants_codegen.ir.types import i64
from quadrants_codegen.passes.decompositions import plain_update
from quadrants_codegen.passes.inline import inline_calls
from quadrants_codegen.passes.notes import attach_notes
from quadrants_codegen.passes.random import lower_random
from quadrants_codegen.passes.simplify import simplified
from quadrants_codegen.target import Code, Lowering, Target, Unsupported

EXTREMA = (ops.ATOMIC_MIN, ops.ATOMIC_MAX)
_LINEAR_ATOMICS = (ops.ATOMIC_ADD, ops.ATOMIC_SUB, ops.ATOMIC_EXCHANGE)
_MOST_KNOWN = 64  # How many cells of one array `_RedundantLoads` remembers.


class _InliningTarget(Target):
    """A target that compiles nothing, and only tells the inliner to leave composite functions whole."""

    name = "autodiff"
    keeps_composites = True
    # The stack for recursion is small, since each iteration must clear the adjoint of all of it.
    stack_bytes = 16 << 10

    def compile(self, task: Kernel, lowering: Lowering) -> Code:
        raise NotImplementedError


def flattened(kernel: Kernel, aliases: Mapping[Buffer, Buffer]) -> Region:
    """Returns the kernel's body with no `random`, and with no calls but those of composite functions.

    `aliases` merges buffers that are the same array.
    """
    body = Lowering(_InliningTarget()).run(kernel, inline_calls, attach_notes, lower_random).body
    return simplified(_AliasMerger(aliases).region(body) if aliases else body)


def without_prints(kernel: Kernel) -> Kernel:
    """Returns the kernel without its `print` statements, for a launch that is being repeated."""
    return replace(kernel, body=_PrintRemover().region(flattened(kernel, {})))


class _PrintRemover(Rewriter):
    def visit(self, node: Node, args: tuple[Node, ...]) -> Node | None:
        return None if node.op is ops.PRINT else self.copy(node, args)


class _AliasMerger(Rewriter):
    """Redirects the accesses of each buffer in `aliases` to the buffer that it maps to."""

    def __init__(self, aliases: Mapping[Buffer, Buffer]) -> None:
        super().__init__()
        self.aliases = aliases

    def visit(self, node: Node, args: tuple[Node, ...]) -> Node | None:
        if node.op.effect in ops.ACCESSES:
            return self.b.emit(node.op, node.type, args, self.aliases.get(node.attr, node.attr), node.hints)
        return self.copy(node, args)


def with_simple_atomics(
    body: Region, arrays: Collection[Buffer], is_kept: Callable[[Node, bool], bool], may_serialise: bool
) -> Region:
    """Turns an atomic into a load and a store if it is not linear, or if its old value has a derivative.

        old = atomic_mul a[i], x   ->   old = a[i]; a[i] = old * x

    If iterations share the cell, their order matters, so the loop becomes serial. That is an error unless
    `may_serialise`. An `atomic_min` or `atomic_max` whose result is unused stays an atomic if `is_kept(atomic,
    is_shared)` says so.
    """
    if not (atomics := [node for node in walk(body) if node.op.effect is Effect.UPDATE]):
        return body
    structure, used, active = Structure(body), used_values(body), active_values(body, arrays, arrays)
    sharings = {loop: Sharing(loop, set(), False) for loop in dict.fromkeys(map(structure.parallel, atomics)) if loop}
    plain, serial = set[Node](), set[Node]()
    for atomic in atomics:
        loop = structure.parallel(atomic) if structure.is_contended(atomic) else None
        is_shared = loop is not None and not _is_owned(atomic, structure, sharings[loop])
        is_private = not is_shared and atomic.attr.space is not Space.GLOBAL
        if Hint.ANY_ORDER in atomic.hints:
            continue
        if atomic.op in EXTREMA and atomic not in used and not is_private and is_kept(atomic, is_shared):
            if not (may_serialise and structure.is_interrupted(atomic)):
                continue
        if atomic in active or (atomic.attr in active and atomic.op not in _LINEAR_ATOMICS):
            plain.add(atomic)
            if loop and is_shared:
                _check_serial(atomic, may_serialise, loop not in structure.communicating)
                serial.add(loop)
        elif is_private or (not is_shared and atomic in used and not may_serialise):
            plain.add(atomic)
    body = simplified(_AtomicSimplifier(plain, serial).region(body)) if plain else body
    # The other atomics of a loop that has become serial no longer share their cells.
    return with_simple_atomics(body, arrays, is_kept, may_serialise) if serial else body


def _is_owned(atomic: Node, structure: Structure, sharing: Sharing) -> bool:
    """Returns whether no other thread's atomic can reach this atomic's cell.

    In shared memory only atomics are considered, since barriers order all other accesses.
    """
    if atomic.attr.space is not Space.SHARED:
        return atomic.attr.space is Space.GLOBAL and sharing.owns(atomic)
    rivals = (node for node in structure.writes[atomic.attr] if node.op.effect is Effect.UPDATE)
    is_alike = all(rival.indices == atomic.indices for rival in rivals)
    return is_alike and any(_differs_within_a_block(index, sharing.loop) for index in atomic.indices)


def _differs_within_a_block(index: Node, loop: Node) -> bool:
    """Returns whether an index is certain to be different in each thread of a block."""
    if index.op is ops.CAST and index.type.bits >= 32:
        return _differs_within_a_block(index.args[0], loop)
    if index.op is ops.FLOOR_MOD and index.args[1].op is ops.CONST and index.args[1].attr >= loop.attr.block_dim:
        return _differs_within_a_block(index.args[0], loop)
    return index.op is ops.ITERATION or (index.op is ops.INDEX and len(axes(loop)) == 1)


def _check_serial(atomic: Node, may_serialise: bool, is_independent: bool) -> None:
    """Raises `Unsupported` if the loop around an atomic on a shared cell cannot be made serial."""
    cause = f"The derivative of this {atomic.op} depends on the order in which threads reach `{atomic.attr.name}`"
    if not is_independent or atomic.attr.space is Space.SHARED:
        raise Unsupported(f"{cause}, and a loop that uses blocks cannot be given an order.", atomic.position)
    if not may_serialise:
        raise Unsupported(f"{cause}, which `.grad` cannot know. Launch the kernel under a qd.ad.Tape.", atomic.position)


class _AtomicSimplifier(Rewriter):
    """Turns the `plain` atomics into loads and stores, and the `serial` parallel loops into nests of `for` loops."""

    def __init__(self, plain: set[Node], serial: set[Node]) -> None:
        super().__init__()
        self.plain, self.serial = plain, serial
        self.indices: list[Node] = []  # The indices of the loop that is being made serial.
        self.iteration = const(i64, 0)

    def visit(self, node: Node, args: tuple[Node, ...]) -> Node | None:
        b = self.b
        if node in self.plain:
            return plain_update(b, Node(node.op, node.type, args, node.attr))
        if self.indices and node.op in (ops.INDEX, ops.ITERATION):
            return self.iteration if node.op is ops.ITERATION else self.indices[node.attr]
        if node not in self.serial:
            return self.copy(node, args)
        with ExitStack() as loops:
            for (begin, end), extent in zip(axes(Node(node.op, node.type, args)), extents_of(b, args)):
                self.indices.append(loops.enter_context(b.count(begin, end)))
                offset = b(ops.SUB, b.cast(self.indices[-1], i64), b.cast(begin, i64))
                self.iteration = b(ops.ADD, b(ops.MUL, self.iteration, extent), offset)
            self.inline(node.regions[0])
        self.indices, self.iteration = [], const(i64, 0)
        return None


def with_fewer_loads(body: Region, arrays: Container[Buffer]) -> Region:
    """Redundant load elimination: replaces each load whose value is known, and hoists loads of slots out of loops.

        y[i] = x[i] * x[i]   ->   v = x[i]; y[i] = v * v

    One load of a cell needs only one update of its adjoint, and a value that is not loaded cannot have been
    overwritten.
    """
    return simplified(_RedundantLoads(arrays).region(body))


class _RedundantLoads(Rewriter):
    """Copies a region, and keeps in `known` the values of the global cells that have been loaded or stored."""

    def __init__(self, arrays: Container[Buffer]) -> None:
        super().__init__()
        self.arrays, self.linear = arrays, LinearForms()
        self.known: dict[Buffer, dict[tuple[Node, ...], Node]] = {}

    def region(self, region: Region) -> Region:
        known, self.known = self.known, dict(self.known)
        rewritten = super().region(region)
        self.known = known
        return rewritten

    def visit(self, node: Node, args: tuple[Node, ...]) -> Node | None:
        if node.regions:
            return self.construct(node, args)
        if node.op.effect is Effect.SYNC or node.op is ops.VOLATILE_LOAD:
            self.known = {}
        if node.op.effect not in ops.ACCESSES or node.attr.space is not Space.GLOBAL or Hint.NO_GRADIENT in node.hints:
            return self.copy(node, args)
        buffer, indices = node.attr, args[: len(node.indices)]
        cells = self.known.get(buffer, {})
        if node.op is ops.LOAD and indices in cells:
            return cells[indices]
        made = self.copy(node, args)
        if writes(node):
            cells = {other: value for other, value in cells.items() if self.linear.are_apart(indices, other)}
        # A float that passes through an array without a gradient becomes a constant, so such a store is not forwarded.
        is_forwarded = node.op is ops.STORE and (buffer in self.arrays or not buffer.type.is_float)
        if (node.op is ops.LOAD or is_forwarded) and len(cells) < _MOST_KNOWN:
            cells = cells | {indices: args[-1] if is_forwarded else made}
        self.known[buffer] = cells
        return made

    def construct(self, node: Node, args: tuple[Node, ...]) -> Node:
        """Copies a branch or a loop, and forgets the cells that it may change."""
        inside = accesses([node])
        written = {buffer for buffer, nodes in inside.items() if any(map(writes, nodes))}
        is_opaque = any(inner.op is ops.PARALLEL or inner.op.effect is Effect.SYNC for inner in walk([node]))
        after = {buffer: cells for buffer, cells in self.known.items() if buffer not in written and not is_opaque}
        if node.op is not ops.IF:
            self.known = after
            for buffer in inside:
                if buffer.is_slot and buffer not in written:
                    self.b.load(buffer)  # `simplify` replaces the loads in the loop with this one.
        made = self.copy(node, args)
        self.known = after
        return made
