"""Instrumentation for debug mode: sets a flag wherever integer arithmetic overflows, unless it seems meant to wrap.

    z = x + y       =>      z = x + y
                            if i64(x) + i64(y) != i64(z):
                                overflowed[k] = 1

The host turns each flag into a warning. Hashes and random number generators wrap on purpose, and get no check. They are
recognised by their types, u32 and u64, or by the ops that the value flows through: an exclusive or, a product with a
large odd constant, or a mask that keeps the low bits.

Requires: the frontend's kernel, in which `Hint.SHOULD_FIT` marks the operations that the program itself wrote.
Ensures: no such hint remains, and `Kernel.warnings` has a flag and a message for each place in the source.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace

from quadrants_codegen.ir import ops
from quadrants_codegen.ir.attributes import Buffer, Message, Position, Space
from quadrants_codegen.ir.nodes import Hint, Kernel, Node, Warnings, const, is_const, walk_with_callees
from quadrants_codegen.ir.ops import Op
from quadrants_codegen.ir.rewriter import ProgramRewriter
from quadrants_codegen.ir.term import Term
from quadrants_codegen.ir.types import Type, i32, i64, u32, u64
from quadrants_codegen.target import Lowering, compiler_pass

_NOUNS = {ops.ADD: "sum", ops.SUB: "difference", ops.MUL: "product", ops.NEG: "negation", ops.CAST: "value"}
_MODULAR = (u32, u64)
# For these ops, the low bits of the result depend only on the low bits of the operands.
_KEEP_LOW_BITS = (*_NOUNS, ops.SHL, ops.SELECT)
# An odd factor above this is taken to be the multiplier of a hash.
_LEAST_MULTIPLIER = 1 << 16

_Vertex = Node | Buffer  # A vertex of the data-flow graph: a value, or a local.


@compiler_pass()
def flag_overflows(kernel: Kernel, lowering: Lowering) -> Kernel:
    nodes = list(walk_with_callees(kernel.body))
    marked = [node for node in nodes if Hint.SHOULD_FIT in node.hints]
    if not marked:
        return kernel
    wrapping = _meant_to_wrap(nodes)
    checked = {node: _warning(node) for node in marked if _may_overflow(node) and node not in wrapping}
    numbers = {warning: number for number, warning in enumerate(dict.fromkeys(checked.values()))}
    flags = Buffer("overflowed", u32, Space.SCRATCH, (len(numbers),))
    made = _OverflowChecker(flags, {node: numbers[warning] for node, warning in checked.items()}).kernel(kernel)
    messages = [Message((text,), position) for text, position in numbers]
    return replace(made, warnings=Warnings(flags, messages, set())) if messages else made


def _arithmetic(node: Node) -> Op:
    """Returns a node's op or, for an atomic, the op that computes the new value."""
    return node.op.combines or node.op


def _may_overflow(node: Node) -> bool:
    if not node.type.is_integer or node.type in _MODULAR or _arithmetic(node) not in _NOUNS:
        return False
    source = node.args[-1].type
    return node.op is not ops.CAST or (source.is_integer and source not in _MODULAR and source.bits > node.type.bits)


def _warning(node: Node) -> tuple[str, Position | None]:
    """Returns the text and the source line of a node's warning. Nodes for which both are equal share a flag."""
    wider = {i64: "a float", i32: "qd.i64"}.get(node.type, "qd.i32")
    text = (
        f"An integer overflowed: this {_NOUNS[_arithmetic(node)]} does not fit in {node.type}, and has wrapped around. "
        f"Use {wider}. If it should wrap, as in a hash, compute in qd.u32 or qd.u64, or mask the result with `&`."
    )
    line = node.position._replace(caller=None, column=0, end_line=0, end_column=0) if node.position else None
    return text, line


def _flows(nodes: list[Node]) -> Iterator[tuple[_Vertex, _Vertex]]:
    """Yields the edges of the data-flow graph, as pairs in which the first's low bits flow into the second.

    A division or a comparison makes no edge, since its result depends on the high bits too.
    """
    for node in nodes:
        if node.op.effect in ops.ACCESSES and node.attr.space is Space.LOCAL:
            yield from ((value, node.attr) for value in node.values)
            yield node.attr, node
        elif node.op.combines:
            yield node.args[-1], node
        elif node.op is ops.CALL:
            yield from zip(node.args, node.attr.function.body)  # A body begins with its `parameter` nodes.
            yield from zip(node.attr.references, node.attr.function.references)
            yield from zip(node.attr.function.references, node.attr.references)
        elif node.op is ops.RESULT and (body := node.args[0].attr.function.body):
            yield body[-1].args[node.attr], node  # A body ends with its `return`.
        elif node.op in _KEEP_LOW_BITS and node.type.is_integer:
            yield from ((arg, node) for arg in node.args)


def _scrambles(node: Node) -> bool:
    """Returns whether a node is typical of a hash: an exclusive or, or a product with a large odd constant."""
    factors = (int(arg.attr) for arg in node.args if _arithmetic(node) is ops.MUL and arg.op is ops.CONST)
    return _arithmetic(node) is ops.XOR or any(factor % 2 and abs(factor) > _LEAST_MULTIPLIER for factor in factors)


def _masks(node: Node) -> bool:
    """Returns whether a node masks bits off a value. A test of parity, `x & 1`, does not count."""
    return node.op is ops.AND and not any(is_const(arg, 1) for arg in node.args)


def _meant_to_wrap(nodes: list[Node]) -> set[_Vertex]:
    """Returns the values that flow out of a scrambling op, and those that flow into a scrambling op or a mask."""
    successors: dict[_Vertex, list[_Vertex]] = defaultdict(list)
    predecessors: dict[_Vertex, list[_Vertex]] = defaultdict(list)
    for source, target in _flows(nodes):
        if isinstance(source, Buffer) or source.op is not ops.CONST:  # Unrelated code shares the nodes of constants.
            successors[source].append(target)
            predecessors[target].append(source)
    for node in nodes:
        if node.op is ops.SHR:  # A generator often keeps its middle bits, as in `(state >> 16) & 0x7FFF`.
            predecessors[node].append(node.args[0])
    integers = [node for node in nodes if node.type.is_integer]
    scrambled = list(filter(_scrambles, integers))
    consumed = (arg for node in (*scrambled, *filter(_masks, integers)) for arg in node.args)
    return _reached(scrambled, successors) | _reached(consumed, predecessors)


def _reached(starts: Iterable[_Vertex], edges: dict[_Vertex, list[_Vertex]]) -> set[_Vertex]:
    """Returns the vertices that can be reached from `starts` along `edges`, including `starts` themselves."""
    pending = list(starts)
    found = set(pending)
    for vertex in pending:  # The list grows.
        new = set(edges.get(vertex, ())) - found
        found |= new
        pending += new
    return found


class _OverflowChecker(ProgramRewriter):
    """Removes `Hint.SHOULD_FIT`, and adds a check after each node that `numbers` gives a flag."""

    def __init__(self, flags: Buffer, numbers: dict[Node, int]) -> None:
        super().__init__()
        self.flags, self.numbers = flags, numbers

    def visit(self, node: Node, args: tuple[Node, ...]) -> Node | None:
        if Hint.SHOULD_FIT not in node.hints:
            return self.copy(node, args)
        b = self.b
        made = b.emit(node.op, node.type, args, node.attr, tuple(h for h in node.hints if h is not Hint.SHOULD_FIT))
        if node in self.numbers:
            operands = [Term(b, operand) for operand in ((made, args[-1]) if node.op.combines else args)]
            with b.when(_overflows(_arithmetic(node), node.type, *operands).node):
                b.store(self.flags, 1, [const(i32, self.numbers[node])])
        return made


def _overflows(op: Op, type: Type, x: Term, y: Term | None = None) -> Term:
    """Emits a test of whether `op` overflows `type`. There is no `y` for a cast or a negation."""
    if op is ops.CAST:
        return x.cast(type).cast(x.type).ne(x)
    if y is None:
        op, x, y = ops.SUB, x.constant(0), x
    result = x.apply(op, x, y)
    if type is not i64:
        return x.apply(op, x.cast(i64), y.cast(i64)).ne(result.cast(i64))
    # Dividing the product undoes it unless it has overflowed. That division itself wraps for the lowest number over -1.
    if op is ops.MUL:
        return (x.ne(0) & x.apply(ops.TRUNC_DIV, result, x).ne(y)) | (x.eq(-1) & y.eq(i64.lowest))
    # `a ^ b` is negative if the signs differ. A sum has overflowed if its sign differs from that of both operands, and
    # a difference if the operands' signs differ and it lacks the sign of `x`.
    return ((x ^ result) & ((y ^ result) if op is ops.ADD else (x ^ y))) < 0
