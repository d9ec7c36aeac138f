"""SLP vectorisation: in scalar code, computes the three or four components of a small vector with vector instructions.

    a = x[k] * s                =>      v = wide_load(x, k) * splat(s)
    b = x[k + 1] * s                    a, b, c = v[0], v[1], v[2]
    c = x[k + 2] * s

A *pack* is a group of scalar nodes that one vector node replaces. The seeds are packs of loads from neighbouring cells.
Nodes that apply the same op to the members of a pack form the next pack. Packs that feed each other form a *chain*,
which is cut off where it has saved the most instructions.

LLVM has an SLP pass too, but it starts from stores and reductions, and it does not pack groups of three.

Requires: ops are legalised.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from quadrants_codegen.cpu.costs import weight
from quadrants_codegen.cpu.lanes.ops import EXTRACT, INSERT, SPLAT, WIDE_LOAD
from quadrants_codegen.cpu.lanes.spans import expand_offset
from quadrants_codegen.cpu.processor import processor_of
from quadrants_codegen.ir import ops
from quadrants_codegen.ir.attributes import Space
from quadrants_codegen.ir.nodes import Hint, Kernel, Node, Property, Region, const, walk, writes
from quadrants_codegen.ir.ops import Effect
from quadrants_codegen.ir.rewriter import Rewriter
from quadrants_codegen.ir.types import f32, f64, i32, vector
from quadrants_codegen.target import Lowering, compiler_pass

_PACKED_OPS = (ops.ADD, ops.SUB, ops.MUL, ops.DIV, ops.NEG, ops.ABS, ops.SQRT, ops.MIN, ops.MAX)
_SIZES = (4, 3)  # The sizes of packs. LLVM finds pairs by itself.
_LEAST_SAVING = 5  # In instructions. Moves between lanes lengthen the critical path, so a chain must clearly pay.

Pack = tuple[Node, ...]


@compiler_pass(requires=[Property.LEGAL])
def vectorise_slp(kernel: Kernel, lowering: Lowering) -> Kernel:
    finder = _ChainFinder(kernel, processor_of(lowering).vector_bits)
    packs: list[Pack] = []
    for chain in finder.chains_in(kernel.body, None):
        if kept := finder.best_prefix(chain):
            lowering.remark(kept[0][0], "the entries of small vectors are computed side by side from here")
            packs += kept
    return _SlpRewriter(packs).kernel(kernel) if packs else kernel


def _columns(pack: Pack) -> list[Pack]:
    """Returns, for each operand of a pack's op, that operand's value in each lane."""
    return [] if pack[0].op is ops.LOAD else list(zip(*(node.args for node in pack)))


@dataclass
class _PackChain:
    """Packs that feed each other, in program order."""

    packs: list[Pack]
    # The nodes of the innermost loop around the chain. A vector of other values is free, since LLVM hoists it.
    changing: set[Node]


class _ChainFinder:
    """Finds the chains of packs in a kernel, and estimates what they save."""

    def __init__(self, kernel: Kernel, vector_bits: int) -> None:
        self.vector_bits = vector_bits
        nodes = list(kernel.nodes())
        # Each node's position in program order.
        self.place = {node: number for number, node in enumerate(nodes)}
        # Arrays that the kernel writes get no packs: a wide load of cells that were just stored one by one would stall
        # until those stores finish.
        self.written = {node.attr for node in nodes if writes(node)}
        self.users: dict[Node, list[Node]] = defaultdict(list)
        for node in nodes:
            for arg in node.args:
                self.users[arg].append(node)

    def start(self, pack: Pack) -> int:
        """Returns the position at which a pack's vector node goes, which is that of its earliest member."""
        return min(map(self.place.__getitem__, pack))

    def chains_in(self, region: Region, changing: set[Node] | None) -> Iterator[_PackChain]:
        """Yields the chains in a region and in the regions within it.

        `changing` has the nodes of the innermost enclosing loop. It is None outside all loops, where nothing is worth
        packing.
        """
        if changing is not None:
            yield from (_PackChain(packs, changing) for packs in self.grow(list(self.loads(region)), set(region)))
        for node in region:
            if Hint.RARE not in node.hints:
                for inner in node.regions:
                    yield from self.chains_in(inner, set(walk([node])) if node.op in ops.LOOPS else changing)

    def loads(self, region: Region) -> Iterator[Pack]:
        """Yields the seeds: loads of neighbouring cells, with nothing between them that may change a cell or exit."""
        groups: dict[object, dict[int, Node]] = defaultdict(dict)
        clobbers = 0  # How many nodes so far may have changed a cell or left the region.
        for node in region:
            if node.op is not ops.LOAD:
                if node.op.effect is not Effect.PURE and not (node.op is ops.STORE and node.attr.is_slot):
                    clobbers += 1
            elif node.type in (f32, f64) and node.indices and node.attr.space is Space.GLOBAL:
                if node.attr not in self.written:
                    cell, terms = expand_offset(node.args[0])
                    groups[node.attr, frozenset(terms.items()), clobbers].setdefault(cell, node)
        for cells in groups.values():
            # These are in program order, so that a pack's first load has its lowest offset.
            loads = list(cells.items())
            while loads:
                first, bits = loads[0][0], loads[0][1].type.bits
                length = next((n for n, (cell, _) in enumerate(loads) if cell != first + n), len(loads))
                # Six or nine cells are assumed to be vectors of three.
                sizes = (3,) if length % 3 == 0 and length % 4 else _SIZES
                size = next((size for size in sizes if size <= length and size * bits <= self.vector_bits), 1)
                if size > 1:
                    yield tuple(load for _, load in loads[:size])
                del loads[:size]

    def grow(self, seeds: list[Pack], free: set[Node]) -> list[list[Pack]]:
        """Returns the chains that grow from some seeds, each in program order.

        `free` has the nodes that may join a pack, and loses those that do.
        """
        # This maps each pack to its chain. The packs of one chain share one list, so chains are told apart by `id`.
        chains = {pack: [pack] for pack in seeds}
        pending = list(seeds)
        for source in pending:  # The loop appends to this list.
            for first in self.users[source[0]]:
                pack = self.isomorphic_pack(first, source, free) if first in free and first.op in _PACKED_OPS else None
                if pack and all(self.is_ready(column, pack, chains) for column in _columns(pack)):
                    feeding = {id(chains[column]): chains[column] for column in _columns(pack) if column in chains}
                    joined = [*(each for chain in feeding.values() for each in chain), pack]
                    chains |= dict.fromkeys(joined, joined)
                    free.difference_update(pack)
                    pending.append(pack)
        distinct = {id(chain): chain for chain in chains.values()}
        return [sorted(chain, key=self.start) for chain in distinct.values()]

    def isomorphic_pack(self, first: Node, source: Pack, free: set[Node]) -> Pack | None:
        """Returns a pack whose nodes use the members of `source` as `first` uses its first member, or None."""
        pack = [first]
        operand = first.args.index(source[0])
        for member in source[1:]:
            users = (user for user in self.users[member] if user in free and user not in pack)
            same = (user for user in users if (user.op, user.attr) == (first.op, first.attr))
            found = next((user for user in same if user.args[operand] is member), None)
            if not found:
                return None
            pack.append(found)
        return tuple(pack)

    def is_ready(self, column: Pack, pack: Pack, chains: dict[Pack, list[Pack]]) -> bool:
        """Returns whether an operand is available at the position of the pack, so that no node has to move."""
        if column in chains:
            return self.start(column) < self.start(pack)
        return all(self.place.get(value, -1) < self.start(pack) for value in column)

    def best_prefix(self, chain: _PackChain) -> list[Pack]:
        """Returns the prefix of a chain that saves the most, or [] if no prefix saves enough."""
        saving = 0.0
        best = float(_LEAST_SAVING)
        length = 0
        built: set[Pack] = set()
        # A member outside lane 0 costs an extract as long as scalar code still uses it.
        scalar_uses: dict[Node, int] = {}
        for count, pack in enumerate(chain.packs, 1):
            saving += self.saving(pack)
            scalar_uses |= {member: len(self.users[member]) for member in pack[1:]}
            saving -= len(pack) - 1
            for column in _columns(pack):
                if column not in built:
                    if not chain.changing.isdisjoint(column):
                        # The operand is not a pack, so its vector is built from scalars.
                        saving -= len(set(column))
                    built.add(column)
                elif column in chain.packs:
                    for member in column[1:]:
                        scalar_uses[member] -= 1
                        if not scalar_uses[member]:
                            saving += 1
            built.add(pack)
            if saving > best:
                best, length = saving, count
        return chain.packs[:length]

    def saving(self, pack: Pack) -> float:
        """Returns how many instructions a pack saves, before the cost of its inserts and extracts."""
        first = pack[0]
        if first.op is ops.LOAD:
            # Scalar loads are nearly free, and a vector of three cells takes an extra instruction.
            return -1 if len(pack) == 3 else 0
        if first.op is ops.MUL and [user.op for user in self.users[first]] in ([ops.ADD], [ops.SUB]):
            return 0  # The product would be fused into its user anyway.
        cost = 3 if first.op in (ops.MIN, ops.MAX) else weight(first)  # `min` and `max` need a test for NaN.
        return cost * (len(pack) - 1)


class _SlpRewriter(Rewriter):
    """Replaces each pack by a vector node. Every member is extracted again, and LLVM drops the unused extracts."""

    def __init__(self, packs: list[Pack]) -> None:
        super().__init__()
        self.packs = {member: pack for pack in packs for member in pack}
        self.vectors: dict[Pack, Node] = {}

    def visit(self, node: Node, args: tuple[Node, ...]) -> Node | None:
        if not (pack := self.packs.get(node)):
            return self.copy(node, args)
        b = self.b
        type = vector(node.type, len(pack))
        if pack not in self.vectors and node.op is ops.LOAD:
            self.vectors[pack] = b.emit(WIDE_LOAD, type, args, node.attr)
        elif pack not in self.vectors:
            self.vectors[pack] = b.emit(node.op, type, tuple(map(self.operand, _columns(pack))), node.attr)
        return b.emit(EXTRACT, node.type, (self.vectors[pack], const(i32, pack.index(node))))

    def operand(self, column: Pack) -> Node:
        """Returns a vector of these values, which is built lane by lane unless they are a pack."""
        if column in self.vectors:
            return self.vectors[column]
        first, *others = (self.values.get(value, value) for value in column)
        vec = self.b.emit(SPLAT, vector(first.type, len(column)), (first,))
        for lane, value in enumerate(others, 1):
            if value is not first:
                vec = self.b.emit(INSERT, vec.type, (vec, const(i32, lane), value))
        return vec
