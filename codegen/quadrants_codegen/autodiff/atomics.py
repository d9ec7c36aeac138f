"""Simplifies the atomics of a primal kernel, so that both modes meet only those that they can differentiate."""

from collections.abc import Callable, Collection
from contextlib import ExitStack

from quadrants_codegen.analysis.sharing import Sharing
from quadrants_codegen.autodiff.activity import active_values
from quadrants_codegen.autodiff.structure import Structure
from quadrants_codegen.ir import ops
from quadrants_codegen.ir.attributes import Buffer, Space
from quadrants_codegen.ir.extents import extents_of
from quadrants_codegen.ir.nodes import Hint, Node, Region, axes, const, used_values, walk
from quadrants_codegen.ir.ops import Effect
from quadrants_codegen.ir.rewriter import Rewriter
from quadrants_codegen.ir.types import i64
from quadrants_codegen.passes.decompositions import plain_update
from quadrants_codegen.passes.simplify import simplified
from quadrants_codegen.target import Unsupported

EXTREMA = (ops.ATOMIC_MIN, ops.ATOMIC_MAX)
_LINEAR_ATOMICS = (ops.ATOMIC_ADD, ops.ATOMIC_SUB, ops.ATOMIC_EXCHANGE)


def with_simple_atomics(
    body: Region, arrays: Collection[Buffer], is_kept: Callable[[Node, bool], bool], may_serialise: bool
) -> Region:
    """Turns an atomic into a load and a store if it is not linear, or if its old value has a derivative.

        old = atomic_mul a[i], x   ->   old = a[i]; a[i] = old * x

    `arrays` are those that have derivatives. If iterations share the cell, their order matters, so the loop becomes
    serial. That is an error unless `may_serialise`. An `atomic_min` or `atomic_max` whose result is unused stays an
    atomic if `is_kept(atomic, is_shared)` says so.
    """
    if not (atomics := [node for node in walk(body) if node.op.effect is Effect.UPDATE]):
        return body
    structure = Structure(body)
    used = used_values(body)
    active = active_values(body, arrays, arrays)
    sharings = {loop: Sharing(loop, set(), False) for loop in dict.fromkeys(map(structure.parallel, atomics)) if loop}
    plain, serial = set[Node](), set[Node]()
    for atomic in atomics:
        loop = structure.parallel(atomic) if structure.is_contended(atomic) else None
        # `is_shared` says that other threads may reach the cell, in any space of memory.
        is_shared = loop is not None and not _is_owned(atomic, structure, sharings[loop])
        is_private = not is_shared and atomic.attr.space is not Space.GLOBAL
        if Hint.ANY_ORDER in atomic.hints:
            continue
        if atomic.op in EXTREMA and atomic not in used and not is_private and is_kept(atomic, is_shared):
            # Reverse mode cannot find the winner of an interrupted extremum, so that one becomes plain if it may.
            if not (may_serialise and structure.is_interrupted(atomic)):
                continue
        if atomic in active or (atomic.attr in active and atomic.op not in _LINEAR_ATOMICS):
            plain.add(atomic)
            if loop and is_shared:
                _check_serial(atomic, may_serialise, loop not in structure.communicating)
                serial.add(loop)
        # These need no derivative, but as a load and a store their values can be recomputed, or repeated by a dry run.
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


def _differs_within_a_block(index: Node, loop: Node, modulus: int = 0) -> bool:
    """Returns whether an index surely differs between the threads of a block, also modulo `modulus` if given."""
    # A cast to fewer bits could wrap two indices to the same value.
    if index.op is ops.CAST and index.type.bits >= 32:
        return _differs_within_a_block(index.args[0], loop, modulus)
    # A block's iterations are consecutive, so they still differ modulo any number that is at least its size.
    if index.op is ops.FLOOR_MOD and index.args[1].op is ops.CONST and index.args[1].attr >= loop.attr.block_dim:
        inner = int(index.args[1].attr)
        if modulus == 0 or inner <= modulus:  # The outer remainder changes nothing.
            return _differs_within_a_block(index.args[0], loop, inner)
        # The inner remainder must change nothing: `i % 100 % 64` is 0 for both 64 and 100.
        return inner % modulus == 0 and _differs_within_a_block(index.args[0], loop, modulus)
    return index.op is ops.ITERATION or (index.op is ops.INDEX and len(axes(loop)) == 1)


def _check_serial(atomic: Node, may_serialise: bool, is_independent: bool) -> None:
    """Raises `Unsupported` if the loop around an atomic on a shared cell cannot be made serial.

    `is_independent` says that the loop has no barrier or fence.
    """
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
        # The number of that loop's iteration, in row-major order.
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
