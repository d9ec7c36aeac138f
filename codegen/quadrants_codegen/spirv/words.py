"""Rewrites accesses to floats and narrow integers as accesses to the integer words that hold them.

Vulkan has no atomics below 32 bits, and its compare-and-swap takes only integers. For an array of u8:

    atomic_or a[i], x   ->   atomic_or words[i // 4], x << 8 * (i % 4)

Most other atomics become a compare-and-swap loop on the word. Global memory can be viewed as any type, so there each
atomic is decomposed by itself. A shared array has one fixed type, so if one access to it must go through words, all
must.
"""

from quadrants_codegen.ir import ops
from quadrants_codegen.ir.attributes import Buffer, Space
from quadrants_codegen.ir.builder import Builder
from quadrants_codegen.ir.nodes import Hint, Kernel, Node, Property, const, word_of
from quadrants_codegen.ir.ops import Effect
from quadrants_codegen.ir.rewriter import Rewriter
from quadrants_codegen.ir.term import Term
from quadrants_codegen.ir.types import i32, i64, u32, unsigned
from quadrants_codegen.passes.decompositions import Decomposition, updated
from quadrants_codegen.target import Lowering, compiler_pass, key_of

_BITWISE = (ops.ATOMIC_AND, ops.ATOMIC_OR, ops.ATOMIC_XOR)
# The accesses that only move or compare bits. On a cell that fills its word, they work on the word as they are.
_MOVES = (ops.LOAD, ops.VOLATILE_LOAD, ops.STORE, ops.ATOMIC_EXCHANGE, ops.ATOMIC_CAS)


def words_of(buffer: Buffer) -> Buffer:
    """Returns a view of a buffer as unsigned words, beginning at the word that holds its first cell."""
    word = unsigned(max(buffer.type.bits, 32))
    space = Space.SHARED if buffer.space is Space.SHARED else Space.SCRATCH
    return Buffer(buffer.name, word, space, (-(-buffer.cells * buffer.type.size // word.size),), of=buffer)


class _CellInWord:
    """The position of an access's cell: the index of its word, and its shift within that word."""

    def __init__(self, b: Builder, access: Node, words: Buffer) -> None:
        self.b, self.type, self.word = b, access.attr.type, words.type
        zero = const(i32 if words.space is Space.SHARED else i64, 0)
        offset = Term(b, access.indices[0] if access.indices else zero)
        self.index, self.shift = (offset.node,), offset.constant(0, self.word)
        if self.type.bits < 32:
            byte = offset * self.type.size
            if access.attr.space is Space.GLOBAL:  # A global array can begin at any byte of a word.
                byte += (Term(b, word_of("address", access.attr)) & 3).cast(byte.type)
            self.index, self.shift = ((byte >> 2).node,), (byte.cast(u32) & 3) * 8

    def extract(self, word: Node) -> Node:
        """Returns the cell's value, given the value of its word."""
        return (Term(self.b, word) >> self.shift).cast(unsigned(self.type.bits)).bitcast(self.type).node

    def positioned(self, value: Node) -> Term:
        """Returns a word that has `value` in the cell's bits, and zeros elsewhere."""
        return Term(self.b, value).bitcast(unsigned(self.type.bits)).cast(self.word) << self.shift


def through_words(b: Builder, access: Node, words: Buffer | None = None) -> Node:
    """Emits any access as accesses to whole words, which leave the neighbouring cells as they are.

    `words` is the view to use. Without it, the access gets a view of its own.
    """
    words = words or words_of(access.attr)
    op, cell = access.op, _CellInWord(b, access, words)
    if op.effect is Effect.READ or op in _BITWISE or (op in _MOVES and access.attr.type.bits >= 32):
        # The neighbours' bits must be ones for an `and` to keep them.
        if op is ops.ATOMIC_AND:
            values = [~cell.positioned(b(ops.NOT, *access.values))]
        else:
            values = [cell.positioned(value) for value in access.values]
        result = b.access(op, words, cell.index, *(value.node for value in values))
        return result if op is ops.STORE else cell.extract(result)

    # Any other access retries a compare-and-swap until no other thread has changed the word in between.
    guess = b.variable("guess", b.access(ops.VOLATILE_LOAD, words, cell.index))
    with b.nested(ops.LOOP, hints=(Hint.RETRY,)):
        word = b.load(guess)
        old = cell.extract(word)
        old_bits = cell.positioned(old)
        new = access.values[0] if op is ops.STORE else updated(b, access, old)
        change = old_bits ^ cell.positioned(new)
        b.exit_if(change.eq(0).node)
        seen = b.access(ops.ATOMIC_CAS, words, cell.index, word, b(ops.XOR, word, change.node))
        b.exit_if(b(ops.EQ, seen, word))
        b.store(guess, seen)
    return cell.extract(b.load(guess))


def _is_narrow(atomic: Node) -> bool:
    return atomic.type.bits < 32 and atomic.attr.space is not Space.LOCAL


def _is_wide_float(atomic: Node) -> bool:
    return atomic.type.is_float and atomic.type.bits >= 32 and atomic.attr.space is not Space.LOCAL


WORD_ATOMICS = (
    Decomposition(_BITWISE, through_words, _is_narrow),
    Decomposition(ops.ATOMICS, through_words, _is_narrow, status="CAS loop"),
    Decomposition([ops.ATOMIC_EXCHANGE, ops.ATOMIC_CAS], through_words, _is_wide_float),
)


@compiler_pass(requires=[Property.TASK])
def share_as_words(kernel: Kernel, lowering: Lowering) -> Kernel:
    """Turns a shared array into an array of words, if one of its atomics exists only for words.

    Requires: layouts lowered.
    Ensures: no atomic on a shared array needs a type other than the array's.
    """

    def needs_words(atomic: Node) -> bool:
        op, type, space = key_of(atomic)
        # An `atomic_sub` can be legalised to an `atomic_add`.
        is_native = (ops.ATOMIC_ADD if op is ops.ATOMIC_SUB else op, type, space) in lowering.target.rules
        return space is Space.SHARED and not is_native and (type.is_float or type.bits < 32)

    buffers = {node.attr for node in kernel.nodes() if node.op.effect is Effect.UPDATE and needs_words(node)}
    return _WordRetyper({buffer: words_of(buffer) for buffer in buffers}).kernel(kernel) if buffers else kernel


class _WordRetyper(Rewriter):
    """Redirects every access of each buffer in `words` to that buffer's view as words."""

    def __init__(self, words: dict[Buffer, Buffer]) -> None:
        super().__init__()
        self.words = words

    def visit(self, node: Node, args: tuple[Node, ...]) -> Node | None:
        if node.op.effect in ops.ACCESSES and node.attr in self.words:
            return through_words(self.b, Node(node.op, node.type, args, node.attr), self.words[node.attr])
        return self.copy(node, args)
