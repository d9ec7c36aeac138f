"""Activity analysis: finds the values that need a derivative.

A value is *varied* if it depends on a differentiated input, *useful* if it influences a differentiated output, and
*active* if it is both. In this kernel, where `x` and `y` have derivatives, only `a` is active:

    a = sin(x[i]); b = cos(t); c = x[i] * 2
    y[i] = a + b; plain[i] = c
"""

from collections.abc import Collection, Iterable, Iterator

from quadrants_codegen.autodiff.rules import differentiable_operands
from quadrants_codegen.ir import ops
from quadrants_codegen.ir.attributes import Buffer, Space
from quadrants_codegen.ir.nodes import Hint, Node, Region, walk
from quadrants_codegen.ir.ops import Effect
from quadrants_codegen.target import Unsupported

ValueOrBuffer = Node | Buffer  # A buffer stands for all of its cells, at all times.
_Edges = dict[ValueOrBuffer, list[ValueOrBuffer]]


def active_values(body: Region, inputs: Collection[Buffer], outputs: Collection[Buffer]) -> set[ValueOrBuffer]:
    """Returns the active values and buffers.

    A global array of floats that is not among `inputs` counts as constant, even if the kernel has written it. Raises
    `Unsupported` if a useful float is made from the bits of a varied one, since its derivative would be lost silently.
    """
    forward, backward = _Edges(), _Edges()
    bit_casts = []
    for node in walk(body):
        if node.op.effect in ops.ACCESSES and node.attr.space is Space.GLOBAL and node.attr.type.is_float:
            if node.attr not in inputs:
                continue
        for source, user in _flows(node):
            forward.setdefault(source, []).append(user)
            backward.setdefault(user, []).append(source)
        if node.op is ops.BITCAST and node.args[0].type.is_float and Hint.NO_GRADIENT not in node.hints:
            bit_casts.append(node)
    varied, useful = reached(inputs, forward), reached(outputs, backward)
    # Follow the bits of varied floats through the integers, to see whether they become a useful float again.
    if sources := [node for node in bit_casts if node.args[0] in varied]:
        of_bits = _Edges()
        for node in walk(body):
            for source, user in _flows_of_bits(node):
                of_bits.setdefault(source, []).append(user)
        lost = reached(sources, of_bits) & useful
        if first := next((node for node in walk(body) if node in lost), None):
            raise Unsupported("This float is made from the bits of another, so it has no derivative.", first.position)
    return varied & useful


def forward_edges(body: Region) -> _Edges:
    """Maps each value and buffer to those that depend on it directly and differentiably."""
    edges = _Edges()
    for source, user in (flow for node in walk(body) for flow in _flows(node)):
        edges.setdefault(source, []).append(user)
    return edges


def _flows(node: Node) -> Iterator[tuple[ValueOrBuffer, ValueOrBuffer]]:
    """Yields each pair (source, user) in which this node makes the user depend differentiably on the source."""
    op = node.op
    if op.effect is Effect.PURE:
        yield from ((node.args[position], node) for position in differentiable_operands(node))
    elif op.effect in ops.ACCESSES:
        if node.attr.type.is_float:
            yield from ((value, node.attr) for value in node.values[-1:])
            if op is not ops.STORE and Hint.NO_GRADIENT not in node.hints:
                yield node.attr, node
    elif op is ops.CALL:
        yield from ((arg, node) for arg in node.args if arg.type.is_float)
    elif node.type.is_float:  # This is the result of a call, or a value from another lane.
        yield from ((arg, node) for arg in node.args[-1:])


def _flows_of_bits(node: Node) -> Iterator[tuple[ValueOrBuffer, ValueOrBuffer]]:
    """Yields pairs as `_flows` does, but through integers, up to the bit cast that makes a float of them again."""
    if node.op.effect in ops.ACCESSES:
        if node.attr.type.is_integer:
            yield from ((value, node.attr) for value in node.values)
            yield node.attr, node
    elif node.type.is_integer or node.op is ops.BITCAST:
        yield from ((arg, node) for arg in node.args)


def reached(sources: Iterable[ValueOrBuffer], edges: _Edges) -> set[ValueOrBuffer]:
    """Returns the sources, and all that can be reached from them along the edges."""
    found: set[ValueOrBuffer] = set()
    pending = list(sources)
    while pending:
        each = pending.pop()
        if each not in found:
            found.add(each)
            pending += edges.get(each, ())
    return found
